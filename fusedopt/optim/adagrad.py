"""Adagrad.

Duchi, Hazan and Singer, "Adaptive Subgradient Methods for Online Learning and Stochastic
Optimization", JMLR 12, 2011.
"""

from __future__ import annotations

from dataclasses import replace

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import AfterForeach, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.lang import SQUARES, Options, Parameter, Rule, sqrt
from fusedopt.optim.terms import decayed, starting_at
from fusedopt.schema import Schema, Upstream, checks
from fusedopt.state.formats import MASTER_KEYS
from fusedopt.state.spec import StateSpec


class AdagradRule(Rule):
    """Adagrad's update. `sum` is the sum of all squared gradients so far."""

    state = ("sum",)
    holds = {"sum": SQUARES}

    def update(self, x: Parameter, o: Options) -> None:
        step_size = o.lr / (1 + (x.step - 1) * o.lr_decay)

        g, param = decayed(x, o, o.decoupled_weight_decay)
        x.sum = squares = starting_at(o.initial_accumulator_value, x.sum, x.step) + g * g
        x.param = param - step_size * g / (sqrt(squares) + o.eps)


#: apex's FusedAdagrad builds on this too, and saves no step count.
SCHEMA = Schema(
    rule=AdagradRule(),
    options=checks.table(
        lr_decay=checks.non_negative,
        weight_decay=checks.non_negative,
        initial_accumulator_value=checks.non_negative,
        eps=checks.non_negative,
        decoupled_weight_decay=checks.switch,
    ),
    fixed={
        "lr_decay": 0,
        "initial_accumulator_value": 0,
        "decoupled_weight_decay": False,
    },
    upstream=Upstream(saves_count=False),
)


class Adagrad(FusedOptimizer):
    """`torch.optim.Adagrad`, which divides each gradient by the root of its sum of squares so far.

    Unlike torch's class, it makes a sparse gradient dense, and creates its state at the first step.

    Args:
        lr: the learning rate.
        lr_decay: step t uses the rate `lr / (1 + (t - 1) * lr_decay)`.
        weight_decay: an L2 penalty, so this multiple of the weight is added to the gradient.
        initial_accumulator_value: the value at which each sum of squares starts.
        eps: is added to the root of the sum, so that the divisor is never zero.

    Examples:
        >>> optimizer = fusedopt.Adagrad(model.parameters(), lr=1e-2)
    """

    _schema = replace(SCHEMA, takes_sparse=True)

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        **common: Unpack[AfterForeach],
    ) -> None:
        defaults = dict(
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
        )
        super().__init__(params, defaults, foreach=foreach, **common)

    def share_memory(self) -> None:
        """Create the state and move it to shared memory, for Hogwild training.

        Call this before you start the processes. They share their step counts too, so `lr_decay`
        counts the steps of them all. 8-bit state cannot be shared, and raises a RuntimeError.
        """
        every = [self._settings().of_group(group) for group in self.param_groups]
        if any(settings.state_dtype == "8bit" for settings in every):
            raise RuntimeError(
                "processes cannot share 8-bit state: a race could pair the codes that one wrote "
                "with the exponent of another"
            )
        for group, settings in zip(self.param_groups, every, strict=True):
            for param in group["params"]:
                state = self.state[param]
                spec = StateSpec.of(param, param.dtype, AdagradRule(), settings)
                spec.set_weight(spec.fulfil(state, 0))
                # The rule fills in the initial value only at step 1, which processes that share a
                # count can race past. So it is filled in here.
                if state["step"] == 0 and not state["sum"].any():
                    state["sum"].fill_(group["initial_accumulator_value"])
                for key in state.keys() & {"step", "sum", *MASTER_KEYS.values()}:
                    state[key].share_memory_()
