"""LMFlow's `create_customized_optimizer`, which makes a Trainer class, and its `Dummy`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch

from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.compat import option_text
from fusedopt.factory import optimizer_class
from fusedopt.optim.dummy import Dummy
from fusedopt.state.types import Group

__all__ = ["NAMES", "Dummy", "create_customized_optimizer"]

_WITH_BETAS = (
    "adabelief adabound lamb adamax nadam radam adamp yogi sophia adam novograd adamw_schedule_free"
)
_WITH_MOMENTUM = "lars sgdp sgd_schedule_free"

#: The values of `customized_optim`.
NAMES = (*_WITH_BETAS.split(), *_WITH_MOMENTUM.split(), "adan", "adadelta", "adagrad", "dummy")

# LMFlow's defaults, wherever they differ from those of fusedopt's class of the same name.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "adadelta": {"rho": 0.95},
    "adagrad": {"eps": 1e-8},
    "radam": {"decoupled_weight_decay": True},
}


def create_customized_optimizer(base_trainer_class: type, model_args: Any = None) -> type:
    """Return a subclass of a transformers Trainer that builds the optimizer its arguments name.

    The subclass reads LMFlow's training arguments. `customized_optim` is one of `NAMES`. The
    options come from `learning_rate` and, where the optimizer has them, from `optim_beta1` to
    `optim_beta3`, `optim_momentum` and `optim_weight_decay`. `customized_optim_args` overrides
    them, in the form that `parse_options` reads.

    As in LMFlow, "adam" and "adadelta" apply no weight decay. The Trainer never updates the Hessian
    of "sophia", which therefore descends by the sign of its momentum.

    Args:
        base_trainer_class: `transformers.Trainer`, or a subclass of it.
        model_args: has no effect. LMFlow passes it.

    Examples:
        >>> from transformers import Trainer
        >>> from fusedopt.compat.lmflow import create_customized_optimizer
        >>> CustomTrainer = create_customized_optimizer(Trainer)
    """
    from fusedopt.compat.transformers.callbacks import EvaluationWeights

    class CustomizedOptimTrainer(base_trainer_class):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.add_callback(EvaluationWeights(self))

        @staticmethod
        def get_optimizer_cls_and_kwargs(
            args: Any, model: Any = None
        ) -> tuple[Any, dict[str, Any]]:
            name = args.customized_optim
            if name not in NAMES:
                raise ValueError(f"customized_optim is {name!r}, not one of {', '.join(NAMES)}")
            extra = parse_options(getattr(args, "customized_optim_args", None) or "")
            return _as_class(_builder(name)), {
                **_DEFAULTS.get(name, {}),
                **_options(name, args),
                **extra,
            }

    return CustomizedOptimTrainer


def _as_class(build: Callable[..., FusedOptimizer]) -> type:
    """The Trainer hands its groups only to a subclass of Optimizer."""
    return type(
        "Builder",
        (torch.optim.Optimizer,),
        {"__new__": lambda _, *args, **kwargs: build(*args, **kwargs)},
    )


def _builder(name: str) -> Callable[..., FusedOptimizer]:
    kind = Dummy if name == "dummy" else optimizer_class("SophiaG" if name == "sophia" else name)
    if name not in ("adam", "adadelta"):
        return kind

    def without_decay(groups: list[Group], **options: Any) -> FusedOptimizer:
        if any(group.get("weight_decay") for group in groups):
            warnings.warn(f"as in LMFlow, {name!r} does not apply weight_decay", stacklevel=2)
        return kind([{**group, "weight_decay": 0} for group in groups], **options)

    return without_decay


def _options(name: str, args: Any) -> dict[str, Any]:
    options = {"lr": args.learning_rate}
    if name == "dummy":
        options["betas"] = (args.optim_dummy_beta1, args.optim_dummy_beta2)
    elif name == "adan":
        options["betas"] = (args.optim_beta1, args.optim_beta2, args.optim_beta3)
    elif name in _WITH_BETAS.split():
        options["betas"] = (args.optim_beta1, args.optim_beta2)
    elif name in _WITH_MOMENTUM.split():
        options["momentum"] = args.optim_momentum
    if name not in ("dummy", "adam", "adadelta", "adagrad"):
        # This has no effect on the Trainer's two groups, because each sets its own weight decay.
        options["weight_decay"] = args.optim_weight_decay
    return options


def parse_options(text: str) -> dict[str, Any]:
    """Parse LMFlow's `customized_optim_args` into keyword arguments for an optimizer.

    Args:
        text: `name=value` pairs, separated by commas. A value is a Python literal or a bare word.
            The words true, yes, on, false, no, off and none may be in any case, and any other word
            becomes a string. `weight_decay` is refused, because the Trainer's groups would override
            it.

    Examples:
        >>> from fusedopt.compat.lmflow import parse_options
        >>> parse_options("betas=(0.9, 0.99), amsgrad=true, master_weights=split")
        {'betas': (0.9, 0.99), 'amsgrad': True, 'master_weights': 'split'}
    """
    options = option_text.parse(text, "customized_optim_args")
    if "weight_decay" in options:
        raise ValueError("customized_optim_args cannot set weight_decay: the Trainer's groups do")
    return options
