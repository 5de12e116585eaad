"""Any of these optimizers in transformers' `Trainer`."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

# After `fusedopt.patch()`, this line imports this package's other modules, through a hook. So it
# must come before them: one that was already half imported would break that hook.
from transformers import Trainer

from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.catalogue import OPTIMIZERS, Muon, Prodigy, SophiaG
from fusedopt.compat.bitsandbytes.takeover import CLASSES
from fusedopt.compat.transformers.arguments import arguments_for, choice_of_class
from fusedopt.compat.transformers.backward import OffloadGrads, StepInBackward
from fusedopt.compat.transformers.callbacks import EvaluationWeights, usual_hooks
from fusedopt.compat.transformers.groups import add_names, for_muon, reusable
from fusedopt.compat.transformers.hooks import Hook
from fusedopt.compat.transformers.names import CHOICES, Choice, name_in, prepare_to_resume, why_left
from fusedopt.compat.transformers.storage import adapt_storage
from fusedopt.schema import checks
from fusedopt.state.types import Group

__all__ = ["EvaluationWeights", "as_class", "use_optimizer"]


def use_optimizer(
    trainer: Trainer,
    optimizer: str | type[FusedOptimizer] | None = None,
    groups: Iterable[Group] | None = None,
    *,
    step_in_backward: bool = False,
    offload_grads: bool = False,
    **options: Any,
) -> None:
    """Have `trainer` build one of fusedopt's optimizers, with the options in its args.

    The optimizer's step also takes over the Trainer's clipping, unless you pass `max_grad_norm`.

    Args:
        optimizer: one of fusedopt's classes, or its name such as "Lamb" or "AdamW8bit", or else a
            value of `optim` such as "adamw_8bit". With None, it follows the `optim` in the args. If
            fusedopt does not have that one, the Trainer keeps its own, with a warning.
        groups: in place of the Trainer's two, for instance with learning rates of their own.
        step_in_backward: step during the backward pass, which frees the gradients' memory. It
            needs `max_grad_norm=0` in the args; clip with the option `max_tensor_grad_norm`.
        offload_grads: move each gradient to the host during the backward pass, which frees as much
            of the GPU's memory, and works with accumulation and clipping.
        options: further arguments of the class, which win over those that come from the args.
    """
    if trainer.optimizer is not None:
        raise RuntimeError("this Trainer has an optimizer already: call use_optimizer before train")
    if optimizer is None and (trainer.optimizer_cls_and_kwargs or [_builder])[0] is not _builder:
        raise ValueError("this Trainer follows optimizer_cls_and_kwargs: name the class to use")
    if optimizer is None and (name := name_in(trainer.args)) not in CHOICES:
        if groups is not None or step_in_backward or offload_grads or options:
            raise ValueError(f"optim={name!r} cannot take these options, because {why_left(name)}")
        warnings.warn(f"the Trainer keeps optim={name!r}, because {why_left(name)}", stacklevel=2)
        return
    choice = CHOICES[name] if optimizer is None else _choice_of(optimizer)
    _check(trainer, choice.kind, groups is not None, options)
    own_groups = None if groups is None else list(map(reusable, groups))
    # This raises now for arguments that the class cannot honour, and not only in `train`.
    arguments_for(choice, trainer.args, options)
    checks.switch("step_in_backward", step_in_backward)
    checks.switch("offload_grads", offload_grads)
    if step_in_backward and offload_grads:
        raise ValueError(
            "choose step_in_backward or offload_grads: each frees the gradients' memory"
        )
    request = _Request(trainer, choice, own_groups, options)
    hooks = [
        request,
        *usual_hooks(trainer, "max_grad_norm" not in options and not step_in_backward),
    ]
    hooks += [StepInBackward(trainer)] if step_in_backward else []
    hooks += [OffloadGrads(trainer)] if offload_grads else []
    prepare_to_resume(choice)

    trainer.optimizer_cls_and_kwargs = (_builder, {"request": request})
    for earlier in [each for each in trainer.callback_handler.callbacks if isinstance(each, Hook)]:
        trainer.pop_callback(earlier)
    for hook in hooks:
        trainer.add_callback(hook)


class _Request(Hook):
    """What `use_optimizer` was asked for. A deep copy of the Trainer gets one of its own."""

    def __init__(
        self, trainer: Trainer, choice: Choice, groups: list[Group] | None, options: dict[str, Any]
    ) -> None:
        super().__init__(trainer)
        self._choice, self._groups, self._options = choice, groups, options
        self._is_built = False

    def build(self, trainers_groups: list[Group]) -> FusedOptimizer:
        trainer, choice, options = self.trainer, self._choice, self._options
        groups = trainers_groups if self._groups is None else list(map(dict, self._groups))
        if self._groups is None and issubclass(choice.kind, Muon) and "use_muon" not in options:
            groups = for_muon(trainer.model, trainer.args.weight_decay, trainers_groups)
        else:
            add_names(groups, trainer.model)
        arguments = arguments_for(choice, trainer.args, options)
        built = choice.kind(groups, **arguments)
        if "state_dtype" not in arguments:
            _warn_of_wider_state(built, name_in(trainer.args))
        adapt_storage(trainer, built)
        self._is_built = True
        return built

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_built:
            raise RuntimeError(
                "use_optimizer has had no effect, because this Trainer or DeepSpeed's config "
                "builds its own optimizer. Pass Trainer(optimizers=...), or call fusedopt.patch()"
            )


def as_class(build: Callable[..., FusedOptimizer]) -> type:
    """A function as a class for `optimizer_cls_and_kwargs`, which must be an `Optimizer`."""
    members = {"__new__": lambda _, *args, **kwargs: build(*args, **kwargs)}
    return type(getattr(build, "__name__", "Builder"), (torch.optim.Optimizer,), members)


@as_class
def _builder(groups: list[Group], request: _Request) -> FusedOptimizer:
    return request.build(groups)


def _choice_of(optimizer: Any) -> Choice:
    """A name that the Trainer has too, such as "ademamix", means fusedopt's class."""
    if isinstance(optimizer, str):
        classes = {name.lower(): kind for name, kind in (CLASSES | OPTIMIZERS).items()}
        kind = classes.get(optimizer.lower().replace("_", ""))
        # "adamw_8bit" also spells a class of bitsandbytes, but is meant as the Trainer's name.
        if optimizer in CHOICES and kind not in OPTIMIZERS.values():
            return CHOICES[optimizer]
        if kind is None:
            near = difflib.get_close_matches(optimizer, [*OPTIMIZERS, *CLASSES, *CHOICES])
            hint = f"; it has {', '.join(near)}" if near else ""
            raise ValueError(f"fusedopt has no optimizer {optimizer!r}{hint}")
        optimizer = kind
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
    if issubclass(kind, Prodigy) and trainer.args.learning_rate < 0.01:
        raise ValueError(
            "Prodigy finds its own rate, and multiplies it by learning_rate. Set that to 1, since "
            f"at {trainer.args.learning_rate} it would hardly train"
        )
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
