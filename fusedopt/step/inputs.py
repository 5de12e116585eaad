"""Reads, on every step, which parameters have a gradient and what their tensors look like.

The user may have replaced anything since the last step: a group's list, a gradient, `p.data` or a
state tensor. A parameter's **signature** describes its tensors, and a parameter whose signature is
unchanged need not be validated again. Addresses are left out, because a gradient moves on most
steps, and state moves whenever a framework offloads it. `StepInputs` lists the addresses apart,
and says whether any tensors may overlap. A tensor whose storage has become too small for it always
gets another signature.

csrc/host/inputs.cpp is several times faster than this file, and is used where it can be.
"""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from fusedopt._torch import SHARD_ATTRIBUTE, SPEC_ATTRIBUTE, is_zero_tensor, local
from fusedopt.backends.native.module import import_native
from fusedopt.distributed.dtensors import placement_of
from fusedopt.plan.backend import UnavailableError
from fusedopt.state.formats import ParamFormat
from fusedopt.state.offload.gradient import in_memory
from fusedopt.state.types import Gradients, Group, States
from fusedopt.step import overlap

#: A parameter that has a gradient: its index among all parameters, its group's version, its
#: identity, the parameter, the gradient, and its state or None. The first three become part of its
#: signature. The identity is `id(param)`, or 0 if any other tensor that looks alike may take its
#: place.
Listed = tuple[int, int, int, Tensor, Tensor, Any]


class Listing(NamedTuple):
    """Some parameters with their gradients, in the order of their indices."""

    rows: list[Listed]
    #: The number of all parameters, listed or not.
    param_count: int

    @staticmethod
    @torch.no_grad()
    def of(
        groups: Sequence[Group], versions: list[int], states: States, gradients: Gradients
    ) -> Listing:
        everyone = [(p, versions[i]) for i, group in enumerate(groups) for p in group["params"]]
        rows = [
            (index, version, id(param), param, in_memory(grad), states.get(param))
            for index, (param, version) in enumerate(everyone)
            if (grad := gradients(param)) is not None
        ]
        return Listing(rows, len(everyone))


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
    param_count: int
    #: The storages of all these tensors. While this object lives, no other thread can free one by
    #: replacing a tensor or its `.data`.
    storages: list[UntypedStorage]
    #: Whether a gradient may share memory with a parameter or its state. True calls for an exact
    #: check.
    may_alias: bool
    #: Likewise, whether two of the parameters and state tensors may share memory.
    may_overlap: bool

    def written(self, place: int, param_format: ParamFormat) -> list[Tensor]:
        """The local tensors that a step may write for the parameter at `place` in the lists."""
        # Some of the tensor-list functions pass no state, not even a step count.
        own = self.states[place]
        state = [own[each.name] for each in param_format.state_tensors] if own else []
        return [local(tensor) for tensor in (self.params[place], *state)]

    def collide(self, stepped: Iterable[tuple[int, ParamFormat]]) -> bool:
        """Whether any two tensors that are `written` for these parameters share memory."""
        if not self.may_overlap:
            return False
        tensors = [tensor for place, own in stepped for tensor in self.written(place, own)]
        return next(overlap.collisions(tensors), None) is not None

    def overwritten_gradient(self, stepped: Iterable[tuple[int, ParamFormat]]) -> int | None:
        """The place of a gradient whose memory a kernel could write before another has read it."""
        written, grads = list[Tensor](), {}
        for place, own in stepped:
            param, *state = self.written(place, own)
            written += param, *state
            # Each element of a parameter that is its own gradient is read before it is written.
            if not overlap.is_same(grad := local(self.grads[place]), param):
                grads[place] = grad
        found = next(overlap.collisions(written, list(grads.values())), None)
        return None if found is None else list(grads)[found - len(written)]


def native_reader() -> Any:
    """A new `Reader` of csrc/host/inputs.cpp. Raises `UnavailableError` with the reason."""
    module, attributes = import_native(), (SHARD_ATTRIBUTE, SPEC_ATTRIBUTE)
    try:
        return module.Reader(Tensor, torch.nn.Parameter, *attributes)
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

    def read(
        self,
        groups: Sequence[Group],
        versions: list[int],
        states: States,
        gradients: Gradients | Listing | None,
    ) -> StepInputs:
        """`versions` has each group's `GroupOptions.version`. `gradients` replaces `.grad`."""
        native = self._native
        if gradients is None and native and (found := native.read_groups(groups, versions, states)):
            return StepInputs(*found)
        if not isinstance(gradients, Listing):
            gradients = Listing.of(groups, versions, states, gradients or attrgetter("grad"))
        return self.read_listing(gradients)

    def read_listing(self, listing: Listing) -> StepInputs:
        found = self._native and self._native.read_listed(*listing)
        return StepInputs(*found) if found else _read_in_python(*listing)

    def read_again(
        self, old: StepInputs, versions: Iterable[int], grads: list[Tensor], states: list[Any]
    ) -> StepInputs:
        """The parameters of `old` with other gradients or states. `versions` has one for each."""
        columns = array("q", old.param_indices), versions, map(id, old.params), old.params
        rows = list(zip(*columns, grads, states, strict=True))
        return self.read_listing(Listing(rows, old.param_count))


def storages_of(values: Iterable[Any]) -> list[UntypedStorage]:
    """The storages that `StepInputs` would hold for these values."""
    storages: list[UntypedStorage] = []
    for tensor in (value for value in values if isinstance(value, Tensor)):
        _describe(tensor, storages)
    return storages


def _read_in_python(rows: list[Listed], param_count: int) -> StepInputs:
    written, read = list[UntypedStorage](), list[UntypedStorage]()
    columns = defaultdict[str, "array[int]"](lambda: array("q", bytes(8 * len(rows))))
    signatures, grad_addresses, param_addresses = list[Hashable](), array("q"), columns["param"]
    for place, (index, version, identity, param, grad, state) in enumerate(rows):
        of_state: dict[str, Any] = dict.fromkeys(state := dict(state or {}), None)
        for key, value in state.items():
            if isinstance(value, Tensor):
                metadata, columns[key][place] = _describe(value, written)
                of_state[key] = metadata, value is param
        of_param, param_addresses[place] = _describe(param, written)
        # A tensor that is scaled in place, or only measured, is its own gradient.
        of_grad, address = (
            (None, param_addresses[place]) if grad is param else _describe(grad, read)
        )
        grad_addresses.append(address)
        signatures.append((index, version, identity, of_param, tuple(of_state.items()), of_grad))
    may_alias = _intersect([*(distinct := set(written)), *set(read)])
    return StepInputs(
        params=[row[3] for row in rows],
        grads=[row[4] for row in rows],
        states=[row[5] for row in rows],
        signatures=signatures,
        param_indices=bytes(array("q", [row[0] for row in rows])),
        grad_addresses=bytes(grad_addresses),
        addresses={key: bytes(column) for key, column in columns.items()},
        param_count=param_count,
        storages=written + read,
        may_alias=may_alias,
        # If no distinct storages intersect, tensors can overlap only within one that is repeated.
        may_overlap=(may_alias or len(distinct) < len(written)) and _intersect(written),
    )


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
