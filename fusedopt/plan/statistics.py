"""Combines the gradient statistics of several devices and processes into those of the model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, distributed

from fusedopt._torch import local
from fusedopt.distributed import collectives
from fusedopt.distributed.dtensors import Peers
from fusedopt.distributed.meshes import Meshes
from fusedopt.plan.workspace import StepContext, WorkspaceView
from fusedopt.state.offload import ring

#: A fingerprint covers at most this many elements of a gradient, evenly spread.
_SAMPLE = 1024


class Source(NamedTuple):
    """Which processes hold the tensors whose statistics share one array."""

    #: The processes that hold their other shards.
    holders: Sequence[Peers]
    #: "sub-mesh" if the tensors' mesh leaves out some processes, and "plain" if they are not
    #: DTensors. None if their mesh has every process, or if there is only one process.
    scope: Literal["sub-mesh", "plain", None]

    @staticmethod
    def of(holders: Sequence[Peers], param_index: int, meshes: Meshes | None) -> Source:
        if meshes and param_index in meshes.on_sub_meshes:
            return Source(holders, "sub-mesh")
        return Source(holders, "plain" if meshes and param_index in meshes.plain else None)


@dataclass
class Combination:
    """Combines `parts` into `total`, so that all processes get the same sums and `found_inf`.

    Statistics have a column for each parameter. Row 0 has the sums of squares, and row 1 is nonzero
    where a gradient is not finite.
    """

    parts: dict[WorkspaceView, Source]
    #: For each part, the column of each of its tensors, and that tensor's place in the step's
    #: lists.
    members: dict[WorkspaceView, list[tuple[int, int]]]
    total: WorkspaceView
    meshes: Meshes | None
    measures_norm: bool
    skip_nonfinite: bool
    may_skip: bool

    def __call__(self, step: StepContext) -> None:
        views = {sums: sums.view(step) for sums in self.parts}
        # Each item has the values, the processes to reduce them over, and whether they are peaks.
        reduced = [(views[sums], source.holders, False) for sums, source in self.parts.items()]
        # Replicas must learn of an overflow too: if only some skipped, they would drift apart.
        if self.meshes and self.may_skip:
            flags = [] if step.found_inf is None else [step.found_inf.sum()]
            flags += [
                v[1].sum().to(self.total.device) for v in views.values() if self.skip_nonfinite
            ]
            step.found_inf = torch.stack(flags).sum().float()
            reduced.insert(0, (step.found_inf, self.meshes.everyone, False))
        collectives.all_reduce(reduced)

        total = self.total.view(step)
        # Each column is zero in all parts but one, so these sums are exact in any order.
        for sums in views.keys() - {self.total}:
            rows = slice(1 if self.parts[sums].scope else 0, None)
            total[rows].add_(views[sums][rows].to(total.device))
        if self.measures_norm and self.meshes and self.meshes.has_others:
            total[0].add_(self._squares_of_others(step, views, self.meshes))

    def _squares_of_others(
        self, step: StepContext, views: dict[WorkspaceView, Tensor], meshes: Meshes
    ) -> Tensor:
        """For each parameter, the squared norm of plain tensors and of tensors on sub-meshes.

        Processes may hold different tensors under one index, such as experts, or copies of one
        tensor, and only the values tell the two cases apart. Gradients count once if they have
        equal sums of squares and equal fingerprints.
        """
        shape = 2, distributed.get_world_size(), self.total.shape[1]
        rows = torch.zeros(shape, dtype=torch.float64, device=self.total.device)
        squares, prints = rows[:, distributed.get_rank()]
        others = {sums: source for sums, source in self.parts.items() if source.scope}
        own_prints = {sums: self._fingerprints(step, sums) for sums in others}
        collectives.all_reduce((own_prints[s], others[s].holders, False) for s in others)
        for sums in others:
            # The all-reduce of peaks needs the sign bit clear, and a NaN may have it set.
            squares.add_(views[sums][0].to(rows.device)).abs_()
            prints.add_(own_prints[sums].to(rows.device))
        collectives.all_reduce([(rows, meshes.everyone, True)])
        # Sorting by both keys brings the copies of a tensor together.
        for key in (1, 0):
            rows = rows.gather(1, rows[key].argsort(dim=0, stable=True).expand(shape))
        is_copy = (rows[:, 1:] == rows[:, :-1]).all(0)
        return rows[0, 0] + torch.where(is_copy, 0, rows[0, 1:]).sum(0)

    def _fingerprints(self, step: StepContext, sums: WorkspaceView) -> Tensor:
        """For each parameter, a whole number that depends on the bits of a gradient's sample."""
        samples = torch.zeros(sums.shape[1], _SAMPLE, dtype=torch.float32, device=sums.device)
        # After a failed rank check, a process repeats the collectives with no gradients.
        for column, place in self.members[sums] if step.grads else ():
            grad = local(step.grads[place]).detach()
            if grad.device != sums.device:
                ring.finish_copies()
            flat = (
                torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad
            ).flatten()
            sample = flat[:: flat.numel() // _SAMPLE + 1]
            samples[column, : len(sample)] = sample
        weights = torch.arange(1, 2 * _SAMPLE, 2, device=sums.device)
        # Below this prime, the fingerprints of all shards add up exactly in float64.
        return ((samples.view(torch.int32) * weights).sum(1) % (2**31 - 1)).double()
