"""Values and the exact primitives on them.

A value is either per tensor (float64) or per element (float32). Arithmetic among per-tensor
values stays in float64; the result is rounded once, where it meets an element.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, Protocol


class RuleError(TypeError):
    """A rule did something that no kernel can do."""


class Kind(NamedTuple):
    per_element: bool
    boolean: bool = False


SCALAR = Kind(per_element=False)
ELEMENT = Kind(per_element=True)

_COMPARISONS = {"lt", "le", "eq", "ne"}
_LOGIC = {"and", "or", "not"}


class Machine(Protocol):
    """Gives the primitives a meaning: the reference computes them, the tracer records them.

    A payload is whatever the machine keeps for a value. Constants arrive as Python floats.
    """

    def read(self, source: str, name: str) -> Any:
        """The payload of an "option", "given", "scalar" or "element" in the current sweep."""

    def apply(self, op: str, kind: Kind, payloads: Sequence[Any]) -> Any:
        """The payload of a primitive's result."""

    def suggest_name(self, payload: Any, name: str) -> None:
        """For the reader of generated code."""

    def end_sweep(self, stores: dict[str, Any], terms: Sequence[Any]) -> Sequence[Any]:
        """Write `stores` to memory and return the sum of each term over the tensor."""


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

    def __bool__(self) -> NoReturn:
        raise RuleError(
            "a rule cannot branch on a value: write where(condition, a, b) for `if`, "
            "and &, | and ~ for `and`, `or` and `not`"
        )


Operand = Value | float


def condition(value: Value) -> Value:
    """`value` as a condition. Switches travel as numbers, so any non-zero number is true."""
    return value if value.kind.boolean else value != 0


def is_per_element(operand: Operand) -> bool:
    return isinstance(operand, Value) and operand.kind.per_element


def payload_of(operand: Operand) -> Any:
    if isinstance(operand, Value):
        return operand.payload
    if isinstance(operand, int | float):
        return float(operand)
    raise RuleError(f"a rule computes with its own values and numbers, not {type(operand)}")


def require_numbers(*operands: Operand) -> None:
    if any(isinstance(operand, Value) and operand.kind.boolean for operand in operands):
        raise RuleError("a condition is not a number: write where(condition, 1, 0)")


def primitive(op: str, *operands: Operand) -> Value:
    values = [operand for operand in operands if isinstance(operand, Value)]
    if not values:
        raise RuleError(f"{op} of constants alone: compute it in plain Python")
    if op not in _LOGIC:
        require_numbers(*(operands[1:] if op == "where" else operands))
    kind = Kind(any(map(is_per_element, values)), boolean=op in _COMPARISONS or op in _LOGIC)
    machine = values[0].machine
    return Value(machine, kind, machine.apply(op, kind, [payload_of(o) for o in operands]))


def spread(machine: Machine, operand: Operand) -> Value:
    """`operand` as a per-element value."""
    require_numbers(operand)
    if isinstance(operand, Value) and operand.kind.per_element:
        return operand
    return Value(machine, ELEMENT, machine.apply("spread", ELEMENT, [payload_of(operand)]))
