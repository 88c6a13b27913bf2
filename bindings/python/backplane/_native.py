"""Calls into libbackplane.so, whose API is in backplane.h. The frequent ones go through _core instead."""

import atexit
import ctypes
import functools
import json
import operator
import os
import sys
import threading
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

from . import _core

HERE = Path(__file__).resolve().parent
Handle = ctypes.c_uint64
_T = TypeVar("_T")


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


def _raise(code: int) -> NoReturn:
    error = _ERRORS.get(code, Error)(library().backplane_error().decode(errors="replace"))
    error.code = code
    raise error


@functools.cache
def _load() -> tuple[ctypes.CDLL, int]:
    loaded = ctypes.CDLL(str(HERE / "libbackplane.so"))
    loaded.backplane_error.restype = ctypes.c_char_p
    _core.bind(loaded._handle, _raise, DLPackError, threading.main_thread().ident or 0)
    return loaded, os.getpid()


def library() -> ctypes.CDLL:
    """Loads it at first use, so that a process which has only imported the package can fork."""
    loaded, process = _load()
    if process != os.getpid():
        raise Error("Backplane's threads do not survive a fork; start processes with the 'spawn' or 'forkserver' method")
    return loaded


@functools.cache
def _holding_the_gil() -> ctypes.PyDLL:
    return ctypes.PyDLL(str(HERE / "libbackplane.so"))


def read_environment() -> None:
    """Comes before a call that may load something. The GIL keeps other threads from changing os.environ meanwhile."""
    library()
    _holding_the_gil().backplane_read_environment()


def call(name: str, *args: object) -> None:
    """Calls backplane_NAME, without the GIL, and raises its error."""
    function = getattr(library(), "backplane_" + name)
    _core.begin()
    _core.check(function(*args))


def get(name: str, *args: object, kind: Any = Handle) -> int:
    """Calls a function whose last parameter is its result."""
    result = kind()
    call(name, *args, ctypes.byref(result))
    return int(result.value or 0)


def take(address: ctypes.c_void_p, size: int = -1) -> bytes:
    """Frees a result, and returns its bytes. With no size it is text."""
    try:
        return ctypes.string_at(address, size)
    finally:
        library().free(address)


def get_text(name: str, *args: object) -> str:
    return take(ctypes.c_void_p(get(name, *args, kind=ctypes.c_void_p))).decode(errors="replace")


def get_json(name: str, *args: object) -> Any:
    return json.loads(get_text(name, *args))


def checked(value: Any, kind: Any, what: str) -> Any:
    """Converts an integer, which ctypes alone would wrap around silently."""
    try:
        converted = kind(operator.index(value))
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {value!r}") from None
    if converted.value != value:
        raise BadValueError(f"{what} {value} is out of range")
    return converted


def expect(value: object, kind: type[_T], what: str) -> _T:
    """Checks a type, since ctypes would pass a string's address for a handle."""
    if not isinstance(value, kind):
        raise TypeError(f"{what} must be a {kind.__name__}, not {value!r}")
    return value


def sizes_of(value: Any) -> list[int]:
    """One size or several, as a list."""
    return list(value) if hasattr(value, "__iter__") else [value]


def int64(value: int, what: str) -> Any:
    return checked(value, ctypes.c_int64, what)


def dtype_name(dtype: object) -> str:
    """The name of a type given as a string, or as NumPy's or PyTorch's object for it."""
    return str(dtype.__name__ if isinstance(dtype, type) else dtype).removeprefix("torch.")


@functools.cache
def dtype_bits(name: str) -> int:
    return get("dtype_bits", name.encode(), kind=ctypes.c_int64)


class Owned(_core.Handle):
    """Owns a handle, until it is closed or collected."""

    def __init__(self, handle: int) -> None:
        self._handle = handle

    @classmethod
    def _of(cls, handle: int) -> Self:
        owner = cls.__new__(cls)
        owner._handle = handle
        return owner

    @property
    def _as_parameter_(self) -> Handle:
        return Handle(self._handle)

    def close(self) -> None:
        """Releases it now. Queued work is not disturbed."""
        call("close", self)

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled")


# The race checker passes over the frames of these packages.
INNER_PACKAGES = {__package__, "contextlib"}


def _name_caller() -> None:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in INNER_PACKAGES:
        frame = frame.f_back
    library().backplane_set_caller(os.fsencode(f"{frame.f_code.co_filename}:{frame.f_lineno}"))


def checks_races() -> bool:
    return os.environ.get("BACKPLANE_SANITIZE", "").lower() in ("1", "t", "true")


_starting = threading.Lock()


@functools.cache
def _start(isolated: bool, progress: float | None) -> Owned:
    if checks_races():
        _core.name_callers(_name_caller)
    option = (ctypes.c_char_p * 3)(None, b"progress", f"{progress or 0:f}s".encode())
    started = Owned(get("runtime_new_with", bytes(HERE / "backplane") if isolated else None, option, progress is not None))
    # Producers' deleters need the interpreter, so they run before it ends.
    atexit.register(started.__del__)
    atexit.register(_core.end_loans)
    return started


def runtime(isolated: bool = False, progress: float | None = None) -> Owned:
    read_environment()
    with _starting:
        return _start(bool(isolated), progress)
