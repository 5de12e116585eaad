"""The types in which an optimizer describes itself to the layers below."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Group = dict[str, Any]
State = dict[str, Any]
States = MutableMapping[Tensor, State]
#: Returns a parameter's gradient, which a step then uses in place of `.grad`.
Gradients = Callable[[Tensor], Tensor | None]
#: Something that Python changes in a step, such as giving a parameter its first state.
Change = Callable[[], None]
MasterWeights = bool | Literal["split"]
StateDtype = torch.dtype | Literal["8bit"]

#: The settings that a group may choose for itself.
STORAGE_SETTINGS = ("master_weights", "state_dtype", "stochastic_rounding", "offload_state")


class Settings(NamedTuple):
    """How an optimizer stores and runs. These are its attributes; no checkpoint changes them."""

    backend: str = "auto"
    master_weights: MasterWeights = False
    state_dtype: StateDtype = torch.float32
    #: None rounds at random as True does, but asks for nothing where there are masters.
    stochastic_rounding: bool | None = False
    skip_nonfinite: bool = False
    capturable: bool = False
    track_norms: bool = False
    skip_spikes: float | None = None
    offload_state: bool = False
    #: Split the masters of bf16 weights, but keep the low bits under the key of a whole master.
    remainders: bool = False
    #: A smaller parameter keeps fp32 state, even where the 8-bit format would take it.
    least_8bit_numel: int = 0
    #: Pairs of a parameter's id and a `state_dtype`, which overrules that of its group.
    own_state_dtypes: frozenset[tuple[int, StateDtype]] = frozenset()

    def of_group(self, group: Group) -> Settings:
        """These settings, with those that the group chooses for itself."""
        own = {name: group[name] for name in STORAGE_SETTINGS if name in group}
        return self._replace(**own) if own else self

    def of_param(self, param: Tensor) -> Settings:
        """These settings, with the parameter's own `state_dtype` and no other parameter's."""
        if not self.own_state_dtypes:
            return self
        choices: list[StateDtype] = [torch.float32, "8bit"]
        own = (dtype for dtype in choices if (id(param), dtype) in self.own_state_dtypes)
        return self._replace(state_dtype=next(own, self.state_dtype), own_state_dtypes=frozenset())


#: The settings that are attributes of the optimizer. Only a class can choose the others.
ATTRIBUTE_SETTINGS = Settings._fields[: Settings._fields.index("remainders")]


def parameters_in(groups: Iterable[Group]) -> list[Tensor]:
    return [param for group in groups for param in group["params"]]


def parameter_name(group: Group, group_index: int, index: int) -> str:
    """How an error message refers to a parameter."""
    if "param_names" in group and index < len(group["param_names"]):
        return f"parameter {group['param_names'][index]!r}"
    return f"parameter {index} of group {group_index}"


def parameter_names(groups: Sequence[Group]) -> list[str]:
    """The `parameter_name` of every parameter, in order."""
    places = ((g, number, i) for number, g in enumerate(groups) for i in range(len(g["params"])))
    return [parameter_name(*place) for place in places]


def parameter_keys(groups: Sequence[Group]) -> list[str]:
    """Each parameter's key in a report: its name if that is unique, or else its index and group."""
    uses = Counter(name for group in groups for name in group.get("param_names", ()))
    keys = []
    for number, group in enumerate(groups):
        names = dict(enumerate(group.get("param_names", ())))
        for index in range(len(group["params"])):
            is_named = index in names and uses[names[index]] == 1
            keys.append(names[index] if is_named else f"parameter {index} of group {number}")
    return keys


def summary(names: Sequence[str]) -> str:
    """How a message refers to one parameter or to many."""
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
