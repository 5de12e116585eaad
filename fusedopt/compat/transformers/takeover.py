"""Has every Trainer build fusedopt's class for its `optim`, under `patch` and `run`.

The Trainer's own table of names is private, and refuses a name whose package is missing. So this
wraps the public methods that subclasses and other trainers call.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from transformers import Trainer

from fusedopt.compat.redirects import messages, redirect
from fusedopt.compat.redirects.takeover import report_masters, taken
from fusedopt.compat.transformers.arguments import arguments_for
from fusedopt.compat.transformers.callbacks import usual_hooks
from fusedopt.compat.transformers.groups import add_names
from fusedopt.compat.transformers.hooks import Hook
from fusedopt.compat.transformers.names import CHOICES, Choice, name_in, prepare_to_resume, why_left
from fusedopt.compat.transformers.storage import adapt_storage


def install() -> None:
    choose, create, train = (
        Trainer.get_optimizer_cls_and_kwargs,
        Trainer.create_optimizer,
        Trainer.train,
    )

    @functools.wraps(choose)
    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> Any:
        name, choice = name_in(args), _choice(args)
        if choice is None:
            messages.say(
                f"kept {name}", f"left the Trainer's optim={name!r} as it is{_reason(name)}"
            )
            return choose(args, model)
        prepare_to_resume(choice)
        arguments = arguments_for(choice, args)
        is_8bit = arguments.get("state_dtype", "8bit" if "8bit" in name else None) == "8bit"
        new = choice.kind.__name__ + ", with 8-bit state" * is_8bit
        messages.say(name, f"replaced the Trainer's optim={name!r} with fusedopt's {new}")
        # The class would otherwise be reported a second time, when it is built.
        messages.claim(redirect.replaced.get(choice.kind, name))
        return choice.kind, arguments

    @functools.wraps(create)
    def create_optimizer(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        follows_optim = trainer.optimizer is None and trainer.optimizer_cls_and_kwargs is None
        optimizer, choice = create(trainer, *args, **kwargs), _choice(trainer.args)
        if follows_optim and choice and type(optimizer) is choice.kind:
            add_names(optimizer.param_groups, trainer.model)
            adapt_storage(trainer, optimizer)
            if choice.library != "torch":
                report_masters(optimizer, f"the optimizer of {choice.library}")
        return optimizer

    @functools.wraps(train)
    def train_with_hooks(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        # The hooks refer to the Trainer. If they stayed, `del trainer` would not free its memory.
        with contextlib.ExitStack() as stack:
            # `use_optimizer` adds hooks of its own.
            if not any(isinstance(each, Hook) for each in trainer.callback_handler.callbacks):
                for hook in usual_hooks(trainer, may_clip=True):
                    trainer.add_callback(hook)
                    stack.callback(trainer.pop_callback, hook)
                    stack.callback(hook.undo)
            return train(trainer, *args, **kwargs)

    Trainer.get_optimizer_cls_and_kwargs = staticmethod(get_optimizer_cls_and_kwargs)
    Trainer.create_optimizer, Trainer.train = create_optimizer, train_with_hooks


def _choice(args: Any) -> Choice | None:
    choice = CHOICES.get(name_in(args))
    return choice if choice and choice.library in taken else None


def _reason(name: str) -> str:
    if name not in CHOICES:
        return f", because {why_left(name)}"
    if CHOICES[name].library == "torch":
        return "; `run --torch` or `patch(torch=True)` would replace it"
    return f", because {CHOICES[name].library} is to be kept"
