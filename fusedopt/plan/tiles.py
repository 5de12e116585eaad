"""How every back end cuts a tensor to sum it: into chunks, or into tiles (csrc/core/tile.h)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from fusedopt.lang.extents import Extent

# These six fix the order of every sum (docs/numerics.md), so changing one changes results.
CHUNK = 8192
LANES = 1024
FOLD_LANES = 128
TILE_ROWS = 64
TILE_COLUMNS = 256
SLAB = 1024


class Spacing(NamedTuple):
    """The shape of an array of partial results, which is [matrices, outer, size, inner].

    `size` counts the lines of one matrix. The partial results of a line are [matrix, :, line, :].
    """

    size: int
    inner: int
    outer: int


class Matrices(NamedTuple):
    """A row-major tensor, seen as a stack of matrices."""

    stacked: int
    rows: int
    columns: int

    @staticmethod
    def of(shape: Sequence[int], lines: Extent) -> Matrices:
        if lines.axis is None:
            return Matrices(math.prod(shape[:-2]), *shape[-2:])
        return Matrices(1, shape[0], math.prod(shape[1:]))

    @property
    def tiles_down(self) -> int:
        return -(-self.rows // TILE_ROWS)

    @property
    def tiles_across(self) -> int:
        return -(-self.columns // TILE_COLUMNS)

    @property
    def tiles(self) -> int:
        return self.stacked * self.tiles_down * self.tiles_across


def spacing(shape: Sequence[int], lines: Extent) -> Spacing:
    """The layout of the partial results for `lines`. A tile leaves one for each row or column."""
    matrices = Matrices.of(shape, lines)
    if lines.runs_across:
        return Spacing(matrices.rows, 1, matrices.tiles_across)
    if lines.axis is None:
        return Spacing(matrices.columns, 1, matrices.tiles_down)
    before, (size, *after) = shape[1 : lines.axis], shape[lines.axis :]
    return Spacing(size, math.prod(after), matrices.tiles_down * math.prod(before))
