"""Yogi.

Zaheer et al., "Adaptive Methods for Nonconvex Optimization", NeurIPS 2018.
"""

from __future__ import annotations

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.keywords import AllKeywords, Rate
from fusedopt.lang import (
    SIGNED,
    SQUARES,
    Options,
    Parameter,
    Rule,
    sign,
)
from fusedopt.optim import checks
from fusedopt.optim.base import FusedOptimizer
from fusedopt.optim.terms import (
    add_decay,
    bias,
    moving_average,
    root_mean_square,
    starting_at,
)
from fusedopt.state.types import Group


class YogiRule(Rule):
    state = ("exp_avg", "exp_avg_sq")
    holds = {"exp_avg": SIGNED, "exp_avg_sq": SQUARES}

    def update(self, x: Parameter, o: Options) -> None:
        step_size = o.lr / bias(o.beta1, x.step)
        m, v = (
            starting_at(o.initial_accumulator, old, x.step) for old in (x.exp_avg, x.exp_avg_sq)
        )

        g = add_decay(x.grad, x.param, o.weight_decay)
        square = g * g
        x.exp_avg = m = moving_average(m, g, o.beta1)
        x.exp_avg_sq = v = v - (1 - o.beta2) * sign(v - square) * square
        x.param -= step_size * m / root_mean_square(v, bias(o.beta2, x.step), o.eps)


class Yogi(FusedOptimizer):
    """Yogi with LMFlow's arguments. Both moments start at `initial_accumulator`."""

    _checks = checks.table(**checks.MOMENTS, initial_accumulator=checks.non_negative)
    _foreign_options = ("amsgrad", "bias_correction", "decoupled_weight_decay")

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-2,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-3,
        initial_accumulator: float = 1e-6,
        weight_decay: float = 0,
        **common: Unpack[AllKeywords],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            initial_accumulator=initial_accumulator,
            weight_decay=weight_decay,
        )
        super().__init__(params, defaults, **common)

    def _rule(self, group: Group) -> Rule:
        return YogiRule()
