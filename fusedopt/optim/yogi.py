"""Yogi.

Zaheer et al., "Adaptive Methods for Nonconvex Optimization", NeurIPS 2018.
"""

from __future__ import annotations

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import AllKeywords, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.lang import SIGNED, SQUARES, Options, Parameter, Rule, sign
from fusedopt.optim.terms import add_decay, bias, moving_average, root_mean_square, starting_at
from fusedopt.schema import Schema, Upstream, checks


class YogiRule(Rule):
    """Yogi's update, which is Adam's with an additive change to the second moment."""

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
    """LMFlow's Yogi, an Adam whose second moment falls only slowly when the gradients shrink.

    Each step moves the second moment towards the squared gradient by `1 - betas[1]` of that square,
    however far apart they are.

    Args:
        lr: the learning rate.
        betas: the decay rate of the gradient's moving average, and the rate for the second moment
            as described above.
        eps: is added to the root of the second moment. The default is far larger than Adam's.
        initial_accumulator: the value at which both moments start.
        weight_decay: an L2 penalty, so this multiple of the weight is added to the gradient.

    Examples:
        >>> optimizer = fusedopt.Yogi(model.parameters(), lr=1e-2)
    """

    _schema = Schema(
        rule=YogiRule(),
        options=checks.table(**checks.MOMENTS, initial_accumulator=checks.non_negative),
        upstream=Upstream(foreign_options=("amsgrad", "bias_correction", "decoupled_weight_decay")),
    )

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
