"""What an engine needs, from Python: the compiler, structs, library calls, memory and recovery."""

import ctypes
import os
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

import backplane as bp
from backplane._native import HERE

SOURCE = r"""#include "job.h"
__constant__ float offset;
template <int N> __global__ void scale(float *out, Job job, const float *bias) {
#warning be careful
  out[job.at] = FACTOR * N * *job.in + offset + (bias ? *bias : 0);
}
extern "C" __global__ void wild(float *, const float *sealed) { *(volatile float *)sealed = 0; }
extern "C" __global__ void spin(int *) { for (long long t = clock64(); clock64() - t < 9000000000LL;) {} }
"""
PARAMS = bp.InOut("float32"), bp.Struct(16), bp.In("float32")


class Job(ctypes.Structure):
    _fields_ = (("address", ctypes.c_uint64), ("at", ctypes.c_int64))


def module():
    headers = {"job.h": "struct Job { const float *in; long long at; };"}
    return bp.Module(SOURCE, "cuda", options=["-DFACTOR=10"], headers=headers, names=["scale<2>"])


def values(tensor):
    return np.frombuffer(tensor.tobytes(), tensor.dtype).reshape(tensor.shape).tolist()


def tensor_of(data, dtype="float32"):
    return bp.from_dlpack(np.array(data, dtype), device=bp.current_device(), copy=True)


@pytest.fixture(params=[False, True], ids=["linked", "process"])
def cuda(request):
    with bp.Device("cuda:0", isolated=request.param) as device:
        yield device


@pytest.fixture(params=["cpu", "cpu process", "cuda", "cuda process"])
def any_device(request):
    with bp.Device(request.param.split()[0], isolated="process" in request.param) as device:
        yield device


def test_templates_structs_variables_and_images(cuda):
    compiled, three, out = module(), tensor_of([3]), tensor_of([0, 0, 0])
    scale, offset = compiled.kernel("scale<2>", *PARAMS), compiled.variable("offset")
    again = bp.Module(*compiled.image()).kernel(compiled.symbol("scale<2>"), *PARAMS)
    offset.copy_from(three)
    three.mark_used()
    scale.launch(out, Job(three.address, 0), None, cooperative=True)
    scale.launch(out, struct.pack("Qq", three.address, 1), three)
    again.launch(out, np.array((three.address, 2), "u8,i8"), None)
    assert (values(out), offset.size, "be careful" in compiled.log) == ([63, 66, 60], 4, True)
    offset.copy_to(out.view(1, "float32"))
    assert values(out)[0] == 3
    assert scale.info(block=128)["blocks_per_unit"] > 0 < cuda.properties["compute-units"]
    for call, error, mention in (
        (lambda: scale.launch(out, bytes(15), None), ValueError, "15 bytes"),
        (lambda: scale.launch(out, "text", None), ValueError, "not a struct of size 16"),
        (lambda: scale.launch(out, Job(), None, grid=4, cluster=3), ValueError, "does not divide"),
        (lambda: bp.Module(SOURCE, "cuda", options="-DFACTOR=1"), TypeError, "must be a list"),
        (lambda: bp.Module(SOURCE, "cuda"), bp.Error, "job.h"),
    ):
        with pytest.raises(error, match=mention):
            call()


def test_a_graph_reaches_what_a_buffer_grows_by(cuda):
    scale, one, cache = module().kernel("scale<2>", *PARAMS), tensor_of([1]), bp.Buffer(4, capacity=8 << 20)
    job, address = Job(one.address, 1 << 20), cache.address
    cuda.synchronize()
    with bp.Stream().capture(bp.GraphPool()) as graph:
        one.mark_used()
        scale.launch(cache, job, None)
    cache.resize(5 << 20)
    graph.replay()
    assert (values(cache.view((), "float32", offset=4 << 20)), cache.size, cache.address) == (20, 5 << 20, address)
    with pytest.raises(ValueError, match="capacity"):
        cache.resize(9 << 20)


def test_a_library_call(any_device, compile_c):
    source = """#include <stdio.h>
#include "backplane_host.h"
int refuse(bp_host_call *call) { return snprintf(call->message, 99, "%d of %ld", BP_HOST_ARG(call, 1, int), call->sizes[0]); }"""
    library = bp.Module(compile_c(source, f"-I{HERE}").read_bytes(), "host-so")
    with pytest.raises(bp.Error, match="7 of 12"):  # noqa: PT012  Which of the two reports it depends on the mode.
        library.kernel("refuse", bp.Out("float32"), bp.Value("int32")).launch(bp.empty(3), 7)
        any_device.synchronize()


def test_views_copies_fills_and_products(any_device):
    x, out = tensor_of([[1, 2], [3, 4]]), bp.empty((2, 2))
    out.copy_from(x.view((2, 2), "float32", strides=(1, 2)))
    out.view(2, "float32", strides=[2], offset=4).fill(-1)
    assert values(out) == [[1, -1], [2, -1]]
    bp.Blas().gemm(x, x, out, alpha=2, beta=1, transpose_a=True)
    assert values(out) == [[21, 27], [30, 39]]
    for dtype, value in (("bool", True), ("float16", 1.5), ("int64", -2), ("float64", 0), ("complex128", 1 - 2j)):
        filled = bp.empty(3, dtype)
        filled.fill(value)
        assert values(filled) == [value] * 3
    with pytest.raises(ValueError, match="do not fit"):
        x.view(2, "float32", offset=12)
    with pytest.raises(ValueError, match="cannot be filled"):
        x.fill("1")
    plain = bp.Buffer(4)
    plain.view(1, "int32").fill(5)
    plain.resize(1 << 20)
    assert values(plain.view(1, "int32")) == [5]


def test_pinned_copies_do_not_block(any_device, hold):
    up, down, x = bp.empty(4, pinned=True), bp.empty(4, pinned=True), bp.empty(4)
    there, back = np.from_dlpack(up), np.from_dlpack(down)
    there[:], back[:] = 7, 0
    release = hold(bp.current_stream())
    x.copy_from(up)
    down.copy_from(x)
    assert back.tolist() == [0] * 4
    release()
    any_device.synchronize()
    assert back.tolist() == [7] * 4


@pytest.mark.parametrize("spare", [False, True])
def test_a_fault_is_survived_with_durable_tensors(spare):
    device, theirs = bp.Device("cuda:0", isolated=True), torch.ones(3, device="cuda" if torch.cuda.is_available() else "cpu")
    weights, state = bp.Durable(12, device), bp.Durable(0, device, capacity=1 << 30)
    weights.attach(device).view(3, "float32").write(struct.pack("3f", 1, 2, 3))
    weights.seal()
    state.attach(device).resize(4)

    def prepare(fresh):
        wild = module().kernel("wild", bp.Out("float32"), bp.In("float32"))
        return fresh, wild, weights.attach().view(3, "float32"), state.attach().view(1, "float32")

    with bp.Failover(device, prepare, spare=spare) as failover:
        before = device.health()
        for step in (1, 2):
            if spare:
                failover.wait_spare()
            live, wild, sealed, counter = failover.current()
            counter.fill(step)
            live.synchronize()
            wild.launch(bp.empty(1, device=live), sealed)
            with pytest.raises(bp.DeviceLostError):
                live.synchronize()
            theirs *= 2
            fresh, _, sealed, counter = failover.current()
            assert (values(sealed), values(counter), state.torn, live.lost, fresh.lost) == ([1, 2, 3], [step], False, True, False)
        with pytest.raises(bp.Error, match="sealed"):
            sealed.fill(0)
    after = device.health()
    assert (after["restarts"] - before["restarts"], after["warm_starts"] - before["warm_starts"]) == (2, 2 * spare)
    assert (theirs.tolist(), sealed.readonly, weights.keeps_address) == ([4] * 3, True, True)


def test_a_reset_a_hang_and_what_they_tear():
    with pytest.raises(bp.Error, match="cannot be reset"):
        bp.Device("cpu").reset()
    with pytest.raises(ValueError, match="only an isolated"):
        bp.Device("cpu", progress=1)
    with bp.Device("cuda:0", isolated=True, progress=1) as device:
        memory = bp.Durable(4)
        tensor = memory.attach().view(1, "int32")
        module().kernel("spin", bp.Out("int32")).launch(tensor)
        with pytest.raises(bp.DeviceLostError, match="no progress for 1s"):
            device.synchronize()
    assert memory.torn
    with bp.Device("cuda:0", isolated=True, progress=1) as fresh:
        memory.attach()
        memory.clear_torn()
        fresh.reset()
    assert (memory.torn, device.health()["losses"]) == (False, {"hang": 1, "reset": 1})


def test_what_prepare_raises_is_raised_again():
    def prepare(device):
        if device.is_spare:
            raise ZeroDivisionError("in the spare")
        return 1 / len(allowed)

    device, allowed = bp.Device("cpu", isolated=True), []
    with pytest.raises(ZeroDivisionError):
        bp.Failover(device, prepare)
    allowed.append(1)
    with bp.Failover(device, prepare, spare=True) as failover:
        with pytest.raises(ZeroDivisionError, match="in the spare"):
            failover.wait_spare()
        device.reset()
        assert failover.current() == 1


def test_exported_memory_reaches_another_process():
    memory = bp.Durable(4, "cpu")
    memory.attach("cpu").view(1, "int32").fill(9)
    memory.seal()
    fd = memory.export()
    with bp.Device("cpu", isolated=True):
        assert values(bp.Durable.from_fd(fd).attach().view(1, "int32")) == [9]
        os.close(fd)
        with pytest.raises(ValueError, match="descriptor"):
            bp.Durable.from_fd(-1)


def test_exit_while_a_spare_is_prepared(run):
    run("""import threading, time, backplane as bp
began = threading.Event()
def prepare(device):
    if device.is_spare:
        began.set()
        time.sleep(0.3)
failover = bp.Failover(bp.Device("cpu", isolated=True), prepare, spare=True)
began.wait()
""")


def test_the_manuals_recovery(run):
    page = next(p for folder in Path(__file__).parents if (p := folder / "docs/python.md").exists())
    assert run(page.read_text().split("## Recovery")[1].split("```python")[1].split("```")[0]) == "[7 7 7 7]"
