"""Devices, streams, tensors and kernels on any Backplane backend, with DLPack."""

from ._device import Device, Event, Graph, Stream, current_device, current_stream, devices
from ._kernel import In, InOut, Kernel, Module, Out, Param, Value
from ._native import DeviceLostError, Error, OutOfMemoryError
from ._tensor import Tensor, empty, from_dlpack

__all__ = [
    "Device",
    "DeviceLostError",
    "Error",
    "Event",
    "Graph",
    "In",
    "InOut",
    "Kernel",
    "Module",
    "Out",
    "OutOfMemoryError",
    "Param",
    "Stream",
    "Tensor",
    "Value",
    "current_device",
    "current_stream",
    "devices",
    "empty",
    "from_dlpack",
]
