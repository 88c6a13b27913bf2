"""Memory that an isolated device shares with an allocator. These tests call the allocator's functions as PyTorch would."""

import ctypes
import gc
import os
import weakref

import numpy as np
import pytest
import torch

import backplane as bp
from backplane._native import HERE, Visit, serve_shared_memory

SIZE = 2 << 20
SOURCE = """#include <fcntl.h>
int add(struct work *w) { return ++**(int **)w->args[0], 0; }
int fail(struct work *w) { return ++**(int **)w->args[0], 1; }
int late(struct work *w) { char c; return read(open(w->args[1], O_RDONLY), &c, 1), ++**(int **)w->args[0], 0; }
int crash(struct work *w) { ++**(int **)w->args[0]; _exit(1); }
"""


@pytest.fixture
def library():
    library = ctypes.CDLL(HERE / "libbackplane.so")
    library.backplane_shared_alloc.restype, library.backplane_error.restype = ctypes.c_void_p, ctypes.c_char_p
    library.backplane_shared_alloc.argtypes = ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p
    library.backplane_shared_free.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p
    return library


def isolated(name="cpu"):
    return bp.Device(name, isolated=True, progress=77)  # The deadline gives these tests a runtime of their own.


def counters(name):
    return [row for row in bp.stats() if row["isolated"] and row["device"] == name][-1]


@pytest.fixture
def array(library):
    serve_shared_memory(isolated())
    address = library.backplane_shared_alloc(SIZE, 0, None)
    yield np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_int32)), [SIZE // 4])
    library.backplane_shared_free(address, SIZE, 0, None)
    isolated().synchronize()
    assert counters("cpu:0")["durable"] == 0


def test_a_launch_copies_nothing_and_is_ordered_both_ways(array, cpu_module):
    add, x = cpu_module(SOURCE, isolated()).kernel("add", bp.InOut("int32")), torch.from_numpy(array)[1000:]
    submitted, peak = counters("cpu:0")["submitted"], isolated().info()["peak"]
    x[0] = 0
    for _ in range(10):
        add.launch(x)
        x[0] *= 2
    assert (x[0].item(), counters("cpu:0")["submitted"] - submitted, isolated().info()["peak"]) == (2046, 10, peak)


def test_other_devices_and_other_memory_get_copies(array, cpu_module):
    array[0], other = 1, np.ones(1, "int32")
    cpu_module(SOURCE, bp.Device("cpu", isolated=True)).kernel("add", bp.InOut("int32")).launch(array)
    cpu_module(SOURCE, isolated()).kernel("add", bp.InOut("int32")).launch(other)
    assert (array[0], other[0]) == (2, 2)


@pytest.mark.parametrize(("name", "error"), [("crash", bp.DeviceLostError), ("fail", bp.Error)])
def test_the_memory_outlives_a_failure(array, cpu_module, library, name, error):
    array[0] = 0
    for _ in range(2):
        with pytest.raises(error):
            cpu_module(SOURCE, isolated()).kernel(name, bp.InOut("int32")).launch(array)
        assert name == "fail" or counters("cpu:0")["open"]  # The old plugin is gone, and can write no more.
        array[0] += 10
        assert bp.from_dlpack(array[:1], device="cpu").tobytes() == array[:1].tobytes()
        fresh = library.backplane_shared_alloc(SIZE, 0, None)
        library.backplane_shared_free(fresh, SIZE, 0, None)
        cpu_module(SOURCE, isolated()).kernel("add", bp.InOut("int32")).launch(array)
        assert fresh
    assert array[0] == 24


def test_a_loss_in_another_launch_refuses_no_memory_that_a_kernel_once_reached(array, cpu_module):
    array[0], visit = 7, Visit(isolated())
    guest = visit.add(0, array, True)
    visit.begin()
    guest.reach(4)  # As a Triton kernel's tensor descriptor does.
    visit.end()
    with pytest.raises(bp.DeviceLostError):
        cpu_module(SOURCE, isolated()).kernel("crash", bp.InOut("int32")).launch(np.ones(1, "int32"))

    trial = Visit(isolated())  # The autotuner's trials run on copies.
    guest = trial.add(0, array[:1], True)
    trial.begin(private=True)
    assert guest.tensor.tobytes() == bp.from_dlpack(array[:1], device="cpu").tobytes() == np.int32(7).tobytes()
    trial.end()


def test_an_interrupted_launch_keeps_its_tensor_until_the_kernel_ends(array, cpu_module, ctrl_c, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    late, view = cpu_module(SOURCE, isolated()).kernel("late", bp.InOut("int32"), bp.Struct(256)), array[:1]
    array[0], alive = 0, weakref.ref(view)
    with ctrl_c():
        late.launch(view, bytes(gate).ljust(256, b"\0"))
    del view
    gc.collect()
    kept = alive() is not None
    gate.write_text("x")
    isolated().synchronize()
    bp.Device("cpu").synchronize()
    assert (kept, alive(), array[0]) == (True, None, 1)


def test_the_memory_outlives_its_backend(array, cpu_module):
    array[0] = 1
    bp.close_backend("cpu")
    cpu_module(SOURCE, isolated()).kernel("add", bp.InOut("int32")).launch(array)
    assert array[0] == 2


def test_on_a_gpu(library, hold, soon):
    source = 'extern "C" __global__ void add(int *x) { x[threadIdx.x] += 1; }'
    serve_shared_memory(isolated("cuda:0"))
    theirs = bp.Stream("cuda:0")
    address = library.backplane_shared_alloc(SIZE, 0, theirs.native)

    class Array:
        __cuda_array_interface__ = {"shape": (4,), "typestr": "<i4", "data": (address + 512, False), "stream": theirs.native}  # noqa: RUF012

    here = bp.from_dlpack(Array(), device="cuda:0")
    for value in 1, 5:
        add, peak = (
            bp.Module(source, "cuda", isolated("cuda:0")).kernel("add", bp.InOut("int32")),
            isolated("cuda:0").info()["peak"],
        )
        soon(hold(theirs))
        here.fill(value, theirs)
        add.launch(Array(), block=4)
        assert value > 1 or isolated("cuda:0").info()["peak"] == peak
        isolated("cuda:0").reset()
        assert np.frombuffer(here.tobytes(), "int32").tolist() == [value + 1] * 4
    soon(hold(theirs))
    here.fill(0, theirs)
    library.backplane_shared_free(address, SIZE, 0, theirs.native)
    assert (theirs.query(), counters("cuda:0")["durable"]) == (True, 0)


def test_what_cannot_be_shared_is_named(library):
    with pytest.raises(bp.Error, match="only an isolated device"):
        serve_shared_memory(bp.Device("cpu"))
    with pytest.raises(ValueError, match="cannot use the memory of cpu:0"):
        bp.torch_pool(isolated())
    assert library.backplane_shared_alloc(SIZE, 99, None) is None
    assert b"ordinal 99" in library.backplane_error()
