"""Times the CPU's product of two 1024 by 1024 matrices of float32 beside NumPy's, in processor time.

The two take turns in one process, and each figure is the median of its samples.
"""

import statistics
import time
from collections.abc import Callable

import numpy as np

import backplane as bp

SIDE, SAMPLES, CALLS, TARGET = 1024, 15, 8, 1.3


def sample(multiply: Callable[[], object]) -> float:
    """Returns the milliseconds of all threads for one call."""
    time.sleep(0.3)  # A library's threads spin for a while after its last call, which must not count for the other side.
    start = time.process_time()
    for _ in range(CALLS):
        multiply()
    return (time.process_time() - start) / CALLS * 1e3


def main() -> None:
    a, b = np.random.default_rng(1).standard_normal((2, SIDE, SIDE), dtype=np.float32)
    want = np.empty_like(a)
    with bp.Device("cpu") as device:
        blas, x, y, out = bp.Blas(), bp.from_dlpack(a), bp.from_dlpack(b), bp.empty((SIDE, SIDE), "float32")

        def ours() -> None:
            blas.gemm(x, y, out)
            device.synchronize()

        pairs = [(sample(ours), sample(lambda: np.matmul(a, b, out=want))) for _ in range(SAMPLES)]
        np.testing.assert_allclose(np.from_dlpack(out), want, atol=1e-2)
        mine, theirs = (statistics.median(times) for times in zip(*pairs, strict=True))
        verdict = "met" if mine <= TARGET * theirs else "**missed**"
        print(f"| {blas.name} | {mine:.1f} ms | {theirs:.1f} ms | {mine / theirs:.2f} | {TARGET} | {verdict} |")


if __name__ == "__main__":
    main()
