"""Bounds the scratch memory that grows with the parameters: staging copies, and stacks.

Parameters that need much of it are divided among several batches, which use one area in turn.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from fusedopt.lang.extents import ELEMENTS
from fusedopt.plan.params import BatchKey, ParamInfo
from fusedopt.plan.stacks import Stack, cuts_of
from fusedopt.plan.workspace import WorkspaceLayout, WorkspaceView

#: A batch has at most this many elements in its stacks, or else in its staging copies. A larger
#: tensor is a batch by itself. Stacks are large, because batched matrix products gain from that.
MOST_STACKED, MOST_STAGED = 2**25, 2**22

#: Some parameters, and their places in the lists of a `StepContext`.
Members = tuple[list[ParamInfo], list[int]]


class Scratch(NamedTuple):
    """The scratch memory of one batch."""

    stacks: Sequence[Stack] = ()
    #: Each parameter's part of its stack.
    transformed: Sequence[WorkspaceView] = ()
    #: The staging copies, by the parameter's row in the batch and by "param" or "grad".
    staged: Mapping[tuple[int, str], WorkspaceView] = {}
    #: Whether other batches overwrite all this when they run.
    is_shared: bool = False


def divide(members: Members, has_peers: bool) -> Iterator[Members]:
    """Divide the parameters of one key into batches.

    All ranks must form the same batches. So sizes come from whole shapes, and with `has_peers`,
    staging copies do not count, because they depend on each rank's strides. Shards that must be
    gathered stay in one batch, so that one all-to-all serves them.
    """
    key, pairs = members[0][0].key, list(zip(*members, strict=True))
    if key.program.transforms and not cuts_of(key):
        pairs.sort(key=lambda pair: _stack_of(pair[0]))
        most = MOST_STACKED
    elif not (key.program.transforms or has_peers) and any(info.staged for info in members[0]):
        most = MOST_STAGED
    else:
        yield members
        return
    batches: list[list[tuple[int, ParamInfo]]] = [[]]
    size = 0
    for info, place in pairs:
        numel = math.prod(info.shard.whole_shape) if key.program.transforms or info.staged else 0
        if size and numel and size + numel > most:
            batches.append([])
            size = 0
        size += numel
        batches[-1].append((place, info))
    for batch in map(sorted, batches):
        yield [info for _, info in batch], [place for place, _ in batch]


def place(
    batches: Sequence[Members], workspaces: Mapping[torch.device, WorkspaceLayout]
) -> Iterator[Scratch]:
    """Reserve the scratch memory of each batch.

    Batches run one after another until each has to wait for the other processes or batches. A batch
    that is done with its memory by then shares one area with all such batches on its device. Any
    other batch gets an area of its own, because the next batch would overwrite its values.
    """
    #: An area is known by its device, and by the number of its batch unless it is shared.
    areas, sizes = {}, Counter[tuple[torch.device, int | None]]()
    for number, (infos, _) in enumerate(batches):
        key, is_staged = infos[0].key, any(info.staged for info in infos)
        if key.program.transforms or is_staged:
            waits = bool(key.sharding) and (is_staged or _waits_with_stacks(key))
            waits = waits or key.program.joins_tensors
            area = areas[number] = key.device, number if waits else None
            sizes[area] = max(sizes[area], _lay_out(infos, 0)[1])
    starts = {area: workspaces[area[0]].reserve(size) for area, size in sizes.items()}
    users = Counter(areas.values())
    for number, (infos, _) in enumerate(batches):
        if number in areas:
            scratch, _ = _lay_out(infos, starts[areas[number]])
            yield scratch._replace(is_shared=users[areas[number]] > 1)
        else:
            yield Scratch()


def _lay_out(infos: Sequence[ParamInfo], start: int) -> tuple[Scratch, int]:
    """Place a batch's memory from byte `start` of the workspace on. Also return where it ends."""
    key, stacks, parts, staged = infos[0].key, [], {}, {}

    def take(dtype: torch.dtype, shape: tuple[int, ...]) -> WorkspaceView:
        nonlocal start
        view = WorkspaceView(key.device, start, dtype, shape)
        # The next array must allow 16-byte accesses too.
        start += -(-math.prod(shape) * dtype.itemsize // 16) * 16
        return view

    in_stacks = sorted(infos, key=_stack_of) if key.program.transforms else []
    for alike in (list(run) for _, run in itertools.groupby(in_stacks, _stack_of)):
        shape = alike[0].shard.shape
        stacks.append(Stack(values := take(torch.bfloat16, (len(alike), *shape)), alike[0]))
        for number, info in enumerate(alike):
            offset = values.offset + 2 * number * math.prod(shape)
            parts[info.param_index] = values._replace(offset=offset, shape=shape)
    for row, info in enumerate(infos):
        for name, strides in info.staged.items():
            dtype = key.format.tensors[name].numbers.dtype
            # A shard's shape counts a complex number as two.
            shape = info.shard.shape[:-1] if dtype.is_complex else info.shard.shape
            staged[row, name] = take(dtype, shape)._replace(strides=strides)
    transformed = [parts[info.param_index] for info in infos] if stacks else []
    return Scratch(stacks, transformed, staged), start


def _stack_of(info: ParamInfo) -> tuple[tuple[int, ...], int]:
    return info.shard.whole_shape, info.group


def _waits_with_stacks(key: BatchKey) -> bool:
    """Whether the stacks hold values that are still needed when `Batch.phases` ends a phase."""
    if cuts_of(key):
        return True
    program, is_needed = key.program, False
    # Going backwards, `is_needed` says whether a later sweep reads what the stacks hold after this
    # one. A sharded batch ends a phase after every sweep with a reduction, and the sums of
    # `track_norms` count as reductions.
    for sweep in reversed(program.sweeps):
        if is_needed and sweep.terms:
            return True
        stages = (program.stages[index] for index in sweep.stages)
        reads = any(s.extent == ELEMENTS and s.reads & program.bf16_scratch for s in stages)
        is_needed = reads or (is_needed and not sweep.transforms)
    return False
