"""The groups' options, validated when they change and kept in the form that kernels read."""

from __future__ import annotations

import functools
import itertools
import operator
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedopt import devices
from fusedopt.lang import Rule
from fusedopt.lang.tracer import trace
from fusedopt.plan.params import BatchKey
from fusedopt.state.types import Group, Settings

#: Validates a group, and returns its rule and its options under the names that the rule reads.
ReadGroup = Callable[[Group], tuple[Rule, dict[str, Any]]]

#: The options with which a rule neither clips nor needs the gradients' norms.
NO_CLIPPING = {"max_grad_norm": 0, "max_tensor_grad_norm": 0, "measures_norm": False}

_versions = itertools.count()


class _Seen(NamedTuple):
    """A group as it was last read."""

    size: int
    #: Returns the values of all its keys, and so raises if one has gone. The options come first.
    fetch: Callable[[Group], Any]
    options: tuple[Any, ...]


@dataclass(slots=True)
class GroupOptions:
    rule: Rule
    values: dict[str, Any]
    settings: Settings
    #: Part of each parameter's signature. It changes with the rule, settings or rounding seed.
    version: int
    #: What `matches` compares the group with. It is None if a value can change in place, as a
    #: tensor can; then every step reads the group again.
    seen: _Seen | None = None
    #: Whether the rule gets the group's lr as it is. Then `seen` leaves lr out.
    passes_lr: bool = False

    def matches(self, group: Group) -> bool:
        """Whether nothing in the group has changed, except perhaps to another positive float lr."""
        if self.seen is None:
            return False
        size, fetch, options = self.seen
        try:
            if len(group) != size or any(map(operator.is_not, fetch(group), options)):
                return False
            lr = group["lr"]
        except KeyError:
            return False
        return not self.passes_lr or lr is self.values["lr"] or (type(lr) is float and 0 < lr < inf)


class Packed(NamedTuple):
    """The options that one program reads, as float64 numbers, for one group after another."""

    #: The numbers' bits, as 64-bit integers.
    words: memoryview
    #: For each group, the options that are GPU tensors, by their index among the program's. They
    #: are copied on the device, because reading them would make the host wait.
    tensors: list[dict[int, Tensor]]


class OptionTable:
    """The validated options of all groups.

    `unread` names the keys of a group that are not options, such as "params".
    """

    def __init__(self, settings: Settings, unread: Collection[object] = ()) -> None:
        self.settings, self._unread = settings, unread
        self.groups: list[GroupOptions] = []
        #: Options that hold for every group, such as the loss scale.
        self._shared: Mapping[str, Any] = {}
        self._packed: dict[BatchKey, Packed] = {}
        #: For each item of `_packed` whose program reads lr, a view of every group's lr in
        #: that item's `words`.
        self._rates: list[Any] = []
        self._stale = True
        self.versions: list[int] = []
        self.measures_norm = self.needs_norms = self.has_tensors = self.averages = False

    def refresh(self, groups: Sequence[Group], shared: Mapping[str, Any], read: ReadGroup) -> None:
        """Bring the table up to date. Raises if an option has become invalid."""
        if len(groups) != len(self.groups):
            self._stale = True
            del self.groups[len(groups) :]
        for index, group in enumerate(groups):
            if index == len(self.groups) or not (known := self.groups[index]).matches(group):
                self._stale = True
                self.set_group(index, *read(group), group)
            elif known.passes_lr and (lr := group["lr"]) is not known.values["lr"]:
                # Forget the old lr first. If Ctrl-C interrupts the loop, the next step then sees a
                # change, and writes the lr again.
                known.values["lr"] = None
                for rates in self._rates:
                    rates[index] = lr
                known.values["lr"] = lr
        if self._stale or (
            shared is not self._shared
            and any(map(operator.is_not, shared.values(), self._shared.values()))
        ):
            self.summarise(shared)

    def set_group(self, index: int, rule: Rule, values: Group, group: Group | None = None) -> None:
        """Store the validated options of group `index`.

        If `group` is given, `refresh` can skip reading that group until it changes.
        """
        unread = {*self._unread, *rule.shared_scalars}
        values = {name: value for name, value in values.items() if name not in unread}
        new = GroupOptions(rule, values, self.settings.of_group(group or {}), next(_versions))
        old = self.groups[index] if index < len(self.groups) else None
        is_alike = old and (old.rule, old.settings) == (rule, new.settings)
        if old and is_alike and old.values["rounding_seed"] == values["rounding_seed"]:
            new.version = old.version
        # Under `capturable`, reading a group also moves its lr to wherever its parameters are now.
        if group and not self.settings.capturable:
            names = [name for name in group if name not in unread]
            if _is_constant(tuple(map(group.get, names))):
                new.passes_lr = values["lr"] is group["lr"]
                watched = [name for name in names if name != "lr" or not new.passes_lr]
                fetch = operator.itemgetter(*watched, *group.keys() - watched)
                new.seen = _Seen(len(group), fetch, fetch(group)[: len(watched)])
        self.groups[index : index + 1] = [new]

    def summarise(self, shared: Mapping[str, Any]) -> None:
        """Store the shared options, and recompute the versions and flags that cover all groups."""
        self._stale, self._shared = True, shared
        self._packed, self._rates = {}, []
        self.versions = [group.version for group in self.groups]
        self.measures_norm = bool(self.settings.track_norms or self.settings.skip_spikes) or any(
            group.values["measures_norm"] for group in self.groups
        )
        rules = {group.rule for group in self.groups}
        self.needs_norms = self.measures_norm or any(map(_combines_elements, rules))
        self.averages = any(rule.unwrapped is not rule for rule in rules)
        every = itertools.chain(shared.values(), *(group.values.values() for group in self.groups))
        self.has_tensors = any(map(_is_on_gpu, every))
        self._stale = not _is_constant(tuple(shared.values()))

    @property
    def reads_grad_norm(self) -> bool:
        """Whether a rule of the user's reads the norm of all gradients."""
        return any(map(_reads_grad_norm, {group.rule for group in self.groups}))

    @property
    def joins_tensors(self) -> bool:
        return any(map(_joins_tensors, {group.rule for group in self.groups}))

    @property
    def clips_jointly(self) -> bool:
        return any(group.values["max_grad_norm"] for group in self.groups)

    def of_group(self, index: int) -> dict[str, Any]:
        return {**self.groups[index].values, **self._shared}

    def packed(self, key: BatchKey) -> Packed:
        if key not in self._packed:
            names = key.program.options
            numbers, tensors = array("d"), []
            for index, group in enumerate(self.groups):
                own = self.of_group(index) if group.rule == key.rule else dict.fromkeys(names, 0)
                values: list[Any] = list(map(own.__getitem__, names))
                tensors.append({i: value for i, value in enumerate(values) if _is_on_gpu(value)})
                with torch.no_grad():
                    numbers.extend(0.0 if i in tensors[-1] else v for i, v in enumerate(values))
            if "lr" in names:
                self._rates.append(memoryview(numbers)[names.index("lr") :: len(names)])
            self._packed[key] = Packed(memoryview(numbers).cast("B").cast("q"), tensors)
        return self._packed[key]


@functools.cache
def _combines_elements(rule: Rule) -> bool:
    """Whether the rule reduces over elements, so that flattening or sharding a tensor matters."""
    programs = (trace(rule.for_rank(rank)) for rank in (2, 1, 0, 3, 4, 5))
    return any(each.has_terms or each.reads_grad_norm or each.joins_tensors for each in programs)


@functools.cache
def _reads_grad_norm(rule: Rule) -> bool:
    """Whether any variant does, for parameters with up to five axes."""
    return any(trace(rule.for_rank(rank)).reads_grad_norm for rank in range(6))


@functools.cache
def _joins_tensors(rule: Rule) -> bool:
    return any(trace(rule.for_rank(rank)).joins_tensors for rank in range(6))


def _is_on_gpu(value: Any) -> bool:
    return isinstance(value, Tensor) and not devices.is_host(value.device)


def _is_constant(value: Any) -> bool:
    """Whether `value` cannot change in place."""
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return value is None or isinstance(value, (float, int, str, Number, type, torch.dtype))
