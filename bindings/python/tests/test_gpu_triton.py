"""Triton's kernels on a Backplane device, and torch.cuda's tensors in memory that a plugin shares, on an NVIDIA GPU."""

import contextlib
from pathlib import Path

import pytest
import torch

import backplane as bp

if not torch.cuda.is_available():
    pytest.skip("needs an NVIDIA GPU", allow_module_level=True)

import triton
import triton.language as tl
from torch.sparse import _triton_ops
from triton.tools.tensor_descriptor import TensorDescriptor

import backplane.triton as bt


def isolated():
    return bp.Device("cuda:0", isolated=True, progress=2)


def submitted():
    return sum(row["submitted"] for row in bp.stats())


@pytest.fixture(autouse=True)
def native_driver():
    yield
    triton.runtime.driver.reset_active()


@pytest.fixture(scope="module")
def pool():
    return bp.torch_pool(isolated())


@pytest.fixture(params=["linked", "copied", "shared"])
def same_results(request, pool):
    """Expects that work gives the same bits under Triton's own driver and under Backplane's."""

    def check(work):
        torch.manual_seed(0)
        want, before = work(), submitted()
        bt.use(bp.Device("cuda:0") if request.param == "linked" else isolated())
        torch.manual_seed(0)
        with torch.cuda.use_mem_pool(pool) if request.param == "shared" else contextlib.nullcontext():
            got = work()
        torch.testing.assert_close(got, want, rtol=0, atol=0)
        assert submitted() > before

    return check


def test_inductors_kernels(same_results):
    def work():
        torch.compiler.reset()
        x = torch.randn(64, 1000, device="cuda")
        # The static launcher would load the code by itself, and the cache would keep the other driver's kernels.
        with torch._inductor.config.patch(use_static_cuda_launcher=False, compile_threads=1), torch._inductor.utils.fresh_cache():
            return torch.compile(lambda x: (x.T.sin() * 2).cumsum(0).amax(1), options={"deterministic": True})(x)

    same_results(work)


def test_pytorchs_block_sparse_product(same_results):
    def work():
        a, b = (torch.randn(256, 256, device="cuda", dtype=torch.float16) for _ in range(2))
        return _triton_ops.bsr_dense_mm(a.tril().to_sparse_bsr(32), b.T)

    same_results(work)


@triton.jit
def doubled(out, x, TILE: tl.constexpr):
    corner = [tl.program_id(0) * TILE, tl.program_id(1) * TILE]
    out.store(corner, 2 * x.load(corner))


@triton.jit
def doubled_on_device(out, x, TILE: tl.constexpr):
    out = tl.make_tensor_descriptor(out, [256, 512], [512, 1], [TILE, TILE])
    doubled(out, tl.make_tensor_descriptor(x, [256, 512], [1024, 1], [TILE, TILE]), TILE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_tma_descriptors_of_the_host_and_of_the_device(same_results, dtype):
    def work():
        x = (20 * torch.randn(256, 1024, device="cuda")).to(dtype)[:, :512]
        first, second = torch.zeros(2, 256, 512, device="cuda", dtype=dtype)
        doubled[(4, 8)](*(TensorDescriptor.from_tensor(t, [64, 64]) for t in (first, x)), 64)
        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
        doubled_on_device[(4, 8)](second, x, 64)
        assert torch.equal(first, 2 * x)
        return first, second

    same_results(work)


@triton.jit
def add(y, x, flag, MODE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if MODE == "fault":
        tl.store(x + at, -1.0)
        tl.store(y + at + (1 << 40), 0.0)
    if MODE == "hang":
        began = tl.extra.cuda.globaltimer()
        while tl.extra.cuda.globaltimer() - began < 6_000_000_000:  # It ends by itself, in case no plugin is killed.
            tl.atomic_add(flag, 1)
    tl.store(y + at, tl.load(y + at) + tl.load(x + at))


def test_a_kernel_may_reach_past_a_view_into_its_storage(same_results):
    def work():
        y, x = torch.randn(2, 256, device="cuda")
        add[(2,)](y[:1], x[:1], None, "plain", 128)
        return y, x

    same_results(work)


@pytest.mark.parametrize("shared", [False, True])
def test_autotuning_goes_on_past_a_fault_and_a_hang(pool, shared):
    with torch.cuda.use_mem_pool(pool) if shared else contextlib.nullcontext():
        y, x, flag = torch.ones(4096, device="cuda"), torch.full((4096,), 2.0, device="cuda"), torch.zeros(1, device="cuda")
    modes = ("fault", 128), ("plain", 128), ("hang", 4096), ("plain", 1024)
    tuned = triton.autotune([triton.Config({"MODE": mode, "BLOCK": block}) for mode, block in modes], key=[])(add)
    bt.use(isolated())
    with pytest.warns(bt.LostConfigurationWarning) as lost:
        tuned[lambda meta: (4096 // meta["BLOCK"],)](y, x, flag)
    assert [warning.message.config.kwargs["MODE"] for warning in lost] == ["fault", "hang"]
    assert (tuned.best_config.kwargs["MODE"], (y * x).sum().item()) == ("plain", 6 * 4096)

    with pytest.raises(bp.DeviceLostError):
        add[(32,)](y, x, flag, "fault", 128)
    x.fill_(1)
    add[(32,)](y.zero_(), x, flag, "plain", 128)
    assert y.sum().item() == 4096
    assert 0 < triton.testing.do_bench(lambda: add[(32,)](y, x, flag, "plain", 128), rep=10) < 100


def test_a_launch_in_the_pool_copies_nothing_and_is_ordered_both_ways(pool):
    source = 'extern "C" __global__ void twice(float *x) { x[threadIdx.x] *= 2; }'
    with torch.cuda.use_mem_pool(pool), torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(1 << 28, device="cuda")
        for _ in range(2):
            twice = bp.Module(source, "cuda", isolated()).kernel("twice", bp.InOut("float32"))
            twice.launch(x, block=4)
            torch.cuda._sleep(200_000_000)
            x += 1
            twice.launch(x, block=4)
            x += 1
            assert isolated().info()["reserved"] < 3 << 29
            isolated().reset()
        assert x[:5].tolist() == [15] * 4 + [4]


def test_the_manuals_examples(run, tmp_path):
    page = next(p for folder in Path(__file__).parents if (p := folder / "docs/triton.md").exists()).read_text()
    (program := tmp_path / "manual.py").write_text("".join(block.split("```")[0] for block in page.split("```python")[1:]))
    assert run(program) == page.split("```text")[1].split("```")[0].strip()
