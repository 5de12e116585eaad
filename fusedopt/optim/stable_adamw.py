"""StableAdamW.

Wortsman et al., "Stable and low-precision training for large-scale vision-language models",
arXiv:2304.13013.
"""

from __future__ import annotations

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import AfterForeach, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.lang import (
    SIGNED,
    SQUARES,
    Options,
    Parameter,
    Rule,
    Sweeps,
    maximum,
    mean,
    sqrt,
    where,
)
from fusedopt.optim.terms import bias, moving_average, moving_square
from fusedopt.schema import ForeignGroup, Schema, Upstream, checks
from fusedopt.state.types import Group


class StableAdamwRule(Rule):
    state = ("exp_avg", "exp_avg_sq")
    holds = {"exp_avg": SIGNED, "exp_avg_sq": SQUARES}

    def update(self, x: Parameter, o: Options) -> Sweeps:
        # With these betas, the moments are stored with their bias already corrected.
        beta1 = 1 - (1 - o.beta1) / bias(o.beta1, x.step)
        beta2 = 1 - (1 - o.beta2) / bias(o.beta2, x.step)

        v = moving_square(x.exp_avg_sq, x.grad, beta2)
        # The square of a tiny eps is 0 in fp32, and one 0 / 0 would make the whole mean NaN.
        surprise = yield mean(x.grad * x.grad / maximum(v, maximum(o.eps * o.eps, 2.0**-149)))

        lr = o.lr / maximum(sqrt(surprise), 1)
        shrink = 1 - where(o.decouple_lr, lr / o.max_lr, lr) * o.weight_decay
        x.exp_avg = m = moving_average(x.exp_avg, x.grad, beta1)
        # No value outlives a `yield`, so the second pass computes this again, and stores it.
        x.exp_avg_sq = v = moving_square(x.exp_avg_sq, x.grad, beta2)
        x.param = shrink * x.param - lr * m / (sqrt(v) + o.eps)


def _is_adamw(saved: Group) -> str | None:
    # AdamW has the same state keys, but its moments are biased.
    return "betas, but no decouple_lr" if "betas" in saved and "decouple_lr" not in saved else None


def _check(group: Group) -> None:
    # Every group has had these keys renamed by now, unless it comes from a damaged checkpoint.
    if stray := sorted(group.keys() & {"beta1", "beta2"}):
        raise ValueError(f"{stray[0]} stands beside betas")
    if group["decouple_lr"] and not group["max_lr"]:
        raise ValueError("decouple_lr divides by max_lr, which must be above 0")


def _check_keys(group: Group, optimizer: FusedOptimizer) -> None:
    has_masters = bool(optimizer._settings().of_group(group).master_weights)
    if group.get("kahan_sum") not in (None, has_masters):
        raise ValueError("in place of a group's kahan_sum, set its master_weights")
    if group.get("gradient_release"):
        raise ValueError("in place of gradient_release, use optimizer.step_in_backward()")
    if "step" in group:
        raise ValueError("in place of a group's step, set optimizer.state[param]['step']")


def _rename_keys(group: Group, defaults: Group) -> None:
    # optimi's groups hold each beta under a key of its own.
    if "beta1" in group or "beta2" in group:
        first, second = group.get("betas") or defaults["betas"]
        group["betas"] = (group.pop("beta1", first), group.pop("beta2", second))


def _adopt(saved: ForeignGroup) -> None:
    for key in ("kahan_sum", "triton", "gradient_release", "setup"):
        saved.options.pop(key, None)
    for state, param in zip(saved.states, saved.params, strict=True):
        for key in ("eps_sq", "mean_square", "group"):
            state.pop(key, None)
        rest = state.pop("kahan_comp", None)
        # If the weights are loaded later, the next step finds this master stale and drops it.
        if isinstance(rest, Tensor) and rest.is_floating_point() and rest.shape == param.shape:
            state["master_param"] = param.detach().float() + rest.to(param.device)


class StableAdamW(FusedOptimizer):
    """optimi's StableAdamW: AdamW that lowers a tensor's rate when its gradients suddenly grow.

    That takes the place of gradient clipping, and also works inside the backward pass.

    Args:
        lr: the learning rate.
        betas: how much each step keeps of the gradients' average, and of their squares'.
        weight_decay: decoupled, so each step shrinks a weight by its rate times `weight_decay`.
        eps: is added to the root of the squares, so that the divisor is never zero.
        decouple_lr: divide the decay by `max_lr`, so that it follows only the schedule's shape.
        max_lr: the schedule's highest rate. The default is `lr`.
        kahan_sum: master weights do the work of optimi's compensation. False switches them off.
        triton: has no effect. To choose the kernels, pass `backend`.
        gradient_release: must be False. Use `step_in_backward` instead.

    Examples:
        >>> optimizer = fusedopt.StableAdamW(model.parameters(), lr=1e-3)
    """

    _schema = Schema(
        rule=StableAdamwRule(),
        options=checks.table(
            **checks.MOMENTS, decouple_lr=checks.switch, max_lr=checks.or_none(checks.non_negative)
        ),
        check=_check,
        check_keys=_check_keys,
        rename_keys=_rename_keys,
        derive=lambda group: {"max_lr": group["max_lr"] or 0},
        upstream=Upstream(betrayed_by=_is_adamw, unsaved_options=("betas",), adopt=_adopt),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Rate,
        betas: tuple[Rate, Rate] = (0.9, 0.99),
        weight_decay: float = 1e-2,
        eps: float = 1e-6,
        decouple_lr: bool = False,
        max_lr: float | None = None,
        kahan_sum: bool | None = None,
        foreach: bool | None = None,
        triton: bool | None = None,
        gradient_release: bool = False,
        **common: Unpack[AfterForeach],
    ) -> None:
        for name, value in (("kahan_sum", kahan_sum), ("triton", triton)):
            checks.or_none(checks.switch)(name, value)
        if gradient_release:
            raise ValueError(
                "in place of gradient_release, use `with optimizer.step_in_backward()`"
            )
        common.setdefault("master_weights", kahan_sum is None or bool(kahan_sum))
        defaults = dict(
            lr=lr,
            betas=betas,
            weight_decay=weight_decay,
            eps=eps,
            decouple_lr=decouple_lr,
            max_lr=checks.rate_as_float(lr) if decouple_lr and max_lr is None else max_lr,
        )
        super().__init__(params, defaults, foreach=foreach, **common)
