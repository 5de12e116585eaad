"""Combines the gradient statistics of several devices and processes into those of the model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, distributed

from fusedopt.backends.interface import Region, Step
from fusedopt.distributed import collectives
from fusedopt.distributed.dtensors import Peers
from fusedopt.distributed.meshes import Meshes


class Source(NamedTuple):
    """Which processes hold the tensors whose statistics share one array."""

    #: The processes that hold their other shards.
    holders: Sequence[Peers]
    #: "sub-mesh" if the tensors' mesh leaves out some processes, and "plain" if they are not
    #: DTensors. None if their mesh has every process, or if there is only one process.
    scope: Literal["sub-mesh", "plain", None]

    @staticmethod
    def of(holders: Sequence[Peers], position: int, meshes: Meshes | None) -> Source:
        if meshes and position in meshes.on_sub_meshes:
            return Source(holders, "sub-mesh")
        return Source(holders, "plain" if meshes and position in meshes.plain else None)


@dataclass
class Combination:
    """Combines `parts` into `total`, so that all processes get the same sums and `found_inf`.

    Statistics have a column for each position. Row 0 has the sums of squares, and row 1 is nonzero
    where a gradient is not finite.
    """

    parts: dict[Region, Source]
    total: Region
    meshes: Meshes | None
    measures_norm: bool
    skip_nonfinite: bool
    may_skip: bool

    def __call__(self, step: Step) -> None:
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
        # Each position is zero in all parts but one, so these sums are exact in any order.
        for sums in views.keys() - {self.total}:
            rows = slice(1 if self.parts[sums].scope else 0, None)
            total[rows].add_(views[sums][rows].to(total.device))
        if self.measures_norm and self.meshes and (self.meshes.plain or self.meshes.on_sub_meshes):
            total[0].add_(self._squares_of_others(views, self.meshes))

    def _squares_of_others(self, views: dict[Region, Tensor], meshes: Meshes) -> Tensor:
        """For each position, the squared norm of plain tensors and of tensors on sub-meshes.

        A plain tensor counts as a replica, once and with the largest value. Sub-meshes may hold
        different tensors at one position, such as experts, or copies of one tensor. Nothing else
        tells the two cases apart, so sums that are exactly equal are taken for copies, and count
        once.
        """
        ranks = distributed.get_world_size() if meshes.on_sub_meshes else 0
        rows = torch.zeros(
            1 + ranks, self.total.shape[1], dtype=torch.float64, device=self.total.device
        )
        for sums, (_, scope) in self.parts.items():
            if scope:
                row = rows[0 if scope == "plain" else 1 + distributed.get_rank()]
                # The all-reduce of peaks needs the sign bit clear, and a NaN may have it set.
                row.add_(views[sums][0].to(row.device)).abs_()
        collectives.all_reduce([(rows, meshes.everyone, True)])
        ordered = rows[1:].sort(dim=0).values
        distinct = torch.where(ordered[1:] == ordered[:-1], 0, ordered[1:])
        return rows[0] + ordered[:1].sum(0) + distinct.sum(0)
