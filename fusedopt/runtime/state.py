"""A parameter's state: what it must look like, and how it is brought into that shape."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedopt.backends.eager import storage
from fusedopt.backends.formats import (
    ENCODINGS,
    MASTER_DTYPES,
    MASTER_KEYS,
    Encoding,
    Format,
    Master,
)
from fusedopt.lang import Rule
from fusedopt.runtime import layout
from fusedopt.runtime.refusals import check_memory, describe
from fusedopt.runtime.types import Settings, State

# Counts are exact up to 2^53, and torch's own optimizers can load a floating-point count.
SCALAR_DTYPE = torch.float64


def format_of(param: Tensor, grad_dtype: torch.dtype, settings: Settings) -> Format:
    weight, grad = ENCODINGS[param.dtype], ENCODINGS[grad_dtype]
    if weight is Encoding.FP64:
        return Format(weight, weight, weight, Master.NONE)
    if grad is Encoding.FP64:
        grad = Encoding.FP32
    narrow_state = settings.state_dtype == torch.bfloat16 and not param.is_complex()
    state = Encoding.BF16_STOCHASTIC if narrow_state else Encoding.FP32
    if weight is not Encoding.FP32 and settings.master_weights:
        splits = settings.master_weights == "split" and weight is Encoding.BF16
        return Format(weight, grad, state, Master.SPLIT if splits else Master.COPY)
    if weight is Encoding.BF16 and settings.stochastic_rounding:
        weight = Encoding.BF16_STOCHASTIC
    return Format(weight, grad, state, Master.NONE)


def held_master(state: State, param: Tensor) -> Tensor | None:
    """The master in `state`, in whichever format, if it can back `param`."""
    copy, low_bits = (state.get(key) for key in MASTER_KEYS.values())
    if isinstance(copy, Tensor) and param.element_size() == 2:
        return copy.to(param.device, torch.float32)
    # torch's own loader casts the low bits to bf16, and then they mean nothing.
    if isinstance(low_bits, Tensor) and (low_bits.dtype, param.dtype) == (
        torch.int16,
        torch.bfloat16,
    ):
        return low_bits.to(param.device)
    return None


def full_precision(state: State, param: Tensor) -> Tensor:
    """A new tensor with the value that `param` stands for."""
    weight, master = param.detach(), held_master(state, param)
    if master is None:
        return weight.to(torch.promote_types(weight.dtype, torch.float32), copy=True)
    return storage.master_value(weight, master)


class Blueprint(NamedTuple):
    """The state that a rule needs for one parameter."""

    param: Tensor
    rule: Rule
    format: Format
    #: Shared by all the parameter's tensors, as the kernels see them.
    strides: layout.Strides

    @staticmethod
    def of(param: Tensor, grad_dtype: torch.dtype, rule: Rule, settings: Settings) -> Blueprint:
        stored = format_of(param, grad_dtype, settings)
        # Noise follows an element's logical index, which only row-major memory has for an address.
        strides = layout.row_major(param) if stored.stochastic else layout.dense_like(param)
        return Blueprint(param, rule, stored, strides)

    def check(self, state: State, name: str) -> None:
        """Raise if what `state` already holds cannot be this parameter's."""
        for key in self._scalar_keys() & state.keys():
            value = state[key]
            if not (value.numel() == 1 if isinstance(value, Tensor) else _is_number(value)):
                raise ValueError(f"{key!r} of {name} must be one number, not {value!r}")
        for key in {*self.rule.state, *MASTER_KEYS.values()} & state.keys():
            value = state[key]
            if not isinstance(value, Tensor):
                raise ValueError(f"{key!r} of {name} must be a tensor, not {value!r}")
            check_memory(value, f"{key!r} of {name}")
            numeric = value.is_complex() if self.param.is_complex() else value.is_floating_point()
            if value.shape != self.param.shape or not (numeric or key == MASTER_KEYS[Master.SPLIT]):
                raise ValueError(
                    f"{name} is {describe(self.param)}, but its {key!r} is {describe(value)}"
                )

    def is_met(self, state: State) -> bool:
        masters = state.keys() & MASTER_KEYS.values()
        return masters <= {MASTER_KEYS.get(self.format.master)} and all(
            self._fits(state.get(key), dtype, strides)
            for key, (dtype, strides) in (self._tensors() | self._master()).items()
        )

    def fulfil(self, state: State, first_count: float) -> None:
        """Create what `state` lacks, and convert what is stored otherwise, all at once."""
        new = {
            key: self._made(state.get(key, first_count if key == "step" else 0), dtype, strides)
            for key, (dtype, strides) in self._tensors().items()
            if not self._fits(state.get(key), dtype, strides)
        }
        for key, (dtype, strides) in self._master().items():
            fits = self._fits(state.get(key), dtype, strides)
            new[key] = state[key] if fits else self._made(self._new_master(state), dtype, strides)
        for key in MASTER_KEYS.values():
            state.pop(key, None)
        state.update(new)

    def copy_of(self, saved: State) -> State:
        """Saved state, in memory of its own.

        A master keeps its format until the next step: converting it takes the weight, which may
        be loaded after the optimizer.
        """
        wanted = self._tensors()
        copies = {key: self._made(saved[key], *wanted[key]) for key in wanted if key in saved}
        for key, value in saved.items():
            if key not in wanted:
                copies[key] = self._made(value, value.dtype, self.strides)
        return copies

    def _scalar_keys(self) -> set[str]:
        return {"step", *self.rule.scalars}

    def _tensors(self) -> dict[str, tuple[torch.dtype, layout.Strides]]:
        dtype = torch.promote_types(self.param.dtype, torch.float32)
        if self.format.state is Encoding.BF16_STOCHASTIC:
            dtype = torch.bfloat16
        scalars = {key: (SCALAR_DTYPE, ()) for key in ("step", *self.rule.scalars)}
        return {**scalars, **dict.fromkeys(self.rule.state, (dtype, self.strides))}

    def _master(self) -> dict[str, tuple[torch.dtype, layout.Strides]]:
        master = self.format.master
        return {MASTER_KEYS[master]: (MASTER_DTYPES[master], self.strides)} if master else {}

    def _new_master(self, state: State) -> Tensor | float:
        if held_master(state, self.param) is None:
            return self.param if self.format.master is Master.COPY else 0
        value = full_precision(state, self.param)
        if self.format.master is Master.COPY:
            return value
        # At a tie a split weight rounds the other way; the value that it stands for is the same.
        weight, low_bits = storage.split(value)
        self.param.copy_(weight)
        return low_bits

    def _fits(self, value: Any, dtype: torch.dtype, strides: layout.Strides) -> bool:
        return (
            isinstance(value, Tensor)
            and (value.dtype, value.device, value.ndim) == (dtype, self.param.device, len(strides))
            and layout.has_layout(value, strides)
        )

    def _made(self, value: Tensor | float, dtype: torch.dtype, strides: layout.Strides) -> Tensor:
        shape = self.param.shape if strides else ()
        made = torch.empty_strided(shape, strides, dtype=dtype, device=self.param.device)
        if isinstance(value, Tensor):
            return made.copy_(value.detach().reshape(shape))
        return made.fill_(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real)
