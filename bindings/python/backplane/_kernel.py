"""Modules and kernels."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from . import _launch
from ._device import CudaStream, Device, Stream, as_device, stream_or_current, thread
from ._native import BadValueError, Owned, call, checked, dtype_name, expect, get, get_text, read_environment, take
from ._scalar import STRUCT_CODES
from ._shortcut import shortened
from ._tensor import Tensor


class Param(NamedTuple):
    """A parameter of a kernel. Make one with `In`, `Out`, `InOut`, `Value` or `Struct`."""

    dtype: str
    access: int


def In(dtype: object) -> Param:
    """A tensor that the kernel only reads."""
    return Param(dtype_name(dtype), 1)


def Out(dtype: object) -> Param:
    """A tensor that the kernel writes and does not read."""
    return Param(dtype_name(dtype), 2)


def InOut(dtype: object) -> Param:
    """A tensor that the kernel reads and writes."""
    return Param(dtype_name(dtype), 3)


def Value(dtype: object) -> Param:
    """A scalar."""
    return Param(dtype_name(dtype), 0)


def Struct(size: int) -> Param:
    """A struct of that many bytes, passed by value. Its argument is bytes, a ctypes structure or a NumPy record."""
    if not checked(size, ctypes.c_uint16, "the size of a struct").value > 0:
        raise BadValueError("a struct must not be empty")
    return Param("uint8" if size == 1 else f"uint8_x{size}", 0)


def _code(param: Param) -> str:
    """What the native launch calls a parameter. It leaves those that it does not know to `_launch`."""
    if param.access:
        return "r" if param.access == 1 else "w"
    return "x" if param.dtype.startswith("uint8_x") else STRUCT_CODES.get(param.dtype, "?")


class _Param(ctypes.Structure):
    _fields_ = (("dtype", ctypes.c_char_p), ("access", ctypes.c_int32))


class _Source(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_char_p) for name in ("format", "code")),
        ("size", ctypes.c_int64),
        *((name, ctypes.POINTER(ctypes.c_char_p)) for name in ("options", "names", "headers")),
        *((name, ctypes.c_int32) for name in ("option_count", "name_count", "header_count")),
    )


def _texts(texts: Sequence[str], what: str) -> ctypes.Array[ctypes.c_char_p]:
    if isinstance(texts, str):
        raise TypeError(f"the {what} must be a list, not the string {texts!r}")
    return (ctypes.c_char_p * len(texts))(*(expect(text, str, f"each of the {what}").encode() for text in texts))


class Module(Owned):
    """Code in a format such as "cuda", "ptx", "stablehlo" or "so", or library calls in "host-so". Loading it blocks.

    Source takes its compiler's options, headers by their names, and the names of templates, such as "scale<float, 4>".
    """

    def __init__(
        self,
        code: str | bytes | bytearray | memoryview,
        format: str,
        device: Device | str | None = None,
        *,
        options: Sequence[str] = (),
        headers: Mapping[str, str] | None = None,
        names: Sequence[str] = (),
    ) -> None:
        self.device = as_device(device)
        data, pairs = code.encode() if isinstance(code, str) else memoryview(code).tobytes(), (headers or {}).items()
        lists = _texts(options, "options"), _texts(names, "names"), _texts([text for pair in pairs for text in pair], "headers")
        source = _Source(format.encode(), data, len(data), *lists, len(options), len(names), len(pairs))
        read_environment()
        super().__init__(get("module_compile", self.device, ctypes.byref(source)))

    def kernel(self, name: str, *params: Param) -> Kernel:
        """The named function, whose launches are checked against params."""
        return Kernel(self, name, params)

    @property
    def log(self) -> str:
        """The compiler's warnings."""
        return get_text("module_log", self)

    def image(self) -> tuple[bytes, str]:
        """What the compiler made, and its format. They load with no compiler, and a template is then under its `symbol`."""
        format, code, size = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int64()
        call("module_image", self, *map(ctypes.byref, (format, code, size)))
        return take(code, size.value), take(format).decode()

    def symbol(self, name: str) -> str:
        return get_text("module_symbol", self, name.encode())

    def variable(self, name: str) -> Variable:
        """A `__device__` or `__constant__` variable. It blocks."""
        return Variable(self, name)


class Variable(Owned):
    """A variable of a module, which it keeps. Kernels see its `size` bytes at `address`."""

    def __init__(self, module: Module, name: str) -> None:
        handle, address, size = ctypes.c_uint64(), ctypes.c_uint64(), ctypes.c_int64()
        call("module_global", module, name.encode(), *map(ctypes.byref, (handle, address, size)))
        super().__init__(handle.value)
        self._module, self.address, self.size = module, address.value, size.value

    def copy_from(self, source: Tensor, stream: Stream | CudaStream | None = None) -> None:
        """Queues a copy to its start."""
        call("global_write", self, expect(source, Tensor, "the source"), stream_or_current(stream, self._module.device))

    def copy_to(self, target: Tensor, stream: Stream | CudaStream | None = None) -> None:
        """Queues a copy from its start."""
        call("global_read", self, expect(target, Tensor, "the target"), stream_or_current(stream, self._module.device))


_KERNEL_INFO = "registers", "local_bytes", "max_block_threads", "static_shared_bytes", "max_shared_bytes", "blocks_per_unit"


class Kernel(Owned):
    """A function of a module, which it keeps."""

    def __init__(self, module: Module, name: str, params: Sequence[Param]) -> None:
        self._module, self._params = module, params
        self._plan = "".join(map(_code, params)).encode(), module.device._usual
        array = (_Param * len(params))(*(_Param(p.dtype.encode(), p.access) for p in params))
        super().__init__(get("module_kernel", module, name.encode(), array, len(params)))

    def launch(
        self,
        *args: Any,
        grid: int | Sequence[int] = 1,
        block: int | Sequence[int] = 1,
        shared_bytes: int = 0,
        stream: Stream | CudaStream | None = None,
        cluster: int | Sequence[int] | None = None,
        cooperative: bool = False,
        dependent: bool = False,
    ) -> None:
        """Queues one run, by default on the current stream of the module's device.

        A tensor may be any DLPack producer's, or None for a null pointer. With no stream given, the run is also ordered
        with the work of that producer's library, and so it blocks for a tensor in host memory. One that cannot be used
        in place is copied, and if the kernel writes it, copied back.
        """
        geometry = _launch.geometry(grid, block, shared_bytes, cluster)
        _launch.launch(self, self._module.device, self._params, args, stream, (*geometry, cooperative, dependent))

    def info(self, block: int | Sequence[int] = 1, shared_bytes: int = 0) -> dict[str, int]:
        """Its registers and limits, and how many such blocks one compute unit holds. It blocks."""
        grid, threads, shared, _ = _launch.geometry(1, block, shared_bytes, None)
        facts = (ctypes.c_int64 * len(_KERNEL_INFO))()
        call("kernel_describe", self, (ctypes.c_uint32 * 12)(*grid, *threads, shared), facts)
        return dict(zip(_KERNEL_INFO, facts, strict=True))


Kernel.launch = shortened(thread, Stream, (1, 1, 0, None, False, False, None), method_of=Kernel)(Kernel.launch)  # type: ignore[method-assign]
