"""Devices, streams, events and graphs, and what is current in each thread."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, Self

from . import _core
from ._native import BadValueError, Handle, Owned, call, checked, expect, get, get_json, runtime

# A DLPack device: its type and its number.
Place = tuple[int, int]
HOST: Place = (1, 0)
CUDA, ROCM = 2, 10


class CudaStream(Protocol):
    """Another library's stream, such as PyTorch's, CuPy's or cuda.core's."""

    def __cuda_stream__(self) -> tuple[int, int]: ...


class Lending(NamedTuple):
    """What the native launch needs to take a framework's tensors where they lie."""

    place: Place
    # The C exchange table of each type of tensor, or None.
    tables: dict[type, object]
    # The frameworks' streams that are never destroyed, and so stay wrapped, by their native handles.
    streams: dict[int, Stream]


class Usual(NamedTuple):
    """What the native core needs of a device."""

    device: int
    default_stream: Stream
    lending: Lending | None


exchange_tables: dict[type, object] = {}


class _State:
    """What all the Device objects of one device share."""

    def __init__(self, handle: int) -> None:
        info = get_json("device_info", Handle(handle))
        self.place: Place = tuple(info["dlpack"])
        self.capabilities = frozenset(info["capabilities"] or ())
        self.default_stream = Stream._of(get("stream_default", Handle(handle)))
        # Whether it takes any aligned tensor of its place without a copy, and can write it.
        self.shares = (
            info["mode"] != "process" and info["import_alignment"] <= 1 and {"dlpack", "stable-addresses"} <= self.capabilities
        )
        native = self.shares and "native" in self.capabilities and self.place[0] in (CUDA, ROCM)
        self.lending = Lending(self.place, exchange_tables, {}) if native else None


_state_of = functools.cache(_State)


class _Thread(threading.local):
    def __init__(self) -> None:
        # Each `with` has its device, and the streams that were current before it.
        self.guards: list[tuple[Device, dict[int, Stream]]] = []
        # The streams that a `with` has made current, by their devices' handles.
        self.streams: dict[int, Stream] = {}


thread = _Thread()


def guarded_device() -> Device | None:
    return thread.guards[-1][0] if thread.guards else None


def current_device() -> Device:
    """The device of this thread's innermost `with`, or else the default one."""
    return as_device(None)


def current_stream(device: Device | str | None = None) -> Stream:
    """This thread's current stream on a device, by default the current one."""
    return working_stream(device)._retain()


def working_stream(device: Device | str | None) -> Stream:
    """The current stream itself, which must not be handed to the program: that could close it."""
    if not isinstance(device, Device):
        device = as_device(device)
    return thread.streams.get(device._handle) or device._state.default_stream


def stream_or_current(stream: Stream | CudaStream | None, device: Device | None) -> Stream:
    if stream is None:
        return working_stream(device)
    if not isinstance(stream, Stream) and hasattr(stream, "__cuda_stream__"):
        return Stream.wrap(stream, device)
    return expect(stream, Stream, "stream")


_selected: dict[str | bytes, Device] = {}


def as_device(device: Device | str | None) -> Device:
    if isinstance(device, Device):
        return device
    if device is None and thread.guards:
        return thread.guards[-1][0]
    selector = "" if device is None else expect(device, str, "a device")
    key = selector or _core.default_selector()
    found = _selected.get(key)
    if found is None or not _core.alive(found._handle):
        found = _selected[key] = Device(selector)
    return found


def devices() -> list[str]:
    """The names of all devices, such as "cuda:0". It loads every backend."""
    return [info["name"] for info in get_json("runtime_devices", runtime())]


class _Guardable:
    def __exit__(self, *exception: object) -> None:
        thread.streams = thread.guards.pop()[1]


class Device(_Guardable):
    """A device, chosen by a selector such as "cuda:0" or "gpu,cpu". `with` makes it current.

    An isolated one runs in a plugin process, so that a fault does not end this one. With `progress` it is also
    lost when one queued operation has run for that many seconds. Each such value has a process of its own.
    """

    _handle: int
    _state: _State
    _usual: Usual

    def __init__(self, selector: str = "", *, isolated: bool = False, progress: float | None = None) -> None:
        if progress is not None and not isolated:
            raise BadValueError("only an isolated device can have a deadline for progress")
        self._become(get("runtime_device", runtime(isolated, progress), expect(selector, str, "a device").encode()))

    def _become(self, handle: int) -> Self:
        self._handle, self._as_parameter_, self._state = handle, Handle(handle), _state_of(handle)
        self._usual = Usual(handle, self._state.default_stream, self._state.lending)
        return self

    @classmethod
    @functools.cache
    def _of(cls, handle: int) -> Device:
        return cls.__new__(cls)._become(handle)

    def __enter__(self) -> Self:
        thread.guards.append((self, thread.streams))
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and self._handle == other._handle

    def __hash__(self) -> int:
        return self._handle

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Device, isolated=self.info()["mode"] == "process"), (str(self),)

    def __str__(self) -> str:
        return str(self.info()["name"])

    def __repr__(self) -> str:
        return f"Device({str(self)!r})"

    def info(self) -> dict[str, Any]:
        """What backplane.h lists for a device: its name, model, mode, capabilities and allocated bytes among them."""
        return dict(get_json("device_info", self))

    @property
    def properties(self) -> dict[str, int | str]:
        """Facts by their names, such as "compute-units"."""
        return dict(self.info()["properties"] or {})

    def synchronize(self) -> None:
        """Blocks until the work on all its streams has finished."""
        call("synchronize", self)

    def empty_cache(self) -> None:
        """Gives cached memory back to the backend. It blocks for the work that uses it."""
        call("device_empty_cache", self)

    @property
    def lost(self) -> bool:
        """Whether it is known to be lost. It calls no driver."""
        return not _core.alive(self._handle)

    def reset(self) -> None:
        """Kills the plugin of an isolated device, whatever that is doing. It does not block."""
        call("device_reset", self)

    def health(self) -> dict[str, Any]:
        """Its backend's losses by cause, restarts and spares, and the seconds that the last recovery took."""
        return dict(get_json("device_health", self))

    @property
    def is_spare(self) -> bool:
        """Whether it stands by for another. It cannot write durable memory until it takes over."""
        return bool(self.health()["is_spare"])


class OnDevice(Owned):
    @property
    def device(self) -> Device:
        return Device._of(get("device_of", self))


class _Waitable(OnDevice):
    @property
    def id(self) -> int:
        return get("id", self)

    def query(self) -> bool:
        """Whether its work has finished. It does not block."""
        return bool(get("query", self, kind=ctypes.c_int32))

    def synchronize(self) -> None:
        """Blocks until its work has finished."""
        call("synchronize", self)


class Stream(_Waitable, _Guardable):
    """A queue of work. `with` makes it and its device current."""

    # The object that a wrapped stream came from, which would destroy it.
    _owner: object = None

    def __init__(self, device: Device | str | None = None, *, priority: int = 0) -> None:
        super().__init__(get("stream_new", as_device(device), checked(priority, ctypes.c_int32, "the priority")))

    @classmethod
    def wrap(cls, native: int | CudaStream, device: Device | str | None = None) -> Self:
        """Another library's stream. An object with `__cuda_stream__` is kept, and a bare handle must outlive the result."""
        protocol = getattr(native, "__cuda_stream__", (0, native))
        version, handle = protocol() if callable(protocol) else protocol  # It was an attribute at first.
        if version != 0:
            raise BadValueError(f"{native!r} has version {version} of __cuda_stream__, and only 0 is known")
        stream = cls._of(get("stream_wrap", as_device(device), checked(handle, ctypes.c_size_t, "the stream")))
        stream._owner = native
        return stream

    def _retain(self) -> Stream:
        same = Stream._of(get("stream_retain", self))
        same._owner = self._owner
        return same

    def __enter__(self) -> Self:
        device, kept = self.device, self._retain()
        thread.guards.append((device, thread.streams))
        thread.streams = thread.streams | {device._handle: kept}
        return self

    @property
    def native(self) -> int:
        """The vendor's handle."""
        return get("stream_native", self, kind=ctypes.c_size_t)

    def __cuda_stream__(self) -> tuple[int, int]:
        if self.device._state.place[0] not in (CUDA, ROCM):
            raise BadValueError(f"a stream of {self.device} is no CUDA stream")
        return 0, self.native

    @property
    def is_capturing(self) -> bool:
        return bool(get("stream_is_capturing", self, kind=ctypes.c_int32))

    def wait(self, other: Event | Stream | CudaStream) -> None:
        """Makes later work wait for an event, or for another stream's work so far."""
        if not isinstance(other, Event | Stream) and hasattr(other, "__cuda_stream__"):
            other = Stream.wrap(other, self.device)
        call("stream_wait", self, other if isinstance(other, Event) else expect(other, Stream, "what is no Event"))

    @contextlib.contextmanager
    def capture(self, pool: GraphPool | None = None) -> Iterator[Graph]:
        """Makes the stream current, and captures the block's work into the graph."""
        graph = Graph(0)
        with self:
            if pool is None:
                call("stream_begin_capture", self)
            else:
                call("stream_begin_capture_in", self, expect(pool, GraphPool, "pool"))
            try:
                yield graph
            except BaseException:
                with contextlib.suppress(RuntimeError):
                    Graph(get("stream_end_capture", self)).close()
                raise
            graph._handle = get("stream_end_capture", self)


class Graph(Owned):
    """Captured work, from `Stream.capture`. It keeps the tensors that it uses."""

    def replay(self, stream: Stream | CudaStream | None = None) -> None:
        call("stream_replay", stream_or_current(stream, None), self)


class GraphPool(Owned):
    """Memory for the temporaries of the graphs that are captured with it. Their replays take turns."""

    def __init__(self, device: Device | str | None = None) -> None:
        super().__init__(get("graph_pool_new", as_device(device)))


class Event(_Waitable):
    """A point in a stream."""

    def __init__(self, device: Device | str | None = None, *, timing: bool = False) -> None:
        super().__init__(get("event_new", as_device(device), timing))

    def record(self, stream: Stream | CudaStream | None = None) -> None:
        call("event_record", self, stream_or_current(stream, self.device))

    def elapsed(self, end: Event) -> float:
        """The seconds from this event to end."""
        return get("event_elapsed", self, expect(end, Event, "end"), kind=ctypes.c_int64) / 1e9
