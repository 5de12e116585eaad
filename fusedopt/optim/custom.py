"""An optimizer for a rule of your own."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim.optimizer import ParamsT

from fusedopt.base.keywords import Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.lang import Rule, RuleError
from fusedopt.lang.tracer import COMMON_OPTIONS, trace, up_to_date
from fusedopt.schema import Schema, checks
from fusedopt.state import plain
from fusedopt.state.types import Group, parameters_in

#: A rule may set these attributes of `Rule` as dataclass fields.
_DECLARATIONS = (
    "state",
    "line_state",
    "scalars",
    "shared_scalars",
    "starts_as_param",
    "needs_fp32",
    "holds",
    "counts_steps",
    "restarts_with_new_state",
)
#: A rule that reads one of these keywords keeps an average of its own.
_AVERAGING = {"ema_decay", "ema_warmup"}


class RuleOptimizer(FusedOptimizer):
    """An optimizer that runs a `fusedopt.Rule` which you have written.

    The rule gets the same kernels as the built-in ones, on every back end. They are compiled at the
    first step, which takes a few seconds, and are then cached.

    Args:
        rule: an instance of your subclass of `fusedopt.Rule`.
        lr: the learning rate, which the rule reads as `o.lr`. It has no default.
        options: a keyword for each other `o.name` that the rule reads, whose value is the default
            for all groups. Pass `o.beta1`, `o.beta2` and so on together, as `betas`. A missing
            option is a TypeError, and so is one that the rule never reads. The name of a shared
            scalar gives its first value, which is otherwise 0.

    Examples:
        >>> from fusedopt.lang import sign
        >>> class Signum(fusedopt.Rule):
        ...     state = ("exp_avg",)
        ...
        ...     def update(self, x, o):
        ...         x.exp_avg = o.momentum * x.exp_avg + (1 - o.momentum) * x.grad
        ...         x.param -= o.lr * sign(x.exp_avg)
        >>> optimizer = fusedopt.RuleOptimizer(model.parameters(), Signum(), lr=1e-4, momentum=0.9)
    """

    #: The value of `self.rule` that was last recorded, and the schema that has its recording.
    _recorded: tuple[Rule, Schema] | None = None

    def __init__(self, params: ParamsT, rule: Rule, lr: Rate, **options: Any) -> None:
        _check_rule(rule)
        read = _options_read(up_to_date(rule))
        keywords = inspect.signature(FusedOptimizer.__init__).parameters.keys() - (
            read & _AVERAGING
        )
        common = {name: options.pop(name) for name in options.keys() & keywords}
        options = {name: plain.of(value) for name, value in options.items()}
        shared = {name: options.pop(name, 0.0) for name in rule.shared_scalars}
        _check_names(read, options, shared)
        self.rule, self.option_names = rule, list(options)
        self._record_rule(options)
        super().__init__(params, {"lr": lr, **options, **shared}, **common)
        self._record_rule(self.defaults, self.param_groups)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # `load_state_dict` calls this method too, and must leave the mathematics as it is.
        if "rule" in state:
            self.rule, self.option_names = state["rule"], state["option_names"]
            self._record_rule(state["defaults"], state["param_groups"])
        super().__setstate__(state)

    @property
    def _schema(self) -> Schema:  # type: ignore[override]
        if self._recorded and self._recorded[0] is self.rule:
            return self._recorded[1]
        return self._record_rule(self.defaults, self.param_groups)

    def _record_rule(self, defaults: Group, groups: Sequence[Group] = ()) -> Schema:
        own: dict[str, checks.Check] = dict.fromkeys(self.option_names, _number_or_switch)
        if "betas" in own:
            own["betas"] = checks.betas(len(defaults["betas"]))
        ranks = {param.ndim for param in parameters_in(groups)}.union(range(6))
        rule = up_to_date(self.rule, sorted(ranks))
        schema = Schema(rule, checks.table(**own), averages="ema_decay" not in own)
        self._recorded = self.rule, schema
        return schema

    def _begin_step(self) -> None:
        # The runner's options hold each group's rule, and are read again only when the group
        # changes. So they have to be discarded if the user has assigned another `self.rule`.
        rule, options = self._schema.rule, self._runner.options
        if options and any(group.rule.unwrapped != rule for group in options.groups[:1]):
            self._runner.options = None


def _number_or_switch(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        checks.or_tensor(checks.finite)(name, value)


def _check_rule(rule: Rule) -> None:
    if not isinstance(rule, Rule):
        raise TypeError(f"rule must be an instance of fusedopt.Rule, not {rule!r}")
    # Rules that compare equal share their kernels, and only dataclass fields are compared. Two
    # rules that differed in another attribute would silently run the same kernel.
    declared = {field.name for field in dataclasses.fields(rule)} | set(dir(Rule))
    for field in dataclasses.fields(rule):
        if hasattr(Rule, field.name) and field.name not in _DECLARATIONS:
            raise RuleError(
                f"the field {field.name!r} hides Rule.{field.name}: choose another name"
            )
    if loose := sorted(vars(rule).keys() - declared):
        raise RuleError(
            f"the rule has the attribute {loose[0]!r}: pass it as an option and read "
            f"o.{loose[0]}, or make it a field under @dataclass(frozen=True)"
        )
    # Only the class's own `holds` is checked. An inherited one may name state that it has dropped.
    for name in rule.holds if "holds" in vars(type(rule)) else ():
        if not any(name in variant.state for variant in rule.variants()):
            raise RuleError(f"holds names {name!r}, which is not among the rule's state")


def _options_read(rule: Rule) -> set[str]:
    programs = (trace(rule.for_rank(rank)) for rank in range(6))
    return {name for program in programs for name in program.options} - {*COMMON_OPTIONS}


def _check_names(read: set[str], options: Mapping[str, Any], shared: Mapping[str, Any]) -> None:
    for name, first in shared.items():
        if name in read or name in checks.table():
            raise RuleError(f"the shared scalar {name!r} has an option's name: choose another")
        checks.finite(name, first)
    read = read - {"lr"}
    betas = options.get("betas", ())
    if not isinstance(betas, Sequence):
        raise ValueError(f"betas must be a sequence of numbers, not {betas!r}")
    given = options.keys() - {"betas"} | {f"beta{i}" for i in range(1, len(betas) + 1)}
    for name in sorted(read - given):
        hint = "betas=(...)" if re.fullmatch(r"beta\d", name) else f"{name}=..."
        raise TypeError(f"the rule reads o.{name}: pass {hint}")
    for name in sorted(given - read):
        raise TypeError(f"the rule never reads o.{name}, so {name} would have no effect")
