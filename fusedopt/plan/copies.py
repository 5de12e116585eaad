"""Adds up sums that other processes may hold too, and counts the copies of a tensor only once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, distributed

from fusedopt._torch import local
from fusedopt.distributed import collectives
from fusedopt.distributed.dtensors import Peers
from fusedopt.distributed.meshes import Meshes
from fusedopt.lang.gradients import GradStatistics
from fusedopt.lang.tracer import trace
from fusedopt.plan.batch import Batch
from fusedopt.plan.workspace import StepContext
from fusedopt.state.offload import ring

#: A fingerprint covers at most this many elements of a gradient, evenly spread.
_SAMPLE = 1024
_SUM_OF_ELEMENTS = trace(GradStatistics()).sweeps[0].terms[0]


class Source(NamedTuple):
    """Which processes hold the tensors whose sums share one array."""

    #: The processes that hold their other shards.
    holders: Sequence[Peers]
    #: "sub-mesh" if the tensors' mesh leaves out some processes, and "plain" if they are not
    #: DTensors. None if their mesh has every process, or if there is only one process.
    scope: Literal["sub-mesh", "plain", None]

    @staticmethod
    def of(batch: Batch, meshes: Meshes | None) -> Source:
        sharding, param_index = batch.key.sharding, batch.infos[0].param_index
        holders = sharding.holders(_SUM_OF_ELEMENTS) if sharding else ()
        if meshes and param_index in meshes.on_sub_meshes:
            return Source(holders, "sub-mesh")
        return Source(holders, "plain" if meshes and param_index in meshes.plain else None)


class Held(NamedTuple):
    """Sums of some tensors that have a `scope`. The last axis has a column for each parameter."""

    #: These are complete over the shards, and not negative.
    sums: Tensor
    source: Source
    #: For the column of each of the tensors, its place in the step's lists.
    places: Mapping[int, int]


def total_of_others(
    held: Sequence[Held], like: Tensor, meshes: Meshes, step: StepContext
) -> Tensor:
    """For each parameter, the total of what all processes have `held`, in the shape of `like`.

    Processes may hold different tensors under one index, such as experts, or copies of one tensor,
    and only the values tell the two cases apart. Tensors count once if they have equal sums, and
    their gradients have equal fingerprints.
    """
    shape = 2, distributed.get_world_size(), *like.shape
    rows = like.new_zeros(shape)
    sums, prints = rows[:, distributed.get_rank()]
    own = [(_fingerprints(each, step), each.source.holders, False) for each in held]
    collectives.all_reduce(own)
    for each, (own_prints, _, _) in zip(held, own, strict=True):
        # The all-reduce of peaks needs the sign bit clear, and a NaN may have it set.
        sums.add_(each.sums.to(rows.device)).abs_()
        prints.add_(own_prints.to(rows.device))
    # A sum would count a process twice if two of these groups reach it.
    collectives.all_reduce([(rows, meshes.everyone, True)])
    # Sorting by both keys brings the copies of a tensor together.
    for key in (1, 0):
        rows = rows.gather(1, rows[key].argsort(dim=0, stable=True).expand(shape))
    is_copy = (rows[:, 1:] == rows[:, :-1]).all(0)
    return rows[0, 0] + torch.where(is_copy, 0, rows[0, 1:]).sum(0)


def _fingerprints(held: Held, step: StepContext) -> Tensor:
    """For each parameter, a whole number that depends on the bits of a gradient's sample."""
    device = held.sums.device
    samples = torch.zeros(held.sums.shape[-1], _SAMPLE, dtype=torch.float32, device=device)
    # After a failed rank check, a process repeats the collectives with no gradients.
    for column, place in held.places.items() if step.grads else ():
        grad = local(step.grads[place]).detach()
        if grad.device != device:
            ring.finish_copies()
        flat = (torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad).flatten()
        sample = flat[:: flat.numel() // _SAMPLE + 1]
        samples[column, : len(sample)] = sample
    weights = torch.arange(1, 2 * _SAMPLE, 2, device=device)
    # Below this prime, the fingerprints of all shards add up exactly in float64.
    return ((samples.view(torch.int32) * weights).sum(1) % (2**31 - 1)).double()
