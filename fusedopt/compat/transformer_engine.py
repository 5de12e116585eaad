"""TransformerEngine's optimizers and multi-tensor functions, and `install` to redirect them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt._torch import local
from fusedopt.base.attributes import GroupSwitch
from fusedopt.base.keywords import AllKeywords, Rate, Switches
from fusedopt.base.upstream_names import RefusedAttribute
from fusedopt.compat.redirects import redirect
from fusedopt.distributed import dtensors
from fusedopt.lang.extents import ELEMENTS
from fusedopt.optim import adam, apex
from fusedopt.optim.adam import AdamRule
from fusedopt.optim.apex.amp_c import (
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
from fusedopt.schema import GroupCount, checks
from fusedopt.state import layout
from fusedopt.state.formats import MASTER_KEYS, WHOLE_MASTER, Master
from fusedopt.state.spec import StateSpec, master_keys
from fusedopt.state.types import Change, Settings, State, parameters_in

_MOMENTS = AdamRule().state


class _Keywords(Switches, total=False):
    backend: str
    stochastic_rounding: bool | None
    rounding_seed: int
    skip_nonfinite: bool
    skip_spikes: float | None
    track_norms: bool
    max_grad_norm: float | None
    max_tensor_grad_norm: float | None
    foreach: bool | None


class FusedAdam(apex.ApexOptimizer, apex.AdamFunctions):
    """`transformer_engine.pytorch.optimizers.FusedAdam`, which is AdamW by default.

    It does not need TransformerEngine to be installed. As in TransformerEngine, all parameters of a
    group share the step count in `group["step"]`, and a step creates state even for those that have
    no gradient. A group cannot choose its own storage.

    Args:
        lr: the learning rate.
        betas: the decay rates of the moving averages of the gradient and of its square.
        eps: is added to the root of the second moment, so that the divisor is never zero.
        weight_decay: the strength of the weight decay.
        amsgrad: must be False.
        bias_correction: divide both moments by `1 - beta ** step`, to make up for their start at
            zero.
        adam_w_mode: True decouples the weight decay, so each step shrinks a weight by
            `lr * weight_decay` of itself. False adds `weight_decay` times the weight to the
            gradient.
        master_weights: True keeps fp32 master weights for 16-bit parameters, and is off by default.
            "split" is refused; use `store_param_remainders` for that.
        master_weight_dtype: must be torch.float32 if there are master weights.
        exp_avg_dtype: the dtype of the first moment, torch.float32 or torch.bfloat16. bfloat16
            moments are rounded stochastically.
        exp_avg_sq_dtype: the dtype of the second moment. It must equal `exp_avg_dtype`.
        use_decoupled_grad: read each gradient from `param.decoupled_grad`, which may be fp32 for a
            16-bit parameter. A parameter that has only a `.grad` is then not stepped.
        store_param_remainders: store only the low 16 bits of a bf16 weight's master, as int16,
            since the weight supplies the rest. It has no effect without `master_weights`.
        set_grad_none: what `zero_grad()` does by default. True or None sets each gradient to None,
            and False fills it with zeros.
        state_dtype: is refused. Use `exp_avg_dtype` and `exp_avg_sq_dtype`.

    Examples:
        >>> from fusedopt.compat.transformer_engine import FusedAdam
        >>> optimizer = FusedAdam(
        ...     model.parameters(), lr=3e-4, master_weights=True, store_param_remainders=True
        ... )
    """

    # Megatron reads the storage from the optimizer's attributes, so no group may have its own.
    _schema = replace(adam.SCHEMA, count=GroupCount(is_shared=True), group_settings=())
    _step_arguments = ("grad_scaler",)
    #: The plan that `_complete_state` last ran for. It has nothing to do until the plan changes.
    _completed_plan: StepPlan | None = None
    adam_w_mode = GroupSwitch("decoupled_weight_decay")
    name_to_dtype_map = RefusedAttribute("Build it with exp_avg_dtype and exp_avg_sq_dtype.")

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

    def _settings(self) -> Settings:
        return super()._settings()._replace(remainders=self.store_param_remainders)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Clear each `decoupled_grad` under `use_decoupled_grad`, and each `grad` otherwise.

        Args:
            set_to_none: True sets each gradient to None, and False fills it with zeros. The default
                is the constructor's `set_grad_none`.
        """
        if not self.use_decoupled_grad:
            super().zero_grad(set_to_none)
            return
        for param in parameters_in(self.param_groups):
            if self.set_grad_none if set_to_none is None else set_to_none:
                vars(param)["decoupled_grad"] = None
            elif (grad := _decoupled_grad(param)) is not None:
                grad.zero_()

    def initialize_state(self, param: Tensor, store_param_remainders: bool | None = None) -> None:
        """Give `param` moments of zero and, with `master_weights`, a master equal to its weight.

        This replaces any state that the parameter has. A step creates missing state by itself.

        Args:
            param: one of this optimizer's parameters.
            store_param_remainders: only checked. For a bf16 parameter it must be None, or agree
                with the constructor.
        """
        if param not in self.state and not any(
            own is param for own in parameters_in(self.param_groups)
        ):
            raise ValueError("this optimizer does not hold that parameter")
        self._initialize_state(param, store_param_remainders)

    def _initialize_state(self, param: Tensor, store_param_remainders: bool | None = None) -> None:
        spec = self._spec(param)
        is_split = spec.format.master is Master.SPLIT
        if store_param_remainders not in (None, is_split) and param.dtype == torch.bfloat16:
            raise ValueError("store_param_remainders must be what the constructor was given")
        state: State = {}
        spec.fulfil(state, first_count=0)
        # Without a count of its own, the state takes its group's at the next step.
        del state["step"]
        self.state[param] = state
        self._enter_as_own_master(param)

    def get_unscaled_state(self, param: Tensor, state_name: str, skip_unscale: bool = False) -> Any:
        """Return one of a parameter's state tensors in fp32, or a master's remainders in int16.

        The result is the state itself, so writing to it changes the state. The exceptions are
        copies: an fp32 parameter's master, and bf16 moments that were converted to fp32. For a
        DTensor, the result is this process's shard.

        Args:
            param: a parameter that has state.
            state_name: "exp_avg", "exp_avg_sq" or "master_param".
            skip_unscale: return bf16 moments as they are stored, without converting them.
        """
        if state_name in MASTER_KEYS.values():
            self._convert_master(param)
            state_name = WHOLE_MASTER
        value = self.state.get(param, {})[state_name]
        if not isinstance(value, Tensor):
            return value
        # An fp32 parameter is its own master. A framework may load a checkpoint into the result,
        # which must not overwrite the weight, so that master is returned as a copy.
        value = local(value).detach().clone() if value is param else local(value)
        return value.float() if value.dtype == torch.bfloat16 and not skip_unscale else value

    @torch.no_grad()
    def set_scaled_state(self, param: Tensor, state_name: str, unscaled_state: Tensor) -> None:
        """Copy a value, such as `get_unscaled_state` returns, into a parameter's state.

        A new fp32 master also sets the 16-bit weight, to the master's rounded value. Remainders
        leave the weight alone, because it is the other half of the master, so you may load the
        model before or after them.

        Args:
            param: one of this optimizer's parameters. Its state is created if it has none.
            state_name: "exp_avg", "exp_avg_sq" or "master_param". "step", "padding" and an fp32
                parameter's master are accepted and ignored, because Megatron passes them.
            unscaled_state: a floating-point tensor, or int16 remainders, with the shape of the
                parameter or of its local shard. It is converted to the state's dtype.
        """
        # Megatron hands back whatever it found in the state, and its own flag "padding". The "step"
        # that it hands back is stale: the right count came with the groups.
        if state_name in ("step", "padding"):
            return
        spec = self._spec(param)
        if state_name == WHOLE_MASTER and self._is_own_master(param):
            return
        if state_name not in (*_MOMENTS, spec.format.master_key):
            raise ValueError(f"this optimizer keeps no state named {state_name!r}")
        dtype = spec.format.tensors[state_name].numbers.dtype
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
        else:
            # The state is missing, or it is a master that a checkpoint had in another format.
            for key in master_keys(state, param) if state_name == WHOLE_MASTER else ():
                del state[key]
            value = value.to(local(param).device, dtype, copy=True)
            state[state_name] = dtensors.as_state(value, param, ELEMENTS)
        if state_name == WHOLE_MASTER and spec.format.master is Master.COPY:
            # A step would take a weight that differs from its master for the newer of the two.
            spec.set_weight(local(state[state_name]))

    def state_dict(self) -> dict[str, Any]:
        """Return a checkpoint in TransformerEngine's layout.

        The step count is in the groups alone, and bf16 moments are converted to fp32.
        """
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
        """Load a checkpoint of this class, of TransformerEngine's FusedAdam or of another Adam."""
        super().load_state_dict(state_dict)
        for param in filter(self.state.get, parameters_in(self.param_groups)):
            self._enter_as_own_master(param)

    def _update(
        self, options: OptionTable, found_inf: Tensor | None, finish: Change | None
    ) -> None:
        is_decoupled = self.use_decoupled_grad and self._gradients is None
        with self.using_gradients(_decoupled_grad) if is_decoupled else contextlib.nullcontext():
            super()._update(options, found_inf, self._complete_state)

    def _complete_state(self) -> None:
        """Create state for parameters that have had no gradient, because Megatron expects it."""
        if (plan := self.step_plan) is None or plan is self._completed_plan:
            return
        stepped = {info.param_index for batch in plan.batches for info in batch.infos}
        params = parameters_in(self.param_groups)
        left_out = set(params).difference(map(params.__getitem__, stepped))
        for param in params:
            if not self.state.get(param):
                self._initialize_state(param)
            self._enter_as_own_master(param)
        for param in left_out:
            # Without a count of its own, the parameter takes its group's when it is next stepped.
            self.state[param].pop("step", None)
        self._completed_plan = plan

    def _spec(self, param: Tensor) -> StateSpec:
        layout.check_memory(param, "the parameter")
        return StateSpec.of(param, param.dtype, AdamRule(), self._settings())

    def _convert_master(self, param: Tensor) -> None:
        """Convert a loaded master to this optimizer's format now, as the next step would."""
        spec, state = self._spec(param), self.state.get(param)
        wanted = spec.format.tensors.get(WHOLE_MASTER)
        if (
            state
            and wanted
            and getattr(state.get(WHOLE_MASTER), "dtype", None) != wanted.numbers.dtype
        ):
            converted = dict(state)
            spec.set_weight(spec.fulfil(converted, first_count=0))
            state.pop(MASTER_KEYS[Master.SPLIT], None)
            state[WHOLE_MASTER] = converted[WHOLE_MASTER]

    def _is_own_master(self, param: Tensor) -> bool:
        return bool(self.master_weights) and param.element_size() > 2

    def _enter_as_own_master(self, param: Tensor) -> None:
        """List an fp32 parameter as its own master, because Megatron expects all to have one."""
        if self._is_own_master(param):
            self.state[param].pop(MASTER_KEYS[Master.SPLIT], None)
            self.state[param][WHOLE_MASTER] = param


class FusedSGD(apex.FusedSGD):
    """`transformer_engine.pytorch.optimizers.FusedSGD`: SGD, with optional momentum.

    It does not need TransformerEngine to be installed. It differs from `fusedopt.FusedSGD` in that
    `zero_grad()` sets the gradients to None by default.

    Args:
        lr: the learning rate. It may be left out only if every group has its own.
        momentum: the factor by which the momentum buffer decays in each step. At 0 there is no
            buffer.
        dampening: each gradient after the first enters the momentum buffer times `1 - dampening`.
        weight_decay: an L2 penalty, so this multiple of the weight is added to the gradient.
        nesterov: use Nesterov momentum, which steps along the gradient plus `momentum` times the
            new buffer. It needs a `momentum` above 0 and no `dampening`.
        wd_after_momentum: add the weight decay to the update after the momentum, so that it never
            enters the buffer.
        materialize_master_grads: has no effect. Only apex's `amp` reads it.
        set_grad_none: what `zero_grad()` does by default. True or None sets each gradient to None,
            and False fills it with zeros.
        master_weights: off by default, so 16-bit weights are rounded stochastically.
            Pass True to keep fp32 master weights.

    Examples:
        >>> from fusedopt.compat.transformer_engine import FusedSGD
        >>> optimizer = FusedSGD(model.parameters(), lr=0.1, momentum=0.9)
    """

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
    """TransformerEngine's `MultiTensorApply`, which calls a `multi_tensor_*` function on shards.

    Unlike apex's, it replaces each DTensor with its local shard, and leaves out empty tensors.
    `multi_tensor_applier` in this module is an instance, so you rarely need to build one.

    Args:
        chunk_size: is passed on as each function's first argument. fusedopt's functions ignore it.

    Examples:
        >>> from fusedopt.compat.transformer_engine import multi_tensor_applier, multi_tensor_l2norm
        >>> flag = torch.zeros(1, dtype=torch.int32)
        >>> norm, _ = multi_tensor_applier(multi_tensor_l2norm, flag, [[torch.ones(4)]], False)
    """

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def __call__(
        self, op: Callable[..., Any], noop_flag_buffer: Tensor, tensor_lists: Lists, *args: Any
    ) -> Any:
        """Call `op` on the local shards, and return its result, or None if all of them are empty.

        Args:
            op: a function such as `multi_tensor_scale`.
            noop_flag_buffer: an int32 tensor of one element, through which `op` reports an overflow
                or learns of one.
            tensor_lists: one list of tensors for each operand of `op`, all of the same length.
            args: the remaining arguments of `op`.
        """
        if len(set(map(len, tensor_lists))) > 1:
            raise RuntimeError("the lists of tensors differ in length")
        kept = [i for i, tensor in enumerate(tensor_lists[0]) if local(tensor).numel()]
        shards = [[local(tensors[i]) for i in kept] for tensors in tensor_lists]
        return op(self.chunk_size, noop_flag_buffer, shards, *args) if kept else None


multi_tensor_applier = MultiTensorApply(65536)

#: TransformerEngine's name for scaling by a tensor. `multi_tensor_scale` accepts a tensor as its
#: factor, and does not wait for the GPU to read it.
multi_tensor_scale_tensor = multi_tensor_scale


def multi_tensor_adam_fp8(*args: Any) -> None:
    """Raise a ValueError, because fusedopt has no fp8 weights.

    This exists so that importing the name works without TransformerEngine. If that library is
    installed, `install` leaves its own function in place.
    """
    raise _unsupported("multi_tensor_adam_fp8", "weights have at least 16 bits")


def install() -> None:
    """Make `from transformer_engine.pytorch.optimizers import ...` give this module's objects.

    Call this before those imports. Nothing else of TransformerEngine is replaced. If it is not
    installed, that statement works all the same, while `import transformer_engine` still fails.

    Examples:
        >>> import fusedopt.compat.transformer_engine
        >>> fusedopt.compat.transformer_engine.install()
        >>> from transformer_engine.pytorch.optimizers import FusedAdam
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
    """Whether TransformerEngine is installed with its PyTorch part. This does not import it."""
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
