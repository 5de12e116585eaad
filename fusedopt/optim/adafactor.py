"""Adafactor.

Shazeer and Stern, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost",
arXiv:1804.04235.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.keywords import AllKeywords, Rate
from fusedopt.lang import (
    COLUMNS,
    ROWS,
    SIGNED,
    Extent,
    Options,
    Parameter,
    Rule,
    Sweeps,
    Value,
    maximum,
    mean,
    minimum,
    power,
    sqrt,
    where,
)
from fusedopt.optim import checks
from fusedopt.optim.base import FusedOptimizer
from fusedopt.optim.terms import (
    moving_average,
)
from fusedopt.state.types import Group, State


@dataclass(frozen=True)
class AdafactorRule(Rule):
    momentum: bool = False
    factored: bool = False

    scalars = ("RMS",)
    holds = {"exp_avg": SIGNED}

    def for_rank(self, rank: int) -> Rule:
        return dataclasses.replace(self, factored=rank > 1)

    @property
    def state(self) -> tuple[str, ...]:
        return (*["exp_avg"] * self.momentum, *["exp_avg_sq"] * (not self.factored))

    @property
    def line_state(self) -> Mapping[str, Extent]:
        return {"exp_avg_sq_row": ROWS, "exp_avg_sq_col": COLUMNS} if self.factored else {}

    def update(self, x: Parameter, o: Options) -> Sweeps:
        beta = 1 - power(x.step, o.decay_rate)
        square = x.grad * x.grad + o.eps1

        def direction() -> Value:
            if not self.factored:
                return x.grad / sqrt(x.exp_avg_sq)
            # Roots first: the product of a row and a column can underflow.
            return x.grad * (1 / sqrt(x.exp_avg_sq_row)) * (sqrt(mean_row) / sqrt(x.exp_avg_sq_col))

        if self.factored:
            rows, columns = yield mean(square, ROWS), mean(square, COLUMNS)
            x.exp_avg_sq_row = moving_average(x.exp_avg_sq_row, rows, beta)
            x.exp_avg_sq_col = moving_average(x.exp_avg_sq_col, columns, beta)
            # Down each column, so that each matrix of a stack has its own. It reads no element.
            mean_row = yield mean(x.exp_avg_sq_row, COLUMNS)
        else:
            x.exp_avg_sq = moving_average(x.exp_avg_sq, square, beta)
        d = direction()
        direction_sq, param_sq = yield mean(d * d), mean(x.param * x.param)

        x.RMS = sqrt(param_sq)
        relative_lr = minimum(1 / sqrt(x.step), where(o.warmup_init, 1e-6 * x.step, 1e-2))
        lr = where(o.relative_step, relative_lr, o.lr) * where(
            o.scale_parameter, maximum(x.RMS, o.eps2), 1
        )
        step_size = lr / maximum(sqrt(direction_sq) / o.clip_threshold, 1)
        change = step_size * direction()
        if self.momentum:
            x.exp_avg = change = moving_average(x.exp_avg, change, o.beta1)
        x.param = (1 - lr * o.weight_decay) * x.param - change


class Adafactor(FusedOptimizer):
    """Adafactor with the arguments of transformers', which are not those of torch's.

    Args:
        eps: added to the squared gradient; and the least scale of a parameter.
        scale_parameter: multiply the rate by the parameter's root mean square.
        relative_step: take the rate from the step count. To give `lr`, turn this off.
    """

    _checks = checks.table(
        lr=checks.or_none(checks.or_tensor(checks.finite)),
        eps=checks.several(2, checks.non_negative),
        clip_threshold=checks.positive,
        decay_rate=checks.finite,
        beta1=checks.or_none(checks.fraction),
        weight_decay=checks.non_negative,
        **checks.switches("scale_parameter", "relative_step", "warmup_init"),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Rate | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        **common: Unpack[AllKeywords],
    ) -> None:
        # Only here: transformers' AdafactorSchedule writes the relative rate into each group.
        if lr is not None and relative_step:
            raise ValueError("lr is not used with relative_step; pass relative_step=False")
        defaults = dict(
            lr=lr,
            eps=eps,
            clip_threshold=clip_threshold,
            decay_rate=decay_rate,
            beta1=beta1,
            weight_decay=weight_decay,
            scale_parameter=scale_parameter,
            relative_step=relative_step,
            warmup_init=warmup_init,
        )
        super().__init__(params, defaults, **common)

    @staticmethod
    def _get_lr(group: Group, state: State) -> float:
        """The last step's rate, for which transformers' AdafactorSchedule asks."""
        # After a skipped first step there is no count yet, or no state at all.
        lr, step = group["lr"], max(float(state.get("step", 0)), 1)
        if group["relative_step"]:
            lr = min(step**-0.5, 1e-6 * step if group["warmup_init"] else 1e-2)
        scale = max(float(state.get("RMS", 0)), group["eps"][1]) if group["scale_parameter"] else 1
        return float(lr * scale)

    def _rule(self, group: Group) -> Rule:
        return AdafactorRule(momentum=group["beta1"] is not None)

    def _rule_options(self, group: Group) -> dict[str, Any]:
        eps1, eps2 = group["eps"]
        lr = 0 if group["lr"] is None else group["lr"]
        return {**super()._rule_options(group), "eps1": eps1, "eps2": eps2, "lr": lr}

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if group["lr"] is None and not group["relative_step"]:
            raise ValueError("lr must be given when relative_step is off")
        if group["warmup_init"] and not group["relative_step"]:
            raise ValueError("warmup_init needs relative_step")
        if group["decay_rate"] > 0:
            raise ValueError(f"decay_rate must be at most 0, not {group['decay_rate']!r}")
