"""Launches the Triton kernels, and turns generated source into Triton functions."""

from __future__ import annotations

import functools
import linecache
from array import array
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedopt.backends import devices
from fusedopt.backends.interface import Verdict
from fusedopt.backends.table import Frame, Kernels, TableBackend, as_tensor
from fusedopt.backends.triton import kernels
from fusedopt.codegen.triton import stage_source
from fusedopt.lang.tracer import Program

# Four elements a thread. With eight, mixed dtypes are transposed through shared memory.
_SWEEP_THREADS = kernels.LANES.value // 4
# One lane a thread, in the kernels that work on per-tensor values.
_SMALL_THREADS = 128


def launch(kernel: Any, grid: tuple[int, ...], threads: int, *args: Any, **constants: Any) -> None:
    warps = threads // (64 if torch.version.hip else 32)
    kernel[grid](*args, **constants, num_warps=warps, enable_fp_fusion=False)


class TritonBackend(TableBackend):
    name = "triton"

    def __init__(self) -> None:
        super().__init__()
        self._graph_memory = PinnedArena()

    def upload(self, words: array[int], device: torch.device) -> Tensor:
        if device.type == "cpu":
            return as_tensor(words)
        if devices.is_capturing(device):
            pinned = self._graph_memory.take(len(words))
        else:
            self._graph_memory.reserve(len(words))
            # torch does not reuse this block until the copy below has run.
            pinned = pinned_words(len(words))
        return pinned.copy_(as_tensor(words)).to(device, non_blocking=True)

    def bind(self, frame: Frame) -> Kernels:
        return _TritonKernels(frame)

    def judge(
        self, survey: Tensor, found_inf: Tensor | None, skip_nonfinite: bool, verdict: Verdict
    ) -> None:
        args = (survey, survey.shape[1], found_inf, verdict.memory)
        launch(kernels.judge, (1,), _SMALL_THREADS, *args, SKIP_NONFINITE=skip_nonfinite)

    def describe(self) -> str:
        return f"Triton {triton.__version__}{', interpreted' * triton.knobs.runtime.interpret}"


def pinned_words(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.int64, device="cpu", pin_memory=True)


class PinnedArena:
    """Host memory for the tables of CUDA graphs.

    A captured copy reads its source again on every replay, so what is taken is never reused;
    and pinned memory cannot be allocated during a capture, so ordinary steps set it aside.
    """

    _SPARE_TABLES = 8
    _LEAST_WORDS = 1 << 16

    def __init__(self) -> None:
        self._free = torch.empty(0, device="cpu")
        self._taken: list[Tensor] = []

    def reserve(self, count: int) -> None:
        wanted = max(self._SPARE_TABLES * count, self._LEAST_WORDS)
        if len(self._free) < wanted:
            self._free = pinned_words(2 * wanted)

    def take(self, count: int) -> Tensor:
        if len(self._free) < count:
            raise RuntimeError("run one ordinary step before capturing another CUDA graph")
        self._taken.append(self._free[:count])
        self._free = self._free[count:]
        return self._taken[-1]


class _TritonKernels:
    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._table = (frame.table, frame.rows, frame.width)
        self._sums = (frame.sums, 0 if frame.sums is None else frame.sums.shape[1])
        if frame.verdict is None:
            self._verdict = frame.table[frame.rows * frame.width :].view(torch.float32)
        else:
            self._verdict = frame.verdict.memory

    def finish(self, program: Program, stage: int) -> None:
        traced = program.stages[stage]
        launch(
            kernels.finish,
            (triton.cdiv(self._frame.rows, kernels.FINISH_ROWS.value),),
            _SMALL_THREADS,
            *self._table,
            self._frame.coefficients,
            *self._sums,
            self._verdict,
            FINISH=_stage_functions(program, stage)[0],
            ADVANCES_STEP=traced.advances_step,
            OPTION_COUNT=len(program.options),
            SUMS=traced.first_sum,
            STATES=len(program.rule.state),
            SCALARS=len(program.rule.scalars),
            SCALAR_WRITES=sum(1 << slot for slot in traced.scalar_stores),
        )

    def sweep(self, program: Program, stage: int) -> None:
        frame, traced = self._frame, program.stages[stage]
        param, grad, state, master = map(int, frame.format)
        launch(
            kernels.sweep,
            (frame.chunks,),
            _SWEEP_THREADS,
            *self._table,
            frame.chunks,
            frame.coefficients,
            frame.partials,
            self._verdict,
            SWEEP=_stage_functions(program, stage)[1],
            READS=traced.reads,
            WRITES=traced.writes,
            COEFFICIENTS=len(traced.coefficients),
            TERMS=len(traced.terms),
            ENCODINGS=(param, grad, *[state] * len(program.rule.state)),
            MASTER_KIND=master,
        )

    def fold(self, first_sum: int, count: int) -> None:
        frame = self._frame
        args = (*self._table, frame.chunks, frame.partials, *self._sums, first_sum, self._verdict)
        launch(kernels.fold, (frame.rows, count), _SMALL_THREADS, *args)


@functools.cache
def _stage_functions(program: Program, stage: int) -> tuple[Any, Any]:
    stage_id, source = program.stage_ids[stage], stage_source(program, stage)
    # Triton compiles a function from its source, which `inspect` finds in this cache.
    filename = f"<fusedopt {stage_id}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    scope = {"triton": triton, "tl": tl, "powi": kernels.powi, "__name__": __name__}
    exec(compile(source, filename, "exec"), scope)
    return scope[f"finish_{stage_id}"], scope[f"sweep_{stage_id}"]
