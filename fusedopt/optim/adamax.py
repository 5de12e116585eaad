"""Adamax.

Kingma and Ba, "Adam: A Method for Stochastic Optimization", arXiv:1412.6980, section 7.1.
"""

from __future__ import annotations

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import AfterForeach, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.lang import MAGNITUDES, SIGNED, Options, Parameter, Rule, maximum
from fusedopt.optim.terms import add_decay, bias, moving_average
from fusedopt.schema import Schema, Upstream, checks


class AdamaxRule(Rule):
    """Adamax's update. `exp_inf` is a decaying maximum of the gradient's magnitude."""

    state = ("exp_avg", "exp_inf")
    holds = {"exp_avg": SIGNED, "exp_inf": MAGNITUDES}

    def update(self, x: Parameter, o: Options) -> None:
        step_size = o.lr / bias(o.beta1, x.step)

        g = add_decay(x.grad, x.param, o.weight_decay)
        x.exp_avg = m = moving_average(x.exp_avg, g, o.beta1)
        x.exp_inf = u = maximum(o.beta2 * x.exp_inf, abs(g) + o.eps)
        x.param -= step_size * m / u


class Adamax(FusedOptimizer):
    """`torch.optim.Adamax`, an Adam that divides by a decaying maximum of the gradient's size.

    Args:
        lr: the learning rate.
        betas: the decay rates of the gradient's moving average and of the maximum.
        eps: is added to the gradient's magnitude, so that the divisor is never zero.
        weight_decay: an L2 penalty, so this multiple of the weight is added to the gradient.

    Examples:
        >>> optimizer = fusedopt.Adamax(model.parameters(), lr=2e-3)
    """

    _schema = Schema(
        rule=AdamaxRule(),
        options=checks.table(**checks.MOMENTS),
        upstream=Upstream(foreign_options=("amsgrad", "decoupled_weight_decay")),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 2e-3,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        **common: Unpack[AfterForeach],
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        super().__init__(params, defaults, foreach=foreach, **common)
