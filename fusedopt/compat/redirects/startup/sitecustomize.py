"""Takes over in each Python that is started under `python -m fusedopt run`.

`run` puts this folder on PYTHONPATH, so every such Python runs this file first. Most are helpers
that never train, and a script may need to set variables before torch is imported. So fusedopt is
imported only just before the first import statement that names torch or a library of optimizers.
"""

import builtins
import importlib.util
import os
import sys

_WATCHED = {"torch", "fusedopt", "transformers", "bitsandbytes", "deepspeed"}
_WATCHED |= {"apex", "amp_C", "transformer_engine", "prodigyopt", "came_pytorch"}

# This file shadows any other sitecustomize module, so it imports that one too.
sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
_own = sys.modules.pop(__name__)
if importlib.util.find_spec(__name__):
    importlib.import_module(__name__)
sys.modules.setdefault(__name__, _own)

_job, _plain_import, _is_waiting = os.environ.get("FUSEDOPT_JOB"), builtins.__import__, True


def _is_amid_an_import() -> bool:
    """Whether one of the libraries is half imported, as under `importlib` or `python -m`."""
    modules = (m for name, m in list(sys.modules.items()) if name.partition(".")[0] in _WATCHED)
    specs = (getattr(module, "__dict__", {}).get("__spec__") for module in modules)
    return any(getattr(spec, "_initializing", False) for spec in specs)


def _take_over() -> None:
    if _job is None:
        problem = "was not given the variable FUSEDOPT_JOB. Start `run` on each machine"
    elif importlib.util.find_spec("fusedopt") is None:
        problem = "cannot import fusedopt. Install it there"
    else:
        importlib.import_module("fusedopt.compat.redirects.job").join(_job)
        return
    print(f"fusedopt: {sys.executable} keeps its optimizers, as it {problem}", file=sys.stderr)


def _watching_import(name, globals=None, locals=None, fromlist=(), level=0):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    global _is_waiting
    if (
        _is_waiting
        and not level
        and name.partition(".")[0] in _WATCHED
        and not _is_amid_an_import()
    ):
        _is_waiting = False
        if builtins.__import__ is _watching_import:
            builtins.__import__ = _plain_import
        _take_over()
    return _plain_import(name, globals, locals, fromlist, level)


# A finder in `sys.meta_path` would come too late for `from apex.optimizers import ...`, which first
# imports the parent that fusedopt does not provide.
builtins.__import__ = _watching_import
