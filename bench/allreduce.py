"""Times an all-reduce beside torch.distributed's, with two ranks that share one GPU and talk over loopback.

    torchrun --nproc-per-node 2 allreduce.py ENGINE_TEST

Both sum float32 in place on the same NCCL, and wait for each result. They take turns, and each figure is the
median of the rounds' medians.
"""

import os
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import torch
from torch import distributed

SMALL, LARGE = 4 << 10, 64 << 20
ROUNDS, CALLS, TARGET = 3, 15, 1.1


def peer(size: int) -> float:
    """Returns the median nanoseconds of a call."""
    x, times = torch.zeros(size // 4, device="cuda"), []
    for _ in range(CALLS):
        start = time.perf_counter_ns()
        distributed.all_reduce(x)
        torch.cuda.synchronize()
        times.append(time.perf_counter_ns() - start)
    return statistics.median(times)


def main(program: str) -> None:
    # NCCL lets two ranks have one GPU only if it takes them for different machines.
    os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    distributed.init_process_group("nccl", device_id=torch.device("cuda", 0))
    mapped = Path("/proc/self/maps").read_text().split()
    os.environ["BACKPLANE_NCCL_LIBRARY"] = next(path for path in mapped if "/libnccl.so" in path)
    times: dict[tuple[str, int], list[float]] = defaultdict(list)
    command = [program, "-test.run", "NONE", "-test.bench", "AllReduce", "-test.benchtime", f"{CALLS}x"]
    for _ in range(ROUNDS):
        for size in (SMALL, LARGE):
            times["peer", size].append(peer(size))
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        for target, digits, ns in re.findall(r"AllReduce/(\w+)/(\d+)\S*\s+\d+\s+([\d.]+) ns/op", output):
            times[target, int(digits)].append(float(ns))
    if distributed.get_rank() == 0:
        print(f"{torch.cuda.get_device_name()}, NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}\n")
        print("| all-reduce | mode | Backplane | torch.distributed | ratio | target | |\n|---|---|---|---|---|---|---|")
        for size, name in ((LARGE, "64 MiB"), (SMALL, "4 KiB")):
            for target, mode in (("cuda", "linked"), ("cuda_isolated", "process"), ("cuda_graph", "linked, in a graph")):
                ours, theirs = (statistics.median(times[who, size]) / 1e6 for who in (target, "peer"))
                verdict = f"{TARGET} | {'met' if ours <= TARGET * theirs else '**missed**'}" if size == LARGE else " | "
                print(f"| {name} | {mode} | {ours:.2f} ms | {theirs:.2f} ms | {ours / theirs:.2f} | {verdict} |")
        print("\nEach round's median, in ms:", {key: [round(ns / 1e6, 2) for ns in values] for key, values in times.items()})
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
