"""`patch`, which puts fusedopt's optimizers in place of other libraries' in this process."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from multiprocessing import spawn
from typing import Any, NamedTuple

from fusedopt.base.optimizer import FusedOptimizer, construction_observers
from fusedopt.compat.redirects import messages, redirect
from fusedopt.optim.prodigy import Prodigy
from fusedopt.state.types import parameters_in

#: The libraries whose classes are replaced, and the module of `fusedopt.compat` that does it.
_INSTALLERS = {
    "apex": "apex",
    "bitsandbytes": "bitsandbytes",
    "came_pytorch": "came_pytorch",
    "deepspeed": "deepspeed",
    "prodigyopt": "prodigyopt",
    "torch": "torch_optim",
    "transformer_engine": "transformer_engine",
}
#: These are replaced only where the `optim` of transformers' Trainer names one of their classes.
_IN_THE_TRAINER = ("optimi", "schedulefree", "torchao", "torchdistx", "transformers")
#: What `keep` may name. torch's optimizers are kept unless the user asks for them.
KEEPABLE = sorted({*_INSTALLERS, *_IN_THE_TRAINER} - {"torch"})

#: The libraries that have been taken over in this process.
taken: set[str] = set()


def patch(torch: bool = False, *, keep: str | Iterable[str] = ()) -> None:
    """Replace other libraries' optimizers with fusedopt's, as `python -m fusedopt run` does.

    That covers bitsandbytes, apex, DeepSpeed, TransformerEngine, prodigyopt, came-pytorch, and the
    `optim` of transformers' Trainer. Each replacement is reported on standard error, when the
    optimizer is first built.

    Call this before you build the optimizer, whether or not the libraries have been imported. Only
    a class that you have already imported by its own name stays the original. A second call, or a
    call under `run`, can only add `torch`.

    Args:
        torch: also replace the classes of `torch.optim`, and the Trainer's names for them.
        keep: libraries to leave alone, such as "bitsandbytes".

    Examples:
        >>> fusedopt.patch()
    """
    if not isinstance(torch, bool):
        raise TypeError(f"torch must be True or False, not {torch!r}")
    kept = [keep] if isinstance(keep, str) else list(keep)
    names = libraries(torch, kept)
    if late := sorted(taken.intersection(kept)):
        raise RuntimeError(
            f"{late[0]} has been replaced already, so only a new process can keep it"
        )
    if messages.channel is None:
        Takeover(names, messages.Channel(is_silent=not messages.is_first_rank())).install()
    elif torch:
        Takeover(["torch"], messages.channel).install()


def libraries(with_torch: bool, keep: Iterable[str]) -> list[str]:
    kept = set(keep)
    if unknown := sorted(kept.difference(KEEPABLE)):
        raise ValueError(f"keep takes {', '.join(KEEPABLE)}, and not {unknown[0]!r}")
    return [name for name in (*KEEPABLE, *["torch"] * with_torch) if name not in kept]


class Takeover(NamedTuple):
    """What a job replaces. Its processes pass this on to their children."""

    libraries: list[str]
    channel: messages.Channel

    def install(self) -> None:
        """Redirect the imports of this process, and of the children that it spawns."""
        if messages.channel is None:
            construction_observers.append(_report)
            redirect.on_import("transformers.trainer", _take_over_the_trainer)
            # A spawned child imports the script anew, and would quietly build the original classes.
            # Before that import, it unpickles this data from its parent. PYTHONPATH cannot serve
            # here, because a script may overwrite it, and `python -I` ignores it.
            prepare = spawn.get_preparation_data
            spawn.get_preparation_data = lambda name: {**prepare(name), "fusedopt": _ForAChild()}
        messages.channel = self.channel
        for name in (name for name in self.libraries if name not in taken):
            taken.add(name)
            if name in _INSTALLERS:
                module = importlib.import_module(f"fusedopt.compat.{_INSTALLERS[name]}")
                # Megatron would take a stand-in as a sign of TransformerEngine, and leave apex's
                # path.
                if name != "transformer_engine" or module.is_installed():
                    module.install()


class _ForAChild:
    """Unpickling this object repeats this process's takeover in the process that unpickles it."""

    def __reduce__(self) -> tuple[Any, ...]:
        assert messages.channel
        return Takeover.install, (Takeover(sorted(taken), messages.channel),)


def _take_over_the_trainer() -> None:
    importlib.import_module("fusedopt.compat.transformers.takeover").install()


def _report(optimizer: FusedOptimizer) -> None:
    # The script may have built its own subclass of a replaced class.
    kind = next((kind for kind in type(optimizer).__mro__ if kind in redirect.replaced), None)
    if kind is not None:
        old = redirect.replaced[kind]
        messages.say(old, f"replaced {old} with fusedopt's {kind.__name__}")
        if old.startswith(("torch.", "prodigyopt.")):
            report_masters(optimizer, old)


def report_masters(optimizer: FusedOptimizer, old: str) -> None:
    """Say so if `optimizer` takes more memory than `old`, which keeps all its state in 16 bits."""
    params = parameters_in(optimizer.param_groups)
    if optimizer.master_weights is True and any(param.element_size() == 2 for param in params):
        cost = "For Adam on a bf16 model, that triples the optimizer's memory, from 4 to 12"
        if isinstance(optimizer, Prodigy):
            cost = "Otherwise its first steps round to nothing. Its memory grows from 8 to 20"
        messages.say(
            f"{old} masters",
            f"unlike {old}, this keeps fp32 master weights and fp32 state for 16-bit parameters. "
            f"{cost} bytes a parameter",
        )
