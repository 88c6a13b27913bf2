"""Launching one compiled Triton kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from triton.runtime import _allocation

from .._native import Device, Kernel, Module, Stream, Visit
from ._signature import POINTER, part_of, pointer
from ._target import Target
from ._timing import between_events

_WARP = 32
_Hook = Callable[[object], None] | None


class Launcher:
    """Triton makes one for each compiled kernel, and calls it for each launch."""

    def __init__(self, target: Target, source: Any, metadata: Any) -> None:
        self._target, self._metadata = target, metadata
        forms = iter(getattr(metadata, "tensordesc_meta", None) or ())
        self._parts = [part_of(kind, forms, target.ordinal) for kind in source.signature.values()]
        # Triton adds two pointers, to scratch memory for the kernel and for its profiler.
        self._params = [param for part in self._parts for param in part.params] + [POINTER, POINTER]
        self._cubin = b""
        self._loaded: tuple[Device, Kernel] | None = None

    def load(self, cubin: bytes) -> dict[str, int]:
        """Gives it its code, and returns `Kernel.info`."""
        self._cubin = cubin
        return self._kernel_on(self._target.live()).info()

    def _kernel_on(self, device: Device) -> Kernel:
        loaded = self._loaded
        if loaded is None or loaded[0] != device:
            loaded = self._loaded = device, Module(self._cubin, "cubin", device).kernel(self._metadata.name, *self._params)
        return loaded[1]

    def __call__(
        self,
        x: int,
        y: int,
        z: int,
        stream: int | None,
        _function: object,
        _packed: object,
        about: object,
        enter: _Hook,
        leave: _Hook,
        *args: Any,
    ) -> None:
        if enter is not None:
            enter(about)
        if x * y * z > 0:
            self._launch((x * self._metadata.num_ctas, y, z), stream, args)
        if leave is not None:
            leave(about)

    def _launch(self, grid: tuple[int, int, int], native: int | None, args: Sequence[Any]) -> None:
        target, metadata, device = self._target, self._metadata, self._target.live()
        kernel, visit, blocks = self._kernel_on(device), Visit(device), grid[0] * grid[1] * grid[2]
        values = [
            value for i, (part, arg) in enumerate(zip(self._parts, args, strict=True)) for value in part.convert(visit, i, arg)
        ]
        for size, alignment, allocator in (
            (metadata.global_scratch_size, metadata.global_scratch_align, _allocation._allocator),
            (metadata.profile_scratch_size, metadata.profile_scratch_align, _allocation._profile_allocator),
        ):
            values.append(pointer(visit, len(args), allocator.get()(blocks * size, alignment, native) if size else None))

        def prepare(on: Stream) -> Callable[[], None]:
            return functools.partial(
                kernel.launch,
                *[value() if type(value) is FunctionType else value for value in values],
                grid=grid,
                block=_WARP * metadata.num_warps,
                shared_bytes=metadata.shared,
                stream=on,
                cluster=metadata.num_ctas if metadata.num_ctas > 1 else None,
                cooperative=metadata.launch_cooperative_grid,
                dependent=metadata.launch_pdl,
            )

        named = None if native is None else Stream.wrap(native, target.linked())
        if target.isolated:
            self._run_isolated(visit, named, prepare)
        else:
            prepare(visit.begin(named if named or visit.guests else target.framework_stream()))()
            visit.end()

    def _run_isolated(self, visit: Visit, named: Stream | None, prepare: Callable[[Stream], Callable[[], None]]) -> None:
        """It waits for the kernel, so that a fault is raised by the launch which caused it, before anything reads its output."""
        clock, rehearsed = self._target.clock, self._target.rehearsal.seconds
        detour = clock.begin_detour()
        if named is not None:
            named.synchronize()
        on = visit.begin(private=rehearsed is not None)
        run = prepare(on)
        ends = run() if detour is None and rehearsed is None else between_events(run, on)
        visit.end()
        on.synchronize()
        seconds = ends[0].elapsed(ends[1]) if ends else 0
        if rehearsed is not None:
            rehearsed.append(seconds)
        if detour is not None:
            clock.end_detour(detour, seconds)
