"""AdaBelief.

Zhuang et al., "AdaBelief Optimizer: Adapting Stepsizes by the Belief in Observed Gradients",
arXiv:2010.07468.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.attributes import GroupAttribute
from fusedopt.base.keywords import AllKeywords, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.lang import SIGNED, SQUARES, Contents, Options, Parameter, Rule, maximum, where
from fusedopt.optim.terms import (
    add_decay,
    bias,
    moving_average,
    moving_square,
    rectifier,
    root_mean_square,
)
from fusedopt.schema import Schema, checks


@dataclass(frozen=True)
class AdabeliefRule(Rule):
    """AdaBelief's update. With `amsgrad`, it also keeps the running maximum of the variance."""

    amsgrad: bool = False

    @property
    def state(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_var", *(["max_exp_avg_var"] if self.amsgrad else []))

    @property
    def holds(self) -> Mapping[str, Contents]:
        # With `amsgrad`, `exp_avg_var` stays in fp32, because the maximum would keep every upward
        # rounding error of an 8-bit average. So does `exp_avg`: `rectify` divides it by the root of
        # `exp_avg_var`, which lacks the 8-bit format's floor and could magnify its rounding errors.
        if self.amsgrad:
            return {"max_exp_avg_var": SQUARES}
        return {"exp_avg": SIGNED, "exp_avg_var": SQUARES}

    def update(self, x: Parameter, o: Options) -> None:
        length, rectification = rectifier(o.beta2, x.step)
        adapts = ~o.rectify | (length >= 5)
        early_gain = where(o.degenerated_to_sgd, 1, 0)
        gain = where(o.rectify, where(adapts, rectification, early_gain), 1)
        step_size = o.lr / bias(o.beta1, x.step) * gain
        shrink = where(o.weight_decouple, 1 - where(o.fixed_decay, 1, o.lr) * o.weight_decay, 1)

        g = add_decay(x.grad, x.param, where(o.weight_decouple, 0, o.weight_decay))
        x.exp_avg = m = moving_average(x.exp_avg, g, o.beta1)
        x.exp_avg_var = s = moving_square(x.exp_avg_var, g - m, o.beta2) + o.eps
        if self.amsgrad:
            x.max_exp_avg_var = highest = maximum(x.max_exp_avg_var, s)
            s = where(o.rectify, s, highest)
        rms = root_mean_square(s, where(o.rectify, 1, bias(o.beta2, x.step)), o.eps)
        x.param = shrink * x.param - step_size * m / where(adapts, rms, 1)


class AdaBelief(FusedOptimizer):
    """AdaBelief, an Adam that divides by how far the gradient strays from its moving average.

    It has the signature of its authors' implementation, which is also LMFlow's. Unlike Adam, it
    decouples the weight decay and rectifies the early steps by default.

    Args:
        lr: the learning rate.
        betas: the decay rates of the moving averages of the gradient and of its squared deviation
            from that average, which is the variance.
        eps: is added to the variance in every step, and again to its root. The first addition is
            under the root, which is why the default is far below Adam's.
        weight_decay: the strength of the weight decay. The next options choose its form.
        amsgrad: divide by the largest variance so far, instead of the current one. It affects the
            step only with `rectify=False`.
        weight_decouple: shrink each weight by `lr * weight_decay` of itself. If False,
            `weight_decay` times the weight is added to the gradient.
        fixed_decay: leave `lr` out of the decoupled decay, so that each step shrinks a weight by
            `weight_decay` of itself.
        rectify: shorten the early steps, as RAdam does, while the variance rests on few samples. At
            the default betas, the first five steps do not use the variance at all.
        degenerated_to_sgd: take those first steps as SGD with momentum. If False, they only apply
            decoupled weight decay.
        print_change_log: has no effect. Nothing is printed.

    Examples:
        >>> optimizer = fusedopt.AdaBelief(model.parameters(), lr=1e-3, weight_decay=0.01)
    """

    _schema = Schema(
        rule=lambda group: AdabeliefRule(amsgrad=bool(group["amsgrad"])),
        options=checks.table(
            **checks.MOMENTS,
            **checks.switches(
                "amsgrad", "weight_decouple", "fixed_decay", "rectify", "degenerated_to_sgd"
            ),
        ),
    )
    weight_decouple = GroupAttribute()
    fixed_decay = GroupAttribute()
    rectify = GroupAttribute()
    degenerated_to_sgd = GroupAttribute()

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-16,
        weight_decay: float = 0,
        amsgrad: bool = False,
        weight_decouple: bool = True,
        fixed_decay: bool = False,
        rectify: bool = True,
        degenerated_to_sgd: bool = True,
        print_change_log: bool = True,
        **common: Unpack[AllKeywords],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            weight_decouple=weight_decouple,
            fixed_decay=fixed_decay,
            rectify=rectify,
            degenerated_to_sgd=degenerated_to_sgd,
        )
        super().__init__(params, defaults, **common)
