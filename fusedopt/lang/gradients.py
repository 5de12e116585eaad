"""Rules that are no optimizers: they measure tensors, or copy gradients."""

from dataclasses import dataclass

from fusedopt.lang.functions import total, where
from fusedopt.lang.rule import Options, Parameter, Rule, Sweeps
from fusedopt.lang.values import Value


@dataclass(frozen=True)
class GradStatistics(Rule):
    """The one extra read that clipping and skipping need: the squares, and a test of finiteness."""

    counts_steps = False
    #: Count the zeros too.
    zeros: bool = False

    def grad_factor(self, x: Parameter, o: Options) -> Value:
        return 1 / o.grad_scale

    def update(self, x: Parameter, o: Options) -> Sweeps:
        grad = x.grad
        # Squares of finite values can overflow; grad - grad is NaN only where grad is not finite.
        terms = [grad * grad, grad - grad, *([where(grad == 0, 1, 0)] if self.zeros else [])]
        yield tuple(map(total, terms))


class WeightNorm(Rule):
    """The two sums of `track_norms` for a step that is skipped, and so runs no other sweep."""

    counts_steps = False

    def update(self, x: Parameter, o: Options) -> Sweeps:
        yield x._squared_norms()


class Scale(Rule):
    """Copies the gradient, times a factor, into the parameter, and tests it for finiteness."""

    counts_steps = False

    def grad_factor(self, x: Parameter, o: Options) -> float:
        return 1

    def update(self, x: Parameter, o: Options) -> Sweeps:
        x.param = x.grad * o.factor
        yield total(x.grad - x.grad)
