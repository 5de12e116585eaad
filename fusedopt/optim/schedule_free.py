"""Schedule-free SGD and AdamW.

Defazio et al., "The Road Less Scheduled", arXiv:2405.15682. Of its three sequences, z is state,
and the parameter is y while training and the average x while evaluating.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.keywords import AfterForeach, Rate
from fusedopt.lang import (
    SQUARES,
    Options,
    Parameter,
    Rule,
    Value,
    maximum,
    power,
    where,
)
from fusedopt.optim import checks
from fusedopt.optim.base import FusedOptimizer
from fusedopt.optim.terms import (
    add_decay,
    bias,
    moving_square,
    root_mean_square,
)
from fusedopt.state.types import Group, State


class SgdScheduleFreeRule(Rule):
    state: tuple[str, ...] = ("z",)
    starts_as_param = ("z",)
    scalars = ("weight_sum", "lr_max", "scheduled_lr")

    def direction(self, x: Parameter, o: Options) -> Value:
        return x.grad

    def update(self, x: Parameter, o: Options) -> None:
        x.scheduled_lr = lr = o.lr * where(x.step < o.warmup_steps, x.step / o.warmup_steps, 1)
        x.lr_max = maximum(x.lr_max, lr)
        weight = power(x.step, o.r) * power(x.lr_max, o.weight_lr_power)
        x.weight_sum += weight
        share = where(x.weight_sum, weight / x.weight_sum, 0)
        step_size = lr * (1 - o.beta1 * (1 - share))

        d = add_decay(self.direction(x, o), x.param, o.weight_decay)
        x.param = x.param + share * (x.z - x.param) - step_size * d
        x.z -= lr * d


class AdamwScheduleFreeRule(SgdScheduleFreeRule):
    state = ("z", "exp_avg_sq")
    holds = {"exp_avg_sq": SQUARES}

    def direction(self, x: Parameter, o: Options) -> Value:
        x.exp_avg_sq = v = moving_square(x.exp_avg_sq, x.grad, o.beta2)
        return x.grad / root_mean_square(v, bias(o.beta2, x.step), o.eps)


class ScheduleFreeSwitchRule(Rule):
    """Into the other mode."""

    counts_steps = False
    state = starts_as_param = ("z",)

    def update(self, x: Parameter, o: Options) -> None:
        share = where(o.train_mode, 1 - 1 / o.beta1, 1 - o.beta1)
        x.param += share * (x.z - x.param)


_COMMON_CHECKS = dict(
    weight_decay=checks.non_negative,
    warmup_steps=checks.non_negative,
    r=checks.finite,
    weight_lr_power=checks.non_negative,
    train_mode=checks.switch,
)


class ScheduleFree(FusedOptimizer):
    """Starts in train mode. Call `eval()` before evaluating or saving, and `train()` after."""

    _group_count = "k"

    def train(self) -> None:
        """Put the weights where gradients are taken. Masters follow."""
        self._switch(train_mode=True)

    def eval(self) -> None:
        """Put the weights at their average, which is the trained model. Masters follow."""
        self._switch(train_mode=False)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        param_group.setdefault("train_mode", self.param_groups[0].get("train_mode", True))
        for key in ("k", *SgdScheduleFreeRule.scalars):
            param_group.setdefault(key, 0)

    def _switch(self, train_mode: bool) -> None:
        def note_mode() -> None:
            for group in groups:
                group["train_mode"] = train_mode

        with self._guard.lock:
            groups = [group for group in self.param_groups if group["train_mode"] != train_mode]
            moving = {id(p) for g in groups for p in g["params"] if "z" in self.state.get(p, ())}
            if groups:
                # No gradient is read, so each weight can stand in for its own.
                self._run(
                    ScheduleFreeSwitchRule(),
                    lambda p: p if id(p) in moving else None,
                    finish=note_mode,
                )

    def _step(self) -> None:
        if not all(group["train_mode"] for group in self.param_groups):
            raise RuntimeError(
                "the optimizer is in eval mode: call optimizer.train() before a step"
            )
        super()._step()

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        name, beta = (
            ("betas[0]", group["betas"][0])
            if "betas" in self._checks
            else ("momentum", group["momentum"])
        )
        checks.or_tensor(checks.positive)(name, beta)

    def _adopt(self, group: Group, states: Sequence[State], params: Sequence[Tensor]) -> None:
        if "k" in group:
            group["step"] = group["k"]
        # The upstream keeps its count and its sums in the group. Our own states have theirs.
        for state in (state for state in states if "z" in state and "step" not in state):
            for key in group.keys() & SgdScheduleFreeRule.scalars:
                state.setdefault(key, group[key])

    def _saved_group(self, index: int, saved: Group) -> Group:
        # The upstream keeps these sums in the group. No step here reads the group's copy.
        group = self.param_groups[index]
        states = [s for p in group["params"] if "step" in (s := self.state.get(p, {}))]
        eldest: State = max(states, key=lambda state: float(state["step"]), default={})
        sums = {key: float(eldest[key]) for key in SgdScheduleFreeRule.scalars if key in eldest}
        group.update(sums)
        return super()._saved_group(index, saved | sums)


class AdamWScheduleFree(ScheduleFree):
    """Schedule-free AdamW with the arguments of its authors' implementation.

    Args:
        r, weight_lr_power: step t weighs t ** r * lr ** weight_lr_power in the average.
    """

    _checks = checks.table(betas=checks.betas(2), eps=checks.non_negative, **_COMMON_CHECKS)

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 0.0025,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        **common: Unpack[AfterForeach],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            warmup_steps=warmup_steps,
            r=r,
            weight_lr_power=weight_lr_power,
        )
        super().__init__(params, defaults, foreach=foreach, **common)

    def _rule(self, group: Group) -> Rule:
        return AdamwScheduleFreeRule()


class SGDScheduleFree(ScheduleFree):
    """Schedule-free SGD with the arguments of its authors' implementation."""

    _checks = checks.table(momentum=checks.fraction, **_COMMON_CHECKS)

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1.0,
        momentum: float = 0.9,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        **common: Unpack[AfterForeach],
    ) -> None:
        defaults = dict(
            lr=lr,
            momentum=momentum,
            weight_decay=weight_decay,
            warmup_steps=warmup_steps,
            r=r,
            weight_lr_power=weight_lr_power,
        )
        super().__init__(params, defaults, foreach=foreach, **common)

    def _rule(self, group: Group) -> Rule:
        return SgdScheduleFreeRule()

    def _rule_options(self, group: Group) -> dict[str, Any]:
        return {**super()._rule_options(group), "beta1": group["momentum"]}
