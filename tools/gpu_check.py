"""Everything that needs a real GPU, with no network: `make gpu-check`.

It uses the active Python, which must have torch, triton, cmake, ninja, pybind11, apache-tvm-ffi,
wrapt, pytest and hypothesis. A part that fails or runs out of time does not stop the others.
"""

from __future__ import annotations

import argparse
import fnmatch
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[1]
PYTHON = sys.executable

#: These are timed straight after the build, so that a check that is cut short still has them.
FIRST_CASES = [f"{name}/gpt2/fp32" for name in ("Adam", "AdamW", "Lamb", "Adan", "LARS")]


class Part(NamedTuple):
    name: str
    command: list[str]
    seconds: float
    environment: tuple[tuple[str, str], ...] = ()


def phases(
    out: Path,
    architecture: str,
    on_gpu: bool,
    cases: list[str] | None = None,
    commit: str | None = None,
    peers: Path | None = None,
) -> list[list[Part]]:
    """The parts of a phase run side by side; whatever is timed has a phase to itself.

    `cases` are patterns of the benchmark's cases, which then replace the usual ones. Only the
    benchmark imports from the folder `peers`, because some tests replace apex and its like.
    """
    build = [PYTHON, "setup.py", "build_ext", "--inplace"]
    only_this_gpu = (("FUSEDOPT_CUDA", "ON"), ("CUDAARCHS", architecture))
    shards = min(12, os.cpu_count() or 1)
    chosen = ["--huge", "-k", "gpu"] if on_gpu else ["-k", "gpu or interpreter or shim and devices"]
    tests = [
        Part(
            f"tests-{shard}",
            [PYTHON, "-m", "pytest", "-q", "--tb=short", f"--shard={shard}/{shards}", *chosen],
            170,
            (("OMP_NUM_THREADS", "1"),),
        )
        for shard in range(1, shards + 1)
    ]
    check = [PYTHON, "-m", "fusedopt", "check"]
    sanitizers = [
        Part(
            f"compute-sanitizer-{tool}",
            [_cuda_tool("compute-sanitizer"), "--tool", tool, "--error-exitcode", "1", *check],
            170,
            # Otherwise an overrun lands inside a block of torch's allocator, and goes unseen.
            (("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"), ("OMP_NUM_THREADS", "1")),
        )
        for tool in ("memcheck", "racecheck")
    ]
    info = Part("info", [PYTHON, "-m", "fusedopt", "info"], 60)
    check_alone = Part("check", check, 150, (("OMP_NUM_THREADS", "1"),))
    tuning = [PYTHON, "-m", "benchmarks.tuning"]
    benchmark = [PYTHON, "-m", "benchmarks", "--out", str(out)]
    benchmark += ["--commit", commit] if commit else []
    first, every = (FIRST_CASES, ["*"]) if on_gpu else (["Adam/lora/fp32"], ["AdamW/lora/*"])
    folders = [str(peers.resolve()) if peers else "", os.environ.get("PYTHONPATH", "")]
    with_peers = (("PYTHONPATH", os.pathsep.join(filter(None, folders))),)
    warm_up = Part("warm-up", [PYTHON, "-m", "benchmarks.warm_up", *(cases or every)], 170)
    return [
        [
            Part("build", build, 240, only_this_gpu),
            Part("tuning-build", [*tuning, "build", architecture], 240),
        ],
        [] if cases else [Part("benchmark-first", [*benchmark, *first], 120, with_peers)],
        [info, check_alone, *tests, *sanitizers, warm_up],
        # It adds to the results of the first cases.
        [Part("benchmark", [*benchmark, "--resume", *(cases or every)], 360, with_peers)],
        [Part("tuning", [*tuning, "time", "--out", str(out)], 100)] * on_gpu,
    ]


def _cuda_tool(name: str) -> str:
    return shutil.which(name) or str(
        Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin", name)
    )


def run(part: Part, out: Path, seconds: float) -> str:
    if not shutil.which(part.command[0]):
        return f"NOT RUN: {part.command[0]} was not found"
    if seconds <= 0:
        return "NOT RUN: no time was left"
    with (out / f"{part.name}.log").open("w") as log:
        process = subprocess.Popen(
            part.command,
            cwd=ROOT,
            env={**os.environ, **dict(part.environment)},
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            return "passed" if process.wait(seconds) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return "TIMED OUT"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for logs and results")
    parser.add_argument("--rehearse", action="store_true", help="with no GPU, run what can run")
    parser.add_argument("--patience", type=float, default=1, help="a factor on every time limit")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PART", help="such as 'tests*'")
    parser.add_argument("--cases", nargs="+", metavar="CASE", help="to time, such as 'Lamb/*'")
    parser.add_argument("--seconds", type=float, default=900, help="the whole check's time limit")
    parser.add_argument("--commit", help="the commit to record, if this is not a git checkout")
    parser.add_argument("--peers", type=Path, help="a folder of packages for the benchmark alone")
    arguments = parser.parse_args()
    if arguments.peers and not arguments.peers.is_dir():
        parser.error(f"--peers names no folder: {arguments.peers}")
    deadline = time.monotonic() + arguments.seconds * arguments.patience
    on_gpu = torch.cuda.is_available()
    if not (on_gpu or arguments.rehearse):
        parser.error("torch sees no GPU; --rehearse runs the rest")
    architecture = "".join(map(str, torch.cuda.get_device_capability())) if on_gpu else "90"
    out = arguments.out.resolve()
    every_phase = phases(
        out, architecture, on_gpu, arguments.cases, arguments.commit, arguments.peers
    )
    names = [part.name for phase in every_phase for part in phase]
    if not all(fnmatch.filter(names, pattern) for pattern in arguments.only):
        parser.error(f"--only names no part; there are {', '.join(names)}")
    chosen = {name for pattern in arguments.only for name in fnmatch.filter(names, pattern)}
    out.mkdir(parents=True, exist_ok=True)
    if "benchmark" in chosen:
        # Otherwise the benchmark would take an earlier check's results for this one's first cases.
        (out / ("cuda.json" if on_gpu else "cpu.json")).unlink(missing_ok=True)

    def timed(part: Part) -> tuple[str, str]:
        start = time.monotonic()
        outcome = run(part, out, min(part.seconds * arguments.patience, deadline - start))
        return outcome, f"{part.name}: {outcome} ({time.monotonic() - start:.0f} s)"

    lines = [torch.cuda.get_device_name() if on_gpu else "REHEARSAL: nothing ran on a GPU"]
    print(lines[0])
    outcomes = set()
    for phase in every_phase:
        with ThreadPoolExecutor(len(names)) as pool:
            for outcome, line in pool.map(timed, (p for p in phase if p.name in chosen)):
                outcomes.add(outcome)
                lines.append(line)
                print(line, flush=True)
                (out / "summary.txt").write_text("\n".join(lines) + "\n")
    sys.exit(outcomes != {"passed"})


if __name__ == "__main__":
    main()
