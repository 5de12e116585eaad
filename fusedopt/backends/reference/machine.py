"""Computes a rule's primitives for one parameter, as the rule asks for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedopt._torch import local
from fusedopt.backends.reference import noise, reductions
from fusedopt.backends.reference.arithmetic import ON_SCALARS, ON_TENSORS
from fusedopt.lang import SIGNED
from fusedopt.lang.extents import ELEMENTS, TENSOR
from fusedopt.lang.program import Program
from fusedopt.lang.rule import TRANSFORMED
from fusedopt.lang.values import Request, ValueType
from fusedopt.plan.params import ParamInfo
from fusedopt.plan.slabs import Slabbing
from fusedopt.state import blocks, number_formats
from fusedopt.state.formats import Master


class EagerMachine:
    """A `Machine` that computes: with Python floats for per-tensor values, else with tensors."""

    def __init__(
        self,
        program: Program,
        info: ParamInfo,
        tensors: Mapping[str, Tensor],
        options: Mapping[str, Any],
        norms: Mapping[str, float],
    ) -> None:
        self._program, self._sweeps = program, iter(program.sweeps)
        self._info, self._tensors, self._format = info, tensors, info.key.format
        self._shape, self._device = info.shard.shape, info.key.device
        self._dtype = torch.promote_types(tensors["param"].dtype, torch.float32).to_real()
        self._numbers: dict[str, Mapping[Any, Any]] = {
            "option": options,
            "given": {"step": tensors.get("step", 0), **norms},
            "clipping": norms,
            "length": {e: e.length(info.shard.whole_shape) for e in program.lengths},
            "scalar": tensors,
        }
        self._slots = {
            name: _in_memory_order(tensors[name], slot.extent.broadcast_shape(self._shape))
            for name, slot in self._format.tensors.items()
            if slot.extent != TENSOR
        }
        if program.transforms:
            self._slots[TRANSFORMED] = tensors[TRANSFORMED]
        self._master = self._slots[key] if (key := self._format.master_key) else None

    def read(self, source: str, name: Any) -> Any:
        if source != "slot":
            return float(self._numbers[source][name])
        if name == "param" and self._master is not None:
            return number_formats.master_value(self._slots[name], self._master.to(self._device))
        if name in self._format.eight_bit:
            codes, exponents = (self._slots[key].to(self._device) for key in blocks.keys_of(name))
            contents = self._program.rule.narrowable[name]
            return blocks.widen(codes, exponents, contents, self._format.block)
        return self._slots[name].to(self._device, self._dtype, copy=True)

    def apply(self, op: str, value_type: ValueType, payloads: Sequence[Any]) -> Any:
        if value_type.varies:
            return ON_TENSORS[op](*map(self._as_tensor, payloads))
        return ON_SCALARS[op](*payloads)

    def suggest_name(self, payload: Any, name: str) -> None:
        """Ignore the name, because this machine generates no code."""

    def end_sweep(self, stores: dict[str, Any], requests: Sequence[Request]) -> list[Any]:
        for name, value in stores.items():
            extent = self._program.rule.extents[name]
            if extent == TENSOR:
                self._tensors[name].fill_(value)
            elif extent == ELEMENTS and not (self._program.transforms and name == TRANSFORMED):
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
        if meets_lines and self._info.key.slabbing is Slabbing.STACK:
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
            if self._format.master is Master.SPLIT:
                value, master = number_formats.split(value)
            self._master.copy_(master)
        numbers = self._format.tensors[self._format.key_of(name)].numbers
        if numbers.contents:
            bits, block = self._noise(name), self._format.block
            encoded = blocks.encode(value.flatten(), numbers.contents, bits, block)
            for key, stored in zip(blocks.keys_of(name), encoded, strict=True):
                self._slots[key].view(-1).copy_(stored)
            return
        if numbers.stochastic:
            bits = (self._noise(name) >> 16).view(value.shape)
            value = number_formats.round_at_random(value, bits, numbers.dtype)
        self._slots[name].copy_(value)

    def _noise(self, name: str) -> Tensor:
        slot, step = self._program.slots[ELEMENTS].index(name), int(self.read("given", "step"))
        if not self._format.eight_bit:
            return noise.hashed(self._info, step, slot)
        is_divisor = self._program.rule.narrowable.get(name, SIGNED) is not SIGNED
        return (noise.for_blocks if is_divisor else noise.for_elements)(self._info, step, slot)


def _in_memory_order(dense: Tensor, shape: Sequence[int]) -> Tensor:
    """View a dense tensor's real numbers in the order of their addresses, as kernels see them."""
    real = torch.view_as_real(local(dense)) if dense.is_complex() else local(dense)
    return real.detach().as_strided((real.numel(),), (1,)).view(shape)
