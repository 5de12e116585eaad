"""LARS.

You, Gitman and Ginsburg, "Large Batch Training of Convolutional Networks", arXiv:1708.03888.
"""

from __future__ import annotations

from dataclasses import replace

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import AllKeywords, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.lang import Options, Parameter, Sweeps, norm, where
from fusedopt.optim import sgd
from fusedopt.optim.sgd import SgdRule
from fusedopt.optim.terms import add_decay, heavy_ball
from fusedopt.schema import Upstream, checks
from fusedopt.state.types import Group


class LarsRule(SgdRule):
    """LARS's update, which is SGD on a gradient that is scaled by its tensor's trust ratio."""

    def update(self, x: Parameter, o: Options) -> Sweeps:
        param_norm, g_norm = yield norm(x.param), norm(x.grad)

        adapts = (o.weight_decay | o.always_adapt) & (param_norm != 0) & (g_norm != 0)
        ratio = o.trust_coefficient * param_norm / (g_norm + o.weight_decay * param_norm + o.eps)
        clipped_ratio = where(ratio >= o.lr, 1, ratio / o.lr)
        trust_ratio = where(adapts, where(o.trust_clip, clipped_ratio, ratio), 1)
        decay = where(adapts, o.weight_decay, 0)

        d = trust_ratio * add_decay(x.grad, x.param, decay)
        if self.momentum:
            d = heavy_ball(x, d, o)
        x.param -= o.lr * d


def _rename_keys(group: Group, defaults: Group) -> None:
    # timm's groups and checkpoints have the coefficient under a shorter name.
    if "trust_coeff" in group:
        group["trust_coefficient"] = group.pop("trust_coeff")


class LARS(FusedOptimizer):
    """LARS, an SGD for large batches that scales each tensor's gradient to its weights' norm.

    With w the norm of the weights and g that of the gradient, the factor is the trust ratio
    `trust_coefficient * w / (g + weight_decay * w + eps)`. The positional arguments are those of
    LMFlow and torch-optimizer, and the keywords are timm's.

    With the default `weight_decay` of 0 this is plain SGD, unless you set `always_adapt`. A tensor
    whose weights or gradient are all zero takes a plain SGD step, with no decay.

    Args:
        lr: the learning rate.
        momentum: the factor by which the momentum buffer decays in each step. At 0 there is no
            buffer.
        dampening: each gradient after the first enters the momentum buffer times `1 - dampening`.
        weight_decay: this multiple of the weight is added to the gradient, and the sum is then
            multiplied by the trust ratio.
        nesterov: use Nesterov momentum, which steps along the gradient plus `momentum` times the
            new buffer. It needs a `momentum` above 0 and no `dampening`.
        trust_coefficient: the factor in the trust ratio. Without momentum, a step moves a tensor by
            about `lr * trust_coefficient` of its norm.
        eps: is added to the trust ratio's divisor.
        always_adapt: apply the trust ratio in groups without weight decay too.
        trust_clip: use the smaller of the trust ratio and `lr` as a tensor's rate, instead of their
            product. This variant is known as LARC.

    Examples:
        >>> optimizer = fusedopt.LARS(model.parameters(), lr=1.0, momentum=0.9, weight_decay=1e-4)
    """

    _schema = replace(
        sgd.SCHEMA,
        rule=lambda group: LarsRule(momentum=bool(group["momentum"])),
        options=checks.table(
            momentum=checks.non_negative,
            dampening=checks.non_negative,
            weight_decay=checks.non_negative,
            nesterov=checks.switch,
            trust_coefficient=checks.non_negative,
            eps=checks.non_negative,
            always_adapt=checks.switch,
            trust_clip=checks.switch,
        ),
        rename_keys=_rename_keys,
        upstream=Upstream(
            saves_count=False, foreign_options=("differentiable",), unsaved_options=("eps",)
        ),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-2,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        trust_coefficient: float = 0.01,
        eps: float = 1e-8,
        *,
        always_adapt: bool = False,
        trust_clip: bool = False,
        **common: Unpack[AllKeywords],
    ) -> None:
        defaults = dict(
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            trust_coefficient=trust_coefficient,
            eps=eps,
            always_adapt=always_adapt,
            trust_clip=trust_clip,
        )
        super().__init__(params, defaults, **common)
