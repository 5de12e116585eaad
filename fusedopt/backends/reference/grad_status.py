"""Decides whether a step is skipped, and keeps the history of those decisions."""

from __future__ import annotations

import functools
import math
import operator

import torch
from torch import Tensor

from fusedopt.backends.reference.arithmetic import ON_SCALARS
from fusedopt.backends.reference.reductions import fold
from fusedopt.plan import operations as ops
from fusedopt.plan.status import (
    LEAST_NORMS,
    SPIKE_WINDOW,
    History,
    When,
    grad_norm_of,
    recent_norms,
    skip_flag_of,
)
from fusedopt.plan.workspace import StepContext


def norm_in_fp32(squares: float) -> float:
    exact = torch.tensor(ON_SCALARS["sqrt"](squares), dtype=torch.float64, device="cpu")
    return exact.float().item()


def write_grad_status(kernel: ops.GradStatus, step: StepContext) -> None:
    squares, nonfinite = map(fold, kernel.statistics.view(step)[:2])
    norm, history = norm_in_fp32(squares), step.history
    skip = bool(step.found_inf) or (kernel.skip_nonfinite and nonfinite != 0)
    if history is not None:
        if kernel.skips_spikes and not skip:
            limit = step.options.settings.skip_spikes or 0
            skip = not math.isfinite(norm) or _note_norm(history, norm, float(limit))
        history[History.SKIPPED] += skip
        history[History.IN_A_ROW] = history[History.IN_A_ROW] + 1 if skip else 0
    status = step.workspaces[kernel.device].status
    grad_norm_of(status).fill_(norm)
    skip_flag_of(status).fill_(skip)
    skip_flag_of(status, When.SKIPPED).fill_(not skip)


def _note_norm(history: Tensor, norm: float, limit: float) -> bool:
    """Add `norm` to the window, and return whether it is a spike, as grad_status.h explains."""
    norms, bound, most = recent_norms(history), 0.0, 0.0
    if norms:
        # This avoids `sum`, which since Python 3.12 compensates for rounding errors.
        mean = functools.reduce(operator.add, norms) / len(norms)
        squares = functools.reduce(operator.add, ((each - mean) * (each - mean) for each in norms))
        bound = mean + limit * math.sqrt(squares / max(len(norms) - 1, 1))
        most = max(bound, 2 * norms[-1])
    place = History.WINDOW + int(history[History.NORMS_SEEN]) % SPIKE_WINDOW
    history[place] = most if 0 < most < norm else norm
    history[History.NORMS_SEEN] += 1
    return len(norms) >= LEAST_NORMS and norm > bound
