"""NAdam.

Dozat, "Incorporating Nesterov Momentum into Adam", ICLR 2016 workshop.
"""

from __future__ import annotations

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import AllKeywords, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.lang import SIGNED, SQUARES, Options, Parameter, Rule, power
from fusedopt.optim.terms import (
    bias,
    decayed,
    moving_average,
    moving_square,
    root_mean_square,
    starting_at,
)
from fusedopt.schema import Schema, Upstream, checks


class NadamRule(Rule):
    """NAdam's update. `mu_product` is the product of the momentum factors of all steps so far."""

    state = ("exp_avg", "exp_avg_sq")
    scalars = ("mu_product",)
    holds = {"exp_avg": SIGNED, "exp_avg_sq": SQUARES}

    def update(self, x: Parameter, o: Options) -> None:
        mu, next_mu = (
            o.beta1 * (1 - 0.5 * power(0.96, t * o.momentum_decay)) for t in (x.step, x.step + 1)
        )
        x.mu_product = product = starting_at(1, x.mu_product, x.step) * mu
        grad_step_size = o.lr * (1 - mu) / (1 - product)
        step_size = o.lr * next_mu / (1 - product * next_mu)

        g, param = decayed(x, o, o.decoupled_weight_decay)
        x.exp_avg = m = moving_average(x.exp_avg, g, o.beta1)
        x.exp_avg_sq = v = moving_square(x.exp_avg_sq, g, o.beta2)
        rms = root_mean_square(v, bias(o.beta2, x.step), o.eps)
        x.param = param - (grad_step_size * g + step_size * m) / rms


class NAdam(FusedOptimizer):
    """`torch.optim.NAdam`: Adam with Nesterov momentum, whose strength rises during training.

    Args:
        lr: the learning rate.
        betas: the decay rates of the moving averages of the gradient and of its square.
        eps: is added to the root of the second moment, so that the divisor is never zero.
        weight_decay: an L2 penalty, so this multiple of the weight is added to the gradient, unless
            `decoupled_weight_decay` is set.
        momentum_decay: how fast the momentum's weight in the step rises from half of `betas[0]` to
            all of it. At step t it is `betas[0] * (1 - 0.5 * 0.96 ** (t * momentum_decay))`.
        decoupled_weight_decay: shrink each weight by `lr * weight_decay` of itself, as AdamW does,
            and add nothing to the gradient.

    Examples:
        >>> optimizer = fusedopt.NAdam(model.parameters(), lr=2e-3)
    """

    _schema = Schema(
        rule=NadamRule(),
        options=checks.table(
            **checks.MOMENTS,
            momentum_decay=checks.non_negative,
            decoupled_weight_decay=checks.switch,
        ),
        upstream=Upstream(foreign_options=("amsgrad", "bias_correction")),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 2e-3,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        **common: Unpack[AllKeywords],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            momentum_decay=momentum_decay,
            decoupled_weight_decay=decoupled_weight_decay,
        )
        super().__init__(params, defaults, **common)
