"""RMSprop.

Tieleman and Hinton, lecture 6.5 of "Neural Networks for Machine Learning", 2012.
Graves, "Generating Sequences With Recurrent Neural Networks" (centring), arXiv:1308.0850.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import OwnKeywords, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.lang import SIGNED, SQUARES, Contents, Options, Parameter, Rule, sqrt
from fusedopt.optim.terms import add_decay, moving_average, moving_square
from fusedopt.schema import Schema, Upstream, checks


@dataclass(frozen=True)
class RmspropRule(Rule):
    momentum: bool = False
    centered: bool = False

    @property
    def state(self) -> tuple[str, ...]:
        momentum = ("momentum_buffer",) if self.momentum else ()
        return ("square_avg", *momentum, *(("grad_avg",) if self.centered else ()))

    @property
    def needs_fp32(self) -> tuple[str, ...]:
        # A centred variance is a difference, which rounding errors could take below zero.
        return ("square_avg", "grad_avg") if self.centered else ()

    @property
    def holds(self) -> Mapping[str, Contents]:
        return {"momentum_buffer": SIGNED} | ({} if self.centered else {"square_avg": SQUARES})

    def update(self, x: Parameter, o: Options) -> None:
        g = add_decay(x.grad, x.param, o.weight_decay)
        x.square_avg = v = moving_square(x.square_avg, g, o.alpha)
        if self.centered:
            x.grad_avg = average = moving_average(x.grad_avg, g, o.alpha)
            v = v - average * average
        direction = g / (sqrt(v) + o.eps)
        if self.momentum:
            x.momentum_buffer = direction = o.momentum * x.momentum_buffer + direction
        x.param -= o.lr * direction


class RMSprop(FusedOptimizer):
    """`torch.optim.RMSprop`, which divides each gradient by the root of its recent mean square.

    Args:
        lr: the learning rate.
        alpha: how much of the mean square each step keeps.
        eps: is added to the root, so that the divisor is never zero.
        weight_decay: this multiple of the weight is added to the gradient.
        momentum: how much of the last step's direction is added to this one's.
        centered: divide by the gradient's standard deviation instead.

    Examples:
        >>> optimizer = fusedopt.RMSprop(model.parameters(), lr=1e-3, momentum=0.9)
    """

    _schema = Schema(
        rule=lambda group: RmspropRule(
            momentum=bool(group["momentum"]), centered=bool(group["centered"])
        ),
        options=checks.table(
            **dict.fromkeys(("alpha", "eps", "weight_decay", "momentum"), checks.non_negative),
            centered=checks.switch,
        ),
        upstream=Upstream(foreign_options=("rho",)),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        fused: bool | None = None,
        **common: Unpack[OwnKeywords],
    ) -> None:
        defaults = dict(
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
        )
        super().__init__(
            params,
            defaults,
            capturable=capturable,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            fused=fused,
            **common,
        )
