"""usage: sweep.py DEVICE SHARD SHARDS SAMPLES FOLDER

Runs a share of the operators in PyTorch's op_db, and saves the values, strides and gradients of their results, or their errors,
in a file that is named after the device.
"""

import itertools
import sys
import types
import unittest
import warnings

import torch
from torch.utils import _pytree

device, shard, shards, most_samples, folder = sys.argv[1], *map(int, sys.argv[2:5]), sys.argv[5]
# PyTorch's test library imports this package for a base class, which op_db does not use.
sys.modules.setdefault("expecttest", types.SimpleNamespace(TestCase=unittest.TestCase))
from torch.testing._internal.common_methods_invocations import op_db  # noqa: E402

warnings.simplefilter("ignore")
if device == "backplane":
    import backplane.torch


def moved(value):
    if isinstance(value, str) and value == "cpu":
        return device
    if not isinstance(value, torch.Tensor):
        return value
    storage = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).to(device, copy=True)
    return storage.as_strided(value.shape, value.stride(), value.storage_offset()).detach().requires_grad_(value.requires_grad)


def saved(t):
    return torch.empty(t.shape, dtype=t.dtype).copy_(t.detach().to_dense().resolve_conj())


def run(op, sample):
    args, options = _pytree.tree_map(moved, ((sample.input, *sample.args), sample.kwargs))
    torch.manual_seed(0)
    results = _pytree.tree_leaves(op(*args, **options))
    tensors = [t for t in results if isinstance(t, torch.Tensor)]
    outputs = [t.real if t.is_complex() else t for t in tensors if t.requires_grad]
    inputs = [t for t in _pytree.tree_leaves((args, options)) if isinstance(t, torch.Tensor) and t.requires_grad]
    gradients = torch.autograd.grad([t.sum() for t in outputs], inputs, allow_unused=True) if outputs and inputs else []
    return {
        "values": [saved(t) if isinstance(t, torch.Tensor) else repr(t) for t in results if "empty" not in op.name],
        "strides": [
            [step for size, step in zip(t.shape, t.stride(), strict=True) if size > 1]
            for t in tensors
            if t.numel() and t.layout == torch.strided
        ],
        "gradients": [saved(t) for t in gradients if t is not None],
    }


def is_strided(sample):
    leaves = _pytree.tree_leaves((sample.input, sample.args, sample.kwargs))
    return all(t.layout == torch.strided for t in leaves if isinstance(t, torch.Tensor))


found, fallbacks = {}, {}
for op in op_db[shard::shards]:
    name, kinds = f"{op.name}.{op.variant_test_name}".rstrip("."), op.supported_dtypes("cpu")
    dtype = next((kind for kind in (torch.float32, torch.int64, torch.complex64, torch.bool) if kind in kinds), None)
    if dtype is None:
        continue
    torch.manual_seed(0)
    samples = list(filter(is_strided, op.sample_inputs("cpu", dtype, op.supports_autograd and dtype == torch.float32)))
    for number, sample in enumerate(itertools.islice(samples, 0, None, max(1, -(-len(samples) // most_samples)))):
        # The first run on the device is a conversation, and the third follows a plan.
        for turn in range(3 if device == "backplane" else 1):
            try:
                found[name, number, turn] = run(op, sample)
            except Exception as error:
                found[name, number, turn] = {"error": [type(error).__name__, str(error)[:200]]}
                if type(error).__name__ == "DeviceLostError":
                    backplane.torch.recover()
    if device == "backplane" and (rows := backplane.torch.fallbacks(reset=True)):
        fallbacks[name] = [row.operator for row in rows]
torch.save((found, fallbacks), f"{folder}/{device}")
