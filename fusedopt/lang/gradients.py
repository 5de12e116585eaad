"""Rules that are no optimizers: they measure tensors, or copy gradients."""

from dataclasses import dataclass

from fusedopt.lang.functions import total, where
from fusedopt.lang.rule import Options, Parameter, Rule, Sweeps
from fusedopt.lang.values import Value


@dataclass(frozen=True)
class GradStatistics(Rule):
    """Reads each gradient before the update, for clipping and skipping.

    The first sum is that of the unscaled gradient's squares. The second is 0 if each square is
    finite, and NaN otherwise. A square that overflows would ruin a second moment for good.
    """

    counts_steps = False
    #: Whether a third sum counts the gradient's zeros.
    zeros: bool = False

    def grad_factor(self, x: Parameter, o: Options) -> Value:
        return 1 / o.grad_scale

    def update(self, x: Parameter, o: Options) -> Sweeps:
        square = x.grad * x.grad
        terms = [square, square - square, *([where(x.grad == 0, 1, 0)] if self.zeros else [])]
        yield tuple(map(total, terms))


class WeightNorm(Rule):
    """Computes the two sums of `track_norms` in a skipped step, where the update does not run."""

    counts_steps = False

    def update(self, x: Parameter, o: Options) -> Sweeps:
        yield x._squared_norms()


class Scale(Rule):
    """Sets the parameter to the gradient times a factor.

    The rule's one sum is NaN if the gradient is not finite, and 0 otherwise.
    """

    counts_steps = False

    def grad_factor(self, x: Parameter, o: Options) -> float:
        return 1

    def update(self, x: Parameter, o: Options) -> Sweeps:
        x.param = x.grad * o.factor
        yield total(x.grad - x.grad)
