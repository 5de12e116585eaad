"""Builds the tables of a batch, in the layout that fusedopt/backends/tables/layout.py defines."""

from __future__ import annotations

import itertools
import math
import struct
from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fusedopt.backends.tables.layout import LINES_WORDS, Column
from fusedopt.lang.extents import ELEMENTS, Extent
from fusedopt.lang.program import Stage, Term
from fusedopt.plan.batch import Batch
from fusedopt.plan.params import BatchKey, ParamInfo
from fusedopt.plan.tiles import CHUNK, Matrices, spacing
from fusedopt.plan.workspace import WorkspaceView
from fusedopt.state import blocks

#: The labels of the tables of tiles and of slabs in `Tables.by_label`. The label of any other table
#: is the extent that it walks.
TILES, SLABS = Extent("tiles"), Extent("slabs")


class Table(NamedTuple):
    #: The index of its first word in the workspace.
    start: int
    rows: int
    width: int
    chunks: int
    longest_chunk: int

    def column(self, index: int) -> slice:
        return slice(self.start + index, self.start + self.rows * self.width, self.width)


class ScratchOffsets(list[int]):
    """A column of offsets into the workspace, which each step turns into addresses."""


class SlotAddresses(list[int]):
    """A column for the addresses of one slot, which stays zero until a step fills it in."""

    def __init__(self, name: str, rows: int) -> None:
        super().__init__([0] * rows)
        self.name = name


class Tables:
    """The tables and the scratch memory of a batch, placed in its workspace."""

    def __init__(self, batch: Batch) -> None:
        self.infos, self.workspace, self.key = batch.infos, batch.workspace, batch.key
        program, words = self.key.program, self.workspace.words
        self.by_label: dict[Extent, Table] = {}
        self._transformed = ScratchOffsets(view.offset for view in batch.scratch.transformed)
        self._regions: dict[object, ScratchOffsets] = {}
        #: The words that a step fills in, with the addresses of each slot and of scratch memory.
        self.slot_columns: dict[str, list[slice]] = defaultdict(list)
        self.scratch_columns: list[slice] = []
        #: For each group that the batch has a parameter of, the index of its first option.
        groups = sorted({info.group for info in self.infos})
        self.group_starts = {group: i * len(program.options) for i, group in enumerate(groups)}

        table = self._add_table(ELEMENTS, b"".join([info.row for info in self.infos]))
        starts = [self.group_starts[info.group] for info in self.infos]
        words[table.column(Column.OPTIONS)] = array("q", starts)
        words[table.column(Column.PARAM_INDEX)] = array("q", batch.sum_columns)
        self._slot_names = _slots_by_column(self.key, self.infos[0].has_count)
        for index, name in self._slot_names.items():
            self.slot_columns[name].append(table.column(index))
        if not self.infos[0].has_count:
            # Kernels always read a step count. With no state, they get the zero at offset 0.
            self.scratch_columns.append(table.column(Column.STEP))
        if self._transformed:
            column = table.column(Column.STATE + len(program.rule.state))
            words[column] = array("q", self._transformed)
            self.scratch_columns.append(column)
        first = Column.PARAM + len(program.slots[ELEMENTS]) + len(program.rule.scalars)
        rows, count = batch.shared.shape
        for number in range(count):
            offsets = (batch.shared.offset + 8 * (row * count + number) for row in range(rows))
            words[column := table.column(first + number)] = array("q", offsets)
            self.scratch_columns.append(column)
        if program.lines:
            self._add_tables_for_lines()
        #: The index of the word at which the options start.
        self.options = self.workspace.append(bytes(8 * len(groups) * len(program.options)))

    def _column(self, index: int) -> Sequence[int]:
        """A column of the table of elements, to be repeated in another table."""
        if index in self._slot_names:
            return SlotAddresses(self._slot_names[index], len(self.infos))
        return self.workspace.words[self.by_label[ELEMENTS].column(index)]

    def partials_column(self, stage: Stage, term: Term) -> int:
        """The column at which the table of a term's lines describes its partial results."""
        slots = len(self.key.program.slots[term.per])
        return Column.PARAM + slots + LINES_WORDS * self._partials_number(stage, term)

    def line_results(self, term: Term) -> WorkspaceView:
        """The results of a term over lines, for one parameter after another."""
        numel = sum(term.per.numel(info.shard.shape) for info in self.infos)
        offset = self._values(term.per, term.slot)[0]
        return WorkspaceView(self.key.device, offset, torch.float32, (numel,))

    def _add_tables_for_lines(self) -> None:
        for lines in self.key.program.lines:
            self._add_columns(lines, self._line_columns(lines))
        self._add_columns(TILES, self._tile_columns())

    def _add_table(self, label: Extent, rows: bytes) -> Table:
        """Append a table to the workspace.

        In `rows`, `FIRST_CHUNK` holds each tensor's count of chunks. This replaces the counts by
        their running total.
        """
        words, count = self.workspace.words, len(self.infos)
        table = Table(self.workspace.append(rows), count, len(rows) // 8 // count, 0, 0)
        column = table.column(Column.FIRST_CHUNK)
        totals = array("q", itertools.accumulate(words[column], initial=0))
        words[column], longest = totals[:-1], min(CHUNK, max(words[table.column(Column.NUMEL)]))
        self.by_label[label] = table._replace(chunks=totals[-1], longest_chunk=longest)
        return table

    def _add_columns(self, label: Extent, columns: list[Sequence[int]]) -> None:
        words = array("q", itertools.chain.from_iterable(zip(*columns, strict=True)))
        table = self._add_table(label, words.tobytes())
        for index, column in enumerate(columns):
            if isinstance(column, ScratchOffsets):
                self.scratch_columns.append(table.column(index))
            elif isinstance(column, SlotAddresses):
                self.slot_columns[column.name].append(table.column(index))

    def _line_header(self, lines: Extent) -> list[Sequence[int]]:
        numels = [lines.numel(info.shard.shape) for info in self.infos]
        columns: list[Sequence[int]] = [numels, [-(-numel // CHUNK) for numel in numels]]
        return columns + [self._column(i) for i in range(Column.OPTIONS, Column.PARAM)]

    def _line_columns(self, lines: Extent) -> list[Sequence[int]]:
        program, columns = self.key.program, self._line_header(lines)
        columns += [self._values(lines, slot) for slot in range(len(program.slots[lines]))]
        terms = ((s, term) for s in program.stages for term in s.terms if term.per == lines)
        for number in sorted({self._partials_number(*each) for each in terms}):
            columns += self._lines_record(self._partials(lines, number), lines)
        return columns

    def _element_columns(self, counts: Sequence[int]) -> list[Sequence[int]]:
        """The table of elements up to its last slot, with `counts` in place of its chunks."""
        end = Column.PARAM + len(self.key.program.slots[ELEMENTS])
        columns = [self._column(index) for index in range(end)]
        columns[Column.FIRST_CHUNK] = counts
        if self._transformed:
            columns[-1] = self._transformed
        return columns

    def _matrices(self) -> list[Matrices]:
        return [Matrices.of(e.shard.shape, self.key.program.lines[0]) for e in self.infos]

    def _tile_columns(self) -> list[Sequence[int]]:
        matrices = self._matrices()
        columns = self._element_columns([each.tiles for each in matrices])
        columns += [[each.rows for each in matrices], [each.columns for each in matrices]]
        for stage in self.key.program.stages:
            for lines, slot in stage.line_slots:
                columns += self._lines_record(self._values(lines, slot), lines)
            for term in stage.line_terms:
                partials = self._partials(term.per, self._partials_number(stage, term))
                columns += self._lines_record(partials, term.per)
        width = self.by_label[ELEMENTS].width
        return [*columns, *map(self._column, range(width - len(_exponent_keys(self.key)), width))]

    def _partials_number(self, stage: Stage, term: Term) -> int:
        """Which array of partial results `term` uses. All stages reuse the same few arrays."""
        return [other for other in stage.terms if other.per == term.per].index(term)

    def _lines_record(self, addresses: Sequence[int], lines: Extent) -> list[Sequence[int]]:
        spacings = (spacing(info.shard.shape, lines) for info in self.infos)
        return [addresses, *zip(*spacings, strict=True)]

    def _values(self, lines: Extent, slot: int) -> Sequence[int]:
        """Where each parameter keeps a slot of `lines`: in its state, or in scratch memory."""
        if (label := self.key.program.slots[lines][slot]) is not None:
            return SlotAddresses(label, len(self.infos))
        return self._region((lines, slot), [lines.numel(e.shard.shape) for e in self.infos])

    def _partials(self, lines: Extent, number: int) -> Sequence[int]:
        shapes = (info.shard.shape for info in self.infos)
        sizes = [Matrices.of(s, lines).stacked * math.prod(spacing(s, lines)) for s in shapes]
        return self._region((lines, "partials", number), sizes)

    def _region(self, label: object, sizes: list[int]) -> ScratchOffsets:
        """Reserve, once for each key, scratch memory with a piece for each parameter in turn."""
        if label not in self._regions:
            sizes = [4 * size for size in sizes]
            start = self.workspace.reserve(sum(sizes))
            self._regions[label] = ScratchOffsets(itertools.accumulate(sizes[:-1], initial=start))
        return self._regions[label]


def element_row(info: ParamInfo) -> bytes:
    """A row of the table of elements, with 0 wherever a plan or a step decides the word."""
    program, (shape, whole, _) = info.key.program, info.shard
    numbers = info.rounding_seed, *info.shard.numbering()
    numbering = struct.pack("4I", *(number % 2**32 for number in numbers))
    words = [0] * (Column.PARAM + len(program.slots[ELEMENTS]) + len(program.scalars))
    words[Column.NUMEL], words[Column.FIRST_CHUNK] = math.prod(shape), -(-math.prod(shape) // CHUNK)
    words[Column.NUMBERING : Column.NUMBERING + 2] = struct.unpack("2q", numbering)
    words += [extent.length(whole) for extent in program.lengths]
    return array("q", words + [0] * len(_exponent_keys(info.key))).tobytes()


def _slots_by_column(key: BatchKey, has_count: bool) -> dict[int, str]:
    """For each column of the table of elements that holds the address of a slot, its name."""
    program, param_format = key.program, key.format
    names = ["step" if has_count else None, param_format.master_key, "param", "grad"]
    names += [*map(param_format.key_of, program.rule.state), *[None] * program.transforms]
    names += [*program.rule.scalars, *[None] * len(program.rule.shared_scalars)]
    names += [*[None] * len(program.lengths), *_exponent_keys(key)]
    return {index: name for index, name in enumerate(names, Column.STEP) if name}


def _exponent_keys(key: BatchKey) -> list[str | None]:
    """The slots in the last columns of a row with 8-bit state: each state's exponents, or None."""
    eight_bit = key.format.eight_bit
    names = map(str, key.program.slots[ELEMENTS][2:]) if eight_bit else ()
    return [blocks.keys_of(name)[1] if name in eight_bit else None for name in names]
