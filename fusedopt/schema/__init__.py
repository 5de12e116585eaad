"""What an optimizer's class declares: its rule, its options, and the libraries that it replaces.

A class sets `_schema = Schema(...)`. One that differs a little from another takes
`dataclasses.replace(other_schema, ...)`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from fusedopt.lang import Rule
from fusedopt.lang.average import Averaged
from fusedopt.schema import checks
from fusedopt.state import plain
from fusedopt.state.spec import StateSpec
from fusedopt.state.types import STORAGE_SETTINGS, Group, State, States

#: torch takes None for False in these, and YAML gives None for an empty value.
_TORCHS_SWITCHES = {"amsgrad", "maximize", "nesterov", "decoupled_weight_decay", "centered"}
_LIMITS = ("max_grad_norm", "max_tensor_grad_norm")


def _nothing(*_: Any) -> Any:
    """The default of every function that a class may declare."""


def switched(group: Group, *names: str) -> dict[str, bool]:
    """Whether each of these switches is on, for the fields of a rule. An absent one is off."""
    return {name: bool(group.get(name)) for name in names}


class GroupCount(NamedTuple):
    """A count of steps that the class's upstream keeps in each group."""

    key: str = "step"
    #: Whether only the groups' counts are saved, so that a parameter with no count takes its
    #: group's. Each group then counts every step, even if it is empty.
    is_shared: bool = False
    #: Whether the count is always a tensor. Otherwise it is one only under `capturable`.
    is_tensor: bool = False


class ForeignGroup(NamedTuple):
    """A group of another library's checkpoint. The dicts are copies, which may be edited."""

    options: Group
    states: Sequence[State]
    #: The optimizer's own parameters, one for each state.
    params: Sequence[Tensor]
    #: The state that one of those parameters needs, under the `options` as they are by then.
    spec_of: Callable[[Tensor], StateSpec]


@dataclass(frozen=True)
class Upstream:
    """How to recognise and read the checkpoints of the libraries that a class replaces."""

    #: Options that give away a checkpoint of another algorithm with the same state keys.
    foreign_options: Sequence[str] = ()
    #: Where one option alone does not: describes what gives a saved group away, or returns None.
    betrayed_by: Callable[[Group], str | None] = _nothing
    #: Options that some upstream does not save, although most optimizers do.
    unsaved_options: Sequence[str] = ()
    #: Whether every upstream saves a step count.
    saves_count: bool = True
    #: Translates a group and its states into fusedopt's, in place.
    adopt: Callable[[ForeignGroup], None] = _nothing


@dataclass(frozen=True)
class Schema:
    """All that sets one class apart, beside its constructor. Most need only the first two fields.

    A step calls the functions only for a group that has changed, so they may depend on nothing but
    their arguments.
    """

    #: The rule, or a function that chooses its variant for a group.
    rule: Rule | Callable[[Group], Rule]
    #: The check of each option of a group, from `checks.table`.
    options: Mapping[str, checks.Check]
    #: The values of options that the rule reads and the constructor may not offer. Unless it does,
    #: no group can change them.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    #: Options that the constructor sets, and that no checkpoint may change.
    defining: Sequence[str] = ()
    #: Computes further values for the rule from a group. A step skips this when only `lr` has
    #: changed, so derive no other value from `lr`.
    derive: Callable[[Group], Group | None] = _nothing
    #: Raises if options that are each valid do not go together.
    check: Callable[[Group], None] = _nothing
    #: Renames an upstream's keys in a group, in place. It also gets the optimizer's `defaults`.
    rename_keys: Callable[[Group, Group], None] = _nothing
    #: Raises for keys that an upstream reads and this class does not. It gets a group, which may
    #: not have its defaults yet, and the optimizer.
    check_keys: Callable[[Group, Any], None] = _nothing
    #: Raises for the parameters of a new group, whose index it also gets.
    check_params: Callable[[Group, int], None] = _nothing
    #: Raises if a group that has changed cannot go on from its parameters' state.
    check_state: Callable[[Group, States], None] = _nothing
    #: Edits the tensors that were just created for a parameter, whose group it also gets.
    start_state: Callable[[State, Tensor, Group], None] = _nothing
    #: Whether `ema_decay` asks for an average of the weights. A user's rule may read that name.
    averages: bool = True
    #: The settings that a group may choose for itself.
    group_settings: Sequence[str] = STORAGE_SETTINGS
    #: Whether a sparse gradient is made dense. If not, it is refused.
    takes_sparse: bool = False
    count: GroupCount | None = None
    #: The rules of the class's other methods, and the keys of any state that no rule writes.
    other_rules: Sequence[Rule] = ()
    other_state: Sequence[str] = ()
    upstream: Upstream = Upstream()

    def own_rule(self, group: Group) -> Rule:
        return self.rule if isinstance(self.rule, Rule) else self.rule(group)

    def rule_of(self, group: Group) -> Rule:
        """What a step runs for this group."""
        is_averaged = self.averages and group.get("ema_decay") is not None
        return Averaged(self.own_rule(group)) if is_averaged else self.own_rule(group)

    def values_of(self, group: Group) -> dict[str, Any]:
        """The group's options under the names that the rule reads."""
        betas = group.get("betas", ()) if "betas" in self.options else ()
        limits = {name: group.get(name) or 0 for name in _LIMITS}
        return {
            **self.fixed,
            "ema_warmup": False,
            **group,
            "ema_decay": 1 if group.get("ema_decay") is None else group["ema_decay"],
            **{f"beta{i}": beta for i, beta in enumerate(betas, 1)},
            # An infinite limit must not reach the rule: with a NaN or infinite norm, it gives NaN.
            **{name: 0 if limit == math.inf else limit for name, limit in limits.items()},
            "measures_norm": any(limits.values()),
            **(self.derive(group) or {}),
        }

    def unoffered(self, defaults: Group) -> dict[str, Any]:
        """The `fixed` options that an optimizer with these defaults does not offer."""
        return {name: value for name, value in self.fixed.items() if name not in defaults}

    def make_plain(self, group: Group) -> None:
        """Replace the values of YAML, OmegaConf and NumPy by Python's own, in place."""
        for name in self.options.keys() & group.keys():
            is_unset = group[name] is None and name in _TORCHS_SWITCHES
            group[name] = False if is_unset else plain.of(group[name])

    def check_options(self, group: Group) -> None:
        """This never waits for a GPU, and so does not check the value of a tensor on one."""
        for name, check in self.options.items():
            if name in group:
                check(name, group[name])
        self.check(group)

    def check_new(self, group: Group) -> None:
        """Make a new or loaded group plain, and check it. This may wait for a GPU."""
        self.make_plain(group)
        group = checks.within_cycle(group)
        self.check_options(
            group | {n: checks.on_host(group[n]) for n in self.options.keys() & group}
        )
