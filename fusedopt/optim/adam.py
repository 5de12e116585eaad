"""Adam and AdamW.

Kingma and Ba, "Adam: A Method for Stochastic Optimization", arXiv:1412.6980.
Loshchilov and Hutter, "Decoupled Weight Decay Regularization", arXiv:1711.05101.
Reddi, Kale and Kumar, "On the Convergence of Adam and Beyond" (AMSGrad), arXiv:1904.09237.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import OwnKeywords, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.lang import (
    SIGNED,
    SQUARES,
    Contents,
    Options,
    Parameter,
    Rule,
    Sweeps,
    maximum,
    where,
)
from fusedopt.optim.terms import (
    bias,
    cautious,
    decay_unless_opposed,
    decayed,
    moving_average,
    moving_square,
    root_mean_square,
)
from fusedopt.schema import Schema, Upstream, checks, switched
from fusedopt.state.types import Group


@dataclass(frozen=True)
class AdamRule(Rule):
    """The update of Adam and AdamW. With `amsgrad`, it divides by the largest second moment."""

    amsgrad: bool = False
    caution: bool = False
    cautious_decay: bool = False

    @property
    def state(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if self.amsgrad else []))

    @property
    def holds(self) -> Mapping[str, Contents]:
        # With a running maximum, `exp_avg_sq` stays in fp32, because the maximum would keep every
        # upward rounding error of an 8-bit average.
        return {"exp_avg": SIGNED, "max_exp_avg_sq" if self.amsgrad else "exp_avg_sq": SQUARES}

    def update(self, x: Parameter, o: Options) -> Sweeps:
        c1 = where(o.bias_correction, bias(o.beta1, x.step), 1)
        c2 = where(o.bias_correction, bias(o.beta2, x.step), 1)
        step_size = o.lr / c1

        g, param = decayed(x, o, o.decoupled_weight_decay)
        x.exp_avg = m = moving_average(x.exp_avg, g, o.beta1)
        x.exp_avg_sq = v = moving_square(x.exp_avg_sq, g, o.beta2)
        if self.amsgrad:
            x.max_exp_avg_sq = v = maximum(x.max_exp_avg_sq, v)
        if self.caution:
            agreeing = yield from cautious(
                lambda: x.exp_avg, lambda: decayed(x, o, o.decoupled_weight_decay)[0]
            )
            m, v = agreeing(), x.max_exp_avg_sq if self.amsgrad else x.exp_avg_sq
            _, param = decayed(x, o, o.decoupled_weight_decay)
        if self.cautious_decay:
            param = decay_unless_opposed(m, x.param, param, x.param)
        x.param = param - step_size * m / root_mean_square(v, c2, o.eps)


def _is_radam_or_adamax(saved: Group) -> str | None:
    # torch's RAdam and Adamax save what its Adam saves, except `amsgrad`.
    torchs = [name for name in ("foreach", "decoupled_weight_decay") if name in saved]
    is_other = torchs and not saved.keys() & {"amsgrad", "bias_correction"}
    return f"{torchs[0]}, but no amsgrad" if is_other else None


def _check(group: Group) -> None:
    if group.get("cautious_decay") and not group.get("decoupled_weight_decay", True):
        raise ValueError("cautious_decay needs decoupled weight decay, as AdamW has it")


#: Every class that runs `AdamRule` builds on this, so each loads the others' checkpoints.
SCHEMA = Schema(
    rule=lambda group: AdamRule(**switched(group, "amsgrad", *checks.CAUTION)),
    options=checks.table(
        **checks.MOMENTS,
        **checks.CAUTION,
        **checks.switches("amsgrad", "bias_correction", "decoupled_weight_decay"),
    ),
    check=_check,
    fixed={"bias_correction": True, "amsgrad": False},
    defining=("decoupled_weight_decay",),
    upstream=Upstream(
        betrayed_by=_is_radam_or_adamax,
        foreign_options=(
            "grad_averaging",
            "momentum_decay",
            "final_lr",
            "initial_accumulator",
            "wd_ratio",
        ),
    ),
)


class Adam(FusedOptimizer):
    """`torch.optim.Adam`, which divides the gradient's moving average by its root mean square.

    Args:
        lr: the learning rate.
        betas: the decay rates of the moving averages of the gradient and of its square.
        eps: is added to the root of the second moment, so that the divisor is never zero.
        weight_decay: an L2 penalty, so this multiple of the weight is added to the gradient, unless
            `decoupled_weight_decay` is set.
        amsgrad: divide by the largest second moment so far, instead of the current one. This keeps
            one more state tensor for each parameter.
        decoupled_weight_decay: shrink each weight by `lr * weight_decay` of itself, as AdamW does,
            and add nothing to the gradient.
        caution: move only the elements whose momentum agrees with their gradient, and move those
            further to make up for the others. This takes a second pass over the memory.
        cautious_decay: decay only the weights that the update does not move away from zero. It
            needs `decoupled_weight_decay`.

    Examples:
        >>> optimizer = fusedopt.Adam(model.parameters(), lr=1e-3)
    """

    # As in torch, the kind of decay is an argument here, which a checkpoint restores.
    _schema = replace(SCHEMA, defining=())

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        caution: bool = False,
        cautious_decay: bool = False,
        **common: Unpack[OwnKeywords],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            decoupled_weight_decay=decoupled_weight_decay,
            **checks.in_use(caution=caution, cautious_decay=cautious_decay),
        )
        super().__init__(
            params,
            defaults,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            **common,
        )


class AdamW(Adam):
    """`torch.optim.AdamW`: Adam whose weight decay shrinks the weights, apart from the gradient.

    The decay is on by default, and applies to biases and norms too. `fusedopt.weight_decay_groups`
    makes groups that exempt them.

    Args:
        lr: the learning rate.
        betas: the decay rates of the moving averages of the gradient and of its square.
        eps: is added to the root of the second moment, so that the divisor is never zero.
        weight_decay: decoupled, so each step shrinks a weight by `lr * weight_decay` of itself.
        amsgrad: divide by the largest second moment so far, instead of the current one. This keeps
            one more state tensor for each parameter.
        caution: move only the elements whose momentum agrees with their gradient, and move those
            further to make up for the others. This takes a second pass over the memory.
        cautious_decay: decay only the weights that the update does not move away from zero.

    Examples:
        >>> optimizer = fusedopt.AdamW(model.parameters(), lr=3e-4, weight_decay=0.1)
    """

    _schema = SCHEMA

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        caution: bool = False,
        cautious_decay: bool = False,
        **common: Unpack[OwnKeywords],
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            caution=caution,
            cautious_decay=cautious_decay,
            **common,
        )
