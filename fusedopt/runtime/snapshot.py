"""What a step finds in the optimizer, taken anew every time.

Anything may have been replaced since the last step: a group's list, a gradient, `p.data`, a state
tensor. A plan is reused only if all that it was made from still reads the same.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from fusedopt.runtime.types import RuledGroup, State, States

_FORM: tuple[Callable[[Tensor], Any], ...] = (
    type,
    attrgetter("dtype"),
    attrgetter("device"),
    attrgetter("shape"),
    Tensor.stride,
)
# Gradients move all the time, so their addresses are no part of a plan.
_GRADIENT_FORM = (
    *_FORM,
    Tensor.is_conj,
    Tensor.is_neg,
    Tensor.storage_offset,
    lambda grad: grad.untyped_storage().nbytes(),
)
_PLACED_FORM = (*_FORM, Tensor.data_ptr)


class Snapshot(NamedTuple):
    """The parameters that have a gradient, in order, and each only once."""

    params: list[Tensor]
    grads: list[Tensor]
    states: list[State | None]
    #: For each, its index among all the optimizer's parameters.
    positions: list[int]
    group_sizes: list[int]

    @staticmethod
    def take(groups: Sequence[RuledGroup], states: States) -> Snapshot:
        everyone = [param for ruled in groups for param in ruled.group["params"]]
        grads = [param.grad for param in everyone]
        positions = [i for i, grad in enumerate(grads) if grad is not None]
        if len(set(map(id, everyone))) < len(everyone):
            positions = sorted({id(everyone[i]): i for i in reversed(positions)}.values())
        params = [everyone[i] for i in positions]
        return Snapshot(
            params,
            [grads[i] for i in positions],
            list(map(states.get, params)),
            positions,
            [len(ruled.group["params"]) for ruled in groups],
        )

    def signature(self) -> list[Any] | None:
        """None if some tensor is too strange to describe. Planning then says which."""
        entries = [state or {} for state in self.states]
        held = [value for state in entries for value in state.values() if isinstance(value, Tensor)]
        try:
            return [
                self.positions,
                self.group_sizes,
                [key for state in entries for key in (*state, None)],
                *(list(map(probe, self.params + held)) for probe in _PLACED_FORM),
                *(list(map(probe, self.grads)) for probe in _GRADIENT_FORM),
            ]
        except (RuntimeError, NotImplementedError):
            return None
