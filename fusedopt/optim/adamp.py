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

from fusedopt.keywords import AllKeywords, Rate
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
from fusedopt.optim import checks
from fusedopt.optim.base import FusedOptimizer
from fusedopt.optim.terms import (
    bias,
    moving_average,
    moving_square,
    root_mean_square,
)
from fusedopt.state.types import Group

CHANNELS = axis(0)


@dataclass(frozen=True)
class ProjectingRule(Rule):
    """Where a weight looks scale-invariant, removes the part of the update that is along it."""

    projects: bool = False

    def for_rank(self, rank: int) -> Rule:
        return dataclasses.replace(self, projects=rank > 1)

    def project(
        self, x: Parameter, o: Options, direction: Callable[[], Value]
    ) -> Generator[Any, Any, tuple[Value, Value]]:
        """Returns the final direction and the weight decay. Calls `direction` in each sweep."""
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
    state = ("exp_avg", "exp_avg_sq")
    holds = {"exp_avg": SIGNED, "exp_avg_sq": SQUARES}

    def update(self, x: Parameter, o: Options) -> Sweeps:
        # Stored in the last sweep only: reading the old moments twice moves no more bytes.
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
    state = ("momentum",)
    holds = {"momentum": SIGNED}

    def update(self, x: Parameter, o: Options) -> Sweeps:
        def buffer() -> Value:
            return o.momentum * x.momentum + (1 - o.dampening) * x.grad

        def direction() -> Value:
            b = buffer()
            return where(o.nesterov, x.grad + o.momentum * b, b)

        d, decay = yield from self.project(x, o, direction)
        # As in the authors' code, the projection reaches the buffer where that is the direction.
        x.momentum = where(o.nesterov, buffer(), d)
        x.param = (1 - o.lr * decay / (1 - o.momentum)) * x.param - o.lr * d


_COMMON_CHECKS = dict(
    delta=checks.non_negative, wd_ratio=checks.non_negative, nesterov=checks.switch
)


class AdamP(FusedOptimizer):
    """AdamP with the arguments of its authors' implementation.

    Args:
        delta: the bound on the cosine of weight and gradient below which it projects.
        wd_ratio: the factor on the weight decay where it does.
    """

    _checks = checks.table(**checks.MOMENTS, **_COMMON_CHECKS)
    _foreign_options = ("amsgrad", "bias_correction", "decoupled_weight_decay")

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

    def _rule(self, group: Group) -> Rule:
        return AdampRule()


class SGDP(FusedOptimizer):
    """SGDP with the arguments of its authors' implementation, whose order is not LMFlow's."""

    _checks = checks.table(
        momentum=checks.fraction,
        dampening=checks.non_negative,
        weight_decay=checks.non_negative,
        eps=checks.non_negative,
        **_COMMON_CHECKS,
    )
    _upstream_counts = False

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

    def _rule(self, group: Group) -> Rule:
        return SgdpRule()
