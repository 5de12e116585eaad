"""`python -m fusedopt info`: the back ends on this machine, and why any is missing."""

from __future__ import annotations

import platform
import textwrap
from collections import defaultdict

import torch

import fusedopt
from fusedopt.backends import selection
from fusedopt.backends.native import cache, choice, finder
from fusedopt.backends.native.backend import NativeBackend
from fusedopt.backends.native.cuda import CudaBackend
from fusedopt.backends.triton.support import import_triton
from fusedopt.cli import programs
from fusedopt.step import inputs

_CURES = {
    "cpu": "Mend the cause above, or install fusedopt again with a C++ compiler.",
    "cuda": "Install fusedopt again with a C++ compiler, or use torch 2.10 for its Triton.",
}


def run() -> None:
    print(
        f"fusedopt {fusedopt.__version__}, torch {torch.__version__}, "
        f"Python {platform.python_version()} on {platform.machine()}"
    )
    try:
        inputs.native_reader()
        print("fast snapshot: available")
    except RuntimeError as error:
        print(f"fast snapshot: unavailable, so steps check their tensors in Python: {error}")
    print(f"cache: {cache.folder()}")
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
    """The driver may know why there is no GPU."""
    CudaBackend(torch.device("cuda", 0))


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
            if isinstance(backend, NativeBackend):
                _report_origins(backend.finder.compiler)
            chosen = True


def _report_origins(compiler: finder.Compiler) -> None:
    """Say where the kernels of each optimizer would come from, with its default options."""
    try:
        finder.check_may_compile(compiler)
        otherwise = f"compiled at first use by {compiler.describe()}"
    except finder.CompileError as error:
        otherwise = f"MISSING, because {error}; see `python -m fusedopt build --help`"
    except ValueError as error:
        otherwise = f"an ERROR, because {error}"
    names = defaultdict(list)
    for name, program in programs.by_default().items():
        libraries = choice.Libraries(program, choice.FP32, compiler.target.engine).all
        origins = (finder.origin(library, compiler) for library in libraries)
        names[next(filter(None, origins), otherwise)].append(name)
    for origin, own in names.items():
        text = f"{origin}: {', '.join(own)}"
        print(textwrap.fill(text, 100, initial_indent=" " * 4, subsequent_indent=" " * 6))
