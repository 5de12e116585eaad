"""Has every Trainer build fusedopt's class for its `optim`, under `patch` and `run`.

The Trainer's own table of names is private, and refuses a name whose package is missing. So this
wraps the two public methods that subclasses and other trainers call.
"""

from __future__ import annotations

import functools
from typing import Any

from transformers import Trainer

from fusedopt.compat.redirects import messages, redirect
from fusedopt.compat.redirects.takeover import report_masters, taken
from fusedopt.compat.transformers import groups
from fusedopt.compat.transformers.arguments import arguments_for
from fusedopt.compat.transformers.connection import connect
from fusedopt.compat.transformers.names import CHOICES, Choice, name_in, prepare_to_resume, why_left


def install() -> None:
    choose, create = Trainer.get_optimizer_cls_and_kwargs, Trainer.create_optimizer

    @functools.wraps(choose)
    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> Any:
        name, choice = name_in(args), _choice(args)
        if choice is None:
            messages.say(
                f"kept {name}", f"left the Trainer's optim={name!r} as it is{_reason(name)}"
            )
            return choose(args, model)
        prepare_to_resume(choice)
        new = choice.kind.__name__ + ", with 8-bit state" * (choice.options.get("optim_bits") == 8)
        messages.say(name, f"replaced the Trainer's optim={name!r} with fusedopt's {new}")
        # The class would otherwise be reported a second time, when it is built.
        messages.is_new(redirect.replaced.get(choice.kind, name))
        return choice.kind, arguments_for(choice, args)

    @functools.wraps(create)
    def create_optimizer(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        follows_optim = trainer.optimizer is None and trainer.optimizer_cls_and_kwargs is None
        optimizer, choice = create(trainer, *args, **kwargs), _choice(trainer.args)
        if follows_optim and choice and type(optimizer) is choice.kind:
            groups.add_names(optimizer.param_groups, trainer.model)
            connect(trainer, optimizer, may_clip=True)
            if choice.library != "torch":
                report_masters(optimizer, f"the optimizer of {choice.library}")
        return optimizer

    Trainer.get_optimizer_cls_and_kwargs = staticmethod(get_optimizer_cls_and_kwargs)
    Trainer.create_optimizer = create_optimizer


def _choice(args: Any) -> Choice | None:
    choice = CHOICES.get(name_in(args))
    return choice if choice and choice.library in taken else None


def _reason(name: str) -> str:
    if name not in CHOICES:
        return f", because {why_left(name)}"
    if CHOICES[name].library == "torch":
        return "; `run --torch` or `patch(torch=True)` would replace it"
    return f", because {CHOICES[name].library} is to be kept"
