"""A run's figures, with the commit, hardware and packages that produced them, as a JSON file."""

from __future__ import annotations

import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.peers import PACKAGES

ROOT = Path(__file__).resolve().parents[1]

# The files that can change a figure. Committing documents or results does not start a new run.
_MEASURED = ["csrc", "cmake", "fusedopt", "CMakeLists.txt", "benchmarks/*.py", "benchmarks/*.cpp"]
_SHRUNK = " (shrunk models)"


class Row(NamedTuple):
    """One contender's figures in one case."""

    case: str
    contender: str
    #: The back end that fusedopt ran on. A peer has none.
    backend: str | None = None
    rounds: int | None = None
    #: From an idle device until the step is done.
    median_ms: float | None = None
    #: Between the quartiles, as a share of the median.
    spread: float | None = None
    #: Its time over that of the first contender, fusedopt: the median over the rounds.
    time_over_ours: float | None = None
    #: On a GPU, with the host running ahead as it does in training. The next three use this time.
    device_ms: float | None = None
    device_over_ours: float | None = None
    gb_per_s: float | None = None
    share_of_limit: float | None = None
    host_us_per_tensor: float | None = None
    launches: int | None = None
    #: What an optimizer's step holds beyond the parameters, the gradients and its state.
    peak_extra_mb: float | None = None
    #: Everything that a whole training step holds, the weights included.
    peak_mb: float | None = None
    parameters_mb: float | None = None
    #: Why the row has no figures.
    not_run: str | None = None
    #: The commit that the row was measured at, if that is not the run's.
    commit: str | None = None


class Run(NamedTuple):
    #: None if the source was not a git checkout and no commit was named.
    commit: str | None
    #: "cpu" or "cuda".
    device: str
    hardware: str
    versions: dict[str, str]
    rows: list[Row]

    @property
    def description(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return f"Commit {self.commit or 'unknown'} on {self.hardware}, with {versions}."

    @property
    def is_rehearsal(self) -> bool:
        """Whether the GPU was simulated or the models were shrunk, so that no figure is real."""
        return "NOT A GPU" in self.hardware or _SHRUNK in self.hardware

    def by_case(self) -> dict[str, dict[str, Row]]:
        """The rows that have figures, by case and then by contender."""
        cases: dict[str, dict[str, Row]] = {}
        for row in self.rows:
            if not row.not_run:
                cases.setdefault(row.case, {})[row.contender] = row
        return cases

    def save(self, path: Path) -> None:
        """Each row takes one line, which keeps the differences between two runs readable."""
        heading = json.dumps(self._replace(rows=[])._asdict(), indent=1).removesuffix("]\n}")
        rows = ",\n".join(f"  {json.dumps(_abridged(row))}" for row in self.rows)
        path.parent.mkdir(parents=True, exist_ok=True)
        # The file is replaced in one move, so a run that is killed never leaves half of it.
        unfinished = path.with_suffix(".tmp")
        unfinished.write_text(f"{heading}\n{rows}\n ]\n}}\n")
        unfinished.replace(path)


def _abridged(row: Row) -> dict[str, object]:
    fields = ((name, value) for name, value in row._asdict().items() if value is not None)
    return {name: float(f"{v:.5g}") if isinstance(v, float) else v for name, v in fields}


def load(path: Path) -> Run:
    fields = json.loads(path.read_text())
    if fields.keys() != set(Run._fields):
        raise ValueError(f"{path} does not hold the results of this benchmark")
    return Run(**fields | {"rows": [Row(**row) for row in fields["rows"]]})


def merged(runs: Sequence[Run]) -> Run:
    """Join partial runs on one kind of hardware, under the last run's commit.

    A case that several runs have is taken whole from the last, because its ratios compare
    contenders that took turns. A row from another commit says so.
    """
    versions: dict[str, str] = {}
    cases: dict[str, list[Row]] = {}
    for run in runs:
        for field in ("device", "hardware"):
            first, this = getattr(runs[0], field), getattr(run, field)
            if first != this:
                raise ValueError(f"the runs differ in their {field}: {first} and {this}")
        for name, version in run.versions.items():
            if versions.setdefault(name, version) != version:
                raise ValueError(f"the runs differ in {name}: {versions[name]} and {version}")
        own = [row._replace(commit=row.commit or run.commit) for row in run.rows]
        cases |= {row.case: [r for r in own if r.case == row.case] for row in own}
    last, rows = runs[-1], (row for rows in cases.values() for row in rows)
    marked = [row._replace(commit=None) if row.commit == last.commit else row for row in rows]
    return last._replace(versions=versions, rows=marked)


def new_run(device: torch.device, commit: str | None = None, is_shrunk: bool = False) -> Run:
    """A run with no rows yet, which describes this checkout and this machine."""
    versions = {}
    for name in PACKAGES:
        for distribution in importlib.metadata.distributions(name=name):
            versions[name] = distribution.version
            break
    # Unlike its metadata, torch's own version string says which CUDA it was built for.
    versions["torch"] = str(torch.__version__)
    hardware = _hardware(device) + _SHRUNK * is_shrunk
    return Run(commit or measured_commit(), device.type, hardware, versions, [])


def measured_commit() -> str | None:
    """The last commit that changed the library or the benchmark, marked if either has edits."""
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        return None

    def git(*arguments: str) -> str:
        command = ["git", *arguments, "--", *_MEASURED]
        return subprocess.check_output(command, cwd=ROOT, text=True).strip()

    return git("log", "-1", "--format=%h") + ("-dirty" if git("status", "--porcelain") else "")


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return str(torch.cuda.get_device_name(device))
    listing = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else []
    instructions, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    if (forced := os.environ.get("FUSEDOPT_CPU_ISA", "").upper()) not in ("", instructions):
        instructions = f"{forced} for fusedopt, {instructions} for torch"
    return f"{names[0] if names else platform.machine()} ({instructions}, {threads} threads)"
