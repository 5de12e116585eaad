"""Decides which tensors are walked in slabs, and cuts them. See csrc/core/slab.h.

A tile of a small or thin matrix is almost empty, and such a matrix has about as many lines as
elements. A slab is a run of those tiles that are neighbours in memory. It holds some kinds of lines
whole, and the engines compute with those **local** lines on the chip, with no scratch memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from fusedopt.backends.table import LANES, SLAB, TILE_COLUMNS, TILE_ROWS
from fusedopt.backends.tiles import Matrices
from fusedopt.lang.extents import Extent

#: Slabs of a stack start at a multiple of this many matrices, which aligns their wide accesses.
_ALIGNMENT = 16


class Slabbing(Enum):
    """The three kinds of shape whose tiles are neighbours in memory."""

    #: Matrices so small that each is one tile. Rows and columns are local.
    STACK = "stack"
    #: One matrix with a few columns. Rows are local.
    TALL = "tall"
    #: One matrix with a single row. Columns are local.
    FLAT = "flat"

    @staticmethod
    def of(shape: Sequence[int], lines: Sequence[Extent]) -> Slabbing | None:
        """None means that tiles suit the shape. `lines` are the kinds that the rule works with."""
        if not lines or 0 in shape:
            return None
        stacked, rows, columns = Matrices.of(shape, lines[0])
        if stacked > 1:
            is_small = rows <= TILE_ROWS and columns <= TILE_COLUMNS and rows * columns <= SLAB
            return Slabbing.STACK if is_small else None
        if rows >= LANES and columns * TILE_ROWS <= SLAB:
            return Slabbing.TALL
        # An axis that repeats along the row, as axis 2 of (1, 500, 3) does, would not be local.
        if rows == 1 and columns >= LANES:
            are_local = all(each.runs_across or each.numel(shape) == columns for each in lines)
            return Slabbing.FLAT if are_local else None
        return None

    def is_local(self, lines: Extent) -> bool:
        if self is Slabbing.STACK:
            return lines.is_lines
        return lines.is_lines and lines.runs_across == (self is Slabbing.TALL)

    def cut(self, shape: Sequence[int], lines: Extent) -> Slabs:
        # An empty shard has no slabs, whatever their shape.
        _, rows, columns = (max(size, 1) for size in Matrices.of(shape, lines))
        if self is Slabbing.FLAT:
            return Slabs(1, TILE_COLUMNS, SLAB // TILE_COLUMNS)
        if self is Slabbing.TALL:
            # A power of two, so that the rows of some whole slabs make one chunk of lines.
            return Slabs(TILE_ROWS, columns, 1 << (SLAB // (TILE_ROWS * columns)).bit_length() - 1)
        fit = SLAB // (rows * columns)
        return Slabs(rows, columns, fit - fit % _ALIGNMENT or fit)


class Slabs(NamedTuple):
    """Each slab of a tensor has `tiles` tiles of `height` by `width`. The last may end early."""

    height: int
    width: int
    tiles: int

    def count(self, shape: Sequence[int]) -> int:
        return -(-math.prod(shape) // math.prod(self))
