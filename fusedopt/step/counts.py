"""The step count that apex, Adan and schedulefree keep in each group.

Kernels read each parameter's own count. The group's count is the number of steps that were taken
and not skipped, and it is there for scripts, which may read it or write it. A step notices a write
by comparing the count with what the last step left. docs/optimizers.md has the user's view.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedopt import devices
from fusedopt._torch import add_to_each, local, version
from fusedopt.schema import GroupCount, checks
from fusedopt.state.types import Group, Settings, States
from fusedopt.step.deferred import DeferredCount

#: `last_known` gives this if a write has destroyed the old count. It differs from every real count.
_LOST = -1


@dataclass
class _Record:
    """A group's count as the optimizer left it. None means that the group had none."""

    group: Group
    count: Any = None
    #: Whether the parameters must take the group's count, even if it equals `count`.
    is_written: bool = False
    #: For a tensor, something that changes when the tensor is written in place.
    stamp: Any = None

    def is_current(self, value: Any) -> bool:
        if self.is_written:
            return False
        if isinstance(self.count, Tensor):
            return value is self.count and _stamp(value) == self.stamp
        return value is self.count or (type(value) is int and value == (self.count or 0))


class GroupCounts:
    """Keeps `group[key]` for one optimizer."""

    def __init__(self, declared: GroupCount) -> None:
        self.key, self.is_shared, self.is_tensor = declared
        self._records: list[_Record] = []
        #: By id, the groups whose count was written before this step, each with that count.
        self._written: dict[int, int] = {}
        #: Whether a CUDA graph advances the counts, which must then stay in the same tensors.
        self._captured = False

    def start_newest_group(self, groups: Sequence[Group], count: int) -> None:
        """Give the group that was just added a tensor with its first count."""
        record = self._record_of(len(groups) - 1, groups)
        self._set(record, tensor_count(count, _device_of(record.group)))

    def before_step(self, groups: Sequence[Group], states: States) -> None:
        """If a script has written a group's count, copy that count to the group's parameters.

        Calling this twice before one step is harmless.
        """
        self._written = {}
        for index, group in enumerate(groups):
            record = self._record_of(index, groups)
            if record.is_current(value := group.get(self.key)):
                continue
            if group["params"] and devices.is_capturing(local(group["params"][0]).device):
                raise RuntimeError(
                    f"the count of group {index} was written just before a CUDA graph's capture, "
                    "and every replay would write it again; take one ordinary step first"
                )
            count = checks.checked_count(
                0 if value is None else value, f"{self.key!r} of group {index}"
            )
            # A framework that restores both the state and the groups has not changed the count.
            if record.is_written or count != (largest_count(group, states) or 0):
                self._written[id(group)] = count
        for index, group in enumerate(groups):
            if id(group) in self._written:
                # The parameters now have the written count. If this step fails and the script
                # writes the old count back, that must be noticed as a write too.
                self._record_of(index, groups).is_written = True
                _set_counts(group, states, self._written[id(group)])

    def starting_count(self, group: Group) -> Any:
        """The count that the group imposes on a parameter that has none. Otherwise None."""
        return self._written.get(id(group), group.get(self.key) if self.is_shared else None)

    def assignments(
        self, groups: Sequence[Group], settings: Settings
    ) -> list[tuple[Any, str, int]]:
        """The `StepContext.assignments` that count one step, or none if that takes `advance`."""
        if self._in_tensors(settings) or len(groups) != len(self._records):
            return []
        found: list[tuple[Any, str, int]] = []
        for group, record in zip(groups, self._records, strict=True):
            if group["params"] or self.is_shared:
                count = group.get(self.key)
                is_current = record.group is group and count is record.count
                if type(count) is not int or record.is_written or not is_current:
                    return []
                count += 1
                found += (group, self.key, count), (vars(record), "count", count)
        return found

    def advance(self, groups: Sequence[Group], skipped: Tensor | None, settings: Settings) -> None:
        """Count one step, unless the 0-d flag `skipped` is set. This never waits for a GPU."""
        taken, in_tensors = _Increment(skipped), []
        for index, group in enumerate(groups):
            if not (group["params"] or self.is_shared):
                continue
            record, count = self._record_of(index, groups), group.get(self.key)
            if not record.is_current(count) or count is None:
                count = 0 if count is None else int(count)
            if self._in_tensors(settings):
                count = self._tensor_with(count, record)
                self._captured |= devices.is_capturing(count.device)
            if isinstance(count, Tensor):
                in_tensors.append((record, count))
            else:
                self._set(record, taken.added_to(count))
        if in_tensors:
            taken.add_to([count for _, count in in_tensors])
            for record, count in in_tensors:
                self._set(record, count)

    def last_known(self, index: int, groups: Sequence[Group]) -> int:
        """The count that a group had before any write since the last step. Waits for the device."""
        record = self._record_of(index, groups)
        was_tensor = isinstance(record.count, Tensor)
        if record.is_written or (was_tensor and _stamp(record.count) != record.stamp):
            return _LOST
        return 0 if record.count is None else int(record.count)

    def restore(
        self, groups: Sequence[Group], last_known: Sequence[int], settings: Settings
    ) -> None:
        """Track the groups of a loaded checkpoint.

        A group whose count differs from its `last_known` count is treated as written by the user.
        """
        old, as_tensor = self._records if self._captured else [], self._in_tensors(settings)
        self._records = [_Record(group) for group in groups]
        for index, (record, known) in enumerate(zip(self._records, last_known, strict=True)):
            count = record.group.get(self.key)
            is_written = int(count or 0) != known
            if count is not None:
                record.count = old[index].count if index < len(old) else None
                self._set(record, self._tensor_with(int(count), record) if as_tensor else count)
            record.is_written = is_written

    def take_over(
        self, groups: Sequence[Group], last_known: Sequence[int] | None, settings: Settings
    ) -> None:
        """Track the groups of a copied optimizer, whose next step must treat a write alike.

        The pickles of earlier releases have no `last_known` counts.
        """
        last_known = last_known or [int(group.get(self.key, 0)) for group in groups]
        self.restore(groups, last_known, settings)
        for record, known in zip(self._records, last_known, strict=True):
            if record.is_written and known != _LOST:
                record.count, record.is_written = known, False

    def _in_tensors(self, settings: Settings) -> bool:
        """Whether each count is a tensor beside its parameters, which a CUDA graph can advance."""
        return self.is_tensor or bool(settings.capturable)

    def _record_of(self, index: int, groups: Sequence[Group]) -> _Record:
        group, records = groups[index], self._records
        if index < len(records) and records[index].group is group:
            return records[index]
        # DeepSpeed's ZeRO steps one group at a time, by swapping the list of groups.
        for record in records:
            if record.group is group:
                return record
        # Megatron's CPU offload replaces every group by a copy before each step.
        if index < len(records) and not any(records[index].group is other for other in groups):
            records[index].group = group
            return records[index]
        records.append(_Record(group))
        return records[-1]

    def _set(self, record: _Record, count: Any) -> None:
        record.group[self.key] = record.count = count
        record.is_written = False
        record.stamp = _stamp(count) if isinstance(count, Tensor) else None

    def _tensor_with(self, count: Any, record: _Record) -> Tensor:
        device = _device_of(record.group)
        if not isinstance(count, Tensor):
            if self._captured and isinstance(record.count, Tensor):
                return record.count.fill_(int(count))
            return tensor_count(count, device)
        # The model may have moved since the last step.
        return count if count.device == device else tensor_count(count, device)


class _Increment:
    """Adds one step, or none if it was skipped, to tensors, an int or a `DeferredCount`."""

    def __init__(self, skipped: Tensor | None) -> None:
        self._skipped, self._steps = None, 1
        if skipped is not None and devices.is_host(skipped.device):
            self._steps = int(not skipped.tolist())
        else:
            self._skipped = skipped
        #: Groups mostly have the same history, and then share one sum of the skipped steps.
        self._sums: dict[Tensor | None, Tensor] = {}

    def add_to(self, counts: list[Tensor]) -> None:
        flag, alike = self._skipped, defaultdict(list)
        for count in counts:
            alike[count.device, count.dtype].append(count)
        for (device, dtype), own in alike.items():
            add_to_each(own, self._steps if flag is None else (~flag).to(device, dtype).reshape(1))

    def added_to(self, count: Any) -> Any:
        flag = self._skipped
        steps, skips = count.parts() if isinstance(count, DeferredCount) else (count, None)
        if flag is not None:
            if skips not in self._sums:
                self._sums[skips] = flag.long() if skips is None else skips.to(flag.device) + flag
            skips = self._sums[skips]
        steps += self._steps
        return steps if skips is None else DeferredCount(steps, skips)


def tensor_count(count: Any, device: torch.device) -> Tensor:
    """A count in the tensor form that apex uses for CUDA graphs: int32, or int64 if too large."""
    count = int(count)
    dtype = torch.int32 if count < 2**31 - 1 else torch.int64
    # A tensor that is created in inference mode could not be written outside of that mode.
    with torch.inference_mode(False):
        return torch.full((1,), count, dtype=dtype, device=device)


def _device_of(group: Group) -> torch.device:
    device = local(group["params"][0]).device if group["params"] else None
    return torch.device("cpu") if device is None or device.type == "meta" else device


def _stamp(count: Tensor) -> Any:
    return count.tolist() if devices.is_host(count.device) else version(count)


@torch.inference_mode()
def _set_counts(group: Group, states: States, count: int) -> None:
    for state in (states.get(param, {}) for param in group["params"]):
        if isinstance(own := state.get("step"), Tensor):
            local(own).fill_(count)
        elif own is not None:
            state["step"] = count


def largest_count(group: Group, states: States) -> int | None:
    """The largest count of a group's parameters, or None if none has one. Waits for the device."""
    counts = (states.get(param, {}).get("step") for param in group["params"])
    return max((int(count) for count in counts if count is not None), default=None)
