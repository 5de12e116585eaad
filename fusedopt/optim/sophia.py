"""Sophia, with the Gauss-Newton-Bartlett estimate of the Hessian's diagonal.

Liu et al., "Sophia: A Scalable Stochastic Second-order Optimizer for Language Model
Pre-training", arXiv:2305.14342.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.keywords import AllKeywords, Rate
from fusedopt.lang import (
    SQUARES,
    Options,
    Parameter,
    Rule,
    maximum,
    minimum,
)
from fusedopt.optim import checks
from fusedopt.optim.base import FusedOptimizer
from fusedopt.optim.terms import (
    moving_average,
    moving_square,
)
from fusedopt.state.types import Group


class SophiaRule(Rule):
    state = ("exp_avg", "hessian")
    # The step divides by the Hessian itself, which would magnify the errors of `exp_avg`.
    holds = {"hessian": SQUARES}

    def update(self, x: Parameter, o: Options) -> None:
        shrink, curvature_gain = 1 - o.lr * o.weight_decay, o.rho * o.bs

        x.exp_avg = m = moving_average(x.exp_avg, x.grad, o.beta1)
        ratio = m / (curvature_gain * x.hessian + 1e-15)
        x.param = shrink * x.param - o.lr * minimum(maximum(ratio, -1), 1)


class SophiaHessianRule(SophiaRule):
    counts_steps = False

    def update(self, x: Parameter, o: Options) -> None:
        x.hessian = moving_square(x.hessian, x.grad, o.beta2)


class SophiaG(FusedOptimizer):
    """Sophia with the arguments of its authors' implementation.

    Call `update_hessian` every few steps. Without that it descends by the sign of the momentum.
    """

    _checks = checks.table(
        betas=checks.betas(2), rho=checks.non_negative, weight_decay=checks.non_negative
    )
    _batch_size: float = 5120

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-4,
        betas: tuple[Rate, Rate] = (0.965, 0.99),
        rho: float = 0.04,
        weight_decay: float = 0.1,
        **common: Unpack[AllKeywords],
    ) -> None:
        defaults = dict(lr=lr, betas=betas, rho=rho, weight_decay=weight_decay)
        super().__init__(params, defaults, **common)

    def update_hessian(self) -> None:
        """From the present gradients, which are those of a loss on labels drawn from the model."""
        self._run(SophiaHessianRule(), self._gradients, self.skip_nonfinite)

    def step(self, closure: Callable[[], Any] | None = None, bs: float = 5120) -> Any:
        """Take one step. `bs` is the number of samples or tokens behind the Hessian's gradients."""
        checks.positive("bs", bs)
        self._batch_size = bs
        return super().step(closure)

    @contextlib.contextmanager
    def step_in_backward(
        self, *, gradients_are_final: bool = False, bs: float = 5120
    ) -> Iterator[None]:
        """As for every optimizer, with the `bs` of `step`."""
        checks.positive("bs", bs)
        self._batch_size = bs
        with super().step_in_backward(gradients_are_final=gradients_are_final):
            yield

    def _rule(self, group: Group) -> Rule:
        return SophiaRule()

    def _shared_options(self) -> dict[str, Any]:
        return {**super()._shared_options(), "bs": self._batch_size}
