"""Keeps the per-tensor sums of the last step on the device, until the user asks for them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedopt import devices
from fusedopt.plan.plan import StepPlan
from fusedopt.plan.workspace import Workspace, WorkspaceView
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
    grad_norm: float
    #: None without `track_norms`.
    norms: TensorNorms | None


class Measurements:
    """The per-tensor sums of one step.

    If the workspace is small, this holds on to it, so most steps copy nothing. The sums are copied
    out if the workspace is large and must be released, or if a CUDA graph has been captured.
    """

    def __init__(
        self, plan: StepPlan, workspaces: dict[torch.device, Workspace], captures: Captures
    ) -> None:
        self._plan, self._workspaces = plan, workspaces
        self._copies: dict[WorkspaceView, Tensor] = {}
        if captures.options or not plan.is_small:
            for number, view in enumerate(plan.measurements):
                self._copies[view] = captures.copy_of(self._of(view), number)
            self._workspaces = {}

    def _of(self, view: WorkspaceView) -> Tensor:
        return (
            view.within(self._workspaces[view.device]) if self._workspaces else self._copies[view]
        )

    @staticmethod
    def read(parts: Sequence[Measurements]) -> dict[int, Reading]:
        """A reading for each measured parameter, by its index. Waits for the device once."""
        transfers = [
            {view: devices.Transfer(part._of(view)) for view in part._plan.measurements}
            for part in parts
        ]
        readings = {}
        for part, own in zip(parts, transfers, strict=True):
            rows = {view: transfer.read() for view, transfer in own.items()}
            for batch in part._plan.batches:
                assert batch.statistics
                grads, nonfinite = rows[batch.statistics]
                squares = [grads, *rows[batch.norms]] if batch.norms else []
                for info, column in zip(batch.infos, batch.sum_columns, strict=True):
                    norms = [math.sqrt(row[column]) for row in squares]
                    readings[info.param_index] = Reading(
                        nonfinite[column] == 0,
                        math.sqrt(grads[column]),
                        TensorNorms(*norms) if norms else None,
                    )
        return dict(sorted(readings.items()))
