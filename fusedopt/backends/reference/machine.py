"""Computes a rule's primitives for one parameter, as the rule asks for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedopt._torch import local
from fusedopt.backends.interface import Entry
from fusedopt.backends.reference import reductions
from fusedopt.backends.reference.arithmetic import ON_SCALARS, ON_TENSORS
from fusedopt.backends.slabs import Slabbing
from fusedopt.lang.extents import ELEMENTS, TENSOR
from fusedopt.lang.program import Program
from fusedopt.lang.values import Kind, Request
from fusedopt.state import codecs
from fusedopt.state.slots import Master


class EagerMachine:
    """Per-tensor values are Python floats, and all other values are tensors that broadcast."""

    def __init__(
        self,
        program: Program,
        entry: Entry,
        tensors: Mapping[str, Tensor],
        options: Mapping[str, Any],
        grad_norm: float,
    ) -> None:
        self._program, self._sweeps = program, iter(program.sweeps)
        self._entry, self._tensors, self._storage = entry, tensors, entry.kind.storage
        self._shape, self._device = entry.shard.shape, entry.kind.device
        self._dtype = torch.promote_types(tensors["param"].dtype, torch.float32).to_real()
        self._numbers: dict[str, Mapping[Any, Any]] = {
            "option": options,
            "given": {"step": tensors.get("step", 0), "grad_norm": grad_norm},
            "clipping": {"grad_norm": grad_norm},
            "length": {e: e.length(entry.shard.whole_shape) for e in program.lengths},
            "scalar": tensors,
        }
        self._slots = {
            name: _in_memory_order(tensors[name], extent.broadcast_shape(self._shape))
            for name, extent in program.rule.extents.items()
            if extent != TENSOR
        }
        master_key = self._storage.master_key
        self._master = _in_memory_order(tensors[master_key], self._shape) if master_key else None

    def read(self, source: str, name: Any) -> Any:
        if source != "slot":
            return float(self._numbers[source][name])
        if name == "param" and self._master is not None:
            return codecs.master_value(self._slots[name], self._master)
        return self._slots[name].to(self._dtype, copy=True)

    def apply(self, op: str, kind: Kind, payloads: Sequence[Any]) -> Any:
        if kind.varies:
            return ON_TENSORS[op](*map(self._as_tensor, payloads))
        return ON_SCALARS[op](*payloads)

    def suggest_name(self, payload: Any, name: str) -> None:
        """Nothing is printed."""

    def end_sweep(self, stores: dict[str, Any], requests: Sequence[Request]) -> list[Any]:
        for name, value in stores.items():
            extent = self._program.rule.extents[name]
            if extent == TENSOR:
                self._tensors[name].fill_(value)
            elif extent == ELEMENTS:
                self._store_elements(name, value.expand(self._shape))
            else:
                self._slots[name].copy_(value)
        tiled = bool(self._program.stages[next(self._sweeps).stages[-1]].operands)
        return [self._reduce(request, tiled) for request in requests]

    def _reduce(self, request: Request, tiled: bool) -> Tensor | float:
        terms = request.term.expand(request.over.broadcast_shape(self._shape))
        combine = torch.maximum if request.is_peak else torch.add
        if request.per != TENSOR:
            return reductions.over_lines(terms, request.per, combine)
        meets_lines = tiled or request.over != ELEMENTS
        if meets_lines and self._entry.kind.slabbing is Slabbing.STACK:
            return reductions.over_stack(terms, self._shape, request.over, combine)
        if tiled and request.over == ELEMENTS:
            return reductions.over_tiles(terms, self._program.lines[0], combine)
        return reductions.over_chunks(terms, combine)

    def _as_tensor(self, payload: Tensor | float | bool) -> Tensor:
        if isinstance(payload, Tensor):
            return payload
        dtype = torch.bool if isinstance(payload, bool) else self._dtype
        return torch.tensor(payload, dtype=torch.float64, device="cpu").to(dtype).to(self._device)

    def _store_elements(self, name: str, value: Tensor) -> None:
        if name == "param" and self._master is not None:
            master = value
            if self._storage.master is Master.SPLIT:
                value, master = codecs.split(value)
            self._master.copy_(master)
        if self._storage.slots[name].codec.stochastic:
            slot = self._program.slots[ELEMENTS].index(name)
            bias = _noise(self._entry, int(self.read("given", "step")), slot)
            value = codecs.round_to_bf16(value, bias.view(value.shape))
        self._slots[name].copy_(value)


def _in_memory_order(dense: Tensor, shape: Sequence[int]) -> Tensor:
    """View a dense tensor's real numbers in the order of their addresses, as kernels see them."""
    real = torch.view_as_real(local(dense)) if dense.is_complex() else local(dense)
    return real.detach().as_strided((real.numel(),), (1,)).view(shape)


def _mix(x: Any) -> Any:
    """MurmurHash3's 32-bit finaliser, in int64. The factors are reduced to avoid overflow."""
    x = x & 0xFFFF_FFFF
    x = (x ^ x >> 16) * (0x85EB_CA6B - 2**32) & 0xFFFF_FFFF
    x = (x ^ x >> 13) * (0xC2B2_AE35 - 2**32) & 0xFFFF_FFFF
    return x ^ x >> 16


def _noise(entry: Entry, step: int, slot: int) -> Tensor:
    """Sixteen random bits for each element, in row-major order."""
    key = _mix(_mix(_mix(_mix(entry.rounding_seed + 1) + entry.position) + step) + slot)
    index = torch.zeros((), dtype=torch.int64, device=entry.kind.device)
    for size, whole, start in zip(*entry.shard, strict=True):
        index = index[..., None] * whole + torch.arange(start, start + size, device=index.device)
    bits: Tensor = _mix(_mix(index.flatten()) ^ key) >> 16
    return bits
