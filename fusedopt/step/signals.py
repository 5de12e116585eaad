"""Delays Python's signal handlers, so that none of them sees a half-finished write."""

from __future__ import annotations

# The `signal` module wraps these functions to convert their results to enums. That would add half
# to the time of a small step.
import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

#: Ctrl-C, and the signals by which a cluster's scheduler asks a job to save a checkpoint.
_POSTPONED = [s for s in signal.Signals if s.name[3:] in ("INT", "TERM", "HUP", "USR1", "USR2")]

_sigaction = ctypes.PyDLL(None).sigaction
#: Room for a `struct sigaction`, which only the C library looks into.
_Action = ctypes.c_uint64 * 32


def _replace_handler(number: int, handler: Any) -> None:
    """Replace one Python handler by another, and leave the process's own handler as it is.

    Python would overwrite that too, and so remove one that faulthandler has put in front.
    """
    _sigaction(number, None, action := _Action())
    try:
        _signal.signal(number, handler)
    finally:
        _sigaction(number, action, None)


@contextlib.contextmanager
def postponed() -> Iterator[None]:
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
            _replace_handler(number, postpone)
        yield
    finally:
        # If a signal cuts the next loop short, `postpone` stays installed and must pass signals on.
        postponing = False
        for number, handler in handlers.items():
            # Code in the block may have installed a handler of its own.
            if _signal.getsignal(number) is postpone:
                _replace_handler(number, handler)
        # The stack calls every handler, even if an earlier one raises.
        if waiting:
            with contextlib.ExitStack() as stack:
                for number, frame in reversed(waiting.items()):
                    stack.callback(handlers[number], number, frame)
