"""Sorts the parameters of a step into batches, and gives them their state."""

from __future__ import annotations

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedopt.backends import devices, selection
from fusedopt.backends.formats import ENCODINGS
from fusedopt.backends.interface import Backend, Batch, Member
from fusedopt.lang.tracer import trace
from fusedopt.runtime import checks, layout
from fusedopt.runtime.refusals import check_parameter
from fusedopt.runtime.snapshot import Snapshot
from fusedopt.runtime.state import Blueprint
from fusedopt.runtime.types import RuledGroup, Settings, States, parameter_name


class Detour(NamedTuple):
    """A tensor that kernels cannot take as it is, and the copy that stands in for it."""

    row: int
    strides: layout.Strides
    dtype: torch.dtype


@dataclasses.dataclass(frozen=True)
class PlannedBatch:
    batch: Batch
    backend: Backend
    positions: list[int]
    groups: list[int]
    param_detours: list[Detour]
    grad_detours: list[Detour]


class _Entry(NamedTuple):
    name: str
    member: Member
    blueprint: Blueprint


class Planner:
    """Remembers a few plans, since hosts such as ZeRO step one part of the model after another."""

    _REMEMBERED = 8

    def __init__(self) -> None:
        self._recent: list[tuple[Any, list[PlannedBatch]]] = []

    def plan(
        self, groups: Sequence[RuledGroup], states: States, settings: Settings
    ) -> tuple[Snapshot, list[PlannedBatch]]:
        snapshot = Snapshot.take(groups, states)
        context = [
            (rule, len(group["params"]), group["rounding_seed"]) for group, rule, _ in groups
        ]
        for known, batches in self._recent:
            if snapshot.signature is not None and known == (settings, context, snapshot.signature):
                return snapshot, batches

        batches = _make_plan(snapshot, groups, states, settings)
        snapshot = Snapshot.take(groups, states)
        self._recent.insert(0, ((settings, context, snapshot.signature), batches))
        del self._recent[self._REMEMBERED :]
        return snapshot, batches


def _make_plan(
    snapshot: Snapshot, groups: Sequence[RuledGroup], states: States, settings: Settings
) -> list[PlannedBatch]:
    checks.settings(settings)
    entries = list(_checked_entries(snapshot, groups, settings))
    if (index := layout.first_overlap([e.blueprint.param for e in entries])) is not None:
        raise RuntimeError(
            f"{entries[index].name} shares memory with another parameter or with itself, so its "
            "updates would race; tie weights by using one Parameter in both places"
        )
    alike = defaultdict(list)
    for entry in entries:
        blueprint = entry.blueprint
        alike[blueprint.param.device, blueprint.rule, blueprint.format].append(entry)
    batches = [_plan_batch(members, snapshot, settings) for members in alike.values()]

    # Last, because nothing may be written before a refusal.
    _provide_state(entries, groups, states)
    return batches


def _provide_state(entries: Sequence[_Entry], groups: Sequence[RuledGroup], states: States) -> None:
    unmet = []
    taken: set[int] = set()
    for entry in entries:
        state = states.get(entry.blueprint.param, {})
        addresses = {v.data_ptr() for v in state.values() if isinstance(v, Tensor) and v.numel()}
        # A shallow copy of another parameter's state would be updated twice.
        shared = not taken.isdisjoint(addresses)
        taken |= addresses
        if shared or not entry.blueprint.is_met(state):
            unmet.append((entry, shared))
    if any(map(devices.is_capturing, {entry.blueprint.param.device for entry, _ in unmet})):
        raise RuntimeError(
            f"the state of {unmet[0][0].name} would be created inside a CUDA graph, and so be "
            "reset by every replay; take one step before capturing"
        )
    for entry, shared in unmet:
        state = states[entry.blueprint.param]
        if shared:
            state = states[entry.blueprint.param] = copy.deepcopy(state)
        # Hosts fill in moments and leave the count in the group. A newcomer starts from 0.
        prefilled = any(key in state for key in entry.blueprint.rule.state)
        group = groups[entry.member.group].group
        entry.blueprint.fulfil(state, group.get("step", 0) if prefilled else 0)


def _checked_entries(
    snapshot: Snapshot, groups: Sequence[RuledGroup], settings: Settings
) -> Iterator[_Entry]:
    places = [(g, i) for g, ruled in enumerate(groups) for i in range(len(ruled.group["params"]))]
    seen = set()
    for position, (group_index, index_in_group) in enumerate(places):
        param, grad = snapshot.params[position], snapshot.grads[position]
        # A tied weight may be listed twice.
        if grad is None or id(param) in seen:
            continue
        seen.add(id(param))
        group, rule, _ = groups[group_index]
        name = parameter_name(group, group_index, index_in_group)
        check_parameter(param, grad, name)
        blueprint = Blueprint.of(param, grad.dtype, rule, settings)
        blueprint.check(snapshot.states[position] or {}, name)
        numel = param.numel() * (2 if param.is_complex() else 1)
        member = Member(numel, group_index, position, group["rounding_seed"])
        yield _Entry(name, member, blueprint)


def _plan_batch(entries: Sequence[_Entry], snapshot: Snapshot, settings: Settings) -> PlannedBatch:
    first = entries[0].blueprint
    members = [entry.member for entry in entries]
    param_detours, grad_detours = [], []
    for row, entry in enumerate(entries):
        param, strides = entry.blueprint.param, entry.blueprint.strides
        if not layout.has_layout(param, strides):
            param_detours.append(Detour(row, strides, param.dtype))
        grad = snapshot.grads[entry.member.position]
        if ENCODINGS[grad.dtype] != first.format.grad:
            grad_detours.append(
                Detour(row, strides, torch.promote_types(param.dtype, torch.float32))
            )
        elif not layout.has_layout(grad, strides):
            grad_detours.append(Detour(row, strides, grad.dtype))
    device, moving = first.param.device, [detour.row for detour in param_detours]
    batch = Batch(device, trace(first.rule), first.format, members, moving)
    return PlannedBatch(
        batch,
        selection.select(settings.backend, batch.device, batch),
        [entry.member.position for entry in entries],
        sorted({member.group for member in members}),
        param_detours,
        grad_detours,
    )
