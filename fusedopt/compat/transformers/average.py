"""Has a Trainer evaluate and save the average of the weights, if its optimizer keeps one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from fusedopt.base import averages
from fusedopt.compat.transformers.hooks import Hook
from fusedopt.optim.schedule_free import ScheduleFree

#: Where a checkpoint has the averaged model. A resuming Trainer would take a model that lies only
#: one folder down for a further LoRA adapter, and load it in place of the checkpoint's own.
FOLDER = os.path.join("ema", "model")


class AveragedWeights(Hook):
    """A checkpoint has the average beside the trained weights, from which it resumes exactly."""

    #: The Trainer's `evaluate`, while this class stands in for it.
    _evaluate: Any = None

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        if self._evaluate is None and self._has_averages():
            self._evaluate, self.trainer.evaluate = self.trainer.evaluate, self._evaluate_average
        # Other callbacks may upload a checkpoint or the final model, and must find the average.
        callbacks = self.trainer.callback_handler.callbacks
        callbacks.insert(0, callbacks.pop(callbacks.index(self)))

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._has_averages():
            run = self.trainer._get_output_dir(trial=self.trainer._trial)
            folder = os.path.join(run, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}", FOLDER)
            with self._averaged():
                self.trainer.save_model(folder, _internal_call=True)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Leave the model with the average whose metrics were reported."""
        self.undo()
        if not (self.optimizer and self._has_averages()):
            return
        self._leave_train_mode()
        if not (args.load_best_model_at_end and (best := state.best_model_checkpoint)):
            averages.put_into_the_model(self.optimizer)
        # A checkpoint from before the average was kept has been evaluated as it is.
        elif os.path.isdir(os.path.join(best, FOLDER)):
            try:
                state.best_model_checkpoint = os.path.join(best, FOLDER)
                self.trainer._load_best_model()
            finally:
                state.best_model_checkpoint = best

    def undo(self) -> None:
        if self._evaluate is not None:
            self.trainer.evaluate, self._evaluate = self._evaluate, None

    def _has_averages(self) -> bool:
        return self.optimizer is not None and averages.are_kept(self.optimizer)

    def _evaluate_average(self, *args: Any, **kwargs: Any) -> Any:
        with self._averaged() if self._has_averages() else contextlib.nullcontext():
            return self._evaluate(*args, **kwargs)

    @contextlib.contextmanager
    def _averaged(self) -> Iterator[None]:
        assert self.optimizer
        self._leave_train_mode()
        with self.optimizer.ema_weights():
            yield

    def _leave_train_mode(self) -> None:
        """The Trainer would do this later, and so move the average in place of the weights."""
        if isinstance(self.optimizer, ScheduleFree):
            self.optimizer.eval()
