"""Values and the exact primitives on them.

Per-tensor values are float64, and per-element and per-line values are float32. A per-tensor value
is rounded to float32 once, at the point where it is combined with one of the others.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol

from fusedopt.lang.extents import ELEMENTS, TENSOR, Extent


class RuleError(TypeError):
    """A rule did something that cannot be compiled. The message says what to write instead."""


class ValueType(NamedTuple):
    """The type of a value: what it varies over, and whether it is a condition or a number."""

    extent: Extent
    boolean: bool = False

    @property
    def varies(self) -> bool:
        return self.extent != TENSOR


SCALAR = ValueType(TENSOR)

_COMPARISONS = {"lt", "le", "eq", "ne"}
_LOGIC = {"and", "or", "not"}


class Request(NamedTuple):
    """Asks a machine to reduce the payload `term`, which varies `over` one extent, to `per`."""

    term: Any
    over: Extent
    per: Extent
    is_peak: bool
    is_joint: bool


class Machine(Protocol):
    """Gives the primitives a meaning: the reference computes them, the tracer records them.

    A payload is whatever the machine keeps for a value. Constants arrive as Python floats.
    """

    def read(self, source: str, name: Any) -> Any:
        """The payload of an "option", "given", "length", "scalar" or "slot" in this sweep.

        The source "clipping" reads the same norms as "given", but only for the built-in clipping.
        Such a read does not make every step compute the gradients' norm.
        """

    def apply(self, op: str, value_type: ValueType, payloads: Sequence[Any]) -> Any:
        """The payload of a primitive's result."""

    def suggest_name(self, payload: Any, name: str) -> None:
        """Offer a name for the variable that holds `payload` in generated code."""

    def end_sweep(self, stores: dict[str, Any], requests: Sequence[Request]) -> Sequence[Any]:
        """Write `stores` to memory, and return a payload for each request."""


def _refusal(advice: str) -> Any:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise RuleError(advice)

    return refuse


class Value:
    """A symbolic number or condition in a rule, such as `x.grad`, `o.lr` or `x.step == 1`.

    Numbers support `+ - * /`, `abs` and comparisons, with each other and with Python numbers.
    Conditions support `&`, `|` and `~`, and `where` selects by them. A value is no tensor and has
    no truth value, so torch's functions, indexing, `**` and `if` all raise `RuleError`.

    A per-tensor value is computed once for each tensor, in float64. Per-element and per-line values
    are computed in float32. Operations run in the written order, and none are fused.
    """

    __slots__ = ("kind", "machine", "payload")

    def __init__(self, machine: Machine, kind: ValueType, payload: Any) -> None:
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
        "a value has no items. The option `betas` arrives as o.beta1, o.beta2 and so on. A rule "
        "sees one element at a time: to combine elements, yield total, mean, norm or peak"
    )
    _foreign = _refusal(
        "a rule's values are neither numbers nor tensors: use + - * /, abs, and the functions of "
        "fusedopt.lang, such as sqrt(v), sign(v), and minimum(maximum(v, low), high) to clamp"
    )
    __float__ = __int__ = __index__ = __array__ = _foreign
    #: With this, a NumPy number on the left of an operator leaves the operation to this class.
    __array_priority__ = 1000
    __torch_function__: Any = classmethod(_foreign)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._foreign()


Operand = Value | float


@dataclass(frozen=True, eq=False)
class Reduction:
    """What `total`, `mean`, `norm` and `peak` return. It has no value until a rule yields it.

    The `yield` reduces `term`, applies the function `result` to it, and returns that value.
    """

    term: Value
    per: Extent
    is_peak: bool = False
    result: Callable[[Value], Value] = lambda reduced: reduced
    #: Whether the sums of all tensors are then added up, and each tensor gets that total.
    is_joint: bool = False

    refuse = _refusal(
        "total, mean, norm and peak have no value until you yield them: write "
        "size = yield norm(x.grad), and then compute with size"
    )
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = refuse
    __truediv__ = __rtruediv__ = __neg__ = __abs__ = __lt__ = __le__ = __gt__ = __ge__ = refuse
    __bool__ = __float__ = refuse


@dataclass(frozen=True, eq=False)
class Transform:
    """What `transformed` returns. Yielding it gives `value` after `Rule.transform` has run."""

    value: Value


def condition(value: Value) -> Value:
    """`value` as a condition. Switches travel as numbers, so any non-zero number is true."""
    return value if value.kind.boolean else value != 0


def extent_of(*operands: Operand) -> Extent:
    """What a result of `operands` varies over. Rows combined with columns give the elements."""
    extents = {operand.kind.extent for operand in operands if isinstance(operand, Value)} - {TENSOR}
    return ELEMENTS if len(extents) > 1 else next(iter(extents), TENSOR)


def payload_of(operand: Operand) -> Any:
    if isinstance(operand, Value):
        return operand.payload
    if isinstance(operand, int | float):
        return float(operand)
    if isinstance(operand, Reduction):
        operand.refuse()
    if isinstance(operand, Transform):
        raise RuleError(
            "transformed has no value until you yield it: write u = yield transformed(g)"
        )
    raise RuleError(f"a rule computes with its own values and numbers, not {type(operand)}")


def require_numbers(*operands: Operand) -> None:
    if any(isinstance(operand, Value) and operand.kind.boolean for operand in operands):
        raise RuleError("a condition is not a number: write where(condition, 1, 0)")


def primitive(op: str, *operands: Operand) -> Value:
    values = [operand for operand in operands if isinstance(operand, Value)]
    if not values:
        # If an operand is not a number either, `payload_of` raises a more helpful error.
        for operand in operands:
            payload_of(operand)
        raise RuleError(f"{op} of constants alone: compute it in plain Python")
    if op not in _LOGIC:
        require_numbers(*(operands[1:] if op == "where" else operands))
    value_type = ValueType(extent_of(*values), boolean=op in _COMPARISONS or op in _LOGIC)
    machine = values[0].machine
    payloads = [payload_of(_off_its_lines(operand, value_type.extent)) for operand in operands]
    return Value(machine, value_type, machine.apply(op, value_type, payloads))


def spread(machine: Machine, operand: Operand, extent: Extent) -> Value:
    """The number `operand`, repeated over `extent`."""
    require_numbers(operand)
    if isinstance(operand, Value) and operand.kind.extent == extent:
        return operand
    value_type = ValueType(extent)
    return Value(machine, value_type, machine.apply("spread", value_type, [payload_of(operand)]))


def _off_its_lines(operand: Operand, extent: Extent) -> Operand:
    """Broadcast a per-line `operand` to `extent`. Other operands are returned as they are.

    A line's value reaches the elements through an fp32 array in memory, so a condition is stored as
    0 or 1, and tested again on the other side.
    """
    if not isinstance(operand, Value) or operand.kind.extent in (TENSOR, extent):
        return operand
    if not operand.kind.boolean:
        return spread(operand.machine, operand, extent)
    one, zero = (spread(operand.machine, number, operand.kind.extent) for number in (1, 0))
    return spread(operand.machine, primitive("where", operand, one, zero), extent) != 0
