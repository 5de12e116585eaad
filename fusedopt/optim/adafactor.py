"""Adafactor.

Shazeer and Stern, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost",
arXiv:1804.04235.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import AllKeywords, Rate
from fusedopt.base.optimizer import FusedOptimizer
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
from fusedopt.optim.terms import factored, moving_average
from fusedopt.schema import Schema, checks
from fusedopt.state.types import Group, State


@dataclass(frozen=True)
class AdafactorRule(Rule):
    """Adafactor's update. `for_rank` sets `factored` for a parameter with two or more axes."""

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
            return factored(x.grad, x.exp_avg_sq_row, x.exp_avg_sq_col, mean_row)

        if self.factored:
            rows, columns = yield mean(square, ROWS), mean(square, COLUMNS)
            x.exp_avg_sq_row = moving_average(x.exp_avg_sq_row, rows, beta)
            x.exp_avg_sq_col = moving_average(x.exp_avg_sq_col, columns, beta)
            # This is the mean of the row averages. Reducing down the columns gives each matrix of a
            # stack its own mean. The reduction reads neither weights nor gradients.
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


def _derive(group: Group) -> Group:
    eps1, eps2 = group["eps"]
    return {"eps1": eps1, "eps2": eps2, "lr": 0 if group["lr"] is None else group["lr"]}


def _check(group: Group) -> None:
    if group["lr"] is None and not group["relative_step"]:
        raise ValueError("lr must be given when relative_step is off")
    if group["warmup_init"] and not group["relative_step"]:
        raise ValueError("warmup_init needs relative_step")
    if group["decay_rate"] > 0:
        raise ValueError(f"decay_rate must be at most 0, not {group['decay_rate']!r}")


class Adafactor(FusedOptimizer):
    """transformers' Adafactor, which keeps a matrix's second moment only per row and per column.

    `torch.optim.Adafactor` has other arguments and another update. By default this class chooses
    its own learning rate. To use yours as it is, pass `relative_step=False` and
    `scale_parameter=False`.

    The last two axes are the ones that are factored. On a convolution's weight they are the
    kernel's height and width, so little memory is saved there.

    Args:
        lr: the learning rate. It must be None with `relative_step`, and is required without it.
        eps: two numbers. The first is added to the squared gradient. The second is the least factor
            that `scale_parameter` applies, so that a parameter of zeros can still move.
        clip_threshold: a tensor's update is scaled down if its root mean square, before the rate is
            applied, exceeds this.
        decay_rate: the second moment decays by `1 - step ** decay_rate`, so its memory lengthens as
            training goes on. It must be at most 0.
        beta1: the decay rate of a moving average of the updates. That average takes a number for
            each element, and None does without it.
        weight_decay: decoupled, so each step shrinks a weight by `weight_decay` times the rate that
            results from the next three options.
        scale_parameter: multiply the rate by the root mean square of the parameter.
        relative_step: use `min(0.01, 1 / sqrt(step))` as the rate, instead of `lr`.
        warmup_init: use `min(1e-6 * step, 1 / sqrt(step))` as the rate. It needs `relative_step`.

    Examples:
        >>> optimizer = fusedopt.Adafactor(
        ...     model.parameters(), lr=1e-3, relative_step=False, scale_parameter=False
        ... )
    """

    _schema = Schema(
        rule=lambda group: AdafactorRule(momentum=group["beta1"] is not None),
        options=checks.table(
            lr=checks.or_none(checks.or_tensor(checks.finite)),
            eps=checks.several(2, checks.non_negative),
            clip_threshold=checks.positive,
            decay_rate=checks.finite,
            beta1=checks.or_none(checks.fraction),
            weight_decay=checks.non_negative,
            **checks.switches("scale_parameter", "relative_step", "warmup_init"),
        ),
        check=_check,
        derive=_derive,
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
        # Only the constructor checks this, because transformers' AdafactorSchedule later writes the
        # relative rate into each group's `lr`.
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
        """Return the last step's rate. transformers' AdafactorSchedule calls this method."""
        # After a skipped first step there is no count yet, or no state at all.
        lr, step = group["lr"], max(float(state.get("step", 0)), 1)
        if group["relative_step"]:
            lr = min(step**-0.5, 1e-6 * step if group["warmup_init"] else 1e-2)
        scale = max(float(state.get("RMS", 0)), group["eps"][1]) if group["scale_parameter"] else 1
        return float(lr * scale)
