"""Replaying a compiled program as a graph, for torch.compile's mode "reduce-overhead".

A graph always uses the same memory. So it is replayed only when that gives what the program itself would: when its arguments lie
where they did or can be copied there, and nobody still has the results of the last replay. Otherwise the program just runs.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ... import torch as backplane_torch
from ..._native import DeviceLostError, Error
from .. import _build

_Program = Callable[[list[Any]], Sequence[Any]]
# The first run tunes the kernels. Two more give each operator its plan in the stream of captures.
_WARM_UPS = 3
# A program whose sizes vary gets a graph, and its memory, for at most this many of them.
_MOST_GRAPHS = 8

# It is held while a thread uses the stream of captures, whose work must all be that thread's.
_capturing = threading.RLock()


@contextlib.contextmanager
def _aside(index: int) -> Iterator[torch.Stream]:
    """Runs a block in the stream of captures, in order with the current stream."""
    current = torch.accelerator.current_stream(index)
    stream = torch.Stream(
        stream_id=_build.load().CAPTURE_STREAM, device_index=current.device_index, device_type=current.device_type
    )
    with _capturing:
        stream.wait_stream(current)
        try:
            with stream:
                yield stream
        finally:
            current.wait_stream(stream)


def _place(x: object) -> object:
    """What must stay the same of an argument that a graph uses as it is. It is None for one that is no tensor.

    The device never uses an address for a second allocation. A tensor of the CPU is a seed of attention's, whose value a
    graph keeps.
    """
    if not isinstance(x, torch.Tensor):
        return None
    return x.tolist() if x.is_cpu else x.data_ptr()


def _storage_address(x: torch.Tensor) -> int:
    """It makes no Python object for the storage, which would count as a reference for good, whoever else had it."""
    return int(_build.load().storage_states([x])[0][0])


def _span(x: torch.Tensor) -> torch.Tensor:
    """The elements from a tensor's first to its last. Unlike the tensor, they never overlap."""
    length = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True)) if x.numel() else 0
    return x.detach().as_strided((length,), (1,))


class _Graph:
    def __init__(self, program: _Program, args: list[Any], moving: set[int], stream: torch.Stream) -> None:
        """The arguments with those indices are copied for each replay. All others have to stay where they are."""
        self._index = stream.device_index
        self._copies = {i: _span(args[i]).clone() for i in moving}
        self._fixed = [(i, place) for i, place in enumerate(map(_place, args)) if place is not None and i not in moving]
        given = [self._copies[i].as_strided(x.shape, x.stride()) if i in moving else x for i, x in enumerate(args)]
        captured = backplane_torch.as_stream(stream)
        with contextlib.ExitStack() as ending:
            self._graph = ending.enter_context(captured.capture())
            results = program(given)
            # To end a capture may launch its operators again, and no other thread's may come between those.
            _build.load().while_serving_none(stream.device_index, ending.close)

        # A result that views a fixed argument is made from that argument each time, so that the graph keeps no argument alive.
        owners = {_storage_address(args[i]): i for i, _ in self._fixed if args[i].numel()}
        self._results: list[tuple[Any, int | None]] = []
        for x in results:
            owner = owners.get(_storage_address(x)) if isinstance(x, torch.Tensor) else None
            self._results.append((x if owner is None else (x.dtype, x.storage_offset(), x.shape, x.stride()), owner))
        self._own = [x for x, _ in self._results if isinstance(x, torch.Tensor)]
        self._unused: list[tuple[int, int, bool]] = []

    def settle(self) -> bool:
        """Notes the state of the results' memory while only the graph has it. Reports whether any later use will show in that."""
        self._unused = _build.load().storage_states(self._own)
        return not any(was_viewed for _, _, was_viewed in self._unused)

    def fits(self, args: list[Any]) -> bool:
        is_unused = self._unused == _build.load().storage_states(self._own)
        return is_unused and all(_place(args[i]) == place for i, place in self._fixed)

    def replay(self, args: list[Any]) -> list[Any]:
        # The program has dropped the last replay's results, but work that reads them may still be queued in any stream.
        _build.load().follow_all_streams(self._index)
        with torch.no_grad():
            for i, copy in self._copies.items():
                copy.copy_(_span(args[i]))
            self._graph.replay(backplane_torch.as_stream(torch.accelerator.current_stream(self._index)))
            results = [_fresh(x, None if owner is None else args[owner]) for x, owner in self._results]
        args.clear()
        return results


def _fresh(result: Any, owner: torch.Tensor | None) -> Any:
    if owner is None:
        return result.data if isinstance(result, torch.Tensor) else result
    dtype, offset, shape, strides = result
    if (dtype, offset, shape, strides) == (owner.dtype, owner.storage_offset(), owner.shape, owner.stride()):
        return owner
    return owner.new_empty(0, dtype=dtype).set_(owner.untyped_storage(), offset, shape, strides)


class _Variant:
    """The runs of a program with one choice of its sizes."""

    def __init__(self, patience: int = 8) -> None:
        """It starts afresh once its graph has not fitted for that many runs in a row."""
        self.runs, self.misfits, self.patience, self.is_hopeless = 0, 0, patience, False
        self.places: list[object] = []
        self.graph: _Graph | None = None


class Replayed:
    """Stands for a compiled program, which takes a list of arguments and empties it. It runs on the device with that
    index, and writes the arguments in written."""

    def __init__(self, program: _Program, index: int, written: Sequence[int], is_backward: bool) -> None:
        self._program, self._index, self._written = program, index, set(written)
        # The arguments of a backward pass stay where they are only once the forward pass is replayed.
        self._warm_ups = _WARM_UPS + is_backward
        # The lock guards the other fields. A thread that finds it taken runs the program itself.
        self._lock = threading.Lock()
        self._variants: dict[tuple[Any, ...], _Variant] = {}
        self._epoch = -1

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        if not self._lock.acquire(blocking=False):
            return self._program(args)
        try:
            return self._run(args)
        finally:
            self._lock.release()

    def _run(self, args: list[Any]) -> Sequence[Any]:
        epoch = _build.load().epoch()
        if epoch != self._epoch:
            self._variants, self._epoch = {}, epoch
        sizes = tuple(x for x in args if not isinstance(x, torch.Tensor))
        if sizes not in self._variants and len(self._variants) < _MOST_GRAPHS:
            self._variants[sizes] = _Variant()
        variant = self._variants.get(sizes)
        if variant is None or variant.is_hopeless:
            return self._program(args)
        if variant.graph is None:
            if variant.runs < self._warm_ups:
                return self._warm_up(variant, args)
            self._capture(variant, args)
        if variant.graph and variant.graph.fits(args):
            variant.misfits = 0
            return variant.graph.replay(args)
        variant.misfits += 1
        if variant.misfits > variant.patience:  # An argument that stayed during the warm-up has begun to move.
            self._variants[sizes] = _Variant(4 * variant.patience)
        return self._program(args)

    def _warm_up(self, variant: _Variant, args: list[Any]) -> Sequence[Any]:
        variant.runs, variant.places = variant.runs + 1, [_place(x) for x in args]
        state = torch.backplane.get_rng_state(self._index)
        with _aside(self._index):
            results = self._program(args)
        # A graph would draw the same random numbers each time.
        variant.is_hopeless = not torch.equal(state, torch.backplane.get_rng_state(self._index))
        return results

    def _capture(self, variant: _Variant, args: list[Any]) -> None:
        moving = {i for i, (now, before) in enumerate(zip(map(_place, args), variant.places, strict=True)) if now != before}
        variant.is_hopeless = True
        if moving & self._written or any(args[i].is_cpu for i in moving):
            return
        try:
            with _aside(self._index) as stream:
                graph = _Graph(self._program, args, moving, stream)
        except DeviceLostError:
            raise
        except (Error, torch.OutOfMemoryError):  # A capture runs nothing, so the program can still run as it is.
            return
        if graph.settle():
            variant.graph, variant.is_hopeless = graph, False
