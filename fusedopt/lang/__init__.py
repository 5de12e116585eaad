"""The language that optimizer rules are written in."""

from fusedopt.lang.contents import MAGNITUDES, SIGNED, SQUARES, Contents
from fusedopt.lang.elementary import cbrt, exp, log, power
from fusedopt.lang.extents import COLUMNS, ROWS, Extent, axis
from fusedopt.lang.functions import (
    maximum,
    mean,
    minimum,
    norm,
    peak,
    powi,
    sign,
    sqrt,
    total,
    transformed,
    where,
)
from fusedopt.lang.rule import Options, Parameter, Rule, Sweeps
from fusedopt.lang.values import RuleError, Value

__all__ = [
    "COLUMNS",
    "MAGNITUDES",
    "ROWS",
    "SIGNED",
    "SQUARES",
    "Contents",
    "Extent",
    "Options",
    "Parameter",
    "Rule",
    "RuleError",
    "Sweeps",
    "Value",
    "axis",
    "cbrt",
    "exp",
    "log",
    "maximum",
    "mean",
    "minimum",
    "norm",
    "peak",
    "power",
    "powi",
    "sign",
    "sqrt",
    "total",
    "transformed",
    "where",
]
