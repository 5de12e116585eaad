"""What the Trainer would miss of an optimizer: its averaged weights, and why it skipped a step."""

from __future__ import annotations

import functools
from typing import Any

from transformers import TrainerCallback
from transformers.utils import logging

from fusedopt.base.optimizer import FusedOptimizer

_logger = logging.get_logger("transformers.trainer")


class EvaluationWeights(TrainerCallback):  # type: ignore[misc]
    """Puts a schedule-free optimizer in eval mode whenever the model is saved, and at the end.

    The Trainer itself does so only for evaluation. It goes back to train mode on every step.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        # No event will do, since a later callback or an evaluation may still ask for a checkpoint.
        save = self._trainer.save_model
        if hasattr(kwargs["optimizer"], "eval") and not hasattr(save, "is_averaging"):

            @functools.wraps(save)
            def save_model(*args: Any, **kwargs: Any) -> Any:
                self._evaluate()
                return save(*args, **kwargs)

            vars(save_model)["is_averaging"] = True
            self._trainer.save_model = save_model

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # `on_train_end` is too late if the Trainer first loads its best model.
        if control.should_training_stop:
            self._evaluate()

    on_epoch_end = on_step_end

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._evaluate()

    def _evaluate(self) -> None:
        if hasattr(self._trainer.optimizer, "eval"):
            self._trainer.optimizer.eval()


class SkippedSteps(TrainerCallback):  # type: ignore[misc]
    """Names the gradient behind each skipped step, in the Trainer's logger and `log_history`."""

    def __init__(self, optimizer: FusedOptimizer) -> None:
        self._optimizer = optimizer

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        optimizer = self._optimizer
        # The Trainer is about to wait for this flag anyway, to decide whether its schedule moves.
        is_skipped = optimizer.step_skipped
        # Inside backward, each tensor is skipped on its own.
        if not (is_skipped or (is_skipped is not None and optimizer._backward.last_runners)):
            return
        if cause := self._cause(kwargs["model"], bool(is_skipped)):
            step, what = state.global_step + 1, "step" if is_skipped else "part of step"
            state.log_history.append({"step": step, "skipped_because": cause})
            if state.is_world_process_zero:
                _logger.warning(f"The optimizer skipped {what} {step}, because {cause}.")

    def _cause(self, model: Any, is_skipped: bool) -> str | None:
        if self._optimizer.grad_norm is None and not self._optimizer.skip_nonfinite:
            return "the gradient scaler found an overflow"
        readings = self._optimizer._readings("the Trainer's log", "skip_nonfinite=True")
        if bad := [name for name, reading in readings.items() if not reading.is_finite]:
            # A NaN spreads backwards, so it has most likely begun at the last of these.
            order = {name: index for index, (name, _) in enumerate(model.named_parameters())}
            last = max(bad, key=lambda name: order.get(name, -1))
            others = f", and so {'were' if bad[2:] else 'was'} {len(bad) - 1} more" * (len(bad) > 1)
            return f"the gradient of {last} was infinite or NaN{others}"
        if not (is_skipped and readings):
            return None
        norm, name = max((reading.grad_norm, name) for name, reading in readings.items())
        return f"the gradients spiked. The largest was that of {name}, with a norm of {norm:.3g}"
