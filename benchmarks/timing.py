"""The clocks."""

from __future__ import annotations

import random
import statistics
import time
from typing import NamedTuple

import torch

from benchmarks.contender import Failures, Step, wait_for

# More than any GPU's clock, so that a pause lasts at least as long as is asked.
_CYCLES_A_SECOND = 3e9

# A peer that is far behind needs few rounds to show it, and would take most of the run's time. It
# stops when it has had this many rounds, has used this many seconds, and is this many times slower.
_ENOUGH_ROUNDS, _ENOUGH_SECONDS, _FAR_BEHIND = 3, 0.5, 2


class Timing(NamedTuple):
    """Seconds, for each round."""

    #: From an idle device until the step is done.
    whole: list[float]
    #: Until the call returns.
    host: list[float]
    #: What the step adds to the GPU's queue, if that was timed; else `whole`.
    working: list[float]


def take_turns(
    steps: dict[str, Step],
    prepare: Step,
    device: torch.device,
    rounds: int,
    queued: bool,
    failures: Failures,
) -> dict[str, Timing]:
    """If `queued`, each round takes a second step, to time the GPU alone.

    The first step is the baseline. A step that raises is noted in `failures`, and has no timing.
    """
    timings = {name: Timing([], [], []) for name in steps}
    baseline, order = next(iter(timings.values())), random.Random(0)
    for round_number in range(1 + rounds):
        # Round 0 only warms up. It may compile, and a pause as long as that would be wasted.
        paused = queued and round_number > 0
        playing = [name for name, timing in timings.items() if not has_lost(timing, baseline)]
        # Shuffled, so that none always finds the caches as one other left them.
        for name in order.sample(playing, len(playing)):
            whole, host, working = timings[name]
            with failures.noted(name):
                prepare()
                wait_for(device)
                start = time.perf_counter()
                steps[name]()
                host.append(time.perf_counter() - start)
                wait_for(device)
                whole.append(time.perf_counter() - start)
                if paused:
                    prepare()
                working.append(_behind_a_pause(steps[name], host[-1]) if paused else whole[-1])
            if name in failures.reasons:
                del timings[name]
    return {name: Timing(*(each[1:] for each in timing)) for name, timing in timings.items()}


def has_lost(timing: Timing, baseline: Timing) -> bool:
    """Whether more rounds would only confirm that this step is far slower than the baseline."""
    times = timing.working[1:]
    return (
        len(times) >= _ENOUGH_ROUNDS
        and sum(timing.whole[1:]) > _ENOUGH_SECONDS
        and ratio(times, baseline.working[1:]) > _FAR_BEHIND
    )


def ratio(these: list[float], those: list[float]) -> float:
    """The median of the ratios in the rounds that both took part in."""
    return statistics.median(a / b for a, b in zip(these, those, strict=False))


def _behind_a_pause(step: Step, host_seconds: float) -> float:
    """The GPU is kept busy while the host queues the step, as by a backward pass."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int(_CYCLES_A_SECOND * (host_seconds + 2e-4)))
    start.record()
    step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3
