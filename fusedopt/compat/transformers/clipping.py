"""Moves a Trainer's clipping into the optimizer's step, and gives the Trainer the step's norm."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.compat.transformers.hooks import Hook, overrides
from fusedopt.optim.onebit import OnebitAdam
from fusedopt.schema.lineage import is_ours
from fusedopt.state.types import parameters_in

#: A subclass that overrides one of these could read the norm before the step has computed it.
_METHODS_THAT_SEE_THE_NORM = (
    "_inner_training_loop",
    "_run_epoch",
    "_clip_grad_norm",
    "_get_grad_norm",
)


class ClipInStep(Hook):
    """Before each step, the Trainer asks accelerate to clip, and later logs the norm that it got.

    This class answers in accelerate's place, with a tensor that the step then fills in. The groups
    hold the limit only from that answer to the end of the step, so no checkpoint or copy gets it.
    Wherever the result could differ, accelerate clips as usual.
    """

    #: While the step owes the Trainer its norm, this takes the limit and the step's hook back.
    _promise: contextlib.ExitStack | None = None

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.undo()
        accelerator = self.trainer.accelerator
        sees_norm = overrides(self.trainer, Trainer, _METHODS_THAT_SEE_THE_NORM)
        if self.optimizer and _sees_whole_gradients(accelerator) and not sees_norm:
            accelerator.clip_grad_norm_ = self._promise_norm

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        if self._promise:
            self._promise.close()
        self._promise = None

    def undo(self) -> None:
        self.on_optimizer_step()
        vars(self.trainer.accelerator).pop("clip_grad_norm_", None)

    @property
    def is_clipping(self) -> bool:
        """Whether the present step clips in the Trainer's place."""
        return self._promise is not None

    def _promise_norm(
        self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Any:
        accelerator, optimizer = self.trainer.accelerator, self.optimizer
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        # With clipping off, the Trainer still asks for the norm, by an infinite limit.
        limit = self.trainer.args.max_grad_norm
        is_trainers_request = (max_norm, norm_type) == (limit if limit > 0 else math.inf, 2)
        if not (is_trainers_request and optimizer and self._clips_alike(optimizer, parameters)):
            return type(accelerator).clip_grad_norm_(accelerator, parameters, max_norm, norm_type)
        if not optimizer._unscales_in_step():
            accelerator.unscale_gradients()
        # If the scaler finds an overflow and never calls the step, the norm stays infinite.
        norm = torch.full((), math.inf, device=accelerator.device)

        def report_norm(*_: Any) -> None:
            norm.copy_(torch.zeros(()) if optimizer.grad_norm is None else optimizer.grad_norm)

        self._promise = contextlib.ExitStack()
        self._promise.enter_context(optimizer.register_step_post_hook(report_norm))
        for group in optimizer.param_groups:
            self._promise.callback(group.update, max_grad_norm=group["max_grad_norm"])
            group["max_grad_norm"] = max_norm
        return norm

    def _clips_alike(self, optimizer: FusedOptimizer, parameters: Iterable[Tensor]) -> bool:
        """Whether clipping these parameters now equals clipping inside the next step."""
        groups = optimizer.param_groups
        return (
            # A subclass's step, like these callbacks, may read the gradients and expect them
            # clipped.
            is_ours(type(optimizer))
            and not self.callbacks_with("on_pre_optimizer_step", "on_optimizer_step")
            and not isinstance(optimizer, OnebitAdam)
            and not any(group["max_grad_norm"] for group in groups)
            and _with_gradients(parameters) == _with_gradients(parameters_in(groups))
        )


def _with_gradients(params: Iterable[Tensor]) -> set[int]:
    return {id(param) for param in params if param.grad is not None}


def _sees_whole_gradients(accelerator: Any) -> bool:
    """Under DeepSpeed, FSDP1, Megatron and XLA, only the framework can compute the norm."""
    kind = accelerator.distributed_type.value
    return (
        kind == "NO" or kind.startswith("MULTI_") or bool(getattr(accelerator, "is_fsdp2", False))
    )
