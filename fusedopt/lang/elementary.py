"""Powers, roots and logarithms, as fixed sequences of exact operations.

A library's versions would differ in the last bit from one platform to the next.
"""

from __future__ import annotations

import math

from fusedopt.lang.extents import TENSOR
from fusedopt.lang.functions import maximum, minimum, where
from fusedopt.lang.values import Operand, RuleError, Value, extent_of, primitive

_LN2 = 0.6931471805599453


def cbrt(value: Value) -> Value:
    """The cube root of a per-element or per-line value, within 2 units in the last place.

    For a per-tensor value, use `power(value, 1 / 3)`.
    """
    if extent_of(value) == TENSOR:
        raise RuleError("cbrt takes elements: for a per-tensor value write power(value, 1 / 3)")
    # The first guess comes from the exponent's bits, which a denormal lacks, so tiny values are
    # scaled up first.
    tiny = abs(value) < 2.0**-96
    scaled = value * where(tiny, 2.0**48, 1)
    third = abs(scaled) * (1 / 3)
    inverse = _from_bits(0x54A2_1D2A - _bits(abs(scaled)) * (1 / 3))
    # Newton's method on the inverse root needs no division, and doubles the digits each time.
    for _ in range(2):
        inverse = inverse * (4 / 3 - (third * inverse) * (inverse * inverse))
    # The last round is on the root itself, where its own rounding errors count for less.
    rough = scaled * (inverse * inverse)
    cube_root = (rough + rough * (2 / 3) * (1 - abs(rough) * inverse)) * where(tiny, 2.0**-16, 1)
    return where(third == math.inf, value, cube_root)


def power(base: Operand, exponent: Operand) -> Value:
    """`base` to the power `exponent`, to about 13 digits, as in `power(x.step, o.decay_rate)`.

    Both must be per-tensor values, though either may be a Python number. `base` must be
    finite, and a negative `base` gives NaN. For a whole exponent, `powi` is cheaper.
    """
    if extent_of(base, exponent) != TENSOR:
        raise RuleError("power takes per-tensor values: for elements write g * g, sqrt or cbrt")
    if not isinstance(exponent, Value):
        if not isinstance(base, Value):
            raise RuleError("power of constants alone: compute it in plain Python")
        exponent = where(base, exponent, exponent)
    base = base if isinstance(base, Value) else where(exponent, base, base)
    of_zero = where(exponent > 0, 0, where(exponent < 0, math.inf, 1))
    return where(base == 0, of_zero, where(base > 0, _exp2(exponent * _log2(base)), math.nan))


def exp(value: Value) -> Value:
    """e to the power of a per-tensor value, to about 13 digits.

    Results near the ends of float64's range become 0 (below about 2e-308) or infinity (above about
    4e307).
    """
    _require_per_tensor("exp", value)
    exponent = value * (1 / _LN2)
    return where(exponent < -1022, 0, where(exponent > 1022, math.inf, _exp2(exponent)))


def log(value: Value) -> Value:
    """The natural logarithm of a per-tensor value, to about 13 digits.

    It is -inf for 0, and NaN for a negative value.
    """
    _require_per_tensor("log", value)
    # `_log2` reads the exponent off the bits, which fails at both ends of the range.
    shift = where(value < 2.0**-1000, 100, where(value > 2.0**1000, -100, 0))
    ordinary = (_log2(value * _two_to_the(shift)) - shift) * _LN2
    special = where(value == 0, -math.inf, where(value > 0, math.inf, math.nan))
    return where((value > 0) & (value < math.inf), ordinary, special)


def _require_per_tensor(name: str, value: Value) -> None:
    if not isinstance(value, Value):
        raise RuleError(f"{name} of a constant: compute it in plain Python, with math.{name}")
    if extent_of(value) != TENSOR:
        raise RuleError(
            f"{name} takes per-tensor values, such as options, x.step and norms. For elements, "
            "write a polynomial: the back ends' own functions would differ in their bits"
        )


def _log2(value: Value) -> Value:
    whole = _within_range(_rounded(_bits(value) * 2.0**-52 - 1023))
    mantissa = value * _two_to_the(-whole)
    ratio = (mantissa - 1) / (mantissa + 1)
    # The series of artanh. The mantissa lies between 0.75 and 1.5, so the ratio is within 0.2.
    return whole + (2 / _LN2) * ratio * _polynomial(ratio * ratio, [1 / n for n in range(1, 23, 2)])


def _exp2(value: Value) -> Value:
    bounded = _within_range(value)
    whole = where(bounded == bounded, _rounded(bounded), 0)
    taylor = [1 / math.factorial(n) for n in range(13)]
    return _polynomial((bounded - whole) * _LN2, taylor) * _two_to_the(whole)


def _polynomial(argument: Value, coefficients: list[float]) -> Value:
    horner = coefficients[-1] * argument + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        horner = horner * argument + coefficient
    return horner


def _rounded(value: Value) -> Value:
    """Round to a whole number, by adding a constant so large that float64 drops the fraction."""
    return (value + 1.5 * 2.0**52) - 1.5 * 2.0**52


def _within_range(exponent: Value) -> Value:
    return minimum(maximum(exponent, -1022), 1022)


def _two_to_the(whole: Value) -> Value:
    return _from_bits((whole + 1023) * 2.0**52)


def _bits(value: Value) -> Value:
    """The bit pattern, read as a signed integer and rounded to a number of the value's own type."""
    return primitive("bits", value)


def _from_bits(pattern: Value) -> Value:
    """The inverse of `_bits`. The pattern must be within the integer's range."""
    return primitive("from_bits", pattern)
