"""Loading, launching and timing Inductor's Triton kernels on the device."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.runtime import triton_heuristics
from torch._inductor.virtualized import V
from triton.runtime.errors import OutOfResources

from ... import torch as backplane_torch
from ..._native import Device, In
from ...triton._launcher import Launcher
from ...triton._target import Target
from ...triton._timing import CACHE_BYTES
from .. import _build

# It is the key of a kernel's metadata that tells the device's kernels from torch.cuda's, which have the same code.
_MARK = "backplane"
# The letters by which csrc/triton.cc knows the types of Triton's scalars.
_LETTERS = {"i1": "b", "u1": "b", "i32": "i", "u32": "i", "i64": "l", "u64": "l", "fp32": "f", "fp64": "d", "constexpr": "-"}
# The name of a kernel that Inductor wrote has its kind, such as "poi" for pointwise. Any other kernel is the user's.
_GENERATED = re.compile("triton_(poi|red|per|tem|for|spl)_fused")
_TIMED_RUNS = 25
_extension = _build.load()


class _Target(Target):
    def live(self) -> Device:
        """After a loss it stays the lost device, until the program recovers."""
        return backplane_torch.device(self.ordinal)


@functools.cache
def _target(index: int) -> Target:
    return _Target(backplane_torch.device(index))


class _Launcher(Launcher):
    """The tensors are the device's own, so a launch waits for nothing, and a fault is raised by a later wait."""

    def __init__(self, index: int, source: Any, metadata: Any, is_generated: bool) -> None:
        super().__init__(_target(index), source, metadata)
        self._epoch = -1
        letters = ["p" if str(kind).startswith("*") else _LETTERS.get(kind) for kind in source.signature.values()]
        is_plain = None not in letters and not metadata.global_scratch_size and not metadata.profile_scratch_size
        self._letters = "".join(map(str, letters)) if is_plain and metadata.num_ctas == 1 else None
        # Inductor names the buffers that it only reads, so those may be sealed, and a loss does not tear them.
        starts = itertools.accumulate((len(part.params) for part in self._parts), initial=0)
        for name, letter, start in zip(source.signature, letters, starts, strict=False):
            if is_generated and letter == "p" and name.startswith(("in_ptr", "arg_")):
                self._params[start] = In("uint8")

    def _launch(self, grid: tuple[int, int, int], native: int | None, args: Sequence[Any]) -> None:
        if self._letters is None:
            return super()._launch(grid, None, args)
        if self._epoch != (epoch := _extension.epoch()):  # A recovery changes it too.
            about, index, kernel = self._metadata, self._target.ordinal, self._kernel_on(self._target.live())._handle
            fixed = index, kernel, 32 * about.num_warps, about.shared, about.launch_cooperative_grid, about.launch_pdl
            self._queue, self._epoch = functools.partial(_extension.launch_triton, *fixed, self._letters), epoch
        self._queue(*grid, args)

    def without_hooks(self, x: int, y: int, z: int, *rest: Any) -> None:
        """Takes what a call of the launcher does. Inductor's own quick launcher calls none of Triton's hooks either."""
        if x and y and z:
            self._launch((x * self._metadata.num_ctas, y, z), None, rest[6:])


def _load(result: Any) -> None:
    """Does for a compiled kernel what Triton would do with its active driver, which stays torch.cuda's."""
    binary, index = result.kernel, result.compile_meta["device"]
    about, most_shared = binary.metadata, torch.cuda.get_device_properties(index).shared_memory_per_block_optin
    if about.shared > most_shared:
        raise OutOfResources(about.shared, most_shared, "shared memory")
    launcher = _Launcher(index, binary.src, about, bool(_GENERATED.match(about.name)))
    info = launcher.load(binary.kernel)
    if 32 * about.num_warps > info["max_block_threads"]:
        raise OutOfResources(32 * about.num_warps, info["max_block_threads"], "threads")
    binary.module = binary.function = launcher
    binary._run, binary.launch_metadata = launcher.without_hooks, lambda *_: None
    binary.n_regs, binary.n_spills, binary.n_max_threads = info["registers"], info["local_bytes"] // 4, info["max_block_threads"]


def _milliseconds(call: Callable[[], object], **_options: object) -> float:
    """The least time of a call's kernels, with the GPU's cache cold."""
    cache = torch.empty(CACHE_BYTES, dtype=torch.uint8, device="backplane")
    runs = [[torch.Event("backplane", enable_timing=True) for _ in range(2)] for _ in range(_TIMED_RUNS)]
    call()
    for start, end in runs:
        cache.zero_().zero_()  # It also keeps the GPU busy until the call has been queued.
        start.record()
        call()
        end.record()
    torch.accelerator.synchronize()
    return float(min(start.elapsed_time(end) for start, end in runs))


def install() -> None:
    metadata = TritonKernel.inductor_meta_common
    make_launcher, bench = triton_heuristics.TritonCompileResult.make_launcher, triton_heuristics.CachingAutotuner.bench

    def marked_metadata(*_: object) -> Any:
        device = V.graph.current_device
        is_ours = device.type == "backplane" if device else "backplane" in V.graph.device_types
        return metadata() | ({_MARK: True} if is_ours else {})

    def make_our_launcher(result: Any) -> Any:
        if _MARK in result.inductor_meta and result.kernel.module is None:
            _load(result)
        return make_launcher(result)

    def bench_on_its_device(tuner: Any, *args: Any, **options: Any) -> Any:
        if _MARK not in tuner.inductor_meta:
            return bench(tuner, *args, **options)
        with mock.patch.object(triton_heuristics.benchmarker, "benchmark_gpu", _milliseconds):
            return bench(tuner, *args, **options)

    TritonKernel.inductor_meta_common = staticmethod(marked_metadata)
    triton_heuristics.TritonCompileResult.make_launcher = make_our_launcher
    triton_heuristics.CachingAutotuner.bench = bench_on_its_device
