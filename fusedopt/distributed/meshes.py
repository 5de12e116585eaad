"""Which processes an optimizer steps together with, as told by the meshes of its DTensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from fusedopt.distributed import dtensors
from fusedopt.distributed.dtensors import Peers
from fusedopt.distributed.flattening import has_several_ranks


class Mesh(NamedTuple):
    #: The processes along each dimension that has more than one.
    peers: tuple[Peers, ...]
    #: The indices of the parameters that live on this mesh.
    param_indices: frozenset[int]


class Meshes(NamedTuple):
    """The meshes of all of an optimizer's parameters, whether they have a gradient or not.

    Processes that list their parameters in the same order list their meshes in the same order.
    """

    #: The meshes that this process belongs to, smallest first. So a mesh that spans all processes,
    #: if there is one, comes last.
    each: tuple[Mesh, ...]
    #: An all-reduce over each of these in turn reaches every process of those meshes.
    everyone: tuple[Peers, ...]
    #: The indices of the DTensors whose mesh leaves out some of the processes, or this one.
    on_sub_meshes: frozenset[int]
    #: The indices of the parameters that are no DTensors.
    plain: frozenset[int]

    @property
    def has_others(self) -> bool:
        """Whether processes may hold different tensors under one index."""
        return bool(self.plain or self.on_sub_meshes)

    @staticmethod
    def of_groups(groups: Iterable[Mapping[str, Any]]) -> Meshes | None:
        """The meshes of these groups, or None if no parameter is shared with another process."""
        if not has_several_ranks():
            return None
        params = (param for group in groups for param in group["params"])
        param_indices: dict[Any, set[int]] = defaultdict(set)
        for param_index, param in enumerate(params):
            place = dtensors.placement_of(param)
            param_indices[place[0] if place else None].add(param_index)
        plain = frozenset(param_indices.pop(None, ()))
        own = sorted((m for m in param_indices if m.get_coordinate() is not None), key=_size)
        ranks = {mesh: set(mesh.mesh.flatten().tolist()) for mesh in own}
        every_rank = set[int]().union(*ranks.values())
        if len(every_rank) < 2:
            return None
        each = tuple(
            Mesh(tuple(dtensors.peers_of(m).values()), frozenset(param_indices[m])) for m in own
        )
        spanning = [mesh for mesh in own if ranks[mesh] == every_rank]
        # Without a mesh that has every process, it takes all the meshes to reach them.
        reaching = each[-1:] if spanning else each
        everyone = tuple(dict.fromkeys(peers for mesh in reaching for peers in mesh.peers))
        others = (found for mesh, found in param_indices.items() if mesh not in spanning)
        return Meshes(each, everyone, frozenset().union(*others), plain)


def _size(mesh: Any) -> int:
    return int(mesh.size())
