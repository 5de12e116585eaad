"""Remembers validated parameters, so that a new plan for any of them is quick to build."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from fusedopt.plan.backend import ParamInfo
from fusedopt.state.types import States
from fusedopt.step.inputs import StepInputs


class KnownParams:
    """Parameters that passed validation, by signature.

    Any subset of them can be stepped without validating again, unless two share memory. That keeps
    a mixture of experts fast, in which a different subset has gradients on each step.

    Only a parameter's latest signature counts. A parameter that is cast to fp16 and back has its
    old signature, but its master must be converted again.
    """

    def __init__(self) -> None:
        self._infos: dict[Hashable, ParamInfo] = {}
        #: The key of each parameter in `_infos`, by the parameter's id.
        self._latest: dict[int, Hashable] = {}
        #: This changes whenever an entry is forgotten, which outdates the plans that were built so
        #: far.
        self.version = 0

    def find(self, inputs: StepInputs) -> list[ParamInfo] | None:
        """The entries of all parameters in `inputs`, or None if they must be validated."""
        try:
            infos = list(map(self._infos.__getitem__, inputs.signatures))
        except KeyError:
            return None
        stepped = enumerate(info.key.format for info in infos)
        return None if inputs.collide(stepped) else infos

    def add(self, infos: Mapping[int, ParamInfo], inputs: StepInputs, states: States) -> None:
        """`infos` are keyed by their index in `inputs`. Their state must be in `states`."""
        # With over twice as many entries as states, most are of parameters that have left.
        if len(self._latest) > 2 * len(states):
            self._infos, self._latest, self.version = {}, {}, self.version + 1
        for index, info in infos.items():
            key, signature = id(inputs.params[index]), inputs.signatures[index]
            if (earlier := self._latest.get(key, signature)) != signature:
                self.version += 1
                self._infos.pop(earlier, None)
            self._latest[key], self._infos[signature] = signature, info
