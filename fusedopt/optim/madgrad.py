"""MADGRAD.

Defazio and Jelassi, "Adaptivity without Compromise: A Momentumized, Adaptive, Dual Averaged
Gradient Method for Stochastic Optimization", arXiv:2101.11075.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import AllKeywords, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.lang import Options, Parameter, Rule, Value, cbrt, sqrt, where
from fusedopt.optim.terms import add_decay, moving_average
from fusedopt.schema import Schema, checks


@dataclass(frozen=True)
class MadgradRule(Rule):
    """MADGRAD's update. It stores the starting weights `x0` only with `momentum`."""

    momentum: bool = False

    # The sums give the distance from x0, so they must start again if x0 is created in mid-run.
    restarts_with_new_state = True

    @property
    def state(self) -> tuple[str, ...]:
        return ("grad_sum_sq", "s", *self.starts_as_param)

    @property
    def starts_as_param(self) -> tuple[str, ...]:
        return ("x0",) if self.momentum else ()

    def update(self, x: Parameter, o: Options) -> None:
        # Both upstreams add eps to the rate. The authors leave a rate of 0 alone, but GPT-NeoX's
        # variant, which `shrink_first` selects, does not.
        lr = where(o.lr | o.shrink_first, o.lr + o.eps, 0)
        weight = lr * sqrt(x.step)
        shrink = where(o.shrink_first, 1 - lr * o.weight_decay, 1)
        late_decay = where(o.decouple_decay, -lr * o.weight_decay, 0)
        l2 = where(o.shrink_first | o.decouple_decay, 0, o.weight_decay)

        def distance() -> Value:
            root = cbrt(x.grad_sum_sq) + o.eps
            return where(root == 0, 0, x.s / root)

        g, param = add_decay(x.grad, x.param, l2), shrink * x.param
        start = x.x0 if self.momentum else param + distance()
        x.grad_sum_sq += weight * g * g
        x.s += weight * g
        z = start - distance()
        averaged = moving_average(param, z, o.momentum) if self.momentum else z
        # torch.distributed.checkpoint creates the state with a step at lr 0, which must not move
        # the weights. Averaging a weight with itself could change its last bit.
        averaged = where((lr == 0) & (z == param), param, averaged)
        x.param = add_decay(averaged, x.param, late_decay)


class MadgradFamily(FusedOptimizer):
    """The base of `MADGRAD` and GPT-NeoX's `madgrad_wd`, which differ in how they decay weights."""

    _schema = Schema(
        rule=lambda group: MadgradRule(momentum=bool(group["momentum"])),
        options=checks.table(
            momentum=checks.fraction,
            weight_decay=checks.non_negative,
            eps=checks.non_negative,
            **checks.switches("decouple_decay", "shrink_first"),
        ),
        fixed={"decouple_decay": False, "shrink_first": False},
    )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of this class, of the authors' MADGRAD or of GPT-NeoX's."""
        # Both upstreams keep one step count for all parameters, as `state["k"]`.
        if (count := state_dict.get("state", {}).get("k")) is not None:
            groups = [{**group, "step": int(count)} for group in state_dict["param_groups"]]
            states = {key: state for key, state in state_dict["state"].items() if key != "k"}
            state_dict = {**state_dict, "state": states, "param_groups": groups}
        super().load_state_dict(state_dict)


class MADGRAD(MadgradFamily):
    """MADGRAD, which sets each weight to its starting value minus a scaled sum of all gradients.

    It has the signature of its authors' implementation, but refuses sparse gradients. Learning
    rates that suit Adam do not carry over, so tune `lr` afresh.

    With momentum, the state holds a copy of the starting weights, and pulls weights that you
    overwrite back towards the old run. Build a new optimizer for new weights.

    Args:
        lr: the learning rate. The gradient of step t enters the sums times `lr * sqrt(t)`.
        momentum: the share of the old weight that each step keeps, while the rest moves to the
            newly computed value. It must be below 1.
        weight_decay: an L2 penalty, so this multiple of the weight is added to the gradient, unless
            `decouple_decay` is set.
        eps: is added to the divisor, which is the cube root of the sum of squared gradients. As in
            the authors' code, it is also added to any `lr` other than 0.
        decouple_decay: subtract `lr * weight_decay` times the old weight after the update, and add
            nothing to the gradient.

    Examples:
        >>> optimizer = fusedopt.MADGRAD(model.parameters(), lr=1e-2, momentum=0.9)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-2,
        momentum: float = 0.9,
        weight_decay: float = 0,
        eps: float = 1e-6,
        decouple_decay: bool = False,
        **common: Unpack[AllKeywords],
    ) -> None:
        defaults = dict(
            lr=lr,
            momentum=momentum,
            weight_decay=weight_decay,
            eps=eps,
            decouple_decay=decouple_decay,
        )
        super().__init__(params, defaults, **common)
