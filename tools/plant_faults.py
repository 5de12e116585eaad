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

from tools import cmake

ROOT = Path(__file__).resolve().parents[1]


class Fault(NamedTuple):
    name: str
    file: str
    old: str
    new: str
    #: A file of tests, and a `-k` expression.
    tests: str
    only: str
    #: Whether the native module must be built again. A library of kernels is compiled by itself.
    rebuild: bool = False
    #: Whether the tests need the simulated GPU.
    simulated: bool = False


def run_tests(tree: Path, fault: Fault) -> int:
    simulator = ROOT / os.environ.get("GPUSIM_VENV", ".venv-gpusim") / "bin/python"
    python = [str(simulator), "-m", "tests.support.gpusim"] if fault.simulated else [sys.executable]
    command = [*python, "-m", "pytest", "-qx", f"tests/{fault.tests}", "-k", fault.only]
    # Python could take a file that was changed within a second for its old self.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.run(command, cwd=tree, env=environment, capture_output=True).returncode


def rebuild(tree: Path) -> None:
    """Build the module, in place of the copy of the installed one."""
    cmake.build(tree, tree / "build/cmake", "_native")
    for module in tree.glob("build/cmake/_native*.so"):
        shutil.copy(module, tree / "fusedopt")


def outcome(fault: Fault) -> str:
    with tempfile.TemporaryDirectory() as directory:
        tree = Path(directory, "tree")
        shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns(".*", "__pycache__", "build"))
        # The libraries and the simulator are built once for each state of their sources.
        (tree / "build").mkdir()
        for kept in ("build/compiled", "build/cache"):
            (ROOT / kept).mkdir(parents=True, exist_ok=True)
            (tree / kept).symlink_to(ROOT / kept)
        path = tree / fault.file
        source = path.read_text()
        if source.count(fault.old) != 1:
            return "STALE: the text to replace is not there exactly once"
        if run_tests(tree, fault) != 0:
            return "BROKEN: the tests do not pass even without it"
        path.write_text(source.replace(fault.old, fault.new))
        if fault.rebuild:
            rebuild(tree)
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
