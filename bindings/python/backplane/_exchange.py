"""Taking other libraries' tensors, and DLPack's C exchange API in both directions."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from typing import Any

from . import _core
from ._cuda_array import CudaArray
from ._device import CUDA, HOST, Device, Place, Stream, Usual, as_device, exchange_tables, guarded_device, thread, working_stream
from ._native import Error, checked, get, get_text, library, runtime
from ._shortcut import shortened
from ._tensor import COPY, VERSION, Tensor, as_dlpack_error, empty

_HOST_TYPES, _CUDA_MANAGED, _NEVER = (1, 3, 11), 13, COPY[False]
_Producer = ctypes.CFUNCTYPE(
    ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p), ctypes.POINTER(ctypes.c_int32)
)

# Each returns a view of a framework's tensor that lies on a Backplane device, and that framework's stream. For any other, None.
adapters: list[Callable[[Any], tuple[Tensor, Stream] | None]] = []


class _Request(ctypes.Structure):
    _fields_ = (("stream", ctypes.c_int64), ("default_stream", ctypes.c_int32))


def memory_of(place: Place) -> Place:
    """The DLPack device that can address a place."""
    return HOST if place[0] in _HOST_TYPES else (CUDA, place[1]) if place[0] == _CUDA_MANAGED else place


_linked: dict[Place, Device] = {}
# Those of them that have shared a tensor through its library's exchange table.
_sharers: dict[Place, Usual] = {}


def linked_device(place: Place) -> Device:
    """The device in this process that can address a place."""
    found = _linked.get(place)
    if found is None or found.lost:
        found = as_device("cpu") if place[0] in _HOST_TYPES else Device._of(get("runtime_device_of", runtime(), *place))
        _linked[place] = found
    return found


def _device_for(place: Place, asked: Device | str | None = None) -> Device:
    if asked is not None:
        return as_device(asked)
    current = guarded_device()
    return current if current and current._state.place == memory_of(place) else linked_device(place)


def _table_of(kind: type) -> object:
    if kind not in exchange_tables:
        owner = next((c for c in kind.__mro__ if "__dlpack_c_exchange_api__" in vars(c)), None)
        # A subclass that exports in its own way is left to do so. Our own tensors are known by their exports.
        usable = (
            owner and getattr(kind, "__dlpack__", None) is getattr(owner, "__dlpack__", None) and not issubclass(kind, Tensor)
        )
        exchange_tables[kind] = vars(owner)["__dlpack_c_exchange_api__"] if usable else None
    return exchange_tables[kind]


def as_producer(x: Any) -> Any:
    return CudaArray(x) if not hasattr(x, "__dlpack__") and hasattr(x, "__cuda_array_interface__") else x


def place_of(x: Any) -> Place:
    kind, number = (checked(int(n), ctypes.c_int32, "the device").value for n in x.__dlpack_device__())
    return kind, number


def _kept_stream(device: Device, native: int, x: Any) -> Stream | None:
    """A framework's current stream, if that is one which is never destroyed. To wrap it for good is then safe."""
    lending = device._state.lending
    if lending is None:
        return None
    if native not in lending.streams:
        torch = sys.modules.get("torch")
        # PyTorch's own streams come from a pool, and it numbers them. It knows any other by its handle.
        pooled = native and torch and isinstance(x, torch.Tensor) and torch.cuda.current_stream(x.device).stream_id != native
        if native and not pooled:
            return None
        lending.streams[native] = Stream.wrap(native, device)
    return lending.streams[native]


def framework_stream(x: Any, device: Device) -> Stream | None:
    """The stream in which the library of x would now work on it, if that library tells. x lies on the device."""
    if device._state.lending is None:
        return None
    native: Any
    if taken := _core.take(_table_of(type(x)), x):
        native = taken[1]
    elif (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
        native = torch.cuda.current_stream(x.device).cuda_stream
    else:
        native = getattr(x, "__cuda_array_interface__", {}).get("stream")
    if native in (None, 2):  # The per-thread stream cannot be wrapped.
        return None
    return _kept_stream(device, 0 if native == 1 else native, x) or Stream.wrap(native, device)


def _shares(device: Device, place: Place, address: int, size: int) -> bool:
    return device._state.shares and device._state.place == memory_of(place) and address % max(size, 1) == 0


@shortened(thread, Tensor, exchange_tables, _sharers)
def from_dlpack(x: Any, /, *, device: Device | str | None = None, copy: bool | None = None) -> Tensor:
    """A tensor that shares the memory of x, ready for the current stream.

    x has the DLPack methods or `__cuda_array_interface__`, or is a capsule. By default the device is the current
    one if that can address x, and else the one where x lies. `Tensor.copied` tells whether sharing was impossible.
    """
    try:
        for adapt in adapters:
            if adapted := adapt(x):
                view, theirs = adapted
                device = view.device if device is None else device
                working_stream(device).wait(theirs)
                return import_to(working_stream(device), view, copy)
        table = _table_of(type(x))
        if table and not copy and not getattr(x, "requires_grad", False) and (tensor := _through_table(table, x, device)):
            return tensor
        if type(x).__name__ == "PyCapsule":
            return _adopt(x, device, copy)
        x = as_producer(x)
        return import_to(working_stream(_device_for(place_of(x), device)), x, copy)
    except Error as error:
        raise as_dlpack_error(error) from None


def _through_table(table: object, x: Any, asked: Device | str | None) -> Tensor | None:
    """Shares x with no call into its library's Python, where nothing is unusual."""
    capsule, native = _core.take(table, x) or (None, 0)
    seen = _core.peek(capsule)
    if seen is None or not _shares(device := _device_for(seen[0], asked), *seen):
        return None
    theirs = _kept_stream(device, native, x)
    if theirs is None and device._state.place != HOST:
        return None
    if device is _linked.get(seen[0]):
        _sharers[seen[0]] = device._usual
    return _core.adopt(Tensor, working_stream(device), capsule, _NEVER, theirs)


def _adopt(capsule: object, asked: Device | str | None = None, copy: bool | None = None) -> Tensor:
    seen = _core.peek(capsule)
    try:
        device = _device_for(seen[0] if seen else HOST, asked)
    except Error:
        if asked is None:  # A capsule is consumed also when it is refused.
            _discard(capsule)
        raise
    return _adopt_on(working_stream(device), device, capsule, copy)


def _discard(capsule: object) -> None:
    address, legacy = _core.consume(capsule)
    library().backplane_tensor_adopt(0, 0, 0, ctypes.c_void_p(address), legacy, 0, None)


def _adopt_on(stream: Stream, device: Device, capsule: object, copy: bool | None) -> Tensor:
    seen = _core.peek(capsule)
    # An import that may not copy cannot block, and so is made on this thread.
    policy = _NEVER if not copy and seen and _shares(device, *seen) else COPY[copy]
    return _core.adopt(Tensor, stream, capsule, policy, None)


def _ask(x: Any, stream: int | None, copy: bool | None) -> object:
    try:
        return x.__dlpack__(stream=stream, max_version=VERSION, copy=False if copy is False else None)
    except TypeError:  # A producer from before DLPack 1.0.
        return x.__dlpack__(stream=stream)


def import_to(stream: Stream, x: Any, copy: bool | None = None, *, ordered: bool = True) -> Tensor:
    """Imports a producer's tensor. If it is ordered, the stream waits for the producer's work."""
    place = place_of(x)
    if place[0] in _HOST_TYPES or not ordered:
        return _adopt_on(stream, stream.device, _ask(x, None if place[0] in _HOST_TYPES else -1, copy), copy)
    raised: list[BaseException] = []

    def produce(_context: int, address: int, managed: Any, legacy: Any) -> int:
        request = _Request.from_address(address)
        try:
            managed[0], legacy[0] = _core.consume(_ask(x, None if request.default_stream else request.stream, copy))
        except BaseException as error:  # It cannot cross C, so it is raised again below.
            raised.append(error)
        return len(raised)

    try:
        return Tensor._of(get("tensor_import", stream, *place, _Producer(produce), None, COPY[copy]))
    except Error:
        if raised:
            raise raised.pop() from None
        raise


def _native_stream(place: Place) -> int:
    device = _device_for(place)
    return working_stream(device).native if "native" in device._state.capabilities else 0


def _export(tensor: Tensor) -> object:
    # The consumer will work in the current stream, so the memory must be ready for that one, and kept for it.
    place = tensor.__dlpack_device__()
    order = -1 if place[0] in _HOST_TYPES else _native_stream(place) or None
    return tensor.__dlpack__(stream=order, max_version=VERSION)


def _allocate(shape: tuple[int, ...], dtype: tuple[int, int, int], place: Place) -> object:
    return _export(empty(shape, get_text("dtype_name", *dtype), _device_for(place)))


Tensor.__dlpack_c_exchange_api__ = _core.exchange_table(_allocate, _export, _adopt, _native_stream)
