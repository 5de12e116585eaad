"""Turns `TrainingArguments` into the arguments of a class, as the Trainer does for its own."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

from fusedopt import catalogue as own
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.base.shared_help import KEYWORDS
from fusedopt.compat import option_text
from fusedopt.compat.bitsandbytes.ademamix import WARM_UPS
from fusedopt.compat.transformers.names import CHOICES, Choice, name_in
from fusedopt.lang import Rule
from fusedopt.lang.tracer import trace, up_to_date
from fusedopt.optim import adam
from fusedopt.schema import checks
from fusedopt.schema.lineage import own_arguments

#: Subclasses of these, such as bitsandbytes' forms, run the same algorithm.
_ALGORITHMS = (own.AdEMAMix, own.Lion, own.RMSprop, own.Adagrad, own.SGD, own.StableAdamW)
_TAKE_ADAMS_OPTIONS = (own.AdamWScheduleFree, own.RAdamScheduleFree, own.StableAdamW)


def arguments_for(choice: Choice, args: Any, options: Mapping[str, Any] = {}) -> dict[str, Any]:
    """All arguments of `choice.kind` but the parameters. The caller's own `options` win."""
    kind = choice.kind
    taken = _from_fields(kind, args, options.get("rule")) | dict(choice.options)
    if issubclass(kind, own.AdamWScheduleFree | own.SGDScheduleFree) and _follows_trainer(
        choice, args
    ):
        taken["warmup_steps"] = args.warmup_steps
    given = _from_optim_args(choice, args)
    if issubclass(kind, own.AdEMAMix):
        taken["betas"] = tuple(given.pop(f"beta{i}", b) for i, b in enumerate(taken["betas"], 1))
        taken |= {"alpha": 5.0} if _follows_trainer(choice, args) else {}
        if "t_alpha" not in inspect.signature(kind).parameters:
            given = {WARM_UPS.get(key, key): value for key, value in given.items()}
    if choice.library == "torchdistx":
        taken |= _storage_for_any_precision(given)
    return {**taken, **given, **options}


def choice_of_class(kind: type[FusedOptimizer]) -> Choice:
    """A class that the user has named reads from `optim_args` what its algorithm does by name."""
    alike = (each for each in CHOICES.values() if _algorithm(each.kind) is _algorithm(kind))
    known = {*own_arguments(kind), "beta1", "beta2", "beta3", *WARM_UPS}
    return Choice(None, kind, {}, tuple(key for c in alike for key in c.reads if key in known))


def _algorithm(kind: type[FusedOptimizer]) -> type[FusedOptimizer]:
    """The one class that stands for all those with the algorithm of `kind`."""
    if getattr(kind._schema, "rule", None) is adam.SCHEMA.rule:
        return own.Adam
    return next((base for base in _ALGORITHMS if issubclass(kind, base)), kind)


def _follows_trainer(choice: Choice, args: Any) -> bool:
    """Whether `choice` is one of the Trainer's names, or has the algorithm that `optim` names."""
    named = CHOICES.get(name_in(args))
    return bool(choice.library or (named and _algorithm(named.kind) is _algorithm(choice.kind)))


def _from_fields(kind: type[FusedOptimizer], args: Any, rule: Rule | None) -> dict[str, Any]:
    taken = {"lr": args.learning_rate}
    reads_decay = rule is not None and "weight_decay" in trace(up_to_date(rule).for_rank(2)).options
    if "weight_decay" in inspect.signature(kind).parameters or reads_decay:
        taken["weight_decay"] = args.weight_decay
    elif args.weight_decay:
        raise ValueError(f"{kind.__name__} has no weight decay: set weight_decay to 0")

    betas, eps = (args.adam_beta1, args.adam_beta2), args.adam_epsilon
    if _algorithm(kind) is own.Adam or issubclass(kind, _TAKE_ADAMS_OPTIONS):
        taken |= {"betas": betas, "eps": eps}
    elif issubclass(kind, own.AdEMAMix):
        taken |= {"betas": (*betas, 0.9999), "eps": eps}
    elif issubclass(kind, own.Lion):
        taken |= {"betas": betas}
    elif issubclass(kind, own.Muon):
        taken |= {"adamw_betas": betas, "adamw_eps": eps}
    elif issubclass(kind, own.Adafactor):
        # Otherwise it would ignore the learning rate.
        taken |= {"relative_step": False, "scale_parameter": False}
    return taken


def _from_optim_args(choice: Choice, args: Any) -> dict[str, Any]:
    """The items that the class's algorithm reads, and any of fusedopt's shared keywords."""
    given, name = option_text.parse(args.optim_args or "", "optim_args"), name_in(args)
    reads = set(choice.reads)
    if not _follows_trainer(choice, args):
        # A key that `optim`'s own algorithm may read was written for that one.
        reads = reads.difference(CHOICES[name].reads) if name in CHOICES else set()
    # Each of the Trainer's groups has a decay of its own, which overrules the constructor's.
    used = (reads | KEYWORDS.keys()) - {"weight_decay"}
    if idle := [key for key in given if key not in used]:
        warnings.warn(
            f"optim_args sets {', '.join(idle)}, which the Trainer does not apply to "
            f"{choice.kind.__name__}. That has no effect",
            stacklevel=1,
        )
    return {key: value for key, value in given.items() if key in used}


def _storage_for_any_precision(given: dict[str, Any]) -> dict[str, Any]:
    """Take torchdistx's arguments out of `given`, and return storage that is at least as exact."""
    dtypes = {given.pop(key, "float32") for key in ("momentum_dtype", "variance_dtype")}
    given.pop("compensation_buffer_dtype", None)
    has_masters = given.pop("use_kahan_summation", False)
    checks.switch("use_kahan_summation", has_masters)
    state_dtype = "bfloat16" if dtypes == {"bfloat16"} else "float32"
    return {"state_dtype": state_dtype, "master_weights": "split" if has_masters else False}
