"""What the Trainer would miss of an optimizer: its averaged weights, and why it skipped a step."""

from __future__ import annotations

from typing import Any

from transformers.utils import logging

from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.compat.transformers.average import AveragedWeights
from fusedopt.compat.transformers.clipping import ClipInStep
from fusedopt.compat.transformers.hooks import Hook
from fusedopt.optim.schedule_free import ScheduleFree

_logger = logging.get_logger("transformers.trainer")


def usual_hooks(trainer: Any, may_clip: bool) -> list[Hook]:
    """`may_clip` says whether the optimizer's step may take over the Trainer's clipping."""
    clipping = ClipInStep(trainer)
    # `SkippedSteps` asks `clipping` about the step, so it must come first.
    weights = EvaluationWeights(trainer), AveragedWeights(trainer)
    return [*weights, SkippedSteps(trainer, clipping), *[clipping] * may_clip]


class EvaluationWeights(Hook):
    """Puts a schedule-free optimizer in eval mode whenever the model is saved, and at the end.

    The Trainer itself does so only for evaluation. It goes back to train mode on every step.
    `use_optimizer` adds this callback. If you pass the Trainer an optimizer, add it yourself.

    Args:
        trainer: without it, this misses a save that an evaluation or a later callback asks for.
    """

    #: The Trainer's `save_model`, while this class stands in for it.
    _save_model: Any = None

    def __init__(self, trainer: Any = None) -> None:
        super().__init__(trainer)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        if self.trainer and _schedule_free(self.trainer.optimizer) and self._save_model is None:
            self._save_model, self.trainer.save_model = self.trainer.save_model, self._save_average

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # `on_train_end` is too late if the Trainer first loads its best model.
        if control.should_save or control.should_training_stop:
            _evaluate(kwargs["optimizer"])

    on_epoch_end = on_step_end

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        _evaluate(kwargs["optimizer"])
        if self._save_model is not None:
            self.trainer.save_model, self._save_model = self._save_model, None

    def _save_average(self, *args: Any, **kwargs: Any) -> Any:
        _evaluate(self.trainer.optimizer)
        return self._save_model(*args, **kwargs)


def _evaluate(optimizer: Any) -> None:
    if inner := _schedule_free(optimizer):
        inner.eval()


def _schedule_free(optimizer: Any) -> ScheduleFree | None:
    """This also looks inside accelerate's and DeepSpeed's wrappers."""
    while not (optimizer is None or isinstance(optimizer, ScheduleFree)):
        optimizer = getattr(optimizer, "optimizer", None)
    return optimizer


class SkippedSteps(Hook):
    """Names the gradient behind each skipped step, in the Trainer's logger and `log_history`."""

    def __init__(self, trainer: Any, clipping: ClipInStep) -> None:
        super().__init__(trainer)
        self._clipping = clipping

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        optimizer = self.optimizer
        if optimizer is None or optimizer.step_skipped is None:
            return
        # The Trainer is about to wait for this flag anyway, to decide whether its schedule moves.
        if optimizer.step_skipped:
            what, cause = "step", self._cause(optimizer)
        # Inside backward, each tensor is skipped on its own.
        elif optimizer._backward.last_runners and optimizer.nonfinite_grads():
            what, cause = "part of step", self._cause(optimizer)
        else:
            return
        step = state.global_step + 1
        state.log_history.append({"step": step, "skipped_because": cause})
        if state.is_world_process_zero:
            _logger.warning(f"The optimizer skipped {what} {step}, because {cause}.")

    def _cause(self, optimizer: FusedOptimizer) -> str:
        if optimizer.grad_norm is None:
            return "the gradient scaler found an overflow"
        readings = optimizer._readings("the Trainer's log", "skip_nonfinite=True")
        bad = [name for name, reading in readings.items() if not reading.is_finite]
        if not bad and not optimizer.skip_spikes:
            return "a gradient was infinite or NaN on another rank, or too large to square"
        if not bad:
            norm, name = max((reading.grad_norm, name) for name, reading in readings.items())
            return (
                f"the gradients spiked. The largest was that of {name}, with a norm of {norm:.3g}"
            )
        was_clipped = self.trainer.args.max_grad_norm > 0 and not self._clipping.is_clipping
        if was_clipped and len(bad) == len(readings) > 1:
            return "a gradient was NaN. The Trainer's own clipping has spread it, and hides which"
        # A NaN spreads backwards, so it has most likely begun at the last of these.
        order = {name: i for i, (name, _) in enumerate(self.trainer.model.named_parameters())}
        last = max(bad, key=lambda name: order.get(name, -1))
        count = f" ({len(bad)} gradients in all)" if len(bad) > 1 else ""
        return f"the gradient of {last} was infinite or NaN{count}"
