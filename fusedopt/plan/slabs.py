"""Decides which tensors are walked in slabs, and cuts them. See csrc/core/slab.h.

A tile of a small or thin matrix is almost empty, and such a matrix has about as many lines as
elements. A slab joins several such tiles that are neighbours in memory. Lines that never cross a
slab's boundary are called **local**. The back ends compute with local lines in shared memory or in
the CPU's cache, and need no scratch memory for them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from fusedopt.lang.extents import Extent
from fusedopt.plan.tiles import LANES, SLAB, TILE_COLUMNS, TILE_ROWS, Matrices

#: A slab of a stack has a multiple of this many matrices, if that many fit. Every slab then starts
#: at an address that allows 16-byte accesses.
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
        """How to walk a tensor of `shape` in slabs, or None if it is to be walked in tiles.

        `lines` are the kinds of lines that the rule works with.
        """
        if not lines or 0 in shape:
            return None
        stacked, rows, columns = Matrices.of(shape, lines[0])
        if stacked > 1:
            is_small = rows <= TILE_ROWS and columns <= TILE_COLUMNS and rows * columns <= SLAB
            return Slabbing.STACK if is_small else None
        if rows >= LANES and columns * TILE_ROWS <= SLAB:
            return Slabbing.TALL
        # Each line along the row must be a single column. In shape (1, 500, 3), an index of axis 2
        # recurs all along the row, so its line would cross slabs.
        if rows == 1 and columns >= LANES:
            are_local = all(each.runs_across or each.numel(shape) == columns for each in lines)
            return Slabbing.FLAT if are_local else None
        return None

    def is_local(self, lines: Extent) -> bool:
        if self is Slabbing.STACK:
            return lines.is_lines
        return lines.is_lines and lines.runs_across == (self is Slabbing.TALL)

    def cut(self, shape: Sequence[int], lines: Extent) -> Slabs:
        # An empty shard has no slabs, so any shape will do that avoids a division by zero.
        _, rows, columns = (max(size, 1) for size in Matrices.of(shape, lines))
        if self is Slabbing.FLAT:
            return Slabs(1, TILE_COLUMNS, SLAB // TILE_COLUMNS)
        if self is Slabbing.TALL:
            # The number of tiles is a power of two, so that a chunk of rows is a whole number of
            # slabs.
            return Slabs(
                TILE_ROWS, columns, 1 << ((SLAB // (TILE_ROWS * columns)).bit_length() - 1)
            )
        fit = SLAB // (rows * columns)
        return Slabs(rows, columns, (fit - fit % _ALIGNMENT) or fit)


class Slabs(NamedTuple):
    """Each slab of a tensor has `tiles` tiles of `height` by `width`. The last may end early."""

    height: int
    width: int
    tiles: int

    def count(self, shape: Sequence[int]) -> int:
        return -(-math.prod(shape) // math.prod(self))
