"""Exchanges with NumPy and PyTorch on the CPU, and the rest of the package."""

import copy
import ctypes
import gc
import pickle
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
import torch

import backplane as bp

NUMPY_TYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
]
TORCH_TYPES = [
    *NUMPY_TYPES,
    *("bfloat16", "complex32", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
    *("float8_e8m0fnu", "float4_e2m1fn_x2"),
]


@pytest.fixture(autouse=True)
def on_the_cpu():
    with bp.Device("cpu") as device:
        yield
        gc.collect()
        device.synchronize()
        assert device.info()["allocated"] == 0


@pytest.mark.parametrize("dtype", NUMPY_TYPES)
def test_numpy_dtypes(dtype):
    source = np.arange(6).reshape(2, 3).astype(dtype)
    tensor = bp.from_dlpack(source)
    assert (tensor.dtype, tensor.shape, tensor.strides, tensor.tobytes()) == (dtype, (2, 3), (3, 1), source.tobytes())
    back = np.from_dlpack(tensor)
    assert (back.dtype, back.ctypes.data) == (source.dtype, source.ctypes.data)
    assert np.from_dlpack(tensor.to("cpu")).tolist() == source.tolist()


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", TORCH_TYPES)
def test_torch_dtypes(dtype):
    raw = torch.arange(32, dtype=torch.uint8) % 2
    source = raw.view(getattr(torch, dtype))
    tensor = bp.from_dlpack(source)
    assert (tensor.dtype, tensor.tobytes()) == (dtype, bytes(raw.tolist()))
    back = torch.from_dlpack(tensor)
    assert (back.dtype, back.data_ptr()) == (source.dtype, source.data_ptr())


VIEWS = ["x[1:, ::2]", "x.T", "lib.broadcast_to(x[0], (3, 6))", "x[:0]", "x[1, 2, ...]"]


@pytest.mark.parametrize(("lib", "view"), [(lib, view) for lib in (np, torch) for view in VIEWS] + [(np, "x[::-1, ::-2]")])
def test_views(lib, view):
    source = eval(view, {"x": lib.arange(24).reshape(4, 6), "lib": lib})
    tensor = bp.from_dlpack(source)
    assert (tensor.shape, tensor.tobytes(), tensor.copied) == (tuple(source.shape), np.asarray(source).tobytes(), False)
    assert lib.from_dlpack(tensor).tolist() == source.tolist() == np.from_dlpack(tensor.to("cpu")).tolist()


@pytest.mark.parametrize("isolated", [False, True])
@pytest.mark.parametrize("lib", [np, torch])
def test_writes_show_on_the_other_side(lib, isolated):
    with bp.Device("cpu", isolated=isolated):
        probes = bp.Module("backplane-probes", "builtin")
        axpy = probes.kernel("bp_axpy", bp.InOut("float32"), bp.In("float32"), bp.Value("float32"))
        ours = bp.empty(4)
        theirs = lib.from_dlpack(ours)
        theirs[:] = 2
        ones = bp.from_dlpack(lib.ones(4, dtype=lib.float32))
        axpy.launch(ours, ones, 3, block=4)
        bp.current_stream().synchronize()
        assert (theirs.tolist(), ones.copied) == ([5] * 4, isolated)


def test_read_only():
    source = np.arange(4)
    source.flags.writeable = False
    tensor = bp.from_dlpack(source)
    assert tensor.readonly
    assert not np.from_dlpack(tensor).flags.writeable
    assert np.from_dlpack(tensor, copy=True).flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        tensor.__dlpack__()
    with pytest.raises(bp.Error, match="read-only"):
        tensor.write(bytes(32))


def test_copy_argument():
    source = np.arange(4)
    assert not np.shares_memory(np.from_dlpack(bp.from_dlpack(source, copy=True)), source)
    misaligned = np.zeros(17, "uint8")[1:].view("int32")
    assert bp.from_dlpack(misaligned).copied
    with pytest.raises(ValueError, match="aligned"):
        bp.from_dlpack(misaligned, copy=False)


def test_capsules_and_old_producers():
    class Old:
        __dlpack_device__ = staticmethod(lambda: (1, 0))
        __dlpack__ = staticmethod(lambda stream=None: np.arange(3).__dlpack__())

    tensor = bp.from_dlpack(Old())
    for version, name in ((None, '"dltensor"'), ((0, 8), '"dltensor"'), ((1, 0), "versioned"), ((2, 0), "versioned")):
        capsule = tensor.__dlpack__(max_version=version)
        assert name in repr(capsule)
        assert bp.from_dlpack(capsule).tobytes() == np.arange(3).tobytes()
        with pytest.raises(BufferError, match="already consumed"):
            bp.from_dlpack(capsule)
    bp.empty(3).__dlpack__()  # Nobody takes it, and the fixture finds it released.


@pytest.mark.parametrize(
    ("offset", "kind", "value", "mention"),
    [(0, "I", 2, "version 2"), (40, "i", 99, "device type 99"), (48, "i", 65, "65 dim"), (52, "B", 99, "dtype")],
)
def test_bad_structs_go_back_to_their_producer(offset, kind, value, mention):
    source = np.arange(3)
    capsule, alive = source.__dlpack__(max_version=(1, 0)), weakref.ref(source)
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
    raw = (ctypes.c_char * 80).from_address(pointer(capsule, b"dltensor_versioned"))
    memoryview(raw).cast("B")[offset : offset + 8].cast(kind)[0] = value
    del source
    with pytest.raises(BufferError, match=mention):
        bp.from_dlpack(capsule)
    assert alive() is None


def test_bad_arguments():
    tensor = bp.empty(2)
    for call, error, mention in (
        (lambda: tensor.__dlpack__(stream=1), ValueError, "stream 1"),
        (lambda: tensor.__dlpack__(stream=1 << 64), ValueError, "out of range"),
        (lambda: tensor.__dlpack__(dl_device=(2, 0)), BufferError, "kDLCUDA"),
        (lambda: bp.from_dlpack([1]), AttributeError, "__dlpack"),
        (lambda: bp.from_dlpack(np.array(["text"])), BufferError, "DLPack"),
        (lambda: bp.empty((2, -1)), ValueError, "negative"),
        (lambda: bp.empty((1 << 40, 1 << 40)), ValueError, "overflows"),
        (lambda: bp.empty([1] * 65), ValueError, "65 dimensions"),
        (lambda: bp.empty(1, "float33"), ValueError, "float33"),
        (lambda: bp.empty(1 << 48), MemoryError, "1 PiB"),
        (lambda: bp.Device("abacus"), bp.Error, "abacus"),
    ):
        with pytest.raises(error, match=mention):
            call()
    tensor.close()
    with pytest.raises(bp.Error, match="closed"):
        tensor.tobytes()


def test_guards_events_and_graphs():
    assert "cpu:0" in bp.devices()
    default, side, seen = bp.current_stream().id, bp.Stream(), []
    iota = bp.Module("backplane-probes", "builtin").kernel("bp_iota", bp.Out("uint32"), bp.Value("uint32"))
    out, start, end = bp.empty(4, "uint32"), bp.Event(timing=True), bp.Event(timing=True)
    with side.capture() as graph:
        iota.launch(out, 5, block=4)
        thread = threading.Thread(target=lambda: seen.append(bp.current_stream("cpu").id))
        thread.start()
        thread.join()
        assert (bp.current_stream().id, side.is_capturing, seen) == (side.id, True, [default])
    with pytest.raises(ValueError, match="argument 1"), side.capture():
        iota.launch(out, -1)
    assert (bp.current_stream().id, side.is_capturing) == (default, False)
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    assert np.from_dlpack(out).tolist() == [5, 6, 7, 8]
    assert start.elapsed(end) > 0


def test_exit_with_tensors_alive():
    program = """
import numpy as np, torch, backplane as bp
a, b = bp.from_dlpack(np.ones(3)), bp.from_dlpack(torch.ones(3))
c, d, e = torch.from_dlpack(a), np.from_dlpack(b), bp.empty(3, device="cpu").__dlpack__()
f = np.from_dlpack(bp.empty(3, device=bp.Device("cpu", isolated=True)))
cycle = [a, b, c, d, e, f]; cycle.append(cycle)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")


def test_copies_never_share_a_handle():
    tensor = bp.from_dlpack(np.arange(3.0))
    twin = copy.deepcopy(tensor)
    np.from_dlpack(twin)[0] = 7
    del twin
    for duplicate in (copy.copy, pickle.dumps):
        with pytest.raises(TypeError, match="cannot be copied"):
            duplicate(tensor)
    assert np.from_dlpack(tensor).tolist() == [0, 1, 2]
    for device in (bp.Device("cpu"), bp.Device("cpu", isolated=True)):
        assert pickle.loads(pickle.dumps(device)) == device


def test_frameworks_own_types_as_arguments():
    for dtype in (np.float16, np.dtype("float16"), torch.float16):
        tensor = bp.empty(np.int64(4), dtype)
        assert (tensor.shape, tensor.dtype, bp.In(dtype)) == ((4,), "float16", bp.In("float16"))
    for call, mention in (
        (lambda: bp.Device(0), "a device must be a str"),
        (lambda: bp.empty(1.5), "the size must be an integer"),
        (lambda: bp.Event().record("s"), "stream must be a Stream"),
        (lambda: np.asarray(tensor), "from_dlpack"),
    ):
        with pytest.raises(TypeError, match=mention):
            call()
    tensor.close()
    assert repr(tensor) == "Tensor(closed)"


def test_forks():
    program = """
import multiprocessing, backplane as bp
def work(n):
    try:
        return len(bp.empty(n, "uint8", "cpu").tobytes())
    except bp.Error as error:
        return str(error)
def in_a_child():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(work, (4 << 20,))
print(in_a_child(), work(1), in_a_child())
"""
    out = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60, check=True).stdout
    assert out.startswith("4194304 1 Backplane's threads do not survive a fork")


def test_a_signal_interrupts_a_wait(tmp_path):
    (tmp_path / "k.c").write_text("#include <unistd.h>\nint forever(void *work) { for (;;) pause(); }")
    subprocess.run(["cc", "-shared", "-fPIC", "k.c", "-o", "k.so"], cwd=tmp_path, check=True)
    program = """
import os, signal, backplane as bp
bp.Module(open("k.so", "rb").read(), "so", "cpu").kernel("forever").launch()
signal.signal(signal.SIGALRM, lambda *_: os._exit(7))
signal.setitimer(signal.ITIMER_REAL, 0.3)
bp.Device("cpu").synchronize()
"""
    prelude = f"import os; import backplane; os.chdir({str(tmp_path)!r})"
    assert subprocess.run([sys.executable, "-c", prelude + program], timeout=60).returncode == 7
