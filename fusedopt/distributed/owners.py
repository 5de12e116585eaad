"""Runs a function on whole tensors that exist only as shards, on one process for each tensor.

That process is the tensor's **owner**. For each dimension of the mesh, one all-to-all brings every
tensor's shards to its owner, and a second takes the results back. So the number of collectives does
not depend on the number of tensors.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, distributed

from fusedopt.distributed.dtensors import Cut, Peers


class Job(NamedTuple):
    #: This process's shards of several tensors of one shape, stacked along a new first axis.
    shards: Tensor
    whole_shape: tuple[int, ...]
    #: The work on one tensor, in any unit that all jobs share.
    cost: int
    #: The function to run. It overwrites a stack of whole tensors in place.
    function: Callable[[Tensor], None]


def run_on_whole_tensors(jobs: Sequence[Job], cuts: Sequence[Cut]) -> None:
    """Overwrite each job's shards with their part of its function's result.

    `cuts` are in the order in which they divide the whole tensor. This undoes the last cut, and
    recurses for the earlier ones. Every process must pass matching jobs, in the same order.
    """
    if not cuts:
        for job in (job for job in jobs if job.shards.numel()):
            job.function(job.shards)
        return
    *earlier, (peers, axis) = cuts
    size, rank, dim = peers.group.size(), peers.group.rank(), axis + 1
    lengths = [_length_after(earlier, axis, job.whole_shape[axis]) for job in jobs]
    # The last shards may be shorter than the others, and travel padded to the same length.
    padded = [
        _resized(job.shards, dim, -(-n // size)) for job, n in zip(jobs, lengths, strict=True)
    ]
    counts = share_out([(len(job.shards), job.cost) for job in jobs], size)
    # `by_owner[r][j]` is a view of the shards of job j that go to rank r.
    by_owner = list(zip(*map(torch.split, padded, counts), strict=True))
    pieces = [piece for own in by_owner for piece in own if piece.numel()]
    sizes = [sum(piece.numel() for piece in own) for own in by_owner]
    sizes_here = [sizes[rank]] * size

    received = _all_to_all([padded[0].new_empty(0), *pieces], sizes, sizes_here, peers)
    parts = _by_job(received.view(size, sizes[rank]), by_owner[rank], dim)
    joined = [
        job._replace(shards=_resized(part.flatten(dim, dim + 1), dim, length).contiguous())
        for job, part, length in zip(jobs, parts, lengths, strict=True)
    ]
    run_on_whole_tensors(joined, earlier)
    for part in parts:
        result = _resized(joined.pop(0).shards, dim, size * part.shape[dim + 1])
        # If joining the shards made no copy, the function has already written to `received`.
        if result.data_ptr() != part.data_ptr():
            part.copy_(result.view(part.shape))

    returned, start = _all_to_all([received], sizes_here, sizes, peers), 0
    for piece in pieces:
        piece.copy_(returned[start : (start := start + piece.numel())].view(piece.shape))
    for job, own in zip(jobs, padded, strict=True):
        if own is not job.shards:
            job.shards.copy_(_resized(own, dim, job.shards.shape[dim]))


def share_out(stacks: Sequence[tuple[int, int]], ranks: int) -> list[list[int]]:
    """Return, for each stack, how many of its tensors each rank takes.

    Each stack is given as its number of tensors and the cost of one tensor. It is divided evenly,
    and the tensors left over go to the rank with the least work so far, the most costly first.
    """
    counts = [[length // ranks] * ranks for length, _ in stacks]
    loads = [(0, rank) for rank in range(ranks)]
    for number in sorted(range(len(stacks)), key=lambda number: -stacks[number][1]):
        length, cost = stacks[number]
        for _ in range(length % ranks):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + cost, rank))
            counts[number][rank] += 1
    return counts


def _length_after(cuts: Sequence[Cut], axis: int, length: int) -> int:
    """The length of this process's part of `axis` after `cuts`, which split as torch.chunk does."""
    for group in (cut.peers.group for cut in cuts if cut.axis == axis):
        piece = -(-length // group.size())
        length = max(0, min(piece, length - piece * group.rank()))
    return length


def _by_job(received: Tensor, own: Sequence[Tensor], dim: int) -> list[Tensor]:
    """Split `received`, whose row r came from rank r, into a view for each job.

    Each view has the shape of that job's item in `own`, with an axis for the ranks added at `dim`.
    """
    columns = received.split([shards.numel() for shards in own], 1)
    views = (c.view(len(received), *shards.shape) for c, shards in zip(columns, own, strict=True))
    return [view.movedim(0, dim) for view in views]


def _resized(tensor: Tensor, dim: int, length: int) -> Tensor:
    """Shorten an axis, or lengthen it with zeros."""
    if (lacking := length - tensor.shape[dim]) <= 0:
        return tensor.narrow(dim, 0, length) if lacking else tensor
    return torch.cat(
        [tensor, tensor.new_zeros(*tensor.shape[:dim], lacking, *tensor.shape[dim + 1 :])], dim
    )


def _all_to_all(
    pieces: Sequence[Tensor], sizes: list[int], incoming: list[int], peers: Peers
) -> Tensor:
    joined = torch.cat([piece.flatten() for piece in pieces]) if len(pieces) > 1 else pieces[0]
    # Under CPU offload, the shards must first move to the device on which the mesh communicates.
    sent = joined if joined.device.type == peers.device_type else joined.to(peers.device_type)
    received = sent.new_empty(sum(incoming))
    distributed.all_to_all_single(received, sent, incoming, sizes, peers.group)
    return received.to(joined.device)
