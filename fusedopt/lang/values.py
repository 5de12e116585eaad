"""Values and the exact primitives on them.

A per-tensor value is float64, and is rounded once, where it meets one that varies. Values that
vary, over the elements or over lines, are float32.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol

from fusedopt.lang.extents import ELEMENTS, TENSOR, Extent


class RuleError(TypeError):
    """A rule did something that no kernel can do."""


class Kind(NamedTuple):
    extent: Extent
    boolean: bool = False

    @property
    def varies(self) -> bool:
        return self.extent != TENSOR


SCALAR = Kind(TENSOR)

_COMPARISONS = {"lt", "le", "eq", "ne"}
_LOGIC = {"and", "or", "not"}


class Request(NamedTuple):
    """Asks a machine to reduce the payload `term`, which varies `over` an extent."""

    term: Any
    over: Extent
    per: Extent
    is_peak: bool


class Machine(Protocol):
    """Gives the primitives a meaning: the reference computes them, the tracer records them.

    A payload is whatever the machine keeps for a value. Constants arrive as Python floats.
    """

    def read(self, source: str, name: Any) -> Any:
        """The payload of an "option", "given", "length", "scalar" or "slot" in this sweep.

        The source "clipping" is "given" for a read that matters only if the step clips.
        """

    def apply(self, op: str, kind: Kind, payloads: Sequence[Any]) -> Any:
        """The payload of a primitive's result."""

    def suggest_name(self, payload: Any, name: str) -> None:
        """For the reader of generated code."""

    def end_sweep(self, stores: dict[str, Any], requests: Sequence[Request]) -> Sequence[Any]:
        """Write `stores` to memory, and return a payload for each request."""


def _refusal(advice: str) -> Any:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise RuleError(advice)

    return refuse


class Value:
    """A number or a condition in a rule."""

    __slots__ = ("kind", "machine", "payload")

    def __init__(self, machine: Machine, kind: Kind, payload: Any) -> None:
        self.machine = machine
        self.kind = kind
        self.payload = payload

    def __add__(self, other: Operand) -> Value:
        return primitive("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return primitive("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return primitive("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return primitive("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return primitive("mul", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return primitive("mul", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return primitive("div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return primitive("div", other, self)

    def __neg__(self) -> Value:
        # Triton 3.6 lowers -x to 0 - x, which loses the sign of zero. A product keeps it.
        return self * -1

    def __pos__(self) -> Value:
        return self

    def __abs__(self) -> Value:
        return primitive("abs", self)

    def __lt__(self, other: Operand) -> Value:
        return primitive("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return primitive("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return primitive("lt", other, self)

    def __ge__(self, other: Operand) -> Value:
        return primitive("le", other, self)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return primitive("eq", self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return primitive("ne", self, other)

    def __and__(self, other: Value) -> Value:
        return primitive("and", condition(self), condition(other))

    def __or__(self, other: Value) -> Value:
        return primitive("or", condition(self), condition(other))

    def __invert__(self) -> Value:
        return primitive("not", condition(self))

    __bool__ = _refusal(
        "a rule cannot branch on a value: write where(condition, a, b) for `if`; &, | and ~ for "
        "`and`, `or` and `not`; and minimum and maximum for `min` and `max`. For a switch that "
        "plain `if` may test, as in `if self.nesterov:`, make it a field of the rule under "
        "@dataclass(frozen=True); each setting is then compiled as a variant"
    )
    __pow__ = __rpow__ = _refusal(
        "** differs from platform to platform: write g * g, sqrt(v) or cbrt(v) for elements, and "
        "powi(beta, x.step) or power(a, b) for per-tensor values"
    )
    __mod__ = __rmod__ = __floordiv__ = __rfloordiv__ = __round__ = _refusal(
        "a rule has no whole numbers: count in one of its `scalars`, and reset that with where(...)"
    )
    __getitem__ = __iter__ = __len__ = __matmul__ = __rmatmul__ = _refusal(
        "a rule sees one element at a time: to combine them, yield total, mean, norm or peak"
    )
    _foreign = _refusal(
        "a rule's values are neither numbers nor tensors: use + - * /, abs, and the functions of "
        "fusedopt.lang, such as sqrt(v), sign(v), maximum(a, b) and exp(o.rate)"
    )
    __float__ = __int__ = __index__ = __array__ = _foreign
    __torch_function__: Any = classmethod(_foreign)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._foreign()


Operand = Value | float


@dataclass(frozen=True, eq=False)
class Reduction:
    """A rule yields it, and is sent `result` of the reduced `term` in return."""

    term: Value
    per: Extent
    is_peak: bool = False
    result: Callable[[Value], Value] = lambda reduced: reduced

    refuse = _refusal(
        "total, mean, norm and peak have no value until you yield them: write "
        "size = yield norm(x.grad), and then compute with size"
    )
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = refuse
    __truediv__ = __rtruediv__ = __neg__ = __abs__ = __lt__ = __le__ = __gt__ = __ge__ = refuse
    __bool__ = __float__ = refuse


@dataclass(frozen=True, eq=False)
class Transform:
    """A rule yields it, and is sent what its `transform` method has made of `value`."""

    value: Value


def condition(value: Value) -> Value:
    """`value` as a condition. Switches travel as numbers, so any non-zero number is true."""
    return value if value.kind.boolean else value != 0


def extent_of(*operands: Operand) -> Extent:
    """What a result of `operands` varies over. Different lines cross at the elements."""
    extents = {operand.kind.extent for operand in operands if isinstance(operand, Value)} - {TENSOR}
    return ELEMENTS if len(extents) > 1 else next(iter(extents), TENSOR)


def payload_of(operand: Operand) -> Any:
    if isinstance(operand, Value):
        return operand.payload
    if isinstance(operand, int | float):
        return float(operand)
    if isinstance(operand, Reduction):
        operand.refuse()
    raise RuleError(f"a rule computes with its own values and numbers, not {type(operand)}")


def require_numbers(*operands: Operand) -> None:
    if any(isinstance(operand, Value) and operand.kind.boolean for operand in operands):
        raise RuleError("a condition is not a number: write where(condition, 1, 0)")


def primitive(op: str, *operands: Operand) -> Value:
    values = [operand for operand in operands if isinstance(operand, Value)]
    if not values:
        # This names a better cause, if an operand is no constant either.
        for operand in operands:
            payload_of(operand)
        raise RuleError(f"{op} of constants alone: compute it in plain Python")
    if op not in _LOGIC:
        require_numbers(*(operands[1:] if op == "where" else operands))
    kind = Kind(extent_of(*values), boolean=op in _COMPARISONS or op in _LOGIC)
    machine = values[0].machine
    payloads = [payload_of(_off_its_lines(operand, kind.extent)) for operand in operands]
    return Value(machine, kind, machine.apply(op, kind, payloads))


def spread(machine: Machine, operand: Operand, extent: Extent) -> Value:
    """The number `operand`, repeated over `extent`."""
    require_numbers(operand)
    if isinstance(operand, Value) and operand.kind.extent == extent:
        return operand
    kind = Kind(extent)
    return Value(machine, kind, machine.apply("spread", kind, [payload_of(operand)]))


def _off_its_lines(operand: Operand, extent: Extent) -> Operand:
    """A line's value reaches the elements through memory, so a condition travels as a number."""
    if not isinstance(operand, Value) or operand.kind.extent in (TENSOR, extent):
        return operand
    if not operand.kind.boolean:
        return spread(operand.machine, operand, extent)
    one, zero = (spread(operand.machine, number, operand.kind.extent) for number in (1, 0))
    return spread(operand.machine, primitive("where", operand, one, zero), extent) != 0
