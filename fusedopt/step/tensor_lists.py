"""Runs a rule over lists of tensors that belong to no optimizer. Each call may pass new ones."""

from __future__ import annotations

import functools
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedopt._torch import disable_dynamo
from fusedopt.distributed.dtensors import is_dtensor
from fusedopt.lang import Rule
from fusedopt.lang.gradients import GradStatistics, Scale
from fusedopt.lang.tracer import trace
from fusedopt.plan.backend import StepContext
from fusedopt.plan.options import NO_CLIPPING, OptionTable
from fusedopt.plan.plan import PlanKey, StepPlan
from fusedopt.plan.status import grad_norm_of, skip_flag_of
from fusedopt.state import layout
from fusedopt.state.types import Settings, State
from fusedopt.step import overlap
from fusedopt.step.graphs import Captures
from fusedopt.step.inputs import InputReader, StepInputs
from fusedopt.step.runner import prepare, read, refuse_tracing, write
from fusedopt.step.validation import BatchKeys, examine, with_row

# How many plans each thread keeps. A training loop calls these functions on a few lists in turn.
_KEPT_PLANS = 32
_NEUTRAL_OPTIONS = {"grad_scale": 1, "maximize": False, "rounding_seed": 0}
_NEUTRAL_OPTIONS |= NO_CLIPPING


class Statistics(NamedTuple):
    #: Each tensor's sum of squares and number of zeros, in float64.
    squares: Tensor
    zeros: Tensor | None
    #: The norm of all the tensors together, and whether any square is not finite. Both are 0-d.
    norm: Tensor
    nonfinite: Tensor


def statistics(
    tensors: Sequence[Tensor],
    scale: float | Tensor = 1.0,
    zeros: bool = False,
    backend: str = "auto",
) -> Statistics:
    """Measure `tensors / scale` in one pass, without waiting for the device.

    The list must not be empty. With `zeros`, the zeros of each tensor are counted too.
    """
    rule = GradStatistics(zeros)
    sums, status = _run(rule, {"grad": tensors}, {"grad_scale": scale}, Settings(backend))
    norm, nonfinite = grad_norm_of(status), skip_flag_of(status)
    return Statistics(sums[0], sums[2] if zeros else None, norm, nonfinite)


def scale(
    sources: Sequence[Tensor],
    targets: Sequence[Tensor],
    factor: float | Tensor,
    backend: str = "auto",
    skip: Tensor | None = None,
) -> Tensor:
    """Set `target = source * factor`, perhaps in place. Return whether any source is not finite.

    Nothing is written if `skip`, a tensor of one element, is not 0.
    """
    if len(sources) != len(targets):
        raise ValueError(f"there are {len(sources)} sources, but {len(targets)} targets")
    lists = {"grad": sources, "param": targets}
    sums, _ = _run(Scale(), lists, {"factor": factor}, Settings(backend), skip)
    # The rule sums x - x, which is NaN exactly if some x is not finite.
    return sums.isnan().any()


def check_scale(
    sources: Sequence[Tensor], targets: Sequence[Tensor], backend: str, skip: Tensor | None
) -> None:
    """Raise whatever `scale` would raise for these tensors, and write nothing."""
    _prepare(Scale(), {"grad": sources, "param": targets}, {"factor": 1.0}, Settings(backend), skip)


@torch.no_grad()
def update(
    rule: Rule,
    options: Mapping[str, Any],
    grads: Sequence[Tensor],
    params: Sequence[Tensor],
    state: Mapping[str, Sequence[Tensor]] = {},
    step: int | Tensor = 1,
    skip: Tensor | None = None,
    backend: str = "auto",
    stochastic_rounding: bool = False,
) -> None:
    """Take step number `step` of `rule`, unless `skip` is set. `state` has a list for each name."""
    lists = {"grad": grads, "param": params, **state}
    for name, tensors in lists.items():
        if len(tensors) != len(params):
            raise ValueError(f"there are {len(params)} params, but {len(tensors)} of {name!r}")
        _check_types(tensors)
    for name in state:
        pairs = zip(state[name], params, strict=True)
        lists[name] = [_as_state(tensor, param, stochastic_rounding) for tensor, param in pairs]
    # The rule adds 1 to each tensor's count itself, so the counts start at `step - 1`. Its other
    # per-tensor state gets temporaries, which are thrown away.
    for name in ("step", *rule.scalars):
        numbers = torch.zeros(len(params), dtype=torch.float64, device=params[0].device)
        if name == "step":
            numbers += (step.reshape(()) if isinstance(step, Tensor) else step) - 1
        lists[name] = numbers.unbind()
    _run(rule, lists, options, Settings(backend, stochastic_rounding=stochastic_rounding), skip)
    for name in state:
        for given, used in zip(state[name], lists[name], strict=True):
            if used is not given:
                given.copy_(used)


def _as_state(tensor: Tensor, param: Tensor, stochastic_rounding: bool) -> Tensor:
    """`tensor`, or a copy if kernels need another dtype or layout, as they do for fp16 moments."""
    dtype = torch.promote_types(param.dtype, torch.float32)
    is_ready = tensor.dtype == dtype and tensor.is_contiguous() and param.is_contiguous()
    if is_ready or tensor.shape != param.shape or not tensor.is_floating_point():
        return tensor
    layout.check_memory(tensor, "a state tensor")
    by_index = stochastic_rounding and param.dtype != dtype
    strides = layout.row_major(param.shape) if by_index else layout.dense_like(param)
    if tensor.dtype == dtype and layout.has_layout(tensor, strides):
        return tensor
    return torch.empty_strided(param.shape, strides, dtype=dtype, device=tensor.device).copy_(
        tensor
    )


def _check_types(tensors: Sequence[Tensor]) -> None:
    for param_index, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor) or is_dtensor(tensor):
            raise TypeError(
                f"tensor {param_index} is a {type(tensor).__name__}, not a plain tensor"
            )


class _Cache(threading.local):
    def __init__(self) -> None:
        self.reader = InputReader()
        self.plans: dict[Hashable, StepPlan] = {}


# This is created on first use, so that importing fusedopt loads no native module.
_cache = functools.cache(_Cache)


@disable_dynamo
def _run(
    rule: Rule,
    lists: Mapping[str, Sequence[Tensor]],
    values: Mapping[str, Any],
    settings: Settings,
    skip: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """Run `rule`, and return its sums and the gradient status.

    `lists` has the tensors of each slot, with "grad" first. If it has no "param", the rule only
    reads the gradients.
    """
    plan, step = _prepare(rule, lists, values, settings, skip)
    read(plan, step)
    write(plan, step)
    (sums,) = plan.sums.values()
    return sums.view(step), step.buffers[sums.device].status


@disable_dynamo
def _prepare(
    rule: Rule,
    lists: Mapping[str, Sequence[Tensor]],
    values: Mapping[str, Any],
    settings: Settings,
    skip: Tensor | None,
) -> tuple[StepPlan, StepContext]:
    refuse_tracing()
    options, cache, grads = OptionTable(settings), _cache(), [*lists["grad"]]
    options.set_group(0, rule, {**_NEUTRAL_OPTIONS, **values})
    options.summarise({})
    count, params = len(grads), [*lists.get("param", grads)]
    tensors = [tensor for own in lists.values() for tensor in own]
    states: list[State] = [{}] * count
    if names := [name for name in lists if name not in ("grad", "param")]:
        states = [{name: lists[name][index] for name in names} for index in range(count)]
    signature, addresses, storages = cache.reader.describe_all(tensors)
    key = rule, settings, options.has_tensors, skip is None, signature
    if (plan := cache.plans.get(key)) is None:
        plan = cache.plans[key] = _plan(rule, lists, states, options, skip is not None)
        if len(cache.plans) > _KEPT_PLANS:
            del cache.plans[next(iter(cache.plans))]
    if "param" in lists and overlap.copies_collide(grads, params, tensors[2 * count :]):
        raise RuntimeError("a target shares its memory with another tensor, so writes would race")

    # `addresses` has one 64-bit word for each tensor, list after list.
    size = len(addresses) // len(lists)
    by_slot = {name: addresses[i * size : (i + 1) * size] for i, name in enumerate(lists)}
    of_grads = by_slot.pop("grad")
    by_slot.setdefault("param", of_grads)
    # The empty fields are the signatures and the positions, which `prepare` does not read.
    inputs = StepInputs(params, grads, states, [], b"", of_grads, by_slot, count, storages)
    return plan, prepare(plan, inputs, options, skip, Captures())


def _plan(
    rule: Rule,
    lists: Mapping[str, Sequence[Tensor]],
    states: Sequence[State],
    options: OptionTable,
    may_skip: bool,
) -> StepPlan:
    keys: BatchKeys = {}
    infos, grads, params = [], lists["grad"], lists.get("param", lists["grad"])
    _check_types(grads)
    _check_types(params)
    numel = sum(map(Tensor.numel, grads))
    for param_index, (param, grad, state) in enumerate(zip(params, grads, states, strict=True)):
        name = f"tensor {param_index}"
        if grad.device != grads[0].device:
            raise RuntimeError(f"{name} is on {grad.device}, but tensor 0 on {grads[0].device}")
        candidate = examine(param, grad, name, (0, param_index), options, keys, numel)
        if state and not candidate.spec.is_met(candidate.spec.checked_copy(state, name)):
            raise RuntimeError(f"the state of {name} has another device or dtype than it needs")
        infos.append(with_row(candidate, state))
    mode = PlanKey(len(grads), 1, reads_found_inf=may_skip, tensor_options=options.has_tensors)
    if "param" not in lists:
        mode = mode._replace(statistics=trace(rule), skip_nonfinite=True, updates=False)
    return StepPlan(infos, range(len(infos)), mode)
