"""Builds the tables of a batch that is walked in slabs. Local lines get no scratch memory."""

from __future__ import annotations

from collections.abc import Sequence

from fusedopt.backends.tables.builder import SLABS, TILES, ScratchOffsets, Tables
from fusedopt.backends.tables.layout import Column, Opcode
from fusedopt.backends.tables.passes import Instruction, Pass
from fusedopt.backends.tables.schedule import reduced_sweeps, schedule
from fusedopt.lang.extents import ELEMENTS, TENSOR, Extent
from fusedopt.lang.program import Slot, Stage, Term
from fusedopt.plan.slabs import Slabbing


class SlabTables(Tables):
    """The tables of a batch that is walked in slabs.

    The passes read the table of slabs. The tables of tiles and of local lines serve only to fold
    sums, so their rows end after `Column.PARAM_INDEX`.
    """

    def operand_of(self, instruction: Instruction) -> int:
        """The stage that an instruction runs, or the column that describes its array."""
        if isinstance(instruction.operand, Slot | Term):
            return self._operand_columns[instruction.operand]
        return instruction.operand or 0

    def sum_partials(self, stage: Stage) -> tuple[Extent, int]:
        """The key of the table by which a stage's sums are folded, and their partials' offset."""
        return self._summed_by(stage), self._sum_partials(stage)[0]

    def _add_tables_for_lines(self) -> None:
        program, slabbing = self.key.program, self.key.slabbing
        assert slabbing
        shapes = [info.shard.shape for info in self.infos]
        cuts = [slabbing.cut(shape, program.lines[0]) for shape in shapes]
        counts = [cut.count(shape) for cut, shape in zip(cuts, shapes, strict=True)]
        columns = [*self._element_columns(counts), *zip(*cuts, strict=True)]
        #: For each table that a reduction may read, each parameter's number of chunks.
        self._chunks: dict[Extent, Sequence[int]] = {SLABS: counts}
        if slabbing is not Slabbing.STACK:
            self._add_fold_table(TILES, self._element_columns([m.tiles for m in self._matrices()]))
        for lines in program.lines:
            if not slabbing.is_local(lines):
                self._add_columns(lines, self._line_columns(lines))
            elif slabbing is not Slabbing.STACK:
                self._add_fold_table(lines, self._line_header(lines))

        self._operand_columns: dict[Slot | Term, int] = {}
        sweeps = schedule(program, slabbing, reduced_sweeps(program, self.key.sharding))
        for code in (work for sweep in sweeps for work in sweep if isinstance(work, Pass)):
            for opcode, _, _, _, operand, _ in (*code.body, *code.tail):
                if isinstance(operand, Slot | Term) and operand not in self._operand_columns:
                    self._operand_columns[operand] = len(columns)
                    columns += self._describe(operand, opcode)
        self._add_columns(SLABS, columns)

    def _add_fold_table(self, label: Extent, columns: list[Sequence[int]]) -> None:
        self._chunks[label] = columns[Column.FIRST_CHUNK]
        self._add_columns(label, columns[: Column.PARAM_INDEX + 1])

    def _describe(self, operand: Slot | Term, opcode: Opcode) -> list[Sequence[int]]:
        if isinstance(operand, Slot):
            values = self._values(*operand)
            is_gathered = opcode is Opcode.GATHER
            return self._lines_record(values, operand.extent) if is_gathered else [values]
        stage = next(stage for stage in self.key.program.stages if operand in stage.terms)
        if operand.per != TENSOR:
            return [self._partials(operand.per, self._partials_number(stage, operand))]
        offsets, first = self._sum_partials(stage), stage.terms.index(operand) * len(self.infos)
        return [ScratchOffsets(offsets[first : first + len(self.infos)])]

    def _summed_by(self, stage: Stage) -> Extent:
        if self.key.slabbing is Slabbing.STACK:
            return SLABS
        return TILES if stage.extent == ELEMENTS else stage.extent

    def _sum_partials(self, stage: Stage) -> Sequence[int]:
        """The offsets of each parameter's partial results, for each of the stage's sums in turn."""
        return self._region(stage, [*self._chunks[self._summed_by(stage)]] * stage.sums)

    def _partials_number(self, stage: Stage, term: Term) -> int:
        """The stages of a pass run together, so each term needs its own partial results."""
        stages = self.key.program.stages
        return [other for each in stages for other in each.terms if other.per == term.per].index(
            term
        )
