"""Collectives, on the simulator's two devices."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import backplane as bp

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the simulator, which has two devices")


def on(group, data):
    return bp.from_dlpack(np.array(data, "float32"), device=group.device)


def values(tensors):
    return [np.frombuffer(tensor.tobytes(), "float32").tolist() for tensor in tensors]


@pytest.fixture(params=[False, True], ids=["linked", "process"])
def devices(request):
    return [bp.Device(f"cuda:{i}", isolated=request.param) for i in range(2)]


def test_each_operation(devices):
    ranks = bp.Group.of(devices)
    assert [(g.rank, g.size, g.device, "NCCL" in g.library) for g in ranks] == [(i, 2, devices[i], True) for i in range(2)]

    def each(operation, size):
        targets, sources = [on(g, [9] * size) for g in ranks], [on(g, [1 + 2 * g.rank, 8 - 2 * g.rank]) for g in ranks]
        for g, target, source in zip(ranks, targets, sources, strict=True):
            operation(g, target, source)
        return values(targets if size else sources)

    for reduction, want in {"sum": [4, 14], "product": [3, 48], "max": [3, 8], "min": [1, 6], "average": [2, 7]}.items():
        assert each(lambda g, t, s, r=reduction: g.all_reduce(t, s, r), 2) == [want] * 2
    assert each(lambda g, t, s: g.reduce_scatter(t, s), 1) == [[4], [14]]
    assert each(lambda g, t, s: g.all_gather(t, s), 4) == [[1, 8, 3, 6]] * 2
    assert each(lambda g, t, s: g.broadcast(s, 1), 0) == [[3, 6]] * 2
    assert each(lambda g, t, s: g.exchange(sends=[(s, 1 - g.rank)], receives=[(t, 1 - g.rank)]), 2) == [[3, 6], [1, 8]]
    for g in ranks:
        g.check()
        g.close()


def test_ranks_that_disagree_or_abort_get_an_error(devices, hold):
    ranks = bp.Group.of(devices)
    tensors = [on(g, [1] * (2 + g.rank)) for g in ranks]
    # The last call would itself give the error, if the ranks found the difference before it had returned.
    release = hold(bp.current_stream(devices[0]))
    for g, x in zip(ranks, tensors, strict=True):
        g.all_reduce(x, x)
    release()
    for x in tensors:
        with pytest.raises(bp.Error, match="disagree on the size"):
            x.tobytes()
    first, _second = bp.Group.of(devices)
    first.abort()
    with pytest.raises(bp.Error, match="abort"):
        first.check()


def test_bad_arguments(devices):
    with bp.Group(devices[0], rank=0, size=1) as group:
        x = on(group, [1, 2])
        for call, error, mention in (
            (lambda: group.all_reduce(x, x, "median"), ValueError, "no reduction is named 'median'"),
            (lambda: group.all_reduce(x, np.ones(2)), TypeError, "the source must be a Tensor"),
            (lambda: group.all_gather(on(group, [1]), x), ValueError, "elements"),
            (lambda: group.broadcast(x, 3), ValueError, "3"),
            (lambda: bp.Group(devices[0], rank=0), TypeError, "the size must be an integer"),
            (lambda: bp.Group(devices[0], rank=0, size=2, id=b"short"), ValueError, "128 bytes"),
            (lambda: bp.Group(devices[0], rank=0, size=1, timeout=-1), ValueError, "seconds"),
            (lambda: bp.Group(devices[0]), bp.Error, "RANK"),
            (lambda: bp.Group("cpu", rank=0, size=1), bp.Error, "collective"),
        ):
            with pytest.raises(error, match=mention):
                call()
        assert values([x]) == [[1, 2]]


def test_ctrl_c_ends_the_wait_for_a_rank(devices, ctrl_c):
    with ctrl_c():
        bp.Group(devices[0], rank=0, size=2, id=bp.Group.new_id(devices[0]))
    key = bp.Group.new_id(devices[0])
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda i: bp.Group(devices[i], rank=i, size=2, id=key, eager=True), range(2))
    x, y = on(first, [1]), on(second, [2])
    first.all_reduce(x, x)
    with ctrl_c():
        first.close()
    second.all_reduce(y, y)
    assert values([x, y]) == [[3], [3]]


def test_the_manuals_ranks_meet_as_torchrun_tells_them():
    program = (Path(__file__).parents[3] / "docs/collectives.md").read_text().split("```python")[1].split("```")[0]
    program += "    print(group.device)"
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    ranks = [
        subprocess.Popen([sys.executable, "-c", program], env=job | {"RANK": r}, stdout=subprocess.PIPE, text=True) for r in "01"
    ]
    assert [rank.communicate(timeout=300)[0] for rank in ranks] == ["3\ncuda:0\n", "3\ncuda:1\n"]
