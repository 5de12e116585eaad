"""Turns the schedule of a program into the kernels that run it on one batch."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Iterator, Sequence

from fusedopt.backends.tables.builder import SLABS, TILES, Tables
from fusedopt.backends.tables.kernels import Elementwise, PerTensor, Reduce, ReduceLines, SlabPass
from fusedopt.backends.tables.layout import KernelOffsets, Opcode, SlabInstruction, kernel_format
from fusedopt.backends.tables.passes import Instruction, Pass
from fusedopt.backends.tables.schedule import reduced_sweeps, runs_on_slabs, schedule
from fusedopt.backends.tables.slab_builder import SlabTables
from fusedopt.lang.extents import ELEMENTS, Extent
from fusedopt.lang.program import Program, Stage
from fusedopt.plan import operations as ops
from fusedopt.plan.status import When
from fusedopt.plan.workspace import WorkspaceView


class Kernels:
    """Builds the kernels that run `program` on one batch's tables.

    `program` is the batch's own rule, or one that only measures its tensors, such as the gradient
    statistics.

    `statistics` are the batch's gradient statistics, if the step has computed them by now.
    """

    def __init__(
        self,
        batch: str,
        tables: Tables,
        program: Program,
        sums: WorkspaceView,
        when: When,
        statistics: WorkspaceView | None,
    ) -> None:
        key, reserve = tables.key, tables.workspace.reserve
        self._tables, self._program = tables, program
        self._common = key.backend, key.device, batch, program, kernel_format(key.format)
        self._slabbing = key.slabbing if program.lines else None
        self._schedule = schedule(program, self._slabbing, reduced_sweeps(program, key.sharding))

        # A slab pass runs several stages at once, so each stage needs its own coefficients.
        sizes = [4 * len(stage.coefficients) * len(tables.infos) for stage in program.stages]
        *self._coefficient_offsets, size = itertools.accumulate(sizes, initial=0)
        # A stage's reduction follows it at once, so all stages can use one array for partial
        # results.
        swept = (stage for stage in program.stages if not runs_on_slabs(stage, self._slabbing))
        partials = max((s.sums * tables.by_label[_walked(s)].chunks for s in swept), default=0)
        rest = 8 * tables.options, reserve(size), reserve(4 * partials), sums.offset
        # The values of lines have `Encoding.FP32` and `Master.NONE`, which are both 0.
        of_elements = *kernel_format(key.format), key.format.block
        formats = dict.fromkeys((ELEMENTS, TILES, SLABS), of_elements)
        last = sums.shape[1], statistics.offset if statistics else 0, when.value
        self._all_args = {
            label: KernelOffsets._make(
                (8 * start, *shape, *formats.get(label, [0] * 5), *rest, *last)
            )
            for label, (start, *shape) in tables.by_label.items()
        }

    def of_sweeps(self, sweeps: range) -> Iterator[ops.Operation]:
        for work in (work for sweep in sweeps for work in self._schedule[sweep]):
            if isinstance(work, Pass):
                yield from self._slab_pass(work)
                continue
            index, stage = work.stage, self._program.stages[work.stage]
            if work.kernel is PerTensor:
                yield PerTensor(*self._common, self._args(ELEMENTS, index), index)
            elif work.kernel is Reduce:
                yield from self._reductions(index, stage)
            # CUDA refuses a launch with no blocks.
            elif stage.roots and (args := self._args(_walked(stage), index)).chunks:
                yield Elementwise(*self._common, args, index)

    def _args(self, label: Extent, stage: int) -> KernelOffsets:
        args, offset = self._all_args[label], self._coefficient_offsets[stage]
        return args._replace(coefficients=args.coefficients + offset) if offset else args

    def _reductions(self, index: int, stage: Stage) -> Iterator[ops.Operation]:
        if stage.sums and runs_on_slabs(stage, self._slabbing):
            assert isinstance(self._tables, SlabTables)
            label, partials = self._tables.sum_partials(stage)
            yield Reduce(*self._common, self._all_args[label]._replace(partials=partials), index)
        elif stage.sums:
            yield Reduce(*self._common, self._all_args[_walked(stage)], index)
        for term in stage.line_terms:
            is_local = self._slabbing and self._slabbing.is_local(term.per)
            if not is_local and (args := self._all_args[term.per]).chunks:
                place = self._tables.partials_column(stage, term), term.slot
                yield ReduceLines(*self._common, args, index, *place, term.is_peak)

    def _slab_pass(self, code: Pass) -> Iterator[ops.Operation]:
        if (args := self._all_args[SLABS]).chunks:
            instructions = [self._encoded(each) for each in (*code.body, *code.tail)]
            words = array("q", itertools.chain.from_iterable(instructions))
            offset = 8 * self._tables.workspace.append(words.tobytes())
            yield SlabPass(*self._common, args, code, instructions, offset)

    def _encoded(self, instruction: Instruction) -> SlabInstruction:
        assert isinstance(self._tables, SlabTables)
        opcode, per, sources, targets, _, is_peak = instruction
        operand = self._tables.operand_of(instruction)
        coefficients = self._coefficient_offsets[operand] if opcode is Opcode.RUN else 0
        buffers = _packed(sources), _packed(targets)
        return SlabInstruction(opcode, per, *buffers, operand, is_peak, coefficients)


def _packed(buffers: Sequence[int]) -> int:
    return sum(buffer << 4 * i for i, buffer in enumerate(buffers))


def _walked(stage: Stage) -> Extent:
    """The label of the table that a stage walks."""
    return TILES if stage.operands else stage.extent
