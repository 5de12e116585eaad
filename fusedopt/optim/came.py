"""CAME.

Luo et al., "CAME: Confidence-guided Adaptive Memory Efficient Optimization", arXiv:2307.02047.
"""

from __future__ import annotations

from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import AllKeywords, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.lang import (
    COLUMNS,
    ROWS,
    SIGNED,
    Extent,
    Options,
    Parameter,
    Rule,
    Sweeps,
    Value,
    maximum,
    mean,
    sqrt,
)
from fusedopt.optim.terms import factored, moving_average
from fusedopt.schema import Schema, Upstream, checks


@dataclass(frozen=True)
class CameRule(Rule):
    """CAME's update. `for_rank` sets `factored` for a parameter with two or more axes."""

    factored: bool = False

    scalars = ("RMS",)
    holds = {"exp_avg": SIGNED}

    def for_rank(self, rank: int) -> Rule:
        return CameRule(factored=rank > 1)

    @property
    def state(self) -> tuple[str, ...]:
        return ("exp_avg",) if self.factored else ("exp_avg", "exp_avg_sq")

    @property
    def line_state(self) -> Mapping[str, Extent]:
        names = ("exp_avg_sq", "exp_avg_res") if self.factored else ()
        return {f"{name}_{side}": lines for name in names for side, lines in _SIDES.items()}

    def update(self, x: Parameter, o: Options) -> Sweeps:
        def direction() -> Value:
            if self.factored:
                return factored(x.grad, x.exp_avg_sq_row, x.exp_avg_sq_col, mean_square)
            return x.grad / sqrt(x.exp_avg_sq)

        square = x.grad * x.grad + o.eps1
        if self.factored:
            mean_square = yield from _average_by_lines(x, "exp_avg_sq", square, o.beta2)
        else:
            x.exp_avg_sq = moving_average(x.exp_avg_sq, square, o.beta2)
        d = direction()
        direction_sq, param_sq = yield mean(d * d), mean(x.param * x.param)

        x.RMS = sqrt(param_sq)
        clipped = direction() * (1 / maximum(sqrt(direction_sq) / o.clip_threshold, 1))
        x.exp_avg = change = moving_average(x.exp_avg, clipped, o.beta1)
        if self.factored:
            # The less an update strays from its average, the more it is trusted.
            residual = (clipped - change) * (clipped - change) + o.eps2
            mean_residual = yield from _average_by_lines(x, "exp_avg_res", residual, o.beta3)
            change = factored(x.exp_avg, x.exp_avg_res_row, x.exp_avg_res_col, mean_residual)
        x.param = (1 - o.lr * o.weight_decay) * x.param - o.lr * change


_SIDES = {"row": ROWS, "col": COLUMNS}


def _average_by_lines(
    x: Parameter, name: str, sample: Value, beta: Value
) -> Generator[Any, Any, Value]:
    """Move the averages of `sample` over each row and each column. Return their overall mean."""
    means = yield tuple(mean(sample, lines) for lines in _SIDES.values())
    for key, own in zip((f"{name}_{side}" for side in _SIDES), means, strict=True):
        setattr(x, key, moving_average(getattr(x, key), own, beta))
    # Reducing down the columns gives each matrix of a stack its own mean.
    overall: Value = yield mean(getattr(x, f"{name}_row"), COLUMNS)
    return overall


class CAME(FusedOptimizer):
    """came-pytorch's CAME: Adafactor with momentum, which steps further where updates are steady.

    It keeps one number for each element, and two for each row and each column of the last two axes.

    Args:
        lr: the learning rate, which is required. Take a half to nine tenths of AdamW's.
        eps: two numbers. The first is added to the squared gradient, and the second to the squared
            distance of an update from its average.
        clip_threshold: a tensor's update is scaled down if its root mean square, before it enters
            the average, exceeds this.
        betas: the decay rates of three moving averages: of the update, of the squared gradient, and
            of that squared distance.
        weight_decay: decoupled, so each step shrinks a weight by `lr * weight_decay` of itself.

    Examples:
        >>> optimizer = fusedopt.CAME(model.parameters(), lr=2e-4, weight_decay=0.01)
    """

    _schema = Schema(
        rule=CameRule(),
        options=checks.table(
            eps=checks.several(2, checks.non_negative),
            clip_threshold=checks.positive,
            betas=checks.betas(3),
            weight_decay=checks.non_negative,
        ),
        derive=lambda group: dict(zip(("eps1", "eps2"), group["eps"], strict=True)),
        upstream=Upstream(foreign_options=("decay_rate", "no_prox", "alpha")),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Rate | None = None,
        eps: tuple[float, float] = (1e-30, 1e-16),
        clip_threshold: float = 1.0,
        betas: tuple[Rate, Rate, Rate] = (0.9, 0.999, 0.9999),
        weight_decay: float = 0.0,
        **common: Unpack[AllKeywords],
    ) -> None:
        if lr is None:
            raise TypeError("CAME needs an lr")
        defaults = dict(
            lr=lr, eps=eps, clip_threshold=clip_threshold, betas=betas, weight_decay=weight_decay
        )
        super().__init__(params, defaults, **common)
