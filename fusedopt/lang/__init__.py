"""The language that optimizer rules are written in. Start with `help(Rule)`.

A rule computes with `Value` objects, using Python's operators and the functions here. A value is
per-tensor (an option, `x.step`, a norm), per-element (`x.param`, `x.grad`, most state), or per-line
(one number for each row, each column, or each index of an axis). Values of different sorts
broadcast against each other. docs/writing-a-rule.md is the guide.
"""

from fusedopt.lang.contents import MAGNITUDES, SIGNED, SQUARES, Contents
from fusedopt.lang.elementary import cbrt, exp, log, power
from fusedopt.lang.extents import ALL_TENSORS, COLUMNS, ROWS, Extent, axis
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
    "ALL_TENSORS",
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
