"""All that fusedopt asks of torch's GPU runtime. ROCm's torch answers to the same names."""

from __future__ import annotations

import contextlib

import torch

_UNGUARDED = contextlib.nullcontext()


def guard(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Make `device` current."""
    if device.type != "cuda" or device.index == torch.cuda.current_device():
        return _UNGUARDED
    return torch.cuda.device(device)


def current_stream(device: torch.device) -> int:
    # As Triton asks for it. Building a `Stream` takes longer than a launch.
    return torch._C._cuda_getCurrentRawStream(device.index or 0)


def is_capturing(device: torch.device) -> bool:
    """Whether the current stream of `device` is being recorded into a CUDA graph."""
    if device.type != "cuda":
        return False
    with guard(device):
        return torch.cuda.is_current_stream_capturing()


def is_host(device: torch.device) -> bool:
    """Whether Python can read the memory of `device` without waiting for it."""
    return device.type == "cpu"
