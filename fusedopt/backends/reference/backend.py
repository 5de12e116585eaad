"""Runs a rule on one tensor after another."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fusedopt.backends.reference.grad_status import norm_in_fp32, write_grad_status
from fusedopt.backends.reference.machine import EagerMachine
from fusedopt.backends.reference.reductions import fold
from fusedopt.lang.extents import TENSOR
from fusedopt.lang.program import Program, Term
from fusedopt.lang.rule import TRANSFORMED, execute
from fusedopt.plan import operations as ops
from fusedopt.plan.backend import Backend, LoweredBatch, Lowering
from fusedopt.plan.batch import Batch
from fusedopt.plan.status import When, skip_flag_of
from fusedopt.plan.workspace import StepContext, WorkspaceView
from fusedopt.state.formats import ParamFormat
from fusedopt.state.number_formats import Encoding
from fusedopt.state.offload import ring


class ReferenceBackend(Backend):
    name = "reference"
    waits_for_device = True

    def prepare(self, program: Program, param_format: ParamFormat, numel: int) -> None:
        """The reference runs everything."""

    def lower(self, batch: Batch) -> LoweredBatch:
        return EagerBatch(batch)

    def bind(
        self, device: torch.device, kernels: Sequence[ops.Kernel]
    ) -> Callable[[StepContext], None]:
        """Bind uploads and the gradient status. Rules run as `Call`s of an `EagerRun` instead."""
        return functools.partial(_launch, device, kernels)

    def describe(self) -> str:
        return "plain PyTorch"


def _launch(device: torch.device, kernels: Sequence[ops.Kernel], step: StepContext) -> None:
    memory, origin, _, words, _ = step.workspaces[device]
    for kernel in kernels:
        if isinstance(kernel, ops.GradStatus):
            write_grad_status(kernel, step)
        else:
            memory[origin // 8 :].copy_(torch.frombuffer(words, dtype=torch.int64))


class EagerBatch(LoweredBatch):
    """Each reduction's results pass through the workspace, where an all-reduce can reach them."""

    def __init__(self, batch: Batch) -> None:
        self.name, self.key, self.infos = batch.name, batch.key, batch.infos
        self.places, self.sum_columns, self.scratch = batch.places, batch.sum_columns, batch.scratch
        self.shared = batch.shared
        dtype = torch.promote_types(self.key.format.tensors["param"].numbers.dtype, torch.float32)
        self._line_results = {}
        for term in (term for stage in self.key.program.stages for term in stage.line_terms):
            numel = sum(term.per.numel(info.shard.shape) for info in self.infos)
            offset = batch.workspace.reserve(numel * dtype.itemsize)
            self._line_results[term] = WorkspaceView(self.key.device, offset, dtype, (numel,))

    def lowering(
        self,
        program: Program,
        sums: WorkspaceView,
        when: When,
        statistics: WorkspaceView | None,
        total_statistics: WorkspaceView | None,
    ) -> Lowering:
        run = EagerRun(self, program, sums, when, statistics, total_statistics)
        what = f"{self.name}: {program.name} in plain PyTorch"
        return lambda sweeps: [ops.Call(what, functools.partial(run.advance, sweeps))]

    def line_results(self, term: Term) -> Sequence[WorkspaceView]:
        return [self._line_results[term]]


@dataclass(eq=False)
class EagerRun:
    """Runs a program on one batch. `LoweredBatch.lowering` explains the fields."""

    batch: EagerBatch
    program: Program
    sums: WorkspaceView
    when: When
    statistics: WorkspaceView | None
    total_statistics: WorkspaceView | None

    # Tensors that were created in inference mode can be written only in inference mode.
    @torch.inference_mode()
    def advance(self, sweeps: range, step: StepContext) -> None:
        """Run these sweeps for every parameter.

        Each parameter's rule is a generator, which is kept in `step.carried` until the next call.
        """
        status = step.workspaces[self.batch.key.device].status
        if self.when is not When.ALWAYS and skip_flag_of(status, self.when):
            return
        if self.batch.key.offloaded:
            # The reference needs no ring. It copies each tensor as it reads or writes it.
            ring.finish_copies()
        if sweeps.start == 0:
            norm = self._norm(fold(total.view(step)[0])) if (total := self.total_statistics) else 0
            terms = (term for sweep in self.program.sweeps for term in sweep.terms)
            places = {term: self._places(term, step) for term in terms}
            rows = range(len(self.batch.infos))
            step.carried[self] = [self._run(row, step, norm, places) for row in rows]
        for run in step.carried[self]:
            # The extra call lets a finished rule end, and so release its temporaries.
            for _ in range(len(sweeps) + (sweeps.stop == len(self.program.sweeps))):
                next(run, None)

    def _norm(self, squares: float) -> float:
        """The root of `squares`, rounded to fp32 as kernels round it.

        A float64 parameter gets the unrounded norm if fp32 would overflow.
        """
        norm, encoding = (
            norm_in_fp32(squares),
            self.batch.key.format.tensors["param"].numbers.encoding,
        )
        return math.sqrt(squares) if math.isinf(norm) and encoding is Encoding.FP64 else norm

    def _places(self, term: Term, step: StepContext) -> Sequence[Tensor]:
        """For each parameter, the part of the workspace that holds its result of `term`."""
        view = self.batch.results(term, self.sums)[0].view(step)
        if term.per == TENSOR:
            return [view[column] for column in self.batch.sum_columns]
        return torch.split(view, [term.per.numel(info.shard.shape) for info in self.batch.infos])

    def _run(
        self, row: int, step: StepContext, grad_norm: float, places: Mapping[Term, Sequence[Tensor]]
    ) -> Iterator[None]:
        batch = self.batch
        info, index, column = batch.infos[row], batch.places[row], batch.sum_columns[row]
        tensors = {
            **(step.states[index] or {}),
            "param": step.params[index],
            "grad": step.grads[index],
        }
        tensors |= {name: batch.scratch.staged[row, name].view(step) for name in info.staged}
        if self.program.transforms:
            tensors[TRANSFORMED] = batch.scratch.transformed[row].view(step)
        if names := self.program.rule.shared_scalars:
            tensors |= zip(names, batch.shared.view(step)[row], strict=True)
        if self.program.rule.counts_steps:
            tensors["step"].add_(1)
        options = step.options.of_group(info.group)
        squares = self.statistics.view(step)[0, column].item() if self.statistics else 0
        norms = {"grad_norm": grad_norm, "tensor_grad_norm": self._norm(squares)}
        machine = EagerMachine(self.program, info, tensors, options, norms)
        results = execute(self.program.rule, machine, self.program.tracks_norms)
        for number, values in enumerate(results):
            terms = self.program.sweeps[number].terms
            pairs = [(places[term][row], value) for term, value in zip(terms, values, strict=True)]
            for place, value in pairs:
                place[...] = value.payload.flatten() if place.ndim else value.payload
            yield
            for place, value in pairs:
                value.payload = place.view(value.payload.shape) if place.ndim else place.item()
