"""Check the tests: plant one fault at a time in a copy of the tree, and expect a failure.

`make faults`, or `make faults ARGS=WORD` for the faults whose name has WORD in it.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import tomllib

ROOT = Path(__file__).resolve().parents[1]


class Fault(NamedTuple):
    name: str
    file: str
    old: str
    new: str
    #: A file of tests, and a `-k` expression.
    tests: str
    only: str
    #: "cpu" or "cuda" to build that module again. The shim notices changes by itself.
    rebuild: str = ""


def run_tests(tree: Path, fault: Fault) -> int:
    command = [
        sys.executable,
        "-B",
        "-m",
        "pytest",
        "-qx",
        f"tests/{fault.tests}",
        "-k",
        fault.only,
    ]
    return subprocess.run(command, cwd=tree, capture_output=True).returncode


def rebuild(tree: Path, with_cuda: bool) -> None:
    command = [sys.executable, "setup.py", "build_ext", "--inplace"]
    environment = {**os.environ, "FUSEDOPT_CUDA": "ON" if with_cuda else "OFF", "CUDAARCHS": "90"}
    subprocess.run(command, cwd=tree, env=environment, check=True, capture_output=True)


def outcome(fault: Fault) -> str:
    with tempfile.TemporaryDirectory() as directory:
        tree = Path(directory, "tree")
        shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns(".*", "__pycache__", "build"))
        # The shim is built once for each state of its sources.
        (ROOT / "build/shim").mkdir(parents=True, exist_ok=True)
        (tree / "build").mkdir()
        (tree / "build/shim").symlink_to(ROOT / "build/shim")
        path = tree / fault.file
        source = path.read_text()
        if source.count(fault.old) != 1:
            return "STALE: the text to replace is not there exactly once"
        if run_tests(tree, fault) != 0:
            return "BROKEN: the tests do not pass even without it"
        path.write_text(source.replace(fault.old, fault.new))
        if fault.rebuild:
            rebuild(tree, with_cuda=fault.rebuild == "cuda")
        # pytest exits with 1 when tests fail; a negative status is a crash.
        status = run_tests(tree, fault)
        return "caught" if status == 1 or status < 0 else f"MISSED (pytest exited with {status})"


def main() -> None:
    listed = tomllib.loads((ROOT / "tests" / "faults.toml").read_text())
    faults = [Fault(name, **fields) for name, fields in listed.items()]
    outcomes = []
    for fault in faults:
        if all(word in fault.name for word in sys.argv[1:]):
            outcomes.append(outcome(fault))
            print(f"{fault.name}: {outcomes[-1]}", flush=True)
    print(f"{outcomes.count('caught')} of {len(outcomes)} faults caught")
    sys.exit(set(outcomes) != {"caught"})


if __name__ == "__main__":
    main()
