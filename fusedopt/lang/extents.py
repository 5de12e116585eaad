"""What a value varies over: nothing, the elements, or the lines that run through them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple


class Extent(NamedTuple):
    name: str
    axis: int | None = None

    @property
    def is_lines(self) -> bool:
        return self not in (TENSOR, ELEMENTS)

    @property
    def runs_across(self) -> bool:
        """Whether these lines are the rows, when the tensor is seen as a stack of matrices."""
        return self == ROWS or self.axis == 0

    @property
    def least_rank(self) -> int:
        return 2 * self.is_lines if self.axis is None else self.axis + 1

    def kept_axes(self, rank: int) -> Sequence[int]:
        """The axes along which a value varies."""
        if self.axis is not None:
            return [self.axis]
        dropped = {TENSOR: range(rank), ELEMENTS: [], ROWS: [rank - 1], COLUMNS: [rank - 2]}[self]
        return [axis for axis in range(rank) if axis not in dropped]

    def broadcast_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        kept = self.kept_axes(len(shape))
        return tuple(size if axis in kept else 1 for axis, size in enumerate(shape))

    def numel(self, shape: Sequence[int]) -> int:
        """How many values there are."""
        return math.prod(self.broadcast_shape(shape))

    def length(self, shape: Sequence[int]) -> int:
        """How many elements share each value."""
        kept = self.kept_axes(len(shape))
        return math.prod(size for axis, size in enumerate(shape) if axis not in kept)

    def state_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """As upstream optimizers keep it: state for one axis has the parameter's rank."""
        if self.axis is not None:
            return self.broadcast_shape(shape)
        return tuple(shape[axis] for axis in self.kept_axes(len(shape)))


#: The consecutive elements of 8-bit state that share an exponent.
BLOCK = 32


class Blocks(Extent):
    """The extent of those exponents. It keeps the axes before `axis`, and joins all the others."""

    axis: int

    def kept_axes(self, rank: int) -> Sequence[int]:
        return range(rank)

    def broadcast_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[: self.axis], -(-math.prod(shape[self.axis :]) // BLOCK))


TENSOR = Extent("tensor")
ELEMENTS = Extent("elements")
#: Of each matrix in the last two axes.
ROWS = Extent("rows")
COLUMNS = Extent("columns")


def axis(index: int) -> Extent:
    """A value for each index of one axis, counted from 0."""
    if index < 0:
        raise ValueError("axes count from 0; for the last two there are ROWS and COLUMNS")
    return Extent(f"axis{index}", index)
