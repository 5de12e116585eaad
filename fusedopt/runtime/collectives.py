"""Completes the results that shards have computed apart."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from fusedopt.runtime.sharding import Peers


class Part(NamedTuple):
    values: Tensor
    holders: Sequence[Peers]
    is_peak: bool = False


def in_step(runs: Iterable[Iterator[list[Part]]]) -> None:
    """Take all runs to their next pause, complete their parts together, and so on to the end."""
    for parts in zip_longest(*runs, fillvalue=()):
        complete(chain.from_iterable(parts))


def complete(parts: Iterable[Part]) -> None:
    """In place, with one all-reduce for each process group; or two, if sums and peaks meet.

    Every process lists its parts in the order of the parameters, so all call in the same order.
    """
    alike = defaultdict(list)
    for values, holders, is_peak in parts:
        for peers in holders:
            alike[peers, is_peak].append(values)
    for ((group, device_type), is_peak), tensors in alike.items():
        # Offloaded shards are not where their mesh communicates.
        device = next((t.device for t in tensors if t.device.type == device_type), device_type)
        joined = torch.cat([tensor.flatten().to(device, torch.float64) for tensor in tensors])
        if is_peak:
            # Magnitudes are ordered as their bits are, and so a NaN prevails on every back end.
            torch.distributed.all_reduce(
                joined.view(torch.int64), torch.distributed.ReduceOp.MAX, group
            )
        else:
            torch.distributed.all_reduce(joined, group=group)
        for tensor, piece in zip(tensors, joined.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(piece.view_as(tensor))
