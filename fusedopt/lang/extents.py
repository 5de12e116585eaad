"""What a value varies over: nothing, the elements, or the lines that run through them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple


class Extent(NamedTuple):
    """What a value varies over, such as `ROWS`, `COLUMNS` or `axis(0)`.

    Pass an extent to `total`, `mean`, `norm` or `peak` to get one result for each such line, or
    name it in `Rule.line_state`. `ROWS` and `COLUMNS` are those of each matrix in the last two
    axes: for a parameter of shape (8, 3, 5), `ROWS` has 8 * 3 values and `COLUMNS` has 8 * 5.
    """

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
        """How many values of this extent a tensor of `shape` has, such as its number of rows."""
        return math.prod(self.broadcast_shape(shape))

    def length(self, shape: Sequence[int]) -> int:
        """How many elements share each value."""
        kept = self.kept_axes(len(shape))
        return math.prod(size for axis, size in enumerate(shape) if axis not in kept)

    def state_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of a state with this extent, as other libraries' checkpoints have it.

        State for `axis(j)` keeps the other axes with size 1. State for rows or columns drops the
        reduced axis.
        """
        if self.axis is not None:
            return self.broadcast_shape(shape)
        return tuple(shape[axis] for axis in self.kept_axes(len(shape)))


#: How many consecutive elements of 8-bit state share one exponent. The short block is for tensors
#: whose rows hold no whole number of long ones.
BLOCK, SHORT_BLOCK = 32, 8


class Blocks(Extent):
    """The extent of the exponents of 8-bit state, which have one value for each block.

    The exponents keep the parameter's axes before `axis`. The remaining axes are flattened into
    one, which counts blocks.
    """

    axis: int
    size = BLOCK

    def kept_axes(self, rank: int) -> Sequence[int]:
        return range(rank)

    def broadcast_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[: self.axis], -(-math.prod(shape[self.axis :]) // self.size))


class ShortBlocks(Blocks):
    size = SHORT_BLOCK


TENSOR = Extent("tensor")
ELEMENTS = Extent("elements")
#: A sum over this covers every parameter that the optimizer steps. No state has this extent.
ALL_TENSORS = Extent("all tensors")
#: The rows and the columns of each matrix in a tensor's last two axes.
ROWS = Extent("rows")
COLUMNS = Extent("columns")


def axis(index: int) -> Extent:
    """The extent with one value for each index of axis `index`, which counts from 0.

    For a convolution's weight, `yield norm(x.grad, axis(0))` gives a norm for each output channel.
    A rule may use either `axis`, or `ROWS` and `COLUMNS`, but not both.
    """
    if index < 0:
        raise ValueError("axes count from 0; for the last two there are ROWS and COLUMNS")
    return Extent(f"axis{index}", index)
