"""What a parameter's state must look like, and how existing state is converted to that."""

from __future__ import annotations

import copy
import math
import numbers
from collections.abc import Callable, Container
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fusedopt._torch import local
from fusedopt.distributed import dtensors
from fusedopt.lang import Rule
from fusedopt.lang.extents import ELEMENTS, TENSOR, Blocks, Extent
from fusedopt.lang.tracer import trace
from fusedopt.state import blocks, layout, number_formats
from fusedopt.state.eight_bit import Encoded
from fusedopt.state.formats import (
    MASTER_KEYS,
    WHOLE_MASTER,
    Master,
    ParamFormat,
    TensorFormat,
    format_for,
)
from fusedopt.state.offload import memory, ring
from fusedopt.state.types import Settings, State

_Method = TypeVar("_Method", bound=Callable[..., Any])


def master_keys(state: State, param: Tensor) -> list[str]:
    """The keys of the masters in `state`.

    Megatron's CPU offload lists an fp32 parameter as its own master. That key is left in the state,
    but does not count as a master.
    """
    return [key for key in MASTER_KEYS.values() if state.get(key, param) is not param]


def _held_master(state: State, param: Tensor) -> Tensor | None:
    """This process's part of the master in `state`, or None if there is no usable one."""
    for key in master_keys(state, param):
        if not isinstance(master := state[key], Tensor) or param.is_complex():
            continue
        is_split = master.dtype == torch.int16
        # torch's own loader casts the low bits to bf16, after which they mean nothing.
        if is_split or key == WHOLE_MASTER:
            part = dtensors.own_part(master, param, ELEMENTS)
            if part.device != local(param).device:
                ring.finish_copies()
            return part.to(local(param).device, torch.int16 if is_split else torch.float32)
    return None


def _outlived_its_dtype(master: Tensor, weight: Tensor) -> bool:
    """Whether `weight` has a dtype that never has such a master, as after `model.float()`."""
    if master.dtype == torch.int16:
        return weight.dtype != torch.bfloat16
    return weight.element_size() != 2


def looks_recast(state: State, param: Tensor) -> bool:
    """Whether the weights were cast after their master was stored. Waits for the device.

    A checkpoint does not record that. But a cast affects the whole tensor, so a sample shows it.
    """
    weight, master = local(param).detach(), _held_master(state, param)
    if master is None or master.dtype == torch.int16 or _outlived_its_dtype(master, weight):
        return False
    every = weight.numel() // 4096 | 1
    sample = weight.flatten()[::every], master.flatten()[::every]
    return not torch.equal(
        number_formats.master_value(*sample).nan_to_num(),
        number_formats.recast_master_value(*sample).nan_to_num(),
    )


def full_precision(state: State, param: Tensor, recast: bool = False) -> Tensor:
    """A new tensor with the value that `param` and its master stand for.

    `recast` says that the parameter's dtype is known to have changed since its last step.
    """
    weight, master = local(param).detach(), _held_master(state, param)
    if master is None:
        value = weight.to(torch.promote_types(weight.dtype, torch.float32), copy=True)
    elif recast or _outlived_its_dtype(master, weight):
        value = number_formats.recast_master_value(weight, master)
    else:
        value = number_formats.master_value(weight, master)
    return dtensors.as_state(value, param, ELEMENTS)


def state_value(state: State, name: str, param: Tensor, rule: Rule) -> Tensor:
    """A new tensor with the value of `name`, in the precision in which a step computes it."""
    rule = rule.for_rank(param.ndim)
    if name == WHOLE_MASTER and master_keys(state, param):
        return full_precision(state, param)
    if encoded := Encoded.find(state, name, param, rule, "this parameter"):
        return encoded.widened()
    names = blocks.names_in(state, rule.state) - {MASTER_KEYS[Master.SPLIT]}
    if name not in names:
        known = f"it has {sorted(names)}" if names else "it gets its state in its first step"
        raise KeyError(f"this parameter has no state {name!r}; {known}")
    value = torch.as_tensor(state[name]).detach()
    dtype = torch.promote_types(param.dtype, torch.float32)
    return value.to(dtype if value.is_complex() else dtype.to_real(), copy=True)


def _in_ordinary_memory(create: _Method) -> _Method:
    """Run `create` outside inference mode, so that torch can later write to the new tensors."""
    return torch.inference_mode(False)(torch.no_grad()(create))


def _blocks_for(param: Tensor, rule: Rule, settings: Settings) -> Blocks | None:
    """The blocks of the parameter's 8-bit state, or None if it is to have none."""
    is_asked = settings.state_dtype == "8bit" and param.numel() >= settings.least_8bit_numel
    computes_in_fp32 = param.dtype in (torch.float32, torch.bfloat16, torch.float16)
    found = blocks.blocks_of(param.shape) if is_asked and computes_in_fp32 else None
    return found if found and blocks.fits_tiles(trace(rule), param.shape, found) else None


class StateSpec(NamedTuple):
    """The state that a rule needs for one parameter."""

    param: Tensor
    rule: Rule
    format: ParamFormat
    #: The strides with which kernels see every per-element tensor of this parameter.
    strides: layout.Strides

    @staticmethod
    def of(param: Tensor, grad_dtype: torch.dtype, rule: Rule, settings: Settings) -> StateSpec:
        settings = settings.of_param(param)
        device, in_blocks = local(param).device, _blocks_for(param, rule, settings)
        param_format = format_for(rule, param.dtype, grad_dtype, device, settings, in_blocks)
        # Stochastic rounding, row statistics and transforms use an element's logical index. Kernels
        # only know its memory offset, and the two agree only in row-major layout.
        by_index, shard = (
            param_format.stochastic or trace(rule).lines or rule.transforms,
            local(param),
        )
        strides = layout.row_major(shard.shape) if by_index else layout.dense_like(shard)
        return StateSpec(param, rule, param_format, strides)

    def names_in(self, state: State) -> set[Any]:
        """The keys of `state`, as they would be if nothing were stored in eight bits."""
        return blocks.names_in(state, self.rule.state)

    def check_shards(self, name: str) -> None:
        for wanted in self.format.state_tensors:
            if isinstance(wanted.extent, Blocks):
                dtensors.check_whole_blocks(self.param, wanted.extent, name)

    def checked_copy(self, state: State, name: str) -> State:
        """Return a shallow copy of `state`. Raises if it cannot be converted for this parameter."""
        extents = {"step": TENSOR, **self.rule.stored}
        extents |= dict.fromkeys(MASTER_KEYS.values(), ELEMENTS)
        # torch's SGD takes a buffer of None for one that does not exist yet.
        state = {k: v for k, v in list(state.items()) if v is not None or k not in extents}
        for key in extents.keys() & state.keys():
            value = state[key]
            is_number = isinstance(value, numbers.Real)
            if extents[key] != TENSOR:
                self._check_tensor(value, extents[key], key, name)
            elif not (value.numel() == 1 if isinstance(value, Tensor) else is_number):
                raise ValueError(f"{key!r} of {name} must be one number, not {value!r}")
            elif isinstance(value, Tensor):
                layout.check_memory(value, f"{key!r} of {name}")
        for each in self.rule.state:
            if encoded := Encoded.find(state, each, self.param, self.rule, name):
                codes, exponents = blocks.keys_of(each)
                self._check_tensor(encoded.codes, ELEMENTS, codes, name, torch.uint8)
                self._check_tensor(encoded.exponents, encoded.extent, exponents, name, torch.uint8)
                dtensors.check_whole_blocks(self.param, encoded.extent, name)
        return state

    def is_met(self, state: State) -> bool:
        """Whether kernels can use `state` as it is."""
        forms = {*master_keys(state, self.param), *(state.keys() & self._keys_of_all_forms())}
        fitting = (
            self.fits(state.get(wanted.name), wanted) for wanted in self.format.state_tensors
        )
        return forms <= self.format.tensors.keys() and all(fitting)

    @_in_ordinary_memory
    def fulfil(
        self, state: State, first_count: float, shared: Container[str] = (), recast: bool = False
    ) -> Tensor | None:
        """Create what `state` lacks, convert what has another format, and copy the `shared` keys.

        Converting a master may change the 16-bit weight that goes with it. If so, this returns the
        new weight, which the caller passes to `set_weight`.
        """
        own = self._replace(rule=self.rule.unwrapped)
        gains_state = "step" in state and not self.names_in(state).issuperset(own.rule.state)
        if gains_state and own.rule.restarts_with_new_state:
            first_count = 0
            for key in ("step", *own.rule.stored, *own._keys_of_all_forms()):
                state.pop(key, None)
        self.change_forms(state)
        master = _held_master(state, self.param)
        recast = master is not None and (recast or _outlived_its_dtype(master, self.param))
        weight = local(full_precision(state, self.param, recast)) if recast else None

        def source(key: str) -> Tensor | float:
            nonlocal weight
            is_master = key in MASTER_KEYS.values()
            if is_master and master is None:
                return self.param if self.format.master is Master.COPY else 0
            if is_master and self.format.master is Master.SPLIT:
                # A split weight rounds ties the other way, so the weight changes with its low bits.
                weight, low_bits = number_formats.split(
                    local(full_precision(state, self.param, recast))
                )
                return dtensors.as_state(low_bits, self.param, ELEMENTS)
            if is_master or (key in self.rule.starts_as_param and key not in state):
                return full_precision(state, self.param, recast)
            found: Tensor | float = state.get(key, first_count if key == "step" else 0)
            return found

        def provided(wanted: TensorFormat) -> Tensor:
            value = source(wanted.name)
            # A converted master is in new memory already, and a copy would double the peak.
            is_new = master is not None and wanted.name in MASTER_KEYS.values()
            if is_new and isinstance(value, Tensor) and self.fits(value, wanted):
                return value
            return self._create(value, wanted)

        # A whole master beside a split one is the user's, and replaces it.
        is_assigned = len(master_keys(state, self.param)) > 1
        new = {
            wanted.name: provided(wanted)
            for wanted in self.format.state_tensors
            if wanted.name in shared
            or not self.fits(state.get(wanted.name), wanted)
            or (wanted.name in MASTER_KEYS.values() and (recast or is_assigned))
        }
        for key in master_keys(state, self.param) - self.format.tensors.keys():
            del state[key]
        state.update(new)
        return None if weight is None else weight.to(self.param.dtype)

    @_in_ordinary_memory
    def change_forms(self, state: State) -> None:
        """Convert each per-element state to or from eight bits, as the storage requires."""
        for name in self.rule.state:
            keys = blocks.keys_of(name)
            if name not in self.format.eight_bit:
                if encoded := Encoded.find(state, name, self.param, self.rule, "a parameter"):
                    state[name] = encoded.widened()
                for key in keys:
                    state.pop(key, None)
            elif name in state:
                values = dtensors.own_part(state.pop(name), self.param, ELEMENTS).detach()
                state.update({key: self._create(0, self.format.tensors[key]) for key in keys})
                stored = (local(state[key]) for key in keys)
                blocks.narrow(values, self.rule.narrowable[name], self.format.block, *stored)

    def set_weight(self, weight: Tensor | None) -> None:
        if weight is not None:
            # A parameter that was created in inference mode can be written only in inference mode.
            with torch.inference_mode():
                local(self.param).copy_(weight)

    @_in_ordinary_memory
    def copy_of(
        self, saved: State, reuse: Callable[[str, Any, TensorFormat | None], Tensor | None]
    ) -> State:
        """Copy a checkpoint's state, except where `reuse(key, value, wanted)` offers a tensor.

        A master keeps its saved format until the next step, because converting it needs the
        weight, and the user may load the weights after the optimizer.
        """
        self.change_forms(saved := dict(saved))
        device = local(self.param).device
        formats = {wanted.name: wanted for wanted in self.format.state_tensors}
        for key in saved.keys() & MASTER_KEYS.values():
            as_saved = number_formats.NumberFormat(saved[key].dtype)
            formats[key] = TensorFormat(key, ELEMENTS, as_saved, self.format.state_device)

        def copied(key: str, value: Any) -> Any:
            if (found := reuse(key, value, formats.get(key))) is not None:
                return found
            if key in formats:
                return self._create(value, formats[key])
            is_tensor = isinstance(value, Tensor)
            return value.detach().to(device, copy=True) if is_tensor else copy.deepcopy(value)

        return {key: copied(key, value) for key, value in saved.items()}

    def _keys_of_all_forms(self) -> list[str]:
        return [key for name in self.rule.state for key in (name, *blocks.keys_of(name))]

    def _check_tensor(
        self, value: Any, extent: Extent, key: str, name: str, dtype: torch.dtype | None = None
    ) -> None:
        """Raise unless `value` has the shape and placement that state of this `extent` needs.

        If `dtype` is given, `value` must have it. Otherwise any dtype that converts to the slot's
        will do.
        """
        if not isinstance(value, Tensor):
            raise ValueError(f"{key!r} of {name} must be a tensor, not {value!r}")
        layout.check_memory(value, f"{key!r} of {name}")
        numeric = value.is_complex() if self.param.is_complex() else value.is_floating_point()
        numeric = value.dtype == dtype if dtype else numeric
        fits = value.shape == extent.state_shape(self.param.shape)
        is_remainder = key == WHOLE_MASTER and value.dtype == torch.int16
        if not fits or not (numeric or is_remainder or key == MASTER_KEYS[Master.SPLIT]):
            own, other = layout.describe(self.param), layout.describe(value)
            wanted = f", and not {list(extent.state_shape(self.param.shape))} of {dtype}"
            raise ValueError(f"{name} is {own}, but its {key!r} is {other}{wanted * bool(dtype)}")
        if dtensors.placement_of(value) not in (None, dtensors.state_placement(self.param, extent)):
            raise ValueError(
                f"{name} is {dtensors.describe(self.param)}, but its {key!r} is "
                f"{dtensors.describe(value)}; torch.distributed.checkpoint can reshard it"
            )

    def _local_layout(self, wanted: TensorFormat) -> tuple[tuple[int, ...], layout.Strides]:
        shape = wanted.extent.state_shape(local(self.param).shape)
        return shape, self.strides if wanted.extent == ELEMENTS else layout.row_major(shape)

    def fits(self, value: Any, wanted: TensorFormat) -> bool:
        shape, strides = self._local_layout(wanted)
        return (
            isinstance(value, Tensor)
            and dtensors.placement_of(value) == dtensors.state_placement(self.param, wanted.extent)
            and (value.dtype, local(value).device) == (wanted.numbers.dtype, wanted.device)
            and local(value).shape == shape
            and layout.has_layout(local(value), strides)
            and (not self.is_offloaded(wanted) or memory.is_ours(local(value)))
        )

    def is_offloaded(self, wanted: TensorFormat) -> bool:
        return wanted.device != self.format.tensors["param"].device

    def nbytes(self, wanted: TensorFormat) -> int:
        """The size of this process's part of one of the format's tensors."""
        return math.prod(self._local_layout(wanted)[0]) * wanted.numbers.dtype.itemsize

    def _create(self, value: Tensor | float, wanted: TensorFormat) -> Tensor:
        shape, strides = self._local_layout(wanted)
        dtype = wanted.numbers.dtype
        if self.is_offloaded(wanted):
            made = memory.empty(shape, strides, dtype, local(self.param).device)
        else:
            made = torch.empty_strided(shape, strides, dtype=dtype, device=wanted.device)
        if isinstance(value, Tensor):
            made.copy_(dtensors.own_part(value, self.param, wanted.extent).detach().reshape(shape))
        else:
            made.fill_(float(value))
        return dtensors.as_state(made, self.param, wanted.extent)
