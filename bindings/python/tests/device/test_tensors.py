"""Tensors on PyTorch's device, on any backend."""

import copy
import gc
import io

import pytest
import torch
from torch import accelerator, nn
from torch.testing import assert_close

import backplane.torch

D = "backplane"
SERVED = bool(backplane.torch._served)
DRAWS_LIKE = backplane.torch._served or "cpu"
VIEWS = ["x", "x.mT", "x[:, 1:, ::2]", "x[1, 2, 3]", "x[:0]", "x.unfold(2, 2, 2)", "x.permute(2, 0, 1)[1:]"]


def fell_back():
    return [row.operator for row in backplane.torch.fallbacks(reset=True)]


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float64], ids=str)
def test_views_share_memory_and_copies_touch_nothing_else(view, dtype):
    results = []
    for device in "cpu", D:
        whole = torch.arange(24).reshape(2, 3, 4).to(device, dtype)
        part = eval(view, {"x": whole})
        steps = [part.cpu().clone(), part.contiguous().clone()]
        for write in (lambda p: p.copy_(p.cpu().int() + 1), lambda p: p.copy_(p.clone() * 2), lambda p: p.fill_(7), torch.zero_):
            write(part)
            steps.append(whole.clone())
        results.append([step.cpu() for step in steps])
    assert_close(*results)


def test_broadcasts_and_lazy_views():
    x = torch.tensor([1 + 2j, 3 - 4j])
    on = x.to(D)
    for view in (torch.conj, torch.view_as_real, lambda t: t.conj().imag, lambda t: t.expand(3, 2)):
        assert_close([view(on).cpu(), view(on).clone().cpu(), (view(on) + 1).cpu()], [view(x), view(x), view(x) + 1])
    assert on.conj().imag[0].item() == -2
    with pytest.raises(RuntimeError, match="more than one element"):
        on.expand(3, 2).copy_(x)
    square = torch.ones(2, 2, device=D)
    with pytest.raises(RuntimeError, match="single memory location"):
        square.copy_(square.T)


def test_a_resize_keeps_the_contents_and_the_device():
    last = accelerator.device_count() - 1
    x = torch.arange(4, device=f"{D}:{last}")
    view = x[1:3]
    x.resize_(1000)
    x.untyped_storage().resize_(1 << 20)
    assert (x.device.index, x.untyped_storage().device.index, accelerator.current_device_index()) == (last, last, 0)
    assert (x[:4].tolist(), view.tolist(), torch.empty(0, dtype=x.dtype, device=x.device).set_(view).tolist()) == (
        [0, 1, 2, 3],
        [1, 2],
        [1, 2],
    )
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"no memory|out of bounds"):
        view.cpu()


PRODUCTS = {
    "mm": (torch.mm, (3, 4), (4, 5)),
    "views": (lambda a, b: a.T[:, ::2] @ b[1:].T, (8, 3), (6, 4)),
    "linear": (nn.functional.linear, (2, 3, 4), (5, 4), (5,)),
    "batches": (torch.matmul, (2, 1, 3, 4), (3, 4, 5)),
    "baddbmm": (lambda c, a, b: c.baddbmm(a, b, beta=2, alpha=3), (3, 5), (2, 3, 4), (2, 4, 5)),
    "in place": (lambda c, a, b: c.clone().T.addmm_(a, b), (5, 3), (3, 4), (4, 5)),
    "mv": (torch.mv, (3, 4), (4,)),
    "dot": (torch.dot, (4,), (4,)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_stay_on_a_device_with_blas(name):
    product, *shapes = PRODUCTS[name]
    operands = [torch.randn(shape) for shape in shapes]
    fell_back()
    assert_close(product(*(x.to(D) for x in operands)).cpu(), product(*operands))
    assert bool(fell_back()) != any("blas" in name for name in backplane.torch.device().info()["extensions"])
    assert_close(product(*(x.double().to(D) for x in operands)).cpu(), product(*(x.double() for x in operands)))
    assert bool(fell_back()) != SERVED


@pytest.mark.skipif(SERVED, reason="these operators do not fall back where they are served")
def test_the_report_puts_the_costliest_first():
    small, large = torch.ones(2, device=D), torch.ones(1 << 20, device=D)
    fell_back()
    small.cos()
    for _ in range(3):
        large.sin()
    rows = backplane.torch.fallbacks()
    assert {row.operator: row.calls for row in rows} == {"aten::sin.out": 3, "aten::cos.out": 1}
    assert (rows[0].seconds >= rows[1].seconds > 0, max(row.bytes for row in rows) >= 3 << 22) == (True, True)
    assert rows[0].operator in backplane.torch.report().splitlines()[1]


def test_seeds_and_generators():
    def draws(device, **options):
        return [draw(5, device=device, **options).cpu() for draw in (torch.randn, torch.rand, torch.randperm)]

    torch.manual_seed(3)
    want = draws(DRAWS_LIKE)
    torch.manual_seed(3)
    with torch.random.fork_rng(device_type=D, devices=[0]):
        assert_close(draws(D), want)
    generator = torch.Generator(D).manual_seed(3)
    state = generator.get_state()
    assert_close([draws(D, generator=generator), draws(D), draws(D, generator=generator.set_state(state))], [want] * 3)
    assert generator.device.type == D


def test_saving_and_loading():
    x, file = torch.arange(6.0, device=f"{D}:{accelerator.device_count() - 1}"), io.BytesIO()
    torch.save([x, x[2::2]], file)
    for location, device in ((None, x.device), ("cpu", torch.device("cpu")), (f"{D}:0", torch.device(D, 0))):
        whole, part = torch.load(io.BytesIO(file.getvalue()), map_location=location)
        whole += 1
        assert (whole.device, part.tolist()) == (device, [3, 5])
    assert copy.deepcopy(x).add_(1).tolist() == [value + 1 for value in x.tolist()]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_gradients(kind):
    model, x, gradients = kind(3, 4), torch.randn(2, 2, 3), []
    for device in "cpu", D:
        model.to(device).zero_grad()
        model(x.to(device))[0].sum().backward()
        gradients.append([weight.grad.cpu().clone() for weight in model.parameters()])
    assert_close(*gradients)


def test_memory_statistics():
    gc.collect()
    accelerator.synchronize()
    accelerator.empty_cache()
    accelerator.reset_peak_memory_stats()
    accelerator.reset_accumulated_memory_stats()
    allocated, reserved = accelerator.memory_allocated(), accelerator.memory_reserved()
    x = torch.empty(30 << 20, dtype=torch.uint8, device=D)
    assert accelerator.memory_allocated() == allocated + (30 << 20) <= accelerator.memory_reserved()
    del x
    stats = accelerator.memory_stats()
    assert (stats["requested_bytes.large_pool.freed"], stats["allocation.all.allocated"]) == (30 << 20, 1)
    assert (accelerator.memory_allocated(), accelerator.max_memory_allocated()) == (allocated, allocated + (30 << 20))
    if "stable-addresses" in backplane.torch.device().info()["capabilities"]:
        torch.empty(30 << 20, dtype=torch.uint8, device=D)
        assert accelerator.memory_stats()["num_device_alloc"] == stats["num_device_alloc"]
    accelerator.empty_cache()
    accelerator.reset_peak_memory_stats()
    assert accelerator.memory_reserved() == accelerator.max_memory_reserved() == reserved
    free, total = accelerator.get_memory_info()
    assert 0 <= free <= total
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 48, device=D)


def test_pinned_memory():
    x = torch.arange(4.0).pin_memory()
    back = x.to(D, non_blocking=True).to("cpu", non_blocking=True)
    accelerator.synchronize()
    assert (x.is_pinned(), x[1:].is_pinned(), back.is_pinned(), torch.ones(1).is_pinned()) == (True, True, True, False)
    assert back.tolist() == x.tolist()
    assert torch.empty(4, pin_memory=True).is_pinned()
    turned = x.to(D).view(2, 2).t().to("cpu", torch.float64, non_blocking=True)
    accelerator.synchronize()
    assert (turned.tolist(), turned.stride(), turned.dtype, turned.is_pinned()) == ([[0, 2], [1, 3]], (1, 2), torch.float64, True)


def test_tensors_of_two_devices_do_not_mix():
    x, host = torch.ones(2, 2, device=D), torch.ones(2, 2)
    for call in (
        lambda: nn.Linear(2, 2)(x),
        lambda: host @ x,
        lambda: torch.mm(x, x, out=host),
        lambda: torch.cat([x, host]),
        lambda: nn.functional.cross_entropy(x, torch.tensor([0, 1])),
        lambda: torch.rand(2, generator=torch.Generator(D)),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            call()
    assert (x[torch.tensor([1])].shape, torch.where(x > 0, torch.tensor(2.0), x).device) == ((1, 2), x.device)


def statistics(device):
    mean, variance = torch.ones(2, device=device), torch.ones(2, device=device)
    torch.batch_norm_update_stats(torch.arange(4.0, device=device).view(2, 2), mean, variance, 0.5)
    return mean + variance


@torch.no_grad()
def padded(device):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1).eval().to(device)
    mask = torch.tensor([[0, 0, 1], [0, 0, 0]], dtype=torch.bool, device=device)
    return encoder(torch.randn(2, 3, 4).to(device), src_key_padding_mask=mask)[:, :2]


def undefined(device):
    torch.use_deterministic_algorithms(True)
    try:
        return torch.cat([torch.empty(2, device=device), torch.ones(1, device=device).resize_(3)])
    finally:
        torch.use_deterministic_algorithms(False)


CORNERS = {
    "statistics": statistics,
    "padding": padded,
    "deterministic": undefined,
    "conj_physical_": lambda device: torch.full((2,), 1j, device=device).conj_physical_(),
    "expanded": lambda device: torch.zeros(3, device=device).expand(2, 3).fill_(1),
    "zeros of a packed type": lambda device: torch.zeros(2, dtype=torch.float4_e2m1fn_x2, device=device).view(torch.uint8),
    "a copied generator": lambda device: torch.rand(
        2, device=device, generator=copy.deepcopy(torch.Generator(device).manual_seed(1))
    ),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("name", CORNERS)
def test_corners_agree_with_the_cpu(name):
    results = []
    for device in DRAWS_LIKE if "generator" in name else "cpu", D:
        torch.manual_seed(0)
        results.append(CORNERS[name](device).cpu())
    assert_close(*results, equal_nan=True)
