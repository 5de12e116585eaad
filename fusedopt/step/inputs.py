"""Reads, on every step, which parameters have a gradient and what their tensors look like.

The user may have replaced anything since the last step: a group's list, a gradient, `p.data` or a
state tensor. A parameter's **signature** describes its tensors, and a parameter whose signature is
unchanged need not be validated again. Addresses are left out, because a gradient moves on most
steps, and state moves whenever a framework offloads it. The snapshot lists the addresses apart, and
says whether any tensors may overlap. A tensor whose storage has become too small for it always gets
another signature.

csrc/host/inputs.cpp is several times faster than this file, and is used where it can be.
"""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from fusedopt._torch import SHARD_ATTRIBUTE, SPEC_ATTRIBUTE, is_zero_tensor, local
from fusedopt.backends.native.module import import_native
from fusedopt.distributed.dtensors import placement_of
from fusedopt.plan.backend import UnavailableError
from fusedopt.state.formats import ParamFormat
from fusedopt.state.types import Group, States
from fusedopt.step import overlap

#: One signature for a list of tensors, their addresses as 64-bit integers, and their storages.
Described = tuple[Hashable, bytes, list[UntypedStorage]]


class StepInputs(NamedTuple):
    """Each list has an item for each parameter that has a gradient."""

    params: list[Tensor]
    grads: list[Tensor]
    states: list[Any]
    signatures: list[Hashable]
    #: These three hold 64-bit integers.
    param_indices: bytes
    grad_addresses: bytes
    #: Under "param", and under each key of the states. A state that lacks the key has a 0.
    addresses: Mapping[str, bytes]
    #: The number of all parameters, with a gradient or not.
    total: int
    #: The storages of all these tensors. While the snapshot lives, no other thread can free one by
    #: replacing a tensor or its `.data`.
    storages: list[UntypedStorage]
    #: Whether a gradient may share memory with a parameter or its state. True calls for an exact
    #: check.
    may_alias: bool = False
    #: Likewise, whether two of the parameters and state tensors may share memory.
    may_overlap: bool = False

    def written(self, index: int, storage: ParamFormat) -> list[Tensor]:
        """The local tensors that a step may write for one parameter."""
        state = (self.states[index][slot.name] for slot in storage.state_tensors)
        return [local(tensor) for tensor in (self.params[index], *state)]

    def collide(self, stepped: Iterable[tuple[int, ParamFormat]]) -> bool:
        """Whether any two tensors that are `written` for these parameters share memory."""
        if not self.may_overlap:
            return False
        tensors = [tensor for index, storage in stepped for tensor in self.written(index, storage)]
        return next(overlap.collisions(tensors), None) is not None


def native_reader() -> Any:
    """A new `InputReader` of csrc/host/inputs.cpp. Raises `UnavailableError` with the reason."""
    module, attributes = import_native(), (SHARD_ATTRIBUTE, SPEC_ATTRIBUTE)
    try:
        return module.InputReader(Tensor, torch.nn.Parameter, *attributes)
    except (AttributeError, ValueError) as error:
        raise UnavailableError(
            f"torch {torch.__version__} lacks DLPack's C exchange interface; upgrade torch"
        ) from error


class InputReader:
    """Reads in C++ where it can. C++ returns None for a tensor that DLPack cannot describe."""

    def __init__(self) -> None:
        try:
            self._native = native_reader()
        except UnavailableError:
            self._native = None

    def take(
        self, groups: Sequence[Group], versions: list[int], states: States, grads: list[Any] | None
    ) -> StepInputs:
        """Take a snapshot. `versions` has the `GroupOptions.version` of each group.

        If `grads` is given, it has a gradient or None for every parameter, and `.grad` is not read.
        """
        if self._native and (taken := self._native.take(groups, versions, states, grads)):
            return StepInputs(*taken)
        everyone = [(p, versions[i]) for i, group in enumerate(groups) for p in group["params"]]
        grads = [param.grad for param, _ in everyone] if grads is None else grads
        param_indices = array("q", [i for i, grad in enumerate(grads) if grad is not None])
        params, grads = [everyone[i][0] for i in param_indices], [grads[i] for i in param_indices]
        own_states = list(map(states.get, params))
        storages: list[UntypedStorage] = []
        columns = defaultdict[str, "array[int]"](lambda: array("q", bytes(8 * len(params))))
        of_states = []
        for row, state in enumerate(own_states):
            described: dict[str, Any] = dict.fromkeys(state := dict(state or {}), None)
            for key, value in state.items():
                if isinstance(value, Tensor):
                    metadata, columns[key][row] = _describe(value, storages)
                    described[key] = metadata, value is params[row]
            of_states.append(tuple(described.items()))
        addresses = {key: bytes(column) for key, column in columns.items()}
        of_params, addresses["param"], held = _describe_all(params)
        storages += held
        of_grads, grad_addresses, held = _describe_all(grads)
        places = ((i, everyone[i][1], id(everyone[i][0])) for i in param_indices)
        signatures: list[Hashable] = list(zip(places, of_params, of_states, of_grads, strict=True))
        listed = (
            params,
            grads,
            own_states,
            signatures,
            bytes(param_indices),
            grad_addresses,
            addresses,
        )
        may_alias = _intersect([*(distinct := set(storages)), *set(held)])
        # If no distinct storages intersect, tensors can overlap only within one that is repeated.
        may_overlap = (may_alias or len(distinct) < len(storages)) and _intersect(storages)
        return StepInputs(*listed, len(everyone), storages + held, may_alias, may_overlap)

    def retake(
        self, old: StepInputs, groups: Sequence[Group], versions: list[int], states: States
    ) -> StepInputs:
        """A snapshot of the same gradients as `old`, with these states."""
        grads: list[Tensor | None] = [None] * old.total
        for param_index, grad in zip(array("q", old.param_indices), old.grads, strict=True):
            grads[param_index] = grad
        return self.take(groups, versions, states, grads)

    def describe_all(self, tensors: list[Tensor]) -> Described:
        return (self._native and self._native.describe_all(tensors)) or _describe_all(tensors)


def storages_of(values: Iterable[Any]) -> list[UntypedStorage]:
    """The storages that a snapshot would hold for these values."""
    storages: list[UntypedStorage] = []
    for tensor in (value for value in values if isinstance(value, Tensor)):
        _describe(tensor, storages)
    return storages


def _describe_all(tensors: list[Tensor]) -> tuple[tuple[Any, ...], bytes, list[UntypedStorage]]:
    storages: list[UntypedStorage] = []
    described = [_describe(tensor, storages) for tensor in tensors]
    addresses = array("q", [address for _, address in described])
    return tuple(metadata for metadata, _ in described), bytes(addresses), storages


def _describe(tensor: Tensor, storages: list[UntypedStorage]) -> tuple[Any, int]:
    """Return a tensor's metadata and address, and add its storage to `storages`."""
    try:
        shard = local(tensor)
        storage, size = shard.untyped_storage(), shard.element_size()
        # Another thread may replace `.data` meanwhile, so the address comes from this very storage.
        start, offset = storage.data_ptr(), int(shard.storage_offset()) * size
        storages.append(storage)
        whole = None if shard is tensor else (type(tensor), tensor.shape, placement_of(tensor))
        layout = type(shard), shard.dtype, shard.device, shard.shape, shard.stride()
        flags = is_zero_tensor(shard), shard.is_conj(), shard.is_neg(), start == 0
        return (whole, layout, flags, storage.nbytes() - offset), start and start + offset
    except (RuntimeError, AttributeError):
        # A new object equals no other signature. Validation then says what is wrong.
        return object(), 0


def _intersect(storages: list[UntypedStorage]) -> bool:
    ranges = sorted((storage.data_ptr(), storage.nbytes()) for storage in storages)
    return any(start + size > following for (start, size), (following, _) in pairwise(ranges))
