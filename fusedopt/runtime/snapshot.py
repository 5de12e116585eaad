"""What a step finds in the optimizer, taken anew every time.

Anything may have been replaced since the last step: a group's list, a gradient, `p.data`, a state
tensor. A plan is reused only if all that it was made from still reads the same.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from fusedopt.backends.interface import UnavailableError
from fusedopt.backends.native import import_native
from fusedopt.runtime.types import RuledGroup, States

_FORM: tuple[Callable[[Tensor], Any], ...] = (
    type,
    attrgetter("dtype"),
    attrgetter("device"),
    attrgetter("shape"),
    Tensor.stride,
)
_PLACED_FORM = (*_FORM, Tensor.data_ptr)
# Gradients move all the time, so their addresses are no part of a plan.
_GRADIENT_FORM = (
    *_FORM,
    Tensor.is_conj,
    Tensor.is_neg,
    Tensor._is_zerotensor,
    Tensor.storage_offset,
    lambda grad: grad.untyped_storage().nbytes(),
)


class Snapshot(NamedTuple):
    """All the optimizer's parameters, by position, with a gradient and a state or None."""

    params: list[Tensor]
    grads: list[Any]
    states: list[Any]
    #: None if some tensor is too strange to describe. Planning then says which.
    signature: object

    @staticmethod
    def take(groups: Sequence[RuledGroup], states: States) -> Snapshot:
        params = list(itertools.chain.from_iterable(ruled.group["params"] for ruled in groups))
        observer = native_observer()
        observed = observer and isinstance(states, dict) and observer.observe(params, states)
        return Snapshot(params, *(observed or _observe(params, states)))


@functools.cache
def native_observer() -> Any:
    """csrc/host/snapshot.cpp; None without it, or where torch lacks DLPack's C interface."""
    try:
        return import_native("_snapshot").Observer(Tensor)
    except (UnavailableError, AttributeError, ValueError):
        return None


def _observe(params: list[Tensor], all_states: States) -> tuple[list[Any], list[Any], object]:
    grads = [param.grad for param in params]
    states = list(map(all_states.get, params))
    active = [i for i, grad in enumerate(grads) if grad is not None]
    entries = [states[i] or {} for i in active]
    placed = [params[i] for i in active]
    placed += [value for state in entries for value in state.values() if isinstance(value, Tensor)]
    present = [grad for grad in grads if grad is not None]
    try:
        signature = [
            active,
            list(map(id, params)),
            [key for state in entries for key in (*state, None)],
            *(list(map(probe, placed)) for probe in _PLACED_FORM),
            *(list(map(probe, present)) for probe in _GRADIENT_FORM),
        ]
    except RuntimeError:
        return grads, states, None
    return grads, states, signature
