"""Builds a new plan when the last step's no longer fits, and validates only what it must.

A step repeats a check only when the thing that was checked has changed:

    only addresses             no two tensors may now share memory; the last plan runs
    a group's lr               the number is written into the options
    any other option           that group is validated again
    which gradients there are  a new plan, which validates only parameters that are new to it
    a signature or a setting   all parameters of the step are validated, and their state prepared
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from fusedopt.distributed.meshes import Meshes
from fusedopt.plan.options import OptionTable
from fusedopt.plan.params import ParamInfo
from fusedopt.plan.plan import PlanKey, StepPlan
from fusedopt.schema import Schema
from fusedopt.state.types import Change, Group, States
from fusedopt.step.counts import GroupCounts
from fusedopt.step.inputs import InputReader, StepInputs
from fusedopt.step.validation import Validated, Validator, locate


class Planned(NamedTuple):
    plan: StepPlan
    #: What to run the plan on. It has any state that was created or converted for this step.
    inputs: StepInputs
    #: These install that state. Until they are called, the optimizer's own state is unchanged.
    changes: Sequence[Change] = ()


class Planner(ABC):
    """All that a `Runner` leaves to others when something has changed since the last step."""

    #: This changes whenever the plans that were built so far have become outdated.
    version = 0

    def __init__(self) -> None:
        self.reader = InputReader()

    @abstractmethod
    def plan(
        self,
        inputs: StepInputs,
        groups: Sequence[Group],
        states: States,
        options: OptionTable,
        key: PlanKey,
    ) -> Planned:
        """Raises if these tensors cannot be stepped. Writes nothing."""

    @abstractmethod
    def overwritten_gradient(self, inputs: StepInputs, groups: Sequence[Group], place: int) -> str:
        """The error message for a gradient that shares memory with a tensor which a step writes."""


class OptimizerPlanner(Planner):
    """Remembers each parameter that has passed validation, by its signature.

    Any subset of those can be stepped without validating again, unless two share memory. That keeps
    a mixture of experts fast, in which a different subset has gradients on each step.

    Only a parameter's latest signature counts. A parameter that is cast to fp16 and back has its
    old signature, but its master must be converted again.
    """

    def __init__(self, schema: Schema, counts: GroupCounts | None) -> None:
        super().__init__()
        self._takes_sparse = schema.takes_sparse
        self._validator = Validator(schema, counts.starting_count if counts else None)
        self._infos: dict[Hashable, ParamInfo] = {}
        #: The key of each parameter in `_infos`, by the parameter's id.
        self._latest: dict[int, Hashable] = {}

    def plan(
        self,
        inputs: StepInputs,
        groups: Sequence[Group],
        states: States,
        options: OptionTable,
        key: PlanKey,
    ) -> Planned:
        def read_again(grads: list[torch.Tensor], own_states: list[object]) -> StepInputs:
            versions = (options.versions[group] for group, _, _ in locate(inputs, groups))
            return self.reader.read_again(inputs, versions, grads, own_states)

        if self._takes_sparse and any(grad.layout != torch.strided for grad in inputs.grads):
            inputs = read_again([grad.detach().to_dense() for grad in inputs.grads], inputs.states)
        meshes = Meshes.of_groups(groups) if key.needs_peers else None
        if (infos := self._known(inputs)) is not None:
            return Planned(StepPlan((infos, list(range(len(infos)))), key, meshes), inputs)
        found = self._validator.validate(inputs, groups, states, options)
        # New or converted state changes the signatures.
        after = read_again(inputs.grads, list(map(found.states.__getitem__, inputs.params)))
        if not {*inputs.storages, *found.storages}.issuperset(after.storages):
            raise RuntimeError(
                "another thread replaced a parameter or a tensor's `.data` while the step was "
                "checking it; no step was taken"
            )
        plan = StepPlan((list(found.infos.values()), list(found.infos)), key, meshes)
        return Planned(plan, after, [*found.changes, partial(self._remember, found, after, states)])

    def overwritten_gradient(self, inputs: StepInputs, groups: Sequence[Group], place: int) -> str:
        _, _, name = list(locate(inputs, groups))[place]
        return (
            f"the gradient of {name} shares memory with a parameter or a state tensor that the "
            "step writes; give the gradient memory of its own, with clone()"
        )

    def _known(self, inputs: StepInputs) -> list[ParamInfo] | None:
        """The infos of all parameters in `inputs`, or None if they must be validated."""
        try:
            infos = list(map(self._infos.__getitem__, inputs.signatures))
        except KeyError:
            return None
        return None if inputs.collide(enumerate(info.key.format for info in infos)) else infos

    def _remember(self, found: Validated, inputs: StepInputs, states: States) -> None:
        """The new state must be in `states` by now."""
        # With over twice as many infos as states, most are of parameters that have left.
        if len(self._latest) > 2 * len(states):
            self._infos, self._latest, self.version = {}, {}, self.version + 1
        for place, info in found.infos.items():
            identity, signature = id(inputs.params[place]), inputs.signatures[place]
            if (earlier := self._latest.get(identity, signature)) != signature:
                self.version += 1
                self._infos.pop(earlier, None)
            self._latest[identity], self._infos[signature] = signature, info
