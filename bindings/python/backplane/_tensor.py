"""Tensors, and the DLPack protocol."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NoReturn

from ._device import Device, OnDevice, Stream, as_device, current_stream, guarded_device, scope
from ._native import (
    DeviceLostError,
    DLPackError,
    Error,
    Handle,
    OutOfMemoryError,
    call,
    checked,
    dtype_name,
    get,
    library,
    runtime,
    sizes_of,
)

_VERSION = (1, 3)
_COPY = {None: 0, True: 1, False: 2}
_HOST_TYPES = (1, 3, 11)


class _Request(ctypes.Structure):
    _fields_ = (
        ("stream", ctypes.c_int64),
        *((name, ctypes.c_int32) for name in ("default_stream", "legacy", "copy", "device_type", "device_id")),
    )


class _Info(ctypes.Structure):
    _fields_ = (
        ("shape", ctypes.c_int64 * 64),
        ("strides", ctypes.c_int64 * 64),
        ("size", ctypes.c_int64),
        *((name, ctypes.c_int32) for name in ("ndim", "readonly", "copied", "device_type", "device_id")),
        ("dtype", ctypes.c_char * 44),
    )


_Pointer = ctypes.c_void_p
_Producer = ctypes.CFUNCTYPE(
    ctypes.c_int32, _Pointer, ctypes.POINTER(_Request), ctypes.POINTER(_Pointer), ctypes.POINTER(ctypes.c_int32)
)


def _python(name: str, result: Any, *params: Any) -> Any:
    """A prototype of our own, since other packages set theirs on ctypes.pythonapi."""
    return ctypes.PYFUNCTYPE(result, *params)((name, ctypes.pythonapi))


_capsule_new = _python("PyCapsule_New", ctypes.py_object, _Pointer, _Pointer, _Pointer)
_capsule_is = _python("PyCapsule_IsValid", ctypes.c_int, ctypes.py_object, _Pointer)
_capsule_get = _python("PyCapsule_GetPointer", _Pointer, ctypes.py_object, _Pointer)
_capsule_rename = _python("PyCapsule_SetName", ctypes.c_int, ctypes.py_object, _Pointer)


@contextlib.contextmanager
def _as_dlpack_errors() -> Iterator[None]:
    try:
        yield
    except (DeviceLostError, OutOfMemoryError, DLPackError):
        raise
    except Error as error:
        standard = DLPackError(*error.args)
        standard.code = error.code
        raise standard from None


def _consume(capsule: object) -> tuple[int, bool]:
    """Takes a capsule's struct, and says whether it is the legacy one."""
    for legacy in (False, True):
        fresh, used = (library().backplane_capsule_name(legacy, used) for used in (False, True))
        if _capsule_is(capsule, used):
            raise DLPackError("the capsule was already consumed")
        if _capsule_is(capsule, fresh):
            address = _capsule_get(capsule, fresh)
            _capsule_rename(capsule, used)
            return address, legacy
    raise DLPackError(f"{capsule!r} is not a DLPack capsule")


class Tensor(OnDevice):
    """An array on a device. Make one with `empty` or `from_dlpack`."""

    @cached_property
    def _info(self) -> _Info:
        info = _Info()
        call("tensor_describe", self, ctypes.byref(info))
        return info

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._info.shape[: self._info.ndim])

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
        return tuple(self._info.strides[: self._info.ndim])

    @property
    def dtype(self) -> str:
        """NumPy's name for the type, such as "float32"."""
        return str(self._info.dtype.decode())

    @property
    def readonly(self) -> bool:
        return bool(self._info.readonly)

    @property
    def copied(self) -> bool:
        """Whether the import that made it had to copy."""
        return bool(self._info.copied)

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
        return Tensor._of(get("tensor_copy", self, current_stream(device)))

    def tobytes(self) -> bytes:
        """The elements in row-major order. It blocks until the work on them has finished."""
        self.stream.synchronize()  # Unlike the read, this can be interrupted.
        data = ctypes.create_string_buffer(self._info.size)
        call("tensor_read", self, data, ctypes.c_int64(len(data)))
        return data.raw

    def write(self, data: bytes) -> None:
        """Sets the elements of a contiguous tensor, on the current stream."""
        data = memoryview(data).tobytes()
        call("tensor_write", self, current_stream(self.device), data, ctypes.c_int64(len(data)))

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._info.device_type, self._info.device_id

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
        legacy = max_version is None or max_version[0] < _VERSION[0]
        with _as_dlpack_errors():
            request = _Request(
                checked(-1 if stream is None else stream, ctypes.c_int64, "the stream"),
                stream is None,
                legacy,
                _COPY[copy],
                *(checked(int(n), ctypes.c_int32, "the device") for n in dl_device or (0, 0)),
            )
            address = get("tensor_export", self, ctypes.byref(request), kind=_Pointer)
        destructor = ctypes.cast(library().backplane_capsule_destructor, _Pointer)
        return _capsule_new(address, library().backplane_capsule_name(legacy, False), destructor)


def empty(shape: int | Sequence[int], dtype: object = "float32", device: Device | str | None = None) -> Tensor:
    """A row-major tensor with undefined contents, allocated on the device's current stream."""
    sizes = [checked(n, ctypes.c_int64, "the size") for n in sizes_of(shape)]
    dims = (ctypes.c_int64 * len(sizes))(*sizes)
    return Tensor._of(get("tensor_new", current_stream(device), dtype_name(dtype).encode(), dims, len(sizes)))


def from_dlpack(x: Any, /, *, device: Device | str | None = None, copy: bool | None = None) -> Tensor:
    """A tensor that shares the memory of x, ready for the current stream.

    x has the DLPack methods, or is a capsule. By default the device is the current one if that can address x,
    and else the one where x lies. `Tensor.copied` tells whether sharing was impossible.
    """
    with _as_dlpack_errors():
        if type(x).__name__ == "PyCapsule":
            stream = Handle(0) if device is None else current_stream(device)
            owner = runtime(), scope(), stream
            address, legacy = _consume(x)
            return Tensor._of(get("tensor_adopt", *owner, _Pointer(address), legacy, _COPY[copy]))
        kind, number = (checked(int(n), ctypes.c_int32, "the device").value for n in x.__dlpack_device__())
        target = _device_of(kind, number) if device is None else as_device(device)
        return _import(x, current_stream(target), kind, number, copy)


def _device_of(kind: int, number: int) -> Device:
    current = guarded_device()
    if current and current.info()["dlpack"] == ([1, 0] if kind in _HOST_TYPES else [kind, number]):
        return current
    if kind in _HOST_TYPES:
        return Device("cpu")
    return Device._of(get("runtime_device_of", runtime(), kind, number))


def _import(x: Any, stream: Stream, kind: int, number: int, copy: bool | None) -> Tensor:
    raised: list[BaseException] = []

    def produce(_context: int, request: Any, managed: Any, legacy: Any) -> int:
        order = None if request[0].default_stream else request[0].stream
        try:
            try:
                capsule = x.__dlpack__(stream=order, max_version=_VERSION, copy=False if copy is False else None)
            except TypeError:  # A producer from before DLPack 1.0.
                capsule = x.__dlpack__(stream=order)
            managed[0], legacy[0] = _consume(capsule)
        except BaseException as error:  # It cannot cross C, so it is raised again below.
            raised.append(error)
        return len(raised)

    try:
        return Tensor._of(get("tensor_import", stream, kind, number, _Producer(produce), None, _COPY[copy]))
    except Error:
        if raised:
            raise raised.pop() from None
        raise
