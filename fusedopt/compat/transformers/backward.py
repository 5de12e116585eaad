"""Has a Trainer's optimizer take the gradients during the backward pass: to step, or to offload."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any

from torch import Tensor

from fusedopt._torch import is_compiled
from fusedopt.compat.transformers.hooks import Hook
from fusedopt.step.backward_refusals import needs_all_gradients


class StepInBackward(Hook):
    """While the Trainer trains, this answers two of its calls to accelerate."""

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._check()

    def _check(self) -> None:
        args, accelerator = self.trainer.args, self.trainer.accelerator
        if args.max_grad_norm and args.max_grad_norm > 0:
            raise needs_all_gradients("the Trainer's max_grad_norm", "Set it to 0")
        if accelerator.scaler is not None:
            raise needs_all_gradients("the GradScaler of fp16=True", "Train in bf16")
        if args.auto_find_batch_size:
            raise RuntimeError(
                "step_in_backward cannot go with auto_find_batch_size, which would retry with "
                "weights that a failed backward pass has partly stepped. Set a batch size that fits"
            )
        _check_one_owner(self, "step_in_backward")
        if callbacks := self.callbacks_with("on_pre_optimizer_step"):
            name = type(callbacks[0]).__name__
            raise needs_all_gradients(f"{name}.on_pre_optimizer_step", "Remove that callback")

    def _warn_if_nothing_is_saved(self) -> None:
        args, model = self.trainer.args, self.trainer.model_wrapped
        if args.gradient_accumulation_steps > 1:
            cause = "each micro-batch but the last leaves all the gradients in place"
            remedy = "Set gradient_accumulation_steps to 1, or use offload_grads=True instead"
        elif is_compiled(model):
            cause = "the backward pass of a compiled model returns all the gradients at once"
            remedy = "Compile each block on its own, and not the whole model"
        else:
            return
        warnings.warn(
            f"step_in_backward saves no memory here, because {cause}. {remedy}", stacklevel=1
        )

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._check()
        self._warn_if_nothing_is_saved()
        self.trainer.accelerator.backward = self._backward
        self.trainer.accelerator.clip_grad_norm_ = self._norm_to_log

    def undo(self) -> None:
        for name in ("backward", "clip_grad_norm_"):
            vars(self.trainer.accelerator).pop(name, None)

    def _backward(self, loss: Tensor, **kwargs: Any) -> None:
        assert self.optimizer
        accelerator = self.trainer.accelerator
        is_last = accelerator.sync_gradients
        with self.optimizer.step_in_backward() if is_last else contextlib.nullcontext():
            type(accelerator).backward(accelerator, loss, **kwargs)

    def _norm_to_log(self, *args: Any, **kwargs: Any) -> Tensor | None:
        """The gradients are gone by now. Given None, the Trainer logs no norm."""
        assert self.optimizer
        return self.optimizer.grad_norm


class OffloadGrads(Hook):
    """While the Trainer trains, this puts each of its backward passes within `offload_grads`."""

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        _check_one_owner(self, "offload_grads")
        self.trainer.accelerator.backward = self._backward

    def undo(self) -> None:
        vars(self.trainer.accelerator).pop("backward", None)

    def _backward(self, loss: Tensor, **kwargs: Any) -> None:
        assert self.optimizer
        with self.optimizer.offload_grads():
            type(self.trainer.accelerator).backward(self.trainer.accelerator, loss, **kwargs)


def _check_one_owner(hook: Hook, option: str) -> None:
    """Raise unless each gradient that autograd completes is final, and is fusedopt's to take."""
    accelerator = hook.trainer.accelerator
    kind = accelerator.distributed_type.value
    if kind != "NO" and not getattr(accelerator, "is_fsdp2", False):
        raise RuntimeError(f"{option} needs one process or FSDP2, and not {kind}")
    if hook.trainer.optimizer is not None and hook.optimizer is None:
        raise RuntimeError(f"{option} needs fusedopt's optimizer, and the Trainer has another")
