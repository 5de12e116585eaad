"""Reads a checkpoint without changing anything, and decides whether it continues the same run.

A checkpoint that no real run could have saved is an error. One that a real run could have saved,
but that might equally be damaged, gets a warning.
"""

from __future__ import annotations

import copy
import functools
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedopt.checkpoint import foreign
from fusedopt.checkpoint.counts import SavedCounts
from fusedopt.checkpoint.labels import (
    FORMAT_VERSION,
    ONLY_IF_USED,
    RULE_KEY,
    VERSION_KEY,
    split_label,
)
from fusedopt.checkpoint.sharded import state_as_saved, without_absent
from fusedopt.checkpoint.transfer import SavedState
from fusedopt.lang import Rule
from fusedopt.lang.tracer import trace
from fusedopt.schema import ForeignGroup, Schema
from fusedopt.schema.checks import checked_count
from fusedopt.state.formats import MASTER_KEYS
from fusedopt.state.spec import StateSpec
from fusedopt.state.types import STORAGE_SETTINGS, Group, Settings, State, parameter_name, summary
from fusedopt.step import shared_scalars
from fusedopt.step.history import HISTORY_KEYS, SKIPS_KEY, WINDOW_KEY

#: The settings that a group can hold, of which the first three are torch's. A checkpoint has them
#: because it has all of a group's keys, but loading it leaves the optimizer's own in place.
_SETTINGS = ("fused", "capturable", "differentiable", *STORAGE_SETTINGS)


class Destination(NamedTuple):
    """The optimizer into which a checkpoint is to be loaded."""

    groups: Sequence[Group]
    defaults: Group
    schema: Schema
    settings: Settings
    #: For each group, the options that the script has asked for.
    requested: Sequence[Group]
    #: Whether the checkpoint pairs other groups with the optimizer's present state. Megatron loads
    #: that way, and then copies the saved tensors into the state, which must have no other key.
    groups_alone: bool


@dataclass
class Loaded:
    groups: list[Group] = field(default_factory=list)
    entries: list[SavedState] = field(default_factory=list)
    #: If the groups count steps, what each had counted before anyone edited the checkpoint.
    unedited_counts: list[int] = field(default_factory=list)
    #: What a wrapper keeps in the state under a key that is no parameter.
    others: dict[Any, Any] = field(default_factory=dict)
    #: The norms that `skip_spikes` compares with, oldest first.
    window: list[float] = field(default_factory=list)
    skipped_steps: int = 0
    #: The warnings to give. Each text has {} in place of a name, and maps to the names of the
    #: parameters or groups that it concerns.
    doubts: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def warnings(self) -> list[str]:
        return [doubt.replace("{}", summary(names), 1) for doubt, names in self.doubts.items()]


def read(saved: Mapping[str, Any], into: Destination) -> Loaded:
    """`saved` must have passed `check_containers`."""
    groups, saved_groups = into.groups, list(map(without_absent, saved["param_groups"]))
    if len(saved_groups) != len(groups):
        raise ValueError(
            f"the optimizer has {len(groups)} groups, but the checkpoint has {len(saved_groups)}"
        )
    by_key = {_key(key): state for key, state in saved["state"].items()}
    if len(by_key) != len(saved["state"]):
        raise ValueError("the checkpoint has two states for one index, such as 0 and '0'")
    loaded, claimed = Loaded(), set[Any]()
    every_name = {_unwrapped(name) for group in groups for name in group.get("param_names", ())}
    saved_names = {_unwrapped(name) for group in saved_groups for name in _names_in(group)}
    any_state = any(isinstance(state, Mapping) and state for state in by_key.values())
    for index, group in enumerate(saved_groups):
        reader = _GroupReader(index, group, any_state, into, loaded)
        keys = reader.keys_in_own_order(shares_names=not every_name.isdisjoint(saved_names))
        claimed.update(keys)
        reader.read([by_key.get(key) or {} for key in keys])
    for key, value in ((key, value) for key, value in by_key.items() if key not in claimed):
        is_state = isinstance(value, Mapping) and any(
            isinstance(value[name], Tensor) for name in foreign.STATE_KEYS.intersection(value)
        )
        if is_state or (type(key) is int and value):
            raise ValueError(f"the checkpoint has state under {key!r}, which no group lists")
        if type(key) is not int:
            loaded.others[key] = copy.deepcopy(value)
    first = saved_groups[0] if groups else {}
    if into.settings.skip_spikes:
        loaded.window = _window(first.get(WINDOW_KEY, []))
    loaded.skipped_steps = checked_count(first.get(SKIPS_KEY, 0), f"the saved {SKIPS_KEY!r}")
    return loaded


def check_containers(saved: Mapping[str, Any]) -> None:
    if absent := sorted({"state", "param_groups"} - saved.keys()):
        raise ValueError(f"the checkpoint lacks {absent}: it is not an optimizer's state dict")
    if not isinstance(saved["state"], Mapping):
        raise ValueError(f"the checkpoint's 'state' is no dict, but {saved['state']!r}")
    if not isinstance(groups := saved["param_groups"], list | tuple):
        raise ValueError(f"the checkpoint's 'param_groups' is no list, but {groups!r}")
    for index, group in enumerate(groups):
        if not isinstance(group, Mapping):
            raise ValueError(f"group {index} of the checkpoint is no dict, but {group!r}")
        if "params" not in group:
            raise ValueError(f"group {index} of the checkpoint lacks 'params'")
        for key, kinds in (("params", Hashable), ("param_names", str)):
            items = without_absent(group).get(key, ())
            if not (isinstance(items, Sequence) and all(isinstance(i, kinds) for i in items)):
                raise ValueError(f"{key!r} of group {index} of the checkpoint is {items!r}")


def _names_in(group: Group) -> Sequence[str]:
    """torch.distributed.checkpoint puts names in place of the indices, in the present order."""
    return list(group["params"] if _has_names_as_keys(group) else group.get("param_names", ()))


def _has_names_as_keys(group: Group) -> bool:
    return all(isinstance(_key(key), str) for key in group["params"])


def _window(norms: Any) -> list[float]:
    is_list = isinstance(norms, list | tuple | array) and all(
        type(n) in (float, int) for n in norms
    )
    if not (is_list and all(0 <= norm < math.inf for norm in norms)):
        raise ValueError(f"the checkpoint's {WINDOW_KEY!r} is no list of norms, but {norms!r}")
    return list(norms)


def _key(key: Any) -> Any:
    """JSON turns the indices of the state into strings."""
    return int(key) if isinstance(key, str) and key.isdecimal() else key


def _unwrapped(name: str) -> str:
    """A parameter's name without what DDP, torch.compile, FSDP and activation checkpoints add."""
    return re.sub(r"(?<![^.])(module|_orig_mod|_\w+_wrapped_module)\.", "", name)


class _GroupReader:
    def __init__(
        self, index: int, saved: Group, any_state: bool, into: Destination, loaded: Loaded
    ) -> None:
        self._index, self._any_state, self._into, self._loaded = index, any_state, into, loaded
        self._own = own = into.groups[index]
        self._schema, self._settings = into.schema, into.settings.of_group(own)
        self._group = dict(saved)
        self._is_ours = RULE_KEY in saved
        self._check_origin()
        if len(saved["params"]) != len(own["params"]):
            raise ValueError(
                f"group {index} has {len(own['params'])} parameters, "
                f"but {len(saved['params'])} in the checkpoint"
            )

    def keys_in_own_order(self, shares_names: bool) -> list[Any]:
        """The key of each parameter's state: by name if any names are shared, else in order."""
        keys = list(map(_key, self._group["params"]))
        own, names = self._own.get("param_names"), _names_in(self._group)
        if own and _has_names_as_keys(self._group):
            self._group.pop("param_names", None)
        if not (own and names):
            return keys
        own, names = list(map(_unwrapped, own)), list(map(_unwrapped, names))
        if names == own:
            return keys
        if len(set(own)) == len(own) and sorted(names) == sorted(own):
            self._group.pop("param_names", None)
            return list(map(dict(zip(names, keys, strict=True)).__getitem__, own))
        for name, other in zip(own, names, strict=False):
            if other != name and shares_names:
                raise ValueError(
                    f"group {self._index} has parameter {name!r} where the checkpoint's "
                    f"param_names have {other!r}; build the groups as the saved run did. If it "
                    "was only renamed, rename it in the checkpoint too"
                )
        return keys

    def read(self, saved_states: Sequence[Any]) -> None:
        own, schema = self._own, self._schema
        names = [parameter_name(own, self._index, i) for i in range(len(own["params"]))]
        for name, state in zip(names, saved_states, strict=True):
            if not isinstance(state, Mapping):
                raise ValueError(f"the saved state of {name} is no dict, but {state!r}")
        states = [
            {key: v for key, v in state.items() if v is not None or key not in foreign.STATE_KEYS}
            for state in map(state_as_saved, saved_states)
        ]
        for key in ("params", *HISTORY_KEYS, *_SETTINGS):
            self._group.pop(key, None)
        self._group = copy.deepcopy(self._group)
        if not self._is_ours:
            schema.upstream.adopt(ForeignGroup(self._group, states, own["params"], self._spec_of))
            schema.rename_keys(self._group, self._into.defaults)
        group = self._options()
        rule, entries = schema.rule_of(group), []
        for name, param, state in zip(names, own["params"], states, strict=True):
            if state:
                entries.append(self._entry(name, param, state, rule))
            elif self._any_state and param.requires_grad and rule.for_rank(param.ndim).stored:
                self._doubt(
                    name,
                    "the checkpoint has no state for {}, which will start afresh. That is right "
                    "if it never had a gradient",
                )
        begun = [entry for entry in entries if self._has_begun(entry)]
        counts = SavedCounts(schema, self._is_ours, self._into.groups_alone, self._doubt)
        counts.fill(begun, group, is_users_key="step" in own)
        if schema.count:
            self._loaded.unedited_counts.append(
                counts.reconcile(begun, group, self._index, self._lead)
            )
        self._loaded.entries += entries
        self._loaded.groups.append(group)

    def _doubt(self, name: str, text: str) -> None:
        self._loaded.doubts[text].append(name)

    def _spec_of(self, param: Tensor) -> StateSpec:
        rule = self._schema.rule_of(self._own | self._group)
        return StateSpec.of(param, param.dtype, rule, self._settings)

    def _check_origin(self) -> None:
        group, rule = self._group, self._schema.rule_of(self._own)
        version = group.pop(VERSION_KEY, FORMAT_VERSION)
        name, self._lead = split_label(group.pop(RULE_KEY, rule.name))
        if version != FORMAT_VERSION:
            raise ValueError(
                f"the checkpoint has format {version!r}, and this fusedopt reads format "
                f"{FORMAT_VERSION}; upgrade fusedopt"
            )
        origins = [] if name == rule.name else [repr(name)]
        if not self._is_ours:
            origins += foreign.signs_of_another_algorithm(
                group, self._own, self._schema, self._any_state
            )
        if origins:
            first = parameter_name(group, self._index, 0)
            raise ValueError(f"{first} was saved by {origins[0]}, not by {rule.name!r}")

    def _options(self) -> Group:
        """The group to install. An option that the checkpoint lacks keeps its present value."""
        own, saved, schema = self._own, self._group, self._schema
        title = f"group {self._index}"
        shared = schema.rule_of(own).shared_scalars
        kept = (*schema.options, *shared, *_SETTINGS, "param_names", "params")
        group = {key: own[key] for key in kept if key in own} | saved
        self._restore_what_the_script_chose(group)
        try:
            schema.check_new(group)
            for key in saved.keys() & shared:
                shared_scalars.check(key, saved[key])
        except (TypeError, ValueError) as error:
            raise type(error)(f"in {title} of the checkpoint, {error}") from None
        # Classes that share a rule offer different options, so an option is only missing from a
        # checkpoint that this very class may have saved.
        usual = [key for key in schema.options if key not in ONLY_IF_USED]
        same_class = self._is_ours and all(key in own for key in usual if key in saved)
        for key in (key for key in (*usual, *shared) if key in own and key not in saved):
            if same_class:
                lack = f"{{}} of the checkpoint lacks {key!r}, which keeps its present value"
                self._doubt(title, lack)
        return group

    def _restore_what_the_script_chose(self, group: Group) -> None:
        """No checkpoint overrules the class's algorithm, or the clipping that was asked for."""
        own, unoffered = self._own, self._schema.unoffered(self._into.defaults)
        chosen = {key: own.get(key, fixed) for key, fixed in unoffered.items()}
        chosen |= self._into.requested[self._index]
        for key, value in chosen.items():
            saved = group.pop(key, value)
            if saved != value and (_is_on(saved) or _is_on(value)):
                self._doubt(
                    f"group {self._index}",
                    f"{{}} of the checkpoint has {key}={saved!r}, but the run goes on with this "
                    f"optimizer's {value!r}",
                )
        group |= {key: own[key] for key in (*chosen, *self._schema.defining) if key in own}

    def _entry(self, name: str, param: Tensor, state: State, rule: Rule) -> SavedState:
        variants, rule = _variants(rule, param.ndim), rule.for_rank(param.ndim)
        widest = max(variants, key=lambda variant: len(variant.stored))
        settings = self._settings.of_param(param)
        checked = StateSpec.of(param, param.dtype, widest, settings)
        # Variants may differ in which state is narrow. The present variant's formats then count,
        # because a needless conversion would round the values or take more memory.
        may_differ = settings.state_dtype == "8bit" or widest.needs_fp32 != rule.needs_fp32
        spec = StateSpec.of(param, param.dtype, rule, settings) if may_differ else checked
        _settle_low_bits(state, settings, name)
        entry, present = SavedState(name, spec, state), checked.names_in(state)
        own_keys = {"step", *MASTER_KEYS.values(), *widest.stored, *self._schema.other_state}
        strangers = set() if self._is_ours else present - own_keys
        # An option such as momentum may have been switched on just before the checkpoint.
        always = set.intersection(*map(_keys_read, variants)) if self._has_begun(entry) else set()
        for verb, keys in (("has", strangers & foreign.STATE_KEYS), ("lacks", always - present)):
            if keys:
                raise ValueError(
                    f"the saved state of {name} is not that of {rule.name!r}: "
                    f"it {verb} {sorted(keys)}{foreign.hint(state)}"
                )
        masters = state.keys() & MASTER_KEYS.values()
        if len(masters) > 1:
            raise ValueError(f"the saved state of {name} has two masters: {sorted(masters)}")
        checked.checked_copy(state, name)
        spec.check_shards(name)
        for key in sorted(strangers, key=str):
            self._doubt(name, f"the saved state of {{}} has {key!r}, which is kept but not used")
        if not self._has_begun(entry):
            return entry
        for key in sorted(_keys_read(rule) - present):
            self._doubt(name, f"the saved state of {{}} lacks {key!r}, which will start afresh")
        if self._is_ours and spec.format.master and not masters:
            self._doubt(
                name,
                f"the saved state of {{}} lacks {spec.format.master_key!r}, so the "
                "master will start from the 16-bit weight",
            )
        return entry

    def _has_begun(self, entry: SavedState) -> bool:
        """Whether a step has written this state.

        fusedopt may have saved a state that holds only a wrapper's keys, before any step. Another
        library's state always counts as written.
        """
        written_by_a_step = foreign.STATE_KEYS.union(["step"], entry.spec.rule.stored)
        if entry.spec.rule.stored:
            # A user may set a master before the first step, which would have added the rest.
            written_by_a_step -= set(MASTER_KEYS.values())
        return not (
            self._is_ours and written_by_a_step.isdisjoint(entry.spec.names_in(entry.state))
        )


def _is_on(value: Any) -> bool:
    return bool(value) and value != math.inf


@functools.cache
def _variants(rule: Rule, rank: int) -> list[Rule]:
    """A checkpoint may hold the state of any variant, since options such as momentum can change."""
    return [each for each in rule.variants([rank]) if each.name == rule.for_rank(rank).name]


def _keys_read(rule: Rule) -> set[str]:
    """The keys of the state that the rule reads, so without scalars that it only reports."""
    return {*rule.state, *rule.line_state, *trace(rule).scalars_read}


def _settle_low_bits(state: State, settings: Settings, name: str) -> None:
    """Give the low bits of a split master their dtype, and the key that this optimizer uses."""
    whole, split = MASTER_KEYS.values()
    for key in (key for key in (whole, split) if isinstance(state.get(key), Tensor)):
        # A full state dict has them in int32.
        if state[key].dtype == torch.int32:
            state[key] = state[key].to(torch.int16)
        # torch's optimizers cast them to the weight's dtype as they load, which ruins them.
        if key == split and state[key].dtype == torch.bfloat16:
            del state[key]
        elif key == split and state[key].dtype != torch.int16:
            raise ValueError(f"the saved {key!r} of {name} is {state[key].dtype}, and not int16")
    # TransformerEngine keeps the low bits under the name of a whole master.
    old, new = (split, whole) if settings.remainders else (whole, split)
    if isinstance(state.get(old), Tensor) and state[old].dtype == torch.int16 and new not in state:
        state[new] = state.pop(old)
