"""The functions that a rule may call, beside Python's operators."""

from __future__ import annotations

from dataclasses import replace

from fusedopt.lang.extents import ALL_TENSORS, ELEMENTS, TENSOR, Extent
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
    """The correctly rounded square root of a per-tensor, per-line or per-element value."""
    return primitive("sqrt", value)


def powi(base: Operand, exponent: Operand) -> Value:
    """`base` to a whole, non-negative power, as in `powi(o.beta1, x.step)`.

    Both must be per-tensor values, though `base` may also be a Python number. The power is computed
    by repeated squaring, so that every back end gives the same bits.
    """
    if extent_of(base, exponent) != TENSOR:
        raise RuleError("powi takes per-tensor values: multiply elements out, as in g * g")
    if isinstance(exponent, int | float) and not (exponent >= 0 and exponent % 1 == 0):
        raise RuleError(f"powi takes a whole exponent of at least 0: write power(base, {exponent})")
    return primitive("powi", base, exponent)


def where(test: Value, if_true: Operand, if_false: Operand) -> Value:
    """`if_true` where `test` holds, and `if_false` elsewhere. Rules use this in place of `if`.

    `test` is a comparison, or a number that counts as true unless it is 0, as in
    `where(o.nesterov, a, b)`. Both sides are always computed, but an infinity or a NaN on the side
    that is not chosen does no harm.
    """
    if not isinstance(test, Value):
        payload_of(test)
        raise RuleError("where takes a condition on the rule's values: for any other, write `if`")
    extent = extent_of(test, if_true, if_false)
    if extent != TENSOR:
        if_true, if_false = (spread(test.machine, side, extent) for side in (if_true, if_false))
    return primitive("where", condition(test), if_true, if_false)


def minimum(a: Value, b: Operand) -> Value:
    """The smaller of `a` and `b`, or NaN if either is NaN.

    `b` may be a Python number. If the two compare equal, as +0 and -0 do, the result is `b`.
    """
    a = _beside(a, b)
    return where((a < b) | (a != a), a, b)


def maximum(a: Value, b: Operand) -> Value:
    """The larger of `a` and `b`, or NaN if either is NaN.

    `b` may be a Python number. If the two compare equal, as +0 and -0 do, the result is `b`.
    """
    a = _beside(a, b)
    return where((a > b) | (a != a), a, b)


def _beside(a: Value, b: Operand) -> Value:
    """Broadcast a per-line `a` to the extent of the result of `a` and `b`.

    Otherwise the test `a != a` would be a per-line value, and need a stage of its own.
    """
    return spread(a.machine, a, extent_of(a, b)) if extent_of(a).is_lines else a


def sign(value: Value) -> Value:
    """1 for a positive value and -1 for a negative one. A zero or a NaN is returned as it is."""
    return where(value > 0, 1, where(value < 0, -1, value))


def total(term: Value, per: Extent = TENSOR) -> Reduction:
    """The sum of `term` over the whole tensor, or over each line. Yield it to get its value.

        dot = yield total(x.grad * x.param)
        row_sums = yield total(x.grad * x.grad, ROWS)

    Args:
        term: the value to add up. It counts once for each element. The exception is a per-line
            value that is summed over the whole tensor, which counts once for each line.
        per: `ROWS`, `COLUMNS` or `axis(j)` gives a sum for each such line. The default gives
            one sum for the tensor, and `ALL_TENSORS` one for all parameters that have a gradient.

    For a sharded parameter, the sum covers all shards.
    """
    if not isinstance(per, Extent):
        raise RuleError(f"a reduction goes over ROWS, COLUMNS or axis(j), and not over {per!r}")
    payload_of(term)
    if not isinstance(term, Value) or (per == ALL_TENSORS and not term.kind.varies):
        raise RuleError(
            "this sum needs a term that differs from element to element, such as x.grad * x.grad"
        )
    if per == ALL_TENSORS:
        return replace(total(term), is_joint=True)
    if per == TENSOR and extent_of(term).is_lines:
        return Reduction(spread(term.machine, term, term.kind.extent), per)
    return Reduction(spread(term.machine, term, ELEMENTS), per)


def norm(value: Value, per: Extent = TENSOR) -> Reduction:
    """The 2-norm of `value`, over the whole tensor or over each line. Yield it to get its value.

        weight_norm, grad_norm = yield norm(x.param), norm(x.grad)

    It is the root of `total(value * value, per)`, and `total` explains `per`.
    """
    return replace(total(value * value, per), result=sqrt)


def mean(value: Value, per: Extent = TENSOR) -> Reduction:
    """The mean of `value`, over the whole tensor or over each line. Yield it to get its value.

        row_means = yield mean(x.grad * x.grad, ROWS)

    The mean is always over elements, so a per-line value counts once for each element of its line.
    `total` explains `per`.
    """
    _refuse_all_tensors("mean", per)
    length = Value(value.machine, SCALAR, value.machine.read("length", per))
    summed = total(spread(value.machine, value, ELEMENTS), per)
    return replace(summed, result=lambda reduced: reduced / length)


def transformed(value: Value) -> Transform:
    """Hand `value` to the rule's `transform` method, which can use any torch operation on it.

        orthogonal = yield transformed(x.momentum_buffer)

    `value` is rounded to bf16, and the `yield` returns what `Rule.transform` has overwritten it
    with. The parameter must have at least two axes.
    """
    return Transform(value)


def peak(value: Value, per: Extent = TENSOR) -> Reduction:
    """The largest magnitude of `value`, over the tensor or each line. Yield it to get its value.

        largest = yield peak(x.grad)

    The result is NaN if any of the values is NaN. `total` explains `per`.
    """
    _refuse_all_tensors("peak", per)
    return replace(total(abs(value), per), is_peak=True)


def _refuse_all_tensors(reduction: str, per: Extent) -> None:
    if per == ALL_TENSORS:
        raise RuleError(f"{reduction} cannot go over ALL_TENSORS: only total and norm can")
