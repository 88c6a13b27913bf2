"""The protocols of GPU libraries, with a framework that is made up, so that they also run on the simulator."""

import ctypes
import gc
import weakref

import numpy as np
import pytest

import backplane as bp
from backplane._cuda_array import CudaArray

SOURCE = 'extern "C" __global__ void add(float *y, const float *x) { y[threadIdx.x] += x[threadIdx.x]; }'
POINTER = ctypes.c_void_p


def python(name, result, *params):
    return ctypes.PYFUNCTYPE(result, *params)((name, ctypes.pythonapi))


class Array:
    """It has only __cuda_array_interface__."""

    def __init__(self, value, stream, device="cuda:0"):
        self.tensor, self.stream = bp.empty(4, device=device), stream
        self.tensor.fill(value)
        self.out = bp.empty(4, device=device, pinned=True)
        self.result = np.from_dlpack(self.out)
        self.__cuda_array_interface__ = self.tensor.__cuda_array_interface__ | {"stream": stream.native}
        self.tensor.device.synchronize()

    def read(self, stream=None):
        self.out.copy_from(self.tensor, stream or self.stream)
        (stream or self.stream).synchronize()
        return self.result.tolist()


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(POINTER))
def from_object(x, out):
    capsule = CudaArray(x).__dlpack__()  # An export of the tensor itself would be known for one of Backplane's.
    out[0] = python("PyCapsule_GetPointer", POINTER, ctypes.py_object, ctypes.c_char_p)(capsule, b"dltensor_versioned")
    return python("PyCapsule_SetDestructor", ctypes.c_int, ctypes.py_object, POINTER)(capsule, None)


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(POINTER))
def current_stream(_type, _id, out):
    out[0] = Tabled.current
    return 0


TABLE = (POINTER * 7)(
    3 << 32 | 1, None, None, ctypes.cast(from_object, POINTER), None, None, ctypes.cast(current_stream, POINTER)
)
NAME = b"dlpack_exchange_api"


class Tabled(Array):
    """It has DLPack and its table too."""

    __dlpack_c_exchange_api__ = python("PyCapsule_New", ctypes.py_object, POINTER, ctypes.c_char_p, POINTER)(TABLE, NAME, None)
    current, exports = 0, 0

    def __init__(self, value, stream):
        super().__init__(value, stream)
        Tabled.current = stream.native if stream.native != 1 else 0

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()

    def __dlpack__(self, *, stream=-1, **options):
        Tabled.exports += 1
        return CudaArray(self).__dlpack__(stream=stream)


@pytest.fixture
def add():
    with bp.Device("cuda:0"):
        yield bp.Module(SOURCE, "cuda").kernel("add", bp.InOut("float32"), bp.In("float32"))


@pytest.mark.parametrize("kind", [Array, Tabled])
@pytest.mark.parametrize("legacy", [False, True])
def test_a_launch_runs_in_the_frameworks_stream(add, hold, kind, legacy):
    theirs, bystander = bp.Stream.wrap(0) if legacy else bp.Stream(), bp.Stream()
    y, x = kind(1, theirs), kind(2, theirs)
    add.launch(y, x, block=4)
    assert y.read() == [3] * 4
    release, exports = hold(theirs), Tabled.exports
    add.launch(y, x, block=4)
    bp.current_stream().synchronize()
    assert y.read(bystander) == [3] * 4
    release()
    assert y.read() == [5] * 4
    if legacy:
        assert Tabled.exports == exports  # It stayed in the native core.


@pytest.mark.parametrize("held", ["ours", "theirs"])
def test_both_streams_are_ordered_where_both_have_tensors(add, hold, soon, held):
    theirs, ours = bp.Stream(), bp.empty(4)
    x = Tabled(0, theirs)
    ours.fill(0)
    add.launch(ours, x, block=4)
    soon(hold(theirs if held == "theirs" else bp.current_stream()))
    ours.fill(1)
    x.tensor.fill(2, theirs)
    add.launch(ours, x, block=4)
    x.tensor.copy_from(ours)
    assert x.read(bp.current_stream()) == [3] * 4


def test_a_launch_joins_the_frameworks_capture(add):
    theirs = bp.Stream()
    y, x, ours = Tabled(1, theirs), Tabled(2, theirs), bp.empty(4)
    ours.fill(10)
    bp.current_stream().synchronize()
    with theirs.capture() as graph, bp.Stream():
        add.launch(y, x, block=4)
        add.launch(y, ours, block=4)
    assert y.read() == [1] * 4
    graph.replay(theirs)
    assert y.read() == [13] * 4


def test_an_isolated_kernel_writes_back(hold, soon):
    y = Tabled(1, bp.Stream("cuda:0"))
    add = bp.Module(SOURCE, "cuda", bp.Device("cuda:0", isolated=True)).kernel("add", bp.InOut("float32"), bp.In("float32"))
    soon(hold(y.stream))
    y.tensor.fill(2, y.stream)
    add.launch(y, y, block=4)
    assert y.read() == [4] * 4
    with pytest.raises(ValueError, match="cannot be captured"), y.stream.capture():
        add.launch(y, y, block=4)


def test_many_ranges_and_bad_ones(add):
    legacy = bp.Stream.wrap(0)
    y, many = Tabled(0, legacy), [Tabled(i, legacy) for i in range(1500)]  # The native core remembers fewer.
    for x in 2 * many:
        add.launch(y, x, block=4)
    assert y.read() == [1500 * 1499] * 4
    y.__cuda_array_interface__["typestr"] = "<i4"
    for bad, mention in ((y, "argument 0: .*int32"), (np.ones(4, "float32"), "argument 0 lies in host memory")):
        with pytest.raises(ValueError, match=mention):
            add.launch(bad, many[0], block=4)


@pytest.mark.parametrize("kind", [Array, Tabled])
@pytest.mark.parametrize("legacy", [False, True])
def test_an_import_follows_the_frameworks_stream(add, hold, soon, kind, legacy):
    x = kind(1, bp.Stream.wrap(0) if legacy else bp.Stream())
    soon(hold(x.stream))
    x.tensor.fill(2, x.stream)
    tensor, out = bp.from_dlpack(x), bp.empty(4)
    out.fill(0)
    add.launch(out, tensor, block=4)
    assert (np.frombuffer(out.tobytes(), "float32").tolist(), tensor.address) == ([2] * 4, x.tensor.address)


def test_imports_outside_a_guard_are_ordered_too(hold, soon):
    device = bp.Device("cuda:0")
    x = Tabled(0, bp.Stream.wrap(0, device))
    for value in (1, 2, 3):  # The native core makes the later ones alone.
        soon(hold(x.stream))
        x.tensor.fill(value, x.stream)
        x.out.copy_from(bp.from_dlpack(x))
        bp.current_stream(device).synchronize()
        assert x.result.tolist() == [value] * 4


def test_the_array_interface_both_ways():
    x = Array(1, bp.Stream("cuda:1,cuda:0"), "cuda:1,cuda:0")
    column = x.tensor.view((2, 1), "int32", strides=(2, 1), offset=4).__cuda_array_interface__
    assert column == {
        "version": 3,
        "shape": (2, 1),
        "typestr": "<i4",
        "data": (x.tensor.address + 4, False),
        "strides": (8, 4),
        "stream": 1,
    }
    x.__cuda_array_interface__ = column | {"data": (column["data"][0], True)}
    back, alive, device = bp.from_dlpack(x), weakref.ref(x), x.tensor.device
    assert (back.device, back.shape, back.strides, back.dtype, back.readonly) == (device, (2, 1), (2, 1), "int32", True)
    for change, mention in (
        ({"typestr": ">i4"}, ">i4"),
        ({"strides": (6, 4)}, "whole elements"),
        ({"data": (64, False)}, "no memory at 0x40"),
    ):
        x.__cuda_array_interface__ = column | change
        with pytest.raises(BufferError, match=mention):
            bp.from_dlpack(x)
    del x
    gc.collect()
    assert alive()
    del back
    device.synchronize()
    assert not alive()
    assert not any(hasattr(t, "__cuda_array_interface__") for t in (bp.empty(1, device="cpu"), bp.empty(1, "bfloat16", "cuda")))


def test_the_stream_protocol_both_ways(add, hold):
    class Theirs:
        def __init__(self):
            self.stream = bp.Stream()

        def __cuda_stream__(self):
            return self.stream.__cuda_stream__()

    theirs, ours, bystander = Theirs(), bp.Stream(), bp.Stream()
    y = Array(1, theirs.stream)
    add.launch(y.tensor, Array(0, ours).tensor, block=4)  # Loading the kernel would wait for the hold.
    release = hold(theirs.stream)
    add.launch(y.tensor, y.tensor, block=4, stream=theirs)
    ours.wait(theirs)
    assert (y.read(bystander), ours.query()) == ([1] * 4, False)
    release()
    assert y.read(ours) == [2] * 4
    wrapped, alive = bp.Stream.wrap(theirs), weakref.ref(theirs)
    del theirs
    assert wrapped.__cuda_stream__() == (0, alive().stream.native)
    with pytest.raises(ValueError, match="no CUDA stream"):
        bp.Stream("cpu").__cuda_stream__()
