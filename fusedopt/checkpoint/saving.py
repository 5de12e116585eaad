"""Completes the groups of torch's `state_dict`. docs/checkpoint-format.md has the format."""

from __future__ import annotations

import torch
from torch.optim import Optimizer

from fusedopt.checkpoint import labels
from fusedopt.schema import Schema, checks
from fusedopt.state.types import Group, Settings, States
from fusedopt.step.counts import GroupCounts, largest_count, tensor_count
from fusedopt.step.history import HISTORY_KEYS, SKIPS_KEY, WINDOW_KEY, StepHistory
from fusedopt.step.runner import Runner


def complete(
    saved: list[Group], optimizer: Optimizer, schema: Schema, settings: Settings, runner: Runner
) -> None:
    """`saved` has torch's copy of each group. Waits for the device."""
    for index, (copy, group) in enumerate(zip(saved, optimizer.param_groups, strict=True)):
        schema.rename_keys(copy, optimizer.defaults)
        lead = _add_count(copy, index, optimizer, runner.counts) if runner.counts else 0
        for key in HISTORY_KEYS:
            copy.pop(key, None)
            group.pop(key, None)
        if index == 0 and runner.history:
            copy |= (history := _history(runner.history, settings))
            # torch.distributed.checkpoint rebuilds a flattened checkpoint from the live keys.
            group |= history
        saved[index] = labels.label(copy, schema.rule_of(copy), schema.options, lead)


def _add_count(saved: Group, index: int, optimizer: Optimizer, counts: GroupCounts) -> int:
    """Give a saved group its step count, and return the lead that `labels.label` explains."""
    key, known = counts.key, counts.last_known(index, optimizer.param_groups)
    # A script that has deleted the count has set it to 0.
    if key in saved or known or counts.is_shared or counts.is_tensor:
        saved[key] = checks.checked_count(saved.get(key, 0), f"{key!r} of group {index}")
    if counts.is_tensor:
        saved[key] = tensor_count(saved[key], torch.device("cpu"))
    # The parameters' own counts are not saved beside a shared one.
    return 0 if counts.is_shared else _lead(known, optimizer.param_groups[index], optimizer.state)


def _lead(count: int, group: Group, states: States) -> int:
    """How far `count` is ahead of the counts of the group's parameters."""
    largest = largest_count(group, states)
    # Parameters whose state has no count take their group's, so the group is not ahead of them.
    follows = largest is None and (not group["params"] or any(map(states.get, group["params"])))
    return 0 if follows else count - (largest or 0)


def _history(history: StepHistory, settings: Settings) -> Group:
    saved, skipped = Group(), int(history.skipped())
    if skipped or settings.skip_nonfinite or settings.skip_spikes:
        saved[SKIPS_KEY] = skipped
    if settings.skip_spikes:
        saved[WINDOW_KEY] = history.window()
    return saved
