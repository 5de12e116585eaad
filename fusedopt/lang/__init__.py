"""The language that optimizer rules are written in."""

from fusedopt.lang.functions import maximum, minimum, norm, powi, sqrt, total, where
from fusedopt.lang.rule import Options, Parameter, Rule, Sweeps
from fusedopt.lang.values import RuleError, Value

__all__ = [
    "Options",
    "Parameter",
    "Rule",
    "RuleError",
    "Sweeps",
    "Value",
    "maximum",
    "minimum",
    "norm",
    "powi",
    "sqrt",
    "total",
    "where",
]
