"""The scalars that a rule shares among all parameters, such as Prodigy's `d`.

A step keeps them in one tensor on the device. Each group shows them under their names, which is
also how they reach a checkpoint. Any other object in the first group is a value to go on from: the
constructor's, a checkpoint's, or one that the script has written.
"""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedopt import devices
from fusedopt.plan.options import OptionTable
from fusedopt.plan.params import BatchKey
from fusedopt.state.types import Group
from fusedopt.step.deferred import DeferredFloat

_CAPTURED = "take one ordinary step before capturing a CUDA graph, and after writing {!r}"


class SharedScalars:
    def __init__(self) -> None:
        self._values = torch.empty(0, device="cpu")
        #: By name, the object in the groups that stands for each of the `_values`.
        self._shown: dict[str, Any] = {}

    def before_step(self, lead: BatchKey, groups: Sequence[Group], options: OptionTable) -> Tensor:
        """Return the tensor for `StepContext.shared`."""
        _check_groups_agree(lead, options)
        names = lead.program.rule.shared_scalars
        if (names, lead.device) != (tuple(self._shown), self._values.device):
            with torch.inference_mode(False):
                self._values = torch.empty(len(names), dtype=torch.float64, device=lead.device)
            self._shown = {name: object() for name in names}
        self.read(groups)
        return self._values

    def read(self, groups: Sequence[Group]) -> None:
        """This writes in place, as a CUDA graph may hold the address."""
        for index, (name, shown) in enumerate(self._shown.items()):
            if (value := groups[0].get(name, 0.0)) is not shown:
                check(name, value)
                if devices.is_capturing(self._values.device):
                    raise RuntimeError(_CAPTURED.format(name))
                self._values[index].fill_(float(value))
                self._shown[name] = value

    def show(self, groups: Sequence[Group], follows_replays: bool) -> None:
        """Put the step's results into the groups. This never waits for a GPU."""
        if devices.is_host(self._values.device):
            shown = self._values.tolist()
        else:
            values = self._values if follows_replays else self._values.clone()
            shown = [DeferredFloat(values, index) for index in range(len(values))]
        self._shown = dict(zip(self._shown, shown, strict=True))
        for group in groups:
            group.update(self._shown)


def check(name: str, value: Any) -> None:
    """A NaN passes, because a run that has diverged leaves one."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number or (isinstance(value, Tensor) and value.numel() == 1)):
        raise TypeError(f"a group's {name!r} must be a number, not {value!r}")


def _check_groups_agree(lead: BatchKey, options: OptionTable) -> None:
    for name in sorted(lead.program.shared_options) if len(options.groups) > 1 else ():
        given = (group.values.get(name) for group in options.groups)
        # Reading a tensor on a GPU would make the step wait.
        known = (v for v in given if not isinstance(v, Tensor) or devices.is_host(v.device))
        if len(values := {float(value) for value in known if value is not None}) > 1:
            raise ValueError(
                f"the groups have different values of {name}, {sorted(values)}, but it enters a "
                f"number that all parameters of {lead.program.rule.name} share. Give them one value"
            )
