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
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedopt._torch import local
from fusedopt.checkpoint.labels import (
    ALWAYS_SAVED,
    FORMAT_VERSION,
    HISTORY_KEYS,
    ONLY_IF_USED,
    RULE_KEY,
    SKIPS_KEY,
    VERSION_KEY,
    WINDOW_KEY,
    split_label,
)
from fusedopt.checkpoint.sharded import without_absent
from fusedopt.checkpoint.transfer import SavedState
from fusedopt.lang import Rule
from fusedopt.lang.rule import built_in_rules
from fusedopt.lang.tracer import trace
from fusedopt.state.blocks import keys_of
from fusedopt.state.formats import MASTER_KEYS
from fusedopt.state.spec import StateSpec
from fusedopt.state.types import STORAGE_SETTINGS, Group, Settings, State, parameter_name, summary
from fusedopt.step.counts import checked_count

#: The settings that a group can hold, of which the first three are torch's. A checkpoint has them
#: because it has all of a group's keys, but loading it leaves the optimizer's own in place.
_SETTINGS = ("fused", "capturable", "differentiable", *STORAGE_SETTINGS)


class Expectations(NamedTuple):
    """What an optimizer's class expects of a checkpoint."""

    settings: Settings
    #: The names of the options that the class knows.
    options: Collection[str]
    #: The fixed values of the rule's options for which the class has no argument.
    fixed_options: Mapping[str, Any]
    #: The options that make the class what it is, although a group may change them.
    defining_options: Collection[str]
    #: For each group, the options that the script has asked for.
    requested: Sequence[Group]
    #: Lists the options of another library's group that belong to another algorithm.
    foreign_options: Callable[[Group], list[str]]
    #: Options that the class's upstream may not have saved.
    unsaved_options: Collection[str]
    #: The keys of the state that the class keeps beside its rule's.
    other_state: Collection[str]
    #: The key under which the upstream counts steps in a group, and whether it counts them at all.
    group_count: str | None
    upstream_counts: bool
    #: Whether the class saves the groups' counts only.
    shares_count: bool
    #: Whether the checkpoint pairs other groups with the optimizer's present state. Megatron loads
    #: that way, and then copies the saved tensors into the state, which must have no other key.
    groups_alone: bool
    rule_of: Callable[[Group], Rule]
    #: Translates another library's group and states, in place.
    adopt: Callable[[Group, Sequence[State], Sequence[Tensor]], None]
    #: Validates a group's options, and makes them plain.
    clean: Callable[[Group], None]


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


def read(saved: Mapping[str, Any], groups: Sequence[Group], expected: Expectations) -> Loaded:
    """`saved` must have passed `check_containers`."""
    saved_groups = list(map(without_absent, saved["param_groups"]))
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
    for index, (own, group) in enumerate(zip(groups, saved_groups, strict=True)):
        reader = _GroupReader(index, own, group, any_state, expected, loaded)
        keys = reader.keys_in_own_order(shares_names=not every_name.isdisjoint(saved_names))
        claimed.update(keys)
        reader.read([by_key.get(key) or {} for key in keys])
    for key, value in ((key, value) for key, value in by_key.items() if key not in claimed):
        is_state = isinstance(value, Mapping) and any(
            isinstance(value[name], Tensor) for name in _rule_keys().intersection(value)
        )
        if is_state or (type(key) is int and value):
            raise ValueError(f"the checkpoint has state under {key!r}, which no group lists")
        if type(key) is not int:
            loaded.others[key] = copy.deepcopy(value)
    first = saved_groups[0] if groups else {}
    if expected.settings.skip_spikes:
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
        self,
        index: int,
        own: Group,
        saved: Group,
        any_state: bool,
        expected: Expectations,
        loaded: Loaded,
    ) -> None:
        self._any_state = any_state
        self._index, self._own, self._expected, self._loaded = index, own, expected, loaded
        self._group = dict(saved)
        self._is_ours = RULE_KEY in saved
        self._check_origin()
        if len(saved["params"]) != len(own["params"]):
            raise ValueError(
                f"group {index} has {len(own['params'])} parameters, "
                f"but {len(saved['params'])} in the checkpoint"
            )

    def keys_in_own_order(self, shares_names: bool) -> list[Any]:
        """The key of each parameter's state: by name if any names are shared, else by position."""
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
        own, expected = self._own, self._expected
        names = [parameter_name(own, self._index, i) for i in range(len(own["params"]))]
        for name, state in zip(names, saved_states, strict=True):
            if not isinstance(state, Mapping):
                raise ValueError(f"the saved state of {name} is no dict, but {state!r}")
        states = [
            {key: v for key, v in state.items() if v is not None or key not in _rule_keys()}
            for state in map(without_absent, saved_states)
        ]
        for key in ("params", *HISTORY_KEYS, *_SETTINGS):
            self._group.pop(key, None)
        self._group = copy.deepcopy(self._group)
        if not self._is_ours:
            expected.adopt(self._group, states, own["params"])
        group = self._options()
        rule, entries = expected.rule_of(group), []
        for name, param, state in zip(names, own["params"], states, strict=True):
            if state:
                entries.append(self._entry(name, param, state, rule))
            elif self._any_state and param.requires_grad and rule.for_rank(param.ndim).stored:
                self._doubt(
                    name,
                    "the checkpoint has no state for {}, which will start afresh. That is right "
                    "if it never had a gradient",
                )
        # If the present group has a "step" that this class did not put there, it is the user's own.
        counts_in_group = expected.group_count == "step"
        is_users_key = "step" in own and not counts_in_group
        begun = [entry for entry in entries if self._has_begun(entry)]
        is_counted = all("step" in entry.state for entry in begun)
        self._fill_counts(begun, None if is_users_key and is_counted else group.get("step"))
        if not (counts_in_group or is_users_key):
            group.pop("step", None)
        if expected.group_count:
            self._loaded.unedited_counts.append(self._reconcile(group, expected.group_count, begun))
        self._loaded.entries += entries
        self._loaded.groups.append(group)

    def _doubt(self, name: str, text: str) -> None:
        self._loaded.doubts[text].append(name)

    def _check_origin(self) -> None:
        group, expected, rule = self._group, self._expected, self._expected.rule_of(self._own)
        version = group.pop(VERSION_KEY, FORMAT_VERSION)
        name, self._lead = split_label(group.pop(RULE_KEY, rule.name))
        if version != FORMAT_VERSION:
            raise ValueError(
                f"the checkpoint has format {version!r}, and this fusedopt reads format "
                f"{FORMAT_VERSION}; upgrade fusedopt"
            )
        origins = [] if name == rule.name else [repr(name)]
        # A user may strip the options from a checkpoint in order to keep the present ones.
        if not self._is_ours and group.keys() - {"params", "param_names", "lr", "step"}:
            foreign = [key for key in expected.foreign_options(group) if key not in self._own]
            if not self._any_state:
                # The checkpoint has no state keys to identify its algorithm, so its options must do
                # that.
                foreign += sorted(ALWAYS_SAVED.intersection(group) - self._own.keys())
            needed = ALWAYS_SAVED.intersection(expected.options, self._own)
            absent = sorted(needed.difference(group, expected.unsaved_options))
            origins += [f"an optimizer with the option {key}" for key in foreign]
            origins += [f"an optimizer without the option {key}" for key in absent]
        if origins:
            first = parameter_name(group, self._index, 0)
            raise ValueError(f"{first} was saved by {origins[0]}, not by {rule.name!r}")

    def _options(self) -> Group:
        """The group to install. An option that the checkpoint lacks keeps its present value."""
        own, saved, expected = self._own, self._group, self._expected
        title = f"group {self._index}"
        kept = (*expected.options, *_SETTINGS, "param_names", "params")
        group = {key: own[key] for key in kept if key in own} | saved
        self._restore_what_the_script_chose(group)
        try:
            expected.clean(group)
        except (TypeError, ValueError) as error:
            raise type(error)(f"in {title} of the checkpoint, {error}") from None
        # Classes that share a rule offer different options, so an option is only missing from a
        # checkpoint that this very class may have saved.
        usual = [key for key in expected.options if key not in ONLY_IF_USED]
        same_class = self._is_ours and all(key in own for key in usual if key in saved)
        for key in (key for key in usual if key in own and key not in saved):
            if same_class:
                lack = f"{{}} of the checkpoint lacks {key!r}, which keeps its present value"
                self._doubt(title, lack)
        return group

    def _restore_what_the_script_chose(self, group: Group) -> None:
        """No checkpoint overrules the class's algorithm, or the clipping that was asked for."""
        own, expected = self._own, self._expected
        chosen = {key: own.get(key, fixed) for key, fixed in expected.fixed_options.items()}
        chosen |= expected.requested[self._index]
        for key, value in chosen.items():
            saved = group.pop(key, value)
            if saved != value and (_is_on(saved) or _is_on(value)):
                self._doubt(
                    f"group {self._index}",
                    f"{{}} of the checkpoint has {key}={saved!r}, but the run goes on with this "
                    f"optimizer's {value!r}",
                )
        group |= {key: own[key] for key in (*chosen, *expected.defining_options) if key in own}

    def _entry(self, name: str, param: Tensor, state: State, rule: Rule) -> SavedState:
        variants, rule = _variants(rule, param.ndim), rule.for_rank(param.ndim)
        widest = max(variants, key=lambda variant: len(variant.stored))
        settings = self._expected.settings.of_group(self._own)
        checked = StateSpec.of(param, param.dtype, widest, settings)
        # Variants may differ in which state is narrow. The present variant's formats then count,
        # because a needless conversion would round the values or take more memory.
        may_differ = settings.state_dtype == "8bit" or widest.needs_fp32 != rule.needs_fp32
        spec = StateSpec.of(param, param.dtype, rule, settings) if may_differ else checked
        _settle_low_bits(state, settings, name)
        entry, present = SavedState(name, spec, state), checked.names_in(state)
        own_keys = {"step", *MASTER_KEYS.values(), *widest.stored, *self._expected.other_state}
        strangers = set() if self._is_ours else present - own_keys
        # An option such as momentum may have been switched on just before the checkpoint.
        always = set.intersection(*map(_keys_read, variants)) if self._has_begun(entry) else set()
        for verb, keys in (("has", strangers & _rule_keys()), ("lacks", always - present)):
            if keys:
                is_8bit = any("state1" in str(key) or "__bnb" in str(key) for key in state)
                raise ValueError(
                    f"the saved state of {name} is not that of {rule.name!r}: "
                    f"it {verb} {sorted(keys)}"
                    + "; fusedopt.compat.bitsandbytes reads that library's checkpoints"
                    * is_8bit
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
        written_by_a_step = _rule_keys().union(["step"], entry.spec.rule.stored)
        if entry.spec.rule.stored:
            # A user may set a master before the first step, which would have added the rest.
            written_by_a_step -= set(MASTER_KEYS.values())
        return not (
            self._is_ours and written_by_a_step.isdisjoint(entry.spec.names_in(entry.state))
        )

    def _fill_counts(self, entries: Sequence[SavedState], of_group: Any) -> None:
        """Give a count to each parameter that has state and none of its own.

        apex counts in the group. DeepSpeed's FusedAdam counts on a group's last parameter, and
        leaves the integer 0 on the others.
        """
        counts = {entry.name: entry.state.get("step") for entry in entries}
        known = {name: n for name, n in {"its group": of_group, **counts}.items() if n is not None}
        for name, count in known.items():
            checked_count(count, f"the saved step count of {name}")
        uncounted = [entry for entry in entries if counts[entry.name] is None]
        all_uncounted, expected = len(uncounted) == len(entries), self._expected
        counts_in_group = expected.group_count == "step"
        needs_count = self._is_ours or expected.upstream_counts
        # These classes count both in the group and in each state. So a state with no count in
        # either place was made by a framework, and not by a step.
        is_placeholder = self._is_ours and counts_in_group and not expected.shares_count
        counted_as_apex_does = all_uncounted and (of_group is not None or is_placeholder)
        if needs_count and not counted_as_apex_does:
            for entry in uncounted:
                self._settle_missing_count(entry, counts_in_group or of_group is not None)
        if counts_in_group and all_uncounted:
            # The next step takes the group's count. Megatron loads a checkpoint twice, and the
            # group has the right count only the second time.
            return
        # State with no count anywhere, such as a momentum buffer, has seen its first step.
        shared = int(of_group or max(map(int, known.values()), default=1))
        for entry in entries:
            if (count := entry.state.get("step")) is None or (type(count) is int and count == 0):
                entry.state["step"] = shared

    def _reconcile(self, group: Group, key: str, entries: Sequence[SavedState]) -> int:
        """Apply an edit of the group's count to the states. Return the count before the edit."""
        states = [entry.state for entry in entries if "step" in entry.state]
        counts = {int(state["step"]) for state in states}
        unedited = max(counts, default=0) + self._lead
        if group.get(key) is None:
            group.update({key: unedited} if unedited > 0 else {})
            return max(unedited, 0)
        count = group[key] = checked_count(group[key], f"the saved {key!r} of group {self._index}")
        groups_alone = self._expected.groups_alone and key == "step"
        if not states and (entries or not (self._is_ours and group["params"])):
            return count
        if not (self._is_ours or groups_alone):
            # Another library that counts for each parameter does not keep the group's up to date.
            group[key] = count = max(count, unedited)
            return count
        for state in states:
            if groups_alone and (count != unedited or counts == {count}):
                del state["step"]
            elif count != unedited:
                state["step"] = count
        return unedited

    def _settle_missing_count(self, entry: SavedState, group_counts: bool) -> None:
        if group_counts:
            self._doubt(
                entry.name, "the saved state of {} lacks 'step', and takes its group's count"
            )
        elif _is_prefilled(entry):
            # Some frameworks fill in the moments themselves, before the first step.
            entry.state["step"] = 0.0
        else:
            raise ValueError(f"the saved state of {entry.name} lacks 'step'")


def _is_on(value: Any) -> bool:
    return bool(value) and value != math.inf


def _is_prefilled(entry: SavedState) -> bool:
    """Whether the state consists of moments that are all zero. Only a step makes a master."""
    if entry.state.keys() & MASTER_KEYS.values():
        return False
    moments = [entry.state[key] for key in entry.spec.rule.state if key in entry.state]
    return bool(moments) and not any(local(moment).any() for moment in moments)


@functools.cache
def _variants(rule: Rule, rank: int) -> list[Rule]:
    """A checkpoint may hold the state of any variant, since options such as momentum can change."""
    return [each for each in rule.variants([rank]) if each.name == rule.for_rank(rank).name]


def _keys_read(rule: Rule) -> set[str]:
    """The keys of the state that the rule reads, so without scalars that it only reports."""
    return {*rule.state, *rule.line_state, *trace(rule).scalars_read}


@functools.cache
def _rule_keys() -> frozenset[str]:
    """The state keys of all built-in rules. They show which algorithm saved a state."""
    variants = (variant for rule in built_in_rules() for variant in rule.variants())
    keys = ([*v.stored, *(key for n in v.narrowable for key in keys_of(n))] for v in variants)
    return frozenset(MASTER_KEYS.values()).union(*keys)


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
