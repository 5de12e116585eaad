"""Writes a checkpoint's groups, and installs its state. docs/checkpoints.md has the format."""

from __future__ import annotations

import numbers
import re
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fusedopt._torch import local
from fusedopt.lang import Rule
from fusedopt.state import plain
from fusedopt.state.spec import StateSpec
from fusedopt.state.types import Group, State, States

FORMAT_VERSION = 1

# These keys go into each group, because wrappers save nothing but "state" and "param_groups".
VERSION_KEY = "fusedopt_format"
RULE_KEY = "fusedopt_rule"
#: With `skip_spikes`, the first group has the recent gradient norms under this key.
WINDOW_KEY = "fusedopt_recent_norms"


def label(group: Group, rule: Rule, options: Container[str], lead: int = 0) -> Group:
    """A group as it is saved, with values that `torch.load(weights_only=True)` accepts.

    `lead` is how far the group's step count is ahead of the largest count of its parameters. With
    the lead, loading can tell whether someone has edited the group's count. The lead is appended to
    the rule's name, as in "adam+3", because torch.distributed.checkpoint would drop a key that only
    some checkpoints have.
    """
    values = {
        key: plain.of(value) if key in options or plain.is_from_config(value) else value
        for key, value in group.items()
    }
    name = f"{rule.name}{lead:+}" if lead else rule.name
    return {**values, VERSION_KEY: FORMAT_VERSION, RULE_KEY: name}


def split_label(label: Any) -> tuple[str, int]:
    """The rule's name and the lead that `label` saved."""
    found = re.fullmatch(r"(.*)([+-]\d+)", str(label))
    return (found[1], int(found[2])) if found else (label, 0)


def checked_count(value: Any, name: str) -> int:
    """A step count as an int. Waits for the device if `value` is in its memory."""
    number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    is_number = isinstance(number, numbers.Real) and not isinstance(number, bool)
    if not (is_number and number >= 0 and number % 1 == 0):
        raise ValueError(f"{name} is {value!r}, but must be a whole number of at least 0")
    return int(number)


def largest_count(group: Group, states: States) -> int | None:
    """The largest count of a group's parameters, or None if none has one. Waits for the device."""
    counts = (states.get(param, {}).get("step") for param in group["params"])
    return max((int(count) for count in counts if count is not None), default=None)


def lead_of(count: int, group: Group, states: States) -> int:
    """How far `count` is ahead of the counts of the group's parameters."""
    largest = largest_count(group, states)
    # Parameters whose state has no count take their group's, so the group is not ahead of them.
    follows = largest is None and (not group["params"] or any(map(states.get, group["params"])))
    return 0 if follows else count - (largest or 0)


class SavedState(NamedTuple):
    """One parameter's state, checked but not yet copied."""

    name: str
    spec: StateSpec
    state: State


def already_held(entries: Sequence[SavedState], states: States) -> list[State]:
    """For each entry, the optimizer's tensors that are also the checkpoint's, and need no copy.

    torch.distributed.checkpoint loads into the tensors of `state_dict()`, and hands them back.
    """
    return [
        {key: own for key, own in states.get(spec.param, {}).items() if _is(saved.get(key), own)}
        for _, spec, saved in entries
    ]


def _is(saved: Any, own: Any) -> bool:
    if not (isinstance(saved, Tensor) and isinstance(own, Tensor)):
        return False
    a, b = local(saved), local(own)
    alike = (a.dtype, a.device, a.is_conj(), a.is_neg()) == (b.dtype, b.device, False, False)
    return saved is own or (alike and a.is_set_to(b))


def check_fits_in_place(entries: Sequence[SavedState], states: States) -> None:
    """Raise unless the checkpoint has the same state keys as the optimizer.

    A CUDA graph holds the state's addresses, so its tensors can be overwritten but not replaced.
    """
    saved_keys = {entry.spec.param: entry.state.keys() for entry in entries}
    own = {p: state.keys() for p, state in states.items() if isinstance(p, Tensor) and state}
    if saved_keys != own:
        raise RuntimeError(
            "a CUDA graph has captured this optimizer's state, and the checkpoint holds other "
            "tensors; load it into a new optimizer and capture again"
        )


def install(
    entries: Sequence[SavedState],
    held: Sequence[State],
    states: States,
    captured: Mapping[Tensor, State] | None,
) -> None:
    for (_, spec, saved), own in zip(entries, held, strict=True):
        state = spec.copy_of(saved, own)
        if captured is not None:
            kept = captured[spec.param].items()
            state |= {key: old.copy_(state[key]) for key, old in kept if isinstance(old, Tensor)}
        states[spec.param] = state
