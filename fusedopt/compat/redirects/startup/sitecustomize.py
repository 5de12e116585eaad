"""Redirects a script that starts itself again, as Lightning does for each further GPU.

`python -m fusedopt run` puts this folder on PYTHONPATH, so every Python that the script starts runs
this file first. Without it, the ranks of one job would step with different optimizers.
"""

import importlib.util
import json
import os
import re
import sys


def _program_name(word: str) -> "list[str]":
    """Reduce pkg/train.py, pkg.train or pkg.train.__main__ to ["train"], so that they match."""
    parts = re.split(r"[./]", os.path.abspath(word))
    return [part for part in parts if part not in ("py", "pyc", "__main__")][-1:]


# This file shadows any other sitecustomize module, so it imports that one too.
sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
_own = sys.modules.pop(__name__)
if importlib.util.find_spec(__name__):
    importlib.import_module(__name__)
sys.modules.setdefault(__name__, _own)

_job = json.loads(os.environ.get("FUSEDOPT_JOB", "{}"))
if sys.prefix == _job.get("prefix"):
    # `sys.orig_argv` ends with the items of `sys.argv`. Under `python -m`, `sys.argv[0]` is still
    # "-m" at this point, while `sys.orig_argv` has the module's name in that place.
    _program = sys.orig_argv[-len(sys.argv)]
    if _program_name(_program) == _program_name(_job["target"]):
        from fusedopt.compat.redirects import launch

        launch.Job(**_job).install()
