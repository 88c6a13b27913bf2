"""Calls into libbackplane.so, whose API is in backplane.h."""

import atexit
import ctypes
import functools
import json
import threading
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
LIBRARY = ctypes.CDLL(str(HERE / "libbackplane.so"))
LIBRARY.backplane_error.restype = ctypes.c_char_p
LIBRARY.backplane_capsule_name.restype = ctypes.c_void_p

Handle = ctypes.c_uint64


class Error(RuntimeError):
    """A failed call. `code` is one of the numbers in backplane.h."""

    code = 0


class OutOfMemoryError(Error, MemoryError):
    """The device is full, and stays usable."""


class DeviceLostError(Error):
    """The device or its plugin is gone. Make the `Device` again."""


class BadValueError(Error, ValueError):
    """An argument that the call never accepts."""


class DLPackError(Error, BufferError, ValueError):
    """A tensor that cannot be shared as asked. The array API standard names both bases."""


_ERRORS = {2: BadValueError, 3: BadValueError, 5: BadValueError, 6: OutOfMemoryError, 10: DeviceLostError}


def call(name: str, *args: object) -> None:
    """Calls backplane_NAME, without the GIL, and raises its error."""
    code = getattr(LIBRARY, "backplane_" + name)(*args)
    if code:
        error = _ERRORS.get(code, Error)(LIBRARY.backplane_error().decode(errors="replace"))
        error.code = code
        raise error


def get(name: str, *args: object, kind: Any = Handle) -> int:
    """Calls a function whose last parameter is its result."""
    result = kind()
    call(name, *args, ctypes.byref(result))
    return int(result.value or 0)


def get_json(name: str, *args: object) -> Any:
    address = ctypes.c_void_p(get(name, *args, kind=ctypes.c_void_p))
    try:
        return json.loads(ctypes.string_at(address))
    finally:
        LIBRARY.free(address)


def checked(value: int, kind: Any, what: str) -> Any:
    """Converts an integer, which ctypes alone would wrap around silently."""
    converted = kind(value)
    if converted.value != value:
        raise BadValueError(f"{what} {value} is out of range")
    return converted


class Owned:
    """Owns a handle, until it is closed or collected."""

    def __init__(self, handle: int) -> None:
        self._as_parameter_ = Handle(handle)

    def close(self) -> None:
        """Releases it now. Queued work is not disturbed."""
        call("close", self)

    # The default keeps the function reachable while the interpreter is ending.
    def __del__(self, close: Any = LIBRARY.backplane_close) -> None:
        if "_as_parameter_" in self.__dict__:
            close(self)


_starting = threading.Lock()


@functools.cache
def _start(isolated: bool) -> Handle:
    handle = Handle(get("runtime_new", bytes(HERE / "backplane") if isolated else None))
    # Producers' deleters need the interpreter, so they run before it ends.
    atexit.register(LIBRARY.backplane_close, handle)
    return handle


def runtime(isolated: bool = False) -> Handle:
    with _starting:
        return _start(isolated)
