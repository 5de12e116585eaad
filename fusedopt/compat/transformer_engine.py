"""TransformerEngine's optimizers and multi-tensor functions, and `install` to redirect them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt._torch import local
from fusedopt.compat import redirect
from fusedopt.distributed import dtensors
from fusedopt.keywords import AllKeywords, Rate, Switches
from fusedopt.lang.extents import ELEMENTS
from fusedopt.optim import apex, checks
from fusedopt.optim.adam import AdamFamily, AdamRule
from fusedopt.optim.amp_c import (
    Lists,
    multi_tensor_adam,
    multi_tensor_adam_capturable,
    multi_tensor_adam_capturable_master,
    multi_tensor_l2norm,
    multi_tensor_scale,
    multi_tensor_sgd,
    multi_tensor_unscale_l2norm,
)
from fusedopt.plan.options import OptionTable
from fusedopt.plan.plan import StepPlan
from fusedopt.state import checkpoint, layout
from fusedopt.state.slots import MASTER_KEYS, Master
from fusedopt.state.spec import StateSpec, master_keys
from fusedopt.state.types import Group, State

_MASTER = MASTER_KEYS[Master.COPY]
_MOMENTS = AdamRule().state


class _Keywords(Switches, total=False):
    backend: str
    stochastic_rounding: bool
    rounding_seed: int
    skip_nonfinite: bool
    skip_spikes: float | None
    track_norms: bool
    max_grad_norm: float | None
    max_tensor_grad_norm: float | None
    foreach: bool | None


class FusedAdam(apex.ApexOptimizer, AdamFamily, apex.AdamFunctions):
    """`transformer_engine.pytorch.optimizers.FusedAdam`.

    As there, all parameters of a group go by the group's step count, and all get state.

    Args:
        master_weight_dtype: must be float32.
        exp_avg_dtype, exp_avg_sq_dtype: both float32, or both stochastically rounded bfloat16.
        use_decoupled_grad: read each gradient from `param.decoupled_grad`, which may be fp32.
        store_param_remainders: for a bf16 weight, keep only its master's low 16 bits, as int16.
    """

    _group_count = "step"
    _shares_count = True
    # Megatron reads the dtypes and the masters off the optimizer's attributes.
    _group_settings = ()
    _step_arguments = ("grad_scaler",)
    #: The plan that `_complete_state` last ran for. It has nothing to do until the plan changes.
    _completed_plan: StepPlan | None = None
    adam_w_mode = apex.GroupSwitch("decoupled_weight_decay")

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
        set_grad_none: bool | None = None,
        **common: Unpack[_Keywords],
    ) -> None:
        if "state_dtype" in common:
            raise TypeError("this class takes exp_avg_dtype and exp_avg_sq_dtype, not state_dtype")
        checks.switch("master_weights", master_weights)
        checks.switch("use_decoupled_grad", use_decoupled_grad)
        checks.switch("store_param_remainders", store_param_remainders)
        if master_weights and master_weight_dtype != torch.float32:
            raise _unsupported(
                f"master_weight_dtype={master_weight_dtype!r}", "masters are float32"
            )
        if {exp_avg_dtype, exp_avg_sq_dtype} not in ({torch.float32}, {torch.bfloat16}):
            asked = f"exp_avg_dtype={exp_avg_dtype!r} with exp_avg_sq_dtype={exp_avg_sq_dtype!r}"
            raise _unsupported(asked, "moments are both float32 or both bfloat16")
        self.master_weight_dtype = master_weight_dtype
        self.exp_avg_dtype, self.exp_avg_sq_dtype = exp_avg_dtype, exp_avg_sq_dtype
        self.use_decoupled_grad = use_decoupled_grad
        self.store_param_remainders = store_param_remainders and master_weights
        super().__init__(
            params,
            dict(
                lr=lr,
                bias_correction=bias_correction,
                betas=betas,
                eps=eps,
                weight_decay=weight_decay,
            ),
            set_grad_none is None or set_grad_none,
            amsgrad,
            capturable=capturable,
            master_weights=master_weights,
            state_dtype=exp_avg_dtype,
            **common,
        )
        self.adam_w_mode = adam_w_mode

    @property
    def _remainders(self) -> bool:  # type: ignore[override]
        return self.store_param_remainders

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Clear each `decoupled_grad` if those are in use, and each `grad` otherwise."""
        if not self.use_decoupled_grad:
            super().zero_grad(set_to_none)
            return
        for param in self._parameters():
            if self.set_grad_none if set_to_none is None else set_to_none:
                vars(param)["decoupled_grad"] = None
            elif (grad := _decoupled_grad(param)) is not None:
                grad.zero_()

    def initialize_state(self, param: Tensor, store_param_remainders: bool | None = None) -> None:
        """Give `param` moments of zero and, with `master_weights`, a master equal to its weight."""
        if param not in self.state and not any(own is param for own in self._parameters()):
            raise ValueError("this optimizer does not hold that parameter")
        self._initialize_state(param, store_param_remainders)

    def _initialize_state(self, param: Tensor, store_param_remainders: bool | None = None) -> None:
        spec = self._spec(param)
        is_split = spec.storage.master is Master.SPLIT
        if store_param_remainders not in (None, is_split) and param.dtype == torch.bfloat16:
            raise ValueError("store_param_remainders must be what the constructor was given")
        state: State = {}
        spec.fulfil(state, first_count=0)
        # Without a count of its own, the state takes its group's at the next step.
        del state["step"]
        self.state[param] = state
        self._enter_as_own_master(param)

    def get_unscaled_state(self, param: Tensor, state_name: str, skip_unscale: bool = False) -> Any:
        """A state tensor in fp32, or remainders in int16. Of a DTensor, it is this process's shard.

        The result is mostly the state itself. It is a copy for an fp32 parameter's master, and for
        bf16 moments unless `skip_unscale` is set.
        """
        if state_name in MASTER_KEYS.values():
            self._convert_master(param)
            state_name = _MASTER
        value = self.state.get(param, {})[state_name]
        if not isinstance(value, Tensor):
            return value
        # A framework may load into the result, and must not overwrite the weight by that.
        value = local(value).detach().clone() if value is param else local(value)
        return value.float() if value.dtype == torch.bfloat16 and not skip_unscale else value

    @torch.no_grad()
    def set_scaled_state(self, param: Tensor, state_name: str, unscaled_state: Tensor) -> None:
        """Copy a value, such as `get_unscaled_state` gives, into the state."""
        # Megatron hands back whatever it found in the state, and its own flag "padding". The "step"
        # that it hands back is stale: the right count came with the groups.
        if state_name in ("step", "padding"):
            return
        spec = self._spec(param)
        if state_name == _MASTER and self._is_own_master(param):
            return
        if state_name not in (*_MOMENTS, spec.storage.master_key):
            raise ValueError(f"this optimizer keeps no state named {state_name!r}")
        dtype = spec.storage.slots[state_name].codec.dtype
        if unscaled_state.is_floating_point() != dtype.is_floating_point:
            wanted = "floating-point numbers" if dtype.is_floating_point else "int16 remainders"
            raise ValueError(f"{state_name!r} holds {wanted}, not {unscaled_state.dtype}")
        if (value := local(unscaled_state)).shape != local(param).shape:
            own, other = layout.describe(local(param)), layout.describe(value)
            raise ValueError(f"the parameter is {own}, but the new {state_name!r} is {other}")
        if not self.state.get(param):
            self.initialize_state(param)
        state = self.state[param]
        if getattr(state.get(state_name), "dtype", None) == dtype:
            local(state[state_name]).copy_(value)
            return
        # The state is missing, or it is a master that a checkpoint had in another format.
        for key in master_keys(state, param) if state_name == _MASTER else ():
            del state[key]
        value = value.to(local(param).device, dtype, copy=True)
        state[state_name] = dtensors.as_state(value, param, ELEMENTS)

    def state_dict(self) -> dict[str, Any]:
        """TransformerEngine's layout: the count is in the groups alone, and moments are fp32."""
        saved = super().state_dict()
        for group, own in zip(saved["param_groups"], self.param_groups, strict=True):
            for index, param in zip(group["params"], own["params"], strict=True):
                if state := saved["state"].get(index):
                    saved["state"][index] = {
                        key: value.detach().clone() if value is param else _widened(value)
                        for key, value in state.items()
                        if key != "step"
                    }
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for param in filter(self.state.get, self._parameters()):
            self._enter_as_own_master(param)

    def _saved_group(self, index: int, saved: Group) -> Group:
        saved = {"step": 0} | super()._saved_group(index, saved)
        # The base class's label records how far the group's count is from the parameters' own.
        # Those are not saved here, so the label must not.
        return checkpoint.label(saved, self._rule(saved), self._checks)

    def _update(self, options: OptionTable, found_inf: Tensor | None) -> None:
        if self.use_decoupled_grad and self._gradients is None:
            with self.using_gradients(_decoupled_grad):
                super()._update(options, found_inf)
        else:
            super()._update(options, found_inf)

    def _count_step(self) -> None:
        super()._count_step()
        if (plan := self.step_plan) is not None and plan is not self._completed_plan:
            self._complete_state(plan)
            self._completed_plan = plan

    def _complete_state(self, plan: StepPlan) -> None:
        """Megatron expects state for every parameter, even for one that has had no gradient."""
        stepped = {entry.position for batch in plan.batches for entry in batch.entries}
        params = self._parameters()
        left_out = set(params).difference(map(params.__getitem__, stepped))
        for param in params:
            if not self.state.get(param):
                self._initialize_state(param)
            self._enter_as_own_master(param)
        for param in left_out:
            # When it has a gradient again, it takes its group's count.
            self.state[param].pop("step", None)

    def _spec(self, param: Tensor) -> StateSpec:
        layout.check_memory(param, "the parameter")
        return StateSpec.of(param, param.dtype, AdamRule(), self._settings())

    def _convert_master(self, param: Tensor) -> None:
        """A master from a checkpoint keeps its format until a step, or until it is asked for."""
        spec, state = self._spec(param), self.state.get(param)
        slot = spec.storage.slots.get(_MASTER)
        if state and slot and getattr(state.get(_MASTER), "dtype", None) != slot.codec.dtype:
            converted = dict(state)
            spec.set_weight(spec.fulfil(converted, first_count=0))
            state.pop(MASTER_KEYS[Master.SPLIT], None)
            state[_MASTER] = converted[_MASTER]

    def _is_own_master(self, param: Tensor) -> bool:
        return bool(self.master_weights) and param.element_size() > 2

    def _enter_as_own_master(self, param: Tensor) -> None:
        """Megatron looks for a master of every parameter. An fp32 one needs no copy for that."""
        if self._is_own_master(param):
            self.state[param].pop(MASTER_KEYS[Master.SPLIT], None)
            self.state[param][_MASTER] = param


class FusedSGD(apex.FusedSGD):
    """`transformer_engine.pytorch.optimizers.FusedSGD`. It differs from apex's in `zero_grad`."""

    def __init__(
        self,
        params: ParamsT,
        lr: Rate | None = None,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool | None = None,
        **common: Unpack[AllKeywords],
    ) -> None:
        switches = (
            wd_after_momentum,
            materialize_master_grads,
            set_grad_none is None or set_grad_none,
        )
        super().__init__(
            params, lr, momentum, dampening, weight_decay, nesterov, *switches, **common
        )


class MultiTensorApply:
    """Calls an operation on the local shards that are not empty. With none, it returns None."""

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def __call__(
        self, op: Callable[..., Any], noop_flag_buffer: Tensor, tensor_lists: Lists, *args: Any
    ) -> Any:
        if len(set(map(len, tensor_lists))) > 1:
            raise RuntimeError("the lists of tensors differ in length")
        kept = [i for i, tensor in enumerate(tensor_lists[0]) if local(tensor).numel()]
        shards = [[local(tensors[i]) for i in kept] for tensors in tensor_lists]
        return op(self.chunk_size, noop_flag_buffer, shards, *args) if kept else None


multi_tensor_applier = MultiTensorApply(65536)

#: `multi_tensor_scale` takes a tensor too, and never waits for it.
multi_tensor_scale_tensor = multi_tensor_scale


def multi_tensor_adam_fp8(*args: Any) -> None:
    """Refuses, because fusedopt has no fp8 weights. `install` keeps TransformerEngine's own."""
    raise _unsupported("multi_tensor_adam_fp8", "weights have at least 16 bits")


def install() -> None:
    """Make `from transformer_engine.pytorch.optimizers import ...` give these.

    Nothing else of TransformerEngine is replaced. If it is not installed, that statement works
    all the same, while `import transformer_engine` still fails.
    """
    contents: redirect.Contents = {
        "fused_adam": {"FusedAdam": FusedAdam},
        "fused_sgd": {"FusedSGD": FusedSGD},
        "multi_tensor_apply": {
            "MultiTensorApply": MultiTensorApply,
            "multi_tensor_applier": multi_tensor_applier,
        },
    }
    functions = dict(
        multi_tensor_adam=multi_tensor_adam,
        multi_tensor_adam_capturable=multi_tensor_adam_capturable,
        multi_tensor_adam_capturable_master=multi_tensor_adam_capturable_master,
        multi_tensor_l2norm=multi_tensor_l2norm,
        multi_tensor_scale=multi_tensor_scale,
        multi_tensor_scale_tensor=multi_tensor_scale_tensor,
        multi_tensor_sgd=multi_tensor_sgd,
        multi_tensor_unscale_l2norm=multi_tensor_unscale_l2norm,
    )
    name = "transformer_engine.pytorch.optimizers"
    if is_installed():
        redirect.replace_on_import(name, contents, **functions)
    else:
        redirect.provide_package(
            name, contents, multi_tensor_adam_fp8=multi_tensor_adam_fp8, **functions
        )


def is_installed() -> bool:
    return redirect.has_submodule("transformer_engine", "pytorch")


def _decoupled_grad(param: Tensor) -> Tensor | None:
    return getattr(param, "decoupled_grad", None)


def _widened(value: Any) -> Any:
    is_narrow = isinstance(value, Tensor) and value.dtype == torch.bfloat16
    return value.float() if is_narrow else value


def _unsupported(asked: str, offered: str) -> ValueError:
    return ValueError(
        f"fusedopt does not support {asked}: its {offered}. To keep TransformerEngine's own "
        "optimizer, start the script without `python -m fusedopt run`"
    )
