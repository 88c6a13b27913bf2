"""Real faults of a GPU under PyTorch's device, and compiled programs as graphs. test_gpu_torch.py runs these, isolated."""

import pytest
import torch
import transformers
from recovery import page
from torch import nn

import backplane as bp
import backplane.torch as bt

D = "backplane"


class OutOfRange:
    """Makes an embedding read far past its table, in some of its calls."""

    def __init__(self, embedding, *calls):
        self.calls, self.seen = calls, 0
        embedding.register_forward_pre_hook(self)

    def __call__(self, _module, args):
        self.seen += 1
        return args[0] + 10**6 if self.seen in self.calls else None


def test_the_program_has_no_cuda_context():
    assert (torch.ones(3, 3, device=D) @ torch.randn(3, device=D)).shape == (3,)
    assert not torch.cuda.is_initialized()


def test_an_index_out_of_range_in_mid_generation():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=999, hidden_size=256, intermediate_size=512, num_hidden_layers=2)
    model, prompt = transformers.LlamaForCausalLM(config).to(D, torch.bfloat16).eval(), torch.tensor([[1, 5, 9]])
    options = {"min_new_tokens": 12, "max_new_tokens": 12, "do_sample": False}
    want, before = model.generate(prompt.to(D), **options).tolist(), bt.device().health()
    exec(page(1), names := {"model": model, "bp": bp, "bt": bt})
    OutOfRange(model.model.embed_tokens, 7)
    assert names["answer"](prompt, **options).tolist() == want
    assert [bt.device().health()[key] - before[key] for key in ("restarts", "warm_starts")] == [1, 1]


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_an_index_out_of_range_in_mid_training(mode):
    def train(*faults):
        torch.manual_seed(0)
        body = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Dropout(0 if mode else 0.2), nn.Linear(8, 1))
        model = nn.Sequential(nn.Embedding(50, 8), body).to(D)
        if mode:
            body.compile(mode=mode)
        OutOfRange(model[0], *faults)
        optimizer, batches = (
            torch.optim.AdamW(model.parameters()),
            [(torch.randperm(50)[:6], torch.randn(6, 1)) for _ in range(16)],
        )
        before = bt.device().health()["restarts"]
        exec(page(2), {"model": model, "optimizer": optimizer, "batches": batches, "torch": torch, "bp": bp, "bt": bt})
        assert bt.device().health()["restarts"] - before == len(faults)
        return [t.tolist() for t in model.state_dict().values()]

    assert train(1, 9) == train()


def submitted():
    return sum(row["submitted"] for row in bp.stats())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_attention_is_replayed_forward_and_backward(dtype):
    def program(q):
        return nn.functional.scaled_dot_product_attention(q.sin(), q, q, is_causal=True).float().square().sum()

    compiled, q = (
        torch.compile(program, mode="reduce-overhead"),
        torch.randn(2, 2, 64, 64, device=D, dtype=dtype, requires_grad=True),
    )
    for _ in range(8):
        q.data.mul_(0.9)
        before = submitted()
        [got] = torch.autograd.grad(compiled(q), q)
        launches = submitted() - before
        torch.testing.assert_close(got, torch.autograd.grad(program(q), q)[0], atol=0.1, rtol=0.05)
        del got
    assert launches == 4  # Two are the graphs, and two make and copy the gradient that the backward pass starts from.


def test_the_backward_pass_of_attention_with_dropout_gets_each_runs_seed():
    def program(q):
        return nn.functional.scaled_dot_product_attention(q.sin(), q, q, dropout_p=0.5).square().sum()

    compiled, q = torch.compile(program, mode="reduce-overhead"), torch.randn(2, 2, 64, 64, device=D, requires_grad=True)
    for seed in range(9):
        got, want = (torch.manual_seed(seed) and torch.autograd.grad(f(q), q)[0] for f in (compiled, program))
        torch.testing.assert_close(got, want, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", ["storage", "view", "resized"])
def test_a_replay_notices_any_hold_on_its_last_result(kind):
    compiled, x = torch.compile(lambda x: x * 2, mode="reduce-overhead"), torch.ones(4, device=D)
    for _ in range(6):
        y = None
        y = compiled(x)
    held = {"storage": y.untyped_storage, "view": lambda: bt.as_tensor(y), "resized": lambda: y.resize_(999).numel()}[kind]()
    y = None
    assert compiled(x.fill_(5)).tolist() == [10] * 4
    if kind != "resized":
        assert (bytes(held.cpu()) if kind == "storage" else held.tobytes()) == torch.full((4,), 2.0).numpy().tobytes()


def test_a_replay_overwrites_no_result_and_follows_its_arguments():
    def program(x, weight):
        return (x @ weight).relu().sum(1), weight[1:]

    compiled, weight = torch.compile(program, mode="reduce-overhead"), torch.randn(32, 32, device=D)
    held, launches = [], []
    for step in range(40):
        if step == 14:
            bt.keep(weight)
        if step == 26:
            weight = weight.clone()
        x = torch.randn(4, 32, device=D)
        weight += 1
        before = submitted()
        got = compiled(x, weight)
        launches.append(submitted() - before)
        held.append((got, program(x, weight)))
        if step % 8 < 6:  # The other results are still held during the next call.
            for got, want in held:
                torch.testing.assert_close(got, want)
            held.clear()
        del got
    assert min(launches) == 2  # One copies x, and the other is the graph.


def test_a_users_triton_kernel_inside_torch_compile():
    import triton
    import triton.language as tl

    @triton.jit
    def triple(in_ptr, factor, BLOCK: tl.constexpr):
        tl.store(in_ptr + tl.arange(0, BLOCK), factor * tl.load(in_ptr + tl.arange(0, BLOCK)))

    def program(x):
        y = x + 1
        triple[(1,)](y, 3.0, 8)
        return y - 1

    globals().update(tl=tl, triple=triple)
    assert torch.compile(program, fullgraph=True)(torch.ones(8, device=D)).tolist() == [5] * 8
