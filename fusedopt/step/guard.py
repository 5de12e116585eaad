"""Keeps an optimizer consistent when several threads use it, or when its work is interrupted."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from fusedopt.step import signals


class Guard:
    """An optimizer's lock, and its record of whether a write was left unfinished.

    Hold `lock` to step, save or load. Make changes that belong together inside one `writing` block.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        #: The work that has begun to write and has not ended, such as "a step".
        self.unfinished: str | None = None
        #: Whether the parameters hold their averages, within `ema_weights`.
        self.holds_averages = False

    def is_held(self) -> bool:
        """Whether this thread holds the lock."""
        return bool(self.lock._is_owned())  # type: ignore[attr-defined]

    def check(self) -> None:
        if self.unfinished:
            raise RuntimeError(
                f"the optimizer is damaged: {self.unfinished} stopped halfway, so only some of its "
                "tensors are up to date. Load a checkpoint into the model and the optimizer"
            )

    @contextlib.contextmanager
    def writing(self, work: str) -> Iterator[None]:
        """Ctrl-C waits for the end of the block. Any exception leaves the optimizer damaged.

        To stay unfinished after the block, call `leave_unfinished` in it, with another name.
        """
        with signals.postponed():
            self.unfinished = work
            yield
            if self.unfinished == work:
                self.unfinished = None

    def leave_unfinished(self, work: str) -> None:
        self.unfinished = work
