"""The optimizer classes of NVIDIA's apex: its signatures and defaults, over fusedopt's rules."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.attributes import GroupSwitch
from fusedopt.base.keywords import AllKeywords, CoreKeywords, Rate, Switches
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.base.upstream_names import ClipsByDefaults, RefusedAttribute, UpstreamFunction
from fusedopt.optim import adagrad, adam, lamb, novograd, sgd
from fusedopt.optim.apex import amp_c
from fusedopt.schema import ForeignGroup, GroupCount, checks
from fusedopt.state.formats import WHOLE_MASTER
from fusedopt.state.types import Change, Group, MasterWeights, parameters_in


class _AdamKeywords(CoreKeywords, Switches, total=False):
    max_grad_norm: float | None
    foreach: bool | None


class _LambKeywords(CoreKeywords, Switches, total=False):
    master_weights: MasterWeights
    capturable: bool
    foreach: bool | None


class ApexOptimizer(FusedOptimizer):
    """The base of the classes with apex's interface. They keep no master weights by default.

    Args:
        defaults: the options of a group that does not set its own.
        set_grad_none: what `zero_grad()` does by default. True sets each gradient to None, and
            False fills it with zeros.
        amsgrad: must be False.
    """

    #: The arguments that the upstream's `step` takes after the closure, in order.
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
        """Clear the gradient of every parameter.

        Args:
            set_to_none: True sets each gradient to None, and False fills it with zeros. The default
                is the constructor's `set_grad_none`.
        """
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    # These arguments stay out of the signature: GradScaler switches to a deprecated protocol when
    # it sees one named `grad_scaler`.
    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Update every parameter that has a gradient, and return the closure's result, if any.

        Args:
            closure: a function that computes the loss and its gradients. It is called first.
            args: the further arguments of the upstream's `step`, by position. apex's `grads`,
                `output_params`, `scale` and `grad_norms` must be None. `grad_scaler` may be a
                `torch.amp.GradScaler`, but prefer to call `scaler.step(optimizer)`.
            kwargs: the same arguments, by name.
        """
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
        device = next((param.device for param in parameters_in(self.param_groups)), None)
        return torch.zeros(1, dtype=torch.int32, device=device)


class AdamFunctions:
    """The functions that a subclass of `FusedAdam` calls if it has a step of its own."""

    multi_tensor_adam = UpstreamFunction(amp_c.multi_tensor_adam)
    multi_tensor_adam_capturable = UpstreamFunction(amp_c.multi_tensor_adam_capturable)
    multi_tensor_adam_capturable_master = UpstreamFunction(
        amp_c.multi_tensor_adam_capturable_master
    )


class FusedAdam(ApexOptimizer, AdamFunctions):
    """`apex.optimizers.FusedAdam`, which despite its name is AdamW by default.

    The number of steps taken is in `group["step"]`, which a script may read and write. Unlike in
    apex, a parameter that has no gradient does not advance its own bias correction.

    Args:
        lr: the learning rate.
        bias_correction: divide both moments by `1 - beta ** step`, to make up for their start at
            zero.
        betas: the decay rates of the moving averages of the gradient and of its square.
        eps: is added to the root of the second moment, so that the divisor is never zero.
        adam_w_mode: True decouples the weight decay, so each step shrinks a weight by
            `lr * weight_decay` of itself. False adds `weight_decay` times the weight to the
            gradient.
        weight_decay: the strength of the weight decay.
        amsgrad: must be False, as in apex. `fusedopt.AdamW` has AMSGrad.
        set_grad_none: what `zero_grad()` does by default. True sets each gradient to None, and
            False fills it with zeros.
        master_weights: off by default, so 16-bit weights are rounded stochastically.
            Pass True to keep fp32 master weights.

    Examples:
        >>> optimizer = fusedopt.FusedAdam(model.parameters(), lr=3e-4, weight_decay=0.1)
    """

    _schema = replace(adam.SCHEMA, count=GroupCount())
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
        """The fp32 master weights, as one dict with a list of "params" for each group.

        An entry is None if its group has no master weights, and an fp32 parameter is its own
        master. A subclass may update the masters in place, or assign a list of its own. With
        `master_weights="split"` the entries are copies, so writing to them has no effect.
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
        master = self._lent_masters.get(param, self.state.get(param, {}).get(WHOLE_MASTER))
        if master is None:
            master = self._lent_masters[param] = self.master_param(param)
        return master

    def _store_lent_masters(self, is_stepping: bool) -> None:
        """Move each lent master into its parameter's state, if that exists or is about to."""
        for param in list(self._lent_masters):
            gets_gradient = param.grad is not None or (
                self._backward.is_open and param.requires_grad
            )
            if self.state.get(param) or (is_stepping and gets_gradient):
                self.state[param][WHOLE_MASTER] = self._lent_masters.pop(param)

    def _begin_step(self) -> None:
        if self._lent_masters:
            self._store_lent_masters(is_stepping=True)

    def state_dict(self) -> dict[str, Any]:
        """Return a checkpoint of the groups and the state, including any master weights."""
        self._store_lent_masters(is_stepping=False)
        return super().state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Loading calls this too. The checkpoint's masters then replace any that were handed out.
        super().__setstate__(state)
        self._lent_masters = {}


class _ApexLamb(ApexOptimizer, ClipsByDefaults):
    """The base of apex's two LAMB classes."""

    _schema = replace(lamb.SCHEMA, count=GroupCount())
    adam_w_mode = GroupSwitch("adam_w_mode")
    use_nvlamb = GroupSwitch("always_adapt")
    multi_tensor_l2norm = staticmethod(amp_c.multi_tensor_l2norm)


class FusedLAMB(_ApexLamb):
    """`apex.optimizers.FusedLAMB`, an Adam that scales each tensor's step to its weights' norm.

    The factor is the trust ratio: the norm of the weights over the norm of Adam's update. This
    class clips the gradients and decays the weights by default. Unlike apex's, it never overwrites
    `.grad`.

    Args:
        lr: the learning rate.
        bias_correction: divide both moments by `1 - beta ** step`, to make up for their start at
            zero.
        betas: the decay rates of the moving averages of the gradient and of its square.
        eps: is added to the root of the second moment, so that the divisor is never zero.
        weight_decay: the strength of the weight decay.
        amsgrad: must be False.
        adam_w_mode: True adds `weight_decay` times the weight to Adam's update, before the trust
            ratio is taken. False adds it to the gradient.
        grad_averaging: each gradient enters the first moment times `1 - betas[0]`. If False, it
            enters whole.
        set_grad_none: what `zero_grad()` does by default. True sets each gradient to None, and
            False fills it with zeros.
        max_grad_norm: clip the gradients to this total norm. The default is 1, and None or 0 turns
            clipping off.
        use_nvlamb: apply the trust ratio in groups without weight decay too. Otherwise those groups
            take Adam's step.
        master_weights: off by default, so 16-bit weights are rounded stochastically.
            Pass True to keep fp32 master weights.

    Examples:
        >>> optimizer = fusedopt.FusedLAMB(model.parameters(), lr=2e-3, weight_decay=0.01)
    """

    multi_tensor_lamb = UpstreamFunction(amp_c.multi_tensor_lamb, "max_grad_norm")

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


def _start_count(saved: ForeignGroup) -> None:
    saved.options.setdefault("step", 0)


class FusedMixedPrecisionLamb(_ApexLamb):
    """`apex.optimizers.FusedMixedPrecisionLamb`: LAMB with its rate and step count on the device.

    LAMB scales each tensor's Adam update by the trust ratio, which is the norm of the weights over
    the norm of that update. This class clips the gradients and decays the weights by default. As in
    apex, each group's "lr" and "step" are tensors.

    Args:
        lr: the learning rate.
        step: the number of steps that count as already taken, for the bias correction.
        bias_correction: divide both moments by `1 - beta ** step`, to make up for their start at
            zero.
        betas: the decay rates of the moving averages of the gradient and of its square.
        eps: is added to the root of the second moment, so that the divisor is never zero.
        weight_decay: the strength of the weight decay.
        amsgrad: must be False.
        adam_w_mode: True adds `weight_decay` times the weight to Adam's update, before the trust
            ratio is taken. False adds it to the gradient.
        grad_averaging: each gradient enters the first moment times `1 - betas[0]`. If False, it
            enters whole.
        max_grad_norm: clip the gradients to this total norm. The default is 1, and None or 0 turns
            clipping off.
        use_nvlamb: apply the trust ratio in groups without weight decay too. Otherwise those groups
            take Adam's step.
        reduced_precision_dtype: torch.float16 or torch.bfloat16. Either gives every 16-bit
            parameter an fp32 master weight.
        master_weights: off by default, unless `reduced_precision_dtype` is given.
        capturable: on by default, so `torch.amp.GradScaler` leaves unscaling and skipping to the
            step.

    Examples:
        >>> optimizer = fusedopt.FusedMixedPrecisionLamb(
        ...     model.parameters(), lr=2e-3, reduced_precision_dtype=torch.bfloat16
        ... )
    """

    _schema = replace(
        lamb.SCHEMA,
        options={**lamb.SCHEMA.options, "initial_step": checks.count},
        count=GroupCount(is_tensor=True),
        upstream=replace(lamb.SCHEMA.upstream, adopt=_start_count),
    )
    param_groups_full_precision = RefusedAttribute("Read a master with optimizer.master_param(p).")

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

    @property
    def reduced_precision_dtype(self) -> torch.dtype | None:
        """The constructor's argument. Assigning to it switches the master weights on or off."""
        dtype: torch.dtype | None = vars(self)["reduced_precision_dtype"]
        return dtype

    @reduced_precision_dtype.setter
    def reduced_precision_dtype(self, dtype: torch.dtype | None) -> None:
        if dtype not in (None, torch.float16, torch.bfloat16):
            raise ValueError(f"reduced_precision_dtype must have 16 bits, and is {dtype!r}")
        vars(self)["reduced_precision_dtype"] = dtype
        self.master_weights = dtype is not None and (vars(self).get("master_weights") or True)

    def add_param_group(self, param_group: Group) -> None:
        """Add a group of parameters. Unless it has a "step", it counts from the constructor's.

        Args:
            param_group: a dict with "params", and any options that differ from the constructor's.
        """
        super().add_param_group(param_group)
        if (counts := self._runner.counts) and "step" not in param_group:
            counts.start_newest_group(self.param_groups, param_group["initial_step"])


class FusedSGD(ApexOptimizer):
    """`apex.optimizers.FusedSGD`: stochastic gradient descent, with optional momentum.

    Unlike torch's optimizers, its `zero_grad()` fills the gradients with zeros by default.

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
        set_grad_none: what `zero_grad()` does by default. True sets each gradient to None, and
            False fills it with zeros.
        master_weights: off by default, so 16-bit weights are rounded stochastically.
            Pass True to keep fp32 master weights.

    Examples:
        >>> optimizer = fusedopt.FusedSGD(model.parameters(), lr=0.1, momentum=0.9)
    """

    _schema = sgd.SCHEMA
    wd_after_momentum = GroupSwitch("wd_after_momentum")
    multi_tensor_sgd = UpstreamFunction(amp_c.multi_tensor_sgd)
    #: As in apex, the next step divides the gradients by this number, and then resets it to 1.
    most_recent_scale: float | Tensor = 1.0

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
        checks.switch("wd_after_momentum", wd_after_momentum)
        defaults["wd_after_momentum"] = bool(wd_after_momentum)
        super().__init__(params, defaults, set_grad_none, **common)
        self.materialize_master_grads = materialize_master_grads

    def _shared_options(self) -> dict[str, Any]:
        options, scale = super()._shared_options(), self.most_recent_scale
        if not isinstance(scale, Tensor) and scale == 1:
            return options
        checks.or_tensor(checks.positive)("most_recent_scale", scale)
        return {**options, "grad_scale": options["grad_scale"] * scale}

    def _begin_step(self) -> Change | None:
        is_reset = type(self.most_recent_scale) is float and self.most_recent_scale == 1
        return None if is_reset else functools.partial(setattr, self, "most_recent_scale", 1.0)


def _refuse_norms(group: Group, optimizer: FusedOptimizer) -> None:
    if "exp_avg_sq" in group:
        raise ValueError("a group has no exp_avg_sq: each parameter's state holds its own")


def _adopt_norms(saved: ForeignGroup) -> None:
    novograd.SCHEMA.upstream.adopt(saved)
    # apex saves the norms, not squared, as two vectors in the group: one for the fp16
    # parameters, and one for all others. Here each parameter's state holds its squared norm.
    for is_half, norms in zip((True, False), saved.options.pop("exp_avg_sq", ()), strict=False):
        pairs = zip(saved.states, saved.params, strict=True)
        owners = [state for state, p in pairs if state and (p.dtype == torch.float16) == is_half]
        if len(owners) != len(norms):
            raise ValueError(
                f"the checkpoint has {len(norms)} norms for {len(owners)} parameters "
                f"that are {'' if is_half else 'not '}float16"
            )
        for state, norm in zip(owners, norms, strict=True):
            state["exp_avg_sq"] = norm.double().square()


class FusedNovoGrad(ApexOptimizer):
    """`apex.optimizers.FusedNovoGrad`, which divides each tensor's step by its gradient's norm.

    The second moment is a moving average of that norm, and so one number for each tensor. As in
    apex, the defaults start it at the first norm and still correct its bias, which makes the early
    steps short: the first by a factor of about 32. `init_zero=True` avoids that.

    Args:
        lr: the learning rate.
        bias_correction: divide both moments by `1 - beta ** step`.
        betas: the decay rates of the momentum and of the moving average of the gradient's norm.
        eps: is added to the averaged norm, so that the divisor is never zero.
        weight_decay: decoupled, so each step shrinks a weight by `lr * weight_decay` of itself,
            unless `reg_inside_moment` is set.
        amsgrad: must be False.
        reg_inside_moment: normalise the gradient and add `weight_decay` times the weight before the
            momentum, as the paper does. If False, the momentum averages the raw gradients, and is
            normalised afterwards.
        grad_averaging: each gradient enters the first moment times `1 - betas[0]`. If False, it
            enters whole.
        norm_type: 2 averages the squared 2-norm, and 0 averages the largest magnitude.
        init_zero: start the average of the norms at 0, instead of at the first norm.
        set_grad_none: what `zero_grad()` does by default. True sets each gradient to None, and
            False fills it with zeros.
        master_weights: off by default, so 16-bit weights are rounded stochastically.
            Pass True to keep fp32 master weights.

    Examples:
        >>> optimizer = fusedopt.FusedNovoGrad(model.parameters(), lr=1e-2, betas=(0.95, 0.98))
    """

    _schema = replace(
        novograd.SCHEMA,
        fixed={"amsgrad": False, "restart_at_zero": False},
        count=GroupCount(),
        check_keys=_refuse_norms,
        upstream=replace(novograd.SCHEMA.upstream, adopt=_adopt_norms),
    )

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
        """apex's code for `reg_inside_moment`: 0 if the first group has it set, and 1 if not."""
        return int(not self.param_groups[0]["reg_inside_moment"])


class FusedAdagrad(ApexOptimizer):
    """`apex.optimizers.FusedAdagrad`, which divides a gradient by the root of its summed squares.

    Args:
        lr: the learning rate.
        eps: is added to the root of the sum, so that the divisor is never zero.
        weight_decay: the strength of the weight decay.
        set_grad_none: what `zero_grad()` does by default. True sets each gradient to None, and
            False fills it with zeros.
        adagrad_w_mode: True decouples the weight decay, so each step shrinks a weight by
            `lr * weight_decay` of itself. False adds `weight_decay` times the weight to the
            gradient.
        master_weights: off by default, so 16-bit weights are rounded stochastically.
            Pass True to keep fp32 master weights.

    Examples:
        >>> optimizer = fusedopt.FusedAdagrad(model.parameters(), lr=1e-2)
    """

    _schema = adagrad.SCHEMA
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
