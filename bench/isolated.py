"""Times kernels in a plugin process on torch.cuda's tensors, beside their peers, on an NVIDIA GPU.

Each pair is sampled in turns, and the median counts.
"""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

import backplane as bp
import backplane.triton

SAMPLES, ELEMENTS, SIDE = 21, 1 << 28, 4096
SOURCE = 'extern "C" __global__ void negate(float *x) { x[blockIdx.x * 1024 + threadIdx.x] *= -1; }'
Sampler = Callable[[], float]


def milliseconds(call: Callable[[], None]) -> float:
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start)


def turns(device: bp.Device, pool: Any) -> tuple[Sampler, Sampler]:
    """An operator and then a kernel on 1 GiB: in the pool, and by hand on an export of the device's own memory."""
    negate = bp.Module(SOURCE, "cuda", device).kernel("negate", bp.InOut("float32"))
    with torch.cuda.use_mem_pool(pool):
        pooled = torch.zeros(ELEMENTS, device="cuda")
    own = bp.empty(ELEMENTS, device=device)
    exported, stream = torch.from_dlpack(own).zero_(), bp.current_stream(device)

    def in_the_pool() -> None:
        pooled.add_(1)
        negate.launch(pooled, grid=ELEMENTS // 1024, block=1024)

    def by_hand() -> None:
        exported.add_(1)
        torch.cuda.synchronize()
        negate.launch(own, grid=ELEMENTS // 1024, block=1024)
        stream.synchronize()

    in_the_pool()
    by_hand()
    assert pooled[-1].item() == exported[-1].item() == -1
    return functools.partial(milliseconds, in_the_pool), functools.partial(milliseconds, by_hand)


@triton.jit  # type: ignore[untyped-decorator]  # Triton is not there when mypy runs.
def product(a: tl.tensor, b: tl.tensor, c: tl.tensor, N: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, N, 64):
        inner = start + tl.arange(0, 64)
        total += tl.dot(tl.load(a + rows[:, None] * N + inner[None, :]), tl.load(b + inner[:, None] * N + columns[None, :]))
    tl.store(c + rows[:, None] * N + columns[None, :], total.to(tl.float16))


def products(device: bp.Device, pool: Any, *, with_waits: bool = False) -> tuple[Sampler, Sampler]:
    """An autotuned product, under Backplane's driver and under Triton's. Each tunes for itself.

    do_bench gives the kernel's own time. With the waits, the time is that from the call until its result is ready.
    """
    with torch.cuda.use_mem_pool(pool):
        a, b, c = torch.randn(3, SIDE, SIDE, device="cuda", dtype=torch.float16)
    tiles = (128, 256, 8), (256, 128, 8), (128, 128, 4), (64, 128, 4)
    configs = [triton.Config({"ROWS": rows, "COLUMNS": columns}, num_warps=warps) for rows, columns, warps in tiles]

    def sampler(driver: Any) -> Sampler:
        tuned = triton.autotune(configs, key=[])(product)[lambda meta: (SIDE // meta["ROWS"], SIDE // meta["COLUMNS"])]

        def sample() -> float:
            triton.runtime.driver.set_active(driver)
            c.zero_()
            call = functools.partial(tuned, a, b, c, SIDE)
            taken = (
                statistics.median(milliseconds(call) for _ in range(9)) if with_waits else triton.testing.do_bench(call, rep=20)
            )
            torch.testing.assert_close(c, a @ b, atol=0.5, rtol=0.01)
            return float(taken)

        return sample

    backplane.triton.use(device)
    return sampler(triton.runtime.driver.active), sampler(triton.runtime.driver.default)


def main() -> None:
    device = bp.Device("cuda:0", isolated=True)
    pool = bp.torch_pool(device)
    print("| isolated | Backplane | peer | peer's time | ratio | target | |\n|---|---|---|---|---|---|---|")
    for name, pair, peer, target in (
        ("an operator and a kernel on 1 GiB", turns, "by hand", 1.2),
        ("an autotuned product of 4096³", products, "Triton", 1.05),
        ("the same, with the waits around it", functools.partial(products, with_waits=True), "Triton", 1.05),
    ):
        our_sample, their_sample = pair(device, pool)
        ours, theirs = map(statistics.median, zip(*((our_sample(), their_sample()) for _ in range(SAMPLES)), strict=True))
        verdict = "met" if ours <= target * theirs else "**missed**"
        print(f"| {name} | {ours:.3f} ms | {peer} | {theirs:.3f} ms | {ours / theirs:.3f} | {target:.2f} | {verdict} |")


if __name__ == "__main__":
    main()
