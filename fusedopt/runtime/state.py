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
from fusedopt.backends.interface import local
from fusedopt.lang import Rule
from fusedopt.lang.extents import ELEMENTS, TENSOR, Extent
from fusedopt.lang.tracer import trace
from fusedopt.runtime import layout, sharding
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
    """This process's part of the master in `state`, in whichever format, if it can back `param`."""
    copy, low_bits = (state.get(key) for key in MASTER_KEYS.values())
    if isinstance(copy, Tensor) and param.element_size() == 2:
        return _own_part(copy, param).to(param.device, torch.float32)
    # torch's own loader casts the low bits to bf16, and then they mean nothing.
    if isinstance(low_bits, Tensor) and (low_bits.dtype, param.dtype) == (
        torch.int16,
        torch.bfloat16,
    ):
        return _own_part(low_bits, param).to(param.device)
    return None


def _own_part(master: Tensor, param: Tensor) -> Tensor:
    return sharding.own_part(master, param, ELEMENTS)


def full_precision(state: State, param: Tensor) -> Tensor:
    """A new tensor with the value that `param` stands for."""
    weight, master = local(param).detach(), held_master(state, param)
    if master is None:
        value = weight.to(torch.promote_types(weight.dtype, torch.float32), copy=True)
    else:
        value = storage.master_value(weight, master)
    return sharding.as_state(value, param, ELEMENTS)


class Form(NamedTuple):
    dtype: torch.dtype
    extent: Extent


class Blueprint(NamedTuple):
    """The state that a rule needs for one parameter."""

    param: Tensor
    rule: Rule
    format: Format
    #: Shared by all the parameter's per-element tensors, as the kernels see them.
    strides: layout.Strides

    @staticmethod
    def of(param: Tensor, grad_dtype: torch.dtype, rule: Rule, settings: Settings) -> Blueprint:
        stored, shard = format_of(param, grad_dtype, settings), local(param)
        # Noise and lines follow an element's index, which only row-major memory has for an address.
        by_index = stored.stochastic or trace(rule).lines
        return Blueprint(
            param,
            rule,
            stored,
            layout.row_major(shard.shape) if by_index else layout.dense_like(shard),
        )

    def check(self, state: State, name: str) -> None:
        """Raise if what `state` already holds cannot be this parameter's."""
        extents = {
            "step": TENSOR,
            **self.rule.stored,
            **dict.fromkeys(MASTER_KEYS.values(), ELEMENTS),
        }
        for key in extents.keys() & state.keys():
            value = state[key]
            if extents[key] != TENSOR:
                self._check_tensor(value, extents[key], key, name)
            elif not (value.numel() == 1 if isinstance(value, Tensor) else _is_number(value)):
                raise ValueError(f"{key!r} of {name} must be one number, not {value!r}")

    def is_met(self, state: State) -> bool:
        masters = state.keys() & MASTER_KEYS.values()
        return masters <= {MASTER_KEYS.get(self.format.master)} and all(
            self._fits(state.get(key), form)
            for key, form in (self._forms() | self._master()).items()
        )

    def fulfil(self, state: State, first_count: float) -> None:
        """Create what `state` lacks, and convert what is stored otherwise, all at once."""

        def initial(key: str) -> Tensor | float:
            if key in self.rule.starts_as_param:
                return full_precision(state, self.param)
            return first_count if key == "step" else 0

        new = {
            key: self._made(state[key] if key in state else initial(key), form)
            for key, form in self._forms().items()
            if not self._fits(state.get(key), form)
        }
        for key, form in self._master().items():
            fits = self._fits(state.get(key), form)
            new[key] = state[key] if fits else self._made(self._new_master(state), form)
        for key in MASTER_KEYS.values():
            state.pop(key, None)
        state.update(new)

    def copy_of(self, saved: State) -> State:
        """Saved state, in memory of its own.

        A master keeps its format until the next step: converting it takes the weight, which may
        be loaded after the optimizer.
        """
        masters = {
            key: Form(saved[key].dtype, ELEMENTS) for key in MASTER_KEYS.values() if key in saved
        }
        forms = self._forms() | masters
        copies = {key: self._made(saved[key], form) for key, form in forms.items() if key in saved}
        others = (key for key in saved if key not in forms)
        return copies | {key: saved[key].to(self.param.device, copy=True) for key in others}

    def _check_tensor(self, value: Any, extent: Extent, key: str, name: str) -> None:
        if not isinstance(value, Tensor):
            raise ValueError(f"{key!r} of {name} must be a tensor, not {value!r}")
        check_memory(value, f"{key!r} of {name}")
        numeric = value.is_complex() if self.param.is_complex() else value.is_floating_point()
        fits = value.shape == extent.state_shape(self.param.shape)
        if not fits or not (numeric or key == MASTER_KEYS[Master.SPLIT]):
            raise ValueError(
                f"{name} is {describe(self.param)}, but its {key!r} is {describe(value)}"
            )
        if sharding.where(value) not in (None, sharding.place_of_state(self.param, extent)):
            raise ValueError(
                f"{name} is {sharding.describe(self.param)}, but its {key!r} is "
                f"{sharding.describe(value)}; torch.distributed.checkpoint can reshard it"
            )

    def _forms(self) -> dict[str, Form]:
        wide = torch.promote_types(self.param.dtype, torch.float32)
        narrow = self.format.state is Encoding.BF16_STOCHASTIC
        dtypes = {TENSOR: SCALAR_DTYPE, ELEMENTS: torch.bfloat16 if narrow else wide}
        extents = {"step": TENSOR, **self.rule.stored}
        return {key: Form(dtypes.get(extent, wide), extent) for key, extent in extents.items()}

    def _master(self) -> dict[str, Form]:
        master = self.format.master
        return {MASTER_KEYS[master]: Form(MASTER_DTYPES[master], ELEMENTS)} if master else {}

    def _new_master(self, state: State) -> Tensor | float:
        if held_master(state, self.param) is None:
            return self.param if self.format.master is Master.COPY else 0
        value = full_precision(state, self.param)
        if self.format.master is Master.COPY:
            return value
        # At a tie a split weight rounds the other way; the value that it stands for is the same.
        weight, low_bits = storage.split(local(value))
        local(self.param).copy_(weight)
        return sharding.as_state(low_bits, self.param, ELEMENTS)

    def _local_layout(self, extent: Extent) -> tuple[tuple[int, ...], layout.Strides]:
        shape = extent.state_shape(local(self.param).shape)
        return shape, self.strides if extent == ELEMENTS else layout.row_major(shape)

    def _fits(self, value: Any, form: Form) -> bool:
        shape, strides = self._local_layout(form.extent)
        return (
            isinstance(value, Tensor)
            and sharding.where(value) == sharding.place_of_state(self.param, form.extent)
            and (value.dtype, value.device, local(value).shape)
            == (form.dtype, self.param.device, shape)
            and layout.has_layout(local(value), strides)
        )

    def _made(self, value: Tensor | float, form: Form) -> Tensor:
        shape, strides = self._local_layout(form.extent)
        made = torch.empty_strided(shape, strides, dtype=form.dtype, device=self.param.device)
        if isinstance(value, Tensor):
            made.copy_(sharding.own_part(value, self.param, form.extent).detach().reshape(shape))
        else:
            made.fill_(value)
        return sharding.as_state(made, self.param, form.extent)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real)
