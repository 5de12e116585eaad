"""The wrappers that Megatron-LM had in `megatron.optimizer`, from v2.0 to v2.6."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fusedopt.compat.megatron.masters import has_16_bits
from fusedopt.compat.megatron.scalers import ConstantGradScaler
from fusedopt.compat.megatron.wrapper import Wrapper
from fusedopt.schema import checks

# The result of a step: whether it was taken, the gradient norm, and the number of zero gradients.
Outcome = tuple[bool, float | None, float | None]


class MegatronOptimizer(Wrapper):
    """The base of the wrappers of Megatron v2. Each subclass adds its release's `step`.

    Args:
        optimizer: the optimizer to wrap, built on the model's own parameters. One of fusedopt's has
            its master weights switched on. Any other has its 16-bit parameters replaced with fp32
            copies.
        clip_grad: `step` clips the unscaled gradients to this total norm. 0 turns clipping off.
        log_num_zeros_in_grad: have `step` count the gradient elements that are zero.
        params_have_main_grad: read each gradient from `param.main_grad`, if the parameter has that
            attribute, instead of from `param.grad`.
        grad_scaler: a `ConstantGradScaler` or `DynamicGradScaler`, or None for no loss scaling.
        model_parallel_group: the process group whose ranks hold different parts of the model, and
            over which the overflow check and the gradient norm are reduced. The default is
            Megatron's group if its `mpu` is initialised, and otherwise this process alone.
        tensor_parallel_group: the ranks of `model_parallel_group` that hold copies of each
            parameter not marked `tensor_model_parallel`, so that the norm counts it once. The
            default is all of them. Pass it only together with `model_parallel_group`.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        clip_grad: float,
        log_num_zeros_in_grad: bool = False,
        params_have_main_grad: bool = False,
        grad_scaler: ConstantGradScaler | None = None,
        **groups: Any,
    ) -> None:
        checks.limit("clip_grad", clip_grad)
        checks.switch("log_num_zeros_in_grad", log_num_zeros_in_grad)
        checks.switch("params_have_main_grad", params_have_main_grad)
        if grad_scaler is not None and not hasattr(grad_scaler, "inv_scale"):
            raise TypeError(f"grad_scaler must be one of Megatron's scalers, not {grad_scaler!r}")
        super().__init__(optimizer, **groups)
        self.clip_grad, self.log_num_zeros_in_grad = clip_grad, log_num_zeros_in_grad
        self.params_have_main_grad, self.grad_scaler = params_have_main_grad, grad_scaler

    float16_groups = Wrapper.fp16_groups
    fp32_from_float16_groups = Wrapper.fp32_from_fp16_groups

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear each parameter's `.grad`. Whoever set a `main_grad` has to clear that.

        Args:
            set_to_none: set each gradient to None, instead of filling it with zeros.
        """
        self._clear_gradients(set_to_none)

    def get_parameters(self) -> list[Tensor]:
        """Return the wrapped optimizer's parameters as one list.

        For one of fusedopt's optimizers, these are the model's own. For any other, fp32 masters
        take the place of the 16-bit ones.
        """
        return [param for group in self.param_groups for param in group["params"]]

    def get_loss_scale(self) -> Tensor:
        """Return the loss scale as a float32 tensor of one element. Without a scaler it is 1."""
        return (self.grad_scaler or ConstantGradScaler(1)).scale

    def scale_loss(self, loss: Tensor) -> Tensor:
        """Return `loss` times the loss scale. Call `backward()` on the result."""
        return self.get_loss_scale().to(loss.device) * loss

    def reload_model_params(self) -> None:
        """Reset the masters to the model's weights. Call this after loading the weights alone."""
        self._masters.reset()

    def clip_grad_norm(self, clip_grad: float) -> float:
        """Clip the gradients in place, and return their unscaled norm before clipping.

        `step` clips by itself, without rewriting the gradients, so a training loop does not need
        this. The gradients keep their loss scale, and after an overflow they are not changed.

        Args:
            clip_grad: the largest total norm to allow for the unscaled gradients. It must be finite
                and above 0.
        """
        checks.positive("clip_grad", clip_grad)
        found = self._inspect(self._scale())
        for grad in map(self._gradient, self._weights()):
            if grad is not None and not found.overflow:
                grad.detach().div_(found.excess(clip_grad))
        return found.norm

    def count_zeros(self) -> float:
        """Return how many gradient elements are zero, over all model-parallel ranks."""
        return self._inspect(self._scale(), zeros=True).zeros

    def _scale(self) -> float:
        # fusedopt's scalers hold the scale as a float. Megatron's own have only the tensor.
        return getattr(self.grad_scaler, "value", None) or self.get_loss_scale().item()

    def _step(self) -> Outcome:
        scale, norm, zeros = self._scale(), None, None
        if self.grad_scaler or self.clip_grad or self.log_num_zeros_in_grad:
            found = self._inspect(scale, self.log_num_zeros_in_grad)
            if self.grad_scaler:
                self.grad_scaler.update(found.overflow)
            if found.overflow:
                return False, None, None
            if self.clip_grad:
                scale, norm = scale * found.excess(self.clip_grad), found.norm
            zeros = found.zeros if self.log_num_zeros_in_grad else None
        self._masters.step(self._gradient, scale)
        return True, norm, zeros

    def state_dict(self) -> dict[str, Any]:
        """Return the optimizer's state, the scaler and the masters, under Megatron's keys."""
        scaler = {"grad_scaler": self.grad_scaler.state_dict()} if self.grad_scaler else {}
        return {
            "optimizer": self._masters.inner_state_dict(),
            **scaler,
            "fp32_from_fp16_params": self._masters.values(),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a checkpoint of this class or of Megatron's. Load the model's weights separately.

        A checkpoint of `FP16_Optimizer` loads too, except for its loss scale.
        """
        if "optimizer_state_dict" in state_dict:
            self._masters.load(state_dict["optimizer_state_dict"], state_dict["fp32_from_fp16"])
        else:
            self._masters.load(state_dict["optimizer"], state_dict["fp32_from_fp16_params"])
        if self.grad_scaler and state_dict.get("grad_scaler"):
            self.grad_scaler.load_state_dict(state_dict["grad_scaler"])


class Float16OptimizerWithFloat16Params(MegatronOptimizer):
    """Megatron v2.5's wrapper, which adds fp32 master weights, loss scaling and clipping.

    Backpropagate `scale_loss(loss)`, and call `step()`. Only the step unscales and clips, so each
    `.grad` keeps the loss scale. Whenever there is a scaler, clipping or a count of zeros, a
    gradient that is not finite skips the step, even with bf16.

    Args:
        optimizer: the optimizer to wrap, built on the model's own parameters. One of fusedopt's has
            its master weights switched on. Any other has its 16-bit parameters replaced with fp32
            copies.
        clip_grad: `step` clips the unscaled gradients to this total norm. 0 turns clipping off.
        log_num_zeros_in_grad: have `step` count the gradient elements that are zero.
        params_have_main_grad: read each gradient from `param.main_grad`, if the parameter has that
            attribute, instead of from `param.grad`.
        bf16: says that the model is bfloat16, which allows `grad_scaler` to be None.
        grad_scaler: a `ConstantGradScaler` or `DynamicGradScaler`, or None for no loss scaling.
        v2_6: a seventh positional argument selects the order of Megatron v2.6, whose last three are
            `use_contiguous_buffers_in_local_ddp`, `bf16` and `grad_scaler`.
        use_contiguous_buffers_in_local_ddp: is kept as an attribute, and has no effect.
        model_parallel_group: the process group whose ranks hold different parts of the model, and
            over which the overflow check and the gradient norm are reduced. The default is
            Megatron's group if its `mpu` is initialised, and otherwise this process alone.
        tensor_parallel_group: the ranks of `model_parallel_group` that hold copies of each
            parameter not marked `tensor_model_parallel`, so that the norm counts it once. The
            default is all of them. Pass it only together with `model_parallel_group`.

    Examples:
        >>> from fusedopt.compat.megatron import Float16OptimizerWithFloat16Params
        >>> layer = torch.nn.Linear(8, 8, dtype=torch.bfloat16)
        >>> optimizer = Float16OptimizerWithFloat16Params(
        ...     fusedopt.FusedAdam(layer.parameters()), clip_grad=1.0, log_num_zeros_in_grad=False,
        ...     params_have_main_grad=False, bf16=True, grad_scaler=None,
        ... )
        >>> optimizer.scale_loss(layer(torch.ones(8, dtype=torch.bfloat16)).sum()).backward()
        >>> stepped, norm, zeros = optimizer.step()
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        clip_grad: float,
        log_num_zeros_in_grad: bool,
        params_have_main_grad: bool,
        bf16: bool,
        grad_scaler: Any,
        *v2_6: Any,
        use_contiguous_buffers_in_local_ddp: bool = False,
        **groups: Any,
    ) -> None:
        if v2_6:
            use_contiguous_buffers_in_local_ddp, bf16, (grad_scaler,) = bf16, grad_scaler, v2_6
        checks.switch("bf16", bf16)
        if grad_scaler is None and not bf16:
            raise ValueError("fp16 needs a grad_scaler")
        super().__init__(
            optimizer,
            clip_grad,
            log_num_zeros_in_grad,
            params_have_main_grad,
            grad_scaler,
            **groups,
        )
        self.bf16, self.use_contiguous_buffers_in_local_ddp = (
            bf16,
            use_contiguous_buffers_in_local_ddp,
        )

    def step(self) -> Outcome:
        """Update the loss scale, and step on the unscaled, clipped gradients unless they overflow.

        Returns:
            Whether it stepped; the gradient norm before clipping, or None without `clip_grad`; and
            the number of zero gradient elements, or None without `log_num_zeros_in_grad`. A skipped
            step returns `(False, None, None)`.
        """
        return self._step()


class FP16OptimizerWithFP16Params(MegatronOptimizer):
    """Megatron v2.0's wrapper, which adds fp32 master weights, loss scaling and clipping.

    Backpropagate `scale_loss(loss)`, and call `step()`. Only the step unscales and clips, so each
    `.grad` keeps the loss scale. A gradient that is not finite skips the step.

    Args:
        optimizer: the optimizer to wrap, built on the model's own parameters. One of fusedopt's has
            its master weights switched on. Any other has its 16-bit parameters replaced with fp32
            copies.
        grad_scaler: a `ConstantGradScaler` or `DynamicGradScaler`, which holds the loss scale.
        clip_grad: `step` clips the unscaled gradients to this total norm. 0 turns clipping off.
        model_parallel_group: the process group whose ranks hold different parts of the model, and
            over which the overflow check and the gradient norm are reduced. The default is
            Megatron's group if its `mpu` is initialised, and otherwise this process alone.
        tensor_parallel_group: the ranks of `model_parallel_group` that hold copies of each
            parameter not marked `tensor_model_parallel`, so that the norm counts it once. The
            default is all of them. Pass it only together with `model_parallel_group`.

    Examples:
        >>> from fusedopt.compat.megatron import ConstantGradScaler, FP16OptimizerWithFP16Params
        >>> layer = torch.nn.Linear(8, 8, dtype=torch.float16)
        >>> inner = fusedopt.FusedAdam(layer.parameters())
        >>> optimizer = FP16OptimizerWithFP16Params(inner, ConstantGradScaler(128), clip_grad=1.0)
        >>> optimizer.scale_loss(layer(torch.ones(8, dtype=torch.float16)).sum()).backward()
        >>> stepped = optimizer.step()
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        grad_scaler: ConstantGradScaler,
        clip_grad: float,
        **groups: Any,
    ) -> None:
        super().__init__(optimizer, clip_grad, grad_scaler=grad_scaler, **groups)

    def step(self) -> bool:
        """Update the loss scale, step unless the gradients overflow, and return whether it did."""
        return self._step()[0]


class FP32Optimizer(MegatronOptimizer):
    """Megatron's wrapper for an fp32 model, which adds clipping across model-parallel ranks.

    It serves both v2.0 and v2.5, whose `step()` return different things; `log_num_zeros_in_grad`
    tells them apart. Whenever it clips or counts zeros, a gradient that is not finite skips the
    step.

    Args:
        optimizer: the optimizer to wrap. It must have no trainable 16-bit parameters.
        clip_grad: `step` clips the unscaled gradients to this total norm. 0 turns clipping off.
        log_num_zeros_in_grad: have `step` count the gradient elements that are zero. If this is
            left out, `step` returns a bool, as in v2.0. With True or False, it returns v2.5's
            tuple.
        params_have_main_grad: read each gradient from `param.main_grad`, if the parameter has that
            attribute, instead of from `param.grad`.
        use_contiguous_buffers_in_local_ddp: is kept as an attribute, and has no effect.
        model_parallel_group: the process group whose ranks hold different parts of the model, and
            over which the overflow check and the gradient norm are reduced. The default is
            Megatron's group if its `mpu` is initialised, and otherwise this process alone.
        tensor_parallel_group: the ranks of `model_parallel_group` that hold copies of each
            parameter not marked `tensor_model_parallel`, so that the norm counts it once. The
            default is all of them. Pass it only together with `model_parallel_group`.

    Examples:
        >>> from fusedopt.compat.megatron import FP32Optimizer
        >>> optimizer = FP32Optimizer(fusedopt.FusedAdam(model.parameters()), clip_grad=1.0)
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        clip_grad: float,
        log_num_zeros_in_grad: bool | None = None,
        params_have_main_grad: bool = False,
        use_contiguous_buffers_in_local_ddp: bool = False,
        **groups: Any,
    ) -> None:
        if any(has_16_bits(p) for group in optimizer.param_groups for p in group["params"]):
            raise TypeError("FP32Optimizer keeps no masters: use Float16OptimizerWithFloat16Params")
        super().__init__(
            optimizer, clip_grad, bool(log_num_zeros_in_grad), params_have_main_grad, **groups
        )
        self.use_contiguous_buffers_in_local_ddp = use_contiguous_buffers_in_local_ddp
        self._returns_bool = log_num_zeros_in_grad is None

    def step(self) -> Outcome | bool:
        """Step on the clipped gradients.

        Returns:
            Whether it stepped, if the constructor was not given `log_num_zeros_in_grad`. Otherwise
            a tuple of that; the gradient norm before clipping; and the number of zero gradient
            elements. The last two are None if they were not asked for, or if the step was skipped.
        """
        outcome = self._step()
        return outcome[0] if self._returns_bool else outcome

    def state_dict(self) -> dict[str, Any]:
        """Return the wrapped optimizer's own checkpoint."""
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a checkpoint into the wrapped optimizer."""
        self.optimizer.load_state_dict(dict(state_dict))
