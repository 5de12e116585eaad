"""Any of these optimizers in transformers' `Trainer`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

# After `fusedopt.patch()`, importing the Trainer imports this package's other modules. That must be
# over before any of them has been begun.
from transformers import Trainer

from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.catalogue import Muon, SophiaG
from fusedopt.compat.bitsandbytes.takeover import CLASSES
from fusedopt.compat.transformers.arguments import arguments_for, choice_of_class
from fusedopt.compat.transformers.backward import StepInBackward
from fusedopt.compat.transformers.connection import connect
from fusedopt.compat.transformers.groups import add_names, for_muon, reusable
from fusedopt.compat.transformers.names import CHOICES, Choice, name_in, prepare_to_resume, why_left
from fusedopt.factory import optimizer_class
from fusedopt.schema import checks
from fusedopt.state.types import Group


def use_optimizer(
    trainer: Trainer,
    optimizer: str | type[FusedOptimizer] | None = None,
    groups: Iterable[Group] | None = None,
    *,
    step_in_backward: bool = False,
    **options: Any,
) -> None:
    """Have `trainer` build one of fusedopt's optimizers, with the options in its args.

    The optimizer's step also takes over the Trainer's clipping, unless you pass `max_grad_norm`.

    Args:
        optimizer: a class, or its name such as "Lamb" or "AdamW8bit", or a value of `optim` such as
            "adamw_8bit". With None, it follows the `optim` in the args. If fusedopt does not have
            that one, the Trainer keeps its own, with a warning.
        groups: in place of the Trainer's two, for instance with learning rates of their own.
        step_in_backward: step during the backward pass, which frees the gradients' memory. It
            needs `max_grad_norm=0` in the args; clip with the option `max_tensor_grad_norm`.
        options: further arguments of the class, which win over those that come from the args.
    """
    if trainer.optimizer is not None:
        raise RuntimeError("this Trainer has an optimizer already: call use_optimizer before train")
    if optimizer is None and (name := name_in(trainer.args)) not in CHOICES:
        if groups is not None or step_in_backward or options:
            raise ValueError(f"optim={name!r} cannot take these options, because {why_left(name)}")
        warnings.warn(f"the Trainer keeps optim={name!r}, because {why_left(name)}", stacklevel=2)
        return
    choice = CHOICES[name] if optimizer is None else _choice_of(optimizer)
    _check(trainer, choice.kind, groups is not None, options)
    own_groups = None if groups is None else list(map(reusable, groups))
    # This raises now for arguments that the class cannot honour, and not only in `train`.
    arguments_for(choice, trainer.args, options)
    checks.switch("step_in_backward", step_in_backward)
    backward = StepInBackward(trainer) if step_in_backward else None
    prepare_to_resume(choice)

    def build(trainers_groups: list[Group]) -> FusedOptimizer:
        chosen = trainers_groups if own_groups is None else [dict(group) for group in own_groups]
        if own_groups is None and issubclass(choice.kind, Muon) and "use_muon" not in options:
            chosen = for_muon(trainer.model, trainer.args.weight_decay, trainers_groups)
        else:
            add_names(chosen, trainer.model)
        built = choice.kind(chosen, **arguments_for(choice, trainer.args, options))
        if optimizer is not None and "state_dtype" not in options:
            _warn_of_wider_state(built, name_in(trainer.args))
        connect(trainer, built, may_clip="max_grad_norm" not in options and not backward)
        if backward:
            backward.optimizer = built
        return built

    trainer.optimizer_cls_and_kwargs = (as_class(build), {})
    trainer.pop_callback(StepInBackward)
    if backward:
        trainer.add_callback(backward)


def _choice_of(optimizer: Any) -> Choice:
    """A name that the Trainer has too, such as "ademamix", means fusedopt's class."""
    if isinstance(optimizer, str):
        by_name = {name.lower(): kind for name, kind in CLASSES.items()}
        try:
            optimizer = optimizer_class(optimizer)
        except ValueError as error:
            if optimizer in CHOICES:
                return CHOICES[optimizer]
            if optimizer.lower() not in by_name:
                raise ValueError(
                    f"{error}, a class of bitsandbytes such as AdamW8bit, or {', '.join(CHOICES)}"
                ) from None
            optimizer = by_name[optimizer.lower()]
    if not (isinstance(optimizer, type) and issubclass(optimizer, FusedOptimizer)):
        raise TypeError(
            f"use_optimizer takes one of fusedopt's classes or its name, not {optimizer!r}"
        )
    return choice_of_class(optimizer)


def _check(trainer: Trainer, kind: type, has_groups: bool, options: dict[str, Any]) -> None:
    if has_groups and trainer.model_init is not None:
        raise ValueError("groups cannot go with model_init, which builds a new model to train")
    for name, owner in (("lr", "learning_rate"), ("weight_decay", "weight_decay")):
        if name in options:
            raise TypeError(f"{name} comes from TrainingArguments: set its {owner}")
    if issubclass(kind, SophiaG):
        raise ValueError(
            "the Trainer never calls SophiaG's update_hessian, so it would descend by signs alone. "
            "If your code calls that, build the optimizer and pass it as Trainer(optimizers=...)"
        )


def _warn_of_wider_state(optimizer: FusedOptimizer, name: str) -> None:
    if "8bit" in name and name in CHOICES and optimizer.state_dtype != "8bit":
        warnings.warn(
            f"the args name optim={name!r}, but the {type(optimizer).__name__} that you chose has "
            "no 8-bit state, and takes several times the memory. use_optimizer(trainer), with no "
            "name, would keep the Trainer's choice",
            stacklevel=1,
        )


def as_class(build: Callable[..., FusedOptimizer]) -> type:
    """The Trainer hands its groups only to a subclass of Optimizer."""
    return type(
        "Builder",
        (torch.optim.Optimizer,),
        {"__new__": lambda _, *args, **kwargs: build(*args, **kwargs)},
    )
