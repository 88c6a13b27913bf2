"""Memory with no type: buffers, and durable memory."""

from __future__ import annotations

import ctypes
from typing import Self

from ._device import Device, as_device, working_stream
from ._native import Owned, call, checked, get, int64
from ._tensor import Memory


class Buffer(Memory):
    """Bytes on a device, of which `view` makes tensors. A kernel takes it for a tensor of any type.

    With a capacity it grows in place, up to that many bytes, so a graph that was captured with it reaches the new part.
    """

    def __init__(self, size: int, device: Device | str | None = None, *, capacity: int | None = None) -> None:
        if capacity is None:
            super().__init__(get("buffer_new", working_stream(device), int64(size, "the size")))
        else:
            super().__init__(get("growing_new", as_device(device), int64(size, "the size"), int64(capacity, "the capacity")))

    @property
    def size(self) -> int:
        return get("buffer_size", self, kind=ctypes.c_int64)

    def resize(self, size: int) -> None:
        """Keeps the contents. With no capacity it moves them, and views and graphs keep the old memory."""
        call("buffer_resize", self, int64(size, "the size"))


class _DurableInfo(ctypes.Structure):
    _fields_ = (("size", ctypes.c_int64), ("torn", ctypes.c_int32), ("keeps_address", ctypes.c_int32))


class Durable(Owned):
    """Memory that outlives its device's plugin process. With a capacity, its buffers grow in place."""

    def __init__(self, size: int, device: Device | str | None = None, *, capacity: int | None = None) -> None:
        super().__init__(get("durable_new", as_device(device), int64(size, "the size"), int64(capacity or 0, "the capacity")))

    @classmethod
    def from_fd(cls, fd: int, device: Device | str | None = None) -> Self:
        """The sealed memory that `export` gave fd for, in this process or another. The caller closes fd. It blocks."""
        return cls._of(get("durable_import", as_device(device), checked(fd, ctypes.c_int32, "the descriptor")))

    def _describe(self) -> _DurableInfo:
        info = _DurableInfo()
        call("durable_describe", self, ctypes.byref(info))
        return info

    @property
    def size(self) -> int:
        return int(self._describe().size)

    @property
    def torn(self) -> bool:
        """Whether a device was lost while a write had not been seen to finish. It stays so until `clear_torn`."""
        return bool(self._describe().torn)

    @property
    def keeps_address(self) -> bool:
        """Whether its `address` is the same in every plugin process."""
        return bool(self._describe().keeps_address)

    def clear_torn(self) -> None:
        """Says that the contents have been repaired, on a device that it was attached to after the loss."""
        call("durable_clear_torn", self)

    def attach(self, device: Device | str | None = None) -> Buffer:
        """The memory on its device, on a successor of that, or on a spare. It blocks."""
        return Buffer._of(get("durable_attach", self, as_device(device)))

    def seal(self) -> None:
        """Makes it read-only for good, so that a wild write faults and changes nothing. It blocks for the work on it."""
        call("durable_seal", self)

    def export(self) -> int:
        """A file descriptor of sealed memory, which the caller closes. The memory lasts while any copy of that is open."""
        return get("durable_export", self, kind=ctypes.c_int32)
