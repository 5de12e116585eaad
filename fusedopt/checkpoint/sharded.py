"""Lets `torch.distributed.checkpoint` read what a plain `load_state_dict` accepts.

A sharded load starts from the new optimizer's `state_dict()`, and fails if the file lacks any of
its keys. torch's AdamW saves none of fusedopt's, an option may be new in the resumed run, and a
moment that now takes 8 bits may have been saved wider. So this extends torch's load planner. State
dicts of other optimizers pass through it unchanged.
"""

from __future__ import annotations

import enum
import functools
import itertools
from array import array
from collections.abc import Container, Iterable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from fusedopt._torch import (
    before_gathering_state,
    before_planning_load,
    before_spreading_state,
    local,
)
from fusedopt.checkpoint.labels import ALWAYS_SAVED, ONLY_IF_USED, RULE_KEY
from fusedopt.distributed import dtensors
from fusedopt.lang.average import AVERAGE
from fusedopt.lang.extents import ELEMENTS
from fusedopt.state.blocks import keys_of
from fusedopt.state.formats import MASTER_KEYS
from fusedopt.step.history import HISTORY_KEYS, WINDOW_KEY

_GROUPS = "param_groups."
_CODES = keys_of("")[0]


class Absent(enum.Enum):
    """Takes the place of an item that the file lacks, and `load_state_dict` then leaves it out.

    Deleting the item would not do, because torch looks up every key of a flattened state dict.
    """

    ABSENT = "absent from the checkpoint"


def without_absent(items: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in items.items() if value is not Absent.ABSENT}


def state_as_saved(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """A parameter's state under the keys that the file has. See `_ask_for_wide_state`."""
    state = dict(state)
    for name in _eight_bit_names(state):
        codes, exponents = keys_of(name)
        if state.get(exponents) is Absent.ABSENT:
            state[name] = state.pop(codes)
    return without_absent(state)


def _eight_bit_names(keys: Iterable[Any]) -> list[str]:
    return [key.removesuffix(_CODES) for key in map(str, keys) if key.endswith(_CODES)]


@functools.cache
def extend_torch() -> None:
    before_planning_load(_match_keys)
    before_gathering_state(_with_wide_low_bits)
    before_spreading_state(_with_same_keys)


def _match_keys(planner: Any) -> None:
    """The planner has the state dict with one dotted name for each item, and each name's path."""
    wanted, stored = planner.state_dict, planner.metadata.state_dict_metadata
    groups = [name.removesuffix(RULE_KEY) for name in wanted if name.endswith(f".{RULE_KEY}")]
    # A file that has no such group is not this optimizer's, and torch then says what it lacks.
    groups = [group for group in groups if f"{group}lr" in stored]
    states = tuple({f"{group.rpartition(_GROUPS)[0]}state." for group in groups})
    own_groups = set(groups)
    # torch reads only the keys that the new optimizer has, and would lose an option that it lacks.
    for group, key in itertools.product(groups, ONLY_IF_USED):
        if (name := f"{group}{key}") in stored and name not in wanted:
            *outer, last = planner.mappings[f"{group}{RULE_KEY}"]
            wanted[name], planner.mappings[name] = None, (*outer, last.replace(RULE_KEY, key))
    for name in (name for name in stored if name.endswith(f".{AVERAGE}") and name not in wanted):
        if f"{name.removesuffix(AVERAGE)}step" in wanted and name.startswith(states):
            raise ValueError(
                f"the checkpoint has {name}, an average of the weights that this load would lose. "
                "Build the optimizer with ema_decay"
            )
    for name in _eight_bit_names(wanted):
        if name.startswith(states) and name in stored and name not in wanted:
            _ask_for_wide_state(planner, name, stored[name].properties.dtype)
    for name in [name for name in wanted if name not in stored]:
        owner, _, key = name.rpartition(".")
        if f"{owner}." in own_groups:
            is_optional = key not in ("params", *ALWAYS_SAVED)
        else:
            is_optional = name.startswith(states) and _is_optional_state(owner, key, stored)
        if is_optional:
            del wanted[name]
            _put(planner.original_state_dict, planner.mappings[name], Absent.ABSENT)


def _ask_for_wide_state(planner: Any, name: str, dtype: torch.dtype) -> None:
    """Have torch read the state `name` in place of its codes and exponents.

    The values come back under the key of the codes, because torch would drop a new key from a
    flattened state dict. They wait on the host, since the device may only have room for the codes.
    """
    wanted, (codes, exponents) = planner.state_dict, keys_of(name)
    like, _ = wanted.pop(codes), wanted.pop(exponents)
    shard = torch.empty(local(like).shape, dtype=dtype, device="cpu")
    wanted[name] = dtensors.as_state(shard, like, ELEMENTS)
    _put(planner.original_state_dict, planner.mappings[codes], wanted[name])
    _put(planner.original_state_dict, planner.mappings[exponents], Absent.ABSENT)


def _is_optional_state(owner: str, key: str, stored: Container[str]) -> bool:
    if key not in MASTER_KEYS.values():
        # torch's SGD and Muon count no steps, and apex counts them in the group. An average
        # of the weights may be new in the resumed run.
        return key in ("step", AVERAGE)
    if any(f"{owner}.{other}" in stored for other in MASTER_KEYS.values()):
        raise ValueError(
            f"the checkpoint has the other kind of master for {owner}. Build the optimizer with "
            "the master_weights of the saved run, and assign optimizer.master_weights after loading"
        )
    return True


def _put(root: MutableMapping[Any, Any], path: tuple[Any, ...], value: Any) -> None:
    *outer, key = path
    if not outer:
        root[key] = value
        return
    parent: Any = functools.reduce(lambda holder, step: holder[step], outer[:-1], root)
    if outer[-2:-1] == ["state"]:
        # This dict is the optimizer's own, which must stay as it is until it loads.
        parent[outer[-1]] = dict(parent[outer[-1]])
    parent[outer[-1]][key] = value


def _with_wide_low_bits(saved: Any, name: str = "") -> Any:
    """Neither NCCL nor gloo can send int16, so a full state dict has a split master in int32."""
    if type(saved) is dict:
        return {key: _with_wide_low_bits(value, str(key)) for key, value in saved.items()}
    is_master = name.rpartition(".")[2] in MASTER_KEYS.values()
    is_low_bits = is_master and isinstance(saved, Tensor) and saved.dtype == torch.int16
    return saved.int() if is_low_bits else saved


def _with_same_keys(saved: Any) -> Any:
    """torch gives a rank only the keys and list positions that its own state dict already has.

    So every group gets all the optional keys, and the recent norms become a single item. Each
    8-bit state gets the key of its wider form, which takes precedence if the checkpoint fills it.
    Every state also gets the key of an average of the weights.
    """

    def completed(group: Any) -> Any:
        if RULE_KEY not in group:
            return group
        optional = dict.fromkeys((*ONLY_IF_USED, *HISTORY_KEYS), Absent.ABSENT)
        window = {WINDOW_KEY: array("d", group[WINDOW_KEY])} if WINDOW_KEY in group else {}
        return optional | group | window

    if not saved.keys() >= {"state", "param_groups"}:
        return saved
    groups, states = saved["param_groups"], saved["state"]
    if any(RULE_KEY in group for group in groups):
        states = {
            key: dict.fromkeys([*_eight_bit_names(state), AVERAGE], Absent.ABSENT) | state
            for key, state in states.items()
        }
    return {**saved, "state": states, "param_groups": list(map(completed, groups))}
