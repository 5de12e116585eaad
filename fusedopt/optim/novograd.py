"""NovoGrad.

Ginsburg et al., "Stochastic Gradient Methods with Layer-wise Adaptive Moments for Training of Deep
Networks", arXiv:1905.11286.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import AllKeywords, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.lang import (
    SIGNED,
    Options,
    Parameter,
    Rule,
    Sweeps,
    maximum,
    peak,
    sqrt,
    total,
    where,
)
from fusedopt.optim.terms import add_decay, bias, moving_average, root_mean_square
from fusedopt.schema import ForeignGroup, Schema, Upstream, checks


@dataclass(frozen=True)
class NovogradRule(Rule):
    """The update of LMFlow's and apex's NovoGrad. The second moment is one number per tensor."""

    #: Average the gradient's largest magnitude, and not its squared 2-norm.
    max_norm: bool = False

    state = ("exp_avg",)
    scalars = ("exp_avg_sq", "max_exp_avg_sq")
    holds = {"exp_avg": SIGNED}

    def update(self, x: Parameter, o: Options) -> Sweeps:
        sample = yield peak(x.grad) if self.max_norm else total(x.grad * x.grad)

        old = sqrt(x.exp_avg_sq) if self.max_norm else x.exp_avg_sq
        starts = (~o.init_zero & (x.step == 1)) | (o.restart_at_zero & (old == 0))
        average = where(starts, sample, moving_average(old, sample, o.beta2))
        x.exp_avg_sq = v = average * average if self.max_norm else average
        x.max_exp_avg_sq = maximum(x.max_exp_avg_sq, v)

        c1, c2 = (where(o.bias_correction, bias(beta, x.step), 1) for beta in (o.beta1, o.beta2))
        normalise = 1 / root_mean_square(where(o.amsgrad, x.max_exp_avg_sq, v), c2, o.eps)
        step_size = o.lr / c1 * where(o.reg_inside_moment, 1, normalise)
        gain = where(o.grad_averaging, 1 - o.beta1, 1)
        shrink = where(o.reg_inside_moment, 1, 1 - o.lr * o.weight_decay)

        g = where(
            o.reg_inside_moment, add_decay(x.grad * normalise, x.param, o.weight_decay), x.grad
        )
        x.exp_avg = m = o.beta1 * x.exp_avg + gain * g
        x.param = shrink * x.param - step_size * m


def _check_norm_type(name: str, value: Any) -> None:
    if value not in (0, 2):
        raise ValueError(f"{name} must be 2, or 0 for the largest magnitude, not {value!r}")


def _adopt(saved: ForeignGroup) -> None:
    # The upstreams keep the maximum only under `amsgrad`.
    for state in (
        state for state in saved.states if "exp_avg" in state and not saved.options.get("amsgrad")
    ):
        state.setdefault("max_exp_avg_sq", 0.0)


#: Every class that runs `NovogradRule` builds on this, so each loads the others' checkpoints.
SCHEMA = Schema(
    rule=lambda group: NovogradRule(max_norm=group.get("norm_type") == 0),
    options=checks.table(
        **checks.MOMENTS,
        norm_type=_check_norm_type,
        **checks.switches(
            "grad_averaging",
            "amsgrad",
            "bias_correction",
            "reg_inside_moment",
            "init_zero",
            "restart_at_zero",
        ),
    ),
    upstream=Upstream(foreign_options=("decoupled_weight_decay",), adopt=_adopt),
)


class NovoGrad(FusedOptimizer):
    """NovoGrad, an SGD with momentum that divides each tensor's gradient by its recent norm.

    It has the signature of LMFlow and torch-optimizer. The second moment is one number for each
    tensor, so the state is half as large as Adam's. There is no bias correction.

    Args:
        lr: the learning rate.
        betas: the decay rates of the momentum and of the moving average of the gradient's squared
            norm. That average starts at the first squared norm that is not zero.
        eps: is added to the root of the second moment, so that the divisor is never zero.
        weight_decay: this multiple of the weight is added to the normalised gradient, before that
            enters the momentum.
        grad_averaging: each normalised gradient enters the momentum times `1 - betas[0]`. If False,
            it enters whole.
        amsgrad: divide by the largest second moment so far, instead of the current one.

    Examples:
        >>> optimizer = fusedopt.NovoGrad(model.parameters(), lr=1e-2, betas=(0.95, 0.98))
    """

    _schema = replace(
        SCHEMA,
        fixed=dict(
            norm_type=2,
            bias_correction=False,
            reg_inside_moment=True,
            init_zero=False,
            restart_at_zero=True,
        ),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 0.01,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        grad_averaging: bool = False,
        amsgrad: bool = False,
        **common: Unpack[AllKeywords],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            grad_averaging=grad_averaging,
            amsgrad=amsgrad,
        )
        super().__init__(params, defaults, **common)
