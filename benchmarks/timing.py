"""The clocks."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

Step = Callable[[], object]

# More than any GPU's clock, so that a pause lasts at least as long as is asked.
_CYCLES_A_SECOND = 3e9


class Timing(NamedTuple):
    """Seconds, for each round."""

    #: From an idle device until the step is done.
    whole: list[float]
    #: Until the call returns.
    host: list[float]
    #: What the step adds to the GPU's queue, if that was timed; else `whole`.
    working: list[float]


def take_turns(
    steps: dict[str, Step], prepare: Step, device: torch.device, rounds: int, queued: bool
) -> dict[str, Timing]:
    """If `queued`, each round takes a second step, to time the GPU alone."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    timings = {name: Timing([], [], []) for name in steps}
    order = random.Random(0)
    for _ in range(1 + rounds):
        # Shuffled, so that none always finds the caches as one other left them.
        for name in order.sample(list(steps), len(steps)):
            whole, host, working = timings[name]
            prepare()
            wait()
            start = time.perf_counter()
            steps[name]()
            host.append(time.perf_counter() - start)
            wait()
            whole.append(time.perf_counter() - start)
            if queued:
                prepare()
            working.append(_behind_a_pause(steps[name], host[-1]) if queued else whole[-1])
    return {name: Timing(*(each[1:] for each in timing)) for name, timing in timings.items()}


def _behind_a_pause(step: Step, host_seconds: float) -> float:
    """The GPU is kept busy while the host queues the step, as by a backward pass."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int(_CYCLES_A_SECOND * (host_seconds + 2e-4)))
    start.record()
    step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3
