"""Chooses the back end that runs a batch."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable

import torch

from fusedopt.backends.native.cpu import load_cpu
from fusedopt.backends.native.cuda import load_cuda
from fusedopt.backends.reference.backend import ReferenceBackend
from fusedopt.backends.triton.support import load_triton
from fusedopt.lang.program import Program
from fusedopt.plan.backend import Backend, UnavailableError
from fusedopt.state.formats import ParamFormat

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
    name: str, device: torch.device, work: tuple[Program, ParamFormat, int] | None = None
) -> Backend:
    """The back end for `device`. Only "auto" ever falls back.

    `work` has the arguments of `Backend.prepare`, which may compile the program.
    """
    reasons, lacks_only_kernels = [], False
    for candidate in PREFERENCES.get(device.type, ()) if name == "auto" else (name,):
        backend = availability(candidate, device)
        try:
            if isinstance(backend, str):
                raise UnavailableError(backend)
            if work:
                backend.prepare(*work)
        except UnavailableError as error:
            reasons.append(f"backend {candidate!r} cannot run on {device}: {error}")
            lacks_only_kernels |= not isinstance(backend, str)
            continue
        if lacks_only_kernels:
            _warn_once(f"fusedopt is using its {candidate} back end: {reasons[0]}")
        return backend
    if name != "auto":
        raise UnavailableError(reasons[0])
    reason = "; ".join(reasons) or f"there are no kernels for {device}"
    _warn_once(f"fusedopt is using its slow reference back end: {reason}")
    return _REFERENCE


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
