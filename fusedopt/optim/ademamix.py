"""AdEMAMix.

Pagliardini, Ablin and Grangier, "The AdEMAMix Optimizer: Better, Faster, Older", arXiv:2409.03137.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import AllKeywords, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.lang import SIGNED, SQUARES, Options, Parameter, Rule, Value, exp, log, where
from fusedopt.optim.terms import add_decay, bias, moving_average, moving_square, root_mean_square
from fusedopt.schema import Schema, Upstream, checks
from fusedopt.state.types import Group

_WARM_UPS = ("beta3_warmup", "alpha_warmup")


@dataclass(frozen=True)
class AdemamixRule(Rule):
    #: With a first beta of 0, the fast average is the gradient, and needs no state.
    slow_only: bool = False

    # The slow average would gather the rounding errors of thousands of steps.
    holds = {"exp_avg_fast": SIGNED, "exp_avg_sq": SQUARES}

    @property
    def state(self) -> tuple[str, ...]:
        fast = () if self.slow_only else ("exp_avg_fast",)
        return (*fast, "exp_avg_slow", "exp_avg_sq")

    def update(self, x: Parameter, o: Options) -> None:
        # With no warm-up these divide by 0, but `where` then takes its other side.
        alpha = where(x.step < o.alpha_warmup, x.step / o.alpha_warmup * o.alpha, o.alpha)
        warming_beta3 = _beta_between(o.beta1, o.beta3, x.step / o.beta3_warmup)
        beta3 = where(x.step < o.beta3_warmup, warming_beta3, o.beta3)

        fast = x.grad
        if not self.slow_only:
            x.exp_avg_fast = moving_average(x.exp_avg_fast, x.grad, o.beta1)
            fast = x.exp_avg_fast * (1 / bias(o.beta1, x.step))
        x.exp_avg_slow = slow = moving_average(x.exp_avg_slow, x.grad, beta3)
        x.exp_avg_sq = v = moving_square(x.exp_avg_sq, x.grad, o.beta2)
        direction = (fast + alpha * slow) / root_mean_square(v, bias(o.beta2, x.step), o.eps)
        x.param -= o.lr * add_decay(direction, x.param, o.weight_decay)


def _beta_between(start: Value, end: Value, share: Value) -> Value:
    """The beta whose half-life, which is proportional to 1 / log(beta), is `share` of the way."""
    return exp(1 / ((1 - share) / log(start + 1e-8) + share / log(end + 1e-8)))


def _rule_of(group: Group) -> Rule:
    beta1 = group["betas"][0]
    return AdemamixRule(slow_only=not isinstance(beta1, Tensor) and beta1 == 0)


class AdEMAMix(FusedOptimizer):
    """Apple's AdEMAMix: AdamW with a second, much slower average of the gradients.

    Args:
        lr: the learning rate.
        betas: how much each step keeps of the fast average, the squares and the slow average.
        alpha: the slow average's weight beside the fast one's.
        beta3_warmup: over this many steps the third beta rises from the first, linearly in its
            half-life. Its authors use the length of the run.
        alpha_warmup: over this many steps `alpha` rises from 0.
        eps: is added to the root of the squares, so that the divisor is never zero.
        weight_decay: decoupled, so each step shrinks a weight by `lr * weight_decay`.

    Examples:
        >>> optimizer = fusedopt.AdEMAMix(
        ...     model.parameters(), alpha=5.0, beta3_warmup=100_000, alpha_warmup=100_000
        ... )
    """

    _schema = Schema(
        rule=_rule_of,
        options=checks.table(
            **checks.MOMENTS | {"betas": checks.betas(3)},
            alpha=checks.non_negative,
            **dict.fromkeys(_WARM_UPS, checks.or_none(checks.non_negative)),
        ),
        derive=lambda group: {name: group[name] or 0 for name in _WARM_UPS},
        upstream=Upstream(foreign_options=("no_prox",)),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: tuple[Rate, Rate, Rate] = (0.9, 0.999, 0.9999),
        alpha: float = 2.0,
        beta3_warmup: int | None = None,
        alpha_warmup: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        **common: Unpack[AllKeywords],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            alpha=alpha,
            beta3_warmup=beta3_warmup,
            alpha_warmup=alpha_warmup,
            eps=eps,
            weight_decay=weight_decay,
        )
        super().__init__(params, defaults, **common)
