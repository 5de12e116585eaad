"""NVIDIA apex's signatures over the same rules."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.keywords import AllKeywords, CoreKeywords, Rate, Switches
from fusedopt.optim import amp_c, checks
from fusedopt.optim.adagrad import AdagradFamily
from fusedopt.optim.adam import AdamFamily
from fusedopt.optim.base import FusedOptimizer
from fusedopt.optim.lamb import LambFamily
from fusedopt.optim.novograd import NovogradFamily
from fusedopt.optim.sgd import SgdFamily
from fusedopt.state.slots import MASTER_KEYS, Master
from fusedopt.state.types import Group, MasterWeights, State
from fusedopt.step.counts import tensor_count

_MASTER = MASTER_KEYS[Master.COPY]


class _AdamKeywords(CoreKeywords, Switches, total=False):
    max_grad_norm: float | None
    foreach: bool | None


class _LambKeywords(CoreKeywords, Switches, total=False):
    master_weights: MasterWeights
    capturable: bool
    foreach: bool | None


class GroupSwitch:
    """An attribute of apex's that is kept in the groups, so that checkpoints carry it."""

    def __init__(self, option: str) -> None:
        self._option = option

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: FusedOptimizer | None, owner: type) -> Any:
        return self if optimizer is None else optimizer.param_groups[0][self._option]

    def __set__(self, optimizer: FusedOptimizer, on: int) -> None:
        checks.switch(self._name, on)
        for group in (optimizer.defaults, *optimizer.param_groups):
            group[self._option] = bool(on)


class ApexOptimizer(FusedOptimizer):
    """What apex's classes have in common. They keep no masters unless asked."""

    #: What the upstream's `step` takes after the closure.
    _step_arguments: tuple[str, ...] = (
        "grads",
        "output_params",
        "scale",
        "grad_norms",
        "grad_scaler",
    )

    def __init__(
        self,
        params: ParamsT,
        defaults: Group,
        set_grad_none: bool = True,
        amsgrad: bool = False,
        **common: Any,
    ) -> None:
        if amsgrad:
            raise RuntimeError(f"{type(self).__name__} has no amsgrad, as in apex")
        checks.switch("set_grad_none", set_grad_none)
        self.set_grad_none = set_grad_none
        super().__init__(params, defaults, **{"master_weights": False, **common})

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Clear the gradients; `set_to_none` defaults to the constructor's `set_grad_none`."""
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    # These arguments stay out of the signature: GradScaler switches to a deprecated protocol when
    # it sees one named `grad_scaler`.
    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Take one step. This accepts `grad_scaler`, and None for apex's retired arguments."""
        if not (args or kwargs):
            return super().step(closure)
        if len(args) > len(self._step_arguments):
            raise TypeError(f"step() takes at most {len(self._step_arguments) + 1} arguments")
        given = dict(zip(self._step_arguments, args, strict=False)) | kwargs
        for name, value in given.items():
            if name not in self._step_arguments:
                raise TypeError(f"step() got an unexpected keyword argument {name!r}")
            if value is not None and name != "grad_scaler":
                raise RuntimeError(
                    f"step() does not take {name}: gradients come from .grad, "
                    "and loss scaling from scaler.step(optimizer)"
                )
        with self._scaled_by(given.get("grad_scaler")):
            return super().step(closure)

    @functools.cached_property
    def _dummy_overflow_buf(self) -> Tensor:
        """Subclasses pass this flag to `multi_tensor_applier`. fusedopt's step does not read it."""
        device = next((param.device for param in self._parameters()), None)
        return torch.zeros(1, dtype=torch.int32, device=device)


class AdamFunctions:
    """The functions that a subclass of `FusedAdam` calls if it has a step of its own."""

    multi_tensor_adam = staticmethod(amp_c.multi_tensor_adam)
    multi_tensor_adam_capturable = staticmethod(amp_c.multi_tensor_adam_capturable)
    multi_tensor_adam_capturable_master = staticmethod(amp_c.multi_tensor_adam_capturable_master)


class FusedAdam(ApexOptimizer, AdamFamily, AdamFunctions):
    """`apex.optimizers.FusedAdam`. Weight decay is decoupled unless `adam_w_mode` is off."""

    _group_count = "step"
    adam_w_mode = GroupSwitch("decoupled_weight_decay")
    _assigned_masters: list[Group] | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        bias_correction: bool = True,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: MasterWeights = False,
        **common: Unpack[_AdamKeywords],
    ) -> None:
        defaults = dict(
            lr=lr, bias_correction=bias_correction, betas=betas, eps=eps, weight_decay=weight_decay
        )
        super().__init__(
            params,
            defaults,
            set_grad_none,
            amsgrad,
            capturable=capturable,
            master_weights=master_weights,
            **common,
        )
        self.adam_w_mode = adam_w_mode
        #: Masters that `param_groups_master` has handed out, and that are not yet in the state.
        #: They wait here, because subclasses create the moments only for a state that is empty.
        self._lent_masters: dict[Tensor, Tensor] = {}

    @property
    def param_groups_master(self) -> list[Group]:
        """The fp32 masters themselves, or None for each parameter if there are none.

        A subclass may update them in place, or assign its own. Split masters come as copies.
        """
        if self._assigned_masters is not None:
            return self._assigned_masters
        return [
            {"params": [self._lend_master(param, group) for param in group["params"]]}
            for group in self.param_groups
        ]

    @param_groups_master.setter
    def param_groups_master(self, groups: list[Group]) -> None:
        self._assigned_masters = groups
        self._lent_masters = {
            param: master
            for own, assigned in zip(self.param_groups, groups or (), strict=False)
            for param, master in zip(own["params"], assigned["params"], strict=False)
            if master is not None and param.element_size() == 2
        }

    def _lend_master(self, param: Tensor, group: Group) -> Tensor | None:
        if not (master_weights := group.get("master_weights", self.master_weights)):
            return None
        if param.element_size() != 2:
            return param.detach()
        if master_weights == "split":
            return self.master_param(param)
        master = self._lent_masters.get(param, self.state.get(param, {}).get(_MASTER))
        if master is None:
            master = self._lent_masters[param] = self.master_param(param)
        return master

    def _store_lent_masters(self, is_stepping: bool) -> None:
        """Move each lent master into its parameter's state, if that exists or is about to."""
        for param in list(self._lent_masters):
            gets_gradient = param.grad is not None or (self._in_backward and param.requires_grad)
            if self.state.get(param) or (is_stepping and gets_gradient):
                self.state[param][_MASTER] = self._lent_masters.pop(param)

    def _step(self) -> None:
        if self._lent_masters:
            self._store_lent_masters(is_stepping=True)
        super()._step()

    def state_dict(self) -> dict[str, Any]:
        self._store_lent_masters(is_stepping=False)
        return super().state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Loading calls this too. The checkpoint's masters then replace any that were handed out.
        super().__setstate__(state)
        self._lent_masters = {}


class _ApexLamb(ApexOptimizer, LambFamily):
    _group_count = "step"
    adam_w_mode = GroupSwitch("adam_w_mode")
    use_nvlamb = GroupSwitch("always_adapt")
    multi_tensor_l2norm = staticmethod(amp_c.multi_tensor_l2norm)


class FusedLAMB(_ApexLamb):
    """`apex.optimizers.FusedLAMB`. It clips to a norm of 1 unless told otherwise; 0 is off.

    Args:
        use_nvlamb: use the trust ratio also where `weight_decay` is 0.
    """

    multi_tensor_lamb = staticmethod(amp_c.multi_tensor_lamb)

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        bias_correction: bool = True,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
        **common: Unpack[_LambKeywords],
    ) -> None:
        defaults = dict(
            lr=lr,
            bias_correction=bias_correction,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            grad_averaging=grad_averaging,
        )
        super().__init__(
            params, defaults, set_grad_none, amsgrad, max_grad_norm=max_grad_norm, **common
        )
        self.adam_w_mode, self.use_nvlamb = adam_w_mode, use_nvlamb


class FusedMixedPrecisionLamb(_ApexLamb):
    """`apex.optimizers.FusedMixedPrecisionLamb`. As there, each group's lr and step are tensors.

    Args:
        step: how many steps a parameter counts as having taken before its first.
        reduced_precision_dtype: if given, 16-bit parameters get fp32 masters.
    """

    _checks = {**LambFamily._checks, "initial_step": checks.count}

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        step: int = 0,
        bias_correction: bool = True,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
        reduced_precision_dtype: torch.dtype | None = None,
        **common: Unpack[_LambKeywords],
    ) -> None:
        checks.count("step", step)
        if reduced_precision_dtype not in (None, torch.float16, torch.bfloat16):
            raise ValueError(
                f"reduced_precision_dtype must have 16 bits, and is {reduced_precision_dtype!r}"
            )
        self.reduced_precision_dtype = reduced_precision_dtype
        defaults = dict(
            lr=lr,
            bias_correction=bias_correction,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            grad_averaging=grad_averaging,
            initial_step=step,
        )
        implied: dict[str, Any] = {
            "capturable": True,
            "master_weights": reduced_precision_dtype is not None,
        }
        super().__init__(
            params, defaults, amsgrad=amsgrad, max_grad_norm=max_grad_norm, **{**implied, **common}
        )
        self.adam_w_mode, self.use_nvlamb = adam_w_mode, use_nvlamb

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        if self._counts and "step" not in param_group:
            self._counts.start_newest_group(self.param_groups, param_group["initial_step"])

    def _counts_in_tensors(self) -> bool:
        return True

    def _adopt(self, group: Group, states: Sequence[State], params: Sequence[Tensor]) -> None:
        group.setdefault("step", 0)

    def _saved_group(self, index: int, saved: Group) -> Group:
        saved = super()._saved_group(index, saved)
        return saved | {"step": tensor_count(saved.get("step", 0), torch.device("cpu"))}


class FusedSGD(ApexOptimizer, SgdFamily):
    """`apex.optimizers.FusedSGD`.

    Args:
        lr: may be left out if every group has its own.
        wd_after_momentum: keep the weight decay out of the momentum.
        materialize_master_grads: accepted; it concerns apex's amp alone.
    """

    wd_after_momentum = GroupSwitch("wd_after_momentum")
    multi_tensor_sgd = staticmethod(amp_c.multi_tensor_sgd)

    def __init__(
        self,
        params: ParamsT,
        lr: Rate | None = None,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
        **common: Unpack[AllKeywords],
    ) -> None:
        defaults: Group = {} if lr is None else {"lr": lr}
        defaults |= dict(
            momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov
        )
        super().__init__(params, defaults, set_grad_none, **common)
        self.wd_after_momentum = wd_after_momentum
        self.materialize_master_grads = materialize_master_grads


class FusedNovoGrad(ApexOptimizer, NovogradFamily):
    """`apex.optimizers.FusedNovoGrad`.

    Args:
        reg_inside_moment: normalise and decay before the momentum, as the paper does.
        norm_type: 2, or 0 for the largest magnitude.
        init_zero: start the average of norms at 0, and not at the first norm.
    """

    _group_count = "step"
    _fixed_options = {"amsgrad": False, "restart_at_zero": False}

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        bias_correction: bool = True,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
        **common: Unpack[AllKeywords],
    ) -> None:
        defaults = dict(
            lr=lr,
            bias_correction=bias_correction,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            reg_inside_moment=reg_inside_moment,
            grad_averaging=grad_averaging,
            norm_type=norm_type,
            init_zero=init_zero,
        )
        super().__init__(params, defaults, set_grad_none, amsgrad, **common)

    @property
    def moment_mode(self) -> int:
        return int(not self.param_groups[0]["reg_inside_moment"])

    def _adopt(self, group: Group, states: Sequence[State], params: Sequence[Tensor]) -> None:
        super()._adopt(group, states, params)
        # apex keeps the norms, not squared, in the group: of fp16 parameters, then of the others.
        for is_half, norms in zip((True, False), group.pop("exp_avg_sq", ()), strict=False):
            pairs = zip(states, params, strict=True)
            owners = [
                state for state, p in pairs if state and (p.dtype == torch.float16) == is_half
            ]
            if len(owners) != len(norms):
                raise ValueError(
                    f"the checkpoint has {len(norms)} norms for {len(owners)} parameters "
                    f"that are {'' if is_half else 'not '}float16"
                )
            for state, norm in zip(owners, norms, strict=True):
                state["exp_avg_sq"] = norm.double().square()


class FusedAdagrad(ApexOptimizer, AdagradFamily):
    """`apex.optimizers.FusedAdagrad`. `adagrad_w_mode` decouples the weight decay."""

    adagrad_w_mode = GroupSwitch("decoupled_weight_decay")

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
        **common: Unpack[AllKeywords],
    ) -> None:
        super().__init__(
            params, dict(lr=lr, eps=eps, weight_decay=weight_decay), set_grad_none, **common
        )
        self.adagrad_w_mode = adagrad_w_mode
