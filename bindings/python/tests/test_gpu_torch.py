"""PyTorch's device beside torch.cuda, on an NVIDIA GPU. PyTorch allows one accelerator in a process, so each has its own."""

import concurrent.futures
import json
import os
import re
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    pytest.skip("needs an NVIDIA GPU", allow_module_level=True)

DEVICE = Path(__file__).with_name("device")
ISOLATED = {"BACKPLANE_DEVICE": "cuda", "BACKPLANE_ISOLATED": 1, "OMP_NUM_THREADS": 1, "PYTHONHASHSEED": 0}


@pytest.fixture
def on_both(run):
    def run_both(script, *args):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            return list(pool.map(lambda device: run(DEVICE / script, device, *args, **ISOLATED), ["cuda", "backplane"]))

    return run_both


@pytest.mark.parametrize("mode", ["eager", "default", "reduce-overhead"])
@pytest.mark.parametrize("model", ["gpt2", "llama", "resnet"])
def test_a_model_trains_as_on_torch_cuda(on_both, model, mode):
    want, got = (json.loads(output.splitlines()[-1]) for output in on_both("models.py", model, mode))
    assert got["fallbacks"] == []
    for kind, tolerance in ("float32", 1e-4), ("bfloat16", 1e-2):
        assert got[kind]["losses"] == pytest.approx(want[kind]["losses"], rel=tolerance)
        assert got[kind]["outputs"] == pytest.approx(want[kind]["outputs"], abs=10 * tolerance)


def test_faults_and_graphs(run):
    options = "-q", "--tb=short", "-p", "no:cacheprovider", "--import-mode=importlib", DEVICE / "faults.py"
    path = os.pathsep.join([str(DEVICE), os.environ.get("PYTHONPATH", "")])
    run("import pytest; raise SystemExit(pytest.main())", *options, BACKPLANE_TEST_DEVICE=1, PYTHONPATH=path, **ISOLATED)


def differences(reference, ours):
    """Returns the operators that differ, each with a reason, those that fell back, and how many operators and samples ran."""
    (want, _), (got, fallbacks) = (torch.load(path, weights_only=False) for path in (reference, ours))
    differing = {}
    for (name, number, _), result in got.items():
        expected = want[name, number, 0]
        if "error" in result or "error" in expected:
            if result.get("error", [None])[0] != expected.get("error", [None])[0]:
                differing[name] = f"{result.get('error')} for {expected.get('error')}"
            continue
        for part in "values", "gradients", "strides":
            pairs = zip(result[part], expected[part], strict=False)
            if len(result[part]) != len(expected[part]) or not all(is_close(*pair) for pair in pairs):
                differing.setdefault(name, part)
    ran = [key for key, result in want.items() if "error" not in result]
    return differing, fallbacks, len({key[0] for key in ran}), len(ran)


def is_close(a, b):
    if not isinstance(a, torch.Tensor):
        return a == b
    try:
        torch.testing.assert_close(a, b, equal_nan=True, check_stride=False)
    except AssertionError:
        return False
    return True


# The device has no sparse tensors, the jiterator checks a device's name, and one sample of "to" has a gradient on torch.cuda.
LACKING = re.compile("to_sparse|jiterator_.*|to")
SHARDS = 4


@pytest.mark.parametrize("shard", range(SHARDS))
def test_op_db_agrees_with_torch_cuda(on_both, tmp_path, shard):
    on_both("sweep.py", str(shard), str(SHARDS), "4", tmp_path)
    differing, fallbacks, operators, samples = differences(tmp_path / "cuda", tmp_path / "backplane")
    print(f"{operators} operators and {samples} samples; differing: {differing}; falling back: {fallbacks}")
    assert operators > 600 / SHARDS
    assert [name for name in [*differing, *fallbacks] if not LACKING.fullmatch(name)] == []
