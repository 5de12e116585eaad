"""The functions that a rule may call, beside Python's operators."""

from __future__ import annotations

from dataclasses import replace

from fusedopt.lang.extents import ELEMENTS, TENSOR, Extent
from fusedopt.lang.values import (
    SCALAR,
    Operand,
    Reduction,
    RuleError,
    Transform,
    Value,
    condition,
    extent_of,
    payload_of,
    primitive,
    spread,
)


def sqrt(value: Value) -> Value:
    """The correctly rounded square root."""
    return primitive("sqrt", value)


def powi(base: Operand, exponent: Value) -> Value:
    """`base` to a whole, non-negative power, by squaring from the exponent's lowest bit up."""
    if extent_of(base, exponent) != TENSOR:
        raise RuleError("powi takes per-tensor values: multiply elements out, as in g * g")
    return primitive("powi", base, exponent)


def where(test: Value, if_true: Operand, if_false: Operand) -> Value:
    """Select without branching: both sides are computed, and the other one is dropped."""
    if not isinstance(test, Value):
        payload_of(test)
        raise RuleError("where takes a condition on the rule's values: for any other, write `if`")
    extent = extent_of(test, if_true, if_false)
    if extent != TENSOR:
        if_true, if_false = (spread(test.machine, side, extent) for side in (if_true, if_false))
    return primitive("where", condition(test), if_true, if_false)


def minimum(a: Value, b: Operand) -> Value:
    """The smaller value; NaN if either is NaN; `b` if they compare equal, as +0 and -0 do."""
    a = _beside(a, b)
    return where((a < b) | (a != a), a, b)


def maximum(a: Value, b: Operand) -> Value:
    """The larger value; NaN if either is NaN; `b` if they compare equal, as +0 and -0 do."""
    a = _beside(a, b)
    return where((a > b) | (a != a), a, b)


def _beside(a: Value, b: Operand) -> Value:
    """Left on its lines, `a` would be tested for NaN in a stage of its own."""
    return spread(a.machine, a, extent_of(a, b)) if extent_of(a).is_lines else a


def sign(value: Value) -> Value:
    """1 or -1; a zero or a NaN stays as it is."""
    return where(value > 0, 1, where(value < 0, -1, value))


def total(term: Value, per: Extent = TENSOR) -> Reduction:
    """The sum of `term` over the tensor, or over each line.

    Over the tensor, a value that belongs to a line counts once. Otherwise each element counts.
    """
    if per == TENSOR and extent_of(term).is_lines:
        return Reduction(spread(term.machine, term, term.kind.extent), per)
    return Reduction(spread(term.machine, term, ELEMENTS), per)


def norm(value: Value, per: Extent = TENSOR) -> Reduction:
    """The 2-norm of `value`."""
    return replace(total(value * value, per), result=sqrt)


def mean(value: Value, per: Extent = TENSOR) -> Reduction:
    """The mean of `value` over the elements."""
    length = Value(value.machine, SCALAR, value.machine.read("length", per))
    summed = total(spread(value.machine, value, ELEMENTS), per)
    return replace(summed, result=lambda reduced: reduced / length)


def transformed(value: Value) -> Transform:
    """`value` in bf16, after the rule's `transform` method has worked on it with torch."""
    return Transform(value)


def peak(value: Value, per: Extent = TENSOR) -> Reduction:
    """The largest magnitude of `value`; NaN if there is a NaN."""
    return replace(total(abs(value), per), is_peak=True)
