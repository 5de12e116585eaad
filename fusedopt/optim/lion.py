"""Lion.

Chen et al., "Symbolic Discovery of Optimization Algorithms", arXiv:2302.06675.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import AfterMaximize, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.lang import (
    SIGNED,
    Options,
    Parameter,
    Rule,
    Sweeps,
    Value,
    maximum,
    mean,
    sign,
    where,
)
from fusedopt.optim.terms import decay_unless_opposed, moving_average
from fusedopt.schema import Schema, Upstream, checks, switched
from fusedopt.state.types import Group


@dataclass(frozen=True)
class LionRule(Rule):
    caution: bool = False
    cautious_decay: bool = False

    state = ("exp_avg",)
    holds = {"exp_avg": SIGNED}

    def update(self, x: Parameter, o: Options) -> Sweeps:
        def direction() -> Value:
            return sign(moving_average(x.exp_avg, x.grad, o.beta1))

        def agrees() -> Value:
            return where(direction() * x.grad > 0, 1, 0)

        if self.caution:
            # Unlike `terms.cautious`, this joins the factor to the rate, and so rounds only once.
            share = yield mean(agrees())
            move = o.lr / maximum(share, 1e-3) * (direction() * agrees())
        else:
            move = o.lr * direction()
        decay_rate = where(o.corrected_weight_decay, o.lr * o.lr / o.max_lr_snapshot, o.lr)
        param = (1 - decay_rate * o.weight_decay) * x.param
        if self.cautious_decay:
            param = decay_unless_opposed(move, x.param, param, x.param)
        x.param = param - move
        x.exp_avg = moving_average(x.exp_avg, x.grad, o.beta2)


def _check(group: Group) -> None:
    if group["corrected_weight_decay"] and not group["max_lr_snapshot"]:
        raise ValueError("corrected_weight_decay divides by the first lr, which must be above 0")


class Lion(FusedOptimizer):
    """timm's Lion, which moves every weight by `lr`, in the direction of its momentum's sign.

    Args:
        lr: the learning rate. Take a third to a tenth of AdamW's.
        betas: the momentum's weight in this step's direction, and in the next momentum.
        weight_decay: decoupled, so each step shrinks a weight by `lr * weight_decay`.
        caution: move only the elements whose direction agrees with their gradient, and move
            those further to make up for the others.
        corrected_weight_decay: multiply the decay by the present rate over the constructor's.
        cautious_decay: decay only the weights that the update does not move away from zero.

    Examples:
        >>> optimizer = fusedopt.Lion(model.parameters(), lr=1e-4, weight_decay=0.5)
    """

    _schema = Schema(
        rule=lambda group: LionRule(**switched(group, *checks.CAUTION)),
        options=checks.table(
            betas=checks.betas(2),
            weight_decay=checks.non_negative,
            max_lr_snapshot=checks.or_none(checks.or_tensor(checks.non_negative)),
            corrected_weight_decay=checks.switch,
            **checks.CAUTION,
        ),
        check=_check,
        derive=lambda group: {"max_lr_snapshot": group["max_lr_snapshot"] or 0},
        upstream=Upstream(
            foreign_options=("amsgrad", "momentum", "rho", "grad_averaging"), saves_count=False
        ),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-4,
        betas: tuple[Rate, Rate] = (0.9, 0.99),
        weight_decay: float = 0.0,
        caution: bool = False,
        corrected_weight_decay: bool = False,
        maximize: bool = False,
        foreach: bool | None = None,
        *,
        cautious_decay: bool = False,
        **common: Unpack[AfterMaximize],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            weight_decay=weight_decay,
            caution=caution,
            corrected_weight_decay=corrected_weight_decay,
            max_lr_snapshot=checks.rate_as_float(lr),
            **checks.in_use(cautious_decay=cautious_decay),
        )
        super().__init__(params, defaults, maximize=maximize, foreach=foreach, **common)
