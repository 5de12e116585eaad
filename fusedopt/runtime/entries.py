"""Checks the parameters of a step one by one, and gives them their state."""

from __future__ import annotations

import copy
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedopt.backends import devices
from fusedopt.backends.formats import ENCODINGS, Format
from fusedopt.backends.interface import Member, local
from fusedopt.lang import Rule
from fusedopt.lang.tracer import trace
from fusedopt.runtime import layout, sharding
from fusedopt.runtime.refusals import check_lines, check_parameter
from fusedopt.runtime.snapshot import Snapshot
from fusedopt.runtime.state import Blueprint
from fusedopt.runtime.types import RuledGroup, Settings, States, parameter_name


class Detour(NamedTuple):
    """The copy that stands in for a tensor that kernels cannot take as it is."""

    strides: layout.Strides
    dtype: torch.dtype


class Entry(NamedTuple):
    """All that a plan needs to know of one parameter. It holds no tensor."""

    member: Member
    #: Entries of one kind share a batch.
    kind: tuple[torch.device, Rule, Format, sharding.Spread | None]
    param_detour: Detour | None
    grad_detour: Detour | None
    kept_row: array[int]


class Examined(NamedTuple):
    name: str
    blueprint: Blueprint
    entry: Entry


def examine(snapshot: Snapshot, groups: Sequence[RuledGroup], settings: Settings) -> list[Examined]:
    """Each parameter that has a gradient. Raises if any cannot be updated, and writes nothing."""
    examined = list(_examine_each(snapshot, groups, settings))
    if (index := layout.first_overlap([local(e.blueprint.param) for e in examined])) is not None:
        raise RuntimeError(
            f"{examined[index].name} shares memory with another parameter or with itself, so its "
            "updates would race; tie weights by using one Parameter in both places"
        )
    return examined


def _examine_each(
    snapshot: Snapshot, groups: Sequence[RuledGroup], settings: Settings
) -> Iterator[Examined]:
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
        place = group_index, position, group["rounding_seed"]
        examined = examine_one(param, grad, name, rule, settings, place)
        examined.blueprint.check(snapshot.states[position] or {}, name)
        yield examined


def examine_one(
    param: Tensor,
    grad: Tensor,
    name: str,
    rule: Rule,
    settings: Settings,
    place: tuple[int, int, int],
) -> Examined:
    """`place` is the rest of its `Member`: group, position and rounding seed."""
    check_parameter(param, grad, name)
    program = trace(rule.for_rank(param.ndim))
    check_lines(param, program, name)
    blueprint = Blueprint.of(param, grad.dtype, program.rule, settings)
    if blueprint.format.stochastic:
        sharding.check_numbering(param, name)
    member = Member(*_piece(param), *place)
    kind = (param.device, program.rule, blueprint.format, sharding.spread(param, program.slots))
    entry = Entry(member, kind, *_detours(blueprint, local(grad)), array("q"))
    return Examined(name, blueprint, entry)


def _piece(param: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    pair, first = ((2,), (0,)) if param.is_complex() else ((), ())
    return (*local(param).shape, *pair), (*param.shape, *pair), sharding.corner(param) + first


def _detours(blueprint: Blueprint, grad: Tensor) -> tuple[Detour | None, Detour | None]:
    def unless_usable(tensor: Tensor, dtype: torch.dtype) -> Detour | None:
        usable = tensor.dtype == dtype and layout.has_layout(tensor, blueprint.strides)
        return None if usable else Detour(blueprint.strides, dtype)

    param, grad_dtype = local(blueprint.param), grad.dtype
    if ENCODINGS[grad_dtype] != blueprint.format.grad:
        grad_dtype = torch.promote_types(param.dtype, torch.float32)
    return unless_usable(param, param.dtype), unless_usable(grad, grad_dtype)


def provide_state(
    examined: Sequence[Examined], groups: Sequence[RuledGroup], states: States
) -> None:
    unmet = []
    taken: set[int] = set()
    for one in examined:
        state = states.get(one.blueprint.param, {})
        tensors = (local(value) for value in state.values() if isinstance(value, Tensor))
        addresses = {tensor.data_ptr() for tensor in tensors if tensor.numel()}
        # A shallow copy of another parameter's state would be updated twice.
        shared = not taken.isdisjoint(addresses)
        taken |= addresses
        if shared or not one.blueprint.is_met(state):
            unmet.append((one, shared))
    if any(map(devices.is_capturing, {one.blueprint.param.device for one, _ in unmet})):
        raise RuntimeError(
            f"the state of {unmet[0][0].name} would be created inside a CUDA graph, and so be "
            "reset by every replay; take one step before capturing"
        )
    for (_, blueprint, entry), shared in unmet:
        state = states[blueprint.param]
        if shared:
            state = states[blueprint.param] = copy.deepcopy(state)
        # Hosts fill in moments and leave the count in the group. A newcomer does not take that.
        prefilled = any(key in state for key in blueprint.rule.state)
        group = groups[entry.member.group].group
        blueprint.fulfil(state, group.get("step" if prefilled else "initial_step", 0))
