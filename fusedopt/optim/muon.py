"""Muon.

Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.
Liu et al., "Muon is Scalable for LLM Training" (the rate that matches AdamW's), arXiv:2502.16982.
"""

from __future__ import annotations

import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import AllKeywords, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.lang import (
    COLUMNS,
    ROWS,
    SIGNED,
    Options,
    Parameter,
    Rule,
    Sweeps,
    Value,
    axis,
    maximum,
    norm,
    sqrt,
    transformed,
    where,
)
from fusedopt.optim import newton_schulz
from fusedopt.optim.adam import AdamRule
from fusedopt.optim.terms import decay_unless_opposed, moving_average
from fusedopt.schema import Schema, Upstream, checks, switched
from fusedopt.state.blocks import names_in
from fusedopt.state.types import Group, States, parameter_name

#: Below this, squares underflow and a norm comes out too small. Newton-Schulz would then diverge.
_LEAST_EXACT_NORM = 2.0**-55
#: The group keys of dion's Muon that have no effect here, and what to do in their place.
_DIONS_KEYS = {
    "mu": "set momentum",
    "epsilon": "set eps or adamw_eps",
    "adjust_lr": "set adjust_lr_fn",
    **dict.fromkeys(("beta1", "beta2"), "set adamw_betas"),
    "cautious_wd": "set cautious_decay",
    **dict.fromkeys(("num_heads", "split_sizes"), "it has no counterpart"),
}
_ADJUSTMENTS = (None, "original", "match_rms_adamw", "spectral_unclamped")


@dataclass(frozen=True)
class MuonRule(Rule):
    #: Whether a tensor with three axes is a stack of matrices. Any other tensor is one matrix, with
    #: axis 0 for its rows and all further axes for its columns.
    stacked: bool = False
    #: Whether a parameter with fewer than two axes takes AdamW. If not, it is refused.
    takes_vectors: bool = False
    cautious_decay: bool = False

    state = ("momentum_buffer",)
    holds = {"momentum_buffer": SIGNED}

    def for_rank(self, rank: int) -> Rule:
        if rank < 2 and self.takes_vectors:
            return AdamRule(cautious_decay=self.cautious_decay)
        return replace(self, stacked=self.stacked and rank == 3, takes_vectors=False)

    @property
    def batch_axes(self) -> int:
        return int(self.stacked)

    def update(self, x: Parameter, o: Options) -> Sweeps:
        def direction() -> Value:
            momentum = x.momentum_buffer
            return where(o.nesterov, moving_average(momentum, x.grad, o.momentum), momentum)

        x.momentum_buffer = moving_average(x.momentum_buffer, x.grad, o.momentum)
        size = yield from self.norm_of_each_matrix(direction())

        least = maximum(o.least_norm, _LEAST_EXACT_NORM)
        yield transformed(direction() / maximum(size, least))
        orthogonal = yield from self.final_direction(x, o)

        # The length of a row is the number of columns, and the other way round.
        columns = x.length(ROWS if self.stacked else axis(0))
        rows = x.length(COLUMNS) if self.stacked else x.length() / columns
        ratio = where(o.transposed, columns / rows, rows / columns)
        aspect = where(o.is_unclamped, ratio, maximum(ratio, 1))
        adjustment = where(o.matches_adamw, 0.2 * sqrt(maximum(rows, columns)), sqrt(aspect))
        param = (1 - o.lr * o.weight_decay) * x.param
        if self.cautious_decay:
            param = decay_unless_opposed(orthogonal, x.param, param, x.param)
        x.param = param - o.lr * adjustment * orthogonal

    def norm_of_each_matrix(self, value: Value) -> Generator[Any, Any, Value]:
        size: Value = yield (norm(value, axis(0)) if self.stacked else norm(value))
        return size

    def final_direction(self, x: Parameter, o: Options) -> Generator[Any, Any, Value]:
        """Muon steps along the orthogonal matrix as it is. A subclass may take further passes."""
        yield from ()
        return x.transformed

    def transform(self, tensors: Tensor, options: Mapping[str, Any]) -> None:
        matrices = tensors.flatten(0, 1) if self.stacked else tensors.flatten(2)
        newton_schulz.orthogonalize_(matrices, _schedule(options), options["ns_gram"])

    def transform_bytes(
        self, shape: Sequence[int], device: torch.device, options: Mapping[str, Any]
    ) -> int:
        first = 1 + self.batch_axes
        matrices = math.prod(shape[:first]), shape[first], math.prod(shape[first + 1 :])
        return newton_schulz.working_bytes(matrices, device, options["ns_gram"])


def _schedule(group: Mapping[str, Any]) -> newton_schulz.Schedule:
    if isinstance(given := group["ns_coefficients"], str):
        return newton_schulz.PRESETS[given]
    return given if _lists_steps(given) else [given] * int(group["ns_steps"])


def _lists_steps(coefficients: Any) -> bool:
    return isinstance(coefficients, tuple | list) and all(
        isinstance(each, tuple | list) for each in coefficients
    )


def _check_coefficients(name: str, value: Any) -> None:
    if not isinstance(value, str):
        for triple in value if _lists_steps(value) else [value]:
            checks.several(3, checks.finite)(name, triple)
    elif value not in newton_schulz.PRESETS:
        raise ValueError(
            f"{name} takes numbers, or one of {[*newton_schulz.PRESETS]}: not {value!r}"
        )


def _check_adjustment(name: str, value: Any) -> None:
    if value not in _ADJUSTMENTS:
        raise ValueError(f"{name} must be one of {_ADJUSTMENTS}, not {value!r}")


def _derive(group: Group) -> Group:
    beta1, beta2 = group["adamw_betas"]
    return {
        "least_norm": group["eps"],
        "matches_adamw": group["adjust_lr_fn"] == "match_rms_adamw",
        "is_unclamped": group["adjust_lr_fn"] == "spectral_unclamped",
        "transposed": group.get("transposed", False),
        # The rest is for `AdamRule`. OneCycleLR and CyclicLR leave the key "max_momentum", and
        # cycle `momentum` in every group.
        "beta1": group["momentum"] if "max_momentum" in group else beta1,
        "beta2": beta2,
        "eps": group["adamw_eps"],
        "bias_correction": True,
        "decoupled_weight_decay": True,
    }


def _check_params(group: Group, index: int) -> None:
    for offset, param in enumerate(group["params"] if group["use_muon"] else ()):
        if param.ndim < 2:
            raise ValueError(
                f"{parameter_name(group, index, offset)} has the shape {list(param.shape)}, "
                "and Muon takes matrices. Put it in a group with use_muon=False, as "
                "fusedopt.muon_groups(model, weight_decay) does"
            )


def _check_state(group: Group, states: States) -> None:
    takes_adamw = isinstance(_rule_of(group), AdamRule)
    own = (states.get(param, {}) for param in group["params"])
    if takes_adamw and any("momentum_buffer" in names_in(state, MuonRule.state) for state in own):
        raise ValueError(
            "use_muon was switched off in mid-run, and AdamW would start with Muon's step "
            "count; delete optimizer.state[p] for the parameters of that group"
        )


def _rule_of(group: Group) -> Rule:
    decay = switched(group, "cautious_decay")
    if (by_shape := group["use_muon"] is None) or group["use_muon"]:
        return MuonRule(stacked=not group["flatten"], takes_vectors=by_shape, **decay)
    return AdamRule(**decay)


def _check(group: Group) -> None:
    if "max_momentum" in group and not group["use_muon"]:
        checks.or_tensor(checks.fraction)("momentum, which is AdamW's beta", group["momentum"])
    if len(schedule := _schedule(group)) != group["ns_steps"]:
        raise ValueError(
            f"ns_coefficients lists {len(schedule)} steps, but ns_steps is {group['ns_steps']}"
        )


def _check_keys(group: Group, optimizer: FusedOptimizer) -> None:
    for key in (_DIONS_KEYS.keys() & group.keys()) - optimizer.defaults.keys():
        raise ValueError(f"Muon does not read dion's key {key!r}: {_DIONS_KEYS[key]}")
    if (algorithm := group.get("algorithm")) is not None:
        use_muon = group.setdefault("use_muon", algorithm == "muon")
        if algorithm != ("muon" if use_muon else "adamw"):
            raise ValueError(
                f'algorithm must be "muon" or "adamw", and agree with use_muon={use_muon}, '
                f"but it is {algorithm!r}"
            )
    # Other libraries take AdamW's options under these names. A new group does not have the
    # defaults yet, so an `eps` without an `adamw_eps` is the user's own.
    has_own_options = "adamw_eps" not in group and any(
        group.get(key) not in (None, optimizer.defaults.get(key)) for key in ("eps", "beta2")
    )
    takes_adamw = not group.get("use_muon", optimizer.defaults["use_muon"])
    if group.keys() & {"betas", "adamw_lr", "adamw_wd"} or (takes_adamw and has_own_options):
        raise ValueError(
            "in a group of Muon, AdamW takes lr, weight_decay, adamw_betas and adamw_eps"
        )


class Muon(FusedOptimizer):
    """`torch.optim.Muon` for the whole model, with AdamW on the groups that have `use_muon=False`.

    Muon moves each matrix along its orthogonalised momentum. `muon_groups` makes the usual groups.
    A group with `"transposed": True` stores its matrices as inputs by outputs, as GPT-2 does.

    Args:
        lr: the learning rate, of AdamW's groups too.
        weight_decay: decoupled, so each step shrinks a weight by `lr * weight_decay`.
        momentum: how much of the gradients' average each step keeps.
        nesterov: mix this step's gradient into the average once more.
        ns_coefficients: the (a, b, c) of every Newton-Schulz step, or a list of such triples.
            "polar_express" names the five steps that nanochat and modded-nanogpt take.
        eps: before those steps, each matrix is divided by the larger of its norm and this.
        ns_steps: how many such steps there are.
        adjust_lr_fn: the factor on a matrix's rate. None and "original" give
            sqrt(max(1, rows / columns)), and "spectral_unclamped" leaves out the max.
            "match_rms_adamw" gives 0.2 sqrt(max(rows, columns)), which suits AdamW's rates.
        use_muon: False takes AdamW. None takes Muon for matrices and AdamW for vectors.
        flatten: take a tensor with three axes for a convolution's weight, and not for a stack of
            matrices such as experts. One with more axes is always a convolution's.
        ns_gram: iterate on the Gram matrix, which is quicker where one side is twice the other.
        adamw_betas: AdamW's betas.
        adamw_eps: AdamW's eps.
        cautious_decay: decay only the weights that the update does not move away from zero.

    Examples:
        >>> groups = fusedopt.muon_groups(model, weight_decay=0.1)
        >>> optimizer = fusedopt.Muon(groups, lr=1e-3, adjust_lr_fn="match_rms_adamw")
    """

    _schema = Schema(
        rule=_rule_of,
        options=checks.table(
            **dict.fromkeys(("weight_decay", "momentum", "eps", "adamw_eps"), checks.non_negative),
            **checks.switches("nesterov", "flatten", "ns_gram", "transposed", "cautious_decay"),
            ns_coefficients=_check_coefficients,
            ns_steps=checks.count,
            adjust_lr_fn=_check_adjustment,
            use_muon=checks.or_none(checks.switch),
            adamw_betas=checks.betas(2),
        ),
        check=_check,
        check_keys=_check_keys,
        derive=_derive,
        check_params=_check_params,
        check_state=_check_state,
        upstream=Upstream(
            foreign_options=("betas", "dampening", "alpha", "ns_coeffs"), saves_count=False
        ),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: newton_schulz.Coefficients = newton_schulz.USUAL,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        use_muon: bool | None = True,
        flatten: bool = False,
        ns_gram: bool = False,
        adamw_betas: tuple[Rate, Rate] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        cautious_decay: bool = False,
        **common: Unpack[AllKeywords],
    ) -> None:
        defaults = dict(
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
            use_muon=use_muon,
            flatten=flatten,
            ns_gram=ns_gram,
            adamw_betas=adamw_betas,
            adamw_eps=adamw_eps,
            **checks.in_use(cautious_decay=cautious_decay),
        )
        super().__init__(params, defaults, **common)
