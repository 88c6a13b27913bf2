"""Operators that PyTorch's own kernels run where the backend runs. Most run three times, since the third follows a plan."""

import gc
import os
import signal
import threading

import pytest
import torch
from torch import accelerator
from torch.testing import assert_close

import backplane as bp
import backplane.torch as bt

if not bt._served:
    pytest.skip("the device's operators are not served", allow_module_level=True)

D = "backplane"
# It is the device whose kernels are served. Its backward pass cannot run in this process.
OWN = bt._served
LIBRARY = torch.library.Library("served_test", "DEF")


@pytest.fixture(autouse=True)
def nothing_falls_back():
    bt.fallbacks(reset=True)
    yield
    assert bt.fallbacks() == []


def grown(x):
    whole = x.new_zeros(2)
    view = whole[:0]
    torch.add(x, x, out=view)
    return view, whole


CALLS = {
    "strides": lambda x: (x.T + 1, x.T.clone(), x[None, ::2].exp(), x.view(1, 2, 2, 3).to(memory_format=torch.channels_last) * 2),
    "scalars": lambda x: (x.half() * 2.5, x.int() * 0.5, x * torch.tensor(3.0), x * 1j, x.long() + (1 << 40)),
    "in place": lambda x: (x.mul_(x), x[1:].T.add_(1), x),
    "an out that grows": grown,
    "several results": lambda x: (*x.sort(1), *x.max(0), *torch.var_mean(x)),
    "lazy signs": lambda x: ((z := x * (1 + 2j)).conj() @ z.T, z.conj().imag + 1),
    "shapes from data": lambda x: (x.nonzero(), x[x > 4], x.int().unique(), x.flatten().repeat_interleave(x.flatten().long())),
    "indices of the CPU": lambda x: (x[torch.tensor([2, 0])], x[:, [1]], x.index_put_((torch.tensor([1]),), torch.tensor(9.0))),
    "nothing": lambda x: (x[:0] + 1, x[:0].sum(), x[:0].T @ x[:0], torch.cat([x[:0], x])),
    "long lists": lambda x: (*torch._foreach_add([x + i for i in range(150)], 2.0), torch.cat([x + i for i in range(130)])),
    "factories": lambda x: (torch.arange(5, device=x.device), torch.tril_indices(3, 3, device=x.device)),
}


@pytest.mark.parametrize("name", CALLS)
def test_results_are_pytorchs_own_in_values_and_strides(name):
    for turn in range(4):
        data = (torch.arange(12.0).view(4, 3) + turn) % (7 - turn)
        want, got = (CALLS[name](data.to(device, copy=True)) for device in (OWN, D))
        assert {t.device.type for t in got} == {D}
        assert_close([t.cpu() for t in got], [t.cpu() for t in want], rtol=0, atol=0)
        assert [(t.stride(), t.storage_offset()) for t in got] == [(t.stride(), t.storage_offset()) for t in want]


MISTAKES = {
    "shapes": lambda x: x @ x,
    "a dimension": lambda x: x.sum(5),
    "a type": lambda x: x.long().softmax(0),
    "overlap": lambda x: x.view(-1)[1:].add_(x.view(-1)[:-1]),
    "a singular matrix": lambda x: torch.linalg.inv(x[:3] * 0),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_an_error_has_pytorchs_type_and_text_and_the_device_goes_on(name):
    with pytest.raises((RuntimeError, IndexError)) as want:
        MISTAKES[name](torch.ones(4, 3, device=OWN))
    for _ in range(3):
        with pytest.raises(want.type) as got:
            MISTAKES[name](x := torch.ones(4, 3, device=D))
        assert (got.type, str(got.value), x.sum().item()) == (want.type, str(want.value), 12)


def test_a_warning_comes_each_time():
    x = torch.ones(3, device=D)
    for _ in range(3):
        with pytest.warns(UserWarning, match="An output with one or more elements was resized"):
            torch.add(x, x, out=torch.empty(1, device=D))


def test_settings_reach_the_kernels():
    x = torch.ones(3, dtype=torch.int32, device=D)
    assert [x.sin().dtype for _ in range(3)] == [torch.float32] * 3
    torch.set_default_dtype(torch.float64)
    try:
        assert [x.sin().dtype for _ in range(3)] == [torch.float64] * 3
    finally:
        torch.set_default_dtype(torch.float32)
    assert x.sin().dtype == torch.float32


def test_an_operator_with_a_plan_waits_for_nothing(hold):
    x = torch.full((5, 5), 2.0, device=D)
    for _ in range(2):
        (x @ x).sqrt_()
    release = hold(gate := bp.Stream("cpu"))
    bt.as_stream(accelerator.current_stream()).wait(gate)
    y = (x @ x).sqrt_()
    assert not accelerator.current_stream().query()
    release()
    assert_close(y.cpu(), torch.full((5, 5), 20**0.5))


def test_scratch_memory_counts_and_is_given_back():
    x, y = torch.ones(1 << 20, device=D), torch.ones(1 << 20, dtype=torch.float64, device=D)
    operator = torch.sort if OWN == "cuda" else lambda x: [x + y]  # The CPU first converts x, and CUDA sorts in passes.
    gc.collect()
    for _ in range(4):
        before = accelerator.memory_allocated()
        accelerator.reset_peak_memory_stats()
        results = operator(x)
        kept = sum(t.nbytes for t in results)
        assert accelerator.max_memory_allocated() > accelerator.memory_allocated() == before + kept
        del results
        assert accelerator.memory_allocated() == before


def test_running_out_of_memory():
    x = torch.ones(1, device=D)
    for _ in range(3):
        with pytest.raises(torch.OutOfMemoryError):
            x.expand(1 << 44) + 1
        assert (x + 1).item() == 2


def test_threads_and_streams_take_turns():
    sums = {}

    def work(number):
        with torch.Stream(D):
            x = torch.full((number + 1,), 1.0, device=D)
            for _ in range(100):
                x = torch.cat([x + 1] * 70)[: number + 1]
            sums[number] = x.sum().item()

    threads = [threading.Thread(target=work, args=[number]) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sums == {number: 101 * (number + 1) for number in range(4)}


def test_a_custom_operator_that_the_plugin_lacks_falls_back():
    LIBRARY.define("twice(Tensor x) -> Tensor")
    LIBRARY.impl("twice", lambda x: 2 * x, "CPU")
    assert [torch.ops.served_test.twice(torch.ones(1, device=D)).item() for _ in range(3)] == [2] * 3
    # A linked CPU has the program's own operators.
    is_served = OWN == "cpu" and bt.device().info()["mode"] != "process"
    assert [row.operator for row in bt.fallbacks(reset=True)] == ([] if is_served else ["served_test::twice"])


def test_a_users_operator_comes_before_pytorchs_in_all_its_forms():
    @bt.operator("erfc.out")
    def erfc(x, *, out):
        return out.resize_as_(x).fill_(42) if len(x) == 1 else NotImplemented

    x = torch.zeros(2, device=D)
    assert (x[:1].erfc().item(), x.erfc().tolist(), x[:1].erfc_().item()) == (42, [1, 1], 42)


def test_a_capture_takes_operators_with_plans_and_names_any_other():
    x = torch.ones(3, device=D)
    with torch.Stream(D) as stream:
        accelerator.synchronize()
        for _ in range(2):
            x.cos().mul(x)
        if OWN == "cpu":
            with pytest.raises(bp.Error, match="cannot be captured"), bt.as_stream(stream).capture():
                x.cos()
            return
        with bt.as_stream(stream).capture() as graph:
            y = x.cos().mul(x)
        x.fill_(2)
        graph.replay(bt.as_stream(stream))
        assert_close(y.cpu(), 2 * torch.full((3,), 2.0).cos())
        with pytest.raises(bp.Error, match="has run twice"), bt.as_stream(stream).capture():
            x.cosh()


@pytest.mark.skipif(OWN != "cpu", reason="on a GPU the first run of an operator waits for no stream")
def test_a_signal_ends_a_conversation_with_no_deadlock_and_no_leak(hold):
    x = torch.ones(1 << 16, device=D)
    x + x, x + x, gc.collect()
    before, release = accelerator.memory_allocated(), hold(gate := bp.Stream("cpu"))
    bt.as_stream(accelerator.current_stream()).wait(gate)
    usual = signal.signal(signal.SIGUSR1, lambda *_: x + x)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    with pytest.raises(RuntimeError, match="while it interrupts another"):
        x.sinh()
    signal.signal(signal.SIGUSR1, usual)
    release()
    assert ((x + x)[0].item(), accelerator.memory_allocated()) == (2, before)


@pytest.mark.skipif(OWN != "cuda", reason="needs an NVIDIA GPU")
def test_attention_with_dropout_follows_the_generator_after_two_equal_runs():
    def attend(device):
        q, results = torch.linspace(-1, 1, 2048, device=device).view(1, 2, 16, 64), []
        for seed in 1, 1, 2, 3, 4:
            torch.manual_seed(seed)
            results.append(torch.nn.functional.scaled_dot_product_attention(q, q, q, dropout_p=0.5).cpu())
        return results

    assert_close(attend(D), attend("cuda"), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="on cuda:0"):
        torch.ones(2, device=D) * torch.tensor(2.0, device="cuda")


@pytest.mark.skipif(OWN != "cuda", reason="needs an NVIDIA GPU")
def test_random_operators_give_torch_cudas_numbers():
    def draw(device):
        torch.manual_seed(5)
        own, x = torch.Generator(device).manual_seed(6), torch.ones(1000, device=device)
        drawn = []
        for _ in range(4):
            drawn += [torch.randn(99, device=device), torch.rand(3, device=device, generator=own), torch.dropout(x, 0.5, True)]
            drawn += [torch.randperm(50, device=device), x.multinomial(5)]
        return [t.cpu() for t in drawn], own.get_state(), torch.get_device_module(device).get_rng_state()

    assert_close(draw(D), draw("cuda"), rtol=0, atol=0)
