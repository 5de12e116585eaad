"""Runs a rule on one tensor after another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedopt.backends.eager import storage
from fusedopt.backends.eager.arithmetic import ON_ELEMENTS, ON_SCALARS, fold, ordered_sum
from fusedopt.backends.formats import MASTER_KEYS, Encoding, Master
from fusedopt.backends.interface import Backend, Batch, Job, Operands, Verdict
from fusedopt.lang.rule import execute
from fusedopt.lang.tracer import Program
from fusedopt.lang.values import Kind


class ReferenceBackend(Backend):
    name = "reference"

    def check(self, batch: Batch) -> None:
        """The reference runs everything."""

    def prepare(self, batch: Batch, operands: Operands) -> Job:
        return _ReferenceJob(batch, operands)

    def judge(
        self, survey: Tensor, found_inf: Tensor | None, skip_nonfinite: bool, verdict: Verdict
    ) -> None:
        squares, nonfinite = map(fold, survey)
        verdict.grad_norm.copy_(torch.tensor(ON_SCALARS["sqrt"](squares), dtype=torch.float64))
        verdict.skip.fill_(bool(found_inf) or (skip_nonfinite and nonfinite != 0))

    def describe(self) -> str:
        return "plain PyTorch"


class _ReferenceJob(NamedTuple):
    batch: Batch
    operands: Operands

    def run(self, program: Program, sums: Tensor | None, verdict: Verdict | None) -> None:
        if verdict is not None and verdict.skip:
            return
        grad_norm = 0.0 if verdict is None else verdict.grad_norm.item()
        for row, member in enumerate(self.batch.members):
            if program.rule.counts_steps:
                self.operands.states[row]["step"].add_(1)
            machine = _EagerMachine(self.batch, self.operands, row, grad_norm)
            execute(program.rule, machine)
            if sums is not None:
                sums[:, member.position] = torch.tensor(machine.sums, dtype=torch.float64)


class _EagerMachine:
    """Per-tensor values are Python floats; per-element values are flat tensors."""

    def __init__(self, batch: Batch, operands: Operands, row: int, grad_norm: float) -> None:
        self.sums: list[float] = []
        self._member = member = batch.members[row]
        self._format = batch.format
        self._state = state = operands.states[row]
        self._options = dict(
            zip(batch.program.options, operands.options[member.group], strict=True)
        )
        self._given = {"step": state["step"].item(), "grad_norm": grad_norm}
        self._elements = {"param": _flat(operands.params[row]), "grad": _flat(operands.grads[row])}
        self._elements |= {name: _flat(state[name]) for name in batch.program.rule.state}
        master_key = MASTER_KEYS.get(batch.format.master)
        self._master = _flat(state[master_key]) if master_key else None
        self._device = batch.device
        self._dtype = torch.float64 if batch.format.param is Encoding.FP64 else torch.float32

    def read(self, source: str, name: str) -> Any:
        if source != "element":
            sources = {"option": self._options, "given": self._given, "scalar": self._state}
            return float(sources[source][name])
        if name == "param" and self._master is not None:
            return storage.master_value(self._elements[name], self._master)
        return self._elements[name].to(self._dtype, copy=True)

    def apply(self, op: str, kind: Kind, payloads: Sequence[Any]) -> Any:
        if kind.per_element:
            return ON_ELEMENTS[op](*map(self._as_element, payloads))
        return ON_SCALARS[op](*payloads)

    def suggest_name(self, payload: Any, name: str) -> None:
        """Nothing is printed."""

    def end_sweep(self, stores: dict[str, Any], terms: Sequence[Any]) -> list[float]:
        numel = self._member.numel
        for name, value in stores.items():
            if name in self._elements:
                self._store(name, value.expand(numel))
            else:
                self._state[name].fill_(value)
        sums = [ordered_sum(term.expand(numel)) for term in terms]
        self.sums += sums
        return sums

    def _as_element(self, payload: Tensor | float | bool) -> Tensor:
        if isinstance(payload, Tensor):
            return payload
        dtype = torch.bool if isinstance(payload, bool) else self._dtype
        return torch.tensor(payload, dtype=torch.float64, device="cpu").to(dtype).to(self._device)

    def _store(self, name: str, value: Tensor) -> None:
        if name == "param" and self._master is not None:
            master = value
            if self._format.master is Master.SPLIT:
                value, master = storage.split(value)
            self._master.copy_(master)
        encoding = self._format.param if name == "param" else self._format.state
        if encoding is Encoding.BF16_STOCHASTIC:
            member, step = self._member, int(self._given["step"])
            slot = list(self._elements).index(name)
            noise = storage.noise(member.rounding_seed, member.position, step, slot, value)
            value = storage.round_to_bf16(value, noise)
        self._elements[name].copy_(value)


def _flat(dense: Tensor) -> Tensor:
    """The real numbers of a dense tensor, in the order of memory."""
    real = torch.view_as_real(dense) if dense.is_complex() else dense
    return real.detach().as_strided((real.numel(),), (1,))
