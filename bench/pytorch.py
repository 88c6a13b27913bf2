"""Times models on PyTorch's device "backplane", isolated, beside torch.cuda, on an NVIDIA GPU.

PyTorch allows one accelerator in a process, so each device has a process of its own. They are sampled in turns, and the median
counts. The arguments name the rows to measure, and with none all are.
"""

import atexit
import contextlib
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch
import transformers

SAMPLES, STEPS, FAULTS = 11, 8, 3
# Each row's title and target.
ROWS = {
    "eager": ("GPT-2 small, an eager AdamW step", 1.3),
    "default": ("the same under `torch.compile`", 1.1),
    "reduce-overhead": ("the same as graphs, without dropout", 1.1),
    "token": ("a token of a Llama of 1.1B, eager", 1.3),
    "new-token": ("the same, at a length that is new", 1.3),
}
Step = Callable[[], object]


def training(device: str, mode: str) -> Step:
    dropout = 0.0 if mode == "reduce-overhead" else 0.1
    with torch.device(device):
        config = transformers.GPT2Config(resid_pdrop=dropout, embd_pdrop=dropout, attn_pdrop=dropout, use_cache=False)
        model, tokens = transformers.GPT2LMHeadModel(config).train(), torch.randint(50257, (4, 256))
    optimizer, forward = torch.optim.AdamW(model.parameters()), model if mode == "eager" else torch.compile(model, mode=mode)

    def step() -> None:
        forward(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def llama(device: str) -> Any:
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
    with torch.device(device):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=22, **sizes)).bfloat16().eval()


def decoding(device: str, grows: bool) -> Step:
    """If the text grows, no step has the shapes of an earlier one, and PyTorch spends most of a step in planning attention."""
    model, state = llama(device), {"input_ids": torch.arange(32, device=device)[None]}

    def step() -> None:
        with torch.no_grad():
            output = model(**state, use_cache=True)
        state.update(input_ids=output.logits[:, -1:].argmax(-1), past_key_values=output.past_key_values)
        state["input_ids"].item()
        if not grows:
            output.past_key_values.crop(-1)

    return step


def milliseconds(step: Step, repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    torch.accelerator.synchronize()
    return 1e3 * (time.perf_counter() - start) / repeats


def fault(device: str) -> tuple[float, float]:
    """Returns the times from a bad index to its report on torch.cuda, or else to the next right pass, and that of one pass."""
    model, prompt = llama(device).requires_grad_(False), torch.arange(32)[None]

    def forward() -> Any:
        return model(prompt.to(device), use_cache=False).logits[0, -1].cpu()

    def embed(shift: int) -> None:
        model.model.embed_tokens((prompt + shift).to(device)).cpu()

    want, usual = forward(), statistics.median(milliseconds(forward) for _ in range(SAMPLES))
    embed(0)
    if device == "cuda":  # The process cannot use the GPU again.
        start = time.perf_counter()
        with contextlib.suppress(RuntimeError):
            embed(10**6)
        return 1e3 * (time.perf_counter() - start), usual
    import backplane
    import backplane.torch as bt

    bt.seal(model)
    times = []
    for _ in range(FAULTS):
        bt.keep_spare()
        start = time.perf_counter()
        with contextlib.suppress(backplane.DeviceLostError):
            embed(10**6)
        bt.recover()
        assert torch.equal(forward(), want)
        times.append(1e3 * (time.perf_counter() - start))
    assert bt.device().health()["warm_starts"] == FAULTS
    return statistics.median(times), usual


def serve(device: str, pipe: Connection) -> None:
    """Answers a row's name with a sample of it."""
    if device == "backplane":
        os.environ.update(BACKPLANE_DEVICE="cuda", BACKPLANE_ISOLATED="1")
        import backplane.torch  # noqa: F401
    steps: dict[str, Step] = {}
    while True:
        try:
            row = pipe.recv()
        except EOFError:
            return
        if row == "fault":
            pipe.send(fault(device))
            continue
        if row not in steps:
            steps = {row: decoding(device, row != "token") if row.endswith("token") else training(device, row)}
            milliseconds(steps[row], 2 * STEPS)
        pipe.send(milliseconds(steps[row], STEPS))


def main() -> None:
    context, pipes, rows = multiprocessing.get_context("spawn"), [], sys.argv[1:] or [*ROWS, "fault"]
    for device in "backplane", "cuda":
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(device, theirs)).start()
        theirs.close()
        pipes.append(ours)
        atexit.register(ours.close)  # The process then ends, also if this one has failed.

    def ask(row: str) -> list[Any]:
        return [pipe.send(row) or pipe.recv() for pipe in pipes]  # type: ignore[func-returns-value]

    print("| isolated | Backplane | torch.cuda | ratio | target | |\n|---|---|---|---|---|---|", flush=True)
    for row in filter(ROWS.__contains__, rows):
        for pipe in pipes:  # The two compile at the same time.
            pipe.send(row)
        for pipe in pipes:
            pipe.recv()
        (title, target), (time_here, time_there) = (
            ROWS[row],
            map(statistics.median, zip(*(ask(row) for _ in range(SAMPLES)), strict=True)),
        )
        verdict = "met" if time_here <= target * time_there else "**missed**"
        print(
            f"| {title} | {time_here:.2f} ms | {time_there:.2f} ms | {time_here / time_there:.2f} | {target} | {verdict} |",
            flush=True,
        )
    if "fault" in rows:
        (recovery, _), (report, one_pass) = ask("fault")
        allowed = report + 2 * one_pass + 40
        print(f"\nFrom a device-side assert to the next right pass: {recovery:.0f} ms. torch.cuda reports it in {report:.0f} ms,")
        verdict = "met" if recovery <= allowed else "**missed**"
        print(f"and a pass takes {one_pass:.1f} ms there, so the target is {allowed:.0f} ms: {verdict}.")


if __name__ == "__main__":
    main()
