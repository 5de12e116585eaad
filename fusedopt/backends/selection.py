"""Which back end runs a batch."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable

import torch

from fusedopt.backends.eager.engine import ReferenceBackend
from fusedopt.backends.interface import Backend, Batch, UnavailableError
from fusedopt.backends.native import load_cpu, load_cuda
from fusedopt.backends.triton.support import load_triton

LOADERS: dict[str, Callable[[torch.device], Backend]] = {
    "cuda": load_cuda,
    "triton": load_triton,
    "cpu": load_cpu,
    "reference": lambda device: ReferenceBackend(),
}

#: What "auto" tries on each kind of device, before the reference.
PREFERENCES = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}


@functools.cache
def availability(name: str, device: torch.device) -> Backend | str:
    """The back end, or the reason why it cannot run on `device`."""
    try:
        return LOADERS[name](device)
    except UnavailableError as error:
        return str(error)


def select(name: str, device: torch.device, batch: Batch | None = None) -> Backend:
    """The back end for `device`, or for one batch on it. Only "auto" ever falls back."""
    reasons = []
    for candidate in PREFERENCES.get(device.type, ()) if name == "auto" else (name,):
        backend = availability(candidate, device)
        try:
            if isinstance(backend, str):
                raise UnavailableError(backend)
            if batch is not None:
                backend.check(batch)
            return backend
        except UnavailableError as error:
            reasons.append(f"backend {candidate!r} cannot run on {device}: {error}")
    if name != "auto":
        raise UnavailableError(reasons[0])
    _warn_of_reference("; ".join(reasons) or f"there are no kernels for {device}")
    return ReferenceBackend()


@functools.cache
def _warn_of_reference(reason: str) -> None:
    warnings.warn(f"fusedopt is using its slow reference back end: {reason}", stacklevel=2)
