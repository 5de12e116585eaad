"""The CUDA back end. It has one loader, for the libraries of nvcc and of NVRTC alike."""

from __future__ import annotations

import functools
import zipfile
from collections.abc import Callable
from typing import Any

import torch

from fusedopt import devices
from fusedopt.backends.native import nvrtc
from fusedopt.backends.native.backend import NativeBackend
from fusedopt.backends.native.finder import Compiler, Finder, UnfitError
from fusedopt.backends.native.library import COMMON_KERNELS
from fusedopt.backends.native.module import import_native
from fusedopt.lang.program import Program
from fusedopt.plan.backend import UnavailableError
from fusedopt.plan.workspace import StepContext
from fusedopt.state.formats import ParamFormat


class CudaLibrary:
    """A library that the driver has loaded. Calling it with a name gives that kernel's handle."""

    def __init__(self, engine: Any, device: torch.device, contents: bytes) -> None:
        self._engine, self._device, self._kernels = engine, device, dict[str, int]()
        try:
            with devices.guard(device):
                self.handle: int = engine.load(nvrtc.member(contents, "code"))
        except (ValueError, zipfile.BadZipFile) as error:
            raise UnfitError(str(error)) from None

    def __call__(self, name: str) -> int:
        if name not in self._kernels:
            with devices.guard(self._device):
                self._kernels[name] = self._engine.kernel(self.handle, name)
        return self._kernels[name]


class CudaBackend(NativeBackend):
    """`compiler_for` is given the GPU's architecture. `driver` names the driver's library."""

    name = "cuda"

    def __init__(
        self,
        device: torch.device,
        compiler_for: Callable[[int], Compiler] = nvrtc.Nvrtc,
        driver: str = "libcuda.so.1",
    ) -> None:
        module = import_native()
        try:
            engine = module.CudaEngine(driver, device.index or 0)
            self._architecture = engine.architecture()
        except RuntimeError as error:
            raise UnavailableError(str(error)) from error
        load = functools.partial(CudaLibrary, engine, device)
        super().__init__(device, engine, Finder(compiler_for(self._architecture), load))
        self._has_common_kernels = False

    def prepare(self, program: Program, param_format: ParamFormat, numel: int) -> None:
        super().prepare(program, param_format, numel)
        if not self._has_common_kernels:
            common = self._obtain([COMMON_KERNELS], COMMON_KERNELS)
            assert isinstance(common, CudaLibrary)
            with devices.guard(self._device):
                self._engine.use_common_kernels(common.handle)
            self._has_common_kernels = True

    def run(self, launches: Any, device: torch.device, step: StepContext) -> None:
        with devices.guard(device):
            launches.run(*step.addresses(device), devices.current_stream(device), step.assignments)

    def describe(self) -> str:
        return f"sm_{self._architecture}"


def load_cuda(device: torch.device) -> CudaBackend:
    if device.type != "cuda" or torch.version.hip:
        raise UnavailableError("it takes tensors on NVIDIA GPUs only")
    return CudaBackend(device)
