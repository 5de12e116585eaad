"""A batch is the parameters with one `BatchKey`, which every kernel serves in a single launch."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch

from fusedopt._torch import local
from fusedopt.distributed.dtensors import Peers
from fusedopt.lang.program import Program
from fusedopt.plan import operations as ops, stacks
from fusedopt.plan.scratch import Members, Scratch
from fusedopt.plan.status import When
from fusedopt.plan.workspace import StepContext, WorkspaceLayout, WorkspaceView
from fusedopt.state.offload import ring

#: One input of an all-reduce: the local results, the processes to reduce them over, and whether
#: they are peaks instead of sums.
Part = tuple[WorkspaceView, Sequence[Peers], bool]


class Phase(NamedTuple):
    """Some operations, and what the processes must then do together before the next phase."""

    operations: list[ops.Operation]
    #: The results that an all-reduce must complete.
    parts: Sequence[Part] = ()
    #: The stacks of shards that must be transformed as whole tensors.
    stacks: Sequence[stacks.Stack] = ()
    #: The sums that must then be added up over all tensors, each with a column for each parameter.
    joint: Sequence[WorkspaceView] = ()


class Batch:
    """`sum_columns` maps a parameter's index to its column in the arrays of per-tensor sums."""

    def __init__(
        self,
        name: str,
        members: Members,
        sum_columns: Mapping[int, int] | range,
        workspace: WorkspaceLayout,
        scratch: Scratch,
    ) -> None:
        self.name, self.workspace, self.scratch = name, workspace, scratch
        #: Each parameter, and its place in the lists of a `StepContext`.
        self.infos, self.places = members
        self.key = self.infos[0].key
        self.sum_columns = [sum_columns[info.param_index] for info in self.infos]
        #: The plan sets these two if the step computes them. Each has two rows. `statistics` has
        #: each gradient's sum of squares, and then a NaN if the gradient is not finite. `norms` has
        #: the sums of squares of the weight and of its update.
        self.statistics: WorkspaceView | None = None
        self.norms: WorkspaceView | None = None
        shape = len(self.infos), len(self.key.program.rule.shared_scalars)
        #: Each parameter's own copy of the shared scalars, so that no two kernel threads share one.
        self.shared = WorkspaceView(
            self.key.device, workspace.reserve(8 * shape[0] * shape[1]), torch.float64, shape
        )
        self.lowered = self.key.backend.lower(self)

    def part(self, rows: range) -> Batch:
        """Some of this batch's parameters, for a back end to lower by themselves."""
        part, own = copy.copy(self), slice(rows.start, rows.stop)
        part.infos, part.places, part.sum_columns = (
            self.infos[own],
            self.places[own],
            self.sum_columns[own],
        )
        count = self.shared.shape[1]
        offset = self.shared.offset + 8 * count * rows.start
        part.shared = self.shared._replace(offset=offset, shape=(len(rows), count))
        staged = self.scratch.staged.items()
        part.scratch = self.scratch._replace(
            transformed=self.scratch.transformed[own],
            staged={(row - rows.start, name): view for (row, name), view in staged if row in rows},
        )
        return part

    def phases(
        self,
        program: Program,
        sums: WorkspaceView,
        when: When,
        total_statistics: WorkspaceView | None = None,
    ) -> Iterator[Phase]:
        """The operations that run `program`.

        A phase ends at each sum over all tensors. A sharded batch also ends one wherever the rule
        yields a reduction, or a transform that needs the other shards.
        """
        sharding, sweeps, own_stacks = self.key.sharding, program.sweeps, self.scratch.stacks
        operations = self.lowered.lowering(program, sums, when, self.statistics, total_statistics)
        first, listed = 0, list[ops.Operation]()
        for end, sweep in enumerate(sweeps, 1):
            parts: list[Part] = [
                (results, holders, term.is_peak)
                for term in sweep.terms
                if sharding and (holders := sharding.holders(term))
                for results in self.lowered.results(term, sums)
            ]
            travelling = own_stacks if sweep.transforms and stacks.cuts_of(self.key) else []
            joint = [self.lowered.results(t, sums)[0] for t in sweep.terms if t.is_joint]
            ends_phase = (sharding and sweep.terms) or travelling or joint or end == len(sweeps)
            if ends_phase or sweep.transforms:
                listed += operations(range(first, end))
                first = end
            if sweep.transforms and not travelling:
                what = f"{self.name}: {program.name}'s transform of {len(own_stacks)} stack(s)"
                listed.append(ops.Call(what, partial(stacks.transform, own_stacks)))
            if ends_phase:
                yield Phase(listed, parts, travelling, joint)
                listed = []

    def staging(self, *names: str, back: bool = False) -> Iterator[ops.Operation]:
        """Copy any staged "param" or "grad" to its staging copy, or else `back` from there."""
        chosen = {at: view for at, view in self.scratch.staged.items() if at[1] in names}
        if chosen:
            listed = ", ".join(f"{name} {self.infos[row].param_index}" for row, name in chosen)
            copies = [(self.places[row], name, view) for (row, name), view in chosen.items()]
            what = f"{'back from' if back else 'to'} staging copies: {listed}"
            yield ops.Copy(what, partial(_copy, copies, back))


# A parameter that was created in inference mode can be written only in inference mode.
@torch.inference_mode()
def _copy(copies: list[tuple[int, str, WorkspaceView]], back: bool, step: StepContext) -> None:
    for place, name, view in copies:
        own, staged = (
            local((step.params if name == "param" else step.grads)[place]),
            view.view(step),
        )
        if own.device != staged.device:
            # torch rearranges an offloaded gradient on the host, so it must have arrived there.
            ring.finish_copies()
        own.copy_(staged) if back else staged.copy_(own)
