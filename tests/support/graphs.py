"""CUDA graphs, and the ban on waiting for the GPU."""

import contextlib
import gc

import torch

from tests.support import gpusim
from tests.support.gpusim import runtime


@contextlib.contextmanager
def no_waiting():
    """torch notices most waits. The simulator also counts those for events and whole devices."""
    waits_before = runtime.counts().waits if gpusim.is_active() else None
    try:
        torch.cuda.set_sync_debug_mode("error")
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert waits_before is None or runtime.counts().waits == waits_before, "the host waited"


def capture(action, device="cuda"):
    """Returns a function that replays what `action` would have done."""
    # CUDA refuses to destroy an earlier test's graph during a capture.
    gc.collect()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        action()
    return graph.replay


@contextlib.contextmanager
def on_side_stream(stream=None):
    """Runs the block on another stream, in order with the work before it and after it."""
    main, side = torch.cuda.current_stream(), stream or torch.cuda.Stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        yield
    main.wait_stream(side)
