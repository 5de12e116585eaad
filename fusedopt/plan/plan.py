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
from fusedopt.backends.tables.builder import WorkspaceLayout
from fusedopt.distributed import collectives
from fusedopt.distributed.meshes import Meshes
from fusedopt.lang.gradients import GradStatistics, WeightNorm
from fusedopt.lang.program import Program
from fusedopt.lang.tracer import trace
from fusedopt.plan import operations as ops, stacks
from fusedopt.plan.backend import Backend, BatchKey, ParamInfo, StepContext, WorkspaceView
from fusedopt.plan.batch import Batch, Part, Phase
from fusedopt.plan.statistics import Combination, Source
from fusedopt.plan.status import When

#: A larger workspace goes back to torch's allocator after a step, for the forward pass to use.
_MOST_KEPT_BYTES = 1 << 20


class PlanKey(NamedTuple):
    """All that a plan depends on, beside its entries."""

    #: The numbers of all the optimizer's parameters and groups.
    param_indices: int
    groups: int
    #: The program that reads the gradients before the update, if clipping or skipping needs it.
    statistics: Program | None = None
    skip_nonfinite: bool = False
    reads_found_inf: bool = False
    #: Whether any option is a tensor in GPU memory.
    tensor_options: bool = False
    #: Whether the step needs a sum or a flag from the other processes, if there are any.
    needs_peers: bool = False
    #: Whether a spike in the gradient norm skips the step. If so, `skip_nonfinite` is set too.
    skips_spikes: bool = False
    updates: bool = True


class StepPlan:
    """What a step does for one set of parameters. `print(plan)` lists it.

    `indices` are the places of `infos` in a snapshot's lists. Building a plan writes no tensor.
    """

    def __init__(
        self,
        infos: list[ParamInfo],
        indices: Sequence[int],
        mode: PlanKey,
        meshes: Meshes | None = None,
    ) -> None:
        self.mode, self.meshes = mode, meshes
        self.workspaces: dict[torch.device, WorkspaceLayout] = defaultdict(WorkspaceLayout)
        self.batches = list(self._batches(_by_key(infos, indices)))
        keys = [batch.key for batch in self.batches]
        self.writes_params = mode.updates and any(key.program.writes_param for key in keys)
        asks_norm = any(key.program.reads_grad_norm for key in keys)
        self._statistics = mode.statistics or (trace(GradStatistics()) if asks_norm else None)
        self.measures_norm = bool(infos and self._statistics)
        self.may_skip = bool(infos and (mode.skip_nonfinite or mode.reads_found_inf))
        #: Whether the kernels can act on the processes' vote, so the host need not wait for it.
        self.skips_on_failed_vote = bool(infos and meshes) and all(
            key.backend.uses_tables and not devices.is_host(key.device) for key in keys
        )
        #: The arrays of per-tensor sums, each with a column for every position. Batches share an
        #: array if they have the same key; see `_sums`.
        self.sums: dict[object, WorkspaceView] = {}
        #: The device that computes the gradient status, or None if the step needs no status.
        self.status_device: torch.device | None = None
        self._total_statistics: WorkspaceView | None = None
        #: If the plan computes a status, the index of the first word of `GradStatus.controls`.
        self.controls = 0
        #: The `StepInputs.addresses` that the tables in `workspaces` hold.
        self.addresses: Mapping[str, bytes] | None = None

        status = list(self._status_operations())
        updates = list(self._update_operations()) if mode.updates else []
        self.operations: list[ops.Operation] = [*self._input_operations(), *status, *updates]
        #: What a step calls: the operations, with each run of kernels joined into one function.
        #: No function in `reads` changes a parameter or its state.
        self.reads: list[Callable[[StepContext], None]] = []
        self.writes: list[Callable[[StepContext], None]] = []
        self.writes_at_once = True
        to_come = len(self.operations)
        for site, run in itertools.groupby(self.operations, _site):
            listed: list[Any] = list(run)
            to_come -= len(listed)
            actions = self.reads if to_come >= len(updates) else self.writes
            if actions is self.writes:
                self.writes_at_once = bool(site and site[0].launches_at_once and not actions)
            actions += [site[0].bind(site[1], listed)] if site else listed

    def point_at(self, addresses: Mapping[str, bytes]) -> None:
        """Write the addresses of parameters and state into the tables, unless they are there."""
        if addresses != self.addresses:
            # Forget the old ones first, because Ctrl-C may interrupt the loop.
            self.addresses = None
            for batch in self.batches:
                words = self.workspaces[batch.key.device].words
                for name in batch.tables.slot_columns.keys() - {"grad"}:
                    batch.write_addresses(words, name, addresses[name])
            self.addresses = addresses

    @functools.cached_property
    def groups(self) -> set[int]:
        """The indices of the groups that have a parameter in this plan."""
        return {info.group for batch in self.batches for info in batch.infos}

    @functools.cached_property
    def is_small(self) -> bool:
        """Whether the workspaces may be kept until the next step."""
        sizes = (each.scratch_bytes + 8 * len(each.words) for each in self.workspaces.values())
        return sum(sizes) <= _MOST_KEPT_BYTES

    @functools.cached_property
    def measurements(self) -> list[WorkspaceView]:
        """The regions that hold the batches' `statistics` and `norms`, each listed once."""
        regions = (region for batch in self.batches for region in (batch.statistics, batch.norms))
        return list(dict.fromkeys(filter(None, regions)))

    def __repr__(self) -> str:
        stepped = sum(len(batch.infos) for batch in self.batches)
        lines = [f"A plan for {stepped} of {self.mode.param_indices} parameters"]
        for batch in self.batches:
            key, numel = batch.key, sum(math.prod(info.shard.shape) for info in batch.infos)
            lines.append(
                f"{batch.name}: rule {key.program.name}, {len(batch.infos)} "
                f"tensor(s), {numel:,} elements on {key.device}, {key.backend.name} back end"
            )
            lines += [f"  {name:<16} {slot.numbers}" for name, slot in key.format.tensors.items()]
        for site, run in itertools.groupby(self.operations, _site):
            lines.append(f"On the {site[0].name} back end:" if site else "In torch:")
            lines += [f"  {type(operation).__name__:<16} {operation}" for operation in run]
        return "\n".join(lines)

    def _batches(self, by_key: dict[BatchKey, stacks.Members]) -> Iterator[Batch]:
        turns = [(k, turn) for k, members in by_key.items() for turn in stacks.in_turns(k, members)]
        scratch = stacks.Scratch(turns)
        for number, (key, members) in enumerate(turns):
            layout = self.workspaces[key.device]
            start = scratch.start_of(number, layout.reserve)
            yield Batch(f"batch {number}", *members, layout, self.mode.groups, start)

    def _input_operations(self) -> Iterator[ops.Operation]:
        """Staging copies and uploads. They run first, but are built last, when sizes are known."""
        for batch in (batch for batch in self.batches if batch.staged):
            yield ops.Copy(f"to staging copies: {batch.describe_staging()}", batch.stage_tensors)
        for device, layout in self.workspaces.items():
            backend = next(b.key.backend for b in self.batches if b.key.device == device)
            yield ops.Upload(backend, device, len(layout.words))
        for batch in self.batches:
            if self.mode.tensor_options and batch.key.backend.uses_tables:
                yield ops.Copy(f"{batch.name}: options in GPU memory", batch.copy_tensor_options)

    def _status_operations(self) -> Iterator[ops.Operation]:
        """Compute one gradient status for all devices and processes."""
        mode, batches = self.mode, self.batches
        combines = self.measures_norm or self.may_skip
        if not (combines or self.skips_on_failed_vote):
            return
        # A GPU computes the status if there is one, so that it never waits for the CPU's result.
        lead = next((b for b in batches if not devices.is_host(b.key.device)), batches[0]).key
        self.status_device = device = lead.device
        parts: dict[WorkspaceView, Source] = {}
        members: dict[WorkspaceView, list[tuple[int, int]]] = {}
        if program := self._statistics:
            for batch in batches:
                sharding, term = batch.key.sharding, program.sweeps[0].terms[0]
                holders = sharding.holders(term) if sharding else ()
                source = Source.of(holders, batch.infos[0].param_index, self.meshes)
                parts[sums := self._sums(batch, program, source)] = source
                param_indices = (info.param_index for info in batch.infos)
                members.setdefault(sums, []).extend(zip(param_indices, batch.indices, strict=True))
                # The sums are reduced below, together with the overflow flag.
                (only,) = batch.phases(program, sums, When.ALWAYS)
                batch.statistics = sums
                yield from only.operations

        # The total needs an array of its own unless one part already is the total. A step with no
        # statistics still has a status kernel, which then sums a single column of zeros.
        has_others = self.meshes and (self.meshes.plain or self.meshes.on_sub_meshes)
        if len(parts) == 1 and not has_others:
            (total,) = parts
        else:
            total = self._zeros(device, (2, mode.param_indices if parts else 1))
        self._total_statistics = total
        if (self.meshes and combines) or len(parts) > 1:
            switches = self.measures_norm, mode.skip_nonfinite, self.may_skip
            combine = Combination(parts, members, total, self.meshes, *switches)
            yield (ops.AllReduce if self.meshes else ops.Call)("combine the statistics", combine)
        # On several processes, `found_inf` also carries their joint overflow flag and their vote.
        has_flag = (
            self.may_skip or self.skips_on_failed_vote if self.meshes else mode.reads_found_inf
        )
        self.controls = self.workspaces[device].append(bytes(16))
        causes = mode.skip_nonfinite, has_flag, mode.skips_spikes
        yield ops.GradStatus(lead.backend, device, total, *causes, 8 * self.controls)
        if len(self.workspaces) > 1:
            yield ops.Copy("the status to the other devices", partial(_share_status, device))

    def _update_operations(self) -> Iterator[ops.Operation]:
        """The updates of all batches. They advance round by round, to share each all-reduce."""
        phases, when = [], When.TAKEN if self.status_device else When.ALWAYS
        for batch in self.batches:
            # Sharded batches reduce their sums over different processes, so they cannot share them.
            sums = self._sums(batch, batch.key.program, batch if batch.key.sharding else None)
            phases.append(batch.phases(batch.key.program, sums, when, self._total_statistics))
            if batch.key.program.tracks_norms:
                yield from self._norm_operations(batch, sums)
        for together in itertools.zip_longest(*phases, fillvalue=Phase()):
            yield from (operation for each in together for operation in each.operations)
            if parts := [part for each in together for part in each.parts]:
                yield ops.AllReduce("the sums and peaks of the shards", partial(_all_reduce, parts))
            if shards := [stack for each in together for stack in each.stacks]:
                what = f"the transform of {len(shards)} stack(s), each tensor on one rank"
                yield ops.AllToAll(what, partial(stacks.transform, shards))
        for batch in self.batches:
            if self.writes_params and any("param" in batch.infos[i].staged for i in batch.staged):
                yield ops.Copy(f"{batch.name}: parameters back from staging", batch.unstage_params)

    def _norm_operations(self, batch: Batch, sums: WorkspaceView) -> Iterator[ops.Operation]:
        """Set `batch.norms`, and yield the kernels that fill it in when the step is skipped.

        In a step that is taken, the update itself computes these sums.
        """
        param_indices = self.mode.param_indices
        offset = sums.offset + 8 * param_indices * batch.key.program.first_norm
        batch.norms = sums._replace(offset=offset, shape=(2, param_indices))
        if self.may_skip:
            # The update's own all-reduce completes these sums.
            (only,) = batch.phases(trace(WeightNorm()), batch.norms, When.SKIPPED)
            yield from only.operations

    def _sums(self, batch: Batch, program: Program, label: object) -> WorkspaceView:
        """A row of zeros for each sum of `program`, shared by the batches with the same `label`."""
        device = batch.key.device
        if (key := (device, program, label)) not in self.sums:
            self.sums[key] = self._zeros(device, (program.sum_count, self.mode.param_indices))
        return self.sums[key]

    def _zeros(self, device: torch.device, shape: tuple[int, int]) -> WorkspaceView:
        start = self.workspaces[device].append(bytes(8 * math.prod(shape)))
        return WorkspaceView(device, 8 * start, torch.float64, shape)


def _by_key(
    infos: list[ParamInfo], indices: Sequence[int]
) -> dict[BatchKey, tuple[list[ParamInfo], list[int]]]:
    alike: dict[BatchKey, tuple[list[ParamInfo], list[int]]] = defaultdict(lambda: ([], []))
    start = 0
    # Neighbouring entries mostly have the same kind, so looping over runs is much faster than
    # looping over entries.
    for key, run in itertools.groupby(infos, operator.attrgetter("kind")):
        end = start + len(members := list(run))
        alike[key][0].extend(members)
        alike[key][1].extend(indices[start:end])
        start = end
    return alike


def _site(operation: ops.Operation) -> tuple[Backend, torch.device] | None:
    return (operation.backend, operation.device) if isinstance(operation, ops.Kernel) else None


def _all_reduce(parts: list[Part], step: StepContext) -> None:
    collectives.all_reduce((find(step), holders, is_peak) for find, holders, is_peak in parts)


def _share_status(source: torch.device, step: StepContext) -> None:
    for buffers in (buffers for device, buffers in step.buffers.items() if device != source):
        buffers.status.copy_(step.buffers[source].status)
