"""SGD with momentum.

Sutskever et al., "On the importance of initialization and momentum in deep learning", ICML 2013.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import AllKeywords, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.lang import SIGNED, Options, Parameter, Rule, Sweeps, where
from fusedopt.optim.terms import add_decay, heavy_ball
from fusedopt.schema import Schema, Upstream, checks
from fusedopt.state.types import Group


@dataclass(frozen=True)
class SgdRule(Rule):
    """SGD's update. It keeps a buffer only with `momentum`."""

    momentum: bool = False

    # A new buffer starts as the whole gradient, which `heavy_ball` does only at step 1. So the step
    # count has to restart when momentum is switched on in mid-run.
    restarts_with_new_state = True
    holds = {"momentum_buffer": SIGNED}

    @property
    def state(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.momentum else ()

    def update(self, x: Parameter, o: Options) -> Sweeps | None:
        early_decay = where(o.wd_after_momentum, 0, o.weight_decay)
        late_decay = where(o.wd_after_momentum, o.weight_decay, 0)

        d = add_decay(x.grad, x.param, early_decay)
        if self.momentum:
            d = heavy_ball(x, d, o)
        x.param -= o.lr * add_decay(d, x.param, late_decay)
        return None


def _check(group: Group) -> None:
    if group["nesterov"] and (group["momentum"] == 0 or group["dampening"] != 0):
        raise ValueError("nesterov needs a momentum above 0 and no dampening")


#: Every class that runs `SgdRule` builds on this, so each loads the others' checkpoints.
SCHEMA = Schema(
    rule=lambda group: SgdRule(momentum=bool(group["momentum"])),
    options=checks.table(
        momentum=checks.non_negative,
        dampening=checks.non_negative,
        weight_decay=checks.non_negative,
        **checks.switches("nesterov", "wd_after_momentum"),
    ),
    fixed={"wd_after_momentum": False},
    check=_check,
    upstream=Upstream(
        foreign_options=(
            "trust_coefficient",
            "trust_coeff",
            "betas",
            "eps",
        ),
        saves_count=False,
    ),
)


class SGD(FusedOptimizer):
    """`torch.optim.SGD`: stochastic gradient descent, with optional momentum.

    A sparse gradient is made dense for the step. If you switch `momentum` on in mid-run, the buffer
    starts from that step's gradient, and the parameter's step count restarts.

    Args:
        lr: the learning rate.
        momentum: the factor by which the momentum buffer decays in each step. At 0 there is no
            buffer.
        dampening: each gradient after the first enters the momentum buffer times `1 - dampening`.
        weight_decay: an L2 penalty, so this multiple of the weight is added to the gradient.
        nesterov: use Nesterov momentum, which steps along the gradient plus `momentum` times the
            new buffer. It needs a `momentum` above 0 and no `dampening`.

    Examples:
        >>> optimizer = fusedopt.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)
    """

    _schema = replace(SCHEMA, takes_sparse=True)

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        **common: Unpack[AllKeywords],
    ) -> None:
        defaults = dict(
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
        )
        super().__init__(params, defaults, **common)
