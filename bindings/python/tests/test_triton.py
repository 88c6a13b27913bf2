"""The Triton driver without a GPU.

Triton compiles each kernel to PTX, as it would for an H100. The simulator cannot run that, so it runs a stand-in in
CUDA C, whose parameters are read from the PTX. Everything else is real: Triton's calls, the arguments and the plugin.
"""

# ruff: noqa: E402

import os
import re
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import backplane as bp

if torch.cuda.is_available():
    pytest.skip("needs the simulator; test_gpu_triton.py is for a GPU", allow_module_level=True)

DEPS = Path(__file__).resolve().parents[3] / ".deps"
os.environ["TRITON_PTXAS_PATH"] = str(DEPS / "cuda-tools/bin/ptxas")
sys.path.append(str(DEPS / "triton/lib/python3.12/site-packages"))
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import backplane.triton as bt

sys.path.pop()

C_TYPES = {"u64": "char *", "u32": "int", "f32": "float", "u8": "char", "b8[2]": "unsigned short", "b8[128]": "Map"}
STAND_INS = {
    # A configuration with 64 or 256 threads first ruins its input. The former then faults, and the latter hangs.
    "scale": """if (blockDim.x == 64 || blockDim.x == 256) *(float *)p1 = -1;
                if (blockDim.x == 64) __trap();
                while (blockDim.x == 256) pause();
                if (blockDim.x == 32) usleep(100000);
                for (int i = 0; i < p3; i++) ((float *)p0)[i] += p2 * ((float *)p1)[i * p4];""",
    "kinds": """long long seen[] = {(long long)p1, p2, p3, (long long)(4 * p4), *(int *)p5, p6, gridDim.x, gridDim.y, !p7, !p8};
                for (int i = 0; i < 10; i++) ((long long *)p0)[i] = seen[i];""",
    "tiles": """for (int i = 0; i < p1; i++)
                  for (int j = 0; j < p2; j++) ((float *)(p0.w[0] + i * p0.w[4]))[j] = 2 * ((float *)(p5.w[0] + i * p5.w[4]))[j];
                if (p0.w[1] != 7 || p0.w[2] != p2 || p0.w[3] != p1 || p0.w[5] != 32 || p0.w[6] != 16) __trap();
                if (4 * (long)p8 != p5.w[4]) __trap();""",
    "on_device": "*(int *)p1 = 41, *(int *)p0 = *(int *)p1 + 1;",
}


def stand_in(ptx, _metadata):
    name, params = re.search(r"\.entry (\w+)\((.*?)\)", ptx, re.DOTALL).groups()
    types = [C_TYPES[kind + size] for kind, size in re.findall(r"\.param (?:\.align \d+ )?\.(\w+) [^,[]*(\[\d+\])?", params)]
    source = f"""extern "C" int pause(), usleep(unsigned);
        struct Map {{ long w[16]; }};
        extern "C" __global__ void {name}({", ".join(f"{t} p{i}" for i, t in enumerate(types))}) {{
          if (threadIdx.x || blockIdx.x || blockIdx.y) return;
          {STAND_INS[name]} }}"""
    return bp.Module(source, "cuda", "cuda:0").image()[0]


@pytest.fixture(autouse=True, scope="module")
def compiler(tmp_path_factory):
    with triton.knobs.runtime.scope(), triton.knobs.cache.scope():
        triton.knobs.runtime.add_stages_inspection_hook = lambda _, stages, *rest: stages.update(cubin=stand_in)
        bt._timing.CACHE_BYTES = 1024  # The simulator has no cache to clear, and would be slow at it.
        triton.knobs.cache.dir = str(tmp_path_factory.mktemp("triton"))
        yield


@pytest.fixture(autouse=True)
def in_the_arrays_stream():
    """The driver records its events in PyTorch's current stream, or with no GPU in Backplane's."""
    with bp.Stream.wrap(0, "cuda:0"):
        yield


@pytest.fixture(params=[False, True], ids=["linked", "process"])
def driver(request):
    bt.use(bp.Device("cuda:0", isolated=request.param))


class Array:
    """What Triton needs of a tensor of torch.cuda's."""

    def __init__(self, data, dtype="float32", part=None):
        self.whole = bp.from_dlpack(np.array(data, dtype), device="cuda:0")
        view = self.whole if part is None else self.whole.view(part[0], dtype, strides=part[1])
        self.dtype, self.__cuda_array_interface__ = getattr(torch, dtype), view.__cuda_array_interface__
        self.data, self.device, self.shape = self, "cuda", view.shape

    def data_ptr(self):
        return self.__cuda_array_interface__["data"][0]

    def tolist(self):
        bp.Stream.wrap(0, "cuda:0").synchronize()
        return np.frombuffer(self.whole.tobytes(), self.whole.dtype).reshape(self.whole.shape).tolist()


@triton.jit(do_not_specialize=["n", "step"])
def scale(y, x, a, n, step, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(y + at, at < n) + a * tl.load(x + at * step, at < n), at < n)


def test_jit_and_heuristics(driver):
    guessed = triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["n"])})(scale)
    y, x = Array([1, 1, 1]), Array(range(6), part=(3, [2]))
    compiled = guessed[(1,)](y, x, 10.0, 3, 2)
    guessed[(0,)](y, x, 10.0, 3, 2)
    compiled[(1, 1, 1)](y, y, 1.0, 3, 1, 4, stream=bp.Stream.wrap(0, "cuda:0").native)
    assert (y.tolist(), x.tolist(), compiled.n_regs) == ([2, 42, 82], list(range(6)), 32)
    with pytest.raises(ValueError, match="argument 1 lies in host memory"):
        scale[(1,)](y, torch.ones(3), 10.0, 3, 2, 4)


def test_a_view_may_be_only_the_start_of_what_a_kernel_writes(driver):
    y = Array([0] * 5, part=(3, [2]))
    scale[(1,)](y, Array([1] * 5), 1e39, 5, 1, 8)
    assert y.tolist() == [float("inf")] * 5


def test_a_write_between_a_views_elements_is_not_undone():
    bt.use(bp.Device("cuda:0", isolated=True))
    y, x = Array([0] * 3, part=(2, [2])), Array([1])
    between = y.whole.view(1, "float32", offset=4)

    def write_meanwhile(frame, event, _):
        if event == "call" and frame.f_code.co_name == "prepare":  # The tensors have been copied, and the kernel has not run.
            between.fill(7)

    sys.setprofile(write_meanwhile)
    try:
        scale[(1,)](y, x, 3.0, 1, 1, 4)
    finally:
        sys.setprofile(None)
    assert y.tolist() == [3, 7, 0]


def test_inductor_leaves_the_driver_in_place(driver):
    from triton.backends import backends

    # That is what Inductor asks before it makes a driver of its own.
    assert isinstance(triton.runtime.driver.active, backends["nvidia"].driver)


@triton.jit
def kinds(out, big, flag, cut: tl.bfloat16, nested, absent, one, C: tl.constexpr):
    tl.store(out, big + flag + cut + nested[0] + tl.load(nested[1][0]) + nested[1][1] + one)


def test_each_kind_of_argument(driver):
    out, seen = Array([0] * 10, "int64"), []
    triton.knobs.runtime.launch_enter_hook.add(hook := lambda about: seen.append(about.get()["name"]))
    kinds[(2, 3)](
        out, -1 << 40, True, 1.999, (2.5, (triton.reinterpret(Array([7], "int32"), tl.uint32), 9)), None, 1, 3, num_ctas=2
    )
    triton.knobs.runtime.launch_enter_hook.remove(hook)
    assert (out.tolist(), seen) == ([-1 << 40, 1, 0x3FFF, 10, 7, 9, 4, 3, 1, 1], ["kinds"])


@triton.jit
def tiles(out, x):
    out.store([0, 0], 2 * x.load([0, 0]))


def test_a_descriptor_has_the_address_that_the_kernel_sees(driver):
    data = np.arange(16 * 64).reshape(16, 64)
    out, x = Array(np.zeros((16, 32))), Array(data, part=((16, 32), (64, 1)))
    compiled = tiles[(1,)](TensorDescriptor(out, [16, 32], [32, 1], [16, 32]), TensorDescriptor(x, [16, 32], [64, 1], [16, 32]))
    assert "cp.async.bulk.tensor" in compiled.asm["ptx"]
    assert out.tolist() == (2 * data[:, :32]).tolist()
    if bt.device().info()["mode"] == "process":
        with pytest.raises(ValueError, match="argument 1 describes 3968 bytes, and its tensor has only 2048"):
            tiles[(1,)](TensorDescriptor(out, [16, 32], [32, 1], [16, 32]), TensorDescriptor(out, [16, 32], [64, 1], [16, 32]))


@triton.jit
def on_device(x):
    descriptor = tl.make_tensor_descriptor(x, [16, 32], [32, 1], [16, 32])
    descriptor.store([0, 0], descriptor.load([0, 0]) + 1)


def test_scratch_memory_comes_from_the_programs_allocator(driver):
    x, sizes = Array([0], "int32"), []
    triton.set_allocator(lambda size, alignment, stream: sizes.append(size) or Array([0] * size, "uint8"))
    compiled = on_device[(3,)](x)
    assert (x.tolist(), sizes) == ([42], [3 * compiled.metadata.global_scratch_size])


def test_a_fault_or_a_hang_raises_and_the_next_launch_works():
    y, x = Array([0]), Array([1])
    bt.use(bp.Device("cuda:0"))
    scale[(1,)](y, x, 1.0, 1, 1, 4)  # The kernel that this loads must not be the one that runs afterwards.
    for warps, progress in (2, None), (8, 1):
        bt.use(bp.Device("cuda:0", isolated=True, progress=progress))
        before = bt.device()
        with pytest.raises(bp.DeviceLostError):
            scale[(1,)](y, x, 1.0, 1, 1, 4, num_warps=warps)
        submitted = sum(row["submitted"] for row in bp.stats() if row["isolated"])
        scale[(1,)](y, x, 1.0, 1, 1, 4)
        assert sum(row["submitted"] for row in bp.stats() if row["isolated"]) > submitted
        assert (before.lost, bt.device().lost) == (True, False)
    assert (y.tolist(), x.tolist()) == ([3], [1])


@pytest.mark.parametrize("options", [{}, {"do_bench": lambda call, quantiles: 1 / 0}], ids=["default", "its own do_bench"])
def test_autotuning_goes_on_past_a_fault_and_a_hang(options):
    configs = [triton.Config({"BLOCK": 4}, num_warps=warps) for warps in (2, 1, 8, 4)]
    tuned, y, x = triton.autotune(configs, key=["n"], **options)(scale), Array([1, 1]), Array([2, 3])
    bt.use(bp.Device("cuda:0", isolated=True, progress=3))
    with pytest.warns(bt.LostConfigurationWarning, match="autotuning scale leaves out .*num_warps: [28]") as lost:
        tuned[(1,)](y, x, 2.0, 2, 1)
    assert [warning.message.config for warning in lost] == [configs[0], configs[2]]
    assert (y.tolist(), x.tolist(), tuned.configs_timings[configs[1]][0] >= 100) == ([5, 7], [2, 3], True)
    assert tuned.best_config is min(configs[1::2], key=tuned.configs_timings.get)


def test_do_bench(driver):
    y, x = Array([0]), Array([1])
    assert triton.testing.do_bench(lambda: scale[(1,)](y, x, 1.0, 1, 1, 4, num_warps=1), warmup=1, rep=1) >= 100


def test_events_count_an_isolated_kernel_and_not_the_waits_around_it(hold):
    bt.use(bp.Device("cuda:0", isolated=True))
    y, x = Array([0]), Array([1])
    scale[(1,)](y, x, 1.0, 1, 1, 4, num_warps=1)
    interface = triton.runtime.driver.active.get_device_interface()
    start, end, outer = interface.Event(), interface.Event(), [bp.Event("cuda:0", timing=True) for _ in range(2)]
    release = hold(bp.current_stream(bt.device()))
    outer[0].record()
    start.record()
    threading.Timer(0.5, release).start()
    scale[(1,)](y, x, 1.0, 1, 1, 4, num_warps=1)
    end.record()
    outer[1].record()
    outer[1].synchronize()
    assert 100 <= start.elapsed_time(end) < 1e3 * outer[0].elapsed(outer[1]) - 250


def test_what_cannot_work_is_named(run):
    with pytest.raises(ValueError, match="need an NVIDIA GPU"):
        bt.use(bp.Device("cpu"))
    attempt = """import sys, types, pytest
sys.modules["triton"] = {}
with pytest.raises(ImportError, match={!r}): import backplane.triton"""
    run(attempt.format("None", "needs Triton 3.6"))
    run(attempt.format("types.SimpleNamespace(__version__='3.9.0')", "this is Triton 3.9.0"))
