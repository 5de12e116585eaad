"""What the CPU and CUDA back ends share: getting a program's kernels, and listing launches."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusedopt import devices
from fusedopt.backends.native import choice
from fusedopt.backends.native.codegen import kernel_name
from fusedopt.backends.native.finder import CompileError, Finder, Loaded
from fusedopt.backends.native.library import Library
from fusedopt.backends.native.module import import_native
from fusedopt.backends.tables.backend import TableBackend
from fusedopt.backends.tables.kernels import (
    Elementwise,
    PerTensor,
    ProgramKernel,
    Reduce,
    ReduceLines,
    SlabPass,
)
from fusedopt.backends.tables.layout import KernelFormat, KernelOffsets, kernel_format
from fusedopt.lang.gradients import GradStatistics, WeightNorm
from fusedopt.lang.program import Program, Stage
from fusedopt.lang.tracer import trace
from fusedopt.plan import operations as ops
from fusedopt.plan.tiles import CHUNK
from fusedopt.plan.workspace import StepContext
from fusedopt.state.formats import ParamFormat
from fusedopt.state.number_formats import Encoding

#: The elements that one block of a GPU sweeps, in a stage with no sum. Slices that are shorter than
#: a chunk keep the accesses closer together, and leave fewer multiprocessors idle at the end.
SLICE_ELEMENTS = 2048
#: With 8-bit state, instructions limit the speed more than memory does. A longer slice spreads a
#: block's set-up over more elements.
SLICE_OF_CODES = 8192


class CapturingError(RuntimeError):
    """A library is missing during a capture. No other back end may take over because of that."""


class NativeBackend(TableBackend):
    """Drives an `Engine` of csrc/host/engine.h on one device."""

    launches_at_once = True
    #: A step over at least this many elements is worth a few seconds of compiling.
    large_step = 2**20

    def __init__(self, device: torch.device, engine: Any, finder: Finder) -> None:
        self.finder, self._device, self._engine = finder, device, engine
        self._launches = import_native().Launches
        #: The programs and formats of large steps, and the library for each program and format.
        self._large: set[tuple[Program, KernelFormat]] = set()
        self._chosen: dict[tuple[Program, KernelFormat, bool], Loaded] = {}

    @abstractmethod
    def run(self, launches: Any, device: torch.device, step: StepContext) -> None:
        """Make the native call, on the stream or the number of threads that is current now."""

    def prepare(self, program: Program, param_format: ParamFormat, numel: int) -> None:
        super().prepare(program, param_format, numel)
        # A step compiles these only when it needs them, as it builds its plan.
        helpers = [trace(GradStatistics()), *[trace(WeightNorm())] * program.tracks_norms]
        seen = {
            each: choice.as_seen_by(each, kernel_format(param_format))
            for each in (program, *helpers)
        }
        if numel >= self.large_step:
            self._large.update(seen.items())
        self._kernels(program, seen[program])

    def _kernels(self, program: Program, own: KernelFormat) -> Loaded:
        is_large = (program, own) in self._large
        if (key := (program, own, is_large)) not in self._chosen:
            libraries = choice.Libraries(program, own, self.finder.compiler.target.engine)
            self._chosen[key] = self._best_of(libraries, is_large)
        return self._chosen[key]

    def _best_of(self, libraries: choice.Libraries, is_large: bool) -> Loaded:
        try:
            if is_large:
                return self._obtain(libraries.fastest, libraries.specialised)
            return self._obtain(libraries.all, libraries.general)
        except (CompileError, CapturingError):
            if found := self._first_existing(libraries.all):
                return found
            raise

    def _obtain(self, good_enough: Sequence[Library], to_compile: Library) -> Loaded:
        if found := self._first_existing(good_enough):
            return found
        if devices.is_capturing(self._device):
            raise CapturingError(
                f"the kernels of {to_compile.name} would be compiled during a CUDA graph's "
                "capture; take the same step once before capturing"
            )
        return self.finder.new(to_compile)

    def _first_existing(self, libraries: Sequence[Library]) -> Loaded | None:
        return next(filter(None, map(self.finder.existing, libraries)), None)

    def bind(
        self, device: torch.device, kernels: Sequence[ops.Kernel]
    ) -> Callable[[StepContext], None]:
        launches = self._launches(self._engine)
        for kernel in kernels:
            self._append(launches, kernel)
        return functools.partial(self.run, launches, device)

    def _append(self, launches: Any, kernel: ops.Kernel) -> None:
        match kernel:
            case ops.Upload(words=words):
                launches.upload(words)
            case PerTensor(stage=stage):
                launches.per_tensor(*self._args_and_kernel(kernel, "per_tensor", stage))
            case Elementwise(program=program, stage=stage):
                length = _slice_length(program.stages[stage], kernel.format)
                launches.elementwise(*self._args_and_kernel(kernel, "elementwise", stage), length)
            case Reduce(program=program, stage=stage, args=args):
                traced = program.stages[stage]
                launches.reduce(args, traced.first_sum, traced.sums, traced.peaks)
            case ReduceLines(args=args, column=column, slot=slot):
                launches.reduce_lines(args, column, slot, kernel.is_peak)
            case SlabPass(code=code, args=args):
                start = (kernel.offset - args.table) // 8
                sizes = len(code.body), len(code.tail), code.buffers
                arguments = start, *sizes, kernel.shape_column, code.summed_lines
                launches.slab_pass(*self._args_and_kernel(kernel, "slabs"), *arguments)
            case ops.GradStatus(statistics=sums, controls=controls):
                launches.grad_status(sums.offset, sums.shape[1], kernel.skip_nonfinite, controls)

    def _args_and_kernel(
        self, kernel: ProgramKernel, role: str, stage: int | None = None
    ) -> tuple[KernelOffsets, int]:
        own = choice.as_seen_by(kernel.program, kernel.format)
        library = self._kernels(kernel.program, own)
        args = kernel.args._replace(**own._asdict())
        return args, library(kernel_name(kernel.program, role, stage))


def _slice_length(stage: Stage, own: KernelFormat) -> int:
    """A stage with sums needs a block to see a whole chunk, and one in tiles has no slices."""
    if stage.operands or stage.sums:
        return 0 if stage.operands else CHUNK
    return SLICE_OF_CODES if own.state == Encoding.EIGHT_BIT else SLICE_ELEMENTS
