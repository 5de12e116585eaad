"""Keeps an optimizer consistent when several threads use it, or when its work is interrupted."""

from __future__ import annotations

# The `signal` module wraps these functions to convert their results to enums. That would add half
# to the time of a small step.
import _signal  # type: ignore[import-not-found]
import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

#: Ctrl-C, and the signals by which a cluster's scheduler asks a job to save a checkpoint.
_POSTPONED = [s for s in signal.Signals if s.name[3:] in ("INT", "TERM", "HUP", "USR1", "USR2")]


class Guard:
    """An optimizer's lock, and its record of whether a write was left unfinished.

    Hold `lock` to step, save or load. Make changes that belong together inside one `writing` block.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        #: The work that has begun to write and has not ended, such as "a step".
        self.unfinished: str | None = None

    def check(self) -> None:
        if self.unfinished:
            raise RuntimeError(
                f"the optimizer is damaged: {self.unfinished} stopped halfway, so only some of its "
                "tensors are up to date. Load a checkpoint into the model and the optimizer"
            )

    @contextlib.contextmanager
    def writing(self, work: str) -> Iterator[None]:
        """Ctrl-C waits for the end of the block. Any exception leaves the optimizer damaged."""
        with _signals_postponed():
            self.unfinished = work
            yield
            self.unfinished = None

    @contextlib.contextmanager
    def part_of(self, work: str) -> Iterator[None]:
        """Postpone signals during one part of a longer write, such as a bucket during backward.

        After this block, the optimizer counts as damaged until a `writing` block has ended.
        """
        with _signals_postponed():
            yield
            self.unfinished = work


@contextlib.contextmanager
def _signals_postponed() -> Iterator[None]:
    """Delay Python's handlers of the `_POSTPONED` signals until the block has ended."""
    # Python runs handlers in the main thread only, so other threads are never interrupted.
    is_main = threading.current_thread() is threading.main_thread()
    numbers = _POSTPONED if is_main else ()
    handlers: dict[int, Any] = {n: h for n in numbers if callable(h := _signal.getsignal(n))}
    waiting: dict[int, FrameType | None] = {}
    postponing = True

    def postpone(number: int, frame: FrameType | None) -> None:
        # The second Ctrl-C goes through, so that work which hangs can still be stopped.
        is_second_ctrl_c = number == signal.SIGINT and number in waiting
        if postponing and not is_second_ctrl_c:
            waiting[number] = frame
        else:
            waiting.pop(number, None)
            handlers[number](number, frame)

    try:
        for number in handlers:
            _signal.signal(number, postpone)
        yield
    finally:
        # If a signal cuts the next loop short, `postpone` stays installed and must pass signals on.
        postponing = False
        for number, handler in handlers.items():
            _signal.signal(number, handler)
        # The stack calls every handler, even if an earlier one raises.
        if waiting:
            with contextlib.ExitStack() as stack:
                for number, frame in reversed(waiting.items()):
                    stack.callback(handlers[number], number, frame)
