"""DeepSpeed's two Adam classes, and `install`, which redirects its imports."""

from __future__ import annotations

import abc
import contextlib
import importlib
import sys
from typing import Any

import torch
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.attributes import GroupSwitch
from fusedopt.base.keywords import AllKeywords, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.base.upstream_names import UpstreamFunction
from fusedopt.compat.redirects import redirect
from fusedopt.optim import adam
from fusedopt.optim.apex import ApexOptimizer, amp_c
from fusedopt.schema import checks
from fusedopt.schema.checks import checked_count
from fusedopt.state.types import StateDtype


class _DeepSpeedAdam(FusedOptimizer):
    """The base of both classes, whose moments can follow the dtype of the parameters.

    ZeRO replaces the parameters after construction, with flat fp32 masters or, under
    `bf16_optimizer_states`, with flat bf16 ones. So the moments' dtype is decided anew whenever a
    step or a load asks for it.
    """

    _schema = adam.SCHEMA
    adam_w_mode = GroupSwitch("decoupled_weight_decay")

    @property
    def state_dtype(self) -> StateDtype:
        """How the moments are stored, given the parameters that the groups hold now."""
        assigned: StateDtype | None = vars(self)["state_dtype"]
        return torch.bfloat16 if self._has_bf16_moments(assigned) else assigned or torch.float32

    @state_dtype.setter
    def state_dtype(self, dtype: StateDtype | None) -> None:
        vars(self)["state_dtype"] = dtype

    def _has_bf16_moments(self, assigned: StateDtype | None) -> bool:
        raise NotImplementedError

    def _holds_only(self, *dtypes: torch.dtype) -> bool:
        groups = vars(self).get("param_groups", ())
        has_any = any(group["params"] for group in groups)
        return has_any and all(p.dtype in dtypes for group in groups for p in group["params"])


class FusedAdam(ApexOptimizer, _DeepSpeedAdam):
    """`deepspeed.ops.adam.FusedAdam`, which despite its name is AdamW by default.

    Unlike `fusedopt.FusedAdam`, it keeps no step count in the groups. Each parameter counts its own
    steps, as ZeRO needs. If you set `group["step"]`, new state starts from that count.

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
        amsgrad: must be False.
        set_grad_none: what `zero_grad()` does by default. True sets each gradient to None, and
            False fills it with zeros.
        master_weights: off by default, so 16-bit weights are rounded stochastically.
            Pass True to keep fp32 master weights.
        state_dtype: by default, the moments are bfloat16 if every parameter is, as in DeepSpeed,
            and are rounded stochastically. With master weights or any other dtype they are fp32.

    Examples:
        >>> from fusedopt.compat.deepspeed import FusedAdam
        >>> optimizer = FusedAdam(model.parameters(), lr=3e-4, weight_decay=0.1)
    """

    multi_tensor_adam = UpstreamFunction(amp_c.multi_tensor_adam)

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
        **common: Unpack[AllKeywords],
    ) -> None:
        defaults = dict(
            lr=lr, bias_correction=bias_correction, betas=betas, eps=eps, weight_decay=weight_decay
        )
        super().__init__(params, defaults, set_grad_none, amsgrad, **common)
        self.adam_w_mode = adam_w_mode
        if "state_dtype" not in common:
            self.state_dtype = None

    def _begin_step(self) -> None:
        # As in DeepSpeed, a parameter's count starts at its group's "step", if a script set one.
        for group in (group for group in self.param_groups if group.get("step")):
            for param in (param for param in group["params"] if not self.state.get(param)):
                grad = self._gradients(param) if self._gradients else param.grad
                if grad is not None or (self._backward.is_open and param.requires_grad):
                    self.state[param]["step"] = checked_count(group["step"], "a group's 'step'")

    def _has_bf16_moments(self, assigned: StateDtype | None) -> bool:
        return assigned is None and not self.master_weights and self._holds_only(torch.bfloat16)


class DeepSpeedCPUAdam(_DeepSpeedAdam, metaclass=abc.ABCMeta):
    """`deepspeed.ops.adam.DeepSpeedCPUAdam`, the AdamW that ZeRO-Offload runs on the CPU.

    This class steps each parameter on the device that holds it, and moves nothing to the CPU
    itself.

    Args:
        model_params: the parameters to optimize, or dicts that define groups of them.
        lr: the learning rate.
        bias_correction: divide both moments by `1 - beta ** step`, to make up for their start at
            zero.
        betas: the decay rates of the moving averages of the gradient and of its square.
        eps: is added to the root of the second moment, so that the divisor is never zero.
        weight_decay: the strength of the weight decay.
        amsgrad: divide by the largest second moment so far, instead of the current one. This keeps
            one more state tensor for each parameter.
        adamw_mode: True decouples the weight decay, so each step shrinks a weight by
            `lr * weight_decay` of itself. False adds `weight_decay` times the weight to the
            gradient.
        fp32_optimizer_states: if False, and every parameter has 16 bits, the moments are stored in
            bfloat16, whatever `state_dtype` says. If any parameter is fp32, all moments stay fp32.
        master_weights: off by default, so 16-bit weights are rounded stochastically.
            Pass True to keep fp32 master weights.

    Examples:
        >>> from fusedopt.compat.deepspeed import DeepSpeedCPUAdam
        >>> optimizer = DeepSpeedCPUAdam(model.parameters(), lr=3e-4, weight_decay=0.1)
    """

    def __init__(
        self,
        model_params: ParamsT,
        lr: Rate = 1e-3,
        bias_correction: bool = True,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
        **common: Unpack[AllKeywords],
    ) -> None:
        checks.switch("adamw_mode", adamw_mode)
        checks.switch("fp32_optimizer_states", fp32_optimizer_states)
        defaults = dict(
            lr=lr,
            bias_correction=bias_correction,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
        )
        common.setdefault("master_weights", False)
        self.fp32_optimizer_states = fp32_optimizer_states
        super().__init__(model_params, defaults, **common)
        self.adam_w_mode = adamw_mode

    def _has_bf16_moments(self, assigned: StateDtype | None) -> bool:
        return not self.fp32_optimizer_states and self._holds_only(torch.bfloat16, torch.float16)

    # ZeRO 3 asks whether the step can also scale the gradients and copy the weights.

    def grad_scale_supported(self) -> bool:
        """Return False, so that ZeRO scales the gradients itself before the step."""
        return False

    def copy_supported(self) -> bool:
        """Return False, so that ZeRO copies the new weights to the model itself after the step."""
        return False


def install() -> None:
    """Make `from deepspeed.ops.adam import ...` give these classes, inside DeepSpeed too.

    Call this before those imports. It works whether or not DeepSpeed is installed. DeepSpeed's
    engine then builds these classes from its config, and accepts them for ZeRO and for offload.
    ZenFlow, SuperOffload and Reflow keep DeepSpeed's own `DeepSpeedCPUAdam`.

    Examples:
        >>> import fusedopt.compat.deepspeed
        >>> fusedopt.compat.deepspeed.install()
        >>> from deepspeed.ops.adam import FusedAdam
    """
    if redirect.has_submodule("deepspeed", "ops"):
        redirect.on_import("deepspeed", _replace_in_deepspeed)
    else:
        redirect.provide_package("deepspeed.ops.adam", _CLASSES)


_CLASSES: dict[str, dict[str, Any]] = {
    "fused_adam": {"FusedAdam": FusedAdam},
    "cpu_adam": {"DeepSpeedCPUAdam": DeepSpeedCPUAdam},
}
#: These modules subclass DeepSpeed's CPU class, or call its native code.
_NEED_DEEPSPEEDS_OWN = (
    "deepspeed.ops.adam.zenflow_cpu_adam",
    "deepspeed.runtime.reflow.reflow_cpu_adam",
    "deepspeed.runtime.superoffload.superoffload_utils",
)


def _replace_in_deepspeed() -> None:
    package = sys.modules["deepspeed.ops.adam"]
    if package.FusedAdam is FusedAdam:
        return
    # Import these modules now, so that they bind DeepSpeed's own class. DeepSpeed imports some of
    # them only on demand, and by then they would find fusedopt's.
    for name in _NEED_DEEPSPEEDS_OWN:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(name)
    replacements = {package.FusedAdam: FusedAdam, package.DeepSpeedCPUAdam: DeepSpeedCPUAdam}
    # The engine checks an offload optimizer with `isinstance`, which from now on tests for
    # fusedopt's class. Registering the original keeps it and its subclasses acceptable.
    DeepSpeedCPUAdam.register(package.DeepSpeedCPUAdam)
    redirect.replace("deepspeed.ops.adam", _CLASSES)
    for name, module in list(sys.modules.items()):
        if name.startswith("deepspeed.") and name not in _NEED_DEEPSPEEDS_OWN:
            for old, new in replacements.items():
                if vars(module).get(new.__name__) is old:
                    setattr(module, new.__name__, new)
    supported = sys.modules["deepspeed.runtime.zero.utils"].ZERO_SUPPORTED_OPTIMIZERS
    supported += replacements.values()
