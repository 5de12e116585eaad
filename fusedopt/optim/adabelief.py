"""AdaBelief.

Zhuang et al., "AdaBelief Optimizer: Adapting Stepsizes by the Belief in Observed Gradients",
arXiv:2010.07468.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.keywords import AllKeywords, Rate
from fusedopt.lang import (
    SIGNED,
    SQUARES,
    Contents,
    Options,
    Parameter,
    Rule,
    maximum,
    where,
)
from fusedopt.optim import checks
from fusedopt.optim.base import FusedOptimizer
from fusedopt.optim.terms import (
    add_decay,
    bias,
    moving_average,
    moving_square,
    rectifier,
    root_mean_square,
)
from fusedopt.state.types import Group


@dataclass(frozen=True)
class AdabeliefRule(Rule):
    amsgrad: bool = False

    @property
    def state(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_var", *(["max_exp_avg_var"] if self.amsgrad else []))

    @property
    def holds(self) -> Mapping[str, Contents]:
        # As in Adam, the average below a maximum stays in fp32. `rectify` divides by that average,
        # which then has no floor to hold the first moment's rounding errors in check.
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
    """AdaBelief with the arguments of its authors' implementation, which is also LMFlow's.

    Args:
        fixed_decay: leave `lr` out of the decoupled decay.
        rectify: as RAdam does. `amsgrad` then has no effect.
        degenerated_to_sgd: until it can rectify, step by the momentum; otherwise only decay.
        print_change_log: accepted; nothing is printed.
    """

    _checks = checks.table(
        **checks.MOMENTS,
        **checks.switches(
            "amsgrad", "weight_decouple", "fixed_decay", "rectify", "degenerated_to_sgd"
        ),
    )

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

    def _rule(self, group: Group) -> Rule:
        return AdabeliefRule(amsgrad=bool(group["amsgrad"]))
