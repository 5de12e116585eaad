"""Calls a rule's `transform` on stacks, each of which has the values of one shape and group.

A sweep writes the values to scratch memory in bf16, the rule's `transform` overwrites each stack,
and later sweeps read the result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from fusedopt import devices
from fusedopt.distributed import owners
from fusedopt.distributed.dtensors import Cut
from fusedopt.lang import Rule
from fusedopt.plan.options import OptionTable
from fusedopt.plan.params import BatchKey, ParamInfo
from fusedopt.plan.status import skip_flag_of
from fusedopt.plan.workspace import StepContext, WorkspaceView


class Stack(NamedTuple):
    """The tensors of one shape and group, or this process's shards of them."""

    values: WorkspaceView
    first: ParamInfo


def cuts_of(key: BatchKey) -> tuple[Cut, ...]:
    """The cuts along which shards must be gathered before `transform` can work on the tensors."""
    cuts = key.sharding.in_order if key.sharding else ()
    return tuple(cut for cut in cuts if cut.axis >= key.program.rule.batch_axes)


def try_allocation(stacks: Sequence[Stack], options: OptionTable) -> None:
    """Allocate and free what the transforms will need, so that a lack of memory shows early.

    They run after the first sweeps have written state. On a GPU, torch keeps the freed block.
    """
    device, rule = stacks[0].values.device, stacks[0].first.key.program.rule
    sizes = (
        rule.transform_bytes(
            (values.shape[0], *first.shard.whole_shape), device, options.groups[first.group].values
        )
        for values, first in stacks
    )
    torch.empty(max(sizes), dtype=torch.uint8, device=device)


def transform(stacks: Sequence[Stack], step: StepContext) -> None:
    """Call the rule's `transform` on each stack. Stacks with equal cuts share all-to-alls."""
    device = stacks[0].values.device
    # A skipped step needs no transform. But reading the flag from a GPU would make the host wait,
    # so a GPU transforms anyway, and the skipped sweep ignores the result.
    status = step.workspaces[device].status
    is_skipped = status is not None and devices.is_host(device) and bool(skip_flag_of(status))
    jobs: dict[tuple[Cut, ...], list[owners.Job]] = {}
    for values, first in stacks:
        function: Callable[[torch.Tensor], None] = _leave
        # After a failed rank check, a process repeats the collectives only so that the others do
        # not hang. Such a step has no parameters, and nothing to transform.
        if step.params and not is_skipped:
            function = partial(_call, first.key.program.rule, step.options.of_group(first.group))
        if math.prod(first.shard.whole_shape):
            job = owners.Job(values.view(step), first.shard.whole_shape, _cost(first), function)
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
