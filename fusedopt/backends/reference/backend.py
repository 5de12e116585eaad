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
from fusedopt.plan.backend import Backend, ParamInfo, StepContext, WorkspaceView
from fusedopt.plan.status import When, skip_flag_of
from fusedopt.state.formats import ParamFormat
from fusedopt.state.number_formats import Encoding


class ReferenceBackend(Backend):
    name = "reference"
    uses_tables = False

    def prepare(self, program: Program, param_format: ParamFormat, numel: int) -> None:
        """The reference runs everything."""

    def bind(
        self, device: torch.device, kernels: Sequence[ops.Kernel]
    ) -> Callable[[StepContext], None]:
        """Bind uploads and the gradient status. Rules run as `Call`s of an `EagerRun` instead."""
        return functools.partial(_launch, device, kernels)

    def describe(self) -> str:
        return "plain PyTorch"


def _launch(device: torch.device, kernels: Sequence[ops.Kernel], step: StepContext) -> None:
    workspace, origin, _, words, _, _ = step.buffers[device]
    for kernel in kernels:
        if isinstance(kernel, ops.GradStatus):
            write_grad_status(kernel, step)
        else:
            workspace[origin // 8 :].copy_(torch.frombuffer(words, dtype=torch.int64))


@dataclass(eq=False)
class EagerRun:
    """Runs a program on one batch. `indices` are the entries' places in a `StepContext`'s lists."""

    program: Program
    infos: Sequence[ParamInfo]
    indices: Sequence[int]
    #: The results of each term pass through the workspace, where an all-reduce can complete them.
    results: Mapping[Term, WorkspaceView]
    when: When
    #: The gradient statistics of the whole model and of this batch, if the step computes them.
    total_statistics: WorkspaceView | None
    statistics: WorkspaceView | None
    #: For each entry, the scratch memory on which the rule's `transform` works.
    transformed: Sequence[WorkspaceView]

    # Tensors that were created in inference mode can be written only in inference mode.
    @torch.inference_mode()
    def advance(self, sweeps: range, step: StepContext) -> None:
        """Run these sweeps for every parameter.

        Each parameter's rule is a generator, which is kept in `step.carried` until the next call.
        """
        status = step.buffers[self.infos[0].key.device].status
        if self.when is not When.ALWAYS and skip_flag_of(status, self.when):
            return
        if sweeps.start == 0:
            norm = self._norm(fold(total.view(step)[0])) if (total := self.total_statistics) else 0
            places = {term: self._places(term, step) for term in self.results}
            rows = range(len(self.infos))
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
            self.infos[0].key.format.tensors["param"].numbers.encoding,
        )
        return math.sqrt(squares) if math.isinf(norm) and encoding is Encoding.FP64 else norm

    def _places(self, term: Term, step: StepContext) -> Sequence[Tensor]:
        """For each entry, the part of the workspace that holds its result of `term`."""
        view = self.results[term].view(step)
        if term.per == TENSOR:
            return [view[info.param_index] for info in self.infos]
        return torch.split(view, [term.per.numel(info.shard.shape) for info in self.infos])

    def _run(
        self, row: int, step: StepContext, grad_norm: float, places: Mapping[Term, Sequence[Tensor]]
    ) -> Iterator[None]:
        info, index = self.infos[row], self.indices[row]
        tensors = {**step.states[index], "param": step.params[index], "grad": step.grads[index]}
        tensors |= {name: step.carried[name, index] for name in info.staged}
        if self.program.transforms:
            tensors[TRANSFORMED] = self.transformed[row].view(step)
        if self.program.rule.counts_steps:
            tensors["step"].add_(1)
        options = step.options.of_group(info.group)
        squares = self.statistics.view(step)[0, info.param_index].item() if self.statistics else 0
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
