"""Adadelta.

Zeiler, "ADADELTA: An Adaptive Learning Rate Method", arXiv:1212.5701.
"""

from __future__ import annotations

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import AfterForeach, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.lang import SQUARES, Options, Parameter, Rule, sqrt
from fusedopt.optim.terms import add_decay, moving_square
from fusedopt.schema import Schema, checks


class AdadeltaRule(Rule):
    """Adadelta's update. `acc_delta` is the moving average of the squared updates before `lr`."""

    state = ("square_avg", "acc_delta")
    holds = {"square_avg": SQUARES, "acc_delta": SQUARES}

    def update(self, x: Parameter, o: Options) -> None:
        g = add_decay(x.grad, x.param, o.weight_decay)
        x.square_avg = v = moving_square(x.square_avg, g, o.rho)
        delta = sqrt((x.acc_delta + o.eps) / (v + o.eps)) * g
        x.acc_delta = moving_square(x.acc_delta, delta, o.rho)
        x.param -= o.lr * delta


class Adadelta(FusedOptimizer):
    """`torch.optim.Adadelta`, which sizes each element's step by its recent steps and gradients.

    It multiplies the gradient by the root mean square of recent updates over that of recent
    gradients.

    Args:
        lr: a factor on the update. The published algorithm has none, so the default is 1.
        rho: the decay rate of the moving averages of the squared gradient and the squared update.
        eps: is added to both averages before their roots are taken. It also sets the size of the
            first updates, since the average of the updates starts at zero.
        weight_decay: an L2 penalty, so this multiple of the weight is added to the gradient.

    Examples:
        >>> optimizer = fusedopt.Adadelta(model.parameters(), rho=0.95)
    """

    _schema = Schema(
        rule=AdadeltaRule(),
        options=checks.table(
            rho=checks.fraction, eps=checks.non_negative, weight_decay=checks.non_negative
        ),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        **common: Unpack[AfterForeach],
    ) -> None:
        defaults = dict(lr=lr, rho=rho, eps=eps, weight_decay=weight_decay)
        super().__init__(params, defaults, foreach=foreach, **common)
