"""`python -m fusedopt run SCRIPT`, which runs it with fusedopt's optimizers in place of others."""

from __future__ import annotations

import builtins
import os
import pkgutil
import runpy
import shutil
import sys
from collections.abc import Iterable
from importlib.machinery import SourceFileLoader
from multiprocessing import util
from types import ModuleType

from fusedopt.compat.redirects.job import Job


def run(
    script: str,
    arguments: list[str],
    *,
    is_module: bool = False,
    with_torch: bool = False,
    keep: Iterable[str] = (),
) -> None:
    """Run a script in this process as `__main__`, with its imports of optimizers redirected.

    It replaces `sys.argv` and the module `__main__` for good, so call it last.

    Args:
        script: the path of a file, a folder or a zip archive, or with `is_module` a module's name.
        arguments: the script's command line, which becomes `sys.argv[1:]`.
        is_module: run `script` as `python -m` would.
        with_torch: also replace the classes of `torch.optim`.
        keep: libraries to leave alone.
    """
    if not (is_module or os.path.exists(script)):
        hint = "; to run a command, put -- before it" * bool(shutil.which(script))
        sys.exit(f"python -m fusedopt run: there is no file {script!r}{hint}")
    sys.argv = [script, *arguments]
    job = Job(with_torch, keep)
    # With a negative priority, this runs after `multiprocessing` has waited for its children.
    util.Finalize(None, job.finish, exitpriority=-1)
    _set_import_path(script, is_module)
    job.takeover.install()
    job.reach_children()
    try:
        _run_as_main(script, is_module)
    except BaseException as error:
        job.has_failed = not isinstance(error, SystemExit) or bool(error.code)
        raise


def _set_import_path(script: str, is_module: bool) -> None:
    """Give the script the first entry of `sys.path` that Python would give it."""
    # Python has put the working folder there, unless it was started with -P or -I.
    has_entry = not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))
    if not is_module and _is_archive(script):
        sys.path[: int(has_entry)] = [os.path.abspath(script)]
    elif not is_module and has_entry:
        sys.path[0] = os.path.dirname(os.path.realpath(script))


def _is_archive(script: str) -> bool:
    """Whether this is a folder or a zip file, whose `__main__` Python would run."""
    return pkgutil.get_importer(script) is not None


def _run_as_main(script: str, is_module: bool) -> None:
    # runpy's public functions put the old `__main__` back after the script's last line. A thread
    # or an exit handler could then no longer pickle the script's classes.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    if is_module or _is_archive(script):
        # The interpreter itself calls this function for `python -m` and for an archive.
        runpy._run_module_as_main(script if is_module else "__main__", is_module)  # type: ignore[attr-defined]
        return
    path = os.path.abspath(script)
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __cached__=None)
    with open(path, "rb") as file:
        compiled = pkgutil.read_code(file)
    exec(compiled or loader.source_to_code(loader.get_data(path), path), vars(main))
