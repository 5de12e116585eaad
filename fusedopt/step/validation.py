"""Checks each parameter of a step, gives it its state, and turns it into a `ParamInfo`."""

from __future__ import annotations

import bisect
import itertools
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from fusedopt import devices
from fusedopt._torch import local
from fusedopt.backends import selection
from fusedopt.backends.tables.schedule import choose_slabbing
from fusedopt.distributed import dtensors
from fusedopt.lang.program import Program
from fusedopt.lang.tracer import trace
from fusedopt.plan.options import OptionTable
from fusedopt.plan.params import BatchKey, ParamInfo
from fusedopt.schema import Schema
from fusedopt.state import layout
from fusedopt.state.number_formats import ENCODINGS
from fusedopt.state.offload import memory, ring
from fusedopt.state.spec import StateSpec, looks_recast
from fusedopt.state.types import Change, Group, State, States, parameter_name
from fusedopt.step import overlap
from fusedopt.step.inputs import StepInputs, storages_of


class Examined(NamedTuple):
    """A parameter that is valid, as is its gradient. Its state has yet to be `admitted`."""

    name: str
    spec: StateSpec
    info: ParamInfo

    def admitted(self, grad: Tensor, state: Mapping[str, Tensor]) -> ParamInfo:
        """The complete info. Raises unless the back end can reach all these tensors."""
        tensors = {**state, "param": self.spec.param, "grad": grad}
        info = self.info._replace(has_count=bool(state))
        return info.key.backend.admit(info, tensors, self.name)


#: Each `BatchKey` is created once, so that parameters can be sorted into batches by its identity.
BatchKeys = dict[object, BatchKey]


class Validated(NamedTuple):
    #: The validated parameters, by their place in the lists of the `StepInputs`.
    infos: dict[int, ParamInfo]
    #: A copy of each parameter's state, with the tensors that the step will use.
    states: States
    #: Functions that put the new tensors into the optimizer's own state. Until they are called,
    #: that state is unchanged.
    changes: list[Change]
    #: The memory of `states`, so that no other thread can free it.
    storages: list[UntypedStorage]


class Validator:
    """Validates the parameters of one optimizer.

    `starting_count` returns the step count that a group imposes on new state, or else None.
    """

    def __init__(self, schema: Schema, starting_count: Callable[[Group], Any] | None) -> None:
        self._starting_count, self._start_state = starting_count, schema.start_state
        self._has_initial_step = "initial_step" in schema.options
        self._keys: BatchKeys = {}
        #: The dtype that each parameter last had, by id.
        self._dtypes: dict[int, torch.dtype] = {}

    @torch.no_grad()
    def validate(
        self, inputs: StepInputs, groups: Sequence[Group], states: States, options: OptionTable
    ) -> Validated:
        """Validate the parameters in `inputs` and prepare their state, without installing it.

        All parameters are examined before any state is allocated.
        """
        examined, copies, numel = {}, {}, sum(map(Tensor.numel, inputs.params))
        for place, (group, param_index, name) in enumerate(locate(inputs, groups)):
            # A tied weight may be listed twice, and is stepped once.
            if (param := inputs.params[place]) not in copies:
                grad, indices = inputs.grads[place], (group, param_index)
                one = examined[place] = examine(
                    param, grad, name, indices, options, self._keys, numel
                )
                copies[param] = one.spec.checked_copy(inputs.states[place] or {}, name)
        changes = self._provide_state(list(examined.values()), groups, states, copies)
        storages = storages_of(value for state in copies.values() for value in state.values())
        infos = {
            place: one.admitted(inputs.grads[place], copies[one.spec.param])
            for place, one in examined.items()
        }
        return Validated(infos, copies, changes, storages)

    def _provide_state(
        self, examined: list[Examined], groups: Sequence[Group], states: States, copies: States
    ) -> list[Change]:
        """Create or convert state in `copies`, and return the changes that install it."""
        changes: list[Change] = []
        shared, ids_of_dicts = _shared_state(examined, copies), set()
        memory.require(
            sum(_host_bytes_lacking(one.spec, copies[one.spec.param]) for one in examined)
        )
        for number, (name, spec, info) in enumerate(examined):
            param, state, live = spec.param, copies[spec.param], states.get(spec.param)
            if id(param) in self._dtypes or devices.is_capturing(info.key.device):
                recast = self._dtypes.setdefault(id(param), param.dtype) != param.dtype
            elif not (recast := looks_recast(state, param)):
                self._dtypes[id(param)] = param.dtype
            # After `state[b] = state[a]`, b needs a dict of its own.
            live = None if id(live) in ids_of_dicts else live
            ids_of_dicts.add(id(live))
            if not (recast or number in shared or live is None or not spec.is_met(state)):
                continue
            if devices.is_capturing(info.key.device):
                raise RuntimeError(
                    f"the state of {name} would be created inside a CUDA graph, and so be reset by "
                    "every replay; take one step before capturing"
                )
            if state:
                ring.finish_copies()
            before, count = dict(state), self._first_count(spec, state, groups[info.group])
            weight = spec.fulfil(state, count, shared.get(number, ()), recast)
            new = {key: state[key] for key in state.keys() - before.keys()}
            self._start_state(new, param, groups[info.group])
            changes += [
                partial(_install, states, param, live, before, state),
                partial(spec.set_weight, weight),
                partial(self._dtypes.__setitem__, id(param), param.dtype),
            ]
        return changes

    def _first_count(self, spec: StateSpec, state: State, group: Group) -> Any:
        """The step count for a state that has none."""
        if self._starting_count and (count := self._starting_count(group)) is not None:
            return count
        if spec.names_in(state).isdisjoint(spec.rule.unwrapped.state):
            return group["initial_step"] if self._has_initial_step else 0
        # The user or a framework has filled in the moments, and may keep the count in the group.
        # Failing that, a rule such as SGD starts from 1, because it would take a count of 0 for its
        # first step, and overwrite the momentum buffer.
        return group.get("step", int(spec.rule.unwrapped.restarts_with_new_state))


def locate(inputs: StepInputs, groups: Sequence[Group]) -> Iterator[tuple[int, int, str]]:
    """For each parameter in `inputs`: its group's index, its own index, and its name."""
    starts = list(itertools.accumulate((len(group["params"]) for group in groups), initial=0))
    for param_index in array("q", inputs.param_indices):
        group = bisect.bisect_right(starts, param_index) - 1
        yield group, param_index, parameter_name(groups[group], group, param_index - starts[group])


def _host_bytes_lacking(spec: StateSpec, state: State) -> int:
    offloaded = filter(spec.is_offloaded, spec.format.state_tensors)
    return sum(spec.nbytes(own) for own in offloaded if not spec.fits(state.get(own.name), own))


def _shared_state(examined: list[Examined], states: States) -> dict[int, list[str]]:
    """By index in `examined`, the keys of the state tensors that share memory and must be copied.

    Raises if a parameter shares memory, because a parameter cannot be replaced by a copy.
    """
    places = [
        (number, tensor.name)
        for number, one in enumerate(examined)
        for tensor in one.spec.format.state_tensors
        if isinstance(states[one.spec.param].get(tensor.name), Tensor)
    ]
    tensors = [one.spec.param for one in examined]
    tensors += [states[examined[number].spec.param][key] for number, key in places]
    shared = defaultdict(list)
    for index in overlap.collisions(list(map(local, tensors))):
        if index < len(examined):
            raise RuntimeError(
                f"{examined[index].name} shares memory with another parameter or with itself, so "
                "its updates would race; tie weights by using one Parameter in both places"
            )
        number, key = places[index - len(examined)]
        shared[number].append(key)
    return shared


def _install(
    states: States, param: Tensor, live: State | None, before: State, after: State
) -> None:
    """Make the changes from `before` to `after` in `live`, the dict that the user may hold."""
    if live is None:
        states[param] = dict(after)
        return
    for key in before.keys() - after.keys():
        live.pop(key, None)
    live.update({key: value for key, value in after.items() if value is not before.get(key)})


def examine(
    param: Tensor,
    grad: Tensor,
    name: str,
    indices: tuple[int, int],
    options: OptionTable,
    keys: BatchKeys,
    numel: int,
) -> Examined:
    """Check one parameter and its gradient, and choose its `BatchKey`.

    `indices` has the index of the parameter's group, and its own among all parameters. `numel`
    counts the elements of all parameters in the step.
    """
    check_parameter(param, grad, name)
    group = options.groups[indices[0]]
    program = trace(group.rule.for_rank(param.ndim), bool(group.settings.track_norms))
    _check_lines(param, program, name)
    spec = StateSpec.of(param, grad.dtype, program.rule, group.settings)
    shard, sharding = dtensors.Shard.of(param), dtensors.sharding_of(param, program)
    spec.check_shards(name)
    # 8-bit state needs tiles, because a slab may start in the middle of a block. So does a rule
    # with a transform, because a pass over slabs cannot pause for it.
    in_tiles = bool(spec.format.eight_bit) or program.transforms
    slabbing = None if in_tiles else choose_slabbing(program, shard.whole_shape, sharding)
    staged = {
        role: spec.strides
        for role, tensor in (("param", local(param)), ("grad", local(grad)))
        if tensor.dtype != spec.format.tensors[role].numbers.dtype
        or not layout.has_layout(tensor, spec.strides)
    }
    device = local(param).device
    offloaded = [own.name for own in spec.format.state_tensors if spec.is_offloaded(own)]
    offloaded += ["grad"] * (local(grad).device != device and "grad" not in staged)
    fields = (group.rule, program, spec.format, sharding, slabbing, tuple(offloaded))
    if (key := keys.get(fields)) is None:
        backend = selection.select(options.settings.backend, device, (program, spec.format, numel))
        key = keys[fields] = BatchKey(device, backend, *fields)
    seed = group.values["rounding_seed"]
    return Examined(name, spec, ParamInfo(key, shard, *indices, seed, staged))


def check_parameter(param: Tensor, grad: Tensor, name: str) -> None:
    for tensor, tensor_name in ((param, name), (grad, f"the gradient of {name}")):
        layout.check_memory(tensor, tensor_name)
        if tensor.dtype not in ENCODINGS:
            raise TypeError(f"{tensor_name} has dtype {tensor.dtype}, which fusedopt cannot update")
    dtensors.check_placements(param, grad, name)
    # torch compares these when `.grad` is assigned, but not when `.data` is replaced.
    shards = local(param), local(grad)
    is_beside = shards[0].device == shards[1].device or memory.is_ours(shards[1])
    if len({(shard.shape, shard.is_complex()) for shard in shards}) > 1 or not is_beside:
        own, other = map(layout.describe, shards)
        raise RuntimeError(f"{name} is {own}, but its gradient is {other}")


def _check_lines(param: Tensor, program: Program, name: str) -> None:
    if param.is_complex() and (program.lines or program.transforms):
        raise RuntimeError(f"{name} is complex, and {program.rule.name!r} takes real tensors only")
    if program.transforms and param.ndim < 2:
        raise ValueError(
            f"{name} has the shape {list(param.shape)}, and {program.rule.name.title()} takes "
            "matrices. FSDP1 and ZeRO flatten parameters, and FSDP2 does not. In a rule of your "
            "own, for_rank can choose another rule for vectors"
        )
    for lines in program.lines:
        if param.ndim < lines.least_rank:
            raise ValueError(
                f"{name} has {param.ndim} axes, too few for the {lines.name} that "
                f"{program.rule.name!r} works with; the rule's for_rank can choose another variant"
            )
