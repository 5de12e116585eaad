"""Averages whole tensors over data-parallel ranks, exactly or with one bit for each element.

This file avoids torch's sums, and division by a Python number, because their last bit depends on
the device.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

#: Returns the sum of squares of each tensor, in float64.
SumSquares = Callable[[Sequence[Tensor]], Tensor]


class Ranks(NamedTuple):
    group: Any
    rank: int
    size: int

    @staticmethod
    def of(group: Any) -> Ranks:
        if not (distributed.is_available() and distributed.is_initialized()):
            return Ranks(None, 0, 1)
        return Ranks(group, distributed.get_rank(group), distributed.get_world_size(group))


class Errors(NamedTuple):
    """What compression has lost so far, to be sent next time."""

    #: The error of this rank's own tensor, with its padding.
    worker: Tensor
    #: The error of the piece that this rank averages for all ranks.
    server: Tensor


def average(tensors: list[Tensor], ranks: Ranks, device: torch.device) -> list[Tensor]:
    """The exact averages, from one all-reduce on `device`. Each is on its own tensor's device."""
    if ranks.size == 1 or not tensors:
        return tensors
    joined = torch.cat([tensor.flatten().to(device) for tensor in tensors]).mul_(1 / ranks.size)
    distributed.all_reduce(joined, group=ranks.group)
    pieces = joined.split([tensor.numel() for tensor in tensors])
    return [_like(tensor, piece) for tensor, piece in zip(tensors, pieces, strict=True)]


def in_one_bit(
    tensors: list[Tensor],
    errors: Sequence[Errors | None],
    ranks: Ranks,
    device: torch.device,
    sum_squares: SumSquares,
) -> tuple[list[Tensor], list[Errors]]:
    """Return approximate averages, which are equal on all ranks, and the new compression errors.

    With a single rank, the tensors are returned as they are, with no errors.

    Rank j receives piece j of everyone's tensors in one all-to-all, and returns its average in
    one all-gather. Both run on `device`, and each result is on its own tensor's device.
    """
    if ranks.size == 1 or not tensors:
        return tensors, []
    own = [_padded(tensor.to(device), ranks.size) for tensor in tensors]
    for values, error in zip(own, errors, strict=True):
        values += 0 if error is None else error.worker.to(device)
    sizes = [len(values) // ranks.size for values in own]

    outgoing = _compress(own, ranks.size, sum_squares)
    incoming = torch.empty_like(outgoing)
    distributed.all_to_all_single(incoming, outgoing, group=ranks.group)
    served = [functools.reduce(torch.add, p) * (1 / ranks.size) for p in _expand(incoming, sizes)]
    for values, error in zip(served, errors, strict=True):
        values += 0 if error is None else error.server.to(device)

    distributed.all_gather(list(incoming), _compress(served, 1, sum_squares)[0], group=ranks.group)
    averages = map(_like, tensors, _expand(incoming, sizes))
    lost = zip(tensors, own, served, strict=True)
    return list(averages), [Errors(a.to(t.device), b.to(t.device)) for t, a, b in lost]


def _like(tensor: Tensor, values: Tensor) -> Tensor:
    """`values` without any padding, in the shape and on the device of `tensor`."""
    return values.flatten()[: tensor.numel()].view(tensor.shape).to(tensor.device)


def _padded(tensor: Tensor, world_size: int) -> Tensor:
    """A copy, padded as DeepSpeed pads it, so that the signs of each rank's piece fill bytes."""
    multiple = world_size * math.lcm(world_size, 8)
    return torch.cat([tensor.flatten(), tensor.new_zeros(-tensor.numel() % multiple)]).float()


def _bit_weights(device: torch.device) -> Tensor:
    return 2 ** torch.arange(8, dtype=torch.uint8, device=device)


def _root_mean_squares(vectors: Sequence[Tensor], sum_squares: SumSquares) -> Tensor:
    squares = sum_squares(vectors)
    means = squares / squares.new_tensor([max(len(values), 1) for values in vectors])
    # torch's fp32 root differs between devices, so the root is taken in float64 and then rounded.
    return means.float().double().sqrt().float()


def _compress(vectors: Sequence[Tensor], pieces: int, sum_squares: SumSquares) -> Tensor:
    """Compress the vectors into a row of bytes for each piece: all scales, then the sign bits.

    The vectors are overwritten with what the compression lost.
    """
    scales = _root_mean_squares(vectors, sum_squares)
    signs, weights = [], _bit_weights(vectors[0].device)
    for values, scale in zip(vectors, scales, strict=True):
        positive = values >= 0
        values -= torch.where(positive, scale, -scale)
        bits = positive.view(pieces, len(values) // pieces // 8, 8)
        signs.append((bits * weights).sum(2, dtype=torch.uint8))
    return torch.cat([scales.view(torch.uint8).expand(pieces, -1), *signs], 1)


def _expand(rows: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """Undo `_compress`. Return, for each vector, a matrix with one row from each rank."""
    scale_bytes, *signs = rows.split([4 * len(sizes), *(size // 8 for size in sizes)], 1)
    scales, weights = scale_bytes.contiguous().view(torch.float32), _bit_weights(rows.device)
    return [
        torch.where((own[..., None] & weights).flatten(1) != 0, scale[:, None], -scale[:, None])
        for own, scale in zip(signs, scales.T, strict=True)
    ]
