"""AdaBound.

Luo et al., "Adaptive Gradient Methods with Dynamic Bound of Learning Rate", arXiv:1902.09843.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import AllKeywords, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.lang import (
    SIGNED,
    SQUARES,
    Contents,
    Options,
    Parameter,
    Rule,
    maximum,
    minimum,
    sqrt,
)
from fusedopt.optim.terms import add_decay, bias, moving_average, moving_square
from fusedopt.schema import Schema, Upstream, checks
from fusedopt.state.types import Group


@dataclass(frozen=True)
class AdaboundRule(Rule):
    """AdaBound's update. With `amsbound`, it divides by the largest second moment so far."""

    amsbound: bool = False

    @property
    def state(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if self.amsbound else []))

    @property
    def holds(self) -> Mapping[str, Contents]:
        # With a running maximum, `exp_avg_sq` stays in fp32, because the maximum would keep every
        # upward rounding error of an 8-bit average.
        return {"exp_avg": SIGNED, "max_exp_avg_sq" if self.amsbound else "exp_avg_sq": SQUARES}

    def update(self, x: Parameter, o: Options) -> None:
        step_size = o.lr * sqrt(bias(o.beta2, x.step)) / bias(o.beta1, x.step)
        final_lr = o.final_lr * o.lr / o.base_lr
        lower = final_lr * (1 - 1 / (o.gamma * x.step + 1))
        upper = final_lr * (1 + 1 / (o.gamma * x.step))

        g = add_decay(x.grad, x.param, o.weight_decay)
        x.exp_avg = m = moving_average(x.exp_avg, g, o.beta1)
        x.exp_avg_sq = v = moving_square(x.exp_avg_sq, g, o.beta2)
        if self.amsbound:
            x.max_exp_avg_sq = v = maximum(x.max_exp_avg_sq, v)
        x.param -= m * minimum(maximum(step_size / (sqrt(v) + o.eps), lower), upper)


class AdaBound(FusedOptimizer):
    """LMFlow's AdaBound, which starts as Adam and gradually turns into SGD with momentum.

    Each element's adaptive rate is clamped between two bounds, which both converge to `final_lr`.

    Args:
        lr: the learning rate of the Adam that it starts as. It must begin above 0.
        betas: the decay rates of the moving averages of the gradient and of its square.
        final_lr: the learning rate of the SGD that it turns into. It follows a schedule: each step
            multiplies it by `lr` over the group's first rate, which is kept as `group["base_lr"]`.
        gamma: how fast the bounds converge. After `1 / gamma` steps, they are half and twice
            `final_lr`.
        eps: is added to the root of the second moment, so that the divisor is never zero.
        weight_decay: an L2 penalty, so this multiple of the weight is added to the gradient.
        amsbound: divide by the largest second moment so far, as AMSGrad does.

    Examples:
        >>> optimizer = fusedopt.AdaBound(model.parameters(), lr=1e-3, final_lr=0.1)
    """

    _schema = Schema(
        rule=lambda group: AdaboundRule(amsbound=bool(group["amsbound"])),
        options=checks.table(
            **checks.MOMENTS,
            final_lr=checks.non_negative,
            gamma=checks.positive,
            amsbound=checks.switch,
            base_lr=checks.positive,
        ),
        upstream=Upstream(foreign_options=("amsgrad", "bias_correction", "decoupled_weight_decay")),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        final_lr: float = 0.1,
        gamma: float = 1e-3,
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsbound: bool = False,
        **common: Unpack[AllKeywords],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            final_lr=final_lr,
            gamma=gamma,
            eps=eps,
            weight_decay=weight_decay,
            amsbound=amsbound,
        )
        super().__init__(params, defaults, **common)

    @property
    def base_lrs(self) -> tuple[float, ...]:
        """Each group's `base_lr`. To change them, assign a list with one rate for each group."""
        return tuple(group["base_lr"] for group in self.param_groups)

    @base_lrs.setter
    def base_lrs(self, rates: Sequence[float]) -> None:
        checks.several(len(self.param_groups), checks.positive)("base_lrs", rates)
        for group, rate in zip(self.param_groups, rates, strict=True):
            group["base_lr"] = rate

    def add_param_group(self, param_group: Group) -> None:
        """Add a group of parameters, and record its learning rate as `base_lr` if it has none.

        Args:
            param_group: a dict with "params", and any options that differ from the constructor's.
        """
        if isinstance(param_group, dict) and "base_lr" not in param_group:
            lr = param_group.get("lr", self.defaults["lr"])
            lr = lr.item() if isinstance(lr, Tensor) else lr
            checks.positive("AdaBound's first lr", lr)
            param_group["base_lr"] = lr
        super().add_param_group(param_group)
