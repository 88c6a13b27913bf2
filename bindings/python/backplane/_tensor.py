"""Tensors, and their side of the protocols by which other libraries take them."""

from __future__ import annotations

import contextlib
import ctypes
import math
import sys
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, NoReturn

from . import _core
from ._device import CUDA, ROCM, CudaStream, Device, OnDevice, Place, Stream, as_device, stream_or_current, thread, working_stream
from ._native import (
    BadValueError,
    DeviceLostError,
    DLPackError,
    Error,
    OutOfMemoryError,
    call,
    checked,
    dtype_bits,
    dtype_name,
    expect,
    get,
    int64,
    sizes_of,
)
from ._scalar import scalar_bits
from ._shortcut import shortened

VERSION = (1, 3)
COPY = {None: 0, True: 1, False: 2}
# The kinds of NumPy's type strings, with DLPack's codes and the names of the types.
TYPE_KINDS = {"i": (0, "int"), "u": (1, "uint"), "f": (2, "float"), "c": (5, "complex"), "b": (6, "bool")}
BYTE_ORDER = "<" if sys.byteorder == "little" else ">"


def as_dlpack_error(error: Error) -> Error:
    if isinstance(error, DeviceLostError | OutOfMemoryError | DLPackError):
        return error
    standard = DLPackError(*error.args)
    standard.code = error.code
    return standard


class _Info(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    size: int
    readonly: bool
    copied: bool
    place: Place
    device: int


class Memory(OnDevice):
    """What tensors and buffers have in common."""

    def view(self, shape: int | Sequence[int], dtype: object, *, strides: Sequence[int] | None = None, offset: int = 0) -> Tensor:
        """A tensor over the same memory. It starts offset bytes after the first element, and its strides are in elements."""
        sizes, steps = _numbers(shape), None if strides is None else _numbers(strides)
        if steps is not None and len(steps) != len(sizes):
            raise BadValueError(f"the shape {shape} does not have the strides {strides}")
        return Tensor._of(get("view", self, int64(offset, "the offset"), dtype_name(dtype).encode(), sizes, steps, len(sizes)))

    @property
    def address(self) -> int:
        """Where kernels see the first element. Call `mark_used` before a launch that reaches it so. It blocks."""
        return get("device_address", self)

    def mark_used(self, stream: Stream | CudaStream | None = None) -> None:
        """Keeps the memory for later work on a stream, which Backplane cannot see to use it."""
        call("stream_mark_used", stream_or_current(stream, self.device), self)


def _numbers(sizes: int | Sequence[int]) -> ctypes.Array[ctypes.c_int64]:
    numbers = [int64(n, "the size") for n in sizes_of(sizes)]
    return (ctypes.c_int64 * len(numbers))(*numbers)


_legacy_kept: set[int] = set()


def _keep_legacy_stream(device: Device) -> None:
    """To wrap CUDA's default stream anew would be most of an export's time."""
    if lending := device._state.lending:
        lending.streams.setdefault(0, Stream.wrap(0, device))
    _legacy_kept.add(device._handle)


class Tensor(Memory):
    """An array on a device. Make one with `empty` or `from_dlpack`."""

    __dlpack_c_exchange_api__: ClassVar[object]

    @cached_property
    def _info(self) -> _Info:
        return _Info(*_core.describe(self))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._info.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
        return self._info.strides

    @property
    def dtype(self) -> str:
        """NumPy's name for the type, such as "float32"."""
        return self._info.dtype

    @property
    def contiguous(self) -> bool:
        """Whether the elements lie side by side in row-major order."""
        shape = self.shape
        return 0 in shape or all(
            n == 1 or step == math.prod(shape[i + 1 :]) for i, (n, step) in enumerate(zip(shape, self.strides, strict=True))
        )

    @property
    def readonly(self) -> bool:
        return _Info(*_core.describe(self)).readonly  # Durable memory may have been sealed since.

    @property
    def copied(self) -> bool:
        """Whether the import that made it had to copy."""
        return self._info.copied

    @property
    def stream(self) -> Stream:
        """The stream that wrote it last, in which an export with no stream carries on."""
        return Stream._of(get("tensor_producer", self))

    def __repr__(self) -> str:
        try:
            return f"Tensor(shape={self.shape}, dtype={self.dtype!r}, device={str(self.device)!r})"
        except Error:
            return "Tensor(closed)"

    def __deepcopy__(self, _memo: object) -> Tensor:
        return self.to(self.device)

    def __array__(self, *_args: object, **_options: object) -> NoReturn:
        raise TypeError("use numpy.from_dlpack, with device='cpu' for a tensor on an accelerator")

    def to(self, device: Device | str) -> Tensor:
        """A row-major copy on a device, made on its current stream. It may block."""
        return Tensor._of(get("tensor_copy", self, working_stream(device)))

    def tobytes(self) -> bytes:
        """The elements in row-major order. It blocks until the work on them has finished."""
        self.stream.synchronize()
        data = ctypes.create_string_buffer(self._info.size)
        call("tensor_read", self, data, ctypes.c_int64(len(data)))
        return data.raw

    def write(self, data: bytes) -> None:
        """Sets the elements of a contiguous tensor, on the current stream."""
        data = memoryview(data).tobytes()
        call("tensor_write", self, working_stream(self.device), data, ctypes.c_int64(len(data)))

    def copy_from(self, source: Tensor, stream: Stream | CudaStream | None = None) -> None:
        """Queues a copy from a tensor of the same type and shape, with any strides. From another device it may block."""
        on = stream_or_current(stream, self.device)
        if expect(source, Tensor, "the source").device != self.device:
            source = Tensor._of(get("tensor_copy", source, on))
        call("tensor_copy_into", self, source, on)

    def fill(self, value: complex, stream: Stream | CudaStream | None = None) -> None:
        """Queues setting every element."""
        bits, size = scalar_bits(value, self.dtype), dtype_bits(self.dtype) // 8
        if bits is None or size == 0:
            raise BadValueError(f"a tensor of {self.dtype} cannot be filled with {value!r}")
        on, element = stream_or_current(stream, self.device), bits.to_bytes(size, sys.byteorder)
        if self.contiguous and element == element[:4] * max(size // 4, 1):
            return call("tensor_fill", self, on, element[:4], min(size, 4))
        with on:  # A device repeats at most four bytes, so this fills one element in parts, and spreads that.
            one = empty((), self.dtype)
        for at in range(0, size, 4):
            part = element[at : at + 4]
            call("tensor_fill", one.view(len(part), "uint8", offset=at), on, part, len(part))
        self.copy_from(one.view(self.shape, self.dtype, strides=[0] * len(self.shape)), on)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._info.place

    def __dlpack__(
        self,
        *,
        stream: int | None = -1,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Exports a capsule.

        Unlike in the array API standard, leaving `stream` out means -1: do not synchronize. Waiting on the
        default stream would ruin a graph capture. An explicit None does mean that stream.
        """
        legacy = max_version is None or max_version[0] < VERSION[0]
        try:
            if stream == 1 and self._info.device not in _legacy_kept:
                _keep_legacy_stream(Device._of(self._info.device))
            capsule = _core.export(self, stream, legacy, COPY[copy], dl_device)
            if capsule is None:
                number = None if stream is None else int64(stream, "the stream").value
                place = [checked(int(n), ctypes.c_int32, "the device").value for n in dl_device or (0, 0)]
                capsule = _core.export(self, number, legacy, COPY[copy], place)
        except Error as error:
            raise as_dlpack_error(error) from None
        if capsule is None:
            raise DLPackError(f"{dl_device} is not a DLPack device")
        return capsule

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Version 3. Some consumers ignore its stream, so outside a capture the data is made ready for the default one."""
        kind = next((kind for kind, (_, name) in TYPE_KINDS.items() if self.dtype.rstrip("0123456789") == name), None)
        if self._info.place[0] not in (CUDA, ROCM) or kind is None:
            raise AttributeError(f"{self!r} has no __cuda_array_interface__")
        producer, size, stream = self.stream, dtype_bits(self.dtype) // 8, 1
        if producer.is_capturing:
            stream = producer.native
        # The consumer keeps this tensor, which keeps the export.
        self._export = self.__dlpack__(stream=None if stream == 1 else -1, max_version=VERSION)
        _, address, _ = _core.peek(self._export) or (0, 0, 0)
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": f"{'|' if size == 1 else BYTE_ORDER}{kind}{size}",
            "data": (
                address if self._info.size else 0,
                self.readonly or "stable-addresses" not in self.device._state.capabilities,
            ),
            "strides": None if self.contiguous else tuple(size * step for step in self.strides),
            "stream": stream if self._info.place[0] == CUDA or stream != 1 else None,
        }


_NAMES: dict[object, str] = {}


@shortened(thread, Tensor, Device, _NAMES, "float32")
def empty(
    shape: int | Sequence[int], dtype: object = "float32", device: Device | str | None = None, *, pinned: bool = False
) -> Tensor:
    """A row-major tensor with undefined contents, allocated on the device's current stream.

    A pinned one lies in host memory, which `copy_from` reaches without blocking.
    """
    device = as_device(device)
    stream = thread.streams.get(device._handle) or device._state.default_stream  # To call working_stream would add a tenth.
    name = _NAMES.get(dtype) or _NAMES.setdefault(dtype, dtype_name(dtype))
    if not pinned and (tensor := _core.empty(Tensor, stream, shape, name)) is not None:
        return tensor
    sizes = _numbers(shape)
    if not pinned:
        return Tensor._of(get("tensor_new", stream, name.encode(), sizes, len(sizes)))
    size = (math.prod(max(n, 0) for n in sizes) * dtype_bits(name) + 7) // 8
    with contextlib.closing(Memory._of(get("pinned_new", device, int64(size, "the size")))) as memory:
        return memory.view(list(sizes), name)
