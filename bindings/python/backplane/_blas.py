"""The matrix product."""

import ctypes

from ._device import CudaStream, Device, Stream, as_device, stream_or_current
from ._native import Owned, call, expect, read_environment, take
from ._tensor import Tensor


class Blas(Owned):
    """A device's matrix product, whose `name` says what computes it. Making one blocks while that loads."""

    def __init__(self, device: Device | str | None = None) -> None:
        self.device, handle, name = as_device(device), ctypes.c_uint64(), ctypes.c_void_p()
        read_environment()
        call("blas_open", self.device, ctypes.byref(handle), ctypes.byref(name))
        super().__init__(handle.value)
        self.name = take(name).decode()

    def gemm(
        self,
        a: Tensor,
        b: Tensor,
        c: Tensor,
        *,
        alpha: float = 1,
        beta: float = 0,
        transpose_a: bool = False,
        transpose_b: bool = False,
        stream: Stream | CudaStream | None = None,
    ) -> None:
        """Queues c = alpha a b + beta c, for matrices or batches of float32, float16 or bfloat16."""
        a, b, c = (expect(matrix, Tensor, "a matrix") for matrix in (a, b, c))
        on = stream_or_current(stream, self.device)
        call("blas_gemm", self, on, bool(transpose_a), bool(transpose_b), ctypes.c_float(alpha), a, b, ctypes.c_float(beta), c)
