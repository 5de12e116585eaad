"""Computes a rule's primitives for one parameter, as the rule asks for them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedopt.backends.eager import reductions, storage
from fusedopt.backends.eager.arithmetic import ON_SCALARS, ON_TENSORS
from fusedopt.backends.formats import MASTER_KEYS, Encoding, Master
from fusedopt.backends.interface import Batch, Operands, local
from fusedopt.lang.extents import ELEMENTS, TENSOR
from fusedopt.lang.program import Program
from fusedopt.lang.values import Kind, Request


class EagerMachine:
    """Per-tensor values are Python floats. The others are tensors that broadcast together."""

    def __init__(
        self, program: Program, batch: Batch, operands: Operands, row: int, grad_norm: float
    ) -> None:
        self._program, self._sweeps = program, iter(program.sweeps)
        self._member = member = batch.members[row]
        self._format, self._device = batch.format, batch.device
        self._dtype = torch.float64 if batch.format.param is Encoding.FP64 else torch.float32
        self._state = state = operands.states[row]
        options = zip(batch.program.options, operands.options[member.group], strict=True)
        self._numbers = {
            "option": dict(options),
            "given": {"step": state["step"].item(), "grad_norm": grad_norm},
            "length": {extent: extent.length(member.whole) for extent in program.lengths},
            "scalar": state,
        }
        tensors = {**state, "param": operands.params[row], "grad": operands.grads[row]}
        self._slots = {
            name: _in_memory_order(tensors[name], extent.broadcast_shape(member.shape))
            for name, extent in program.rule.extents.items()
            if extent != TENSOR
        }
        master_key = MASTER_KEYS.get(batch.format.master)
        self._master = _in_memory_order(state[master_key], member.shape) if master_key else None

    def read(self, source: str, name: Any) -> Any:
        if source != "slot":
            return float(self._numbers[source][name])  # type: ignore[index]
        if name == "param" and self._master is not None:
            return storage.master_value(self._slots[name], self._master)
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
                self._state[name].fill_(value)
            elif extent == ELEMENTS:
                self._store_elements(name, value.expand(self._member.shape))
            else:
                self._slots[name].copy_(value)
        tiled = bool(self._program.stages[next(self._sweeps).stages[-1]].operands)
        return [self._reduce(request, tiled) for request in requests]

    def _reduce(self, request: Request, tiled: bool) -> Tensor | float:
        terms = request.term.expand(request.over.broadcast_shape(self._member.shape))
        combine = torch.maximum if request.is_peak else torch.add
        if request.per != TENSOR:
            return reductions.over_lines(terms, request.per, combine)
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
                value, master = storage.split(value)
            self._master.copy_(master)
        encoding = self._format.param if name == "param" else self._format.state
        if encoding is Encoding.BF16_STOCHASTIC:
            slot = self._program.slots[ELEMENTS].index(name)
            noise = storage.noise(self._member, int(self.read("given", "step")), slot, self._device)
            value = storage.round_to_bf16(value, noise.view(value.shape))
        self._slots[name].copy_(value)


def _in_memory_order(dense: Tensor, shape: Sequence[int]) -> Tensor:
    """The real numbers of a dense tensor as they lie, whatever its strides say."""
    real = torch.view_as_real(local(dense)) if dense.is_complex() else local(dense)
    return real.detach().as_strided((real.numel(),), (1,)).view(shape)
