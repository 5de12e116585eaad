"""`python -m fusedopt run`, which runs a script with fusedopt's optimizers in place of others."""

from __future__ import annotations

import builtins
import dataclasses
import json
import os
import pkgutil
import runpy
import shutil
import sys
import tempfile
from importlib.machinery import SourceFileLoader
from multiprocessing import spawn, util
from pathlib import Path
from types import ModuleType
from typing import Any

from fusedopt.base.optimizer import FusedOptimizer, construction_observers
from fusedopt.compat import apex, deepspeed, torch_optim, transformer_engine
from fusedopt.compat.redirects import redirect

#: The variables in which torchrun, Slurm and Open MPI give a process its rank.
_RANKS = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")


def run(
    script: str, arguments: list[str], *, is_module: bool = False, with_torch: bool = False
) -> None:
    """Run a script in this process as `__main__`, with its imports of optimizers redirected.

    This is `python -m fusedopt run`. It redirects the optimizers of apex and DeepSpeed, and those
    of TransformerEngine if that is installed. It replaces `sys.argv` and the module `__main__` for
    good, so call it last.

    Args:
        script: the path of a file, a folder or a zip archive, or with `is_module` a module's name.
        arguments: the script's command line, which becomes `sys.argv[1:]`.
        is_module: run `script` as `python -m` would.
        with_torch: also replace the classes of `torch.optim`.
    """
    if not (is_module or os.path.exists(script)):
        sys.exit(f"python -m fusedopt run: there is no file {script!r}")
    sys.argv = [script, *arguments]
    rank = next((os.environ[name] for name in _RANKS if name in os.environ), "0")
    message_folder = tempfile.mkdtemp() if rank == "0" else None
    job = Job(os.path.abspath(script), sys.prefix, with_torch, message_folder)
    # With a negative priority, this runs after `multiprocessing` has waited for its children.
    util.Finalize(None, job.finish, exitpriority=-1)
    _set_import_path(script, is_module)
    job.install()
    job.reach_relaunches()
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


@dataclasses.dataclass
class Job:
    """The settings of one `run`, which its process shares with its child processes."""

    #: The script's path or the module's name, passed through `os.path.abspath`, and the
    #: `sys.prefix` of its Python. A child process compares both to tell whether it is the same
    #: program.
    target: str
    prefix: str
    with_torch: bool
    #: Each message leaves a file in this folder, so that no other process repeats it. Every rank
    #: but the first has None, and stays silent.
    message_folder: str | None
    has_failed: bool = False

    def install(self) -> None:
        """Redirect the imports of this process, and of the children that it spawns."""
        apex.install()
        deepspeed.install()
        # Megatron would take these names as a sign of TransformerEngine, and leave apex's path.
        if transformer_engine.is_installed():
            transformer_engine.install()
        if self.with_torch:
            torch_optim.install()
        construction_observers.append(self._report)
        # A spawned child imports the script anew, and would quietly take its fallback for apex.
        # Before that import, the child unpickles this data from its parent. `reach_relaunches`
        # cannot serve here, because a script may overwrite PYTHONPATH, and `python -I` ignores it.
        prepare, installer = spawn.get_preparation_data, _InstallsWhenUnpickled(self)
        spawn.get_preparation_data = lambda name: {**prepare(name), "fusedopt": installer}

    def reach_relaunches(self) -> None:
        """Make every Python that the script starts run startup/sitecustomize.py first."""
        folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        os.environ["FUSEDOPT_JOB"] = json.dumps(dataclasses.asdict(self))

    def finish(self) -> None:
        """Say so if the script built no replaced optimizer, and remove the message folder."""
        if self.message_folder and os.path.isdir(self.message_folder):
            # After a traceback, this message would read like its cause.
            if not (os.listdir(self.message_folder) or self.has_failed):
                hint = "" if self.with_torch else "; with --torch, it also replaces torch.optim's"
                self._say(
                    "none", f"the script built none of the optimizers that run replaces{hint}"
                )
            shutil.rmtree(self.message_folder)

    def _report(self, optimizer: FusedOptimizer) -> None:
        # The script may have built its own subclass of a replaced class.
        kind = next((kind for kind in type(optimizer).__mro__ if kind in redirect.replaced), None)
        if kind is None:
            return
        old = redirect.replaced[kind]
        self._say(old, f"replaced {old} with fusedopt's {kind.__name__}")
        params = (param for group in optimizer.param_groups for param in group["params"])
        is_torchs = old.startswith("torch.")
        if is_torchs and optimizer.master_weights and any(p.element_size() == 2 for p in params):
            self._say(
                f"{old} masters",
                f"unlike {old}, this keeps fp32 master weights and fp32 state for 16-bit "
                "parameters. For Adam on a bf16 model, that triples the optimizer's memory, from 4 "
                "to 12 bytes a parameter",
            )

    def _say(self, topic: str, message: str) -> None:
        if self.message_folder is None:
            return
        try:
            Path(self.message_folder, topic).touch(exist_ok=False)
        except (FileExistsError, FileNotFoundError):
            return
        print(f"fusedopt: {message}", file=sys.stderr, flush=True)


@dataclasses.dataclass
class _InstallsWhenUnpickled:
    """Unpickling this object calls `job.install()` in the process that unpickles it."""

    job: Job

    def __reduce__(self) -> tuple[Any, ...]:
        return Job.install, (self.job,)
