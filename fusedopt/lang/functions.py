"""The functions that a rule may call, beside Python's operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from fusedopt.lang.values import (
    Operand,
    RuleError,
    Value,
    condition,
    is_per_element,
    primitive,
    spread,
)


def sqrt(value: Value) -> Value:
    """The correctly rounded square root."""
    return primitive("sqrt", value)


def powi(base: Operand, exponent: Value) -> Value:
    """`base` to a whole, non-negative power, by squaring from the exponent's lowest bit up."""
    if is_per_element(base) or is_per_element(exponent):
        raise RuleError("powi takes per-tensor values: multiply elements out, as in g * g")
    return primitive("powi", base, exponent)


def where(test: Value, if_true: Operand, if_false: Operand) -> Value:
    """Select without branching: both sides are computed, and the other one is dropped."""
    if any(map(is_per_element, (test, if_true, if_false))):
        if_true, if_false = spread(test.machine, if_true), spread(test.machine, if_false)
    return primitive("where", condition(test), if_true, if_false)


def minimum(a: Value, b: Operand) -> Value:
    """The smaller value; NaN if either is NaN; `b` if they compare equal, as +0 and -0 do."""
    return where((a < b) | (a != a), a, b)


def maximum(a: Value, b: Operand) -> Value:
    """The larger value; NaN if either is NaN; `b` if they compare equal, as +0 and -0 do."""
    return where((a > b) | (a != a), a, b)


class Reduction(NamedTuple):
    """A sum over the tensor. A rule yields it, and is sent `result(sum)` in return."""

    term: Value
    result: Callable[[Value], Value]


def total(term: Value) -> Reduction:
    """The sum of `term` over the tensor."""
    return Reduction(spread(term.machine, term), lambda summed: summed)


def norm(value: Value) -> Reduction:
    """The 2-norm of `value` over the tensor."""
    return total(value * value)._replace(result=sqrt)
