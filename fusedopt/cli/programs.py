"""Lists the programs and libraries that optimizers need, for `info`, `build` and the installer."""

from __future__ import annotations

import contextlib
import itertools
import pkgutil
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from fusedopt.backends.native import choice
from fusedopt.backends.native.library import COMMON_KERNELS, Library
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.catalogue import OPTIMIZERS
from fusedopt.factory import optimizer_class
from fusedopt.lang.average import AverageAlone, Averaged
from fusedopt.lang.gradients import GradStatistics, Scale, WeightNorm
from fusedopt.lang.program import Program
from fusedopt.lang.rule import Rule
from fusedopt.lang.tracer import trace
from fusedopt.lang.values import RuleError
from fusedopt.optim.dummy import Dummy
from fusedopt.schema import checks

#: Every installation has the kernels of these optimizers, and of their twins such as `FusedAdam`.
CORE = ("AdamW", "Lamb", "Adan", "LARS", "SGD")

#: Between them, these run every rule that a class of `fusedopt` or `fusedopt.compat` has.
_ALL_CLASSES: list[type[FusedOptimizer]] = [*OPTIMIZERS.values(), Dummy]

#: Clipping, skipping and the tensor-list functions run these.
_HELPERS = (GradStatistics(), Scale(), WeightNorm())


def core() -> list[Program]:
    rules = [_rule_of(OPTIMIZERS[name]) for name in CORE]
    # The cautious variants would make an installation take several times as long.
    return [trace(each) for each in _variants([*_HELPERS, *rules]) if not _is_cautious(each)]


def named(names: Sequence[str]) -> list[Program]:
    """Every program that the named optimizers may run, or all built-in ones if there is no name.

    That leaves out the programs with two of tracking, averaging and caution, which would multiply a
    build's time. A name with a colon is the path of a user's rule. Raises `ValueError` for an
    unknown name.
    """
    kinds = [optimizer_class(name) for name in names if ":" not in name] if names else _ALL_CLASSES
    own = [_users_rule(name) for name in names if ":" in name]
    found = list(map(trace, _variants([*built_in_rules(kinds), *own, AverageAlone()])))
    for rule in itertools.filterfalse(_is_cautious, _variants([*map(_rule_of, kinds), *own])):
        # A user's rule need not be able to track norms, and may keep an average of its own.
        for arguments in ((rule, True), (Averaged(rule), False)):
            with contextlib.suppress(RuleError):
                found.append(trace(*arguments))
    return found


def built_in_rules(kinds: Sequence[type[FusedOptimizer]] = _ALL_CLASSES) -> list[Rule]:
    """Every rule that these classes may run, in the variant of their default options."""
    others = [rule for kind in kinds for rule in kind._schema.other_rules]
    return [*_HELPERS, *map(_rule_of, kinds), *others]


def by_default() -> dict[str, Program]:
    """The program that each optimizer runs on a matrix, with its default options."""
    return {name: trace(_rule_of(kind).for_rank(2)) for name, kind in OPTIMIZERS.items()}


def libraries(programs: Iterable[Program], engine: str) -> list[Library]:
    return [*[COMMON_KERNELS] * (engine == "cuda"), *choice.to_build_ahead(programs, engine)]


def _variants(rules: Iterable[Rule]) -> list[Rule]:
    return list(dict.fromkeys(variant for rule in rules for variant in rule.variants()))


def _is_cautious(rule: Rule) -> bool:
    return any(getattr(rule, name, False) for name in checks.CAUTION)


def _rule_of(kind: type[FusedOptimizer]) -> Rule:
    # Some classes require a rate, and Adafactor refuses one beside its relative steps.
    options: dict[str, Any] = {} if kind.__name__ == "Adafactor" else {"lr": 0.1}
    optimizer = kind([torch.zeros(2, 2)], **options)
    return optimizer._schema.rule_of(optimizer.param_groups[0])


def _users_rule(path: str) -> Rule:
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot import {path}: {error}") from error
    try:
        rule = found() if isinstance(found, type) and issubclass(found, Rule) else found
    except TypeError as error:
        raise ValueError(f"{error}; name an instance of {path} instead") from error
    if not isinstance(rule, Rule):
        raise ValueError(f"{path} is neither a subclass nor an instance of fusedopt.Rule")
    return rule
