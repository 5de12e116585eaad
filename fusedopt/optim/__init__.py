"""The optimizers: the base class, and a file for each family with its rule and its classes."""

from fusedopt.optim import catalogue, dummy  # noqa: F401
from fusedopt.optim.base import FusedOptimizer

#: Every class of the catalogue, by name.
CLASSES: dict[str, type[FusedOptimizer]] = {
    name: value for name, value in vars(catalogue).items() if isinstance(value, type)
}

#: The classes that `create` offers. `RuleOptimizer` is left out because it needs a rule.
OPTIMIZERS = {name: value for name, value in CLASSES.items() if name != "RuleOptimizer"}
