"""Rules, what they see, and how one is run on a machine."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Generator
from typing import Any, ClassVar, TypeVar

from fusedopt.lang.functions import Reduction, where
from fusedopt.lang.values import (
    ELEMENT,
    SCALAR,
    Machine,
    Operand,
    RuleError,
    Value,
    is_per_element,
    payload_of,
    require_numbers,
    spread,
)

Sweeps = Generator[tuple[Reduction, ...], tuple[Value, ...], None]
AnyRule = TypeVar("AnyRule", bound="Rule")


@dataclasses.dataclass(frozen=True)
class Rule:
    """An optimizer's mathematics, for one parameter.

    A rule knows nothing of dtypes, master weights or devices. Its dataclass fields are the
    switches that change which state exists; each setting of them is compiled on its own. Every
    other option is read at run time.
    """

    name: ClassVar[str]
    #: Names of the per-tensor state, beside `step`. It starts at zero.
    scalars: ClassVar[tuple[str, ...]] = ()
    counts_steps: ClassVar[bool] = True

    @property
    def state(self) -> tuple[str, ...]:
        """Names of the per-element state. It starts at zero."""
        return ()

    def update(self, x: Parameter, o: Options) -> Sweeps | None:
        """Take one step, by assigning to `x.param` and to the state.

        To sum over the tensor, yield `norm(...)` or `total(...)`. That ends a sweep over the
        elements: what was assigned is stored, and the code after the `yield` reads it anew.
        """
        raise NotImplementedError

    def clip(self, grad_norm: Value, o: Options) -> Value:
        """The factor that brings the norm of all gradients within `o.max_grad_norm`."""
        padded_norm = grad_norm + 1e-6
        return where(padded_norm <= o.max_grad_norm, 1, o.max_grad_norm / padded_norm)

    def grad_factor(self, x: Parameter, o: Options) -> Value:
        """What turns a stored gradient into `x.grad`: unscale, clip and sign in one product."""
        clip = where(o.max_grad_norm, self.clip(x.grad_norm, o), 1)
        return where(o.maximize, -clip, clip) / o.grad_scale

    @property
    def variant_name(self) -> str:
        switched_on = [name for name, on in dataclasses.asdict(self).items() if on]
        return "_".join([self.name, *switched_on])

    @classmethod
    def variants(cls: type[AnyRule]) -> list[AnyRule]:
        settings = itertools.product((False, True), repeat=len(dataclasses.fields(cls)))
        return [cls(*setting) for setting in settings]


class Options:
    """The hyperparameters of the parameter's group, as per-tensor values."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def __getattr__(self, name: str) -> Value:
        return Value(self._machine, SCALAR, self._machine.read("option", name))


class Parameter:
    """One parameter, as a rule sees it.

    Per element: `param`, `grad` and the rule's `state`. Per tensor: `step` (1 on the first),
    `grad_norm` (of all gradients, before clipping) and the rule's `scalars`.
    """

    _rule: Rule
    _machine: Machine
    _current: dict[str, Value]
    _stores: dict[str, Any]

    def __init__(self, rule: Rule, machine: Machine) -> None:
        vars(self).update(_rule=rule, _machine=machine, _current={}, _stores={})

    def __getattr__(self, name: str) -> Value:
        if name not in self._current:
            self._current[name] = self._read(name)
        return self._current[name]

    def __setattr__(self, name: str, value: Operand) -> None:
        if name == "param" or name in self._rule.state:
            value = spread(self._machine, value)
        elif name not in self._rule.scalars:
            raise RuleError(f"x.{name} cannot be assigned: only x.param and declared state can")
        elif is_per_element(value):
            raise RuleError(f"x.{name} holds one number a tensor: yield a total or a norm first")
        require_numbers(value)
        self._stores[name] = payload_of(value)
        self._machine.suggest_name(self._stores[name], f"new_{name}")
        kind = ELEMENT if is_per_element(value) else SCALAR
        self._current[name] = Value(self._machine, kind, self._stores[name])

    def _read(self, name: str) -> Value:
        machine = self._machine
        if name == "grad":
            grad_factor = self._rule.grad_factor(self, Options(machine))
            scaled = Value(machine, ELEMENT, machine.read("element", name)) * grad_factor
            machine.suggest_name(scaled.payload, "scaled_grad")
            return scaled
        if name == "param" or name in self._rule.state:
            return Value(machine, ELEMENT, machine.read("element", name))
        if name in self._rule.scalars:
            return Value(machine, SCALAR, machine.read("scalar", name))
        if name in ("step", "grad_norm"):
            return Value(machine, SCALAR, machine.read("given", name))
        raise RuleError(f"x.{name} is not among the state that {self._rule.name} declares")

    def _end_sweep(self, reductions: tuple[Reduction, ...]) -> tuple[Value, ...]:
        sums = self._machine.end_sweep(dict(self._stores), [r.term.payload for r in reductions])
        self._current.clear()
        self._stores.clear()
        return tuple(
            reduction.result(Value(self._machine, SCALAR, summed))
            for reduction, summed in zip(reductions, sums, strict=True)
        )


def execute(rule: Rule, machine: Machine) -> None:
    """Run `rule` for one parameter."""
    x = Parameter(rule, machine)
    if (sweeps := rule.update(x, Options(machine))) is not None:
        try:
            reductions = next(sweeps)
            while True:
                reductions = sweeps.send(x._end_sweep(reductions))
        except StopIteration:
            pass
    if x._stores:
        x._end_sweep(())
