"""What joins the tensors of a rule: sums over all of them, and the scalars that they share.

Kernels know nothing of either. They leave a sum for each tensor, and find the total in its place.
Each tensor also has a copy of the shared scalars, and all tensors compute the same new values.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fusedopt.distributed.meshes import Meshes
from fusedopt.lang import RuleError
from fusedopt.lang.program import Program
from fusedopt.plan.batch import Batch
from fusedopt.plan.copies import Held, Source, total_of_others
from fusedopt.plan.workspace import StepContext, WorkspaceView


def check_alike(programs: Iterable[Program]) -> None:
    """Raise unless these variants of a rule agree on all that joins their tensors."""

    def outline(program: Program) -> object:
        stored = {program.scalars[i] for stage in program.stages for i in stage.scalar_stores}
        sums = tuple(len(sweep.joint_slots) for sweep in program.sweeps if sweep.joint_slots)
        return sums, tuple((name, name in stored) for name in program.rule.shared_scalars)

    if len(names := {outline(each): each.name for each in programs}) > 1:
        raise RuleError(
            f"the variants {' and '.join(names.values())} must yield the same sums over "
            "ALL_TENSORS, and declare and assign the same shared_scalars"
        )


@dataclass
class JointSums:
    """Replaces each tensor's sums by their totals over all tensors, devices and processes."""

    #: Each batch, the processes that hold its tensors, and its `Phase.joint`.
    parts: Sequence[tuple[Batch, Source, Sequence[WorkspaceView]]]
    device: torch.device
    meshes: Meshes | None

    def __call__(self, step: StepContext) -> None:
        views = [[row.view(step) for row in rows] for _, _, rows in self.parts]
        sums, held = list[Tensor](), list[Held]()
        for (batch, source, _), own in zip(self.parts, map(torch.stack, views), strict=True):
            if source.scope:
                places = dict(zip(batch.sum_columns, batch.places, strict=True))
                # `Held` takes no negative sums, so the two signs travel apart.
                held.append(Held(torch.stack([own, -own]).clamp_(min=0), source, places))
                own = torch.zeros_like(own)
            sums.append(own.to(self.device))
        # Each column is zero in all parts but one, so these sums are exact in any order.
        columns = functools.reduce(torch.add, sums)
        if self.meshes and self.meshes.has_others:
            gains, losses = total_of_others(held, columns.expand(2, -1, -1), self.meshes, step)
            columns = columns + (gains - losses)
        totals = _sum_in_any_order(columns)
        for rows in views:
            for row, total in zip(rows, totals, strict=True):
                row.copy_(total)


def _sum_in_any_order(rows: Tensor) -> Tensor:
    """Each row's sum, with the same bits on every device. It is NaN unless all terms are finite.

    Adding and subtracting a large anchor rounds all terms to multiples of one small unit, so that
    no partial sum needs rounding. Of a thousand terms, each keeps 40 bits of the largest.
    """
    anchor = rows.abs().amax(1, keepdim=True) * (4 * rows.shape[1])
    return (rows + anchor).sub_(anchor).sum(1)


def hand_out(batches: Sequence[Batch], step: StepContext) -> None:
    for batch in batches:
        batch.shared.view(step).copy_(step.shared)


def take_back(batch: Batch, step: StepContext) -> None:
    step.shared.copy_(batch.shared.view(step)[0])
