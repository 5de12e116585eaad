"""Sums in the order that docs/numerics.md specifies, and peaks, for which any order will do."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusedopt.lang.extents import ROWS, Extent
from fusedopt.plan.slabs import Slabbing
from fusedopt.plan.tiles import (
    CHUNK,
    FOLD_LANES,
    LANES,
    SLAB,
    TILE_COLUMNS,
    TILE_ROWS,
    Matrices,
    spacing,
)

#: `torch.add` or `torch.maximum`. Zero changes neither a sum nor a peak of magnitudes.
Combine = Callable[[Tensor, Tensor], Tensor]


def fold(partials: Tensor, combine: Combine = torch.add) -> float:
    """Reduce a vector of partial results to one number, in float64."""
    rounds = _cut(partials.double(), 0, FOLD_LANES)
    return _in_pairs(_in_sequence(rounds, 0, combine), combine).item()


def over_chunks(terms: Tensor, combine: Combine) -> float:
    rounds = _cut(_cut(terms.flatten(), 0, CHUNK), 1, LANES)
    return fold(_in_pairs(_in_sequence(rounds, 1, combine), combine), combine)


def over_tiles(terms: Tensor, lines: Extent, combine: Combine) -> float:
    columns = _in_sequence(
        _cut(terms.reshape(Matrices.of(terms.shape, lines)), 1, TILE_ROWS), 2, combine
    )
    return fold(_in_pairs(_cut(columns, 2, TILE_COLUMNS), combine).flatten(), combine)


def over_stack(terms: Tensor, shape: Sequence[int], extent: Extent, combine: Combine) -> float:
    """Reduce a stack of small matrices slab by slab. `terms` has a value for each `extent`."""
    height, width, tiles = Slabbing.STACK.cut(shape, ROWS)
    in_slab = tiles * extent.numel((height, width))
    slabs = torch.nn.functional.pad(terms.flatten(), (0, -terms.numel() % in_slab))
    slabs = _cut(slabs.view(-1, in_slab), 1, SLAB)
    return fold(_in_pairs(slabs, combine).flatten(), combine)


def over_lines(terms: Tensor, lines: Extent, combine: Combine) -> Tensor:
    """A result for each line, shaped to broadcast over the elements."""
    matrices = terms.reshape(Matrices.of(terms.shape, lines))
    if lines.runs_across:
        partials = _in_pairs(_cut(matrices, 2, TILE_COLUMNS), combine).mT
    else:
        partials = _in_sequence(_cut(matrices, 1, TILE_ROWS), 2, combine)
    size, inner, outer = spacing(terms.shape, lines)
    by_line = partials.reshape(len(matrices), outer, size, inner).permute(0, 2, 3, 1).flatten(2)
    results = _in_sequence(by_line.double(), 2, combine)
    return results.to(terms.dtype).reshape(lines.broadcast_shape(terms.shape))


def _cut(values: Tensor, dim: int, length: int) -> Tensor:
    """Split axis `dim` into two axes, [pieces, length], and pad the last piece with zeros.

    If the axis is shorter than `length`, it is padded only to the next power of two. More zeros
    would not change a sum.
    """
    size = values.shape[dim]
    length = min(length, 1 << max(size - 1, 0).bit_length())
    zeros = values.new_zeros(*values.shape[:dim], -size % length, *values.shape[dim + 1 :])
    return torch.unflatten(torch.cat([values, zeros], dim), dim, (-(-size // length), length))


def _in_sequence(values: Tensor, dim: int, combine: Combine) -> Tensor:
    result = values.new_zeros(values.shape[:dim] + values.shape[dim + 1 :])
    for value in values.unbind(dim):
        result = combine(result, value)
    return result


def _in_pairs(lanes: Tensor, combine: Combine) -> Tensor:
    """Combine neighbours along the last axis in pairs, until one value is left."""
    while lanes.shape[-1] > 1:
        lanes = combine(lanes[..., 0::2], lanes[..., 1::2])
    return lanes[..., 0]
