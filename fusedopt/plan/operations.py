"""The operations that a plan lists. Each prints as one line of `print(plan)`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from fusedopt.backends.tables.layout import Column, KernelFormat, KernelOffsets, SlabInstruction
from fusedopt.backends.tables.passes import Pass
from fusedopt.lang.extents import ELEMENTS
from fusedopt.lang.program import Program
from fusedopt.plan.backend import Backend, StepContext, WorkspaceView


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
class ProgramKernel(Kernel):
    """A kernel that serves a program, for every tensor of one table."""

    batch: str
    program: Program
    #: How the batch's elements are stored, even if this table is one of lines.
    format: KernelFormat
    args: KernelOffsets


@dataclass
class StageKernel(ProgramKernel):
    stage: int

    def __str__(self) -> str:
        title = f"{self.batch}: {self.program.name}, stage {self.stage}"
        stage = self.program.stages[self.stage]
        in_tiles = isinstance(self, Elementwise) and stage.operands
        return f"{title}, over {'tiles' if in_tiles else stage.extent.name}"


class PerTensor(StageKernel):
    """For each tensor, computes the stage's coefficients and updates the per-tensor state."""


class Elementwise(StageKernel):
    """For each chunk or tile, updates the values and leaves a partial result of each term."""


class Reduce(StageKernel):
    """For each tensor, combines the partial results of its chunks."""


@dataclass
class ReduceLines(StageKernel):
    """For each line, combines the partial results that `column` describes into `slot`."""

    column: int
    slot: int
    is_peak: bool


@dataclass
class SlabPass(ProgramKernel):
    """For each slab, runs several stages, and the sums over local lines between them."""

    code: Pass
    #: The instructions of `code`, encoded for the engines, and their byte offset in the workspace.
    instructions: list[SlabInstruction]
    offset: int

    @property
    def shape_column(self) -> int:
        return Column.PARAM + len(self.program.slots[ELEMENTS])

    def __str__(self) -> str:
        stages = ", ".join(map(str, self.code.stages))
        return f"{self.batch}: {self.program.name}, stages {stages}, over slabs"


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


class AllReduce(Call):
    """Completes sums and peaks over the processes that hold the shards."""


class AllToAll(Call):
    """Gathers sharded tensors on their owners, transforms them, and returns the shards."""


Operation = Kernel | Call
