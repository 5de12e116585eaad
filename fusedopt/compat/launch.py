"""`python -m fusedopt run`: a script, with apex's and DeepSpeed's optimizers redirected."""

from __future__ import annotations

import os
import runpy
import sys
from multiprocessing import spawn
from typing import Any

from fusedopt.compat import apex, deepspeed


def run(script: str, arguments: list[str]) -> None:
    """As `python script arguments` would."""
    if not os.path.exists(script):
        sys.exit(f"python -m fusedopt run: there is no file {script!r}")
    sys.argv, sys.path[0] = [script, *arguments], os.path.dirname(os.path.realpath(script))
    _redirect()
    runpy.run_path(script, run_name="__main__")


def _redirect() -> None:
    apex.install()
    deepspeed.install()
    # A spawned child imports the script anew, and would quietly take its fallback for apex. What
    # prepares the child is unpickled before that.
    prepare = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: {**prepare(name), "fusedopt": _RedirectOnArrival()}


class _RedirectOnArrival:
    def __reduce__(self) -> tuple[Any, ...]:
        return _redirect, ()
