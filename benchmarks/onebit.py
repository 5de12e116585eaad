"""The bytes that 1-bit Adam sends, beside a plain all-reduce: python -m benchmarks.onebit

They are read off Linux's counter for the loopback interface, so they include TCP's headers, and
nothing else should be using it.
"""

from __future__ import annotations

import argparse
import math
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import distributed
from torch.multiprocessing.spawn import spawn

import fusedopt
from benchmarks.models import MODELS


def loopback_bytes() -> int:
    distributed.barrier()
    (line,) = (x for x in Path("/proc/net/dev").read_text().splitlines() if x.split()[0] == "lo:")
    distributed.barrier()
    return int(line.split()[9])


def measure(rank: int, size: int, store: str, model: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    params = [torch.zeros(shape) for shape in MODELS[model]]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = fusedopt.OnebitAdam(params, freeze_step=1)
    joined = torch.zeros(sum(map(math.prod, MODELS[model])))

    def sent(action: Callable[[], object]) -> float:
        before = loopback_bytes()
        action()
        return (loopback_bytes() - before) / size / 1e6

    plain, warm, frozen = map(sent, (lambda: distributed.all_reduce(joined), *[optimizer.step] * 2))
    if rank == 0:
        print(f"| {size} | {plain:.1f} | {warm:.1f} | {frozen:.2f} | {plain / frozen:.1f} |")
    distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="resnet50")
    model = parser.parse_args().model
    print("| Ranks | fp32 all-reduce, MB a rank | Warm-up step | Frozen step | Ratio |")
    print("|---" * 5 + "|", flush=True)
    for size in (2, 3, 4):
        with tempfile.TemporaryDirectory() as folder:
            spawn(measure, (size, f"{folder}/store", model), size)


if __name__ == "__main__":
    main()
