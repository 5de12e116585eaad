"""`FP16_Optimizer`, the wrapper that Megatron-LM had in `megatron.fp16` in 2020."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fusedopt._torch import version
from fusedopt.compat.megatron.scalers import DynamicLossScaler, LossScaler
from fusedopt.compat.megatron.views import GroupView, ListView, without_views
from fusedopt.compat.megatron.wrapper import Inspection, Wrapper
from fusedopt.schema import checks


class FP16_Optimizer(Wrapper):
    """Megatron's `FP16_Optimizer`, which adds loss scaling and fp32 master weights to an optimizer.

    Call `backward(loss)` in place of `loss.backward()`, then `clip_master_grads` if you clip, and
    then `step()`. A step whose gradients are not all finite is skipped, even with a static scale.

    Each `.grad` of the model carries the loss scale. The parameters in `param_groups` have unscaled
    fp32 gradients, which you may read, edit or pass to `clip_grad_norm_`. Unlike in Megatron, these
    copies are made only if you read one. Otherwise `step()` unscales and clips as it goes.

    Args:
        init_optimizer: the optimizer to wrap, built on the model's own parameters. One of
            fusedopt's has its master weights switched on. Any other has its 16-bit parameters
            replaced with fp32 copies.
        static_loss_scale: the constant factor on the loss. It is ignored with `dynamic_loss_scale`.
        dynamic_loss_scale: lower the scale after an overflow, and raise it after many clean steps.
        dynamic_loss_args: keyword arguments for the `DynamicLossScaler` that does so.
        verbose: print a line for each skipped step.
        model_parallel_group: the process group whose ranks hold different parts of the model, and
            over which the overflow check and the gradient norm are reduced. The default is
            Megatron's group if its `mpu` is initialised, and otherwise this process alone.
        tensor_parallel_group: the ranks of `model_parallel_group` that hold copies of each
            parameter not marked `tensor_model_parallel`, so that the norm counts it once. The
            default is all of them. Pass it only together with `model_parallel_group`.

    Examples:
        >>> from fusedopt.compat.megatron import FP16_Optimizer
        >>> layer = torch.nn.Linear(8, 8, dtype=torch.float16)
        >>> inner = fusedopt.FusedAdam(layer.parameters())
        >>> optimizer = FP16_Optimizer(inner, static_loss_scale=128)
        >>> optimizer.backward(layer(torch.ones(8, dtype=torch.float16)).sum())
        >>> norm = optimizer.clip_master_grads(1.0)
        >>> optimizer.step()
        >>> optimizer.zero_grad()
    """

    def __init__(
        self,
        init_optimizer: torch.optim.Optimizer,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: Mapping[str, Any] | None = None,
        verbose: bool = False,
        **groups: Any,
    ) -> None:
        checks.switch("dynamic_loss_scale", dynamic_loss_scale)
        self.loss_scaler = (
            DynamicLossScaler(**dynamic_loss_args or {})
            if dynamic_loss_scale
            else LossScaler(static_loss_scale)
        )
        super().__init__(init_optimizer, **groups)
        self.dynamic_loss_scale, self.verbose, self.overflow = dynamic_loss_scale, verbose, False
        #: The statistics of the current gradients, or None until they are measured, and the product
        #: of the loss scale and any clipping, by which the step will divide them.
        self._found: Inspection | None = None
        self._divisor = float(self.loss_scale)
        self._versions: list[int] = []
        #: The unscaled gradients by the wrapped optimizer's parameters, if the script has read any.
        #: The step then takes these in place of the model's.
        self._copies: dict[Tensor, Tensor | None] | None = None
        self._copy_versions: list[tuple[int, int]] = []

    @property
    def param_groups(self) -> list[Any]:
        """The wrapped optimizer's groups, with parameters whose `.grad` is unscaled and fp32."""
        groups = self.optimizer.param_groups
        return ListView(GroupView(group, self._master_gradients) for group in groups)

    @param_groups.setter
    def param_groups(self, groups: list[Any]) -> None:
        self.optimizer.param_groups = list(map(without_views, groups))

    @property
    def loss_scale(self) -> float:
        """The current factor on the loss. You may assign to it before a backward pass."""
        return self.loss_scaler.loss_scale

    @loss_scale.setter
    def loss_scale(self, scale: float) -> None:
        checks.positive("loss_scale", scale)
        self.loss_scaler.cur_scale = scale

    def zero_grad(self, set_grads_to_None: bool = False) -> None:
        """Clear the model's gradients.

        Args:
            set_grads_to_None: set each gradient to None, instead of filling it with zeros.
        """
        self._clear_gradients(set_grads_to_None)
        self._found = self._copies = None

    def backward(
        self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False
    ) -> None:
        """Multiply `loss` by the loss scale, and backpropagate it.

        Args:
            loss: the unscaled loss, a scalar tensor.
            update_master_grads: check the gradients right away, which waits for the GPU and sets
                `overflow`. Pass False while you accumulate gradients, or still have to all-reduce
                them.
            retain_graph: keep the autograd graph for another backward pass.
        """
        if self._found is not None:
            # While gradients accumulate, each backward pass replaces the copies, as in Megatron.
            self._found = self._copies = None
        self._return_to_models_gradients()
        (loss.float() * self._divisor).backward(retain_graph=retain_graph)
        if update_master_grads:
            self.update_master_grads()

    def update_master_grads(self) -> None:
        """Measure the gradients, and set `overflow` to whether any is infinite or NaN.

        Call this again after you change the model's gradients in place, or `step()` raises. It
        cancels an earlier `clip_master_grads`. Despite its name it copies nothing, and it waits for
        the GPU.
        """
        self._found = None
        self._findings()

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> float:
        """Make the next `step()` clip the unscaled gradients. The model's are not changed.

        Args:
            max_norm: the largest total norm to allow. It must be finite and above 0.
            norm_type: the order of the norm, such as 2 or `math.inf`.

        Returns:
            The norm of the unscaled gradients before clipping, or -1 after an overflow.
        """
        checks.positive("max_norm", max_norm)
        found = self._findings()
        if self.overflow:
            return -1
        measured = found
        # The script may have edited the copies, and perhaps on one rank only.
        if norm_type != 2 or self._on_any_rank(self._copies is not None):
            measured = self._inspect(self._remaining_divisor(), norm_type=float(norm_type))
        self._divisor *= measured.excess(max_norm)
        for grad in self._copied_gradients():
            grad.div_(measured.excess(max_norm))
        self._copy_versions = self._current_copy_versions()
        self._found = found._replace(norm=found.norm / measured.excess(max_norm))
        return measured.norm

    def inspect_master_grad_data(self) -> list[list[Tensor | None]] | None:
        """Return fp32 copies of the gradients, unscaled and clipped as the step will use them.

        There is one list for each group, with None for a parameter that has no gradient. After an
        overflow, the result is None.
        """
        if self._findings().overflow:
            return None
        divisor = self._remaining_divisor()
        return [
            [None if g is None else g.float() / divisor for g in map(self._gradient, group)]
            for group in self._masters.weights()
        ]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the loss scale, and take a step unless the gradients have overflowed.

        Afterwards, `overflow` tells whether the step was skipped.

        Args:
            closure: a function that calls this wrapper's `zero_grad()` and `backward(loss)`, and
                returns the loss. After an overflow it is called again, as long as the scale can
                still fall. It is not passed to the wrapped optimizer, so L-BFGS does not work.

        Returns:
            The closure's last result, or None without a closure.
        """
        while True:
            with torch.enable_grad():
                loss = closure and closure()
            overflow, scale = self._findings().overflow, self.loss_scale
            self._found, self._copy_versions = None, self._current_copy_versions()
            self.loss_scaler.update_scale(overflow)
            if not overflow:
                self._masters.step(self._gradient, self._remaining_divisor())
                return loss
            if self.verbose:
                print(f"Overflow at a loss scale of {scale}; going on with {self.loss_scale}")
            if closure is None or scale <= getattr(self.loss_scaler, "min_scale", scale):
                return loss

    def state_dict(self) -> dict[str, Any]:
        """Return the wrapped optimizer's state, the masters and the scaler, under Megatron's keys.

        Megatron saves the scaler object itself. Here it is a dict, so that the checkpoint loads
        with `weights_only=True`.
        """
        return {
            "loss_scaler": dict(vars(self.loss_scaler)),
            "dynamic_loss_scale": self.dynamic_loss_scale,
            "overflow": self.overflow,
            "first_closure_call_this_step": True,
            "optimizer_state_dict": self._masters.inner_state_dict(),
            "fp32_from_fp16": self._masters.values(),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a checkpoint of this class or of Megatron's, including its loss scaler.

        The model's own weights are not written, so load the model's checkpoint too.
        """
        dynamic, saved = state_dict["dynamic_loss_scale"], state_dict["loss_scaler"]
        scaler = DynamicLossScaler() if dynamic else LossScaler()
        # Megatron's checkpoints hold the scaler object itself, and ours a dict of its attributes.
        vars(scaler).update(saved if isinstance(saved, Mapping) else vars(saved))
        self._masters.load(state_dict["optimizer_state_dict"], state_dict["fp32_from_fp16"])
        self.loss_scaler, self.dynamic_loss_scale = scaler, dynamic
        self.overflow, self._found, self._copies = state_dict["overflow"], None, None

    def _model_params_to_master_params(self) -> None:
        """Reset the masters to the weights. Megatron's scripts call this after loading a model."""
        self._masters.reset()

    def _findings(self) -> Inspection:
        """Return the gradients' statistics, measuring them once. Raise if they have gone stale."""
        if self._found is None:
            self._return_to_models_gradients()
            self._found = self._inspect(self._divisor)
            self.overflow, self._versions = self._found.overflow, self._gradient_versions()
        elif self._versions != self._gradient_versions():
            raise RuntimeError(
                "the model's gradients have changed since they were looked at. They still carry "
                "the loss scale, so clip with clip_master_grads or over this wrapper's "
                "param_groups; after any other change, call update_master_grads again"
            )
        return self._found

    def _master_gradients(self) -> dict[Tensor, Tensor | None]:
        """Return the unscaled copies, making them first if need be. No other rank takes part."""
        if self._copies is None:
            with torch.inference_mode(False), torch.no_grad():
                self._copies = {
                    self._masters.param_of(weight): _unscaled(weight.grad, self._divisor)
                    for weight in self._weights()
                }
            self._copy_versions = self._current_copy_versions()
        return self._copies

    def _gradient(self, weight: Tensor) -> Tensor | None:
        if self._copies is None:
            return weight.grad
        return self._copies.get(self._masters.param_of(weight))

    def _remaining_divisor(self) -> float:
        """The number by which the results of `_gradient` have yet to be divided."""
        return self._divisor if self._copies is None else 1.0

    def _return_to_models_gradients(self) -> None:
        """Drop the copies and any clipping. Raise if that would lose an edit of the copies."""
        if self._copies is not None and self._copy_versions != self._current_copy_versions():
            raise RuntimeError(
                "the gradients in param_groups were edited, but they are copies that the model's "
                "gradients would now replace. Edit them between update_master_grads and step, and "
                "clear them with this wrapper's zero_grad"
            )
        self._copies, self._divisor = None, float(self.loss_scale)

    def _copied_gradients(self) -> list[Tensor]:
        return [grad for grad in (self._copies or {}).values() if grad is not None]

    def _current_copy_versions(self) -> list[tuple[int, int]]:
        return [(id(grad), version(grad)) for grad in self._copied_gradients()]

    def _gradient_versions(self) -> list[int]:
        return [version(weight.grad) for weight in self._weights() if weight.grad is not None]


def _unscaled(grad: Tensor | None, divisor: float) -> Tensor | None:
    if grad is None:
        return None
    return grad.to(torch.promote_types(grad.dtype, torch.float32), copy=True).div_(divisor)
