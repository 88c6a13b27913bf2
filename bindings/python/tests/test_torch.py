"""PyTorch's device on each kind of backend. PyTorch has one slot for it, so each takes a process."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from backplane._native import HERE

DEVICE = Path(__file__).with_name("device")
GPU = torch.cuda.is_available()
TARGETS = ["cuda", "cuda isolated"] if GPU else ["cpu", "cpu isolated served", "xla", "acme isolated"]


@pytest.fixture(autouse=True)
def warnings_are_errors(monkeypatch):
    monkeypatch.setenv("CXX", "c++ -Werror")


@pytest.fixture(scope="module")
def scaffold(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vendor") / "acme"
    subprocess.run([HERE / "backplane", "new", "acme", "--lang", "c", "--dir", folder], check=True)
    subprocess.run(["make", "-C", folder], check=True)
    return folder


@pytest.fixture(params=TARGETS)
def target(request, scaffold, deps):
    backend, *modes = request.param.split()
    return {
        "BACKPLANE_DEVICE": backend,
        "BACKPLANE_ISOLATED": int("isolated" in modes),
        "BACKPLANE_TORCH_SERVE": int(GPU or "served" in modes),
        "BACKPLANE_CPU_DEVICES": 2,
        "BACKPLANE_PLUGIN_PATH": scaffold,
        "BACKPLANE_PJRT_LIBRARY": deps / "xla/pjrt/pjrt_cpu.so",
        "OMP_NUM_THREADS": 1,
    }


reference = {}


def test_one_script_trains_to_pytorchs_own_losses(run, target):
    reference.update(reference or json.loads(run(DEVICE / "train.py", "cuda" if GPU else "cpu")))
    got = json.loads(run(DEVICE / "train.py", "backplane", **target))
    for name in "convolutional", "transformer":
        assert got[name] == pytest.approx(reference[name], rel=1e-4)
        assert got[name][3] < got[name][0]
    assert ("aten::convolution" in got["fallbacks"]) != target["BACKPLANE_TORCH_SERVE"]
    assert any("mm." in name for name in got["fallbacks"]) == (target["BACKPLANE_DEVICE"] == "acme")  # It has no blas.


def test_tensors_streams_and_events(run, target):
    # These rules are about what the backend lacks, and is refused or done another way.
    lacks = {"xla": "not launch", "acme": "not (pinned_copy or elapsed or reuse)"}
    chosen = lacks.get(target["BACKPLANE_DEVICE"], "")
    options = "-q", "--tb=short", "-p", "no:cacheprovider", "--import-mode=importlib", "-k", chosen
    run("import pytest; raise SystemExit(pytest.main())", *options, DEVICE, BACKPLANE_TEST_DEVICE=1, **target)


@pytest.mark.parametrize("served", [1] if GPU else [0, 1])
def test_recovery_and_compiling(run, served):
    options = "-q", "--tb=short", "-p", "no:cacheprovider", "--import-mode=importlib", DEVICE / "recovery.py"
    settings = {"BACKPLANE_DEVICE": TARGETS[0], "BACKPLANE_ISOLATED": 1, "BACKPLANE_TEST_DEVICE": 1, "OMP_NUM_THREADS": 1}
    run("import pytest; raise SystemExit(pytest.main())", *options, **settings, BACKPLANE_TORCH_SERVE=served)


def test_a_lost_plugin_is_an_exception(run):
    program = """
import pytest, torch, backplane as bp, backplane.torch
x = torch.ones(3, device="backplane", requires_grad=True)
y, pinned, event = (x * x).sum(), torch.ones(3).pin_memory(), torch.Stream().record_event()
backplane.torch.device().reset()
for call in x.cpu, y.item, y.backward, event.synchronize, torch.accelerator.synchronize, lambda: x + 1:
    with pytest.raises(bp.DeviceLostError, match="reset"):
        call()
print(pinned.sum().item())
"""
    assert run(program, BACKPLANE_DEVICE=TARGETS[0], BACKPLANE_ISOLATED=1) == "3.0"


def test_a_loader_forks_and_pins_and_the_race_checker_names_the_line(run, tmp_path):
    (program := tmp_path / "racy.py").write_text("""import os, torch, backplane.torch
os.dup2(1, 2)
x = torch.empty(4, device="backplane")
x.fill_(1)
with torch.Stream():
    x.fill_(2)
batches = list(torch.utils.data.DataLoader(torch.arange(8), batch_size=4, num_workers=1, pin_memory=True))
assert all(batch.is_pinned() for batch in batches)
""")
    report = run(program, BACKPLANE_DEVICE="cpu", BACKPLANE_SANITIZE=1)
    assert ("racy.py:4" in report, "racy.py:6" in report) == (True, True)


def test_a_plugin_loads_the_programs_operators_and_refuses_another_pytorch(run, tmp_path):
    from torch.utils import cpp_extension

    source = """#include <torch/library.h>
#include <unistd.h>
TORCH_LIBRARY(mine, m) { m.def("process(Tensor x) -> int"); }
TORCH_LIBRARY_IMPL(mine, CPU, m) { m.impl("process", [](const at::Tensor &) -> int64_t { return getpid(); }); }"""
    libtorch = (Path(torch.__file__).with_name("lib") / "libtorch_cpu.so").resolve()
    flags = [*(f"-isystem{path}" for path in cpp_extension.include_paths()), libtorch, libtorch.with_name("libc10.so")]
    command = [
        "c++",
        "-std=c++20",
        "-Wall",
        "-Werror",
        "-shared",
        "-fPIC",
        "-xc++",
        "-",
        "-xnone",
        *flags,
        "-o",
        tmp_path / "mine.so",
    ]
    subprocess.run(command, input=source, text=True, check=True)
    other = shutil.copy(libtorch, tmp_path)
    program = f"""
import os, pytest, torch, backplane as bp, backplane.torch as bt
torch.ops.load_library("{tmp_path}/mine.so")
assert (torch.ops.mine.process(torch.zeros(1, device="backplane")) != os.getpid(), bt.fallbacks()) == (True, [])
os.environ.update(LD_PRELOAD="{other}", LD_LIBRARY_PATH="{libtorch.parent}")
bt.device().reset()
bt.recover()
with pytest.raises(bp.Error, match="the plugin has the PyTorch in {other}"):
    torch.zeros(1, device="backplane") + 1
"""
    run(program, BACKPLANE_DEVICE="cpu", BACKPLANE_ISOLATED=1, BACKPLANE_TORCH_SERVE=1)
    os.remove(other)  # It is large.


OBSTACLES = {
    "needs PyTorch 2.10 or later: .*torch": ("import sys; sys.modules['torch'] = None", {}),
    "and this is 2.9.1": ("import torch; torch.__version__ = '2.9.1'", {}),
    "'other' has taken it": ("import torch; torch.utils.rename_privateuse1_backend('other')", {}),
    "compiler 'absent' was not found": ("", {"CXX": "absent", "BACKPLANE_CACHE": "off"}),
    "(?s)does not build.*no-such-flag": ("", {"CXX": "c++ --no-such-flag", "BACKPLANE_CACHE": "off"}),
    "'yes', not 1 or 0": ("", {"BACKPLANE_ISOLATED": "yes"}),
    "SERVE is 'yes', not 1 or 0": ("", {"BACKPLANE_TORCH_SERVE": "yes"}),
    "abacus": ("", {"BACKPLANE_DEVICE": "abacus"}),
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_an_import_that_cannot_work_names_the_cause(run, cause):
    prelude, env = OBSTACLES[cause]
    attempt = f"with pytest.raises((ImportError, bp.Error), match={cause!r}): import backplane.torch"
    run(f"{prelude}\nimport pytest, backplane as bp\n{attempt}", **env)


def test_a_cache_that_others_can_write_is_not_used(run, tmp_path):
    tmp_path.chmod(0o777)
    program = "import pytest\nwith pytest.warns(match='another user'), pytest.raises(ImportError): import backplane.torch"
    run(program, BACKPLANE_CACHE=tmp_path, CXX="absent")
    assert not list(tmp_path.iterdir())


def test_without_a_cache_the_build_goes_on_elsewhere(run):
    program = """import pytest
with pytest.warns(match="/dev/null.*BACKPLANE_CACHE"), pytest.raises(ImportError, match="compiler"): import backplane.torch"""
    run(program, BACKPLANE_CACHE="", XDG_CACHE_HOME="", HOME="/dev/null", CXX="absent")


def test_the_vendors_guide(run, tmp_path):
    guide = (Path(__file__).parents[3] / "docs/vendors.md").read_text().split("## Into PyTorch")[1]
    script, program, printed = (guide.split(f"```{kind}\n")[1].split("```")[0] for kind in ("sh", "python", "text"))
    (tmp_path / "first.py").write_text(program)
    path = os.pathsep.join([str(HERE), str(Path(sys.executable).parent), os.environ["PATH"]])
    result = subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert (result.returncode, result.stdout[-len(printed) :]) == (0, printed), result.stderr
