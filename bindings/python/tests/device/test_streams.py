"""What PyTorch's documentation promises of torch.accelerator, torch.Stream and torch.Event.

Each test of an ordering also runs with that ordering taken out, and must then see the stale result.
"""

import os
import signal
import threading

import pytest
import torch
from torch import accelerator

import backplane as bp
import backplane.torch
from backplane.torch import as_stream, as_tensor

D = "backplane"
LAST = accelerator.device_count() - 1
INFO = backplane.torch.device().info()
both_ways = pytest.mark.parametrize("ordered", [True, False], ids=["ordered", "taken out"])


@pytest.fixture(autouse=True)
def first_device_and_default_stream():
    yield
    for index in range(LAST, -1, -1):
        accelerator.set_stream(torch.backplane.default_stream(index))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_the_accelerator():
    assert (accelerator.is_available(), accelerator.current_accelerator(), LAST + 1) == (True, torch.device(D), INFO["count"])
    with pytest.raises(RuntimeError, match="there is no device"):
        accelerator.set_device_index(LAST + 1)
    with pytest.raises(RuntimeError, match="there is no device"):
        torch.ones(1, device=f"{D}:{LAST + 1}")
    for dtype in accelerator.get_device_capability()["supported_dtypes"]:
        assert torch.ones(1).to(dtype).to(D).to(torch.complex64).item() == 1


def test_guards_nest_and_belong_to_a_thread():
    default, outer, inner, seen = accelerator.current_stream(), torch.Stream(), torch.Stream(LAST, priority=-1), []
    with outer, inner:
        assert (accelerator.current_device_index(), accelerator.current_stream(), torch.ones(1, device=D).device) == (
            LAST,
            inner,
            inner.device,
        )
        assert accelerator.current_stream(0) == (outer if LAST else inner)
        thread = threading.Thread(target=lambda: seen.append(accelerator.current_stream()))
        thread.start()
        thread.join()
    with pytest.raises(ZeroDivisionError), accelerator.device_index(LAST), outer:
        _ = 1 / 0
    assert [accelerator.current_stream(), *seen] == [default, default]
    assert len({default, outer, inner}) == 3
    accelerator.set_stream(inner)
    assert accelerator.current_device_index() == LAST


def test_ids():
    stream, event = torch.Stream(), torch.Event()
    assert (event.event_id, event.query(), event.synchronize(), stream.wait_event(event)) == (0, True, None, None)
    assert len({0, stream.record_event(event).event_id, stream.record_event().event_id}) == 3
    twin = torch.Stream(stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type)
    assert (twin, as_stream(twin).id) == (stream, as_stream(stream).id)
    with pytest.raises(RuntimeError, match="has the id 999"):
        torch.Stream(stream_id=999, device_index=0, device_type=stream.device_type).query()


def test_copies_between_devices():
    x = torch.arange(6.0, device=f"{D}:0", requires_grad=True)
    x.view(2, 3).T.to(f"{D}:{LAST}").square().sum().backward()
    assert (x.grad.device, x.grad.tolist()) == (x.device, [0, 2, 4, 6, 8, 10])


@pytest.fixture
def held(hold):
    """Makes x 1 behind a stream that is held, and returns that stream and what releases it."""

    def fill_later(x, stream=None):
        stream = stream or torch.Stream(x.device)
        torch.zeros(4, device=x.device).copy_(x)  # Loading a GPU's kernels would wait for the hold.
        accelerator.synchronize(x.device)
        release = hold(as_stream(stream))
        with stream:
            x.fill_(1)
        return stream, release

    return fill_later


WAITS = {
    "wait_stream": lambda consumer, producer: consumer.wait_stream(producer),
    "wait_event": lambda consumer, producer: consumer.wait_event(producer.record_event()),
    "Event.wait": lambda consumer, producer: producer.record_event().wait(consumer),
}


@both_ways
@pytest.mark.parametrize("wait", WAITS)
def test_a_stream_waits_for_another(held, soon, wait, ordered):
    x, consumer = torch.zeros(4, device=D), torch.Stream()
    producer, release = held(x)
    if ordered:
        WAITS[wait](consumer, producer)
        assert not consumer.query()
        soon(release)
    with consumer:
        assert x.tolist() == [ordered] * 4


def test_a_wait_is_for_the_record_at_that_time(held):
    x, event, consumer = torch.zeros(4, device=f"{D}:{LAST}"), torch.Event(), torch.Stream(0)
    producer, release = held(x)
    event.record(producer)
    consumer.wait_event(event)
    event.record(torch.Stream(LAST))
    event.synchronize()
    assert (event.query(), consumer.query(), producer.query()) == (True, False, False)
    release()
    consumer.synchronize()
    assert x.tolist() == [1] * 4


SYNCS = {
    "accelerator": lambda stream: accelerator.synchronize(),
    "stream": lambda stream: stream.synchronize(),
    "event": lambda stream: stream.record_event().synchronize(),
}


@both_ways
@pytest.mark.parametrize("sync", SYNCS)
def test_the_host_waits_without_the_gil(held, soon, sync, ordered):
    x = torch.zeros(4, device=D)
    producer, release = held(x)
    if ordered:
        soon(release)
        SYNCS[sync](producer)
    assert (producer.query(), x.tolist()) == (ordered, [ordered] * 4)


@both_ways
def test_a_pinned_copy_blocks_unless_it_is_told_not_to(held, soon, ordered):
    x, host = torch.zeros(4, device=D), torch.zeros(4).pin_memory()
    producer, release = held(x)
    if ordered:
        soon(release)
    with producer:
        host.copy_(x, non_blocking=not ordered)
    assert host.tolist() == [ordered] * 4
    release()
    producer.synchronize()
    assert host.tolist() == [1] * 4


def test_a_pinned_copy_keeps_its_source(held):
    x, source = torch.zeros(4, device=D), torch.full((4,), 5.0).pin_memory()
    producer, release = held(x)
    with producer:
        x.copy_(source, non_blocking=True)
    del source
    for _ in range(8):
        torch.zeros(4).pin_memory()
    release()
    with producer:
        assert x.tolist() == [5] * 4


@both_ways
def test_record_stream_delays_reuse(held, ordered):
    side, _ = held(torch.zeros(4, device=D))
    x = torch.empty(3 << 20, device=D)
    address = as_tensor(x).address
    if ordered:
        x.record_stream(side)
    del x
    assert (as_tensor(torch.empty(3 << 20, device=D)).address == address) != ordered


def test_elapsed_time(held, soon):
    start, end, stream = torch.Event(enable_timing=True), torch.Event(enable_timing=True), torch.Stream()
    with pytest.raises(ValueError, match="must be recorded"):
        start.elapsed_time(end)
    start.record(stream)
    _, release = held(torch.zeros(4, device=D), stream)
    end.record(stream)
    with pytest.raises(RuntimeError, match=r"not ready|completed"):
        start.elapsed_time(end)
    soon(release)
    end.synchronize()
    assert 190 < start.elapsed_time(end) < 600_000


def test_backward_runs_in_the_forward_stream(held, soon):
    x, scale, side = torch.ones(4, device=D, requires_grad=True), torch.zeros(4, device=D), torch.Stream()
    accelerator.synchronize()
    with side:
        y = (x * scale).sum()
    _, release = held(scale.data, side)
    soon(release)
    y.backward()
    assert x.grad.tolist() == [1] * 4


@both_ways
def test_a_launch_runs_in_the_current_stream(held, soon, ordered):
    probes = {"cuda": (AXPY, "cuda"), "cpu": ("backplane-probes", "builtin"), "acme": ("probes", "builtin")}[INFO["backend"]]
    axpy = bp.Module(*probes, backplane.torch.device()).kernel(
        "bp_axpy", bp.InOut("float32"), bp.In("float32"), bp.Value("float32")
    )
    x, y = torch.zeros(4, device=D), torch.zeros(4, device=D)
    axpy.launch(y, x, 2, block=4)  # Loading the kernel would wait for the hold.
    producer, release = held(x)
    with producer if ordered else torch.Stream():
        axpy.launch(y, x, 2, block=4)
        soon(release if ordered else list)
        assert y.tolist() == [2 * ordered] * 4


AXPY = 'extern "C" __global__ void bp_axpy(float *y, const float *x, float a) { y[threadIdx.x] += a * x[threadIdx.x]; }'


def test_ctrl_c(held, soon):
    x = torch.zeros(4, device=D)
    producer, _ = held(x)
    with pytest.raises(KeyboardInterrupt), producer:  # noqa: PT012  The signal must not come before the block.
        soon(lambda: os.kill(os.getpid(), signal.SIGINT))
        x.cpu()
    assert not producer.query()
