"""What a step finds in the optimizer, taken anew every time.

Anything may have been replaced since the last step: a group's list, a gradient, `p.data`, a state
tensor. A plan is reused only if all that it was made from still reads the same.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fusedopt.backends.interface import UnavailableError
from fusedopt.backends.native import import_native
from fusedopt.runtime.types import RuledGroup, State, States


class Snapshot(NamedTuple):
    """All the optimizer's parameters, by position, with a gradient and a state or None."""

    params: list[Tensor]
    grads: list[Any]
    states: list[Any]
    #: For each parameter, all that its place in a plan depends on; None if it has no gradient.
    marks: list[object]


class Observer:
    """Takes one optimizer's snapshots."""

    def __init__(self) -> None:
        self._native = native_observer()

    def take(self, groups: Sequence[RuledGroup], states: States) -> Snapshot:
        params = list(itertools.chain.from_iterable(ruled.group["params"] for ruled in groups))
        seen = self._native and isinstance(states, dict) and self._native.observe(params, states)
        return Snapshot(params, *(seen or observe(params, states)))


def native_observer() -> Any:
    """csrc/host/snapshot.cpp; None without it, or where torch lacks DLPack's C interface."""
    try:
        return import_native("_snapshot").Observer(Tensor)
    except (UnavailableError, AttributeError, ValueError):
        return None


def observe(params: list[Tensor], all_states: States) -> tuple[list[Any], list[Any], list[object]]:
    grads = [param.grad for param in params]
    states = list(map(all_states.get, params))
    return grads, states, list(map(_mark, params, grads, states))


def _mark(param: Tensor, grad: Tensor | None, state: State | None) -> object:
    if grad is None:
        return None
    state = state or {}
    placed = [param, *(value for value in state.values() if isinstance(value, Tensor))]
    try:
        return [
            id(param),
            *state,
            *[(_form(t), t.data_ptr()) for t in placed],
            _gradient_form(grad),
        ]
    except RuntimeError:
        # Too strange to describe, so unlike any other mark. Planning says what is wrong.
        return object()


def _form(tensor: Tensor) -> object:
    return type(tensor), tensor.dtype, tensor.device, tensor.shape, tensor.stride()


def _gradient_form(grad: Tensor) -> object:
    """Gradients move all the time, so their addresses are no part of a plan."""
    memory = grad.storage_offset(), grad.untyped_storage().nbytes()
    return _form(grad), memory, grad.is_conj(), grad.is_neg(), grad._is_zerotensor()
