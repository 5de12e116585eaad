"""Gives each loaded state its step count, wherever the library that saved it keeps that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fusedopt._torch import local
from fusedopt.checkpoint.transfer import SavedState
from fusedopt.schema import Schema
from fusedopt.schema.checks import checked_count
from fusedopt.state.formats import MASTER_KEYS
from fusedopt.state.types import Group


@dataclass
class SavedCounts:
    """The counts of one saved group. The methods get only the states that a step has written."""

    schema: Schema
    #: Whether fusedopt saved the group. `Destination` explains the next field.
    is_ours: bool
    groups_alone: bool
    #: Takes a parameter's name, and the text of a warning with {} in place of that name.
    doubt: Callable[[str, str], None]

    @property
    def _counts_in_group(self) -> bool:
        return self.schema.count is not None and self.schema.count.key == "step"

    def fill(self, entries: Sequence[SavedState], group: Group, is_users_key: bool) -> None:
        """Give a count to each state that has none, and drop a count that the group does not keep.

        `is_users_key` says that the optimizer's present group has a "step". Unless the class put it
        there, it is the user's own, and stays.
        """
        is_users_key = is_users_key and not self._counts_in_group
        is_counted = all("step" in entry.state for entry in entries)
        self._fill(entries, None if is_users_key and is_counted else group.get("step"))
        if not (self._counts_in_group or is_users_key):
            group.pop("step", None)

    def _fill(self, entries: Sequence[SavedState], of_group: Any) -> None:
        # apex counts in the group. DeepSpeed's FusedAdam counts on a group's last parameter, and
        # leaves the integer 0 on the others.
        counts = {entry.name: entry.state.get("step") for entry in entries}
        known = {name: n for name, n in {"its group": of_group, **counts}.items() if n is not None}
        for name, count in known.items():
            checked_count(count, f"the saved step count of {name}")
        uncounted = [entry for entry in entries if counts[entry.name] is None]
        all_uncounted, declared = len(uncounted) == len(entries), self.schema.count
        needs_count = self.is_ours or self.schema.upstream.saves_count
        # These classes count both in the group and in each state. So a state with no count in
        # either place was made by a framework, and not by a step.
        counts_twice = self._counts_in_group and declared and not declared.is_shared
        is_placeholder = self.is_ours and counts_twice
        counted_as_apex_does = all_uncounted and (of_group is not None or is_placeholder)
        if needs_count and not counted_as_apex_does:
            for entry in uncounted:
                self._settle_missing(entry, self._counts_in_group or of_group is not None)
        if self._counts_in_group and all_uncounted:
            # The next step takes the group's count. Megatron loads a checkpoint twice, and the
            # group has the right count only the second time.
            return
        # State with no count anywhere, such as a momentum buffer, has seen its first step.
        shared = int(of_group or max(map(int, known.values()), default=1))
        for entry in entries:
            if (count := entry.state.get("step")) is None or (type(count) is int and count == 0):
                entry.state["step"] = shared

    def _settle_missing(self, entry: SavedState, group_counts: bool) -> None:
        if group_counts:
            self.doubt(
                entry.name, "the saved state of {} lacks 'step', and takes its group's count"
            )
        elif _is_prefilled(entry):
            # Some frameworks fill in the moments themselves, before the first step.
            entry.state["step"] = 0.0
        else:
            raise ValueError(f"the saved state of {entry.name} lacks 'step'")

    def reconcile(self, entries: Sequence[SavedState], group: Group, index: int, lead: int) -> int:
        """Apply an edit of the group's count to the states. Return the count before the edit.

        `labels.label` explains `lead`.
        """
        assert self.schema.count
        key = self.schema.count.key
        states = [entry.state for entry in entries if "step" in entry.state]
        counts = {int(state["step"]) for state in states}
        unedited = max(counts, default=0) + lead
        if group.get(key) is None:
            group.update({key: unedited} if unedited > 0 else {})
            return max(unedited, 0)
        count = group[key] = checked_count(group[key], f"the saved {key!r} of group {index}")
        groups_alone = self.groups_alone and key == "step"
        if not states and (entries or not (self.is_ours and group["params"])):
            return count
        if not (self.is_ours or groups_alone):
            # Another library that counts for each parameter does not keep the group's up to date.
            group[key] = count = max(count, unedited)
            return count
        for state in states:
            if groups_alone and (count != unedited or counts == {count}):
                del state["step"]
            elif count != unedited:
                state["step"] = count
        return unedited


def _is_prefilled(entry: SavedState) -> bool:
    """Whether the state consists of moments that are all zero. Only a step makes a master."""
    if entry.state.keys() & MASTER_KEYS.values():
        return False
    moments = [entry.state[key] for key in entry.spec.rule.state if key in entry.state]
    return bool(moments) and not any(local(moment).any() for moment in moments)
