"""Lamb.

You et al., "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes",
arXiv:1904.00962.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.attributes import GroupAttribute
from fusedopt.base.keywords import AllKeywords, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.base.upstream_names import ClipsByDefaults
from fusedopt.lang import (
    SIGNED,
    SQUARES,
    Options,
    Parameter,
    Rule,
    Sweeps,
    Value,
    maximum,
    minimum,
    norm,
    sqrt,
    where,
)
from fusedopt.optim.terms import (
    add_decay,
    bias,
    cautious,
    decay_unless_opposed,
    moving_square,
    root_mean_square,
    unless_nan,
)
from fusedopt.schema import Schema, Upstream, checks, switched
from fusedopt.state.types import Group


@dataclass(frozen=True)
class LambRule(Rule):
    """The update of every Lamb here. Its options cover the variants of LMFlow, timm and apex."""

    caution: bool = False
    cautious_decay: bool = False

    state = ("exp_avg", "exp_avg_sq")
    scalars = ("weight_norm", "adam_norm", "trust_ratio")
    holds = {"exp_avg": SIGNED, "exp_avg_sq": SQUARES}

    def clip(self, grad_norm: Value, o: Options) -> Value:
        return unless_nan(1 / maximum(grad_norm / o.max_grad_norm, 1))

    def update(self, x: Parameter, o: Options) -> Sweeps:
        c1, c2 = bias(o.beta1, x.step), bias(o.beta2, x.step)
        l2, decay = where(o.adam_w_mode, 0, o.weight_decay), where(o.adam_w_mode, o.weight_decay, 0)
        gain = where(o.grad_averaging, 1 - o.beta1, 1)

        # Both sweeps compute the direction, which moves fewer bytes than storing it in between.
        def direction() -> Value:
            inverse_c1 = where(o.bias_correction, 1 / c1, 1)
            rms = root_mean_square(x.exp_avg_sq, where(o.bias_correction, c2, 1), o.eps)
            adam = (agreeing() if self.caution else x.exp_avg) * inverse_c1 / rms
            with_decay = add_decay(adam, x.param, decay)
            if self.cautious_decay:
                return decay_unless_opposed(adam, x.param, with_decay, adam)
            return with_decay

        g = add_decay(x.grad, x.param, l2)
        x.exp_avg = o.beta1 * x.exp_avg + gain * g
        x.exp_avg_sq = moving_square(x.exp_avg_sq, g, o.beta2)
        if self.caution:
            agreeing = yield from cautious(
                lambda: x.exp_avg, lambda: add_decay(x.grad, x.param, l2)
            )
        param_norm, adam_norm = yield norm(x.param), norm(direction())

        weight_norm = minimum(param_norm, o.clamp_value)
        adapts = (o.weight_decay | o.always_adapt) & (weight_norm != 0) & (adam_norm != 0)
        ratio = where(adapts, weight_norm / adam_norm, 1)
        trust_ratio = where(o.trust_clip, minimum(ratio, 1), ratio)
        x.weight_norm, x.adam_norm, x.trust_ratio = weight_norm, adam_norm, trust_ratio

        step_size = o.lr * where(o.debias, sqrt(c2) / c1, 1) * where(o.adam, 1, trust_ratio)
        x.param -= step_size * direction()


def _derive(group: Group) -> Group:
    clamp_value = math.inf if group.get("clamp_value") is None else group["clamp_value"]
    # timm's Lamb reads `grad_averaging` from its groups, so every class here does.
    return {"grad_averaging": group.get("grad_averaging", True), "clamp_value": clamp_value}


def _check(group: Group) -> None:
    if group.get("cautious_decay") and not group.get("adam_w_mode", True):
        raise ValueError("cautious_decay needs decoupled weight decay: set adam_w_mode")


#: Every class that runs `LambRule` builds on this, so each loads the others' checkpoints.
SCHEMA = Schema(
    rule=lambda group: LambRule(**switched(group, *checks.CAUTION)),
    options=checks.table(
        **checks.MOMENTS,
        **checks.CAUTION,
        clamp_value=checks.limit,
        **checks.switches("adam", "debias", "bias_correction", "always_adapt", "trust_clip"),
        **checks.switches("adam_w_mode", "grad_averaging"),
    ),
    fixed=dict(adam_w_mode=True, clamp_value=None, adam=False, debias=False, trust_clip=False),
    check=_check,
    derive=_derive,
    upstream=Upstream(foreign_options=("amsgrad", "decoupled_weight_decay")),
)


def _check_keys(group: Group, optimizer: FusedOptimizer) -> None:
    for name in ("decoupled_decay", "corrected_weight_decay"):
        if group.get(name):
            raise ValueError(f"fusedopt's Lamb does not support timm's option {name}")


class Lamb(ClipsByDefaults):
    """Lamb, an Adam for large batches that scales each tensor's step to the norm of its weights.

    The factor is the trust ratio: the norm of the weights over the norm of Adam's update. The
    positional arguments are those of LMFlow and torch-optimizer, and the keywords are timm's.

    By default the weights' norm is capped at 10, which almost any real matrix exceeds, and there is
    no bias correction. For timm's Lamb, pass `clamp_value=None`, `bias_correction=True`,
    `always_adapt=False` and `max_grad_norm=1.0`.

    Args:
        lr: the learning rate.
        betas: the decay rates of the moving averages of the gradient and of its square.
        eps: is added to the root of the second moment, so that the divisor is never zero.
        weight_decay: this multiple of the weight is added to Adam's update, before the trust ratio
            is taken.
        clamp_value: the cap on the weights' norm in the trust ratio, or None for no cap.
        adam: step with a trust ratio of 1, which leaves Adam.
        debias: multiply the finished step by Adam's bias correction, which is `sqrt(1 - betas[1] **
            step) / (1 - betas[0] ** step)`.
        bias_correction: correct the bias of both moments before the trust ratio is taken. Use this
            or `debias`, because together they correct twice.
        always_adapt: apply the trust ratio in groups without weight decay too. If False, those
            groups take Adam's step.
        trust_clip: cap the trust ratio at 1.
        caution: move only the elements whose momentum agrees with their gradient, and move those
            further to make up for the others. This takes a third pass over the memory.
        cautious_decay: decay only the weights that the update does not move away from zero.

    Examples:
        >>> optimizer = fusedopt.Lamb(model.parameters(), weight_decay=0.01, clamp_value=None)
    """

    _schema = replace(SCHEMA, check_keys=_check_keys)
    clamp_value = GroupAttribute()
    adam = GroupAttribute()
    debias = GroupAttribute()

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        clamp_value: float | None = 10,
        adam: bool = False,
        debias: bool = False,
        *,
        bias_correction: bool = False,
        always_adapt: bool = True,
        trust_clip: bool = False,
        caution: bool = False,
        cautious_decay: bool = False,
        **common: Unpack[AllKeywords],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            clamp_value=clamp_value,
            adam=adam,
            debias=debias,
            bias_correction=bias_correction,
            always_adapt=always_adapt,
            trust_clip=trust_clip,
            **checks.in_use(caution=caution, cautious_decay=cautious_decay),
        )
        super().__init__(params, defaults, **common)
