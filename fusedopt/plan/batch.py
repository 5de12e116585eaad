"""A batch is the parameters of one kind, which every kernel serves in a single launch."""

from __future__ import annotations

import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fusedopt._torch import copy_each, local
from fusedopt.backends.reference.backend import EagerRun
from fusedopt.backends.tables.builder import Tables, WorkspaceLayout
from fusedopt.backends.tables.layout import address_of
from fusedopt.backends.tables.lowering import Kernels
from fusedopt.backends.tables.slab_builder import SlabTables
from fusedopt.distributed.dtensors import Peers
from fusedopt.lang.extents import TENSOR
from fusedopt.lang.program import Program, Term
from fusedopt.plan import operations as ops, stacks
from fusedopt.plan.backend import ParamInfo, StepContext, WorkspaceView
from fusedopt.plan.status import When

#: One input of an all-reduce: a function that returns the local results in a step's workspace, the
#: processes to reduce them over, and whether they are peaks instead of sums.
Part = tuple[Callable[[StepContext], Tensor], Sequence[Peers], bool]


class Phase(NamedTuple):
    """Some operations, and what the processes must then do together before the next round."""

    operations: Sequence[ops.Operation] = ()
    #: The results that an all-reduce must complete.
    parts: Sequence[Part] = ()
    #: The stacks of shards that must be transformed as whole tensors.
    stacks: Sequence[stacks.Stack] = ()


class Batch:
    """The entries of one kind, with their tables. `indices` are their places in a snapshot.

    If the rule has a `transform`, its scratch memory starts at byte `scratch` of the workspace.
    """

    def __init__(
        self,
        name: str,
        infos: list[ParamInfo],
        indices: list[int],
        layout: WorkspaceLayout,
        groups: int,
        scratch: int | None = None,
    ) -> None:
        self.name, self.infos, self.indices, self.key = name, infos, indices, infos[0].key
        self.stacks, self._transformed = (
            ([], []) if scratch is None else stacks.lay_out(infos, scratch)
        )
        self.tables = (SlabTables if self.key.slabbing else Tables)(
            infos, layout, groups, self._transformed
        )
        #: The plan sets these two regions if the step computes them. Each has two rows, and a
        #: column for every position. `statistics` has each gradient's sum of squares, and then a
        #: NaN if the gradient is not finite. `norms` has the sums of squares of the weight and of
        #: its update.
        self.statistics: WorkspaceView | None = None
        self.norms: WorkspaceView | None = None
        #: The rows whose parameter or gradient needs a staging copy.
        self.staged = [row for row, info in enumerate(infos) if info.staged]

    def write_addresses(self, words: array[int], name: str, of_all: bytes) -> None:
        """Write a slot's addresses into the tables in `words`, given those of a whole snapshot."""
        addresses = array("q", of_all)
        # A batch that has every parameter of the snapshot already has them in order.
        if len(addresses) != len(self.indices):
            addresses = array("q", map(addresses.__getitem__, self.indices))
        for column in self.tables.slot_columns[name]:
            words[column] = addresses

    def describe_staging(self) -> str:
        own = (self.infos[row] for row in self.staged)
        return ", ".join(f"{name} {info.param_index}" for info in own for name in info.staged)

    def stage_tensors(self, step: StepContext) -> None:
        """Make the staging copies, and point this step's tables at them."""
        device, words = self.key.device, step.buffers[self.key.device].words
        for row, index in ((row, self.indices[row]) for row in self.staged):
            for name, strides in self.infos[row].staged.items():
                source = local((step.params if name == "param" else step.grads)[index])
                dtype = self.key.format.tensors[name].numbers.dtype
                copy = torch.empty_strided(source.shape, strides, dtype=dtype, device=device)
                step.carried[name, index] = copy.copy_(source)
                nbytes = math.prod(self.infos[row].shard.shape) * dtype.to_real().itemsize
                address = address_of(copy, device, "a staging copy", nbytes)
                for column in self.tables.slot_columns.get(name, ()):
                    words[column.start + row * column.step] = address

    @torch.inference_mode()
    def unstage_params(self, step: StepContext) -> None:
        for index in map(self.indices.__getitem__, self.staged):
            if ("param", index) in step.carried:
                local(step.params[index]).copy_(step.carried["param", index])

    def copy_tensor_options(self, step: StepContext) -> None:
        buffers = step.buffers[self.key.device]
        options = buffers.workspace[buffers.origin // 8 :][self.tables.options].view(torch.float64)
        alike = defaultdict[object, dict[int, Tensor]](dict)
        for index, value in step.options.packed(self.key).tensors.items():
            alike[value.device, value.dtype][index] = value.reshape(())
        for values in alike.values():
            copy_each([options[index] for index in values], list(values.values()))

    def phases(
        self,
        program: Program,
        sums: WorkspaceView,
        when: When,
        total_statistics: WorkspaceView | None = None,
    ) -> Iterator[Phase]:
        """The operations that run `program`, in rounds.

        An unsharded batch has one round. A sharded batch ends a round wherever the rule yields a
        reduction, or a transform that needs the other shards.
        """
        sharding, sweeps, first = self.key.sharding, program.sweeps, 0
        if self.key.backend.uses_tables:
            kernels = Kernels(self.name, self.tables, program, sums, when, self.statistics)
            operations = kernels.of_sweeps
        else:
            results = {term: self._results(term, sums) for sweep in sweeps for term in sweep.terms}
            statistics = total_statistics, self.statistics
            eager = EagerRun(
                program, self.infos, self.indices, results, when, *statistics, self._transformed
            )
            operations = partial(self._eager_call, eager)
        listed: list[ops.Operation] = []
        for end, sweep in enumerate(sweeps, 1):
            parts: list[Part] = [
                (self._results(term, sums).view, holders, term.is_peak)
                for term in sweep.terms
                if sharding and (holders := sharding.holders(term))
            ]
            travelling = self.stacks if sweep.transforms and stacks.cuts_of(self.key) else []
            ends_round = bool(sharding and sweep.terms) or bool(travelling) or end == len(sweeps)
            if ends_round or sweep.transforms:
                listed += operations(range(first, end))
                first = end
            if sweep.transforms and not travelling:
                what = f"{self.name}: {program.name}'s transform of {len(self.stacks)} stack(s)"
                listed.append(ops.Call(what, partial(stacks.transform, self.stacks)))
            if ends_round:
                yield Phase(listed, parts, travelling)
                listed = []

    def _eager_call(self, run: EagerRun, sweeps: range) -> Iterator[ops.Operation]:
        what = f"{self.name}: {run.program.name} in plain PyTorch"
        yield ops.Call(what, partial(run.advance, sweeps))

    def _results(self, term: Term, sums: WorkspaceView) -> WorkspaceView:
        if term.per != TENSOR:
            return self.tables.line_results(term)
        offset = sums.offset + 8 * term.slot * sums.shape[1]
        return WorkspaceView(sums.device, offset, sums.dtype, sums.shape[1:])
