"""CUDA graphs and the ban on waiting: real on a GPU, and imitated over the shim."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fusedopt.backends import devices
from tests.support import shim


def treat_cpu_as_gpu(monkeypatch):
    monkeypatch.setattr(devices, "is_host", lambda device: False)
    monkeypatch.setattr(devices, "is_capturing", lambda device: shim.load().controls.capturing)


class _NoReading(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default, "the host read a tensor"
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def no_waiting(target):
    if target.device == "cpu":
        with _NoReading():
            yield
        return
    try:
        torch.cuda.set_sync_debug_mode("error")
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class _ShimGraph(_NoReading):
    """Records the shim's launches and torch's operations in one sequence, at fixed addresses."""

    def __init__(self):
        super().__init__()
        self._shim = shim.load()
        self._seen = self._shim.controls.captured
        self._nodes, self._memory = [], []

    def _take_launches(self):
        for index in range(self._seen, self._shim.controls.captured):
            self._nodes.append(lambda index=index: self._shim.replay(index))
        self._seen = self._shim.controls.captured

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self._take_launches()
        kwargs = kwargs or {}
        if func._schema.is_mutable:
            self._nodes.append(lambda: func(*args, **kwargs))
            return args[0]
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self._memory.append(result)
        if isinstance(result, torch.Tensor) and not (func.is_view or "empty" in func.__name__):
            self._nodes.append(lambda: result.copy_(func(*args, **kwargs)))
        return result

    def replay(self):
        with torch.no_grad():
            for node in self._nodes:
                node()


def capture(target, action):
    """Returns a function that replays what `action` would have done."""
    if target.device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            action()
        return graph.replay
    graph, controls = _ShimGraph(), shim.load().controls
    controls.capturing = True
    try:
        with graph:
            action()
    finally:
        controls.capturing = False
        graph._take_launches()
    return graph.replay
