"""The one extra read of the gradients that clipping and skipping need."""

from fusedopt.lang.functions import total
from fusedopt.lang.rule import Options, Parameter, Rule, Sweeps
from fusedopt.lang.values import Value


class Survey(Rule):
    """Sums the squares of the unscaled gradient, and tests each element for finiteness."""

    name = "survey"
    counts_steps = False

    def grad_factor(self, x: Parameter, o: Options) -> Value:
        return 1 / o.grad_scale

    def update(self, x: Parameter, o: Options) -> Sweeps:
        grad = x.grad
        # Squares of finite values can overflow; grad - grad is NaN only where grad is not finite.
        yield total(grad * grad), total(grad - grad)
