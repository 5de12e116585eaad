"""Adan.

Xie et al., "Adan: Adaptive Nesterov Momentum Algorithm for Faster Optimizing Deep Models",
arXiv:2208.06677. As in the authors' code, each beta here is one minus the paper's.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import CoreKeywords, Rate
from fusedopt.base.upstream_names import ClipsByDefaults
from fusedopt.lang import SIGNED, SQUARES, Options, Parameter, Rule, Sweeps, Value, minimum, where
from fusedopt.optim.terms import (
    bias,
    cautious,
    decay_unless_opposed,
    moving_average,
    moving_square,
    root_mean_square,
    unless_nan,
)
from fusedopt.schema import ForeignGroup, GroupCount, Schema, Upstream, checks, switched
from fusedopt.state.blocks import keys_of
from fusedopt.state.types import MasterWeights, parameters_in


@dataclass(frozen=True)
class AdanRule(Rule):
    """Adan's update. `neg_pre_grad` is the previous gradient, negated as in the authors' code."""

    caution: bool = False
    cautious_decay: bool = False

    state = ("exp_avg", "exp_avg_sq", "exp_avg_diff", "neg_pre_grad")
    # `exp_avg` stays in fp32: with a beta of 0.98, it would gather too many 8-bit rounding errors.
    holds = {"exp_avg_sq": SQUARES, "exp_avg_diff": SIGNED, "neg_pre_grad": SIGNED}

    def clip(self, grad_norm: Value, o: Options) -> Value:
        return unless_nan(minimum(o.max_grad_norm / (grad_norm + o.eps), 1))

    def update(self, x: Parameter, o: Options) -> Sweeps:
        first_step = x.step == 1
        step_size = o.lr / bias(o.beta1, x.step)
        diff_step_size = o.lr * o.beta2 / bias(o.beta2, x.step)
        shrink_before = where(o.no_prox, 1 - o.lr * o.weight_decay, 1)
        shrink_after = where(o.no_prox, 1, 1 / (1 + o.lr * o.weight_decay))

        g = x.grad
        diff = where(first_step, 0, g + x.neg_pre_grad)
        x.exp_avg = m = moving_average(x.exp_avg, g, o.beta1)
        x.exp_avg_diff = d = moving_average(x.exp_avg_diff, diff, o.beta2)
        x.exp_avg_sq = n = moving_square(x.exp_avg_sq, g + o.beta2 * diff, o.beta3)
        x.neg_pre_grad = -g
        if self.caution:
            agreeing = yield from cautious(lambda: x.exp_avg, lambda: x.grad)
            m, d, n = agreeing(), x.exp_avg_diff, x.exp_avg_sq

        rms = root_mean_square(n, bias(o.beta3, x.step), o.eps)
        change = (step_size * m + diff_step_size * d) / rms
        moved = (shrink_before * x.param - change) * shrink_after
        if self.cautious_decay:
            moved = decay_unless_opposed(change, x.param, moved, x.param - change)
        x.param = moved


def _adopt(saved: ForeignGroup) -> None:
    # LMFlow's Adan saves the previous gradient without negating it.
    for state in saved.states:
        if "pre_grad" in state:
            state["neg_pre_grad"] = -state.pop("pre_grad")


class Adan(ClipsByDefaults):
    """Adan, an Adam-like optimizer that also averages the change from one gradient to the next.

    It has the signature of its authors' implementation (sail-sg/Adan). It keeps four state tensors
    for each parameter, which is twice the memory of Adam's.

    Args:
        lr: the learning rate.
        betas: the decay rates of three moving averages: of the gradient, of its change since the
            last step, and of the square of `gradient + betas[1] * change`. Each is one minus the
            paper's beta.
        eps: is added to the root of the third average, so that the divisor is never zero.
        weight_decay: decoupled. After the update, each weight is divided by
            `1 + lr * weight_decay`.
        max_grad_norm: clip the gradients to this total norm, to which `eps` is added first. The
            default of 0 turns clipping off.
        no_prox: instead of that division, shrink each weight by `lr * weight_decay` of itself
            before the update, as AdamW does.
        foreach: defaults to True, as in the authors' code, and changes nothing.
        fused: lets `torch.amp.GradScaler` leave unscaling and skipping to the step. Unlike in the
            authors' code it selects no kernel, because every step is fused.
        caution: move only the elements whose momentum agrees with their gradient, and move those
            further to make up for the others. This takes a second pass over the memory.
        cautious_decay: decay only the weights that the update does not move away from zero.

    Examples:
        >>> optimizer = fusedopt.Adan(model.parameters(), lr=1e-3, weight_decay=0.02)
    """

    _schema = Schema(
        rule=lambda group: AdanRule(**switched(group, *checks.CAUTION)),
        options=checks.table(
            betas=checks.betas(3),
            eps=checks.non_negative,
            weight_decay=checks.non_negative,
            no_prox=checks.switch,
            **checks.CAUTION,
        ),
        count=GroupCount(),
        upstream=Upstream(adopt=_adopt),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: tuple[Rate, Rate, Rate] = (0.98, 0.92, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = 0.0,
        no_prox: bool = False,
        foreach: bool | None = True,
        fused: bool | None = False,
        *,
        master_weights: MasterWeights = True,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        caution: bool = False,
        cautious_decay: bool = False,
        **common: Unpack[CoreKeywords],
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, no_prox=no_prox)
        defaults |= checks.in_use(caution=caution, cautious_decay=cautious_decay)
        super().__init__(
            params,
            defaults,
            max_grad_norm=max_grad_norm,
            foreach=foreach,
            fused=fused,
            master_weights=master_weights,
            capturable=capturable,
            maximize=maximize,
            differentiable=differentiable,
            **common,
        )

    def restart_opt(self) -> None:
        """Reset the moving averages and the step counts to zero. Master weights stay."""
        # Codes and exponents of zero stand for a state of zero.
        narrow = [key for name in AdanRule.state for key in keys_of(name)]
        with self._runner.guard.lock:
            self._runner.guard.check()
            with self._runner.guard.writing("restart_opt"):
                for group in self.param_groups:
                    group["step"] = 0
                for state in (
                    self.state.get(param, {}) for param in parameters_in(self.param_groups)
                ):
                    for key in state.keys() & {"step", *AdanRule.state, *narrow}:
                        state[key].zero_()
