"""The back ends in csrc/: the CPU engine and the CUDA kernels."""

from __future__ import annotations

import importlib
import importlib.util
import os
from abc import abstractmethod
from array import array
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedopt.backends import devices
from fusedopt.backends.interface import Batch, UnavailableError, Verdict
from fusedopt.backends.table import Frame, Kernels, TableBackend, as_tensor
from fusedopt.lang.survey import Survey
from fusedopt.lang.tracer import Program, trace


class NativeBackend(TableBackend):
    """Drives an `Engine` of csrc/core/bindings.h."""

    def __init__(self, module: ModuleType, engine: Any) -> None:
        super().__init__()
        self._module = module
        self._engine = engine
        self._stages = {stage_id: index for index, stage_id in enumerate(engine.stage_ids)}

    @abstractmethod
    def target(self, device: torch.device) -> Any:
        """Where the next kernels run. Asked anew on every step."""

    def check(self, batch: Batch) -> None:
        super().check(batch)
        for program in (batch.program, trace(Survey())):
            if program.stage_ids[0] not in self._stages:
                raise UnavailableError(
                    f"it was not compiled from this version of the rule {program.rule.name!r}; "
                    "after changing a rule, run `make generate` and build again"
                )

    def bind(self, frame: Frame) -> Kernels:
        table, sums, verdict = frame.table.data_ptr(), frame.sums, frame.verdict
        blank_verdict = table + 8 * frame.rows * frame.width
        native_frame = self._module.Frame(
            table,
            frame.rows,
            frame.width,
            frame.chunks,
            *frame.format,
            frame.coefficients.data_ptr(),
            frame.partials.data_ptr(),
            *((0, 0) if sums is None else (sums.data_ptr(), sums.shape[1])),
            blank_verdict if verdict is None else verdict.memory.data_ptr(),
        )
        target = self.target(frame.table.device)
        return _NativeKernels(self._engine, self._stages, native_frame, target)

    def judge(
        self, survey: Tensor, found_inf: Tensor | None, skip_nonfinite: bool, verdict: Verdict
    ) -> None:
        self._engine.judge(
            survey.data_ptr(),
            survey.shape[1],
            0 if found_inf is None else found_inf.data_ptr(),
            skip_nonfinite,
            verdict.memory.data_ptr(),
            self.target(survey.device),
        )


class _NativeKernels(NamedTuple):
    engine: Any
    stages: dict[str, int]
    frame: Any
    target: Any

    def finish(self, program: Program, stage: int) -> None:
        self.engine.finish(self.stages[program.stage_ids[stage]], self.frame, self.target)

    def sweep(self, program: Program, stage: int) -> None:
        self.engine.sweep(self.stages[program.stage_ids[stage]], self.frame, self.target)

    def fold(self, first_sum: int, count: int) -> None:
        self.engine.fold(self.frame, first_sum, count, self.target)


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

    def target(self, device: torch.device) -> int:
        return torch.get_num_threads()

    def upload(self, words: array[int], device: torch.device) -> Tensor:
        return as_tensor(words)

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

    def target(self, device: torch.device) -> Any:
        return self._module.Target(device.index or 0, devices.current_stream(device))

    def upload(self, words: array[int], device: torch.device) -> Tensor:
        table = torch.empty(len(words), dtype=torch.int64, device=device)
        self._module.upload(*words.buffer_info(), table.data_ptr(), self.target(device))
        return table

    def describe(self) -> str:
        return f"sm_{self._architecture} code, CUDA {self._module.toolkit}"


def import_native(name: str) -> ModuleType:
    if importlib.util.find_spec(f"fusedopt.{name}") is None:
        raise UnavailableError(f"this installation was built without fusedopt.{name}")
    try:
        return importlib.import_module(f"fusedopt.{name}")
    except ImportError as error:
        raise UnavailableError(f"fusedopt.{name} does not load: {error}") from error


def load_cpu(device: torch.device) -> CpuBackend:
    if device.type != "cpu":
        raise UnavailableError("it takes CPU tensors only")
    return CpuBackend(import_native("_cpu"), os.environ.get("FUSEDOPT_CPU_ISA"))


def load_cuda(device: torch.device) -> CudaBackend:
    if device.type != "cuda" or torch.version.hip:
        raise UnavailableError("it takes tensors on NVIDIA GPUs only")
    return CudaBackend(import_native("_cuda"), device)
