"""Decides whether a step is skipped, and keeps the history of those decisions."""

from __future__ import annotations

import functools
import math
import operator

import torch
from torch import Tensor

from fusedopt.backends import operations as ops
from fusedopt.backends.interface import Step
from fusedopt.backends.reference.arithmetic import ON_SCALARS
from fusedopt.backends.reference.reductions import fold
from fusedopt.backends.table import (
    LEAST_NORMS,
    SPIKE_WINDOW,
    History,
    When,
    grad_norm_of,
    recent_norms,
    skip_flag_of,
)


def norm_in_fp32(squares: float) -> float:
    exact = torch.tensor(ON_SCALARS["sqrt"](squares), dtype=torch.float64, device="cpu")
    return exact.float().item()


def write_grad_status(kernel: ops.GradStatus, step: Step) -> None:
    squares, nonfinite = map(fold, kernel.statistics.view(step)[:2])
    norm, history = norm_in_fp32(squares), step.history
    skip = bool(step.found_inf) or (kernel.skip_nonfinite and nonfinite != 0)
    if history is not None:
        if kernel.skips_spikes and not skip:
            limit = step.options.settings.skip_spikes
            skip = not math.isfinite(norm) or _note_norm(history, norm, float(limit))
        history[History.SKIPPED] += skip
        history[History.IN_A_ROW] = history[History.IN_A_ROW] + 1 if skip else 0
    status = step.buffers[kernel.device].status
    grad_norm_of(status).fill_(norm)
    skip_flag_of(status).fill_(skip)
    skip_flag_of(status, When.SKIPPED).fill_(not skip)


def _note_norm(history: Tensor, norm: float, limit: float) -> bool:
    """Return whether `norm` is a spike compared with the window, and add it to the window."""
    norms = recent_norms(history)
    history[History.WINDOW + int(history[History.NORMS_SEEN]) % SPIKE_WINDOW] = norm
    history[History.NORMS_SEEN] += 1
    if len(norms) < LEAST_NORMS:
        return False
    # This avoids `sum`, which since Python 3.12 compensates for rounding errors. Kernels do not.
    mean = functools.reduce(operator.add, norms) / len(norms)
    squares = functools.reduce(operator.add, ((each - mean) * (each - mean) for each in norms))
    return norm > mean + limit * math.sqrt(squares / (len(norms) - 1))
