"""The kernels that serve a program. Each prints as one line of `print(plan)`."""

from __future__ import annotations

from dataclasses import dataclass

from fusedopt.backends.tables.layout import Column, KernelFormat, KernelOffsets, SlabInstruction
from fusedopt.backends.tables.passes import Pass
from fusedopt.lang.extents import ELEMENTS
from fusedopt.lang.program import Program
from fusedopt.plan.operations import Kernel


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
    #: The instructions of `code`, encoded for the kernel, and their byte offset in the workspace.
    instructions: list[SlabInstruction]
    offset: int

    @property
    def shape_column(self) -> int:
        return Column.PARAM + len(self.program.slots[ELEMENTS])

    def __str__(self) -> str:
        stages = ", ".join(map(str, self.code.stages))
        return f"{self.batch}: {self.program.name}, stages {stages}, over slabs"
