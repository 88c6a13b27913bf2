"""Events for Triton's do_bench, which count an isolated kernel's own time.

do_bench records its events in the program's stream, where PyTorch's operators run. An isolated launch holds that stream
for longer than its kernel runs, since it waits twice, may copy, and makes the GPU switch between processes. So each such
launch is noted as a detour, and the time between two events counts each detour as its kernel's time alone.
"""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Callable

from .. import _native
from .._native import BadValueError, Stream

# do_bench overwrites this much before each run, so that the kernel finds nothing in the GPU's cache.
CACHE_BYTES = 256 << 20


def keep_busy(stream: Stream, rounds: int) -> None:
    """Queues work that overwrites the GPU's cache, once for each round.

    On an idle GPU, the time between two events also counts what the host does between them. Behind this work it does not.
    """
    with stream:
        cache = _native.empty(CACHE_BYTES // 4, "int32")
    for _ in range(rounds):
        cache.fill(0, stream)


def between_events(launch: Callable[[], None], stream: Stream) -> tuple[_native.Event, _native.Event]:
    """Queues a launch on an idle stream, between two timed events."""
    start, end = (_native.Event(stream.device, timing=True) for _ in range(2))
    keep_busy(stream, 3)
    start.record(stream)
    launch()
    end.record(stream)
    return start, end


@dataclasses.dataclass
class _Detour:
    """An isolated launch. Its two events are in the program's stream, and seconds is the time of its kernel."""

    ends: tuple[_native.Event, _native.Event] | None = None
    seconds: float = 0
    next: _Detour | None = None


class _Timeline(threading.local):
    def __init__(self) -> None:
        # Only events refer to earlier detours, so a detour is freed once no event was recorded before it.
        self.latest = _Detour()
        self.events: weakref.WeakSet[Event] = weakref.WeakSet()


class Clock:
    """The detours of each thread."""

    def __init__(self, framework_stream: Callable[[], Stream]) -> None:
        self.framework_stream, self.timeline = framework_stream, _Timeline()

    def mark(self) -> _native.Event:
        """A timed event, recorded in the program's stream."""
        stream = self.framework_stream()
        event = _native.Event(stream.device, timing=True)
        event.record(stream)
        return event

    def begin_detour(self) -> _native.Event | None:
        """Returns None if no event could measure the launch."""
        return self.mark() if self.timeline.events else None

    def end_detour(self, began: _native.Event, seconds: float) -> None:
        keep_busy(self.framework_stream(), 3)
        detour = _Detour((began, self.mark()), seconds)
        self.timeline.latest.next = detour
        self.timeline.latest = detour


class Event:
    """What do_bench needs of torch.cuda.Event."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._recorded: tuple[_native.Event, _Detour] | None = None

    def record(self) -> None:
        self._recorded = self._clock.mark(), self._clock.timeline.latest
        self._clock.timeline.events.add(self)

    def _record(self) -> tuple[_native.Event, _Detour]:
        if self._recorded is None:
            raise BadValueError("the event was never recorded")
        return self._recorded

    def synchronize(self) -> None:
        self._record()[0].synchronize()

    def elapsed_time(self, end: Event) -> float:
        """The milliseconds from this event to end."""
        (first, detour), (last, final) = self._record(), end._record()
        seconds = first.elapsed(last)
        while detour is not final and detour.next is not None:
            detour = detour.next
            assert detour.ends  # Only the first of a thread has none.
            seconds += detour.seconds - detour.ends[0].elapsed(detour.ends[1])
        return 1e3 * seconds
