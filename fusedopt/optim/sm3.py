"""SM3.

Anil et al., "Memory-Efficient Adaptive Optimization", arXiv:1901.11150, algorithm SM3-II.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import AllKeywords, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.lang import (
    SIGNED,
    Extent,
    Options,
    Parameter,
    Rule,
    Sweeps,
    axis,
    maximum,
    minimum,
    peak,
    sqrt,
    where,
)
from fusedopt.optim.terms import moving_average
from fusedopt.schema import ForeignGroup, Schema, Upstream, checks


@dataclass(frozen=True)
class Sm3Rule(Rule):
    """SM3's update. An element's sum of squares is the least of its accumulators on all axes."""

    momentum: bool = False
    #: The number of axes that have an accumulator. It is 0 for a vector or a scalar, whose one
    #: accumulator has a value for each element.
    axes: int = 0
    holds = {"momentum_buffer": SIGNED}

    def for_rank(self, rank: int) -> Rule:
        return dataclasses.replace(self, axes=rank if rank > 1 else 0)

    @property
    def state(self) -> tuple[str, ...]:
        return (*["momentum_buffer"] * self.momentum, *["accumulator_0"] * (not self.axes))

    @property
    def line_state(self) -> Mapping[str, Extent]:
        return {f"accumulator_{j}": axis(j) for j in range(self.axes)}

    def update(self, x: Parameter, o: Options) -> Sweeps:
        names = list(self.line_state) or ["accumulator_0"]
        memory, gain = where(o.beta, o.beta, 1), 1 - o.beta

        least = functools.reduce(minimum, (getattr(x, name) for name in names))
        squares = memory * least + gain * x.grad * x.grad
        d = x.grad / sqrt(squares + o.eps)
        if self.momentum:
            x.momentum_buffer = d = moving_average(x.momentum_buffer, d, o.momentum)
        x.param -= o.lr * d

        peaks = [squares]
        if self.axes:
            peaks = yield [peak(squares, lines) for lines in self.line_state.values()]
        for name, highest in zip(names, peaks, strict=True):
            setattr(x, name, maximum(getattr(x, name), highest))


def _adopt(saved: ForeignGroup) -> None:
    # GPT-NeoX saves an unused momentum buffer as the number 0.0.
    for state in saved.states:
        if isinstance(state.get("momentum_buffer"), float):
            del state["momentum_buffer"]


class SM3(FusedOptimizer):
    """GPT-NeoX's SM3, an Adagrad that saves memory by keeping one accumulator along each axis.

    An m by n matrix keeps m + n numbers, and each element uses the smaller of its row's and its
    column's. There is no weight decay, and sparse gradients are refused. A parameter with more than
    five axes runs on Triton or on the slow reference back end.

    Args:
        lr: the learning rate.
        momentum: the decay rate of a moving average of the updates. That average takes a number for
            each element, and 0 does without it.
        beta: at 0 the squared gradients are summed, as in Adagrad. Above 0 it is the decay rate
            with which they are averaged. Either way, the stored accumulators never decrease.
        eps: is added to the accumulated squares before their root is taken.

    Examples:
        >>> optimizer = fusedopt.SM3(model.parameters(), lr=0.1, momentum=0.9)
    """

    _schema = Schema(
        rule=lambda group: Sm3Rule(momentum=bool(group["momentum"])),
        options=checks.table(
            momentum=checks.fraction, beta=checks.fraction, eps=checks.non_negative
        ),
        upstream=Upstream(adopt=_adopt),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 0.1,
        momentum: float = 0.0,
        beta: float = 0.0,
        eps: float = 1e-30,
        **common: Unpack[AllKeywords],
    ) -> None:
        defaults = dict(lr=lr, momentum=momentum, beta=beta, eps=eps)
        super().__init__(params, defaults, **common)
