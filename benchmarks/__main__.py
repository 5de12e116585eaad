"""python -m benchmarks"""

from __future__ import annotations

import argparse
import ctypes
import fnmatch
import gc
import importlib.util
import os
import platform
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn

import torch

from benchmarks import charts, report, results, shrinking
from benchmarks.cases import CASES, CLIPPING, TRAINING, Case, chosen_by
from benchmarks.contender import LEFT_OUT, FaultError, failure_message, is_usable
from benchmarks.measure import measure
from benchmarks.peers import contenders, native_backend
from benchmarks.results import Row
from benchmarks.training import measure_training
from fusedopt.backends import selection

# Parameters, gradients, two copies of the state while a peer starts, and its temporaries.
_BYTES_AN_ELEMENT = 40
# The fp32 weights and gradients of a second chain.
_MORE_WHEN_CLIPPING = 8


def keep_freed_memory() -> None:
    """Make glibc reuse large blocks, as torch's allocator does on a GPU.

    Otherwise every large temporary of a peer comes from new pages. On a virtual machine the page
    faults can then take several times as long as the peer's arithmetic.
    """
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(m_mmap_max, 0)
        ctypes.CDLL(None).mallopt(m_trim_threshold, -1)


def memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def run_case(case: Case, device: torch.device, rounds: int, without: list[str]) -> list[Row]:
    """Raises `FaultError` if a contender in particular is to blame for an unusable GPU."""
    bytes_an_element = _BYTES_AN_ELEMENT + _MORE_WHEN_CLIPPING * (case.condition in CLIPPING)
    if bytes_an_element * case.numel > memory_of(device):
        return [Row(case.name, "fusedopt", not_run="too little memory")]
    baseline, *others = contenders(case, device)
    left_out = [name for name, _ in others if any(fnmatch.fnmatch(name, p) for p in without)]
    builders = [baseline, *(other for other in others if other[0] not in left_out)]
    how = measure_training if case.condition in TRAINING else measure
    try:
        rows = how(case, device, builders, rounds)
    except Exception as error:
        traceback.print_exc()
        if isinstance(error, FaultError) and error.contender in dict(builders):
            raise
        return [Row(case.name, "fusedopt", not_run=failure_message(error))]
    return rows + [Row(case.name, name, not_run=LEFT_OUT) for name in left_out]


def restart(argv: list[str]) -> NoReturn:
    """After a kernel's fault, only a new process can use the GPU."""
    print("A kernel faulted, so the benchmark goes on in a new process.", flush=True)
    os.execv(sys.executable, [sys.executable, "-m", "benchmarks", *argv, "--resume"])


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument(
        "patterns", nargs="*", default=["*"], help="of cases, such as 'AdamW/gpt2/*'"
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--without", action="append", default=[], metavar="CONTENDER", help="such as 'apex*'"
    )
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"), help="a folder")
    parser.add_argument(
        "--resume", action="store_true", help="keep the cases that the folder has, and add the rest"
    )
    parser.add_argument("--commit", help="the commit to record, if this is not a git checkout")
    shrinking.add_option(parser)
    arguments = parser.parse_args(argv)
    for pattern in arguments.patterns:
        if not chosen_by([pattern]):
            parser.error(f"no case is {pattern}; there are {', '.join(c.name for c in CASES)}")
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2")
    return arguments


def main(argv: list[str]) -> None:
    arguments = parse(argv)
    device = torch.device(arguments.device)
    if isinstance(reason := selection.availability(native_backend(device), device), str):
        sys.exit(f"fusedopt's kernels cannot run on {device}, so nothing is timed: {reason}.")
    if arguments.shrunk:
        shrinking.shrink_models()
    run = results.new_run(device, arguments.commit, arguments.shrunk)
    stem = arguments.out / device.type
    if arguments.resume and stem.with_suffix(".json").exists():
        try:
            run = results.merged([results.load(stem.with_suffix(".json")), run])
        except ValueError as error:
            sys.exit(f"Cannot resume: {error}.")

    print(run.description, report.HEADER, sep="\n\n")
    # A run that is cut short draws no chart, and an older one must not pass for its own.
    stem.with_suffix(".png").unlink(missing_ok=True)
    done, start = {row.case for row in run.rows if row.contender == "fusedopt"}, time.monotonic()
    for case in (case for case in chosen_by(arguments.patterns) if case.name not in done):
        # A case that is not done has rows only for the contenders that faulted before a restart.
        faulted = [row.contender for row in run.rows if row.case == case.name]
        try:
            rows = run_case(case, device, arguments.rounds, [*arguments.without, *faulted])
            rows = [row for row in rows if row.contender not in faulted]
        except FaultError as fault:
            rows = [Row(case.name, fault.contender, not_run=failure_message(fault))]
        print(*map(report.table_line, rows), sep="\n", flush=True)
        print(f"{case.name} ended after {time.monotonic() - start:.0f} s.", file=sys.stderr)
        run.rows.extend(rows)
        # After every case, so that a run that is cut short still leaves its results.
        report.write(run, stem)
        if not is_usable(device):
            restart(argv)
        gc.collect()

    if not importlib.util.find_spec("matplotlib"):
        print("No chart: matplotlib is not installed.")
    elif run.by_case():
        charts.draw(run, stem.with_suffix(".png"))
    print(f"Results are in {arguments.out}.")
    ours = (row for row in run.rows if row.contender.startswith("fusedopt"))
    if failed := [row.case for row in ours if (row.not_run or "").startswith("failed")]:
        sys.exit(f"These cases failed: {', '.join(dict.fromkeys(failed))}.")


if __name__ == "__main__":
    keep_freed_memory()
    main(sys.argv[1:])
