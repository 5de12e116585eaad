"""Prodigy.

Mishchenko and Defazio, "Prodigy: An Expeditiously Adaptive Parameter-Free Learner",
arXiv:2306.06101. It is Adam with the rate `d`, an estimate of the distance to a solution that grows
for as long as the gradients keep pointing away from the first weights, `p0`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt._torch import local
from fusedopt.base.attributes import GroupAttribute
from fusedopt.base.keywords import AllKeywords, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.distributed import dtensors
from fusedopt.distributed.flattening import has_several_ranks
from fusedopt.lang import (
    ALL_TENSORS,
    SIGNED,
    SQUARES,
    Options,
    Parameter,
    Rule,
    Sweeps,
    Value,
    maximum,
    minimum,
    sqrt,
    total,
    where,
)
from fusedopt.lang.extents import ELEMENTS
from fusedopt.optim.terms import add_decay, bias
from fusedopt.schema import ForeignGroup, Schema, Upstream, checks
from fusedopt.state import plain
from fusedopt.state.types import Group, State

#: `p0` holds this for each element that `slice_p` leaves out of the estimate.
LEFT_OUT = 2.0**127


@dataclass(frozen=True)
class ProdigyRule(Rule):
    """Prodigy's update. Both moments are stored times `d`, as in the authors' code."""

    momentum: bool = True

    shared_scalars = ("d", "d_max", "d_numerator", "d_denom", "d_hat", "k")
    starts_as_param = ("p0",)
    # Rounding noise would gather in this slow sum, and enlarge the sum of its magnitudes.
    needs_fp32 = ("s",)
    holds = {"exp_avg": SIGNED, "exp_avg_sq": SQUARES}

    @property
    def state(self) -> tuple[str, ...]:
        return (*["exp_avg"] * self.momentum, "exp_avg_sq", "s", "p0")

    def update(self, x: Parameter, o: Options) -> Sweeps:
        beta3, is_on = where(o.has_beta3, o.beta3, sqrt(o.beta2)), o.lr > 0

        def gradient() -> Value:
            return add_decay(x.grad, x.param, where(o.decouple, 0, o.weight_decay))

        def step_size() -> Value:
            correction = sqrt(bias(o.beta2, x.k + 1)) / bias(o.beta1, x.k + 1)
            return x.d * o.lr * where(o.use_bias_correction, correction, 1)

        g, d, rate = gradient(), x.d, step_size()
        if self.momentum:
            x.exp_avg = where(is_on, o.beta1 * x.exp_avg + d * (1 - o.beta1) * g, x.exp_avg)
        v = o.beta2 * x.exp_avg_sq + d * d * (1 - o.beta2) * g * g
        x.exp_avg_sq = where(is_on, v, x.exp_avg_sq)
        counts = is_on & (x.p0 != LEFT_OUT)
        gain = d / o.d0 * where(o.safeguard_warmup, d, rate)
        x.s = where(counts, beta3 * x.s + gain * g, x.s)
        progress, size = yield (
            total(where(counts, d / o.d0 * rate * g * (x.p0 - x.param), 0), ALL_TENSORS),
            total(where(counts, abs(x.s), 0), ALL_TENSORS),
        )

        # The step keeps the old estimate for its rate, and takes the new one for the rest.
        rate, numerator = step_size(), beta3 * x.d_numerator + progress
        d_hat = o.d_coef * numerator / size
        d_max = maximum(x.d_max, d_hat)
        d = minimum(d_max, where(x.d == o.d0, maximum(x.d, d_hat), x.d) * o.growth_rate)
        # Until a gradient has counted, as at a rate of 0, there is no estimate and no step.
        is_taken = size != 0
        new = dict(d=d, d_max=d_max, d_numerator=numerator, d_denom=size, d_hat=d_hat, k=x.k + 1)
        for name, value in new.items():
            setattr(x, name, where(is_taken, value, getattr(x, name)))

        m = x.exp_avg if self.momentum else d * gradient()
        shrink = where(o.decouple, 1 - rate * o.weight_decay, 1)
        moved = shrink * x.param - rate * m / (sqrt(x.exp_avg_sq) + d * o.eps)
        x.param = where(is_on & is_taken, moved, x.param)


def _rule_of(group: Group) -> Rule:
    # A schedule may change a tensor in place, so that keeps its momentum even at 0.
    beta1 = group["betas"][0]
    return ProdigyRule(momentum=isinstance(beta1, Tensor) or beta1 > 0)


def _left_out(dtype: torch.dtype) -> Any:
    return complex(LEFT_OUT, LEFT_OUT) if dtype.is_complex else LEFT_OUT


def _start_state(new: State, param: Tensor, group: Group) -> None:
    if "p0" in new and group["slice_p"] > 1:
        first = local(new["p0"])
        is_left_out = torch.ones(param.shape, dtype=torch.bool, device=first.device)
        is_left_out.view(-1)[:: group["slice_p"]] = False
        first.masked_fill_(dtensors.own_part(is_left_out, param, ELEMENTS), _left_out(first.dtype))


def _adopt(saved: ForeignGroup) -> None:
    """prodigyopt keeps `s` and `p0` flat and sliced, and one number for a `p0` of zeros."""
    stride = saved.options.get("slice_p", 1)
    _check_stride("the checkpoint's slice_p", stride)
    for state, param in zip(saved.states, saved.params, strict=True):
        for key in state.keys() & {"s", "p0"}:
            sliced, length = state[key], -(-param.numel() // stride)
            if isinstance(sliced, Tensor) and sliced.shape in ((), (length,)):
                dtype = torch.promote_types(sliced.dtype, torch.float32)
                filler = _left_out(dtype) if key == "p0" else 0
                state[key] = sliced.new_full(param.shape, filler, dtype=dtype)
                state[key].view(-1)[::stride] = sliced


def _check_stride(name: str, value: Any) -> None:
    if type(plain.of(value)) is not int or value < 1:
        raise ValueError(f"{name} must be an integer of at least 1, not {value!r}")


def _check_growth(name: str, value: Any) -> None:
    if value != math.inf:
        checks.positive(name, value)


def _check_params(group: Group, index: int) -> None:
    are_shards = group["fsdp_in_use"] and has_several_ranks()
    if are_shards and not all(map(dtensors.is_dtensor, group["params"])):
        raise ValueError(
            "fsdp_in_use=True says that the parameters are shards, but they are no DTensors. "
            "Use FSDP2, under which Prodigy needs no such option"
        )


class Prodigy(FusedOptimizer):
    """prodigyopt's Prodigy: an Adam that finds its own learning rate, `group["d"] * group["lr"]`.

    On a GPU, `group["d"]` is an object that computes as a float, and waits for the GPU only when
    you read it. The estimate needs all gradients, so `step_in_backward` is refused. All groups
    share it, and must agree on `betas[1]`, `beta3`, `d0`, `d_coef` and `growth_rate`.

    Args:
        lr: a factor on the estimated rate. Leave it at 1, or let a schedule lower it. A group with
            a factor of 0 is left alone.
        betas: the decay rates of the moving averages of the gradient and of its square.
        beta3: the decay rate of the sums behind the estimate. None takes the root of `betas[1]`.
        eps: times `d`, is added to the root of the second moment.
        weight_decay: each step shrinks a weight by the rate times this share of itself.
        decouple: if False, `weight_decay` is an L2 penalty, which is added to the gradient.
        use_bias_correction: multiply the rate by Adam's bias correction.
        safeguard_warmup: leave `lr` out of the estimate's denominator. That keeps a warm-up from
            inflating `d`.
        d0: the first estimate.
        d_coef: a factor on the estimate. Tune this, from 0.5 to 2, and not `lr`.
        growth_rate: the most by which `d` is multiplied in one step.
        fsdp_in_use: is not needed, because the sums always cover all shards of a DTensor. On
            several ranks, it refuses any other parameter.
        slice_p: estimate from only every so many elements of each tensor, as prodigyopt does. Here
            that saves no memory. It is read at a parameter's first step.

    Examples:
        >>> optimizer = fusedopt.Prodigy(model.parameters(), weight_decay=0.01)
    """

    _schema = Schema(
        rule=_rule_of,
        options=checks.table(
            betas=checks.betas(2),
            beta3=checks.or_none(checks.or_tensor(checks.share)),
            weight_decay=checks.non_negative,
            **dict.fromkeys(("eps", "d0", "d_coef"), checks.positive),
            **checks.switches("decouple", "use_bias_correction", "safeguard_warmup", "fsdp_in_use"),
            growth_rate=_check_growth,
            slice_p=_check_stride,
        ),
        derive=lambda group: {
            "has_beta3": group["beta3"] is not None,
            "beta3": 0 if group["beta3"] is None else group["beta3"],
        },
        check_params=_check_params,
        start_state=_start_state,
        upstream=Upstream(foreign_options=("amsgrad", "momentum", "layer_scale"), adopt=_adopt),
    )
    d0 = GroupAttribute()

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1.0,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        **common: Unpack[AllKeywords],
    ) -> None:
        defaults: Group = dict(
            lr=lr,
            betas=betas,
            beta3=beta3,
            eps=eps,
            weight_decay=weight_decay,
            decouple=decouple,
            use_bias_correction=use_bias_correction,
            safeguard_warmup=safeguard_warmup,
            d0=d0,
            d_coef=d_coef,
            growth_rate=growth_rate,
            fsdp_in_use=fsdp_in_use,
            slice_p=slice_p,
        )
        defaults |= dict.fromkeys(("d", "d_max", "d_hat"), plain.of(d0))
        defaults |= dict.fromkeys(("d_numerator", "d_denom", "k"), 0.0)
        super().__init__(params, defaults, **common)
