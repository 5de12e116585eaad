"""Launches the Triton kernels, and turns generated source into Triton functions."""

from __future__ import annotations

import functools
import hashlib
import linecache
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedopt import devices
from fusedopt.backends.tables.backend import TableBackend
from fusedopt.backends.tables.kernels import PerTensor, Reduce, ReduceLines, SlabPass, StageKernel
from fusedopt.backends.tables.layout import KernelOffsets
from fusedopt.backends.triton import grad_status, kernels, passes, slabs, tiles
from fusedopt.backends.triton.codegen import stage_source
from fusedopt.lang.extents import ELEMENTS, Extent
from fusedopt.lang.program import Program
from fusedopt.plan import operations as ops
from fusedopt.plan.status import STATUS_BYTES, When
from fusedopt.plan.tiles import CHUNK, LANES, TILE_COLUMNS
from fusedopt.plan.workspace import StepContext, Workspace
from fusedopt.state.number_formats import Encoding

# Each thread takes four elements. With eight, Triton moves mixed dtypes through shared memory.
_ELEMENTWISE_THREADS = LANES // 4
_TILE_THREADS = TILE_COLUMNS // 4
_SMALL_THREADS = kernels.THREADS.value
# csrc/cuda/tuning.cuh gives the reasons for these two.
_SLICE_ELEMENTS = 2048
_LONG_LINE_PROGRAMS = 16


def launcher(
    kernel: Any,
    device: torch.device,
    grid: Sequence[int],
    threads: int,
    may_spill: bool,
    **known: Any,
) -> Callable[..., None]:
    """Compile `kernel`, and return a function that takes the arguments that are not `known` yet.

    A kernel's signature must list the unknown arguments first, and its constants, whose names are
    upper case, last. The usual `kernel[grid](...)` would examine every argument on every launch to
    choose a compiled variant. These kernels take only integers of declared types, so their
    constants alone decide the variant, and it is chosen once here.

    By default, ptxas spills a value or two in some kernels to save a few registers. `may_spill`
    marks such a kernel, which is then allowed 128 registers so that it does not spill.
    """
    rest = [known[name] for name in kernel.arg_names if name in known]
    constants = tuple(known[name] for name in kernel.arg_names if name.isupper())
    launch = _compiled(kernel, device, threads, may_spill, constants)[(*grid, 1, 1)[:3]]
    return lambda *addresses: launch(*addresses, *rest)


@functools.cache
def _compiled(
    kernel: Any, device: torch.device, threads: int, may_spill: bool, constants: tuple[Any, ...]
) -> Any:
    if triton.knobs.runtime.interpret:
        return kernel
    options = {"num_warps": threads // (64 if torch.version.hip else 32)}
    if may_spill and not torch.version.hip:
        options["maxnreg"] = 128
    zeros = [0] * (len(kernel.arg_names) - len(constants))
    return kernel.warmup(*zeros, *constants, grid=(1,), enable_fp_fusion=False, **options)


class TritonBackend(TableBackend):
    name = "triton"

    def __init__(self) -> None:
        self._graph_memory = PinnedArena()

    def bind(
        self, device: torch.device, listed: Sequence[ops.Kernel]
    ) -> Callable[[StepContext], None]:
        # Compiling happens here, so a kernel that does not compile fails before any has run.
        with devices.guard(device):
            launches = [_bind(op) for op in listed if not isinstance(op, ops.Upload)]
        uploads = len(launches) < len(listed)

        def launch(step: StepContext) -> None:
            workspace, _, status, found_inf = step.addresses(device)
            with devices.guard(device):
                if uploads:
                    self._upload(step.workspaces[device], device)
                for each in launches:
                    each(workspace, status, found_inf)

        return launch

    def _upload(self, workspace: Workspace, device: torch.device) -> None:
        words = torch.frombuffer(workspace.words, dtype=torch.int64)
        if devices.is_capturing(device):
            words = self._graph_memory.take(len(words)).copy_(words)
        elif device.type != "cpu":
            self._graph_memory.reserve(len(words))
            # torch does not reuse this pinned block until the copy below has run.
            words = pinned_words(len(words)).copy_(words)
        workspace.memory[workspace.origin // 8 :].copy_(words, non_blocking=True)

    def describe(self) -> str:
        return f"Triton {triton.__version__}{', interpreted' * triton.knobs.runtime.interpret}"


def _bind(op: Any) -> Callable[[int, int, int], None]:
    """Compile `op`. Return a function of the addresses of the workspace, status and `found_inf`.

    `known` may have more values than a kernel needs, and `launcher` picks them by argument name.
    """
    if isinstance(op, ops.GradStatus):
        known = dict(statistics_offset=op.statistics.offset, param_count=op.statistics.shape[1])
        known.update(SKIP_NONFINITE=op.skip_nonfinite, READS_FOUND_INF=op.reads_found_inf)
        known.update(controls_offset=op.controls, SKIPS_SPIKES=op.skips_spikes)
        return launcher(grad_status.grad_status, op.device, [1], _SMALL_THREADS, False, **known)
    args = op.args
    known = args._asdict() | {f"{name}_offset": value for name, value in args._asdict().items()}
    launch = (_bind_pass if isinstance(op, SlabPass) else _bind_stage)(op, known)
    if args.when == When.ALWAYS:
        return lambda workspace, *_: launch(workspace, workspace)
    offset = STATUS_BYTES * (args.when == When.SKIPPED)
    return lambda workspace, status, _: launch(workspace, status + offset)


def _bind_pass(op: SlabPass, known: dict[str, Any]) -> Callable[..., None]:
    known["BODY"], known["TAIL"] = _pass_functions(op.program, passes.pass_source(op))
    known.update(SHAPE_COLUMN=op.shape_column, MASTER_KIND=op.args.master)
    known.update(LINE_SUMS=len(passes.line_sums(op)), SUMMED_LINES=op.code.summed_lines.value)
    known.update(ENCODINGS=_encodings(op.program, ELEMENTS, op.args))
    return launcher(
        slabs.slab_pass, op.device, [op.args.chunks], _ELEMENTWISE_THREADS, True, **known
    )


def _bind_stage(op: StageKernel, known: dict[str, Any]) -> Callable[..., None]:
    program, stage, args = op.program, op.program.stages[op.stage], op.args
    if isinstance(op, PerTensor):
        blocks = triton.cdiv(args.rows, _SMALL_THREADS)
        kernel, grid, threads = kernels.per_tensor, [blocks], _SMALL_THREADS
    elif isinstance(op, Reduce):
        kernel, grid, threads = kernels.reduce, [args.rows, stage.sums], _SMALL_THREADS
    elif isinstance(op, ReduceLines):
        blocks = triton.cdiv(args.longest_chunk, _SMALL_THREADS)
        blocks = max(blocks, min(args.longest_chunk, _LONG_LINE_PROGRAMS))
        known.update(column=op.column, slot=op.slot, IS_PEAK=op.is_peak)
        kernel, grid, threads = tiles.reduce_lines, [args.chunks, blocks], _SMALL_THREADS
    elif stage.operands:
        kernel, grid, threads = tiles.elementwise_in_tiles, [args.chunks], _TILE_THREADS
    else:
        length = CHUNK if stage.sums else _SLICE_ELEMENTS
        known.update(SLICE=length, slices=triton.cdiv(args.longest_chunk, length))
        kernel, grid, threads = (
            kernels.elementwise,
            [args.chunks * known["slices"]],
            _ELEMENTWISE_THREADS,
        )
    known["PER_TENSOR"], known["ELEMENTWISE"] = _stage_functions(program, op.stage)
    known.update(ENCODINGS=_encodings(program, stage.extent, args), BLOCK=args.block)
    known.update(MASTER_KIND=args.master, READS=stage.reads, WRITES=stage.writes)
    known.update(SUMS=stage.sums, TERMS=len(stage.terms), PEAKS=stage.peaks)
    known.update(first_sum=stage.first_sum, EARLIER_SUMS=stage.first_sum)
    known.update(INPUTS=len(stage.line_inputs), COEFFICIENTS=len(stage.coefficients))
    known.update(FIRST_OPERAND=stage.first_operand, ROW_OPERANDS=stage.row_operands)
    known.update(ADVANCES_STEP=stage.advances_step, OPTION_COUNT=len(program.options))
    known.update(STATES=len(program.slots[ELEMENTS]) - 2, SCALARS=len(program.scalars))
    known.update(
        SCALAR_WRITES=sum(1 << i for i in stage.scalar_stores), LENGTHS=len(program.lengths)
    )
    is_plain = kernel is kernels.reduce or (
        kernel is kernels.elementwise and stage.extent == ELEMENTS
    )
    return launcher(kernel, op.device, grid, threads, not is_plain, **known)


def _encodings(program: Program, extent: Extent, args: KernelOffsets) -> tuple[int, ...]:
    slots, fp32 = len(program.slots[extent]), Encoding.FP32.value
    if args.state == Encoding.EIGHT_BIT:
        contents = map(program.rule.narrowable.get, program.rule.state)
        state = [Encoding[each.name].value if each else fp32 for each in contents]
    else:
        state = [fp32 if program.fp32_slots >> i & 1 else args.state for i in range(2, slots)]
    if program.transforms and extent == ELEMENTS:
        state[len(program.rule.state) :] = [Encoding.BF16.value]
    return (args.param, args.grad, *state)[:slots]


def pinned_words(count: int) -> Tensor:
    # A tensor that is created in inference mode could not be written outside of that mode.
    with torch.inference_mode(False):
        return torch.empty(count, dtype=torch.int64, device="cpu", pin_memory=True)


class PinnedArena:
    """Host memory for the tables of CUDA graphs.

    A captured copy reads its source again on every replay, so memory that is taken is never reused.
    Pinned memory cannot be allocated during a capture, so ordinary steps set some aside.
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


@functools.cache
def _stage_functions(program: Program, stage: int) -> tuple[Any, Any]:
    stage_id = program.stage_ids[stage]
    scope = _define(stage_source(program, stage), powi=kernels.powi)
    return scope[f"per_tensor_{stage_id}"], scope[f"elementwise_{stage_id}"]


@functools.cache
def _pass_functions(program: Program, source: str) -> tuple[Any, Any]:
    ids = enumerate(program.stage_ids)
    functions = {f"elementwise_{name}": _stage_functions(program, stage)[1] for stage, name in ids}
    scope = _define(source, slabs=slabs, **functions)
    return scope["body"], scope["tail"]


def _define(source: str, **names: Any) -> dict[str, Any]:
    """Run generated source that may use `names`, and return all that it defines."""
    # Triton compiles a function from its source, which `inspect` finds in this cache.
    filename = f"<fusedopt {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    scope = {"triton": triton, "tl": tl, "__name__": __name__, **names}
    exec(compile(source, filename, "exec"), scope)
    return scope
