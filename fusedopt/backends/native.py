"""The back ends in csrc/: the CPU engine and the CUDA kernels."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
from abc import abstractmethod
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

from fusedopt.backends import devices, operations as ops, table
from fusedopt.backends.interface import Backend, Step, UnavailableError
from fusedopt.lang.gradients import GradStatistics
from fusedopt.lang.program import Program
from fusedopt.lang.tracer import trace
from fusedopt.state.slots import Storage


class NativeBackend(Backend):
    """Drives an `Engine` of csrc/core/bindings.h."""

    launches_at_once = True

    def __init__(self, module: ModuleType, engine: Any) -> None:
        self._module, self._engine = module, engine
        self._stages = {stage_id: index for index, stage_id in enumerate(engine.stage_ids)}

    @abstractmethod
    def run(self, launches: Any, device: torch.device, step: Step) -> None:
        """Make the native call, on the stream or the number of threads that is current now."""

    def check(self, program: Program, storage: Storage) -> None:
        super().check(program, storage)
        is_built_in = trace(program.rule).stage_ids[-1] in self._stages
        if is_built_in and program.stage_ids[-1] not in self._stages:
            raise UnavailableError(
                f"it has no kernels for track_norms with the rule {program.rule.name!r}, which "
                "runs on Triton"
            )
        for needed in (program, trace(GradStatistics())):
            if needed.stage_ids[-1] in self._stages:
                continue
            if (
                type(needed.rule).__module__.startswith("fusedopt.")
                and needed.rule in type(needed.rule)().variants()
            ):
                raise UnavailableError(
                    f"it was not compiled from this version of the rule {needed.rule.name!r}; "
                    "install fusedopt again, or in a clone run `make generate build`"
                )
            raise UnavailableError(
                f"it holds only the built-in rules, and not {needed.rule.variant_name!r}. Such a "
                "rule runs as Triton kernels on a GPU, and as the reference on a CPU; pass "
                'backend="reference" to say that you expect this'
            )

    def bind(self, device: torch.device, kernels: Sequence[ops.Kernel]) -> Callable[[Step], None]:
        launches = self._module.Launches(self._engine)
        for kernel in kernels:
            self._append(launches, kernel)
        return functools.partial(self.run, launches, device)

    def _append(self, launches: Any, kernel: ops.Kernel) -> None:
        match kernel:
            case ops.Upload(words=words):
                launches.upload(words)
            case ops.Prologue(program=program, stage=stage, frame=frame):
                launches.prologue(frame, self._stages[program.stage_ids[stage]])
            case ops.Sweep(program=program, stage=stage, frame=frame):
                launches.sweep(frame, self._stages[program.stage_ids[stage]])
            case ops.Fold(program=program, stage=stage, frame=frame):
                traced = program.stages[stage]
                launches.fold(frame, traced.first_sum, traced.sums, traced.peaks)
            case ops.FoldLines(frame=frame, column=column, slot=slot):
                launches.fold_lines(frame, column, slot, kernel.is_peak)
            case ops.SlabPass(program=program, code=code, frame=frame):
                last_stage = self._stages[program.stage_ids[-1]]
                place = (
                    (kernel.offset - frame.table) // 8,
                    len(code.body),
                    len(code.tail),
                    code.buffers,
                )
                launches.slab_pass(
                    frame, last_stage, *place, kernel.shape_column, code.summed_lines
                )
            case ops.GradStatus(statistics=sums, controls=controls):
                launches.grad_status(sums.offset, sums.shape[1], kernel.skip_nonfinite, controls)


class CpuBackend(NativeBackend):
    name = "cpu"

    def __init__(self, module: ModuleType, instruction_set: str | None = None) -> None:
        engines = dict(module.engines())
        self._instruction_set = instruction_set or next(iter(engines))
        if self._instruction_set not in engines:
            raise UnavailableError(
                f"FUSEDOPT_CPU_ISA is {instruction_set!r}, but this CPU runs {', '.join(engines)}"
            )
        super().__init__(module, engines[self._instruction_set])

    def run(self, launches: Any, device: torch.device, step: Step) -> None:
        launches.run(*step.addresses(device), torch.get_num_threads())

    def describe(self) -> str:
        return f"{self._instruction_set}, {torch.get_num_threads()} threads"


class CudaBackend(NativeBackend):
    name = "cuda"

    def __init__(self, module: ModuleType, device: torch.device) -> None:
        super().__init__(module, module.engine)
        try:
            with devices.guard(device):
                self._architecture = module.probe(device.index or 0)
        except RuntimeError as error:
            raise UnavailableError(str(error)) from error

    def run(self, launches: Any, device: torch.device, step: Step) -> None:
        with devices.guard(device):
            target = self._module.Target(device.index or 0, devices.current_stream(device))
            launches.run(*step.addresses(device), target)

    def describe(self) -> str:
        return f"sm_{self._architecture} code, CUDA {self._module.toolkit}"


def import_native(name: str) -> ModuleType:
    """Import a compiled module. Raises `UnavailableError` if it is missing, broken or stale."""
    if importlib.util.find_spec(f"fusedopt.{name}") is None:
        tool = "nvcc 12.1 or newer" if name == "_cuda" else "a C++ compiler"
        raise UnavailableError(
            f"fusedopt.{name} was not built; install fusedopt again with {tool} in PATH"
        )
    try:
        module = importlib.import_module(f"fusedopt.{name}")
        if getattr(module, "layout_digest", None) != table.DIGEST:
            raise ImportError("it was built for another layout of the tables")
    except ImportError as error:
        raise UnavailableError(
            f"fusedopt.{name} does not load ({error}); build fusedopt again on this machine"
        ) from error
    return module


def load_cpu(device: torch.device) -> CpuBackend:
    if device.type != "cpu":
        raise UnavailableError("it takes CPU tensors only")
    return CpuBackend(import_native("_cpu"), os.environ.get("FUSEDOPT_CPU_ISA"))


def load_cuda(device: torch.device) -> CudaBackend:
    if device.type != "cuda" or torch.version.hip:
        raise UnavailableError("it takes tensors on NVIDIA GPUs only")
    return CudaBackend(import_native("_cuda"), device)
