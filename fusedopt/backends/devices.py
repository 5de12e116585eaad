"""All that fusedopt asks of torch's GPU runtime. ROCm's torch answers to the same names."""

from __future__ import annotations

import contextlib

import torch


def guard(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Make `device` current."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def current_stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream


def is_capturing(device: torch.device) -> bool:
    """Whether the current stream of `device` is being recorded into a CUDA graph."""
    if device.type != "cuda":
        return False
    with guard(device):
        return torch.cuda.is_current_stream_capturing()


def is_host(device: torch.device) -> bool:
    """Whether Python can read the memory of `device` without waiting for it."""
    return device.type == "cpu"
