"""Chooses the back end that runs a batch."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable

import torch

from fusedopt.backends.interface import Backend, UnavailableError
from fusedopt.backends.native import load_cpu, load_cuda
from fusedopt.backends.reference.engine import ReferenceBackend
from fusedopt.backends.triton.support import load_triton
from fusedopt.lang.program import Program
from fusedopt.state.slots import Storage

_REFERENCE = ReferenceBackend()

LOADERS: dict[str, Callable[[torch.device], Backend]] = {
    "cuda": load_cuda,
    "triton": load_triton,
    "cpu": load_cpu,
    "reference": lambda device: _REFERENCE,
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


def select(
    name: str, device: torch.device, program: Program | None = None, storage: Storage | None = None
) -> Backend:
    """The back end for `device`, and for `program` if one is given. Only "auto" ever falls back."""
    reasons = []
    for candidate in PREFERENCES.get(device.type, ()) if name == "auto" else (name,):
        backend = availability(candidate, device)
        try:
            if isinstance(backend, str):
                raise UnavailableError(backend)
            if program and storage:
                backend.check(program, storage)
            return backend
        except UnavailableError as error:
            reasons.append(f"backend {candidate!r} cannot run on {device}: {error}")
    if name != "auto":
        raise UnavailableError(reasons[0])
    _warn_of_reference("; ".join(reasons) or f"there are no kernels for {device}")
    return _REFERENCE


@functools.cache
def _warn_of_reference(reason: str) -> None:
    warnings.warn(f"fusedopt is using its slow reference back end: {reason}", stacklevel=2)
