"""What a plan knows of a parameter."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch

from fusedopt.distributed.dtensors import Shard, Sharding
from fusedopt.lang import Rule
from fusedopt.lang.program import Program
from fusedopt.plan.slabs import Slabbing
from fusedopt.state.formats import ParamFormat
from fusedopt.state.layout import Strides

if TYPE_CHECKING:
    from fusedopt.plan.backend import Backend


@dataclass(frozen=True, eq=False)
class BatchKey:
    """What parameters must have in common for one kernel launch to serve them all."""

    device: torch.device
    backend: Backend
    #: The group's rule. `program` is its variant for the parameter's number of axes.
    rule: Rule
    program: Program
    format: ParamFormat
    sharding: Sharding | None
    #: None unless the rule works with lines, and the matrices are too small or thin for tiles.
    slabbing: Slabbing | None
    #: The names of the format's tensors that kernels need, and that are in the host's memory.
    offloaded: tuple[str, ...] = ()


class ParamInfo(NamedTuple):
    """A parameter that has passed validation. It holds no tensor, so it keeps no memory alive."""

    key: BatchKey
    shard: Shard
    #: The index of its group, and its own index among all of the optimizer's parameters.
    group: int
    param_index: int
    rounding_seed: int
    #: "param" or "grad" if kernels cannot use that tensor as it is, and work on a staging copy. The
    #: value is the copy's strides.
    staged: dict[str, Strides]
    #: Whether it has a step count. A tensor that is only scaled or measured has none.
    has_count: bool = False
    #: What `Backend.admit` has worked out for `Backend.lower`, so that no new plan repeats it.
    row: bytes = b""
