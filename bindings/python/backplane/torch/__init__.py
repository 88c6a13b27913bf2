"""Makes a Backplane backend PyTorch's device "backplane".

BACKPLANE_DEVICE chooses the backend, and BACKPLANE_ISOLATED=1 runs it in a plugin process. On an NVIDIA GPU, operators
run there with PyTorch's own kernels. On other devices most of them fall back on the CPU.
"""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"backplane.torch needs PyTorch 2.10 or later: {error}", name=error.name) from error

from .. import _native
from .._native import Device, DeviceLostError, Error, Failover, Stream, Tensor, empty

__all__ = [
    "Checkpoint",
    "Fallback",
    "as_stream",
    "as_tensor",
    "device",
    "fallbacks",
    "keep",
    "keep_spare",
    "operator",
    "recover",
    "report",
    "seal",
]

_TYPE = "backplane"
_F = TypeVar("_F", bound=Callable[..., Any])

if tuple(int(n) for n in torch.__version__.split(".")[:2]) < (2, 10):
    raise ImportError(f"backplane.torch needs PyTorch 2.10 or later, and this is {torch.__version__}")
if (_holder := torch._C._get_privateuse1_backend_name()) != "privateuseone" or torch._C._dispatch_has_backend_fallback(
    torch._C.DispatchKey.PrivateUse1
):
    raise ImportError(f"PyTorch has one slot for such a device, PrivateUse1, and {_holder!r} has taken it")
if (_setting := os.environ.get("BACKPLANE_ISOLATED") or "0") not in ("0", "1"):
    raise ImportError(f"BACKPLANE_ISOLATED is {_setting!r}, not 1 or 0")

if torch.cuda.is_available():
    warnings.warn(
        "PyTorch allows one accelerator in a process, and that is now backplane. Operators on torch.cuda's tensors still "
        "work, but autograd's backward pass on those tensors fails",
        stacklevel=2,
    )

# They need a PyTorch that has passed those checks.
from . import _attention, _module, _patches, _recurrent, _serving  # noqa: E402
from ._recovery import Checkpoint, keep, seal  # noqa: E402

_first = Device(isolated=_setting == "1")
_info = _first.info()
_devices = {_info["ordinal"]: _first}


def device(index: int | torch.device | None = None) -> Device:
    """The Backplane device behind one of PyTorch's, by default the current one. Load kernels on it."""
    number = _module.index_of(index)
    if number not in _devices:
        _devices[number] = Device(f"{_info['backend']}:{number}", isolated=_setting == "1")
    return _devices[number]


# The lock is held during a recovery. The numbers are those of the devices that the extension has not yet opened again.
_recovering = threading.Lock()
_unfinished: set[int] = set()
_spares: list[Failover[None]] = []
# An operator may fault on the zeros of a rehearsal. The next spare then leaves that operator out.
_MOST_REHEARSALS = 8


def keep_spare() -> None:
    """Keeps a second plugin process ready from now on, so that `recover` need not start one. It blocks until that is ready.

    A spare rehearses the operators that have run at least twice, which loads their kernels. So call this after a warm-up.
    """
    index, was_lost = _module.index_of(None), threading.Event()

    def prepare(life: Device) -> None:
        try:
            if _served and life.is_spare:
                _cc.rehearse(index, life._handle)
        except DeviceLostError:
            was_lost.set()
            raise

    for tries_left in reversed(range(_MOST_REHEARSALS)):
        while _spares:
            _spares.pop().close()
        was_lost.clear()
        _spares.append(Failover(device(), prepare, spare=True))
        try:
            return _spares[0].wait_spare()
        except Error:
            if not (was_lost.is_set() and tries_left):
                raise


def recover() -> None:
    """Makes an isolated device usable again after a loss, and does nothing to one that works. It blocks.

    The tensors of `keep` and `seal` are then valid again, apart from those that were half written. Those raise until
    they are overwritten, and every other tensor and event from before the loss raises for good.
    """
    with _recovering:
        for known in list(_devices.values()):
            with contextlib.suppress(DeviceLostError):
                known.synchronize()  # A fault may not have been noticed yet.
        for number, known in list(_devices.items()):
            if known.lost:
                _devices[number] = Device(str(known), isolated=_setting == "1")
                _unfinished.add(number)
        for number in sorted(_unfinished):
            _cc.reopen(number)
            _unfinished.remove(number)


def as_stream(stream: torch.Stream) -> Stream:
    """The Backplane stream behind one of PyTorch's."""
    if stream.device.type != _TYPE:
        raise _native.BadValueError(f"{stream} is not a stream of the device {_TYPE!r}")
    return _native.retain_stream(_cc.stream_handle(stream.device_index, stream.stream_id))


def as_tensor(x: torch.Tensor) -> Tensor:
    """A view of a tensor on the device. `Kernel.launch` and `from_dlpack` take such a tensor without this."""
    if x.device.type != _TYPE or x.is_conj() or x.is_neg():
        raise _native.BadValueError(f"the tensor is on {x.device}, or has a conjugation or a negation that is not resolved")
    if x.numel() == 0:
        return empty(x.shape, x.dtype, device(x.device))
    return _native.own_tensor(_cc.view(x, _native.dtype_name(x.dtype)))


_operators = torch.library.Library("aten", "IMPL")


def operator(name: str) -> Callable[[_F], _F]:
    """Makes a function the device's form of an ATen operator, such as "neg" or "add.Tensor".

    It gets the operator's arguments. If it returns NotImplemented, that call runs as it would have without it.
    """

    def register(function: _F) -> _F:
        _cc.stop_serving(name.partition(".")[0])
        before = torch.library.get_kernel(f"aten::{name}", "PrivateUse1")

        def kernel(keys: Any, *args: Any, **options: Any) -> Any:
            result = function(*args, **options)
            return before.call_boxed(keys, *args, **options) if result is NotImplemented else result

        _operators.impl(name, kernel, "PrivateUse1", with_keyset=True)
        return function

    return register


class Fallback(NamedTuple):
    """An operator that ran on the CPU. The seconds include its copies, and the bytes are those of its tensors."""

    operator: str
    calls: int
    seconds: float
    bytes: int


def fallbacks(*, reset: bool = False) -> list[Fallback]:
    """The operators that have run on the CPU, the costliest first. With reset, the counts start again."""
    return sorted((Fallback(name, *cost) for name, cost in _cc.fallback_costs(reset).items()), key=lambda row: -row.seconds)


def report() -> str:
    """`fallbacks` as a table."""
    rows = (f"{row.seconds * 1e3:10.1f} {row.calls:8} {row.bytes / 2**20:10.1f}  {row.operator}" for row in fallbacks())
    return "\n".join([f"{'ms':>10} {'calls':>8} {'MiB':>10}  operator on the CPU", *rows])


def _open(index: int) -> tuple[int, ...]:
    info = device(index).info()
    has = {name.split()[0] for name in (*info["capabilities"], *(info["extensions"] or ()))}
    abilities = (name in has for name in ("stable-addresses", "pinned-memory", "backplane.copy", "backplane.blas"))
    return *abilities, info["memory"], device(index)._handle


def _adapt(x: Any) -> tuple[Tensor, Stream] | None:
    if isinstance(x, torch.Tensor) and x.device.type == _TYPE:
        return as_tensor(x), as_stream(torch.accelerator.current_stream(x.device))
    return None


_served = _serving.choose(_info)
_cc = _serving.load_extension(_served, _setting == "1")
_cc.start(_info["count"], _info["ordinal"], _open, _native.begin, _native.check, _native.checks_races())
_module.describe(_info["count"], _cc.forked, device, _cc.default_generator)
torch.utils.rename_privateuse1_backend(_TYPE)
torch._register_device_module(_TYPE, _module)
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
if _served != "cuda":
    _attention.register()
    _recurrent.register()
_patches.apply(_served == "cuda")
# Python handles Ctrl-C only on its main thread, so a backward pass must wait for the device there, and not on autograd's thread.
torch.autograd.set_multithreading_enabled(False)
_native.adapters.append(_adapt)
_native.INNER_PACKAGES.add("torch")
