"""Lays out the values for a rule's `transform`, so that those of one shape form one stack.

A sweep writes the values to scratch memory in bf16, the rule's `transform` overwrites each stack,
and the next sweep reads the result.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from fusedopt.backends import devices
from fusedopt.backends.interface import Entry, Kind, Region, Step
from fusedopt.backends.table import skip_flag_of
from fusedopt.distributed import owners
from fusedopt.distributed.dtensors import Cut
from fusedopt.lang import Rule

#: Parameters are divided into batches of at most this many elements; a larger tensor is a batch by
#: itself. The batches run one after another in the same scratch memory, so this bounds its size.
MOST_ELEMENTS = 2**25

#: Some entries, and their places in a snapshot's lists.
Members = tuple[list[Entry], list[int]]


class Stack(NamedTuple):
    """The tensors of one shape and group, or this process's shards of them."""

    region: Region
    first: Entry


def cuts_of(kind: Kind) -> tuple[Cut, ...]:
    """The cuts along which shards must be gathered before `transform` can work on the tensors."""
    cuts = kind.sharding.in_order if kind.sharding else ()
    return tuple(cut for cut in cuts if cut.axis >= kind.program.rule.batch_axes)


def in_turns(kind: Kind, members: Members) -> Iterator[Members]:
    """Divide a kind's parameters into batches of at most `MOST_ELEMENTS`, if it has a transform.

    Parameters whose shards must be gathered stay in one batch, so that one all-to-all serves them.
    """
    if not kind.program.transforms or cuts_of(kind):
        yield members
        return
    turns: list[list[tuple[int, Entry]]] = [[]]
    size = 0
    for entry, index in sorted(zip(*members, strict=True), key=lambda pair: _key(pair[0])):
        # Sizes come from whole shapes, and not from shards, so that all ranks form the same
        # batches.
        numel = math.prod(entry.shard.whole_shape)
        if turns[-1] and size + numel > MOST_ELEMENTS:
            turns.append([])
            size = 0
        size += numel
        turns[-1].append((index, entry))
    for turn in map(sorted, turns):
        yield [entry for _, entry in turn], [index for index, _ in turn]


def nbytes_of(entries: Sequence[Entry]) -> int:
    return sum(_aligned(stack[0], len(stack)) for stack in _alike(entries))


def lay_out(entries: Sequence[Entry], start: int) -> tuple[list[Stack], list[Region]]:
    """Place the stacks from byte `start` of the workspace on. Also return each entry's region."""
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
            function = partial(_call, first.kind.program.rule, step.options.of_group(first.group))
        if math.prod(first.shard.whole_shape):
            job = owners.Job(region.view(step), first.shard.whole_shape, _cost(first), function)
            jobs.setdefault(cuts_of(first.kind), []).append(job)
    for cuts, own in jobs.items():
        owners.run_on_whole_tensors(own, cuts)


def _cost(entry: Entry) -> int:
    """The work of multiplying each matrix by its transpose, along its longer side."""
    rows, *columns = entry.shard.whole_shape[entry.kind.program.rule.batch_axes :]
    return math.prod(entry.shard.whole_shape) * min(rows, math.prod(columns))


def _call(rule: Rule, options: Mapping[str, Any], tensors: torch.Tensor) -> None:
    # It is natural to return the result, as most functions of torch do.
    result = rule.transform(tensors, options)
    if result is not None and result is not tensors:
        # The result may be a view of `tensors`, such as their transposes.
        tensors.copy_(result.clone())


def _leave(tensors: torch.Tensor) -> None:
    """Stands in for `transform` when no sweep will read the result."""


def _key(entry: Entry) -> tuple[tuple[int, ...], int]:
    return entry.shard.whole_shape, entry.group


def _alike(entries: Sequence[Entry]) -> list[list[Entry]]:
    return [list(run) for _, run in itertools.groupby(sorted(entries, key=_key), _key)]


def _aligned(entry: Entry, count: int) -> int:
    """The bytes of a stack, rounded up so that the next one allows 16-byte accesses."""
    return -(-2 * count * math.prod(entry.shard.shape) // 16) * 16
