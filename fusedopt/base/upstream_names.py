"""Lets a script change an option in the place where the class's upstream keeps it.

A step reads its options from the groups alone. Some upstreams read an attribute of the optimizer,
or its `defaults`, and a script that writes there must not be ignored.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from torch.optim.optimizer import ParamsT

from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.state.types import Change


class UpstreamFunction:
    """One of `amp_C`'s updates, as apex's classes offer it to a subclass with a step of its own.

    The function knows nothing of the optimizer, so it is refused if an option would be ignored.
    `passed` names the options that the function takes as arguments.
    """

    def __init__(self, function: Callable[..., Any], *passed: str) -> None:
        self._function, self._passed = function, passed

    def __get__(self, optimizer: FusedOptimizer | None, owner: type) -> Callable[..., Any]:
        if optimizer is not None:
            asked = [name for name in ("skip_nonfinite", "skip_spikes") if getattr(optimizer, name)]
            for name in ("max_grad_norm", "max_tensor_grad_norm", "maximize"):
                if name not in self._passed and any(g.get(name) for g in optimizer.param_groups):
                    asked.append(name)
            if asked:
                return functools.partial(self._refuse, owner.__name__, asked[0])
        return self._function

    def _refuse(self, optimizer: str, option: str, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"{optimizer} calls {self._function.__name__} itself, which would ignore {option}. "
            "Leave that option off, or step through super().step()"
        )


class RefusedAttribute:
    """An attribute that the upstream reads in each step, and that has no counterpart here.

    Args:
        remedy: the sentence that tells the user what to do in its place.
    """

    def __init__(self, remedy: str) -> None:
        self._remedy = remedy

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: FusedOptimizer | None, owner: type) -> Any:
        return self if optimizer is None else self.__set__(optimizer, None)

    def __set__(self, optimizer: FusedOptimizer, value: Any) -> NoReturn:
        kind = type(optimizer).__name__
        raise AttributeError(f"fusedopt's {kind} does not support {self._name}. {self._remedy}")


class ClipsByDefaults(FusedOptimizer):
    """The base of the classes whose upstream clips to `defaults["max_grad_norm"]`.

    If a script changes that entry, the next step gives the new limit to every group.
    """

    def __init__(self, params: ParamsT, defaults: dict[str, Any], **common: Any) -> None:
        super().__init__(params, defaults, **common)
        self._applied_limit = self.defaults.get("max_grad_norm")

    def _begin_step(self) -> Change | None:
        limit = self.defaults.get("max_grad_norm")
        if limit is not self._applied_limit:
            for group in self.param_groups:
                group["max_grad_norm"] = limit
            self._applied_limit = limit
        return super()._begin_step()

    def __getstate__(self) -> dict[str, Any]:
        # Pickling does not keep the identity of numbers, so only a pending change is recorded.
        is_pending = self._applied_limit is not self.defaults.get("max_grad_norm")
        return super().__getstate__() | ({"_applied_limit": ...} if is_pending else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).setdefault("_applied_limit", self.defaults.get("max_grad_norm"))
