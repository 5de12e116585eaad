"""The average of the weights, outside the step's own kernels: reading it, and idle parameters."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fusedopt._torch import forget_copies_of_weights, local
from fusedopt.distributed import dtensors
from fusedopt.lang.average import AVERAGE, AverageAlone
from fusedopt.lang.extents import ELEMENTS
from fusedopt.state.spec import full_precision
from fusedopt.state.types import parameters_in
from fusedopt.step import signals
from fusedopt.step.runner import Runner, skip_flag

if TYPE_CHECKING:
    from fusedopt.base.optimizer import FusedOptimizer


def are_kept(optimizer: FusedOptimizer) -> bool:
    rules = map(optimizer._schema.rule_of, optimizer.param_groups)
    return any(rule.unwrapped is not rule for rule in rules) or bool(_held(optimizer))


def move_idle(
    optimizer: FusedOptimizer, runners: Sequence[Runner], found_inf: Tensor | None
) -> None:
    """After the step that `runners` took, move the averages of the parameters that it left out."""
    batches = [batch for runner in runners if runner.plan for batch in runner.plan.batches]
    if len(states := optimizer.state) <= sum(len(batch.infos) for batch in batches):
        return
    groups = optimizer.param_groups
    averaged = parameters_in(group for group in groups if group.get("ema_decay") is not None)
    params = parameters_in(groups)
    idle = {id(param) for param in averaged if AVERAGE in states.get(param, ())}
    idle -= {id(params[info.param_index]) for batch in batches for info in batch.infos}
    if idle:
        skipped = skip_flag(runners) if batches else found_inf
        # The rule reads no gradient, so each weight that it should visit is passed as its own.
        optimizer._run_other_rule(
            AverageAlone(), lambda p: p if id(p) in idle else None, skipped=skipped
        )


def value_of(optimizer: FusedOptimizer, param: Tensor) -> Tensor:
    _require(optimizer)
    state = optimizer.state.get(param, {})
    if AVERAGE not in state:
        return optimizer.master_param(param)
    average = dtensors.own_part(state[AVERAGE], param, ELEMENTS).to(local(param).device)
    return full_precision({}, dtensors.as_state(average, param, ELEMENTS))


@contextlib.contextmanager
def in_the_model(optimizer: FusedOptimizer) -> Iterator[None]:
    _require(optimizer)
    guard = optimizer._runner.guard
    with guard.lock:
        guard.check()
        # They wait on the host, because the device may have no room for a second model.
        weights = [(p, local(p).detach().to("cpu", copy=True)) for p, _ in _held(optimizer)]
        was_averaged = guard.holds_averages
    try:
        guard.holds_averages = True
        put_into_the_model(optimizer)
        yield
    finally:
        with guard.lock, signals.postponed():
            _write(weights)
            guard.holds_averages = was_averaged


def put_into_the_model(optimizer: FusedOptimizer) -> None:
    _write((p, dtensors.own_part(average, p, ELEMENTS)) for p, average in _held(optimizer))


def _held(optimizer: FusedOptimizer) -> list[tuple[Tensor, Tensor]]:
    """Each parameter that has an average, with that average."""
    states, params = optimizer.state, dict.fromkeys(parameters_in(optimizer.param_groups))
    return [(p, states[p][AVERAGE]) for p in params if AVERAGE in states.get(p, ())]


def _require(optimizer: FusedOptimizer) -> None:
    if not are_kept(optimizer):
        raise RuntimeError("this optimizer keeps no average of the weights: pass ema_decay")


def _write(values: Iterable[tuple[Tensor, Tensor]]) -> None:
    # A parameter that was created in inference mode can be written only in inference mode.
    with torch.inference_mode():
        for param, value in values:
            local(param).copy_(value)
    forget_copies_of_weights()
