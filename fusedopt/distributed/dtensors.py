"""DTensors: which part of each this process holds, and which processes hold the rest."""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedopt._torch import local, split_factor, with_shard
from fusedopt.lang.extents import ELEMENTS, TENSOR, Blocks, Extent
from fusedopt.lang.program import Program, Term


class Shard(NamedTuple):
    """The part of a tensor that this process holds, which for a plain tensor is all of it.

    Kernels see real numbers, so a complex tensor has one more axis, of length 2.
    """

    shape: tuple[int, ...]
    whole_shape: tuple[int, ...]
    global_offset: tuple[int, ...]

    @staticmethod
    def of(param: Tensor) -> Shard:
        pair, start = ((2,), (0,)) if param.is_complex() else ((), ())
        return Shard((*local(param).shape, *pair), (*param.shape, *pair), _offset(param) + start)

    def numbering(self) -> tuple[int, int, int]:
        """The first element's index in the whole tensor, the length of a run, and the gap after it.

        If two axes after the first are cut, the gaps are not all equal. The numbers are then no
        true indices, but they still serve stochastic rounding, and replicas agree on them.
        """
        first, run, gap = 0, 1, 0
        for axis, (size, whole, offset) in enumerate(zip(*self, strict=True)):
            first = first * whole + offset
            if axis > 0 and size != whole:
                run = math.prod(self.shape[axis:])
                gap = math.prod(self.whole_shape[axis:]) - run
        return first, max(run, 1), gap


class Peers(NamedTuple):
    """The processes along one dimension of a device mesh."""

    group: Any
    device_type: str


class Cut(NamedTuple):
    """One dimension of a mesh, and the axis that it cuts."""

    peers: Peers
    axis: int


class Sharding(NamedTuple):
    """For each dimension of a mesh: its processes, and the extents that are cut between them."""

    cuts: tuple[tuple[Peers, frozenset[Extent]], ...]
    #: The cuts in the order in which they divide the whole tensor. Empty unless the rule has a
    #: `transform`, which needs the shards gathered.
    in_order: tuple[Cut, ...] = ()

    def holders(self, term: Term) -> tuple[Peers, ...]:
        """The processes that hold other parts of this sum. Replicas hold the same part."""
        return tuple(peers for peers, cut in self.cuts if term.over in cut and term.per not in cut)


def _dtensor_module() -> Any:
    """torch's DTensor module, or None if the user has not imported it, and so has no DTensors.

    Importing it here would take about a second.
    """
    return sys.modules.get("torch.distributed.tensor")


def is_dtensor(tensor: object) -> bool:
    module = _dtensor_module()
    return module is not None and isinstance(tensor, module.DTensor)


def placement_of(tensor: Any) -> Any:
    """A DTensor's mesh and placements, or None for a plain tensor."""
    return (tensor.device_mesh, tuple(tensor.placements)) if is_dtensor(tensor) else None


def describe(tensor: Any) -> str:
    if not is_dtensor(tensor):
        return "no DTensor"
    return f"placed as {tensor.placements} on {tensor.device_mesh}"


def _cut_axes(tensor: Any) -> list[int | None]:
    """For each dimension of the mesh, the axis that it cuts, or None if it replicates."""
    placements = tensor.placements if is_dtensor(tensor) else ()
    return [None if p.is_replicate() else p.dim % tensor.ndim for p in placements]


def check_placements(param: Any, grad: Tensor, name: str) -> None:
    if is_dtensor(param):
        if param.device_mesh.get_coordinate() is None:
            raise RuntimeError(f"{name} lives on a mesh that this process is not part of")
        for index, placement in enumerate(param.placements):
            if not _leaves_one_block(param, index):
                raise RuntimeError(
                    f"{name} has the placement {placement!r}; fusedopt takes Shard and Replicate"
                )
    if placement_of(param) != placement_of(grad):
        raise RuntimeError(
            f"{name} is {describe(param)}, but its gradient is {describe(grad)}; place them alike "
            "before the step, as in p.grad = p.grad.redistribute(placements=p.placements)"
        )


def _leaves_one_block(param: Any, index: int) -> bool:
    """Whether a placement gives each process one contiguous block of the whole tensor."""
    placement = param.placements[index]
    if (factor := split_factor(placement)) is None:
        return bool(placement.is_replicate() or placement.is_shard())
    # Under FSDP2 over tensor parallelism, the later dimensions of the mesh cut this axis first.
    later = list(zip(param.placements, param.device_mesh.shape, strict=True))[index + 1 :]
    return bool(factor == math.prod(n for p, n in later if p.is_shard(placement.dim)))


def check_whole_blocks(param: Any, blocks: Blocks, name: str) -> None:
    """Raise unless every shard of the 8-bit state has whole blocks, and so its own exponents."""
    axes = _cut_axes(param)
    for axis in {axis for axis in axes if axis is not None and axis >= blocks.axis}:
        ranks = math.prod(param.device_mesh.size(d) for d, cut in enumerate(axes) if cut == axis)
        is_even = axis == blocks.axis and param.shape[axis] % ranks == 0
        is_whole = math.prod(param.shape[axis:]) % (blocks.size * ranks) == 0
        if ranks > 1 and not (is_even and is_whole):
            raise RuntimeError(
                f"{name} of shape {list(param.shape)} is {describe(param)}, which cuts through the "
                f"blocks of {blocks.size} elements that 8-bit state needs; put it in a group "
                "with state_dtype=torch.float32"
            )


def _cuts_in_order(param: Any) -> list[tuple[int, int]]:
    """The (mesh dimension, axis) of each cut, in the order made. Strided placements cut last."""
    cuts = [(dim, axis) for dim, axis in enumerate(_cut_axes(param)) if axis is not None]
    plain = [cut for cut in cuts if split_factor(param.placements[cut[0]]) is None]
    return [*plain, *reversed([cut for cut in cuts if cut not in plain])]


def _offset(param: Any) -> tuple[int, ...]:
    """The index, in the whole tensor, of this process's first element."""
    starts, sizes = [0] * param.ndim, list(param.shape)
    # Each dimension cuts as torch.chunk does.
    for dim, axis in _cuts_in_order(param):
        piece = -(-sizes[axis] // param.device_mesh.size(dim))
        skipped = min(piece * param.device_mesh.get_local_rank(dim), sizes[axis])
        starts[axis], sizes[axis] = starts[axis] + skipped, min(piece, sizes[axis] - skipped)
    return tuple(starts)


def peers_of(mesh: Any) -> dict[int, Peers]:
    """The processes along each dimension of `mesh` that has more than one."""
    dims = (dim for dim in range(mesh.ndim) if mesh.size(dim) > 1)
    return {dim: Peers(mesh.get_group(dim), mesh.device_type) for dim in dims}


def sharding_of(param: Any, program: Program) -> Sharding | None:
    if not is_dtensor(param):
        return None
    axes, extents, by_dim = _cut_axes(param), program.slots, peers_of(param.device_mesh)
    cuts = (
        (peers, frozenset(each for each in extents if axes[dim] in each.kept_axes(param.ndim)))
        for dim, peers in by_dim.items()
    )
    in_order = (Cut(by_dim[dim], axis) for dim, axis in _cuts_in_order(param) if dim in by_dim)
    return Sharding(tuple(cuts), tuple(in_order) if program.transforms else ())


def state_placement(param: Any, extent: Extent) -> Any:
    """The mesh and placements that a state with this `extent` must have, or None if it is plain.

    The state is sharded like the parameter along the axes that it keeps, and replicated otherwise.
    """
    if extent == TENSOR or not is_dtensor(param):
        return None
    kept, placements = list(extent.kept_axes(param.ndim)), []
    for placement, axis in zip(param.placements, _cut_axes(param), strict=True):
        if axis not in kept:
            placement = _dtensor_module().Replicate()
        elif extent.axis is None and kept.index(axis) != axis:
            factor = split_factor(placement)
            stride = {} if factor is None else {"split_factor": factor}
            placement = type(placement)(kept.index(axis), **stride)
        placements.append(placement)
    return param.device_mesh, tuple(placements)


def as_state(shard: Tensor, param: Tensor, extent: Extent) -> Tensor:
    """Wrap a shard of state in a DTensor, if the parameter is one."""
    if (place := state_placement(param, extent)) is None:
        return shard
    like = (
        param if extent == ELEMENTS else torch.empty(extent.state_shape(param.shape), device="meta")
    )
    wrap = _dtensor_module().DTensor.from_local
    # FSDP2's CPU offload keeps a shard off its mesh's device, and the state must stay beside it.
    return with_shard(wrap(shard.to("meta"), *place, shape=like.shape, stride=like.stride()), shard)


def own_part(state: Tensor, param: Tensor, extent: Extent) -> Tensor:
    """This process's part of `state`, which is either placed correctly or a whole plain tensor."""
    if is_dtensor(state) or state_placement(param, extent) is None:
        return local(state)
    state = state.reshape(extent.broadcast_shape(param.shape))
    starts, sizes = list(_offset(param)), extent.broadcast_shape(local(param).shape)
    if isinstance(extent, Blocks):
        starts[extent.axis] = (
            starts[extent.axis] * math.prod(param.shape[extent.axis + 1 :]) // extent.size
        )
    for axis in extent.kept_axes(len(sizes)):
        state = state.narrow(axis, starts[axis], sizes[axis])
    return state
