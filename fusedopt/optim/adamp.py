"""AdamP and SGDP.

Heo et al., "AdamP: Slowing Down the Slowdown for Momentum Optimizers on Scale-invariant Weights",
arXiv:2006.08217.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import AllKeywords, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.lang import (
    SIGNED,
    SQUARES,
    Options,
    Parameter,
    Rule,
    Sweeps,
    Value,
    axis,
    maximum,
    sqrt,
    total,
    where,
)
from fusedopt.optim.terms import bias, moving_average, moving_square, root_mean_square
from fusedopt.schema import Schema, Upstream, checks

CHANNELS = axis(0)


@dataclass(frozen=True)
class ProjectingRule(Rule):
    """The base of the rules that project the update of a scale-invariant weight off that weight."""

    projects: bool = False

    def for_rank(self, rank: int) -> Rule:
        return dataclasses.replace(self, projects=rank > 1)

    def project(
        self, x: Parameter, o: Options, direction: Callable[[], Value]
    ) -> Generator[Any, Any, tuple[Value, Value]]:
        """Return the update's direction, projected if need be, and the weight decay to apply.

        Call it with `yield from`. `direction` computes the unprojected direction. It is a function
        because a per-element value does not survive a `yield`, and has to be computed again.
        """
        if not self.projects:
            return direction(), o.weight_decay

        def is_orthogonal(sums: Sequence[Value], length: Value) -> Value:
            dot, grad_sq, param_sq, _ = sums
            cosine = abs(dot) / (maximum(sqrt(grad_sq), o.eps) * maximum(sqrt(param_sq), o.eps))
            return cosine < o.delta / sqrt(length)

        def along_param(param_sq: Value, dot: Value) -> Value:
            padded_norm = sqrt(param_sq) + o.eps
            return dot / padded_norm / padded_norm

        products = x.grad * x.param, x.grad * x.grad, x.param * x.param, x.param * direction()
        by_channel = yield [total(product, CHANNELS) for product in products]

        is_oblique = where(is_orthogonal(by_channel, x.length(CHANNELS)), 0, 1)
        oblique_channels, *whole = yield [total(value) for value in (is_oblique, *by_channel)]

        per_channel = oblique_channels == 0
        invariant = per_channel | is_orthogonal(whole, x.length())
        share = where(per_channel, along_param(*by_channel[2:]), along_param(*whole[2:]))
        d = direction()
        return where(invariant, d - share * x.param, d), o.weight_decay * where(
            invariant, o.wd_ratio, 1
        )


class AdampRule(ProjectingRule):
    """AdamP's update, which projects Adam's direction."""

    state = ("exp_avg", "exp_avg_sq")
    holds = {"exp_avg": SIGNED, "exp_avg_sq": SQUARES}

    def update(self, x: Parameter, o: Options) -> Sweeps:
        # The new moments are computed twice, and stored only in the last sweep. Storing them in the
        # first and reading them back would move just as many bytes.
        def moments() -> tuple[Value, Value]:
            return moving_average(x.exp_avg, x.grad, o.beta1), moving_square(
                x.exp_avg_sq, x.grad, o.beta2
            )

        def direction() -> Value:
            m, v = moments()
            ahead = where(o.nesterov, moving_average(m, x.grad, o.beta1), m)
            return ahead / root_mean_square(v, bias(o.beta2, x.step), o.eps)

        d, decay = yield from self.project(x, o, direction)
        x.exp_avg, x.exp_avg_sq = moments()
        x.param = (1 - o.lr * decay) * x.param - o.lr / bias(o.beta1, x.step) * d


class SgdpRule(ProjectingRule):
    """SGDP's update, which projects the direction of SGD with momentum."""

    state = ("momentum",)
    holds = {"momentum": SIGNED}

    def update(self, x: Parameter, o: Options) -> Sweeps:
        def buffer() -> Value:
            return o.momentum * x.momentum + (1 - o.dampening) * x.grad

        def direction() -> Value:
            b = buffer()
            return where(o.nesterov, x.grad + o.momentum * b, b)

        d, decay = yield from self.project(x, o, direction)
        # Without Nesterov momentum the direction is the buffer itself, so the buffer is stored
        # projected, as in the authors' code.
        x.momentum = where(o.nesterov, buffer(), d)
        x.param = (1 - o.lr * decay / (1 - o.momentum)) * x.param - o.lr * d


_COMMON_CHECKS = dict(
    delta=checks.non_negative, wd_ratio=checks.non_negative, nesterov=checks.switch
)


class AdamP(FusedOptimizer):
    """AdamP, an Adam that keeps momentum from inflating the norms of scale-invariant weights.

    It has the signature of its authors' implementation.

    A weight counts as scale-invariant when its gradient is almost orthogonal to it, as it is before
    a normalisation layer. The update then loses its component along the weight, which would only
    grow the weight's norm. Only parameters with two or more axes are tested: first each slice along
    axis 0, and then the whole tensor.

    Args:
        lr: the learning rate.
        betas: the decay rates of the moving averages of the gradient and of its square.
        eps: is added to the root of the second moment, and keeps the norms in the projection away
            from zero.
        weight_decay: decoupled, so each step shrinks a weight by `lr * weight_decay` of itself.
        delta: a weight counts as scale-invariant if the magnitude of its cosine with the gradient
            is below `delta / sqrt(n)`, where n is the number of elements compared.
        wd_ratio: the factor on `weight_decay` for a scale-invariant weight.
        nesterov: use Nesterov momentum, which mixes the gradient into the first moment once more
            for this step's direction.

    Examples:
        >>> optimizer = fusedopt.AdamP(model.parameters(), lr=1e-3, weight_decay=0.01)
    """

    _schema = Schema(
        rule=AdampRule(),
        options=checks.table(**checks.MOMENTS, **_COMMON_CHECKS),
        upstream=Upstream(foreign_options=("amsgrad", "bias_correction", "decoupled_weight_decay")),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        delta: float = 0.1,
        wd_ratio: float = 0.1,
        nesterov: bool = False,
        **common: Unpack[AllKeywords],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            delta=delta,
            wd_ratio=wd_ratio,
            nesterov=nesterov,
        )
        super().__init__(params, defaults, **common)


class SGDP(FusedOptimizer):
    """SGDP, an SGD that keeps momentum from inflating the norms of scale-invariant weights.

    It has the signature of its authors' implementation. LMFlow's class orders the arguments
    differently, so pass them by name if you come from there.

    A weight counts as scale-invariant when its gradient is almost orthogonal to it, as it is before
    a normalisation layer. The update then loses its component along the weight, which would only
    grow the weight's norm. Only parameters with two or more axes are tested: first each slice along
    axis 0, and then the whole tensor.

    Args:
        lr: the learning rate. It has no default.
        momentum: the factor by which the momentum buffer decays in each step. It must be below 1.
        dampening: each gradient enters the momentum buffer times `1 - dampening`.
        weight_decay: decoupled. Each step shrinks a weight by `lr * weight_decay / (1 - momentum)`
            of itself, so a momentum of 0.9 makes the decay ten times as strong.
        nesterov: use Nesterov momentum, which steps along the gradient plus `momentum` times the
            new buffer.
        eps: keeps the norms in the projection away from zero.
        delta: a weight counts as scale-invariant if the magnitude of its cosine with the gradient
            is below `delta / sqrt(n)`, where n is the number of elements compared.
        wd_ratio: the factor on `weight_decay` for a scale-invariant weight.

    Examples:
        >>> optimizer = fusedopt.SGDP(model.parameters(), lr=0.1, momentum=0.9, nesterov=True)
    """

    _schema = Schema(
        rule=SgdpRule(),
        options=checks.table(
            momentum=checks.fraction,
            dampening=checks.non_negative,
            weight_decay=checks.non_negative,
            eps=checks.non_negative,
            **_COMMON_CHECKS,
        ),
        upstream=Upstream(saves_count=False),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Rate,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        eps: float = 1e-8,
        delta: float = 0.1,
        wd_ratio: float = 0.1,
        **common: Unpack[AllKeywords],
    ) -> None:
        defaults = dict(
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            eps=eps,
            delta=delta,
            wd_ratio=wd_ratio,
        )
        super().__init__(params, defaults, **common)
