"""Runs a rule over lists of tensors that belong to no optimizer. Each call may pass new ones."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedopt._torch import disable_dynamo, refuse_tracing
from fusedopt.distributed.dtensors import is_dtensor
from fusedopt.lang import Rule
from fusedopt.lang.gradients import GradStatistics, Scale
from fusedopt.lang.tracer import trace
from fusedopt.plan.options import NO_CLIPPING, OptionTable
from fusedopt.plan.params import ParamInfo
from fusedopt.plan.plan import PlanKey, StepPlan
from fusedopt.plan.status import grad_norm_of, skip_flag_of
from fusedopt.state import layout
from fusedopt.state.types import Group, Settings, States
from fusedopt.step.guard import Guard
from fusedopt.step.inputs import Listing, StepInputs
from fusedopt.step.planner import Planned, Planner
from fusedopt.step.runner import Runner
from fusedopt.step.validation import BatchKeys, examine

# How many plans a thread keeps for each rule. A training loop calls these functions on a few lists
# in turn.
_KEPT_PLANS = 32
_NEUTRAL_OPTIONS = {"grad_scale": 1, "maximize": False, "rounding_seed": 0}
_NEUTRAL_OPTIONS |= NO_CLIPPING
_WOULD_RACE = "a target shares its memory with another tensor, so writes would race"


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


@disable_dynamo
def check_scale(sources: Sequence[Tensor], targets: Sequence[Tensor], backend: str) -> None:
    """Raise whatever `scale` would raise for these tensors, and write nothing."""
    planner, options = _ListPlanner(), _options(Scale(), {"factor": 1.0}, Settings(backend))
    inputs = planner.reader.read_listing(_listing({"grad": sources, "param": targets}))
    plan, *_ = planner.plan(inputs, (), {}, options, PlanKey(len(sources)))
    if inputs.overwritten_gradient(plan.formats()) is not None:
        raise RuntimeError(_WOULD_RACE)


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
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor) or is_dtensor(tensor):
            raise TypeError(f"tensor {index} is a {type(tensor).__name__}, not a plain tensor")


class _ListPlanner(Planner):
    """Plans one rule for whatever lists come. It creates no state, and never communicates."""

    def __init__(self) -> None:
        super().__init__()
        self._plans: dict[Hashable, StepPlan] = {}

    def plan(
        self,
        inputs: StepInputs,
        groups: Sequence[Group],
        states: States,
        options: OptionTable,
        key: PlanKey,
    ) -> Planned:
        if (plan := self._plans.get(known_as := (key, *inputs.signatures))) is None:
            if isinstance(rule := options.groups[0].rule, GradStatistics):
                key = key._replace(statistics=trace(rule), skip_nonfinite=True, updates=False)
            members = _validated(inputs, options), list(range(len(inputs.params)))
            plan = self._plans[known_as] = StepPlan(members, key, None)
            if len(self._plans) > _KEPT_PLANS:
                del self._plans[next(iter(self._plans))]
        if plan.key.updates and inputs.collide(plan.formats()):
            raise RuntimeError(_WOULD_RACE)
        return Planned(plan, inputs)

    def overwritten_gradient(self, inputs: StepInputs, groups: Sequence[Group], place: int) -> str:
        return _WOULD_RACE


def _validated(inputs: StepInputs, options: OptionTable) -> list[ParamInfo]:
    keys: BatchKeys = {}
    infos, grads = [], inputs.grads
    _check_types(grads)
    _check_types(inputs.params)
    numel = sum(map(Tensor.numel, grads))
    rows = zip(inputs.params, grads, inputs.states, strict=True)
    for index, (param, grad, state) in enumerate(rows):
        name = f"tensor {index}"
        if grad.device != grads[0].device:
            raise RuntimeError(f"{name} is on {grad.device}, but tensor 0 on {grads[0].device}")
        examined = examine(param, grad, name, (0, index), options, keys, numel)
        if state and not examined.spec.is_met(examined.spec.checked_copy(state, name)):
            raise RuntimeError(f"the state of {name} has another device or dtype than it needs")
        infos.append(examined.admitted(grad, state or {}))
    return infos


class _Runners(threading.local):
    """Each thread has its own, so that no call has to wait for a lock."""

    def __init__(self) -> None:
        self.by_rule = defaultdict[Hashable, Runner](lambda: Runner(_ListPlanner(), Guard()))


_runners = _Runners()


@disable_dynamo
def _run(
    rule: Rule,
    lists: Mapping[str, Sequence[Tensor]],
    values: Mapping[str, Any],
    settings: Settings,
    skip: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """Run `rule`, and return its sums and the gradient status.

    `lists` has the tensors under "grad", "param" and each key of the state. If it has no "param",
    the rule only reads the gradients.
    """
    runner, options = _runners.by_rule[rule, settings], _options(rule, values, settings)
    step = runner.step((), {}, options, _listing(lists), False, skip)
    assert runner.plan
    (sums,) = runner.plan.sums.values()
    return sums.view(step), runner.status


def _options(rule: Rule, values: Mapping[str, Any], settings: Settings) -> OptionTable:
    refuse_tracing()
    options = OptionTable(settings)
    options.set_group(0, rule, {**_NEUTRAL_OPTIONS, **values})
    options.summarise({})
    return options


def _listing(lists: Mapping[str, Sequence[Tensor]]) -> Listing:
    grads, params = lists["grad"], lists.get("param", lists["grad"])
    names = [name for name in lists if name not in ("grad", "param")]
    indices = range(len(grads))
    states = [{name: lists[name][i] for name in names} for i in indices] if names else repeat(None)
    rows = zip(indices, repeat(0), repeat(0), params, grads, states, strict=False)
    return Listing(list(rows), len(grads))
