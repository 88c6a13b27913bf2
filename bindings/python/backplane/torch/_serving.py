"""Whether PyTorch's own kernels run where the backend runs. csrc/served/link.h explains how they do."""

import concurrent.futures
import os
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import torch

from . import _build

# It names the hardware whose kernels are served.
Served: TypeAlias = Literal["cuda", "cpu"] | None
_DLPACK_CPU, _DLPACK_CUDA = 1, 2


def choose(info: Mapping[str, Any]) -> Served:
    """Decides by what the device is, and by BACKPLANE_TORCH_SERVE."""
    setting = os.environ.get("BACKPLANE_TORCH_SERVE") or None
    if setting not in (None, "0", "1"):
        raise ImportError(f"BACKPLANE_TORCH_SERVE is {setting!r}, not 1 or 0")
    hardware = info["dlpack"][0] if "host-so" in info["formats"] else None
    if hardware == _DLPACK_CUDA and torch.version.cuda and setting != "0":
        return "cuda"
    if setting != "1":
        return None
    # On the CPU a fallback copies little, so to serve there is not worth a second build by default.
    if hardware == _DLPACK_CPU:
        return "cpu"
    raise ImportError(f"BACKPLANE_TORCH_SERVE is 1, and PyTorch {torch.__version__} has no kernels that {info['name']} can run")


def load_extension(served: Served, is_isolated: bool) -> Any:
    """Returns the extension. A first import builds the runner meanwhile."""
    if served is None:
        return _build.load()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        runner = pool.submit(_build.runner, served == "cuda")
        extension = _build.load()
    extension.serve_with(runner.result(), served == "cuda", is_isolated)
    return extension
