"""The places where PyTorch has no hook for a device, and would crash or fail on this one."""

from typing import Any

import torch


def _is_ours(value: object) -> bool:
    return isinstance(value, torch.Tensor | torch.UntypedStorage) and value.device.type == "backplane"


def _guard_byteswap() -> None:
    """PyTorch swaps a storage's bytes through its address, which on this device is made up."""
    on_the_host = torch.UntypedStorage._byteswap

    def byteswap(storage: Any, size: int) -> None:
        if not _is_ours(storage):
            return on_the_host(storage, size)  # type: ignore[no-any-return]  # PyTorch is not there when mypy runs.
        swapped = storage.cpu()
        on_the_host(swapped, size)
        storage.copy_(swapped)

    torch.UntypedStorage._byteswap = byteswap


def _route_inductor(generates_code: bool) -> None:
    """Inductor generates code for the device only if that is an NVIDIA GPU. Elsewhere a graph's operators run one by one."""
    inductor = torch._TorchCompileInductorWrapper.__call__

    def compile_graph(self: Any, graph: Any, inputs: Any, **options: Any) -> Any:
        nodes = (node for module in graph.modules() if hasattr(module, "graph") for node in module.graph.nodes)
        if not any(_is_ours(node.meta.get("example_value")) for node in nodes):
            return inductor(self, graph, inputs, **options)
        if not generates_code:
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        from . import _inductor

        return _inductor.compile_graph(graph, inputs, self.config | (options.get("config_patches") or {}))

    torch._TorchCompileInductorWrapper.__call__ = compile_graph


def _time_with_events() -> None:
    """torch.profiler takes any registered device to have a tracer of its own, and would then record no time on this one."""
    supported, ours = torch.autograd.profiler._supported_activities, torch.profiler.ProfilerActivity.PrivateUse1
    torch.autograd.profiler._supported_activities = lambda: supported() - {ours}


def apply(generates_code: bool) -> None:
    _guard_byteswap()
    _time_with_events()
    _route_inductor(generates_code)
