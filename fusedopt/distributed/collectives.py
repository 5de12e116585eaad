"""Combines the sums and peaks that each process has computed over its own shards."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, distributed

from fusedopt.distributed.dtensors import Peers


def all_reduce(parts: Iterable[tuple[Tensor, Sequence[Peers], bool]]) -> None:
    """Reduce each `(values, holders, is_peak)` in place over the processes in `holders`.

    Each process group takes one all-reduce for all its sums, and one for all its peaks. Every
    process lists its parts in the order of the parameters, so all make the same calls in turn.
    """
    alike = defaultdict(list)
    for values, holders, is_peak in parts:
        for peers in holders:
            alike[peers, is_peak].append(values)
    for ((group, device_type), is_peak), tensors in alike.items():
        # Under CPU offload, the values must first move to the device on which the mesh
        # communicates.
        device = next((t.device for t in tensors if t.device.type == device_type), device_type)
        joined = torch.cat([tensor.flatten().to(device, torch.float64) for tensor in tensors])
        if is_peak:
            # As integers, magnitudes keep their order and a NaN is the largest, so it prevails.
            distributed.all_reduce(joined.view(torch.int64), distributed.ReduceOp.MAX, group)
        else:
            distributed.all_reduce(joined, group=group)
        for tensor, piece in zip(tensors, joined.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(piece.view_as(tensor))
