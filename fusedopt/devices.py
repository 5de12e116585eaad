"""Every call that fusedopt makes to torch's GPU runtime. On ROCm, `torch.cuda` works alike."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch

from fusedopt._torch import dense_parts, raw_stream

_UNGUARDED = contextlib.nullcontext()


@functools.cache
def _type_of(device: torch.device) -> str:
    """Cache `device.type`, which builds a new string each time, at a cost that small steps show."""
    return device.type


def guard(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """A context in which `device` is the current one."""
    if _type_of(device) != "cuda" or device.index == torch.cuda.current_device():
        return _UNGUARDED
    return torch.cuda.device(device)


def current_stream(device: torch.device) -> int:
    """The handle of the stream on which kernels would run now. The CPU has only stream 0."""
    return raw_stream(device.index or 0) if _type_of(device) == "cuda" else 0


def stream_of(device: torch.device) -> Any:
    """torch's object for the current stream of `device`, or None if the device has no streams."""
    return torch.cuda.current_stream(device) if _type_of(device) == "cuda" else None


def wait_for(stream: Any) -> None:
    """Have the current stream wait for all work on a result of `stream_of`. The host goes on."""
    if stream is not None and stream != (current := torch.cuda.current_stream(stream.device)):
        current.wait_stream(stream)


def finish(stream: Any) -> None:
    """Have the host wait for all work on a result of `stream_of`."""
    if stream is not None:
        stream.synchronize()


def keep_until_read(tensor: torch.Tensor) -> None:
    """Call this before freeing a tensor that work on the current stream has yet to read.

    Otherwise torch gives its memory at once to the stream that allocated it, which may be another.
    """
    if (stream := stream_of(tensor.device)) is not None:
        for part in dense_parts(tensor):
            part.record_stream(stream)


def is_capturing(device: torch.device) -> bool:
    """Whether the current stream of `device` is being recorded into a CUDA graph."""
    if _type_of(device) != "cuda":
        return False
    with guard(device):
        return torch.cuda.is_current_stream_capturing()


def is_host(device: torch.device) -> bool:
    """Whether Python can read the memory of `device` without waiting for it."""
    return _type_of(device) == "cpu"


class Transfer:
    """A copy of a tensor on its way to the host. Starting it does not wait for the device."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copied = torch.cuda.Event() if _type_of(tensor.device) == "cuda" else None
        self._copy = tensor.to("cpu", non_blocking=self._copied is not None, copy=True)
        if self._copied is not None:
            self._copied.record(torch.cuda.current_stream(tensor.device))

    def has_arrived(self) -> bool:
        return self._copied is None or bool(self._copied.query())

    def read(self) -> Any:
        """Wait for this copy alone, and return it as Python numbers."""
        if self._copied is not None:
            self._copied.synchronize()
        return self._copy.tolist()
