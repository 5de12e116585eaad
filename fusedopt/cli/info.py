"""`python -m fusedopt info`: the back ends on this machine, and why any is missing."""

from __future__ import annotations

import platform

import torch

import fusedopt
from fusedopt.backends import selection
from fusedopt.backends.native import import_native
from fusedopt.backends.triton.support import import_triton
from fusedopt.plan import snapshot

_CURES = {
    "cpu": "Install fusedopt again with a C++ compiler.",
    "cuda": "Install fusedopt again with nvcc in PATH, or upgrade to torch 2.10 for its Triton.",
}


def run() -> None:
    print(
        f"fusedopt {fusedopt.__version__}, torch {torch.__version__}, "
        f"Python {platform.python_version()} on {platform.machine()}"
    )
    try:
        snapshot.native_reader()
        print("fast snapshot: available")
    except RuntimeError as error:
        print(f"fast snapshot: unavailable, so steps check their tensors in Python: {error}")
    _report(torch.device("cpu"), "cpu")
    for index in range(torch.cuda.device_count()):
        _report(torch.device("cuda", index), f"cuda:{index} ({torch.cuda.get_device_name(index)})")
    if not torch.cuda.device_count():
        print("\nGPU: torch sees none")
        for name, load in (("cuda", _probe_cuda), ("triton", import_triton)):
            try:
                load()
                print(f"  {name:<10} installed")
            except RuntimeError as error:
                print(f"  {name:<10} unavailable: {error}")


def _probe_cuda() -> None:
    """The module has a CUDA runtime of its own, which may know why there is no GPU."""
    import_native("_cuda").probe(0)


def _report(device: torch.device, title: str) -> None:
    print(f"\n{title}")
    chosen = False
    for name in (*selection.PREFERENCES[device.type], "reference"):
        backend = selection.availability(name, device)
        if isinstance(backend, str):
            print(f"  {name:<10} unavailable: {backend}")
        else:
            print(f"  {name:<10} {'available' if chosen else 'chosen'}: {backend.describe()}")
            if name == "reference" and not chosen:
                print(
                    f"  WARNING: no kernels run here, so every step is slow. {_CURES[device.type]}"
                )
            chosen = True
