"""Decides whether the paged classes offload their state.

bitsandbytes pages only when the GPU runs short, so most runs that name a paged class never page,
and would only be slowed by it. Here the size of the state decides, before any of it exists.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections import Counter

import torch

from fusedopt._torch import local
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.state.spec import StateSpec

#: State is offloaded if it would take more than this share of a GPU's memory.
LARGEST_SHARE = 0.1

#: All paged optimizers count together, because torchtune builds one for each parameter. Each has
#: its bytes on each GPU, or None if nobody has needed them yet.
_paged = weakref.WeakKeyDictionary[FusedOptimizer, Counter[torch.device] | None]()


def register(optimizer: FusedOptimizer) -> None:
    _paged[optimizer] = None


def should_offload(optimizer: FusedOptimizer) -> bool:
    own = _paged[optimizer] = _state_bytes(optimizer)
    if not own:
        return False
    total = Counter[torch.device]()
    for other, known in list(_paged.items()):
        # A model may have moved to its GPU since its bytes were found to be none.
        _paged[other] = known or _state_bytes(other)
        total.update(_paged[other])
    for device in own:
        if total[device] > LARGEST_SHARE * torch.cuda.get_device_properties(device).total_memory:
            _report(device, total[device])
            return True
    return False


def _state_bytes(optimizer: FusedOptimizer) -> Counter[torch.device]:
    sizes, shared = Counter[torch.device](), optimizer._settings()
    for group in optimizer.param_groups:
        rule, settings = optimizer._schema.rule_of(group), shared.of_group(group)
        for param in (p for p in group["params"] if p.requires_grad and local(p).is_cuda):
            spec = StateSpec.of(param, param.dtype, rule, settings)
            sizes[local(param).device] += sum(map(spec.nbytes, spec.format.state_tensors))
    return sizes


@functools.cache
def _report(device: torch.device, nbytes: int) -> None:
    print(
        f"fusedopt: the paged optimizer's state would take {nbytes / 2**30:.1f} GiB of {device}, "
        "so it stays in the host's memory. To keep it on the GPU, pass offload_state=False",
        file=sys.stderr,
    )
