"""What Triton asks of a driver."""

from __future__ import annotations

import threading
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.backends.driver import DriverBase
from triton.backends.nvidia.driver import CudaDriver, ty_to_cpp
from triton.testing import do_bench

from .._native import Device
from . import _cuda
from ._launcher import Launcher
from ._target import Target
from ._timing import Event, keep_busy


class _Ordinal(int):
    """A GPU's number, as a key of its own.

    Triton keeps each function's loaded kernels in a dictionary, by the number of the GPU. With the plain number, a kernel
    that had run under another driver would go on running there, and would not be isolated.
    """

    def __hash__(self) -> int:
        return id(self)


class _Interface:
    """Stands for torch.cuda in do_bench."""

    def __init__(self, target: Target) -> None:
        self._target = target

    def Event(self, enable_timing: bool = True) -> Event:
        return Event(self._target.clock)

    def synchronize(self) -> None:
        self._target.synchronize_framework()
        self._target.framework_stream().synchronize()

    def __getattr__(self, name: str) -> Any:
        import torch

        return getattr(torch.cuda, name)


class Driver(DriverBase):  # type: ignore[misc]  # Triton is not there when mypy runs.
    def __init__(self, device: Device) -> None:
        self.target, self.utils = Target(device), self
        self._ordinal, self._properties = _Ordinal(self.target.ordinal), _cuda.properties(self.target.ordinal)
        # Triton makes a kernel's launcher, and then loads the kernel's code without naming that launcher.
        self._newest = threading.local()

    @classmethod
    def is_active(cls) -> bool:
        return True

    def launcher_cls(self, source: Any, metadata: Any) -> Launcher:
        launcher = self._newest.launcher = Launcher(self.target, source, metadata)
        return launcher

    def load_binary(self, name: str, cubin: bytes, shared: int, device: int) -> tuple[object, object, int, int, int]:
        """Returns the module, the function, its registers, the words that it spills, and the most threads of a block."""
        launcher = vars(self._newest).pop("launcher")
        info = launcher.load(cubin)
        return launcher, launcher, info["registers"], info["local_bytes"] // 4, info["max_block_threads"]

    def get_device_properties(self, device: int) -> dict[str, int]:
        return dict(self._properties)

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", 10 * self._properties["major"] + self._properties["minor"], self._properties["warpSize"])

    def get_current_device(self) -> int:
        return self._ordinal

    def get_current_stream(self, device: int | None = None) -> None:
        """A launch asks its tensors' library for the stream."""

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cuda", self.target.ordinal)

    def map_python_to_cpp_type(self, kind: str) -> str:
        return str(ty_to_cpp(kind))

    def get_device_interface(self) -> _Interface:
        return _Interface(self.target)

    def get_benchmarker(self) -> Any:
        return do_bench

    def get_empty_cache_for_benchmark(self) -> None:
        """clear_cache brings its own."""

    def clear_cache(self, _cache: None) -> None:
        # An isolated launch leaves the GPU idle, so this must also last while Triton's Python prepares the next.
        keep_busy(self.target.framework_stream(), 8 if self.target.isolated else 1)


# Before Inductor compiles a kernel, it replaces any driver that is no CudaDriver, which would end the isolation.
CudaDriver.register(Driver)
