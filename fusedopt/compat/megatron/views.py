"""The `param_groups` that an `FP16_Optimizer` shows, whose parameters have unscaled gradients.

Megatron's groups hold fp32 masters, and each backward pass copies the unscaled gradients to them.
Most scripts never read those copies. The parameters that these groups show compute `.grad` on
demand, so only a script that reads it pays for the copies, even if it listed the parameters before
its loop.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from fusedopt.state.types import Group

#: Returns the unscaled gradients, keyed by the parameters of the wrapped optimizer.
MasterGradients = Callable[[], dict[Tensor, Tensor | None]]


class ParamView(torch.nn.Parameter):
    """A parameter of the wrapped optimizer, with its memory and attributes but another `.grad`.

    It is the same dictionary key as that parameter, so `optimizer.state[view]` finds its state.
    """

    viewed: Tensor
    _gradients: MasterGradients

    @classmethod
    def of(cls, param: Tensor, gradients: MasterGradients) -> ParamView:
        view = cls(param.detach(), param.requires_grad)
        vars(view).update(vars(param), viewed=param, _gradients=gradients)
        return view

    @property
    def grad(self) -> Tensor | None:
        return self._gradients().get(self.viewed)

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        self._gradients()[self.viewed] = grad

    def __hash__(self) -> int:
        return hash(self.viewed)

    def __eq__(self, other: Any) -> Any:
        return _viewed(other) is self.viewed or super().__eq__(other)


class ListView(list[Any]):
    """A list that refuses changes, because they would not reach the wrapped optimizer."""

    def _refuse(self, *args: Any) -> NoReturn:
        raise TypeError("to add or remove groups or parameters, change wrapper.optimizer itself")

    append = extend = insert = pop = remove = clear = __setitem__ = __delitem__ = _refuse


class GroupView(MutableMapping[str, Any]):
    """A group of the wrapped optimizer. Options are read from that group, and written to it."""

    def __init__(self, group: Group, gradients: MasterGradients) -> None:
        self.viewed, self._gradients = group, gradients

    def __getitem__(self, key: str) -> Any:
        if key == "params":
            return ListView(ParamView.of(param, self._gradients) for param in self.viewed[key])
        return self.viewed[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self.viewed[key] = list(map(_viewed, value)) if key == "params" else value

    def __delitem__(self, key: str) -> None:
        del self.viewed[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.viewed)

    def __len__(self) -> int:
        return len(self.viewed)

    def __repr__(self) -> str:
        return repr(self.viewed)

    def copy(self) -> Group:
        return dict(self)


def without_views(group: Mapping[str, Any]) -> Group:
    """The group to give to the wrapped optimizer, for one that a script has assigned."""
    if isinstance(group, GroupView):
        return group.viewed
    plain = group if isinstance(group, dict) else dict(group)
    plain["params"] = list(map(_viewed, group["params"]))
    return plain


def _viewed(param: Any) -> Any:
    return param.viewed if isinstance(param, ParamView) else param
