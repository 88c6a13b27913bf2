"""Arrays that have only `__cuda_array_interface__`, such as Numba's, as DLPack producers."""

import ctypes
import functools
import os
from typing import Any

from . import _core
from ._device import CUDA, Place, Stream
from ._native import DLPackError
from ._tensor import BYTE_ORDER, TYPE_KINDS

_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL(os.environ.get("BACKPLANE_CUDA_LIBRARY") or "libcuda.so.1")


class CudaArray:
    """It keeps the array. The protocol does not say which GPU has the memory, so this asks the driver."""

    def __init__(self, array: Any) -> None:
        self._array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__
        address, ordinal = self.__cuda_array_interface__["data"][0], ctypes.c_int(0)
        if address and _driver().cuPointerGetAttribute(
            ctypes.byref(ordinal), _POINTER_ATTRIBUTE_DEVICE_ORDINAL, ctypes.c_uint64(address)
        ):
            raise DLPackError(f"CUDA has no memory at {address:#x}, where a {type(array).__name__} says that it lies")
        self._place = CUDA, ordinal.value

    def __dlpack_device__(self) -> Place:
        return self._place

    def __dlpack__(self, *, stream: int | None = -1, **_options: object) -> object:
        interface = self.__cuda_array_interface__
        typestr, strides, (address, readonly) = interface["typestr"], interface.get("strides"), interface["data"]
        if typestr[0] not in ("|", BYTE_ORDER) or typestr[1] not in TYPE_KINDS or interface.get("mask") is not None:
            raise DLPackError(f"DLPack cannot describe a masked array, or one of {typestr!r}")
        size = int(typestr[2:])
        if strides is not None and any(step % size for step in strides):
            raise DLPackError(f"the strides {strides} are not whole elements of {typestr!r}")
        if stream != -1 and interface.get("stream") is not None:
            device = f"cuda:{self._place[1]}"
            theirs = interface["stream"] if interface["stream"] != 2 else 1  # The legacy stream follows the per-thread one.
            Stream.wrap(stream or 0, device).wait(Stream.wrap(theirs, device))
        facts = address, *self._place, TYPE_KINDS[typestr[1]][0], 8 * size, int(readonly)
        return _core.lend(self._array, facts, list(interface["shape"]), (strides and [step // size for step in strides]) or None)
