"""How time and temporary memory grow with the model, at one size and at ten times that size.

python -m benchmarks.growth
"""

from __future__ import annotations

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import fusedopt
from benchmarks import footprint
from benchmarks.charts import significant
from benchmarks.contender import Step, wait_for

#: Takes a number of tensors and a device, sets up, and returns the work that is to be measured.
Work = Callable[[int, torch.device], Step]


def _parameters(count: int, device: torch.device, *shape: int, **like: Any) -> list[Tensor]:
    params = [torch.full(shape, 0.1, device=device).to(**like) for _ in range(count)]
    for param in params:
        param.requires_grad_().grad = torch.full_like(param, 1e-3)
    return params


def _stepped(params: list[Tensor], **keywords: Any) -> fusedopt.AdamW:
    """An optimizer with a group for each tensor, after its first step."""
    optimizer = fusedopt.AdamW([{"params": [param]} for param in params], **keywords)
    optimizer.step()
    return optimizer


def step_in_backward(count: int, device: torch.device) -> Step:
    """`skip_nonfinite` makes each tensor a bucket, as a large model's tensors are."""
    params = _parameters(count, device, 16)
    optimizer = _stepped(params, skip_nonfinite=True)

    def step() -> None:
        with optimizer.step_in_backward():
            torch.cat(params).sum().backward()

    return step


def later_step_in_backward(count: int, device: torch.device) -> Step:
    (step := step_in_backward(count, device))()
    return step


def add_param_group(count: int, device: torch.device) -> Step:
    first, *others = _parameters(count, device, 16)
    optimizer = fusedopt.AdamW([first])

    def add_all() -> None:
        for param in others:
            optimizer.add_param_group({"params": [param]})

    return add_all


def state_value(count: int, device: torch.device) -> Step:
    optimizer = _stepped(params := _parameters(count, device, 16))
    return lambda: [optimizer.state_value(param, "exp_avg") for param in params]


def tensor_norms(count: int, device: torch.device) -> Step:
    return _stepped(_parameters(count, device, 16), track_norms=True).tensor_norms


def channels_last(count: int, device: torch.device) -> Step:
    """8-bit state follows the order of the indices, so each tensor needs a staging copy."""
    params = _parameters(count, device, 64, 64, 3, 3, memory_format=torch.channels_last)
    return _stepped(params, state_dtype="8bit").step


def _with_split_master(count: int, device: torch.device) -> tuple[Tensor, fusedopt.AdamW]:
    (param,) = _parameters(1, device, count, 10_000, dtype=torch.bfloat16)
    return param, _stepped([param], master_weights="split")


def master_param(count: int, device: torch.device) -> Step:
    param, optimizer = _with_split_master(count, device)
    return lambda: optimizer.master_param(param)


def conversion(count: int, device: torch.device) -> Step:
    _, optimizer = _with_split_master(count, device)
    optimizer.master_weights = True
    return optimizer.step


WORK: dict[str, Work] = {
    "The first step inside backward over n tensors, each in its own group": step_in_backward,
    "A later step inside backward over the same": later_step_in_backward,
    "`add_param_group`, n times": add_param_group,
    "`state_value` for each of n groups": state_value,
    "`tensor_norms` over n groups": tensor_norms,
    "A step with 8-bit state over n channels-last tensors of 36,864 elements": channels_last,
    "`master_param` of a split master of 10,000 n elements": master_param,
    "The step that converts that split master to a whole one": conversion,
}


def seconds(work: Work, count: int, device: torch.device) -> float:
    step = work(count, device)
    # A full collection takes time in proportion to all of the process's objects, torch's included.
    gc.disable()
    try:
        wait_for(device)
        start = time.perf_counter()
        step()
        wait_for(device)
        return time.perf_counter() - start
    finally:
        gc.enable()


def table_line(title: str, counts: tuple[int, int], device: torch.device, rounds: int) -> str:
    work = WORK[title]
    # The sizes take turns, so that a change in the machine's speed affects both.
    turns = [[1e3 * seconds(work, count, device) for count in counts] for _ in range(rounds)]
    milliseconds = [statistics.median(own) for own in zip(*turns, strict=True)]
    megabytes = [footprint.whole_peak(work(count, device), device) / 1e6 for count in counts]
    cells = (
        f"{significant(small)} | {significant(large)} | {large / small:.1f}"
        for small, large in (milliseconds, megabytes)
    )
    return f"| {title} | {' | '.join(cells)} |"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.growth", description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--size", type=int, default=200, help="the smaller n")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args(argv)
    small, large = counts = arguments.size, 10 * arguments.size
    # torch's profiler may print remarks, which must not land within the table.
    lines = [table_line(t, counts, torch.device(arguments.device), arguments.rounds) for t in WORK]
    print(f"| Work | ms at n = {small} | ms at {large} | Growth | Peak MB at {small} ", end="")
    print(f"| Peak MB at {large} | Growth |", "|---" * 7 + "|", *lines, sep="\n")


if __name__ == "__main__":
    main()
