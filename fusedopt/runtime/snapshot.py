"""What a step finds in the optimizer, taken anew every time.

Anything may have been replaced since the last step: a group's list, a gradient, `p.data`, a state
tensor. A plan is reused only if all that it was made from still reads the same.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from fusedopt.backends.interface import UnavailableError, local
from fusedopt.backends.native import import_native
from fusedopt.runtime import sharding
from fusedopt.runtime.types import Gradients, RuledGroup, State, States


class Snapshot(NamedTuple):
    """All the optimizer's parameters, by position, with a gradient and a state or None."""

    params: list[Tensor]
    grads: list[Any]
    states: list[Any]
    #: For each parameter, all that its place in a plan depends on; None if it has no gradient.
    marks: list[object]
    #: Of the gradients' shards, as int64, if they were noted in passing.
    grad_addresses: bytes | None = None


class Observer:
    """Takes one optimizer's snapshots."""

    def __init__(self) -> None:
        self._native = native_observer()

    def take(
        self, groups: Sequence[RuledGroup], states: States, gradients: Gradients | None
    ) -> Snapshot:
        params = list(itertools.chain.from_iterable(ruled.group["params"] for ruled in groups))
        return self.observe(params, states, gradients and list(map(gradients, params)))

    def observe(self, params: list[Tensor], states: States, grads: list[Any] | None) -> Snapshot:
        """`grads` stand in for the parameters' own."""
        native = self._native if isinstance(states, dict) else None
        seen = native and native.observe(params, states, grads)
        return Snapshot(params, *(seen or observe(params, states, grads)))


def native_observer() -> Any:
    """csrc/host/snapshot.cpp; None without it, or where torch lacks DLPack's C interface."""
    try:
        return import_native("_snapshot").Observer(Tensor, Parameter, torch.empty(0, device="cpu"))
    except (UnavailableError, AttributeError, ValueError):
        return None


def observe(
    params: list[Tensor], all_states: States, grads: list[Any] | None
) -> tuple[list[Any], list[Any], list[object]]:
    grads = [param.grad for param in params] if grads is None else grads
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
            *[(_form(t), local(t).data_ptr()) for t in placed],
            _gradient_form(grad),
        ]
    except RuntimeError:
        # Too strange to describe, so unlike any other mark. Planning says what is wrong.
        return object()


def _form(tensor: Tensor) -> object:
    shard = local(tensor)
    whole = None if shard is tensor else (type(tensor), tensor.shape, sharding.where(tensor))
    return whole, type(shard), shard.dtype, shard.device, shard.shape, shard.stride()


def _gradient_form(grad: Tensor) -> object:
    """Gradients move all the time, so their addresses are no part of a plan."""
    shard = local(grad)
    memory = shard.storage_offset(), shard.untyped_storage().nbytes()
    return _form(grad), memory, shard.is_conj(), shard.is_neg(), shard._is_zerotensor()
