"""DTensors: which piece of each this process holds, and who holds the rest."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from fusedopt.backends.interface import local
from fusedopt.lang.extents import ELEMENTS, TENSOR, Extent
from fusedopt.lang.program import Term
from fusedopt.runtime import layout


class Peers(NamedTuple):
    """The processes along one dimension of a mesh."""

    group: Any
    device_type: str


class Spread(NamedTuple):
    """For each dimension of a mesh, the extents that it cuts."""

    cuts: tuple[tuple[Peers, frozenset[Extent]], ...] = ()

    def holders(self, term: Term) -> list[Peers]:
        """Those who have other parts of the same result. Replicas have the same part."""
        return [peers for peers, cut in self.cuts if term.over in cut and term.per not in cut]


def _dtensor_module() -> Any:
    """None until someone has imported it, which takes a second. Until then there is no DTensor."""
    return sys.modules.get("torch.distributed.tensor")


def is_dtensor(tensor: object) -> bool:
    module = _dtensor_module()
    return module is not None and isinstance(tensor, module.DTensor)


def _cut_axes(tensor: Any) -> list[int | None]:
    """For each dimension of the mesh, the axis that it cuts."""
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
    if where(param) != where(grad):
        raise RuntimeError(
            f"{name} is {describe(param)}, but its gradient is {describe(grad)}; place them alike "
            "before the step, as in p.grad = p.grad.redistribute(placements=p.placements)"
        )


def _leaves_one_block(param: Any, index: int) -> bool:
    placement = param.placements[index]
    if not hasattr(placement, "split_factor"):
        return bool(placement.is_replicate() or placement.is_shard())
    # FSDP2 over tensor parallelism: the later dimensions of the mesh cut this axis first.
    later = list(zip(param.placements, param.device_mesh.shape, strict=True))[index + 1 :]
    return bool(
        placement.split_factor == math.prod(n for p, n in later if p.is_shard(placement.dim))
    )


def where(tensor: Any) -> object:
    """Equal for tensors that are placed alike."""
    return (tensor.device_mesh, tuple(tensor.placements)) if is_dtensor(tensor) else None


def describe(tensor: Any) -> str:
    return (
        f"placed as {tensor.placements} on {tensor.device_mesh}" if where(tensor) else "no DTensor"
    )


def check_numbering(param: Tensor, name: str) -> None:
    if len({axis for axis in _cut_axes(param) if axis}) > 1:
        raise RuntimeError(
            f"{name} is {describe(param)}; stochastic rounding can follow one sharded axis beside "
            "axis 0"
        )


def corner(param: Any) -> tuple[int, ...]:
    """The index, in the whole tensor, of this process's first element."""
    starts, sizes = [0] * param.ndim, list(param.shape)
    cuts = [(dim, axis) for dim, axis in enumerate(_cut_axes(param)) if axis is not None]
    # Each cut is torch.chunk's. A strided one comes after the others.
    plain = [cut for cut in cuts if not hasattr(param.placements[cut[0]], "split_factor")]
    for dim, axis in [*plain, *reversed([cut for cut in cuts if cut not in plain])]:
        piece = -(-sizes[axis] // param.device_mesh.size(dim))
        skipped = min(piece * param.device_mesh.get_local_rank(dim), sizes[axis])
        starts[axis], sizes[axis] = starts[axis] + skipped, min(piece, sizes[axis] - skipped)
    return tuple(starts)


def spread(param: Any, extents: Iterable[Extent]) -> Spread | None:
    if not is_dtensor(param):
        return None
    cuts = []
    for dim, axis in enumerate(_cut_axes(param)):
        mesh = param.device_mesh
        if mesh.size(dim) > 1:
            cut = frozenset(extent for extent in extents if axis in extent.kept_axes(param.ndim))
            cuts.append((Peers(mesh.get_group(dim), mesh.device_type), cut))
    return Spread(tuple(cuts))


def place_of_state(param: Any, extent: Extent) -> Any:
    """As `where` gives it. State is cut along with the axes that it keeps."""
    if extent == TENSOR or not is_dtensor(param):
        return None
    module, kept = _dtensor_module(), list(extent.kept_axes(param.ndim))
    placements = []
    for placement, axis in zip(param.placements, _cut_axes(param), strict=True):
        if axis not in kept:
            placement = module.Replicate()
        elif extent.axis is None and kept.index(axis) != axis:
            stride = (
                {"split_factor": placement.split_factor}
                if hasattr(placement, "split_factor")
                else {}
            )
            placement = type(placement)(kept.index(axis), **stride)
        placements.append(placement)
    return param.device_mesh, tuple(placements)


def as_state(shard: Tensor, param: Tensor, extent: Extent) -> Tensor:
    """`shard`, as a DTensor if the parameter is one."""
    if (place := place_of_state(param, extent)) is None:
        return shard
    shape = type(param.shape)(extent.state_shape(param.shape))
    strides = param.stride() if extent == ELEMENTS else layout.row_major(shape)
    whole: Tensor = _dtensor_module().DTensor.from_local(shard, *place, shape=shape, stride=strides)
    return whole


def own_part(state: Tensor, param: Tensor, extent: Extent) -> Tensor:
    """This process's part of state that is placed as it should be, or that is whole."""
    if is_dtensor(state) or place_of_state(param, extent) is None:
        return local(state)
    state = state.reshape(extent.broadcast_shape(param.shape))
    for axis in extent.kept_axes(param.ndim):
        state = state.narrow(axis, corner(param)[axis], local(param).shape[axis])
    return state
