"""Moves a checkpoint's tensors into an optimizer, with no more memory than training takes.

Each tensor is copied into the optimizer's present one if that is safe. Failing that, the optimizer
adopts the checkpoint's tensor if nothing else uses it. Only the rest get new memory, and they get
it before anything is overwritten, so a load that runs out of memory changes nothing.
"""

from __future__ import annotations

import bisect
import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedopt._torch import has_own_storage, local
from fusedopt.distributed import dtensors
from fusedopt.lang.extents import TENSOR
from fusedopt.state.formats import TensorFormat
from fusedopt.state.spec import StateSpec
from fusedopt.state.types import State, States


class SavedState(NamedTuple):
    """One parameter's state, checked but not yet moved."""

    name: str
    spec: StateSpec
    state: State


#: The attribute of an adopted tensor that holds the `mark` of its adoption.
_MARK = "_fusedopt_adoption"


class Adoption:
    """Stands for the tensors that one load has adopted."""

    def __init__(self) -> None:
        #: The checkpoint's tensors share this plain dict, so their copies and files carry it too.
        self.mark = {"is_overwritten": False}

    def note_write(self) -> None:
        """A step or a later load writes to the tensors, so their checkpoint is gone."""
        self.mark["is_overwritten"] = True


def _references(container: Any, key: Any) -> int:
    return sys.getrefcount(container[key])


def _is_only_holder(container: Any, key: Any) -> bool:
    """Whether nothing but `container` refers to its item. Python's own counts vary by version."""
    return _references(container, key) == _references([object()], 0)


def spare_tensors(saved_states: Any) -> set[int]:
    """The ids of the tensors that only these states refer to. Call this before taking references.

    An optimizer's `state_dict()` shares its dicts, or at least its memory, with that optimizer.
    """
    spare = set()
    for key in saved_states if isinstance(saved_states, dict) else ():
        if type(saved_states[key]) is dict and _is_only_holder(saved_states, key):
            state = saved_states[key]
            spare |= {id(state[name]) for name in state if _is_only_holder(state, name)}
    return spare


class Transfer:
    """Prepares the new `states`. The optimizer's own stay as they are until `commit`.

    If `is_captured`, a CUDA graph holds the state's addresses, so every tensor stays in its place.
    """

    def __init__(
        self, entries: Sequence[SavedState], present: States, spare: set[int], is_captured: bool
    ) -> None:
        _refuse_overwritten(entries)
        if is_captured:
            _check_same_keys(entries, present)
        self._spare, self._taken = spare, list[Tensor]()
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._is_captured = is_captured
        # A state dict that someone still holds shares the optimizer's memory, and must stay intact.
        unheld = spare_tensors(present)
        self._free = {
            id(tensor)
            for tensor in _tensors_in([*present.values()])
            if is_captured or (id(tensor) in unheld and has_own_storage(local(tensor)))
        }
        holders = [*(entry.state for entry in entries), *present.values()]
        tensors = [*_tensors_in(holders), *(entry.spec.param for entry in entries)]
        self._users = Counter(map(_storage_of, tensors))
        self.states: dict[Tensor, State] = {}
        for _, spec, saved in entries:
            own = present.get(spec.param, {})
            reuse = functools.partial(self._reused, spec, saved, own)
            state = self.states[spec.param] = spec.copy_of(saved, reuse)
            for key, old in own.items() if is_captured else ():
                if isinstance(old, Tensor) and state[key] is not old:
                    self._copies.append((local(old), local(state[key])))
                    state[key] = old

    def _reused(
        self,
        spec: StateSpec,
        saved: State,
        own: State,
        key: str,
        value: Any,
        wanted: TensorFormat | None,
    ) -> Tensor | None:
        """The existing tensor that is to hold `value`, or None if that needs new memory."""
        old: Tensor | None = own.get(key)
        # torch.distributed.checkpoint loads into the tensors of `state_dict()`, and returns them.
        if _is_same(value, old) and (wanted is None or spec.fits(old, wanted)):
            return old
        if wanted is None or wanted.extent == TENSOR:
            return None
        is_usable = id(old) in self._free and spec.fits(old, wanted)
        if old is not None and is_usable and self._users[_storage_of(old)] == 1:
            self._copies.append((local(old), dtensors.own_part(value, spec.param, wanted.extent)))
            return old
        is_converted = value is not saved.get(key)
        if not (spec.fits(value, wanted) and (is_converted or self._can_adopt(value))):
            return None
        self._taken.append(value)
        alias: Tensor = value.detach()
        return alias

    def _can_adopt(self, tensor: Tensor) -> bool:
        shard = local(tensor)
        if id(tensor) not in self._spare or shard.is_inference() or not has_own_storage(shard):
            return False
        # Saving over a file that `torch.load(mmap=True)` has mapped would crash the process.
        return shard.device.type != "cpu" or not self._is_in_file(shard.data_ptr())

    @functools.cached_property
    def _is_in_file(self) -> Callable[[int], bool]:
        rows = map(str.split, Path("/proc/self/maps").read_text(errors="replace").splitlines())
        edges = [int(edge, 16) for row in rows if row[4] != "0" for edge in row[0].split("-")]
        return lambda address: bisect.bisect_right(edges, address) % 2 == 1

    @torch.inference_mode()
    def commit(self, earlier: Adoption) -> Adoption:
        """Do the copies. `earlier` is the optimizer's last adoption, and this returns its next."""
        for target, source in self._copies:
            target.copy_(source.reshape(target.shape))
        if self._is_captured:
            earlier.note_write()
        adoption = Adoption() if self._taken else earlier
        for tensor in self._taken:
            setattr(tensor, _MARK, adoption.mark)
        return adoption


def _tensors_in(states: Sequence[Any]) -> Iterator[Tensor]:
    values = (value for state in states if isinstance(state, Mapping) for value in state.values())
    return (value for value in values if isinstance(value, Tensor))


def _storage_of(tensor: Tensor) -> int | None:
    shard = local(tensor)
    is_plain = shard.layout == torch.strided and type(shard) in (Tensor, torch.nn.Parameter)
    return shard.untyped_storage().data_ptr() if is_plain else None


def _is_same(saved: Any, own: Any) -> bool:
    if not (isinstance(saved, Tensor) and isinstance(own, Tensor)):
        return False
    a, b = local(saved), local(own)
    alike = (a.dtype, a.device, a.is_conj(), a.is_neg()) == (b.dtype, b.device, False, False)
    return saved is own or (alike and a.is_set_to(b))


def _refuse_overwritten(entries: Sequence[SavedState]) -> None:
    for name, _, state in entries:
        marks = (getattr(tensor, _MARK, {}) for tensor in _tensors_in([state]))
        if any(mark.get("is_overwritten") for mark in marks):
            raise ValueError(
                f"the saved state of {name} is gone: an optimizer adopted its tensors in an "
                "earlier load, and has written to them. Read the file again. To load one dict "
                "twice, make a copy.deepcopy of it before the first load"
            )


def _check_same_keys(entries: Sequence[SavedState], states: States) -> None:
    saved_keys = {entry.spec.param: entry.state.keys() for entry in entries}
    own = {p: state.keys() for p, state in states.items() if isinstance(p, Tensor) and state}
    if saved_keys != own:
        raise RuntimeError(
            "a CUDA graph has captured this optimizer's state, and the checkpoint holds other "
            "tensors; load it into a new optimizer and capture again"
        )
