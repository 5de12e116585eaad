"""Any of these optimizers in transformers' `Trainer`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from transformers import TrainerCallback

from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.compat.trainer_backward import StepInBackward
from fusedopt.compat.trainer_link import TrainerLink
from fusedopt.factory import muon_groups, optimizer_class
from fusedopt.lang import Rule
from fusedopt.lang.tracer import trace, up_to_date
from fusedopt.optim import adam
from fusedopt.optim.adafactor import Adafactor
from fusedopt.optim.muon import Muon
from fusedopt.schema import checks
from fusedopt.state.types import Group


def use_optimizer(
    trainer: Any,
    optimizer: str | type[FusedOptimizer],
    groups: Iterable[Group] | None = None,
    *,
    step_in_backward: bool = False,
    **options: Any,
) -> None:
    """Have `trainer` build this optimizer, with the `learning_rate` and `weight_decay` of its args.

    The optimizer's step also takes over the Trainer's clipping, unless you pass `max_grad_norm`.

    Args:
        optimizer: one of fusedopt's classes, or its name.
        groups: in place of the Trainer's two, for instance with learning rates of their own.
        step_in_backward: step during the backward pass, which frees the gradients' memory. It
            needs `max_grad_norm=0` in the args; clip with the option `max_tensor_grad_norm`.
        options: further arguments of the class. The Adams default to the args' betas and epsilon.
    """
    kind = optimizer_class(optimizer) if isinstance(optimizer, str) else optimizer
    if not (isinstance(kind, type) and issubclass(kind, FusedOptimizer)):
        raise TypeError(f"use_optimizer takes one of fusedopt's classes or its name, not {kind!r}")
    if groups is not None and trainer.model_init is not None:
        raise ValueError("groups cannot go with model_init, which builds a new model to train")
    if trainer.optimizer is not None:
        raise RuntimeError("this Trainer has an optimizer already: call use_optimizer before train")
    for name, owner in (("lr", "learning_rate"), ("weight_decay", "weight_decay")):
        if name in options:
            raise TypeError(f"{name} comes from TrainingArguments: set its {owner}")
    own_groups = None if groups is None else list(map(_reusable, groups))
    # This raises now for arguments that the class cannot honour, and not only in `train`.
    _from_arguments(kind, trainer.args, options)
    checks.switch("step_in_backward", step_in_backward)
    link, backward = TrainerLink(trainer), StepInBackward(trainer) if step_in_backward else None

    def build(trainers_groups: list[Group]) -> FusedOptimizer:
        chosen = trainers_groups if own_groups is None else [dict(group) for group in own_groups]
        if own_groups is None and issubclass(kind, Muon) and "use_muon" not in options:
            chosen = muon_groups(trainer.model, trainer.args.weight_decay)
        else:
            _add_names(chosen, trainer.model)
        built = kind(chosen, **{**_from_arguments(kind, trainer.args, options), **options})
        if trainer.is_fsdp_enabled:
            built.register_state_dict_post_hook(_without_names)
        link.attach(built, may_clip="max_grad_norm" not in options and not backward)
        if backward:
            backward.optimizer = built
        return built

    trainer.optimizer_cls_and_kwargs = (as_class(build), {})
    trainer.add_callback(EvaluationWeights())
    trainer.pop_callback(TrainerLink)
    trainer.pop_callback(StepInBackward)
    for callback in filter(None, (link, backward)):
        trainer.add_callback(callback)


def _add_names(groups: list[Group], model: torch.nn.Module) -> None:
    """Name the parameters as the model does, unless the groups have names or other parameters."""
    names = {id(param): name for name, param in model.named_parameters()}
    listed = [[g["params"]] if torch.is_tensor(g["params"]) else g["params"] for g in groups]
    if all(id(param) in names for params in listed for param in params):
        for group, params in zip(groups, listed, strict=True):
            group.setdefault("param_names", [names[id(param)] for param in params])


def _without_names(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """FSDP's checkpoints are keyed by name already.

    Its loader looks in the file for every key of `state_dict()`, and older files lack this one.
    """
    for group in saved["param_groups"]:
        group.pop("param_names", None)


def _reusable(group: Group) -> Group:
    """The Trainer may build its optimizer twice, and a generator is spent after once."""
    if not isinstance(group, Mapping):
        raise TypeError(f'each of groups must be a dict with "params", not {type(group).__name__}')
    params = group["params"]
    return {**group, "params": list(params) if isinstance(params, Iterator) else params}


def as_class(build: Callable[..., FusedOptimizer]) -> type:
    """The Trainer hands its groups only to a subclass of Optimizer."""
    return type(
        "Builder",
        (torch.optim.Optimizer,),
        {"__new__": lambda _, *args, **kwargs: build(*args, **kwargs)},
    )


def _from_arguments(
    kind: type[FusedOptimizer], args: Any, options: dict[str, Any]
) -> dict[str, Any]:
    taken = {"lr": args.learning_rate}
    if "weight_decay" in inspect.signature(kind).parameters or _reads_decay(options.get("rule")):
        taken["weight_decay"] = args.weight_decay
    elif args.weight_decay:
        raise ValueError(f"{kind.__name__} has no weight decay: set weight_decay to 0")
    if getattr(kind._schema, "rule", None) is adam.SCHEMA.rule:
        taken |= {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    if issubclass(kind, Muon):
        taken |= {"adamw_betas": (args.adam_beta1, args.adam_beta2), "adamw_eps": args.adam_epsilon}
    if issubclass(kind, Adafactor):
        # As the Trainer sets up its own, which would otherwise ignore the learning rate.
        taken |= {"relative_step": False, "scale_parameter": False}
    return taken


def _reads_decay(rule: Rule | None) -> bool:
    return rule is not None and "weight_decay" in trace(up_to_date(rule).for_rank(2)).options


class EvaluationWeights(TrainerCallback):  # type: ignore[misc]
    """Puts a schedule-free optimizer in eval mode for each checkpoint, and at the end.

    The Trainer itself does so only for evaluation. It goes back to train mode on every step.
    """

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_save or control.should_training_stop:
            self.on_train_end(args, state, control, **kwargs)

    on_epoch_end = on_step_end

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if hasattr(kwargs["optimizer"], "eval"):
            kwargs["optimizer"].eval()
