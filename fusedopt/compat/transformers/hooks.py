"""The base of the callbacks through which fusedopt works within a Trainer."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from transformers import TrainerCallback

from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.compat.accelerate import unwrapped


class Hook(TrainerCallback):  # type: ignore[misc]
    """It never holds an optimizer, because a script may give its Trainer another at any time."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    @property
    def optimizer(self) -> FusedOptimizer | None:
        """The Trainer's present optimizer, if that is one of fusedopt's."""
        return unwrapped(self.trainer.optimizer)

    def undo(self) -> None:
        """Take back whatever this has changed in the Trainer or its optimizer."""

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self.undo()

    def callbacks_with(self, *events: str) -> list[Any]:
        """The Trainer's other callbacks that handle one of these events."""
        others = (c for c in self.trainer.callback_handler.callbacks if not isinstance(c, Hook))
        return [callback for callback in others if overrides(callback, TrainerCallback, events)]


def overrides(instance: Any, base: type, names: Iterable[str]) -> bool:
    methods = ((getattr(type(instance), name, None), getattr(base, name, None)) for name in names)
    return any(own is not inherited for own, inherited in methods)
