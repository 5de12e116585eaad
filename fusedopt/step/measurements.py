"""Keeps the per-tensor sums of the last step on the device, until the user asks for them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedopt import devices
from fusedopt.plan.backend import Buffers, WorkspaceView
from fusedopt.plan.plan import StepPlan
from fusedopt.step.graphs import Captures


class TensorNorms(NamedTuple):
    """The 2-norms of one whole tensor in one step."""

    #: The gradient's norm, after unscaling and before clipping.
    grad: float
    #: The weight's norm after the step. For a 16-bit weight, it is that of the fp32 master, or else
    #: of the new value before rounding.
    weight: float
    #: The norm of the weight's change, including weight decay. It is 0 if the step was skipped.
    update: float


class Reading(NamedTuple):
    is_finite: bool
    #: None without `track_norms`.
    norms: TensorNorms | None


class Measurements:
    """The per-tensor sums of one step.

    If the workspace is small, this holds on to it, so most steps copy nothing. The sums are copied
    out if the workspace is large and must be released, or if a CUDA graph has been captured.
    """

    def __init__(
        self, plan: StepPlan, buffers: dict[torch.device, Buffers], captures: Captures
    ) -> None:
        self._plan, self._buffers = plan, buffers
        self._copies: dict[WorkspaceView, Tensor] = {}
        if captures.options or not plan.is_small:
            for number, region in enumerate(plan.measurements):
                self._copies[region] = captures.copy_of(self._of(region), number)
            self._buffers = {}

    def _of(self, region: WorkspaceView) -> Tensor:
        return (
            region.within(self._buffers[region.device]) if self._buffers else self._copies[region]
        )

    @staticmethod
    def read(parts: Sequence[Measurements]) -> dict[int, Reading]:
        """A reading for each position that was measured, in order. Waits for the device once."""
        transfers = [
            {region: devices.Transfer(part._of(region)) for region in part._plan.measurements}
            for part in parts
        ]
        readings = {}
        for part, own in zip(parts, transfers, strict=True):
            rows = {region: transfer.read() for region, transfer in own.items()}
            for batch in part._plan.batches:
                assert batch.statistics
                grads, nonfinite = rows[batch.statistics]
                squares = [grads, *rows[batch.norms]] if batch.norms else []
                for param_index in (info.param_index for info in batch.infos):
                    norms = [math.sqrt(row[param_index]) for row in squares]
                    readings[param_index] = Reading(
                        nonfinite[param_index] == 0, TensorNorms(*norms) if norms else None
                    )
        return dict(sorted(readings.items()))
