"""The gradient status, which is a step's global norm and its decision to skip, and their history.

Both stay on the device, where kernels read them, so that the host never waits for a decision.
"""

from __future__ import annotations

from enum import IntEnum

import torch
from torch import Tensor

#: A gradient status is the norm as a float32, followed at this byte by the flag to skip the step.
SKIP_BYTE = 4
#: A step has two statuses of this size. The second has the opposite skip flag, so the kernels that
#: read it (`When.SKIPPED`) run only if the step is skipped.
STATUS_BYTES = 8
#: `skip_spikes` compares a norm with the last `SPIKE_WINDOW` norms. It finds no spike until it has
#: seen `LEAST_NORMS`.
SPIKE_WINDOW, LEAST_NORMS = 128, 64


class When(IntEnum):
    """In which steps a kernel does its work. In the others it is launched, and leaves at once."""

    #: The kernel reads its gradient status from the zero word at offset 0 of the workspace, which
    #: never says to skip.
    ALWAYS = 0
    TAKEN = 1
    SKIPPED = 2


class History(IntEnum):
    """The float64 numbers that the gradient status kernel keeps from step to step."""

    #: How many steps were skipped: in all, and since the last one that was taken.
    SKIPPED = 0
    IN_A_ROW = 1
    #: How many norms have entered the window, which is a ring buffer. The nth norm is stored at
    #: index WINDOW + n % SPIKE_WINDOW.
    NORMS_SEEN = 2
    WINDOW = 3


def new_status(device: torch.device) -> Tensor:
    return torch.empty(2 * STATUS_BYTES // 4, dtype=torch.float32, device=device)


def grad_norm_of(status: Tensor) -> Tensor:
    return status[0]


def skip_flag_of(status: Tensor, when: When = When.TAKEN) -> Tensor:
    return status.view(torch.bool)[SKIP_BYTE + STATUS_BYTES * (when is When.SKIPPED)]


def recent_norms(history: Tensor) -> list[float]:
    """The recent norms that a `History` holds, oldest first. Waits for the device."""
    values = history.tolist()
    seen = int(values[History.NORMS_SEEN])
    numbers = range(max(0, seen - SPIKE_WINDOW), seen)
    return [values[History.WINDOW + number % SPIKE_WINDOW] for number in numbers]
