"""The operations that a plan lists. Each prints as one line of `print(plan)`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from fusedopt.plan.backend import Backend
from fusedopt.plan.workspace import StepContext, WorkspaceView


@dataclass
class Kernel:
    """An operation that a back end launches."""

    backend: Backend
    device: torch.device


@dataclass
class Upload(Kernel):
    """Copies the tables and options from the host into the workspace."""

    words: int

    def __str__(self) -> str:
        return f"{8 * self.words} bytes"


@dataclass
class GradStatus(Kernel):
    """Turns the gradient statistics and a scaler's flag into the norm and the decision to skip."""

    statistics: WorkspaceView
    skip_nonfinite: bool
    reads_found_inf: bool
    skips_spikes: bool
    #: The byte offset in the workspace of two words that each step fills in. The first is the
    #: address of the `History`, and the second is `skip_spikes` as a float64. Either is 0 if
    #: unused.
    controls: int

    def __str__(self) -> str:
        causes = ["a non-finite gradient"] * self.skip_nonfinite
        causes += ["a spike in the norm"] * self.skips_spikes
        causes += ["a flag from the scaler or another rank"] * self.reads_found_inf
        return f"skip on {' or '.join(causes)}" if causes else "the global norm"


@dataclass
class Call:
    """Work that torch does, outside autograd."""

    what: str
    function: Callable[[StepContext], object]

    def __str__(self) -> str:
        return self.what

    def __call__(self, step: StepContext) -> None:
        with torch.no_grad():
            self.function(step)


class Copy(Call):
    """Copies tensors."""


class Visit(Call):
    """Uploads offloaded tensors into the ring, runs kernels on them, and downloads the results."""


class AllReduce(Call):
    """Completes sums and peaks over the processes that hold the shards."""


class AllToAll(Call):
    """Gathers sharded tensors on their owners, transforms them, and returns the shards."""


Operation = Kernel | Call
