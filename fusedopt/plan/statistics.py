"""Combines the gradient statistics of several devices and processes into those of the model."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fusedopt.distributed import collectives
from fusedopt.distributed.meshes import Meshes
from fusedopt.plan.copies import Held, Source, total_of_others
from fusedopt.plan.workspace import StepContext, WorkspaceView


@dataclass
class Combination:
    """Combines `parts` into `total`, so that all processes get the same sums and `found_inf`.

    Statistics have a column for each parameter. Row 0 has the sums of squares, and row 1 is nonzero
    where a gradient is not finite.
    """

    parts: dict[WorkspaceView, Source]
    #: The `Held.places` of each part.
    members: dict[WorkspaceView, dict[int, int]]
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
            held = [
                Held(views[sums][0], source, self.members[sums])
                for sums, source in self.parts.items()
                if source.scope
            ]
            total[0].add_(total_of_others(held, total[0], self.meshes, step))
