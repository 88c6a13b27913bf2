"""What PyTorch's users expect of a device: autocast, the profiler, torch.compile, and the CPU's own gradients."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import backplane.torch

D = "backplane"


def test_the_first_download_that_does_not_block_is_pinned():
    assert torch.ones(100, device=D).to("cpu", non_blocking=True).is_pinned()


@pytest.mark.parametrize("view", ["x[:3, :3]", "x[::2, ::2]", "x.T", "x.T[1:, 1:]", "x.expand(2, 5, 5)"])
def test_an_operator_that_falls_back_sees_the_strides_that_its_derivative_sees(view):
    torch.manual_seed(0)
    whole = torch.randn(5, 5) + 3 * torch.eye(5)
    for f in torch.linalg.det, lambda a: torch.linalg.slogdet(a)[1], lambda a: torch.linalg.solve(a, a[..., :1].sin()):
        results = []
        for device in "cpu", D:
            x = whole.to(device).detach().requires_grad_()
            (y := f(eval(view, {"x": x}))).sum().backward()
            results.append([y.cpu(), x.grad.cpu()])
        assert_close(*results, atol=1e-4, rtol=1e-4)


def test_swapping_a_storages_bytes():
    for device in "cpu", D:
        x = torch.tensor([1, 2], dtype=torch.int16, device=device)
        x.untyped_storage().byteswap(torch.int16)
        assert x.tolist() == [256, 512]


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_has_cudas_rules(narrow):
    x, layer = torch.ones(4, 4, device=D), nn.Linear(4, 4).to(D)
    with torch.autocast(D, narrow):
        y = layer(x)
        attended = nn.functional.scaled_dot_product_attention(x[None], x[None], x[None])
        kinds = [t.dtype for t in (y, x @ x, attended, y.softmax(0), y.sum(), y.exp(), y.relu(), torch.addcmul(x, y, y))]
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            nn.functional.binary_cross_entropy(x, x)
    y.sum().backward()
    assert kinds == [narrow] * 3 + [torch.float32] * 3 + [narrow, torch.float32]
    assert (layer.weight.grad.dtype, layer.weight.grad.unique().tolist()) == (torch.float32, [4])


def test_a_scaler_skips_a_step_that_overflows():
    weight = nn.Parameter(torch.ones(1, 1, device=D))
    optimizer, scaler, seen = torch.optim.SGD([weight], 0.25), torch.amp.GradScaler(D, init_scale=2.0**16), []
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast(D, torch.float16):
            loss = (weight @ torch.ones(1, 1, device=D)).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        seen.append((weight.item(), scaler.get_scale()))
    assert seen == [(1, 2.0**15), (0.75, 2.0**15)]


def test_the_profiler_has_times_on_the_device(capfd):
    x = torch.ones(256, 256, device=D)
    with torch.autograd.profiler.profile(use_device=D) as profile:
        (x @ x).sum().item()
    [product] = [event for event in profile.key_averages() if event.key == "aten::mm"]
    timed = "timing" in backplane.torch.device().info()["capabilities"]
    assert (product.device_time_total > 0, "ASSERT" in capfd.readouterr().err) == (timed, False)


def test_the_profiler_follows_streams_and_a_backward_pass_into_a_trace(tmp_path):
    layer, activities = (
        nn.Linear(64, 64).to(D),
        [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.PrivateUse1],
    )
    torch.accelerator.synchronize()
    with torch.profiler.profile(activities=activities, record_shapes=True, profile_memory=True) as profile, torch.Stream(D):
        layer(torch.ones(64, 64, device=D)).sum().backward()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = {event.key: event for event in profile.key_averages()}
    timed = "timing" in backplane.torch.device().info()["capabilities"]
    assert [events[name].device_time_total > 0 for name in ("aten::addmm", "AddmmBackward0")] == [timed] * 2
    assert events["aten::addmm"].device_memory_usage >= 4 * 64 * 64  # On a GPU it also takes a workspace.
    assert "aten::addmm" in (tmp_path / "trace.json").read_text()


ATTENTIONS = {
    "causal": lambda attend, q, bias: attend(q, q * 2, q.sin(), is_causal=True),
    "a mask": lambda attend, q, bias: attend(q, q, q, bias > -1, scale=0.3),
    "a learned bias": lambda attend, q, bias: attend(q, q, q, bias),
    "grouped queries": lambda attend, q, bias: attend(q, q[:, :2], q[:, 2:], enable_gqa=True),
}
if backplane.torch._served:  # The compiler is slow to load, and makes the same choice on every other backend as on a served CPU.
    ATTENTIONS["compiled"] = lambda attend, q, bias: torch.compile(lambda q: attend(q, q, q), backend="aot_eager", dynamic=True)(
        q
    )


@pytest.mark.parametrize("name", ATTENTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_attention_and_its_gradients_agree_with_the_cpu(name, dtype):
    torch.manual_seed(0)
    given, results = (torch.randn(2, 4, 8, 12 if name == "causal" else 16), torch.randn(8, 8)), []
    for device in "cpu", D:
        q, bias = (t.to(device, dtype).detach().requires_grad_() for t in given)
        (y := ATTENTIONS[name](nn.functional.scaled_dot_product_attention, q, bias)).cos().sum().backward()
        results.append([t.cpu() for t in (y, q.grad, bias.grad) if t is not None])
    tolerance = 1e-4 if dtype == torch.float32 else 3e-2
    assert_close(*results, atol=tolerance, rtol=tolerance)


@pytest.mark.skipif(backplane.torch._served == "cuda", reason="attention takes CUDA's own operators there")
def test_attention_is_one_operator_that_a_vendor_can_replace():
    q, bias = torch.randn(1, 2, 4, 8), torch.randn(4, 4, requires_grad=True)
    [want] = torch.autograd.grad(nn.functional.scaled_dot_product_attention(q, q, q, bias).sin().sum(), bias)
    q, fused = q.to(D), torch.ops.aten._scaled_dot_product_fused_attention_overrideable
    assert torch._fused_sdp_choice(q, q, q) == nn.attention.SDPBackend.OVERRIDEABLE.value
    assert_close(torch.autograd.grad(fused(q, q, q, bias.to(D))[0].sin().sum(), bias)[0], want)
