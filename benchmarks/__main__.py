"""python -m benchmarks"""

from __future__ import annotations

import argparse
import fnmatch
import gc
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.cases import CASES, Case
from benchmarks.measure import Row, measure
from benchmarks.peers import Builder, ours, peers

# Parameters, gradients, two copies of the state while a peer starts, and its temporaries.
_BYTES_AN_ELEMENT = 40


def contenders(
    case: Case, device: torch.device, arguments: argparse.Namespace
) -> Iterator[tuple[str, Builder]]:
    yield "fusedopt", ours(case, "auto")
    if device.type == "cuda":
        yield "fusedopt triton", ours(case, "triton")
    yield from (peer for peer in peers(case, device) if peer[0] not in arguments.without)


def memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument(
        "patterns", nargs="*", default=["*"], help="of cases, such as 'AdamW/gpt2/*'"
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--without", action="append", default=[], metavar="PEER")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"), help="a folder")
    arguments = parser.parse_args()
    chosen = [c for c in CASES if any(fnmatch.fnmatch(c.name, p) for p in arguments.patterns)]
    if not chosen:
        parser.error(f"no such case; there are {', '.join(case.name for case in CASES)}")
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2")

    device = torch.device(arguments.device)
    machine, stem = report.machine(device), arguments.out / device.type
    print(machine, report.HEADER, sep="\n\n")
    rows: list[Row] = []
    for case in chosen:
        if _BYTES_AN_ELEMENT * case.numel > memory_of(device):
            new = [Row(case.name, "all", not_run="too little memory")]
        else:
            new = measure(case, device, contenders(case, device, arguments), arguments.rounds)
        gc.collect()
        print(*map(report.table_line, new), sep="\n", flush=True)
        rows += new
        # After every case, so that a run that is cut short still leaves its results.
        report.write(rows, machine, stem)
    if importlib.util.find_spec("matplotlib"):
        report.draw(rows, machine, stem.with_suffix(".png"))
    else:
        print("No chart: matplotlib is not installed.")
    print(f"Results are in {arguments.out}.")


if __name__ == "__main__":
    main()
