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

from fusedopt.base.keywords import AllKeywords, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.lang import SQUARES, Options, Parameter, Rule, maximum, minimum
from fusedopt.optim.terms import moving_average, moving_square
from fusedopt.schema import Schema, checks


class SophiaRule(Rule):
    """Sophia's step, which reads the estimate of the Hessian and does not change it."""

    state = ("exp_avg", "hessian")
    # `exp_avg` stays in fp32. The step divides it by the Hessian itself, not by a root, and that
    # would magnify its 8-bit rounding errors.
    holds = {"hessian": SQUARES}

    def update(self, x: Parameter, o: Options) -> None:
        shrink, curvature_gain = 1 - o.lr * o.weight_decay, o.rho * o.bs

        x.exp_avg = m = moving_average(x.exp_avg, x.grad, o.beta1)
        ratio = m / (curvature_gain * x.hessian + 1e-15)
        x.param = shrink * x.param - o.lr * minimum(maximum(ratio, -1), 1)


class SophiaHessianRule(SophiaRule):
    """The rule of `SophiaG.update_hessian`, which changes only the estimate of the Hessian."""

    counts_steps = False

    def update(self, x: Parameter, o: Options) -> None:
        x.hessian = moving_square(x.hessian, x.grad, o.beta2)


class SophiaG(FusedOptimizer):
    """Sophia, which divides the momentum by an estimate of the Hessian's diagonal, and clips it.

    It has the signature of its authors' implementation. You must call `update_hessian()` every few
    steps. Until you do, the estimate is zero, and every weight moves by `lr` against the sign of
    its momentum.

    Args:
        lr: the learning rate. Apart from the decay, no weight moves further than this in a step.
        betas: the decay rates of the gradient's moving average, in each step, and of the Hessian's
            estimate, in each `update_hessian()`.
        rho: the update is `momentum / (rho * bs * hessian)`, clipped to between -1 and 1, where
            `bs` is the argument of `step`. A larger `rho` gives shorter steps, and clips fewer.
        weight_decay: decoupled, so each step shrinks a weight by `lr * weight_decay` of itself.

    Examples:
        >>> optimizer = fusedopt.SophiaG(model.parameters(), lr=2e-4, rho=0.05)
        >>> optimizer.step(bs=4096)  # after each ordinary backward pass
        >>> optimizer.update_hessian()  # every few steps, after a backward pass on sampled labels
    """

    _schema = Schema(
        rule=SophiaRule(),
        options=checks.table(
            betas=checks.betas(2), rho=checks.non_negative, weight_decay=checks.non_negative
        ),
        other_rules=[SophiaHessianRule()],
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
        """Average the squares of the current gradients into the estimate of the Hessian.

        First clear the gradients, and backpropagate the mean loss on labels that you sample from
        the model's own predictions. Clear them again afterwards. No weight or step count changes.

        The gradients are not clipped, and must not carry a loss scale. If they do, call this inside
        `using_gradients`, with that scale.
        """
        self._run_other_rule(SophiaHessianRule(), self._gradients, self.skip_nonfinite)

    def step(self, closure: Callable[[], Any] | None = None, bs: float = 5120) -> Any:
        """Update every parameter that has a gradient, and return the closure's result, if any.

        Args:
            closure: a function that computes the loss and its gradients. It is called first.
            bs: the number of samples or tokens over which the loss for `update_hessian()` is
                averaged. It is not remembered, so pass it in every step.
        """
        checks.positive("bs", bs)
        self._batch_size = bs
        return super().step(closure)

    @contextlib.contextmanager
    def step_in_backward(
        self, *, gradients_are_final: bool = False, bs: float = 5120
    ) -> Iterator[None]:
        """Step during the backward pass within this block, and free each gradient after its use.

        Run the backward pass for `update_hessian()` outside the block, since it needs the
        gradients.

        Args:
            gradients_are_final: promises that no GradScaler has scaled these gradients, and that no
                other rank has a part of them. Without it, a step that suspects either is refused.
            bs: the number of samples or tokens over which the loss for `update_hessian()` is
                averaged.
        """
        checks.positive("bs", bs)
        self._batch_size = bs
        with super().step_in_backward(gradients_are_final=gradients_are_final):
            yield

    def _shared_options(self) -> dict[str, Any]:
        return {**super()._shared_options(), "bs": self._batch_size}
