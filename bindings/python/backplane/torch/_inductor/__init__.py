"""torch.compile on an NVIDIA GPU: Inductor generates the Triton code that it would for torch.cuda, and the device runs it.

PyTorch lets a device register an interface and code generators. Where it has no such hook, this package replaces a function
of PyTorch's with one that differs only for this device. It is imported at the first compilation, since Inductor loads slowly.
"""

import re
from typing import Any

import torch
from torch._dynamo import device_interface
from torch._inductor import config, utils
from torch._inductor.codegen import common
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.compile_fx import compile_fx
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V

from .. import _build, _module
from . import _kernels

_TYPE = "backplane"
# A kernel may have 64 parameters, and those also include sizes and Triton's two pointers.
_MOST_BUFFERS = 48
# A program that is to be replayed has this among its free-form metadata. That setting is part of the cache's key, and reaches the
# code generator also for a backward pass that is compiled later.
_REPLAYED = "backplane-replayed"
empty_strided_backplane = _build.load().empty_strided


def _as_cuda(device: Any) -> torch.device:
    return torch.device("cuda", _module.index_of(device))


class _Interface(device_interface.CudaInterface):  # type: ignore[misc]  # PyTorch is not there when mypy runs.
    """The hardware is torch.cuda's, so that answers the questions about it."""

    device, Event, Stream = _module.device, torch.Event, torch.Stream
    current_device, set_device = staticmethod(_module.current_device), staticmethod(_module.set_device)
    current_stream, set_stream = staticmethod(_module.current_stream), staticmethod(_module.set_stream)
    stream, synchronize = staticmethod(_module.stream), staticmethod(_module.synchronize)
    device_count, memory_allocated = staticmethod(_module.device_count), staticmethod(_module.memory_allocated)

    @staticmethod
    def get_device_properties(device: Any = None) -> Any:
        return torch.cuda.get_device_properties(_as_cuda(device))

    @staticmethod
    def get_compute_capability(device: Any = None) -> Any:
        return device_interface.CudaInterface.get_compute_capability(_as_cuda(device))

    @staticmethod
    def is_triton_capable(device: Any = None) -> Any:
        return device_interface.CudaInterface.is_triton_capable(_as_cuda(device))

    @staticmethod
    def raise_if_triton_unavailable(device: Any = None) -> None:
        device_interface.CudaInterface.raise_if_triton_unavailable(_as_cuda(device))


class _Lines(common.DeviceOpOverrides):  # type: ignore[misc]
    """The lines of generated Python that concern the device."""

    def import_get_raw_stream_as(self, name: str) -> str:
        return f"from builtins import int as {name}"  # A launch finds its stream by itself, so any value will do.

    def set_device(self, device_idx: int) -> str:
        return "pass"  # It follows the guard, which has set the device.

    def synchronize(self) -> str:
        return "torch.accelerator.synchronize()"

    def device_guard(self, device_idx: int) -> str:
        return f"torch.accelerator.device_index({device_idx})"


def _can_replay(graph: Any) -> bool:
    """A replay runs no code on the CPU, and so none of a custom operator's, which may depend on anything."""
    operators = (node.target for node in graph.module.graph.nodes if isinstance(node.target, torch._ops.OpOverload))
    is_builtin = all(operator.namespace in ("aten", "prims", "inductor") for operator in operators)
    return is_builtin and set(graph.device_types) == {_TYPE} and len(graph.device_idxs) == 1


class _Wrapper(PythonWrapperCodegen):  # type: ignore[misc]
    @staticmethod
    def create(is_subgraph: bool, *args: Any, **options: Any) -> Any:
        return PythonWrapperCodegen.create(True, *args, **options) if is_subgraph else _Wrapper()

    def write_header(self) -> None:
        super().write_header()
        self.header.writeline(f"from {__name__} import empty_strided_backplane")

    def make_allocation(self, *args: Any, **options: Any) -> str:
        line = super().make_allocation(*args, **options)
        return re.sub(rf"empty_strided\((.*), device='{_TYPE}', dtype=", r"empty_strided_backplane(\1, ", line)

    def generate_after_suffix(self, result: Any) -> None:
        super().generate_after_suffix(result)
        graph = V.graph
        if config.aot_inductor.metadata.get(_REPLAYED) and _can_replay(graph):
            result.writeline(f"from {__name__}._graphs import Replayed")
            result.writeline(f"call = Replayed(call, {min(graph.device_idxs)}, {graph.mutated_input_idxs}, {graph.is_backward})")


def compile_graph(graph: Any, inputs: Any, settings: dict[str, Any]) -> Any:
    """Is Inductor's entry point, with the settings that the device needs."""
    ours: dict[str, Any] = {
        "use_static_cuda_launcher": False,  # It would load the kernels in this process.
        "triton.cudagraphs": False,
        "max_fusion_unique_io_buffers": _MOST_BUFFERS,
        "combo_kernel_max_num_args": _MOST_BUFFERS,
    }
    if settings.get("triton.cudagraphs", config.triton.cudagraphs):
        ours["aot_inductor.metadata"] = {_REPLAYED: "1"}
    return compile_fx(graph, inputs, config_patches=settings | ours)


def _describe_as_cuda() -> None:
    """Triton compiles for the type that Inductor's description of a device names, in processes that know nothing of this one."""
    create = DeviceProperties.create
    DeviceProperties.create = staticmethod(lambda device: create(_as_cuda(device) if device.type == _TYPE else device))


def _lay_convolutions_out_as_cudnn() -> None:
    """Compiled code counts on a convolution's strides, and PyTorch foresees row-major ones for an unknown device."""
    foresee = torch._C._conv_determine_backend_memory_format

    def memory_format(x: Any, weight: Any, backend: Any) -> Any:
        is_ours = x.device.type == _TYPE and torch.backends.cudnn.enabled
        return foresee(x, weight, torch._C._ConvBackend.Cudnn if is_ours else backend)

    torch._C._conv_determine_backend_memory_format = memory_format


utils.get_gpu_type()  # It remembers its answer, and would not accept a second kind of GPU.
utils.GPU_TYPES.append(_TYPE)
common.get_device_op_overrides("cuda")  # PyTorch registers its own only while none is registered.
common.register_device_op_overrides(_TYPE, _Lines())
common.register_backend_for_device(_TYPE, TritonScheduling, _Wrapper)
device_interface.register_interface_for_device(_TYPE, _Interface)
_describe_as_cuda()
_lay_convolutions_out_as_cudnn()
_kernels.install()
