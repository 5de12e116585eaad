"""Lays out the values for a rule's `transform`, so that those of one shape form one stack.

A sweep writes the values to scratch memory in bf16, the rule's `transform` overwrites each stack,
and later sweeps read the result.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from fusedopt import devices
from fusedopt.distributed import owners
from fusedopt.distributed.dtensors import Cut
from fusedopt.lang import Rule
from fusedopt.lang.extents import ELEMENTS
from fusedopt.plan.backend import BatchKey, ParamInfo, StepContext, WorkspaceView
from fusedopt.plan.options import OptionTable
from fusedopt.plan.status import skip_flag_of

#: Parameters are divided into batches of at most this many elements; a larger tensor is a batch by
#: itself. This bounds the size of the scratch memory that batches share; see `Scratch`.
MOST_ELEMENTS = 2**25

#: Some entries, and their places in a snapshot's lists.
Members = tuple[list[ParamInfo], list[int]]


class Stack(NamedTuple):
    """The tensors of one shape and group, or this process's shards of them."""

    region: WorkspaceView
    first: ParamInfo


def cuts_of(key: BatchKey) -> tuple[Cut, ...]:
    """The cuts along which shards must be gathered before `transform` can work on the tensors."""
    cuts = key.sharding.in_order if key.sharding else ()
    return tuple(cut for cut in cuts if cut.axis >= key.program.rule.batch_axes)


def in_turns(key: BatchKey, members: Members) -> Iterator[Members]:
    """Divide a kind's parameters into batches of at most `MOST_ELEMENTS`, if it has a transform.

    Parameters whose shards must be gathered stay in one batch, so that one all-to-all serves them.
    """
    if not key.program.transforms or cuts_of(key):
        yield members
        return
    turns: list[list[tuple[int, ParamInfo]]] = [[]]
    size = 0
    for info, index in sorted(zip(*members, strict=True), key=lambda pair: _key(pair[0])):
        # Sizes come from whole shapes, and not from shards, so that all ranks form the same
        # batches.
        numel = math.prod(info.shard.whole_shape)
        if turns[-1] and size + numel > MOST_ELEMENTS:
            turns.append([])
            size = 0
        size += numel
        turns[-1].append((index, info))
    for turn in map(sorted, turns):
        yield [info for _, info in turn], [index for index, _ in turn]


class Scratch:
    """Decides which of a plan's batches keep their stacks in the same scratch memory.

    Batches run one after another until each has to wait for the other processes. A batch that is
    done with its stacks by then shares one area with all such batches on its device. Any other
    batch gets an area of its own, because the next batch would overwrite its values.
    """

    def __init__(self, batches: Sequence[tuple[BatchKey, Members]]) -> None:
        #: The area of each batch that has a transform, by the batch's number. A shared area is
        #: known by its device, and any other by the number of its batch.
        self._areas: dict[int, torch.device | int] = {}
        self._sizes: dict[torch.device | int, int] = {}
        self._starts: dict[torch.device | int, int] = {}
        for number, (key, (infos, _)) in enumerate(batches):
            if key.program.transforms:
                area = self._areas[number] = number if _waits_with_stacks(key) else key.device
                nbytes = sum(_aligned(stack[0], len(stack)) for stack in _alike(infos))
                self._sizes[area] = max(self._sizes.get(area, 0), nbytes)

    def start_of(self, number: int, reserve: Callable[[int], int]) -> int | None:
        """The first byte of the stacks of batch `number`, or None if its rule has no transform.

        `reserve` takes so many bytes of the batch's workspace, and returns where they start.
        """
        if (area := self._areas.get(number)) is None:
            return None
        if area not in self._starts:
            self._starts[area] = reserve(self._sizes[area])
        return self._starts[area]


def _waits_with_stacks(key: BatchKey) -> bool:
    """Whether the stacks hold values that are still needed when `Batch.phases` ends a round."""
    if cuts_of(key):
        return True
    if not key.sharding:
        return False
    program, is_needed = key.program, False
    # Going backwards, `is_needed` says whether a later sweep reads what the stacks hold after this
    # one. A sharded batch ends a round after every sweep with a reduction, and the sums of
    # `track_norms` count as reductions.
    for sweep in reversed(program.sweeps):
        if is_needed and sweep.terms:
            return True
        stages = (program.stages[index] for index in sweep.stages)
        reads = any(s.extent == ELEMENTS and s.reads & program.bf16_scratch for s in stages)
        is_needed = reads or (is_needed and not sweep.transforms)
    return False


def lay_out(infos: Sequence[ParamInfo], start: int) -> tuple[list[Stack], list[WorkspaceView]]:
    """Place the stacks from byte `start` of the workspace on. Also return each entry's region."""
    stacks, places = [], {}
    for alike in _alike(infos):
        device, shape = alike[0].key.device, alike[0].shard.shape
        stacks.append(
            Stack(WorkspaceView(device, start, torch.bfloat16, (len(alike), *shape)), alike[0])
        )
        for number, info in enumerate(alike):
            offset = start + 2 * number * math.prod(shape)
            places[info.param_index] = WorkspaceView(device, offset, torch.bfloat16, shape)
        start += _aligned(alike[0], len(alike))
    return stacks, [places[info.param_index] for info in infos]


def try_allocation(stacks: Sequence[Stack], options: OptionTable) -> None:
    """Allocate and free what the transforms will need, so that a lack of memory shows early.

    They run after the first sweeps have written state. On a GPU, torch keeps the freed block.
    """
    device, rule = stacks[0].region.device, stacks[0].first.key.program.rule
    sizes = (
        rule.transform_bytes(
            (region.shape[0], *first.shard.whole_shape), device, options.groups[first.group].values
        )
        for region, first in stacks
    )
    torch.empty(max(sizes), dtype=torch.uint8, device=device)


def transform(stacks: Sequence[Stack], step: StepContext) -> None:
    """Call the rule's `transform` on each stack. Stacks with equal cuts share all-to-alls."""
    device = stacks[0].region.device
    # A skipped step needs no transform. But reading the flag from a GPU would make the host wait,
    # so a GPU transforms anyway, and the skipped sweep ignores the result.
    status = step.buffers[device].status
    is_skipped = status is not None and devices.is_host(device) and bool(skip_flag_of(status))
    jobs: dict[tuple[Cut, ...], list[owners.Job]] = {}
    for region, first in stacks:
        function: Callable[[torch.Tensor], None] = _leave
        # After a failed vote, a process repeats the collectives only so that the others do not
        # hang. Such a step has no options, and nothing to transform.
        if step.options and not is_skipped:
            function = partial(_call, first.key.program.rule, step.options.of_group(first.group))
        if math.prod(first.shard.whole_shape):
            job = owners.Job(region.view(step), first.shard.whole_shape, _cost(first), function)
            jobs.setdefault(cuts_of(first.key), []).append(job)
    for cuts, own in jobs.items():
        owners.run_on_whole_tensors(own, cuts)


def _cost(info: ParamInfo) -> int:
    """The work of multiplying each matrix by its transpose, along its longer side."""
    rows, *columns = info.shard.whole_shape[info.key.program.rule.batch_axes :]
    return math.prod(info.shard.whole_shape) * min(rows, math.prod(columns))


def _call(rule: Rule, options: Mapping[str, Any], tensors: torch.Tensor) -> None:
    # It is natural to return the result, as most functions of torch do.
    result = rule.transform(tensors, options)
    if result is not None and result is not tensors:
        # The result may be a view of `tensors`, such as their transposes.
        tensors.copy_(result.clone())


def _leave(tensors: torch.Tensor) -> None:
    """Stands in for `transform` when no sweep will read the result."""


def _key(info: ParamInfo) -> tuple[tuple[int, ...], int]:
    return info.shard.whole_shape, info.group


def _alike(infos: Sequence[ParamInfo]) -> list[list[ParamInfo]]:
    return [list(run) for _, run in itertools.groupby(sorted(infos, key=_key), _key)]


def _aligned(info: ParamInfo, count: int) -> int:
    """The bytes of a stack, rounded up so that the next one allows 16-byte accesses."""
    return -(-2 * count * math.prod(info.shard.shape) // 16) * 16
