"""Reads, on every step, which parameters have a gradient and what their tensors look like.

The user may have replaced anything since the last step: a group's list, a gradient, `p.data` or a
state tensor. A parameter's **signature** records all that its validation depended on, so an equal
signature means that it need not be validated again. A gradient moves on most steps, so its address
is left out. In its place, the snapshot makes sure that the storage there is large enough.

csrc/host/snapshot.cpp is several times faster than this file, and is used where it can be.
"""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from fusedopt._torch import SHARD_ATTRIBUTE, SPEC_ATTRIBUTE, is_zero_tensor, local
from fusedopt.backends.interface import UnavailableError
from fusedopt.backends.native import import_native
from fusedopt.distributed.dtensors import placement_of
from fusedopt.state.slots import Storage
from fusedopt.state.types import Group, State, States

#: Describes tensors whose addresses may change on every call, as those of gradients do. It has one
#: signature for all of them, their addresses as 64-bit integers, and their storages.
Moving = tuple[Hashable, bytes, list[UntypedStorage]]


class Snapshot(NamedTuple):
    """Each list has an item for each parameter that has a gradient."""

    params: list[Tensor]
    grads: list[Tensor]
    states: list[Any]
    signatures: list[Hashable]
    #: These two hold 64-bit integers.
    positions: bytes
    grad_addresses: bytes
    #: The number of all parameters, with a gradient or not.
    total: int
    #: The storages of all these tensors. While the snapshot lives, no other thread can free one by
    #: replacing a tensor or its `.data`.
    storages: list[UntypedStorage]
    #: Whether a gradient may share memory with a parameter or its state. True calls for an exact
    #: check.
    may_alias: bool = False
    #: By name, the addresses of any other slots that move between steps as gradients do.
    moved: Mapping[str, bytes] = {}

    def written(self, index: int, storage: Storage) -> list[Tensor]:
        """The local tensors that a step may write for one parameter."""
        state = (self.states[index][slot.name] for slot in storage.state_slots)
        return [local(tensor) for tensor in (self.params[index], *state)]


def native_reader() -> Any:
    """A new `Reader` of csrc/host/snapshot.cpp. Raises `UnavailableError` with the reason."""
    module, attributes = import_native("_snapshot"), (SHARD_ATTRIBUTE, SPEC_ATTRIBUTE)
    try:
        return module.Reader(Tensor, torch.nn.Parameter, *attributes)
    except (AttributeError, ValueError) as error:
        raise UnavailableError(
            f"torch {torch.__version__} lacks DLPack's C exchange interface; upgrade torch"
        ) from error


class Reader:
    """Reads in C++ where it can. C++ returns None for a tensor that DLPack cannot describe."""

    def __init__(self) -> None:
        try:
            self._native = native_reader()
        except UnavailableError:
            self._native = None

    def take(
        self, groups: Sequence[Group], tokens: list[int], states: States, grads: list[Any] | None
    ) -> Snapshot:
        """Take a snapshot. `tokens` has the `GroupOptions.token` of each group.

        If `grads` is given, it has a gradient or None for every parameter, and `.grad` is not read.
        """
        if self._native and (taken := self._native.take(groups, tokens, states, grads)):
            return Snapshot(*taken)
        everyone = [(p, tokens[i]) for i, group in enumerate(groups) for p in group["params"]]
        grads = [param.grad for param, _ in everyone] if grads is None else grads
        positions = array("q", [i for i, grad in enumerate(grads) if grad is not None])
        params, grads = [everyone[i][0] for i in positions], [grads[i] for i in positions]
        own_states = list(map(states.get, params))
        storages: list[UntypedStorage] = []
        fixed = [_describe_fixed(*pair, storages) for pair in zip(params, own_states, strict=True)]
        moving: Any
        moving, addresses, of_grads = _describe_moving(grads)
        places = ((i, everyone[i][1]) for i in positions)
        signatures: list[Hashable] = list(zip(places, fixed, moving, strict=True))
        listed = params, grads, own_states, signatures, bytes(positions), addresses
        may_alias = _intersect([*set(storages), *set(of_grads)])
        return Snapshot(*listed, len(everyone), storages + of_grads, may_alias)

    def retake(
        self, old: Snapshot, groups: Sequence[Group], tokens: list[int], states: States
    ) -> Snapshot:
        """A snapshot of the same gradients as `old`, with these states."""
        grads: list[Tensor | None] = [None] * old.total
        for position, grad in zip(array("q", old.positions), old.grads, strict=True):
            grads[position] = grad
        return self.take(groups, tokens, states, grads)

    def describe_moving(self, tensors: list[Tensor]) -> Moving:
        return (self._native and self._native.describe_moving(tensors)) or _describe_moving(tensors)


def storages_of(values: Iterable[Any]) -> list[UntypedStorage]:
    """The storages that a snapshot would hold for these values."""
    storages: list[UntypedStorage] = []
    for tensor in (value for value in values if isinstance(value, Tensor)):
        _describe(tensor, storages)
    return storages


def _describe_fixed(param: Tensor, state: State | None, storages: list[UntypedStorage]) -> Hashable:
    state = dict(state or {})
    tensors = [param, *(value for value in state.values() if isinstance(value, Tensor))]
    return id(param), *state, *(_describe(tensor, storages) for tensor in tensors)


def _describe_moving(tensors: list[Tensor]) -> Moving:
    storages: list[UntypedStorage] = []
    described = [_describe(tensor, storages) for tensor in tensors]
    signature = tuple((metadata, address != 0) for metadata, address in described)
    return signature, bytes(array("q", [address for _, address in described])), storages


def _describe(tensor: Tensor, storages: list[UntypedStorage]) -> tuple[Hashable, int]:
    """Return a tensor's metadata and address, and add its storage to `storages`."""
    try:
        shard = local(tensor)
        storage, size = shard.untyped_storage(), shard.element_size()
        # Another thread may replace `.data` meanwhile, so the address comes from this very storage.
        start, offset = storage.data_ptr(), int(shard.storage_offset()) * size
        storages.append(storage)
        whole = None if shard is tensor else (type(tensor), tensor.shape, placement_of(tensor))
        layout = type(shard), shard.dtype, shard.device, shard.shape, shard.stride()
        flags = is_zero_tensor(shard), shard.is_conj(), shard.is_neg()
        return (whole, layout, flags, storage.nbytes() - offset), start and start + offset
    except (RuntimeError, AttributeError):
        # A new object equals no other signature. Validation then says what is wrong.
        return object(), 0


def _intersect(storages: list[UntypedStorage]) -> bool:
    ranges = sorted((storage.data_ptr(), storage.nbytes()) for storage in storages)
    return any(start + size > following for (start, size), (following, _) in pairwise(ranges))
