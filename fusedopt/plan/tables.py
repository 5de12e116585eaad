"""Builds the tables of a batch, in the layout that fusedopt/backends/table.py defines."""

from __future__ import annotations

import itertools
import math
import struct
from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from fusedopt.backends.interface import Entry, Kind, Region
from fusedopt.backends.table import CHUNK, LINES_WORDS, Column
from fusedopt.backends.tiles import Matrices, spacing
from fusedopt.lang.extents import ELEMENTS, Extent
from fusedopt.lang.program import Stage, Term
from fusedopt.lang.rule import TRANSFORMED
from fusedopt.state import blocks

#: The keys of the tables of tiles and of slabs in `Tables.by_key`. The key of any other table is
#: the extent that it walks.
TILES, SLABS = Extent("tiles"), Extent("slabs")


class WorkspaceLayout:
    """Lays out the one block of memory that a step allocates on a device.

    Tables grow upwards from offset 0 and scratch memory grows downwards, so that each can be placed
    before the size of the other is known. Only the tables are uploaded.
    """

    def __init__(self) -> None:
        # The first word stays zero. Kernels that never skip read it as their gradient status.
        self.words, self.scratch_bytes = array("q", [0]), 0

    def append(self, words: bytes) -> int:
        """Add to the uploaded words, and return the index of the first new one."""
        self.words.frombytes(words)
        return len(self.words) - len(words) // 8

    def reserve(self, nbytes: int) -> int:
        """Return the offset of new scratch memory, aligned for 16-byte accesses."""
        self.scratch_bytes += -(-nbytes // 16) * 16
        return -self.scratch_bytes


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


class Tables:
    """The tables and the scratch memory of some entries of one kind, placed in a workspace."""

    def __init__(
        self,
        entries: Sequence[Entry],
        workspace: WorkspaceLayout,
        groups: int,
        transformed: Sequence[Region] = (),
    ) -> None:
        """`transformed` has each entry's scratch memory for the rule's `transform`."""
        self.entries, self.workspace, self.kind = entries, workspace, entries[0].kind
        self.by_key: dict[Extent, Table] = {}
        self._transformed = ScratchOffsets(region.offset for region in transformed)
        self._regions: dict[object, ScratchOffsets] = {}
        #: The words that each step fills in: the options, the addresses of the slots that move,
        #: and the addresses of scratch memory.
        self.options = slice(0)
        self.slot_columns: dict[str, list[slice]] = {"param": [], "grad": []}
        self.scratch_columns: list[slice] = []
        # The reference needs no tables, but it does keep the results of lines in scratch memory.
        if self.kind.backend.uses_tables:
            program = self.kind.program
            table = self._add_table(ELEMENTS, b"".join([entry.row for entry in entries]))
            if "step" not in entries[0].addresses:
                # Kernels always read a step count. With no state, they get the zero at offset 0.
                self.scratch_columns.append(table.column(Column.STEP))
            self.slot_columns["step"] = [table.column(Column.STEP)]
            for index, name in enumerate((*program.slots[ELEMENTS][2:], *program.rule.scalars)):
                self.slot_columns[str(name)] = [table.column(Column.STATE + index)]
            if transformed:
                (column,) = self.slot_columns[TRANSFORMED]
                workspace.words[column] = array("q", self._transformed)
                self.scratch_columns.append(column)
            if program.lines:
                self._add_tables_for_lines()
            start = workspace.append(bytes(8 * groups * len(program.options)))
            self.options = slice(start, len(workspace.words))

    def column(self, key: Extent, index: int) -> Sequence[int]:
        return self.workspace.words[self.by_key[key].column(index)]

    def partials_column(self, stage: Stage, term: Term) -> int:
        """The column at which the table of a term's lines describes its partial results."""
        slots = len(self.kind.program.slots[term.per])
        return Column.PARAM + slots + LINES_WORDS * self._partials_number(stage, term)

    def line_results(self, term: Term) -> Region:
        """The results of a term over lines, for one entry after another."""
        numel = sum(term.per.numel(entry.shard.shape) for entry in self.entries)
        offset = self._values(term.per, term.slot)[0]
        return Region(self.kind.device, offset, self._line_dtype, (numel,))

    @property
    def _line_dtype(self) -> torch.dtype:
        return torch.promote_types(self.kind.storage.slots["param"].codec.dtype, torch.float32)

    def _add_tables_for_lines(self) -> None:
        for lines in self.kind.program.lines:
            self._add_columns(lines, self._line_columns(lines))
        self._add_columns(TILES, self._tile_columns())

    def _add_table(self, key: Extent, rows: bytes) -> Table:
        """Append a table to the workspace.

        In `rows`, `FIRST_CHUNK` holds each tensor's count of chunks. This replaces the counts by
        their running total.
        """
        words, count = self.workspace.words, len(self.entries)
        table = Table(self.workspace.append(rows), count, len(rows) // 8 // count, 0, 0)
        column = table.column(Column.FIRST_CHUNK)
        totals = array("q", itertools.accumulate(words[column], initial=0))
        words[column], longest = totals[:-1], min(CHUNK, max(words[table.column(Column.NUMEL)]))
        self.by_key[key] = table._replace(chunks=totals[-1], longest_chunk=longest)
        if key in (ELEMENTS, TILES, SLABS) and table.width > Column.GRAD:
            self.slot_columns["param"].append(table.column(Column.PARAM))
            self.slot_columns["grad"].append(table.column(Column.GRAD))
        return table

    def _add_columns(self, key: Extent, columns: list[Sequence[int]]) -> None:
        words = array("q", itertools.chain.from_iterable(zip(*columns, strict=True)))
        table = self._add_table(key, words.tobytes())
        for index, column in enumerate(columns):
            if isinstance(column, ScratchOffsets):
                self.scratch_columns.append(table.column(index))

    def _line_header(self, lines: Extent) -> list[Sequence[int]]:
        numels = [lines.numel(entry.shard.shape) for entry in self.entries]
        columns: list[Sequence[int]] = [numels, [-(-numel // CHUNK) for numel in numels]]
        return columns + [self.column(ELEMENTS, i) for i in range(Column.OPTIONS, Column.PARAM)]

    def _line_columns(self, lines: Extent) -> list[Sequence[int]]:
        program, columns = self.kind.program, self._line_header(lines)
        columns += [self._values(lines, slot) for slot in range(len(program.slots[lines]))]
        terms = ((s, term) for s in program.stages for term in s.terms if term.per == lines)
        for number in sorted({self._partials_number(*each) for each in terms}):
            columns += self._lines_record(self._partials(lines, number), lines)
        return columns

    def _element_columns(self, counts: Sequence[int]) -> list[Sequence[int]]:
        """The table of elements up to its last slot, with `counts` in place of its chunks."""
        end = Column.PARAM + len(self.kind.program.slots[ELEMENTS])
        columns = [self.column(ELEMENTS, index) for index in range(end)]
        columns[Column.FIRST_CHUNK] = counts
        if self._transformed:
            columns[-1] = self._transformed
        return columns

    def _matrices(self) -> list[Matrices]:
        return [Matrices.of(e.shard.shape, self.kind.program.lines[0]) for e in self.entries]

    def _tile_columns(self) -> list[Sequence[int]]:
        matrices = self._matrices()
        columns = self._element_columns([each.tiles for each in matrices])
        columns += [[each.rows for each in matrices], [each.columns for each in matrices]]
        for stage in self.kind.program.stages:
            for lines, slot in stage.line_slots:
                columns += self._lines_record(self._values(lines, slot), lines)
            for term in stage.line_terms:
                partials = self._partials(term.per, self._partials_number(stage, term))
                columns += self._lines_record(partials, term.per)
        exponents = (_exponent_addresses(entry.kind, entry.addresses) for entry in self.entries)
        return [*columns, *zip(*exponents, strict=True)]

    def _partials_number(self, stage: Stage, term: Term) -> int:
        """Which array of partial results `term` uses. All stages reuse the same few arrays."""
        return [other for other in stage.terms if other.per == term.per].index(term)

    def _lines_record(self, addresses: Sequence[int], lines: Extent) -> list[Sequence[int]]:
        spacings = (spacing(entry.shard.shape, lines) for entry in self.entries)
        return [addresses, *zip(*spacings, strict=True)]

    def _values(self, lines: Extent, slot: int) -> Sequence[int]:
        """Where each entry keeps a slot of `lines`: in its state, or in scratch memory."""
        if (key := self.kind.program.slots[lines][slot]) is not None:
            return [entry.addresses[key] for entry in self.entries]
        return self._region((lines, slot), [lines.numel(e.shard.shape) for e in self.entries])

    def _partials(self, lines: Extent, number: int) -> Sequence[int]:
        shapes = (entry.shard.shape for entry in self.entries)
        sizes = [Matrices.of(s, lines).stacked * math.prod(spacing(s, lines)) for s in shapes]
        return self._region((lines, "partials", number), sizes)

    def _region(self, key: object, sizes: list[int]) -> ScratchOffsets:
        """Reserve, once for each key, scratch memory with a piece for each entry in turn."""
        if key not in self._regions:
            sizes = [size * self._line_dtype.itemsize for size in sizes]
            start = self.workspace.reserve(sum(sizes))
            self._regions[key] = ScratchOffsets(itertools.accumulate(sizes[:-1], initial=start))
        return self._regions[key]


def element_row(entry: Entry, addresses: Mapping[str, int]) -> bytes:
    """A row of the table of elements. Each step fills in the slots that have no address here."""
    program, (shape, whole, offsets) = entry.kind.program, entry.shard
    # Stochastic rounding needs each element's index in the whole tensor. Beside axis 0, validation
    # allows only one axis to be cut, so a shard is runs of elements with equal gaps between them.
    first, run, gap = 0, 1, 0
    for axis, (size, offset) in enumerate(zip(whole, offsets, strict=True)):
        first = first * size + offset
        if axis > 0 and shape[axis] != size:
            run = math.prod(shape[axis:])
            gap = math.prod(whole[axis:]) - run
    numbering = struct.pack("4I", *(n % 2**32 for n in (entry.rounding_seed, first, run, gap)))
    words, master_key = [0] * Column.STATE, entry.kind.storage.master_key
    words[Column.NUMEL], words[Column.FIRST_CHUNK] = math.prod(shape), -(-math.prod(shape) // CHUNK)
    words[Column.OPTIONS] = entry.group * len(program.options)
    words[Column.POSITION] = entry.position
    words[Column.NUMBERING : Column.NUMBERING + 2] = struct.unpack("2q", numbering)
    words[Column.STEP], words[Column.PARAM] = addresses.get("step", 0), addresses.get("param", 0)
    words[Column.MASTER] = addresses[master_key] if master_key else 0
    words += [addresses[entry.kind.storage.key_of(name)] for name in program.rule.state]
    words += [0] * program.transforms
    words += [addresses[name] for name in program.rule.scalars]
    words += [extent.length(whole) for extent in program.lengths]
    return array("q", words + _exponent_addresses(entry.kind, addresses)).tobytes()


def _exponent_addresses(kind: Kind, addresses: Mapping[str, int]) -> list[int]:
    """The last words of a row with 8-bit state: each state's address of exponents, or else 0."""
    eight_bit = kind.storage.eight_bit
    names = map(str, kind.program.slots[ELEMENTS][2:]) if eight_bit else ()
    return [addresses[blocks.keys_of(name)[1]] if name in eight_bit else 0 for name in names]
