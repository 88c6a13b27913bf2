"""Devices, streams, tensors and kernels on any Backplane backend, with DLPack."""

from ._blas import Blas
from ._device import Device, Event, Graph, GraphPool, Stream, current_device, current_stream, devices
from ._exchange import from_dlpack
from ._failover import Failover
from ._kernel import In, InOut, Kernel, Module, Out, Param, Struct, Value, Variable
from ._memory import Buffer, Durable
from ._native import DeviceLostError, Error, OutOfMemoryError
from ._tensor import Tensor, empty

__all__ = [
    "Blas",
    "Buffer",
    "Device",
    "DeviceLostError",
    "Durable",
    "Error",
    "Event",
    "Failover",
    "Graph",
    "GraphPool",
    "In",
    "InOut",
    "Kernel",
    "Module",
    "Out",
    "OutOfMemoryError",
    "Param",
    "Stream",
    "Struct",
    "Tensor",
    "Value",
    "Variable",
    "current_device",
    "current_stream",
    "devices",
    "empty",
    "from_dlpack",
]
