"""Weight decay and nothing else, which LMFlow offers as a baseline."""

from __future__ import annotations

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import AllKeywords, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.lang import Options, Parameter, Rule
from fusedopt.schema import Schema, checks


class DummyRule(Rule):
    """Decoupled weight decay alone. The state is allocated, but never read or written."""

    state = ("exp_avg", "exp_avg2")

    def update(self, x: Parameter, o: Options) -> None:
        x.param *= 1 - o.lr * o.weight_decay


class Dummy(FusedOptimizer):
    """LMFlow's Dummy, a baseline that ignores the gradients' values and only decays the weights.

    It allocates two moments, which stay zero, so that it takes as much memory as Adam. With the
    default arguments, a step changes no weight.

    Args:
        lr: the learning rate, which only scales the weight decay.
        betas: has no effect.
        weight_decay: decoupled, so each step shrinks a weight by `lr * weight_decay` of itself.

    Examples:
        >>> from fusedopt.compat.lmflow import Dummy
        >>> optimizer = Dummy(model.parameters())
    """

    _schema = Schema(
        rule=DummyRule(),
        options=checks.table(betas=checks.betas(2), weight_decay=checks.non_negative),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 0.0,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        weight_decay: float = 0.0,
        **common: Unpack[AllKeywords],
    ) -> None:
        defaults = dict(lr=lr, betas=betas, weight_decay=weight_decay)
        super().__init__(params, defaults, **common)
