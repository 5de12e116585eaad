"""What a step uses besides time: memory, and kernel launches."""

from __future__ import annotations

import itertools
import os
import tracemalloc

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.contender import Step

# torch's profiler would announce each start and stop in the middle of the table.
os.environ.setdefault("KINETO_LOG_LEVEL", "6")


def whole_peak(step: Step, device: torch.device) -> int:
    """The most bytes that tensors and Python's own objects hold, beyond what they held before."""
    python_peak = 0

    def traced_step() -> None:
        nonlocal python_peak
        tracemalloc.start()
        try:
            step()
            python_peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    return tensor_peak(traced_step, device) + python_peak


def tensor_peak(step: Step, device: torch.device) -> int:
    """The most bytes that tensors hold at once, beyond what they held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(
        activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as profiler:
        step()
    assert profiler.profiler is not None
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return int(max(itertools.accumulate(changes, initial=0)))


def launches(step: Step) -> int:
    """The kernels, copies and fills that the step queues on the GPU."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        step()
        torch.cuda.synchronize()
    return sum(event.device_type.name == "CUDA" for event in profiler.events())
