"""Losses of PyTorch's device. test_torch.py runs these on an isolated one."""

import os
import signal
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import backplane as bp
import backplane.torch as bt

D = "backplane"


def lose():
    bt.device().reset()
    bt.recover()


def test_only_what_was_kept_is_valid_after_a_loss():
    kept, sealed, plain = (torch.arange(4.0, device=D) for _ in range(3))
    view, pinned, event = kept[2:], torch.ones(4).pin_memory(), torch.Stream().record_event()
    bt.keep({"kept": [kept]}, torch.ones(1), torch.empty(0, device=D))
    bt.seal(sealed)
    bt.recover()
    assert plain.sum().item() == 6
    for round in 1, 2:
        kept.add_(1)
        torch.accelerator.synchronize()
        lose()
        assert (view.tolist(), (sealed @ sealed).item()) == ([2 + round, 3 + round], 14)
        assert pinned.to(D, non_blocking=True).sum().item() == 4
        for use in (
            plain.cpu,
            lambda: kept + plain,
            lambda: kept.copy_(plain),
            plain.zero_,
            event.synchronize,
            lambda: bt.keep(plain),
        ):
            with pytest.raises(bp.DeviceLostError):
                use()
        with pytest.raises(bp.Error, match=r"read-only|sealed"):
            sealed += 1
    with pytest.raises(TypeError, match="not 'model'"):
        bt.keep("model")


def test_a_half_written_tensor_raises_until_it_is_overwritten(hold):
    written, beside = torch.zeros(4, device=D), torch.ones(4, device=D)
    bt.keep(written, beside)
    beside.record_stream(torch.accelerator.current_stream())
    gate = bp.Stream("cpu")
    release = hold(gate)
    bt.as_stream(torch.accelerator.current_stream()).wait(gate)
    written.fill_(5)
    lose()
    release()
    with pytest.raises(bp.Error, match="torn"):
        written.sum()
    assert written.copy_(beside).tolist() == [1] * 4


def test_durable_memory_ends_with_its_last_tensor():
    def durable():
        torch.accelerator.synchronize()
        return sum(row["durable"] for row in bp.stats())

    before, tensors = durable(), [torch.ones(1 << 20, device=D) for _ in range(2)]
    bt.keep(tensors)
    bt.keep(tensors)
    assert durable() - before == 8 << 20
    tensors.pop()
    lose()
    assert tensors.pop().sum().item() == 1 << 20
    assert durable() == before


class LossAt(TorchDispatchMode):
    """Resets the device before each of some calls, in their order. Each is an operator, and how many calls of it come first."""

    def __init__(self, *calls):
        super().__init__()
        self.calls = [list(call) for call in calls]

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if self.calls and operator.overloadpacket.__name__ == self.calls[0][0]:
            self.calls[0][1] -= 1
            if self.calls[0][1] < 0:
                del self.calls[0]
                bt.device().reset()
        return operator(*args, **kwargs or {})


def page(number):
    path = next(p for folder in Path(__file__).parents if (p := folder / "docs/pytorch.md").exists())
    return compile(path.read_text().split("## Recovery")[1].split("```python")[number].split("```")[0], "the manual", "exec")


def test_the_manuals_training_loop_gives_the_same_weights_across_losses():
    def train(*losses):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)).to(D)
        optimizer, batches = torch.optim.AdamW(model.parameters(), foreach=True), [(torch.randn(6, 4), torch.randn(6, 1))] * 4
        with LossAt(*losses) as mode:
            exec(page(2), {"model": model, "optimizer": optimizer, "batches": batches, "torch": torch, "bp": bp, "bt": bt})
        assert not mode.calls
        return [t.tolist() for t in model.state_dict().values()]

    # The losses fall into the optimizer's first step and a later one, a restore, and a save.
    assert train(("_foreach_addcdiv_", 0), ("_foreach_addcdiv_", 1), ("copy_", 3), ("copy_", 45)) == train()


def test_a_checkpoint_takes_generators_and_nested_optimizers():
    layer, weight = nn.Linear(1, 1).to(D), nn.Parameter(torch.ones(1, device=D))
    optimizer, bias = torch.optim.SGD([weight], 0.5, momentum=0.9), layer.bias.item()
    checkpoint = bt.Checkpoint(layer.parameters(), {"nested": [optimizer]})
    weight.sum().backward()
    optimizer.step()
    optimizer.param_groups[0]["lr"] = 7
    layer.bias.data += 1
    checkpoint.restore()
    assert (layer.bias.item(), weight.item(), optimizer.param_groups[0]["lr"], len(optimizer.state)) == (bias, 1, 0.5, 0)


def test_the_manuals_serving_loop_gives_transformers_tokens_across_losses():
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.tensor([[1, 5, 9]])
    want = model.generate(prompt, max_new_tokens=4, do_sample=False)
    exec(page(1), names := {"model": model.to(D), "bp": bp, "bt": bt})
    with LossAt(("silu", 2)):
        assert names["answer"](prompt, max_new_tokens=4, do_sample=False).tolist() == want.tolist()
    assert bt.device().health()["warm_starts"] == 1


@pytest.mark.skipif(not bt._served, reason="only a served operator has a plan")
def test_a_spare_has_the_plans_of_what_has_run(hold):
    bt.keep(x := torch.ones(7, device=D))
    for _ in range(2):
        x.exp().mul_(x)
    bt.keep_spare()
    lose()
    release = hold(gate := bp.Stream("cpu"))
    bt.as_stream(torch.accelerator.current_stream()).wait(gate)
    y = x.exp().mul_(x)  # Without plans it would wait for the gate, or on a GPU for its kernels to load.
    release()
    torch.testing.assert_close(y.cpu(), torch.ones(7).exp())


@pytest.mark.skipif(not bt._served, reason="only a served operator is queued")
def test_a_loss_tears_every_tensor_that_a_long_list_updates(hold):
    params = [torch.ones(2, device=D) for _ in range(280)]
    steps = [torch.ones((), device=D) for _ in range(70)]
    bt.keep(params, beside := torch.ones(2, device=D))
    options = {"lr": 0.1, "beta1": 0.9, "beta2": 0.9, "weight_decay": 0.0, "eps": 1e-8, "amsgrad": False, "maximize": False}

    def update():
        torch._fused_adam_(params[:70], params[70:140], params[140:210], params[210:], [], steps, **options)

    update(), update()
    torch.accelerator.synchronize()
    release = hold(gate := bp.Stream("cpu"))
    bt.as_stream(torch.accelerator.current_stream()).wait(gate)
    update()
    lose()
    release()
    for torn in params[0], params[-1]:
        with pytest.raises(bp.Error, match="torn"):
            torn + 1
    assert beside.tolist() == [1, 1]


@pytest.mark.skipif(not bt._served, reason="only served operators are rehearsed")
def test_a_rehearsal_that_loses_its_spare_is_tried_again(monkeypatch):
    rehearse, losses = bt._cc.rehearse, [bp.DeviceLostError("an operator has faulted on zeros")]

    def lose_once(*args):
        if losses:
            raise losses.pop()
        rehearse(*args)

    monkeypatch.setattr(bt._cc, "rehearse", lose_once)
    bt.keep_spare()
    assert (losses, bt.device().health()["spare_ready"]) == ([], True)


def test_a_sealed_batch_norm_only_reads_its_statistics():
    bt.seal(layer := nn.BatchNorm1d(2, eps=1e-12).to(D).eval())
    assert layer(torch.ones(1, 2, device=D)).tolist() == [[1, 1]]


def test_ctrl_c_ends_a_backward_pass(hold):
    x, gate = torch.ones(4, device=D, requires_grad=True), bp.Stream("cpu")
    y, release = x * x, hold(gate)

    def block(_gradient):
        bt.as_stream(torch.accelerator.current_stream()).wait(gate)
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()

    y.register_hook(block)
    loss = y.sum()
    with pytest.raises(KeyboardInterrupt):
        loss.backward()
    assert not gate.query()
    release()
    assert (x * 2).tolist() == [2] * 4


def test_torch_compile_gives_the_cpus_results():
    torch.manual_seed(0)
    layer, x, results = nn.Linear(4, 4), torch.randn(3, 4), []
    for device in "cpu", D:
        layer.to(device).zero_grad()
        forward = layer if device == "cpu" else torch.compile(layer, fullgraph=True)
        (y := forward(x.to(device))).sin().sum().backward()
        results.append([y.cpu(), layer.weight.grad.cpu().clone()])
    torch.testing.assert_close(*results)
