"""What an optimizer tells of its last step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from fusedopt.plan.plan import StepPlan
from fusedopt.plan.status import grad_norm_of
from fusedopt.state.types import Group, parameter_keys
from fusedopt.step.history import StepHistory
from fusedopt.step.in_backward import InBackward
from fusedopt.step.measurements import Measurements, Reading, TensorNorms
from fusedopt.step.runner import Runner, skip_flag


class _Replaceable:
    """A property that gives way to an attribute, for scripts that keep a count of that name."""

    def __init__(self, read: Callable[[Any], Tensor]) -> None:
        self._read, self.__doc__ = read, read.__doc__

    # Python prefers an attribute to a descriptor only if the descriptor has no `__set__`.
    def __get__(self, instance: Any, owner: type | None = None) -> Tensor:
        return cast(Tensor, self) if instance is None else self._read(instance)


class Reports:
    """A part of `FusedOptimizer`. No property here waits for the device, and both methods do."""

    param_groups: list[Group]
    _runner: Runner
    _history: StepHistory
    _backward: InBackward

    @property
    def _last_runners(self) -> Sequence[Runner]:
        """Those that took the last step: one, or one for each bucket of a step inside backward."""
        return self._backward.last_runners or (self._runner,)

    @property
    def step_plan(self) -> StepPlan | None:
        """The plan of the last step, or None before the first. Print it to see what a step does.

        After a step inside backward, it is the plan of the last bucket.
        """
        return self._last_runners[-1].plan

    @property
    def backends_used(self) -> frozenset[str]:
        """The names of the back ends that ran the last step."""
        plans = [runner.plan for runner in self._last_runners if runner.plan]
        return frozenset(batch.key.backend.name for plan in plans for batch in plan.batches)

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's norm of all gradients, unscaled and unclipped; None if not computed."""
        norms = [
            grad_norm_of(s.status) for s in self._last_runners if s.plan and s.plan.measures_norm
        ]
        if len(norms) > 1:
            stacked = torch.stack([norm.to(norms[0].device) for norm in norms])
            return stacked.double().square().sum().sqrt().float()
        return norms[0] if norms else None

    @property
    def step_skipped(self) -> Tensor | None:
        """Whether the last step was skipped, as a 0-d bool tensor; None if nothing could skip.

        A step inside backward skips each tensor on its own, and counts only if it skipped them all.
        """
        return skip_flag(self._last_runners)

    @_Replaceable
    def skipped_steps(self) -> Tensor:
        """How many steps this run has skipped, even before a resume, as a 0-d int64 tensor."""
        return self._history.skipped()

    def nonfinite_grads(self) -> list[str]:
        """The names of the parameters whose gradient had an infinity or a NaN in the last step.

        A value so large that its square is infinite counts too. That step must have read the
        gradients, as it does with clipping, `skip_nonfinite`, `skip_spikes` or `track_norms`.
        """
        readings = self._readings("nonfinite_grads", "skip_nonfinite=True or track_norms=True")
        return [name for name, reading in readings.items() if not reading.is_finite]

    def tensor_norms(self) -> dict[str, TensorNorms]:
        """For the name of each parameter in the last step, its `grad`, `weight` and `update` norms.

        That step must have had `track_norms=True`.
        """
        readings = self._readings("tensor_norms", "track_norms=True")
        norms = {name: reading.norms for name, reading in readings.items() if reading.norms}
        if len(norms) < len(readings):
            raise _not_measured("tensor_norms", "track_norms=True")
        return norms

    def _readings(self, method: str, remedy: str) -> dict[str, Reading]:
        with self._runner.guard.lock:
            if self.step_plan is None:
                raise RuntimeError(f"{method}() describes the last step, and there has been none")
            parts = [runner.measurements for runner in self._last_runners if runner.measurements]
            if self.step_plan.batches and not parts:
                raise _not_measured(method, remedy)
            names = parameter_keys(self.param_groups)
            return {names[index]: own for index, own in Measurements.read(parts).items()}


def _not_measured(method: str, remedy: str) -> RuntimeError:
    return RuntimeError(f"the last step did not measure what {method}() reports; pass {remedy}")
