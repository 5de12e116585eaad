"""Every way of running a step that must equal the reference."""

import functools
import importlib.util
import os
import pkgutil
from dataclasses import dataclass

import pytest
import torch

from fusedopt.backends import selection
from fusedopt.backends.native.cpu import CpuBackend
from fusedopt.backends.native.cuda import CudaBackend
from fusedopt.backends.native.module import import_native
from fusedopt.backends.native.nvrtc import Nvrtc
from tests.support import shim
from tests.support.environment import require
from tests.support.gpusim import kernels
from tests.support.nvcc import Nvcc

INSTRUCTION_SETS = ("avx512", "avx2", "portable")


class OnlyNvrtc(Nvrtc):
    """Its back end finds none of the libraries that nvcc has shipped."""

    def __init__(self, architecture):
        super().__init__(architecture)
        self.shipped_target = self.target


def _pinned(load, is_specialised, device):
    """A back end that takes one sort of library, whatever the step's size and the cache hold."""
    backend = load(device)

    def best_of(libraries, is_large):
        if is_specialised:
            return backend._obtain([libraries.specialised], libraries.specialised)
        return backend._obtain([libraries.full, libraries.general], libraries.general)

    backend._best_of = best_of
    return backend


_LOADERS = {
    **{isa: lambda device, isa=isa: CpuBackend(isa) for isa in INSTRUCTION_SETS},
    "shim": shim.backend,
    "nvcc": lambda device: kernels.interpreted(CudaBackend(device, Nvcc)),
    "nvrtc": lambda device: kernels.interpreted(CudaBackend(device, OnlyNvrtc)),
}
for _name, _load in _LOADERS.items():
    selection.LOADERS[_name] = functools.partial(_pinned, _load, False)
    selection.LOADERS[f"{_name}-specialised"] = functools.partial(_pinned, _load, True)
selection.LOADERS["cuda-specialised"] = functools.partial(_pinned, selection.LOADERS["cuda"], True)


def optimizer_class(name):
    return pkgutil.resolve_name(f"fusedopt.{name}")


@dataclass(frozen=True)
class Target:
    id: str
    backend: str
    device: str = "cpu"

    @property
    def slow(self):
        """The interpreter takes milliseconds for each thousand elements."""
        return self.id == "triton-interpreter"

    @property
    def on_gpu(self):
        return self.device.startswith("cuda")

    def specialised(self):
        return Target(f"{self.id}-specialised", f"{self.backend}-specialised", self.device)

    def optimizer(self, name, params, **kwargs):
        return optimizer_class(name)(params, backend=self.backend, **kwargs)

    def parameter(self, values):
        return torch.nn.Parameter(values.to(self.device, copy=True))

    def activate(self, monkeypatch):
        """Skip if this machine cannot run it. conftest.py has looked for a GPU already."""
        if self.backend == "cuda" and torch.version.hip:
            pytest.skip("the CUDA kernels need an NVIDIA GPU")
        if self.backend == "triton":
            require(importlib.util.find_spec("triton"), "triton is not installed")
            if self.slow != (os.environ.get("TRITON_INTERPRET") == "1"):
                pytest.skip("one process runs Triton either interpreted or compiled")
            if self.slow:
                _patch_triton_once_a_launch(monkeypatch)
        if (engine := self.backend.removesuffix("-specialised")) == "shim":
            shim.controls().reversed = "reversed" in self.id
        if engine in INSTRUCTION_SETS and engine not in import_native().instruction_sets():
            pytest.skip(f"this CPU lacks {engine}")
        return self


def _patch_triton_once_a_launch(monkeypatch):
    """The interpreter patches its whole language again on every call of a device function.

    That changes nothing after the first time, and takes half of an interpreted test's time.
    """
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        # What is patched depends on the name under which the function's module sees the language.
        if (names := ("tl" in function.__globals__, "core" in function.__globals__)) not in patched:
            patched.add(names)
            return patch(function)

    def launch_anew(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_anew)


REFERENCE = Target("reference", "reference")
CPU = Target("cpu", "cpu")
SHIM = Target("shim", "shim")
INTERPRETER = Target("triton-interpreter", "triton")
GPU_CUDA, GPU_TRITON = GPUS = [Target(f"gpu-{name}", name, "cuda") for name in ("cuda", "triton")]
#: On the simulated GPU, the CUDA back end runs the shim's kernels. These run a compiler's PTX.
GPU_NVCC, GPU_NVRTC = (Target(f"gpu-{name}", name, "cuda") for name in ("nvcc", "nvrtc"))

#: The columns of the parity table.
ENGINES = [
    *(Target(f"cpu-{isa}", isa) for isa in INSTRUCTION_SETS),
    SHIM,
    Target("shim-reversed", "shim"),
    INTERPRETER,
    *GPUS,
]

#: One of each kind, for behaviour that does not depend on the width or order of a loop.
BACKENDS = [REFERENCE, CPU, SHIM, INTERPRETER, *GPUS]
