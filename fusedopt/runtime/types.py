"""The shapes in which an optimizer describes itself to the runtime."""

from __future__ import annotations

from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fusedopt.lang import Rule

Group = dict[str, Any]
State = dict[str, Any]
States = MutableMapping[Tensor, State]
#: Gives each parameter its gradient, in place of `.grad`.
Gradients = Callable[[Tensor], Tensor | None]
MasterWeights = bool | Literal["split"]


class Settings(NamedTuple):
    """How a whole optimizer stores and runs. Each is an attribute of it, and none is saved."""

    backend: str
    master_weights: MasterWeights
    state_dtype: torch.dtype
    stochastic_rounding: bool
    skip_nonfinite: bool
    capturable: bool


class RuledGroup(NamedTuple):
    """A parameter group, with the rule that it runs and that rule's options for this step."""

    group: Group
    rule: Rule
    options: Mapping[str, Any]


def parameter_name(group: Group, group_index: int, index: int) -> str:
    """For error messages."""
    if "param_names" in group and index < len(group["param_names"]):
        return f"parameter {group['param_names'][index]!r}"
    return f"parameter {index} of group {group_index}"
