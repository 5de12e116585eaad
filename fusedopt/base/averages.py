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
from fusedopt.state.types import Group, parameters_in
from fusedopt.step import signals
from fusedopt.step.runner import Runner, skip_flag

if TYPE_CHECKING:
    from fusedopt.base.optimizer import FusedOptimizer


def are_kept(optimizer: FusedOptimizer) -> bool:
    return bool(_averaged_groups(optimizer))


def move_idle(
    optimizer: FusedOptimizer, runners: Sequence[Runner], found_inf: Tensor | None
) -> None:
    """After the step that `runners` took, move the averages of the parameters that it left out."""
    batches = [batch for runner in runners if runner.plan for batch in runner.plan.batches]
    # Usually every parameter that has state has just been stepped.
    if len(optimizer.state) <= sum(len(batch.infos) for batch in batches):
        return
    params = parameters_in(optimizer.param_groups)
    idle = {id(param) for param, _ in _held(optimizer)}
    idle -= {id(params[info.param_index]) for batch in batches for info in batch.infos}
    if idle:
        skipped = skip_flag(runners) if batches else found_inf
        # The rule reads no gradient, so each weight that it should visit is passed as its own.
        optimizer._run_other_rule(
            AverageAlone(), lambda p: p if id(p) in idle else None, skipped=skipped
        )


def value_of(optimizer: FusedOptimizer, param: Tensor) -> Tensor:
    _require(optimizer)
    group = optimizer._groups.group_of(param, optimizer.param_groups, "ema_param")
    state = optimizer.state.get(param, {})
    if group.get("ema_decay") is None or AVERAGE not in state:
        return optimizer.master_param(param)
    dtype = torch.promote_types(param.dtype, torch.float32)
    own = dtensors.own_part(state[AVERAGE], param, ELEMENTS)
    return dtensors.as_state(own.to(local(param).device, dtype, copy=True), param, ELEMENTS)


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


def _averaged_groups(optimizer: FusedOptimizer) -> list[Group]:
    groups = optimizer.param_groups if optimizer._schema.averages else ()
    return [group for group in groups if group.get("ema_decay") is not None]


def _held(optimizer: FusedOptimizer) -> list[tuple[Tensor, Tensor]]:
    """Each parameter that has an average, with that average."""
    states, params = optimizer.state, dict.fromkeys(parameters_in(_averaged_groups(optimizer)))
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
