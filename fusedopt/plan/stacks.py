"""Lays out the tensors that a rule hands to torch, so that those of one shape form one stack.

A sweep writes them to scratch memory in bf16, the rule's `transform` overwrites each stack, and the
next sweep reads the result.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from fusedopt.backends import devices
from fusedopt.backends.interface import Entry, Kind, Region, Step
from fusedopt.backends.table import skip_flag_of
from fusedopt.distributed import owners
from fusedopt.distributed.dtensors import Cut

#: Batches of about this many elements take turns in one block of scratch memory.
MOST_ELEMENTS = 2**25

#: Some entries, and their places in a snapshot's lists.
Members = tuple[list[Entry], list[int]]


class Stack(NamedTuple):
    """The tensors of one shape and group, or this process's shards of them."""

    region: Region
    first: Entry


def cuts_of(kind: Kind) -> tuple[Cut, ...]:
    """The cuts that must be undone before `transform` can have these tensors."""
    cuts = kind.sharding.in_order if kind.sharding else ()
    return tuple(cut for cut in cuts if cut.axis >= kind.program.rule.batch_axes)


def in_turns(kind: Kind, members: Members) -> Iterator[Members]:
    """Divide a kind's parameters into batches. Shards travel all at once, and so stay in one."""
    if not kind.program.transforms or cuts_of(kind):
        yield members
        return
    turns: list[list[tuple[int, Entry]]] = [[]]
    size = 0
    for entry, index in sorted(zip(*members, strict=True), key=lambda pair: _key(pair[0])):
        # Whole shapes give every rank the same batches.
        if (size := size + (numel := math.prod(entry.shard.whole_shape))) > MOST_ELEMENTS and turns[
            -1
        ]:
            turns.append([])
            size = numel
        turns[-1].append((index, entry))
    for turn in map(sorted, turns):
        yield [entry for _, entry in turn], [index for index, _ in turn]


def nbytes_of(entries: Sequence[Entry]) -> int:
    return sum(_aligned(stack[0], len(stack)) for stack in _alike(entries))


def lay_out(entries: Sequence[Entry], start: int) -> tuple[list[Stack], list[Region]]:
    """The stacks from byte `start` of the workspace on, and each entry's place in them."""
    stacks, places = [], {}
    for alike in _alike(entries):
        device, shape = alike[0].kind.device, alike[0].shard.shape
        stacks.append(Stack(Region(device, start, torch.bfloat16, (len(alike), *shape)), alike[0]))
        for number, entry in enumerate(alike):
            offset = start + 2 * number * math.prod(shape)
            places[entry.position] = Region(device, offset, torch.bfloat16, shape)
        start += _aligned(alike[0], len(alike))
    return stacks, [places[entry.position] for entry in entries]


def transform(stacks: Sequence[Stack], step: Step) -> None:
    """Have each stack's rule overwrite it. Stacks that are cut alike share their collectives."""
    device = stacks[0].region.device
    # Only a CPU can spare the products of a skipped step, because it knows without waiting.
    status = step.buffers[device].status
    is_skipped = status is not None and devices.is_host(device) and bool(skip_flag_of(status))
    jobs: dict[tuple[Cut, ...], list[owners.Job]] = {}
    for region, first in stacks:
        function: Callable[[torch.Tensor], None] = _leave
        # A process that only keeps the others company after a failed vote has no options.
        if step.options and not is_skipped:
            function = partial(
                first.kind.program.rule.transform, options=step.options.of_group(first.group)
            )
        if math.prod(first.shard.whole_shape):
            job = owners.Job(region.view(step), first.shard.whole_shape, _cost(first), function)
            jobs.setdefault(cuts_of(first.kind), []).append(job)
    for cuts, own in jobs.items():
        owners.run_on_whole_tensors(own, cuts)


def _cost(entry: Entry) -> int:
    """The work of multiplying each matrix by its transpose, along its longer side."""
    rows, *columns = entry.shard.whole_shape[entry.kind.program.rule.batch_axes :]
    return math.prod(entry.shard.whole_shape) * min(rows, math.prod(columns))


def _leave(tensors: torch.Tensor) -> None:
    """The sweeps were skipped, so these values mean nothing."""


def _key(entry: Entry) -> tuple[tuple[int, ...], int]:
    return entry.shard.whole_shape, entry.group


def _alike(entries: Sequence[Entry]) -> list[list[Entry]]:
    return [list(run) for _, run in itertools.groupby(sorted(entries, key=_key), _key)]


def _aligned(entry: Entry, count: int) -> int:
    """The bytes of a stack, rounded up so that the next one allows 16-byte accesses."""
    return -(-2 * count * math.prod(entry.shard.shape) // 16) * 16
