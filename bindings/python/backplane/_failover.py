"""Keeping a program's work on a device across losses of that device."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import weakref
from collections.abc import Callable, Iterator
from typing import Generic, Self, TypeVar

from ._device import Device
from ._native import Error, Owned, call, expect, get

_T = TypeVar("_T")
_Preparer = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_uint64, ctypes.c_void_p, ctypes.c_int64)


class Failover(Owned, Generic[_T]):
    """Calls `prepare` for a device, and again for each successor of it. It blocks meanwhile.

    `prepare` runs with the device current, on any thread, and never twice at once. It loads modules, attaches durable
    memory and captures graphs, and returns what the program needs of them. With `spare`, a second plugin process is
    prepared ahead of a loss.
    """

    def __init__(self, device: Device, prepare: Callable[[Device], _T], *, spare: bool = False) -> None:
        # The callback must not refer to self, or its thread could be the one that closes the failover, and wait for itself.
        made: dict[Device, _T] = {}
        raised: dict[str, BaseException] = {}

        def callback(_context: int, handle: int, cause: int, room: int) -> int:
            try:
                for lost in [old for old in list(made) if old.lost]:
                    del made[lost]
                with Device._of(handle) as fresh:
                    made[fresh] = prepare(fresh)
                raised.clear()
                return 0
            except BaseException as error:  # It cannot cross C, so it is raised again by the call that it fails.
                text = repr(error).encode(errors="replace")[:room]
                raised["latest"] = error
                ctypes.memmove(cause, text, len(text))
                return 1

        self._made, self._raised, self._callback = made, raised, _Preparer(callback)
        with self._raising():
            super().__init__(get("failover_new", expect(device, Device, "the device"), self._callback, None, bool(spare)))
        _open.add(self)
        atexit.unregister(_close_all)
        atexit.register(_close_all)

    @contextlib.contextmanager
    def _raising(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            cause = self._raised.get("latest")
            if cause is not None and repr(cause)[:100] in str(error):
                raise cause from None
            raise

    def current(self) -> _T:
        """What `prepare` returned for the live device. After a loss it blocks until the next is ready."""
        while True:
            with self._raising():
                device = Device._of(get("failover_current", self))
            with contextlib.suppress(KeyError):  # It was lost just now.
                return self._made[device]

    def wait_spare(self) -> None:
        """Blocks until a spare is ready, and raises why if the latest was not."""
        with self._raising():
            call("failover_wait_spare", self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


_open: weakref.WeakSet[Owned] = weakref.WeakSet()


def _close_all() -> None:
    """A spare must not be prepared while the interpreter ends."""
    for failover in list(_open):
        failover.__del__()
