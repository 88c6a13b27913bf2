"""torch.backplane: the names that PyTorch and its users expect of a device's module, as in torch.cuda."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import accelerator

from .._native import Device

_Index: TypeAlias = int | str | torch.device | None
_count: int
_is_in_bad_fork: Callable[[], bool]
_device_of: Callable[[int], Device]
_generator_of: Callable[[int], torch.Generator]

Stream, Event = torch.Stream, torch.Event
current_device, set_device = accelerator.current_device_index, accelerator.set_device_index
current_stream, set_stream, synchronize = accelerator.current_stream, accelerator.set_stream, accelerator.synchronize
empty_cache, memory_stats, mem_get_info = accelerator.empty_cache, accelerator.memory_stats, accelerator.get_memory_info
memory_allocated, max_memory_allocated = accelerator.memory_allocated, accelerator.max_memory_allocated
memory_reserved, max_memory_reserved = accelerator.memory_reserved, accelerator.max_memory_reserved
reset_peak_memory_stats = accelerator.reset_peak_memory_stats
reset_accumulated_memory_stats = accelerator.reset_accumulated_memory_stats


def describe(
    count: int, forked: Callable[[], bool], device_of: Callable[[int], Device], generator_of: Callable[[int], torch.Generator]
) -> None:
    global _count, _is_in_bad_fork, _device_of, _generator_of
    _count, _is_in_bad_fork, _device_of, _generator_of = count, forked, device_of, generator_of


def index_of(device: _Index) -> int:
    if not isinstance(device, int | None) and torch.device(device).type != "backplane":
        raise ValueError(f"{device} is not a Backplane device")
    index = device if isinstance(device, int | None) else torch.device(device).index
    return int(current_device() if index is None or index < 0 else index)


def _lazy_init() -> None:
    """Without this PyTorch never counts the device as in use, and then torch.accelerator.synchronize does nothing."""


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return not _is_in_bad_fork()


def device_count() -> int:
    return _count


def get_device_name(device: _Index = None) -> str:
    return str(_device_of(index_of(device)).info()["model"])


class device(accelerator.device_index):  # type: ignore[misc]  # PyTorch is not there when mypy runs.
    def __init__(self, device: _Index) -> None:
        super().__init__(index_of(device))


def stream(stream: torch.Stream | None) -> Any:
    return contextlib.nullcontext() if stream is None else stream


def default_stream(device: _Index = None) -> torch.Stream:
    return torch.Stream(stream_id=0, device_index=index_of(device), device_type=current_stream().device_type)


def initial_seed() -> int:
    return int(_generator_of(index_of(None)).initial_seed())


def manual_seed(seed: int) -> None:
    _generator_of(index_of(None)).manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for index in range(_count):
        _generator_of(index).manual_seed(int(seed))


def seed() -> int:
    return int(_generator_of(index_of(None)).seed())


def seed_all() -> None:
    manual_seed_all(seed())


def get_rng_state(device: _Index = None) -> torch.Tensor:
    return _generator_of(index_of(device)).get_state()


def set_rng_state(new_state: torch.Tensor, device: _Index = None) -> None:
    _generator_of(index_of(device)).set_state(new_state)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]
