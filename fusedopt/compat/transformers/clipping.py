"""Moves a Trainer's clipping into the optimizer's step, and gives the Trainer the step's norm."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback

from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.optim.onebit import OnebitAdam
from fusedopt.state.types import parameters_in

#: A subclass that overrides one of these could read the norm before the step has computed it.
_METHODS_THAT_SEE_THE_NORM = (
    "_inner_training_loop",
    "_run_epoch",
    "_clip_grad_norm",
    "_get_grad_norm",
)


class ClipInStep(TrainerCallback):  # type: ignore[misc]
    """Before each step, the Trainer asks accelerate to clip, and later logs the norm that it got.

    This class answers in accelerate's place, with a tensor that the step then fills in.
    """

    def __init__(self, trainer: Any, optimizer: FusedOptimizer, may_clip: bool) -> None:
        """The Trainer keeps clipping wherever the result would differ."""
        self._trainer, self._optimizer, groups = trainer, optimizer, optimizer.param_groups
        #: The norm that the Trainer is waiting for.
        self._norm: Tensor | None = None
        optimizer.register_step_post_hook(self._after_step)
        self._clips = (
            may_clip
            and not any(group["max_grad_norm"] for group in groups)
            and not isinstance(optimizer, OnebitAdam)
            and _sees_whole_gradients(self._trainer.accelerator)
            and not overrides(self._trainer, Trainer, _METHODS_THAT_SEE_THE_NORM)
        )
        if self._clips:
            self._set_limit(self._trainer.args.max_grad_norm, groups)
            optimizer.register_state_dict_post_hook(self._save_no_limit)
            optimizer.register_load_state_dict_pre_hook(self._load_trainers_limit)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        # The Trainer may have made a new accelerator since it built the optimizer.
        if self._clips:
            self._trainer.accelerator.clip_grad_norm_ = self._promise_norm

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        vars(self._trainer.accelerator).pop("clip_grad_norm_", None)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        # The step clips only if `_promise_norm` answers the Trainer's request.
        if self._clips:
            self._set_limit(None, self._optimizer.param_groups)

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self._norm = None

    def _promise_norm(
        self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Any:
        accelerator, parameters = self._trainer.accelerator, list(parameters)
        # With clipping off, the Trainer still asks for the norm, by an infinite limit.
        limit = self._trainer.args.max_grad_norm
        is_trainers_request = (max_norm, norm_type) == (limit if limit > 0 else math.inf, 2)
        if not (is_trainers_request and self._norm is None and self._step_clips_alike(parameters)):
            return type(accelerator).clip_grad_norm_(accelerator, parameters, max_norm, norm_type)
        self._set_limit(max_norm, self._optimizer.param_groups)
        if not self._optimizer._unscales_in_step():
            accelerator.unscale_gradients()
        # If the scaler finds an overflow and never calls the step, the norm stays infinite.
        self._norm = torch.full((), math.inf, device=accelerator.device)
        return self._norm

    def _step_clips_alike(self, parameters: Iterable[Tensor]) -> bool:
        """Whether clipping these parameters now equals clipping inside the next step."""
        # Such a callback reads or edits the gradients between the clipping and the step.
        hook, callbacks = ["on_pre_optimizer_step"], self._trainer.callback_handler.callbacks
        if any(overrides(callback, TrainerCallback, hook) for callback in callbacks):
            return False
        return _with_gradients(parameters) == _with_gradients(
            parameters_in(self._optimizer.param_groups)
        )

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if self._norm is not None:
            norm = optimizer.grad_norm
            self._norm.copy_(torch.zeros(()) if norm is None else norm)

    def _save_no_limit(self, optimizer: Any, saved: dict[str, Any]) -> None:
        """The limit is the Trainer's. An optimizer that loaded it would clip a second time."""
        self._set_limit(None, saved["param_groups"])

    def _load_trainers_limit(self, optimizer: Any, saved: dict[str, Any]) -> None:
        saved["param_groups"] = [dict(group) for group in saved["param_groups"]]
        self._set_limit(self._trainer.args.max_grad_norm, saved["param_groups"])

    @staticmethod
    def _set_limit(limit: float | None, groups: Iterable[dict[str, Any]]) -> None:
        for group in groups:
            group["max_grad_norm"] = limit if limit and limit > 0 else None


def _with_gradients(params: Iterable[Tensor]) -> set[int]:
    return {id(param) for param in params if param.grad is not None}


def overrides(instance: Any, base: type, names: Iterable[str]) -> bool:
    methods = ((getattr(type(instance), name, None), getattr(base, name, None)) for name in names)
    return any(own is not inherited for own, inherited in methods)


def _sees_whole_gradients(accelerator: Any) -> bool:
    """Under DeepSpeed, FSDP1, Megatron and XLA, only the framework can compute the norm."""
    kind = accelerator.distributed_type.value
    return (
        kind == "NO" or kind.startswith("MULTI_") or bool(getattr(accelerator, "is_fsdp2", False))
    )
