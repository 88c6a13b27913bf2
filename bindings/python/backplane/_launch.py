"""The launches that the native core leaves alone: their checks, their conversions, and their order with other libraries."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from typing import Any

from . import _core
from ._device import HOST, CudaStream, Device, Stream, stream_or_current, thread, working_stream
from ._exchange import adapters, as_producer, framework_stream, import_to, linked_device, memory_of, place_of
from ._native import BadValueError, Error, Owned, checked, dtype_bits, get, sizes_of
from ._scalar import scalar_bits
from ._tensor import Memory, Tensor

_WRITES = 2


def geometry(grid: Any, block: Any, shared_bytes: int, cluster: Any) -> tuple[list[int], list[int], int, list[int] | None]:
    return _dim(grid), _dim(block), _size(shared_bytes), None if cluster is None else _dim(cluster)


def _size(size: int) -> int:
    return int(checked(size, ctypes.c_uint32, "the size").value)


def _dim(size: int | Sequence[int]) -> list[int]:
    sizes = [_size(n) for n in sizes_of(size)]
    if len(sizes) > 3:
        raise BadValueError(f"{size} has more than three dimensions")
    if 0 in sizes:  # The C API would take a zero in Y or Z for one.
        raise BadValueError(f"a grid or a block must not be empty, and {size} is")
    return sizes + [1] * (3 - len(sizes))


def _value(index: int, arg: Any, dtype: str) -> bytes:
    if (bits := scalar_bits(arg, dtype)) is not None:
        return bits.to_bytes((dtype_bits(dtype) + 7) // 8, sys.byteorder)
    try:
        if dtype.startswith("uint8_x") or (dtype == "uint8" and memoryview(arg).nbytes == 1):
            return memoryview(arg).tobytes()
    except TypeError:
        pass
    raise BadValueError(f"argument {index}: {arg!r} is not a {dtype.replace('uint8_x', 'struct of size ')}")


class _Guest:
    """Another library's tensor, for the time of one launch."""

    def __init__(self, index: int, arg: Any, device: Device) -> None:
        self.name, self.device, self.written = f"argument {index}", device, False
        # These are what the kernel gets, and where that is copied back to if it is a copy.
        self.tensor: Tensor
        self.original: Tensor | None = None
        if adapted := next(filter(None, (adapt(arg) for adapt in adapters)), None):
            self.source: Any = adapted[0]
            self.stream: Stream | None = adapted[1]
            self.home = self.source.device
            if self.home != device:
                raise BadValueError(
                    f"{self.name} lies on {self.home} in {self.home.info()['mode']} mode, which is not the kernel's {device}"
                )
            return
        self.source = as_producer(arg.detach() if getattr(arg, "requires_grad", False) else arg)
        if not hasattr(self.source, "__dlpack_device__"):
            raise BadValueError(f"{self.name}: {arg!r} is not a tensor")
        place = place_of(self.source)
        if memory_of(place) != device._state.place:
            where = "in host memory" if memory_of(place) == HOST else f"on the DLPack device {place}"
            raise BadValueError(f"{self.name} lies {where}, and the kernel is on {device}; from_dlpack can copy it there")
        self.home = device if device._state.shares else linked_device(place)
        self.stream = framework_stream(self.source, self.home)

    def arrive(self, on: Stream, captured: bool) -> None:
        """A graph is replayed later, so nothing is waited for in a capture."""
        if self.home != self.device and (captured or (self.stream and self.stream.is_capturing)):
            raise BadValueError(f"{self.name} has to be copied to {self.device}, which cannot be captured")
        own = isinstance(self.source, Tensor)
        self.tensor = self.source if own else import_to(on, self.source, ordered=not captured)
        if self.written and (self.tensor.copied or self.tensor.readonly):
            self.original = self._in_place()
        elif self.written and not self.tensor.contiguous:
            self.original = self.tensor
        if self.original is not None and any(
            n > 1 and not step for n, step in zip(self.original.shape, self.original.strides, strict=True)
        ):
            raise BadValueError(f"{self.name} is written, and its elements share memory")
        if not self.tensor.copied and (self.original is not None or not self.tensor.contiguous):
            self.tensor = Tensor._of(get("tensor_copy", self.tensor, on))

    def _in_place(self) -> Tensor:
        try:
            original = import_to(working_stream(self.home), self.source, copy=False)
        except BadValueError:
            raise
        except Error as error:
            raise BadValueError(f"{self.name} is written, and can be neither used in place nor copied back: {error}") from None
        if original.readonly:
            raise BadValueError(f"{self.name} is written, and is read-only")
        return original

    def leave(self, on: Stream) -> None:
        if self.original is not None and self.home == self.device:
            self.original.copy_from(self.tensor, on)
        elif self.original is not None:
            self.original.copy_from(self.tensor)
            working_stream(self.home).synchronize()

    @property
    def needs_a_wait(self) -> bool:
        """Whether its library could touch it during the run, with no stream in which to wait for that."""
        return self.stream is None and self.home == self.device and (self.written or self.device._state.place == HOST)


def launch(
    kernel: Owned,
    device: Device,
    params: Sequence[Any],
    args: Sequence[Any],
    asked: Stream | CudaStream | None,
    shape: Sequence[object],
) -> None:
    if len(args) != len(params):
        raise BadValueError(f"{len(args)} arguments for {len(params)} parameters")
    guests: dict[int, _Guest] = {}  # A tensor that is passed twice must be one copy.
    values = list(args)
    for i, (arg, param) in enumerate(zip(args, params, strict=True)):
        if not param.access:
            values[i] = _value(i, arg, param.dtype)
        elif arg is not None and not isinstance(arg, Memory):
            if id(arg) not in guests:
                guests[id(arg)] = _Guest(i, arg, device)
            values[i] = guests[id(arg)]
            values[i].written |= bool(param.access & _WRITES)

    on, others = _streams(device, asked, list(guests.values()), any(isinstance(value, Memory) for value in values))
    captured = bool(guests) and on.is_capturing
    for other in others:
        on.wait(other)
    for guest in guests.values():
        guest.arrive(on, captured)
    codes = b"".join(b"r" if param.access else b"x" for param in params)
    if not _core.launch(kernel, codes, on, *shape, *(v.tensor if isinstance(v, _Guest) else v for v in values)):
        raise BadValueError("an argument was never initialized")
    for guest in guests.values():
        guest.leave(on)
    if asked is None and not captured:
        for other in others:
            other.wait(on)
        if any(guest.needs_a_wait for guest in guests.values()):
            on.synchronize()


def _streams(
    device: Device, asked: Stream | CudaStream | None, guests: list[_Guest], has_own: bool
) -> tuple[Stream, list[Stream]]:
    """Returns the stream to run in, and the others that the run is ordered with."""
    ours = stream_or_current(asked, device)
    theirs = [guest.stream for guest in guests if guest.stream and guest.home == device]
    if not theirs or ours.is_capturing:
        return ours, []
    if asked is not None:  # An import orders the stream by itself, but a view from an adapter does not.
        return ours, [guest.stream for guest in guests if guest.stream and isinstance(guest.source, Tensor)]
    on, *others = {stream.id: stream for stream in theirs + [ours] * (has_own or device._handle in thread.streams)}.values()
    return on, [] if on.is_capturing else others
