"""A `StepPlan`: the tables of one step, and the flat list of operations that carries it out."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from fusedopt import devices
from fusedopt.distributed import collectives
from fusedopt.distributed.meshes import Meshes
from fusedopt.lang.gradients import GradStatistics, WeightNorm
from fusedopt.lang.program import Program
from fusedopt.lang.tracer import trace
from fusedopt.plan import joint, operations as ops, scratch, stacks
from fusedopt.plan.backend import Backend
from fusedopt.plan.batch import Batch, Part, Phase
from fusedopt.plan.copies import Source
from fusedopt.plan.params import BatchKey, ParamInfo
from fusedopt.plan.statistics import Combination
from fusedopt.plan.status import When
from fusedopt.plan.workspace import StepContext, WorkspaceLayout, WorkspaceView
from fusedopt.state.formats import ParamFormat

#: A larger workspace goes back to torch's allocator after a step, for the forward pass to use.
_MOST_KEPT_BYTES = 1 << 20


class PlanKey(NamedTuple):
    """All that a plan depends on, beside its parameters."""

    #: The number of all the optimizer's parameters, with a gradient or not.
    param_count: int
    #: The program that reads the gradients before the update, if clipping or skipping needs it.
    statistics: Program | None = None
    skip_nonfinite: bool = False
    #: Whether a spike in the gradient norm skips the step. If so, `skip_nonfinite` is set too.
    skips_spikes: bool = False
    reads_found_inf: bool = False
    #: Whether any option is a tensor in GPU memory.
    tensor_options: bool = False
    #: Whether the step needs a sum or a flag from the other processes, if there are any.
    needs_peers: bool = False
    #: Whether the plan is one of many that make up a step. It then must not grow with the model.
    is_part: bool = False
    updates: bool = True


class StepPlan:
    """What a step does for one set of parameters. `print(plan)` lists it.

    Building a plan writes no tensor.
    """

    def __init__(self, members: scratch.Members, key: PlanKey, meshes: Meshes | None) -> None:
        self.key, self.meshes = key, meshes
        self.workspaces: dict[torch.device, WorkspaceLayout] = defaultdict(WorkspaceLayout)
        # The arrays of per-tensor sums have a column for every parameter of the optimizer, which
        # fixes the order of the global norm's sum, and lets ranks combine different tensors.
        self._sum_columns: Mapping[int, int] | range = range(key.param_count)
        if key.is_part and not (meshes and meshes.has_others):
            self._sum_columns = {info.param_index: i for i, info in enumerate(members[0])}
        self.batches = list(self._batches(members))
        keys = [batch.key for batch in self.batches]
        self.writes_params = key.updates and any(each.program.writes_param for each in keys)
        asks_norm = any(each.program.reads_grad_norm for each in keys)
        self._statistics = key.statistics or (trace(GradStatistics()) if asks_norm else None)
        self.measures_norm = bool(keys and self._statistics)
        self.may_skip = bool(keys and (key.skip_nonfinite or key.reads_found_inf))
        #: Whether the kernels can act on a failed rank check, so the host need not wait for it.
        self.skips_on_failed_check = bool(keys and meshes) and not any(
            each.backend.waits_for_device or devices.is_host(each.device) for each in keys
        )
        joined = [batch for batch in self.batches if batch.key.program.joins_tensors]
        joint.check_alike(batch.key.program for batch in joined)
        #: If the rule joins its tensors, the batch on whose device that happens.
        self.joint_lead = _lead(joined) if joined and key.updates else None
        #: The arrays of per-tensor sums. `_sums` says which batches share one.
        self.sums: dict[object, WorkspaceView] = {}
        #: The device that computes the gradient status, or None if the step needs no status.
        self.status_device: torch.device | None = None
        self._total_statistics: WorkspaceView | None = None
        #: If the plan computes a status, the index of the first word of `GradStatus.controls`.
        self.controls = 0
        #: The `StepInputs.addresses` that the batches point at.
        self.addresses: Mapping[str, bytes] | None = None

        status = list(self._status_operations())
        updates = list(self._update_operations()) if key.updates else []
        self.operations: list[ops.Operation] = [*self._uploads(), *status, *updates]
        #: What a step calls: the operations, with each run of kernels joined into one function.
        #: No function before the update changes a parameter or its state.
        self.before_update: list[Callable[[StepContext], None]] = []
        self.update: list[Callable[[StepContext], None]] = []
        #: Whether `update` is at most one native call, which Ctrl-C cannot cut short.
        self.updates_at_once = True
        to_come = len(self.operations)
        for site, run in itertools.groupby(self.operations, _site):
            listed: list[Any] = list(run)
            to_come -= len(listed)
            actions = self.before_update if to_come >= len(updates) else self.update
            if actions is self.update:
                self.updates_at_once = bool(site and site[0].launches_at_once and not actions)
            actions += [site[0].bind(site[1], listed)] if site else listed

    def formats(self) -> Iterator[tuple[int, ParamFormat]]:
        """Each parameter's place in the lists of a `StepContext`, and its format."""
        return ((place, batch.key.format) for batch in self.batches for place in batch.places)

    def point_at(self, addresses: Mapping[str, bytes]) -> None:
        """Give the batches the addresses of parameters and state."""
        # Forget the old ones first, because Ctrl-C may interrupt the loop.
        self.addresses = None
        for batch in self.batches:
            batch.lowered.point_at(addresses)
        self.addresses = addresses

    @functools.cached_property
    def is_small(self) -> bool:
        """Whether the workspaces may be kept until the next step."""
        sizes = (each.scratch_bytes + 8 * len(each.words) for each in self.workspaces.values())
        return sum(sizes) <= _MOST_KEPT_BYTES

    @functools.cached_property
    def reuses_workspace(self) -> bool:
        """Whether the step is one native call on a small workspace, which torch never writes."""
        is_one_call = self.updates_at_once and len(self.before_update) + len(self.update) == 1
        return is_one_call and self.is_small and bool(self.update)

    @functools.cached_property
    def measurements(self) -> list[WorkspaceView]:
        """The arrays that hold the batches' `statistics` and `norms`, each listed once."""
        views = (view for batch in self.batches for view in (batch.statistics, batch.norms))
        return list(dict.fromkeys(filter(None, views)))

    def __repr__(self) -> str:
        stepped = sum(len(batch.infos) for batch in self.batches)
        lines = [f"A plan for {stepped} of {self.key.param_count} parameters"]
        for batch in self.batches:
            key, numel = batch.key, sum(math.prod(info.shard.shape) for info in batch.infos)
            lines.append(
                f"{batch.name}: rule {key.program.name}, {len(batch.infos)} "
                f"tensor(s), {numel:,} elements on {key.device}, {key.backend.name} back end"
            )
            lines += [f"  {name:<16} {own.numbers}" for name, own in key.format.tensors.items()]
        for site, run in itertools.groupby(self.operations, _site):
            lines.append(f"On the {site[0].name} back end:" if site else "Queued from Python:")
            lines += [f"  {type(operation).__name__:<16} {operation}" for operation in run]
        return "\n".join(lines)

    def _batches(self, members: scratch.Members) -> Iterator[Batch]:
        alike = _by_key(*members).values()
        divided = [part for each in alike for part in scratch.divide(each, bool(self.meshes))]
        memory = scratch.place(divided, self.workspaces)
        for number, (own, its_memory) in enumerate(zip(divided, memory, strict=True)):
            workspace = self.workspaces[own[0][0].key.device]
            yield Batch(f"batch {number}", own, self._sum_columns, workspace, its_memory)

    def _uploads(self) -> Iterator[ops.Operation]:
        """These run first, but are built last, when the sizes are known."""
        for device, layout in self.workspaces.items():
            backend = next(b.key.backend for b in self.batches if b.key.device == device)
            yield ops.Upload(backend, device, len(layout.words))
        for batch in self.batches if self.key.tensor_options else ():
            yield from batch.lowered.tensor_option_copies()

    def _status_operations(self) -> Iterator[ops.Operation]:
        """Compute one gradient status for all devices and processes."""
        key, batches, meshes = self.key, self.batches, self.meshes
        combines = self.measures_norm or self.may_skip
        if not (combines or self.skips_on_failed_check):
            return
        lead = _lead(batches).key
        self.status_device = device = lead.device
        parts: dict[WorkspaceView, Source] = {}
        members: dict[WorkspaceView, dict[int, int]] = defaultdict(dict)
        if program := self._statistics:
            for batch in batches:
                source = Source.of(batch, meshes)
                parts[sums := self._sums(batch, program, source)] = source
                members[sums].update(zip(batch.sum_columns, batch.places, strict=True))
                # The sums are reduced below, together with the overflow flag.
                (only,) = batch.phases(program, sums, When.ALWAYS)
                batch.statistics = sums
                yield from batch.staging("grad")
                yield from only.operations

        # The total needs an array of its own unless one part already is the total. A step with no
        # statistics still has a status kernel, which then sums a single column of zeros.
        if len(parts) == 1 and not (meshes and meshes.has_others):
            (total,) = parts
        else:
            total = self._zeros(device, (2, len(self._sum_columns) if parts else 1))
        self._total_statistics = total
        if (meshes and combines) or len(parts) > 1:
            switches = self.measures_norm, key.skip_nonfinite, self.may_skip
            combine = Combination(parts, members, total, meshes, *switches)
            yield (ops.AllReduce if meshes else ops.Call)("combine the statistics", combine)
        # On several processes, `found_inf` also carries their joint flag and their rank check.
        has_flag = self.may_skip or self.skips_on_failed_check if meshes else key.reads_found_inf
        self.controls = self.workspaces[device].append(bytes(16))
        causes = key.skip_nonfinite, has_flag, key.skips_spikes
        yield ops.GradStatus(lead.backend, device, total, *causes, 8 * self.controls)
        if len(self.workspaces) > 1:
            yield ops.Copy("the status to the other devices", partial(_share_status, device))

    def _update_operations(self) -> Iterator[ops.Operation]:
        """The updates of all batches. At a sum over all tensors, each waits for the others."""
        if sharing := [batch for batch in self.batches if batch.key.program.rule.shared_scalars]:
            yield ops.Copy("the shared scalars to each tensor", partial(joint.hand_out, sharing))
        runs = (_split_at_joint_sums(self._phases_of(batch)) for batch in self.batches)
        for together in itertools.zip_longest(*runs, fillvalue=[Phase([])]):
            yield from _side_by_side(together)
            parts = [
                (batch, Source.of(batch, self.meshes), run[-1].joint)
                for batch, run in zip(self.batches, together, strict=True)
                if run[-1].joint
            ]
            if parts and self.joint_lead:
                add_up = joint.JointSums(parts, self.joint_lead.key.device, self.meshes)
                communicates = self.meshes and self.meshes.has_others
                yield (ops.AllReduce if communicates else ops.Call)(
                    "the sums of all tensors", add_up
                )
        if sharing:
            yield ops.Copy("the new shared scalars back", partial(joint.take_back, _lead(sharing)))

    def _phases_of(self, batch: Batch) -> list[Phase]:
        program, when = batch.key.program, When.TAKEN if self.status_device else When.ALWAYS
        # Batches whose sums are reduced further, each in its own way, cannot share them.
        is_reduced = batch.key.sharding or program.joins_tensors
        sums = self._sums(batch, program, batch.name if is_reduced else None)
        has_gradients = batch.statistics and not batch.scratch.is_shared
        first = list(batch.staging("param") if has_gradients else batch.staging("param", "grad"))
        if program.tracks_norms:
            offset = sums.offset + 8 * sums.shape[1] * program.first_norm
            batch.norms = sums._replace(offset=offset, shape=(2, sums.shape[1]))
            if self.may_skip:
                # An update that runs computes the norms itself, and its all-reduce serves both.
                (only,) = batch.phases(trace(WeightNorm()), batch.norms, When.SKIPPED)
                first += only.operations
        phases = list(batch.phases(program, sums, when, self._total_statistics))
        phases[0].operations[:0] = first
        if program.writes_param:
            phases[-1].operations.extend(batch.staging("param", back=True))
        return phases

    def _sums(self, batch: Batch, program: Program, label: object) -> WorkspaceView:
        """A row of zeros for each sum of `program`, shared by the batches with the same `label`."""
        device = batch.key.device
        if (owner := (device, program, label)) not in self.sums:
            self.sums[owner] = self._zeros(device, (program.sum_count, len(self._sum_columns)))
        return self.sums[owner]

    def _zeros(self, device: torch.device, shape: tuple[int, int]) -> WorkspaceView:
        start = self.workspaces[device].append(bytes(8 * math.prod(shape)))
        return WorkspaceView(device, 8 * start, torch.float64, shape)


def _lead(batches: Sequence[Batch]) -> Batch:
    """A GPU does the work for all devices if there is one, so that it never waits for the CPU."""
    return next((batch for batch in batches if not devices.is_host(batch.key.device)), batches[0])


def _split_at_joint_sums(phases: list[Phase]) -> list[list[Phase]]:
    ends = [end for end, phase in enumerate(phases, 1) if phase.joint or end == len(phases)]
    return [phases[start:end] for start, end in itertools.pairwise([0, *ends])]


def _side_by_side(batches: Sequence[list[Phase]]) -> Iterator[ops.Operation]:
    """The batches advance phase by phase, to share each all-reduce."""
    for together in itertools.zip_longest(*batches, fillvalue=Phase([])):
        yield from (operation for each in together for operation in each.operations)
        if parts := [part for each in together for part in each.parts]:
            yield ops.AllReduce("the sums and peaks of the shards", partial(_all_reduce, parts))
        if shards := [stack for each in together for stack in each.stacks]:
            what = f"the transform of {len(shards)} stack(s), each tensor on one rank"
            yield ops.AllToAll(what, partial(stacks.transform, shards))


def _by_key(infos: list[ParamInfo], places: list[int]) -> dict[BatchKey, scratch.Members]:
    alike: dict[BatchKey, scratch.Members] = defaultdict(lambda: ([], []))
    start = 0
    # Neighbours mostly have the same key, so a loop over runs is much faster than one over infos.
    for key, run in itertools.groupby(infos, operator.attrgetter("key")):
        end = start + len(members := list(run))
        alike[key][0].extend(members)
        alike[key][1].extend(places[start:end])
        start = end
    return alike


def _site(operation: ops.Operation) -> tuple[Backend, torch.device] | None:
    return (operation.backend, operation.device) if isinstance(operation, ops.Kernel) else None


def _all_reduce(parts: list[Part], step: StepContext) -> None:
    collectives.all_reduce((own.view(step), holders, is_peak) for own, holders, is_peak in parts)


def _share_status(source: torch.device, step: StepContext) -> None:
    for workspace in (
        workspace for device, workspace in step.workspaces.items() if device != source
    ):
        workspace.status.copy_(step.workspaces[source].status)
