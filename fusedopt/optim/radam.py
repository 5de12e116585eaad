"""RAdam.

Liu et al., "On the Variance of the Adaptive Learning Rate and Beyond", arXiv:1908.03265.
"""

from __future__ import annotations

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import AllKeywords, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.lang import SIGNED, SQUARES, Options, Parameter, Rule, sqrt, where
from fusedopt.optim.terms import bias, decayed, moving_average, moving_square, rectifier
from fusedopt.schema import Schema, Upstream, checks


class RadamRule(Rule):
    """RAdam's update. It ignores the second moment until that averages over enough samples."""

    state = ("exp_avg", "exp_avg_sq")
    holds = {"exp_avg": SIGNED, "exp_avg_sq": SQUARES}

    def update(self, x: Parameter, o: Options) -> None:
        length, rectification = rectifier(o.beta2, x.step)
        adapts = length > 5
        step_size = o.lr / bias(o.beta1, x.step) * where(adapts, rectification, 1)

        g, param = decayed(x, o, o.decoupled_weight_decay)
        x.exp_avg = m = moving_average(x.exp_avg, g, o.beta1)
        x.exp_avg_sq = v = moving_square(x.exp_avg_sq, g, o.beta2)
        x.param = param - step_size * m / where(adapts, sqrt(v) + o.eps, 1)


class RAdam(FusedOptimizer):
    """`torch.optim.RAdam`, an Adam that shortens its early steps in place of a warm-up.

    At the default betas, the first five steps are those of SGD with momentum, so their size follows
    the gradient's scale. Later steps are Adam's, times a factor that rises towards 1.

    Args:
        lr: the learning rate.
        betas: the decay rates of the moving averages of the gradient and of its square.
        eps: is added to the root of the second moment, so that the divisor is never zero.
        weight_decay: an L2 penalty, so this multiple of the weight is added to the gradient, unless
            `decoupled_weight_decay` is set.
        decoupled_weight_decay: shrink each weight by `lr * weight_decay` of itself, as AdamW does,
            and add nothing to the gradient.

    Examples:
        >>> optimizer = fusedopt.RAdam(model.parameters(), lr=1e-3)
    """

    _schema = Schema(
        rule=RadamRule(),
        options=checks.table(**checks.MOMENTS, decoupled_weight_decay=checks.switch),
        upstream=Upstream(foreign_options=("amsgrad", "bias_correction")),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        **common: Unpack[AllKeywords],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            decoupled_weight_decay=decoupled_weight_decay,
        )
        super().__init__(params, defaults, **common)
