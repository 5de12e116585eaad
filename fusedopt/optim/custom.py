"""An optimizer for a rule of your own."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim.optimizer import ParamsT

from fusedopt.keywords import Rate
from fusedopt.lang import Rule, RuleError
from fusedopt.lang.tracer import COMMON_OPTIONS, trace
from fusedopt.optim import checks
from fusedopt.optim.base import FusedOptimizer
from fusedopt.state import plain
from fusedopt.state.types import Group


class RuleOptimizer(FusedOptimizer):
    """Runs `rule`: as Triton kernels on a GPU, and as the reference on the CPU.

    Args:
        options: a default for each `o.name` that the rule reads, with `betas` for `o.beta1`,
            `o.beta2` and so on; and any keyword of `FusedOptimizer`.
    """

    def __init__(self, params: ParamsT, rule: Rule, lr: Rate, **options: Any) -> None:
        keywords = inspect.signature(FusedOptimizer.__init__).parameters
        common = {name: options.pop(name) for name in options.keys() & keywords}
        options = {name: plain.of(value) for name, value in options.items()}
        _check_rule(rule)
        _check_names(rule, options)
        self.rule, self.option_names = rule, list(options)
        self._make_checks(options)
        super().__init__(params, {"lr": lr, **options}, **common)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "defaults" in state:
            self._make_checks({name: state["defaults"][name] for name in state["option_names"]})
        super().__setstate__(state)

    def _make_checks(self, options: Mapping[str, Any]) -> None:
        own: dict[str, checks.Check] = {name: _number_or_switch for name in options}
        if "betas" in options:
            own["betas"] = checks.betas(len(options["betas"]))
        self._checks = checks.table(**own)

    def _rule(self, group: Group) -> Rule:
        return self.rule

    def _step(self) -> None:
        # An unchanged group is not read again, so a new `self.rule` has to discard the options.
        if self._options and any(group.rule != self.rule for group in self._options.groups[:1]):
            self._options = None
        super()._step()


def _number_or_switch(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        checks.or_tensor(checks.finite)(name, value)


def _check_rule(rule: Rule) -> None:
    if not isinstance(rule, Rule):
        raise TypeError(f"rule must be an instance of fusedopt.Rule, not {rule!r}")
    # Equal rules share their kernels, and only fields take part in equality.
    declared = {field.name for field in dataclasses.fields(rule)} | set(dir(Rule))
    if loose := sorted(vars(rule).keys() - declared):
        raise RuleError(
            f"the rule has the attribute {loose[0]!r}: pass it as an option and read "
            f"o.{loose[0]}, or make it a field under @dataclass(frozen=True)"
        )
    # An inherited `holds` may name state that this rule has done away with.
    for name in rule.holds if "holds" in vars(type(rule)) else ():
        if not any(name in variant.state for variant in rule.variants()):
            raise RuleError(f"holds names {name!r}, which is not among the rule's state")


def _check_names(rule: Rule, options: Mapping[str, Any]) -> None:
    programs = (trace(rule.for_rank(rank)) for rank in range(6))
    read = {name for program in programs for name in program.options} - {"lr", *COMMON_OPTIONS}
    betas = options.get("betas", ())
    if not isinstance(betas, Sequence):
        raise ValueError(f"betas must be a sequence of numbers, not {betas!r}")
    given = options.keys() - {"betas"} | {f"beta{i}" for i in range(1, len(betas) + 1)}
    for name in sorted(read - given):
        hint = "betas=(...)" if re.fullmatch(r"beta\d", name) else f"{name}=..."
        raise TypeError(f"the rule reads o.{name}: pass {hint}")
    for name in sorted(given - read):
        raise TypeError(f"the rule never reads o.{name}, so {name} would have no effect")
