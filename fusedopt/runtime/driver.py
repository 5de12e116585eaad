"""One step, in order: plan, prepare, survey the gradients, judge, update."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedopt.backends import devices
from fusedopt.backends.interface import Operands, Verdict
from fusedopt.lang.survey import Survey
from fusedopt.lang.tracer import Program, trace
from fusedopt.runtime import capture, layout
from fusedopt.runtime.entries import Detour
from fusedopt.runtime.plan import PlannedBatch, Planner
from fusedopt.runtime.snapshot import Snapshot
from fusedopt.runtime.types import RuledGroup, Settings, States


class Outcome(NamedTuple):
    stepped_groups: frozenset[int] = frozenset()
    backends: frozenset[str] = frozenset()
    grad_norm: Tensor | None = None
    skipped: Tensor | None = None


class Driver:
    """What an optimizer remembers from step to step. None of it belongs in a checkpoint."""

    def __init__(self, option_names: Collection[str]) -> None:
        self.last = Outcome()
        self.captures = capture.Captures()
        self._planner = Planner()
        self._option_names = option_names

    def step(
        self,
        groups: Sequence[RuledGroup],
        states: States,
        settings: Settings,
        found_inf: Tensor | None,
    ) -> None:
        snapshot, batches = self._planner.plan(groups, states, settings)
        plain_groups = [ruled.group for ruled in groups]
        if any(map(devices.is_capturing, {planned.batch.device for planned in batches})):
            capture.check(batches, plain_groups, settings)
            self.captures.record(plain_groups, self._option_names)
        elif self.captures:
            self.captures.warn_of_changes(plain_groups)
        tasks = [_Task(planned, snapshot, groups) for planned in batches]

        surveys = settings.skip_nonfinite or any(ruled.options["max_grad_norm"] for ruled in groups)
        may_skip = settings.skip_nonfinite or found_inf is not None
        verdict = None
        if tasks and (surveys or may_skip):
            verdict = self._judge(tasks, surveys, found_inf, bool(settings.skip_nonfinite))
        for task in tasks:
            task.update(verdict)
        self.last = Outcome(
            frozenset(group for planned in batches for group in planned.groups),
            frozenset(planned.backend.name for planned in batches),
            verdict.grad_norm if verdict and surveys else None,
            verdict.skip if verdict and may_skip else None,
        )

    def _judge(
        self, tasks: Sequence[_Task], surveys: bool, found_inf: Tensor | None, skip_nonfinite: bool
    ) -> Verdict:
        """One verdict for all devices. A parameter with no gradient counts as zeros."""
        lead = max(tasks, key=lambda task: not devices.is_host(task.device))
        shape = (trace(Survey()).sum_count, lead.positions if surveys else 1)
        sums = {
            device: torch.zeros(shape, dtype=torch.float64, device=device)
            for device in {task.device for task in (tasks if surveys else [lead])}
        }
        for task in tasks if surveys else ():
            task.survey(sums[task.device])
        with devices.guard(lead.device):
            # Each position is zero on all devices but one, so this sum is exact in any order.
            survey = functools.reduce(torch.add, (part.to(lead.device) for part in sums.values()))
            if found_inf is not None:
                found_inf = torch.as_tensor(found_inf).to(lead.device, torch.float32)
            verdict = self.captures.verdict(lead.device)
            lead.planned.backend.judge(survey, found_inf, skip_nonfinite, verdict)
        return verdict


class _Task:
    """A batch on its way through one step."""

    def __init__(
        self, planned: PlannedBatch, snapshot: Snapshot, groups: Sequence[RuledGroup]
    ) -> None:
        self.planned = planned
        self.device = planned.batch.device
        self.positions = len(snapshot.params)
        self._params = _pick(snapshot.params, planned.positions)
        program = planned.batch.program
        with devices.guard(self.device):
            self._operands = Operands(
                _with_detours(self._params, planned.param_detours),
                _with_detours(_pick(snapshot.grads, planned.positions), planned.grad_detours),
                _pick(snapshot.states, planned.positions),
                {index: _option_values(groups[index], program) for index in planned.groups},
            )
            self._job = planned.backend.prepare(planned.batch, self._operands)
            self._sums = None
            if program.sum_count:
                shape = (program.sum_count, self.positions)
                self._sums = torch.empty(shape, dtype=torch.float64, device=self.device)

    def survey(self, sums: Tensor) -> None:
        with devices.guard(self.device):
            self._job.run(trace(Survey()), sums, None)

    def update(self, verdict: Verdict | None) -> None:
        # Autograd cannot see writes through an address.
        torch.autograd.graph.increment_version(self._params)
        with devices.guard(self.device):
            local_verdict = verdict and Verdict(verdict.memory.to(self.device))
            self._job.run(self.planned.batch.program, self._sums, local_verdict)
            for row in self.planned.param_detours:
                self._params[row].copy_(self._operands.params[row])


def _pick(everyone: list[Any], positions: list[int]) -> list[Any]:
    return everyone if len(positions) == len(everyone) else [everyone[i] for i in positions]


def _with_detours(tensors: list[Tensor], detours: Mapping[int, Detour]) -> list[Tensor]:
    tensors = tensors.copy()
    for row, (strides, dtype) in detours.items():
        tensors[row] = layout.laid_out(tensors[row], strides, dtype, tensors[row].device)
    return tensors


def _option_values(ruled: RuledGroup, program: Program) -> list[Any]:
    values = [ruled.options[name] for name in program.options]
    # Copying a CPU tensor to a GPU would wait for the GPU; reading it waits for nothing.
    return [v.item() if isinstance(v, Tensor) and devices.is_host(v.device) else v for v in values]
