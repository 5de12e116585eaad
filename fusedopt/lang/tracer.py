"""Records a rule as a program of stages, in the written order and with no optimisation."""

from __future__ import annotations

import functools
import hashlib
import sys
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from fusedopt.lang.rule import Rule, execute
from fusedopt.lang.values import Kind, RuleError, Value

#: Every program's options start with these, so that the survey can share a rule's table.
COMMON_OPTIONS = ("grad_scale", "max_grad_norm", "maximize")


@dataclass(eq=False)
class Node:
    """A primitive applied to `args`; or, with no `args`, a read of number `slot` of source `op`."""

    op: str
    kind: Kind
    args: tuple[Node | float, ...]
    order: int
    #: The sweep whose memory this value depends on; None if it holds for the whole step.
    sweep: int | None
    slot: int = 0
    name: str | None = None


def ancestors(roots: Iterable[Node | float], known: Container[Node] = ()) -> list[Node]:
    """`roots` and all they are computed from, in the written order, not looking behind `known`."""
    found: set[Node] = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if isinstance(node, Node) and node not in found:
            found.add(node)
            pending.extend(() if node in known else node.args)
    return sorted(found, key=lambda node: node.order)


@dataclass(frozen=True, eq=False)
class Stage:
    """A finish, which runs once a tensor, and the sweep over the elements that follows it.

    Elements are numbered: the parameter, the gradient, then the rule's state.
    """

    advances_step: bool
    scalar_stores: dict[int, Node | float]
    element_stores: dict[int, Node]
    terms: tuple[Node, ...]
    #: Where the sums of `terms` stand among the program's sums.
    first_sum: int

    @functools.cached_property
    def _element_nodes(self) -> list[Node]:
        nodes = ancestors([*self.element_stores.values(), *self.terms])
        return [node for node in nodes if node.kind.per_element]

    @functools.cached_property
    def coefficients(self) -> list[Node]:
        """What the finish hands to the sweep: each per-tensor value that meets an element."""
        args = (arg for node in self._element_nodes for arg in node.args)
        return list({a: None for a in args if isinstance(a, Node) and not a.kind.per_element})

    @functools.cached_property
    def reads(self) -> int:
        """A bit for each element that the sweep loads."""
        return sum(1 << node.slot for node in self._element_nodes if node.op == "element")

    @property
    def writes(self) -> int:
        """A bit for each element that the sweep stores."""
        return sum(1 << slot for slot in self.element_stores)


@dataclass(frozen=True, eq=False)
class Program:
    rule: Rule
    options: tuple[str, ...]
    stages: tuple[Stage, ...]
    sum_count: int
    #: Of the whole trace. Compiled kernels carry it, so that a stale build is never run.
    digest: str

    @functools.cached_property
    def stage_ids(self) -> list[str]:
        return [f"{self.rule.variant_name}_{i}_{self.digest}" for i in range(len(self.stages))]


@functools.cache
def trace(rule: Rule) -> Program:
    tracer = _Tracer(rule)
    execute(rule, tracer)
    digest = hashlib.sha256(repr(tracer.log).encode()).hexdigest()[:12]
    return Program(
        rule, tuple(tracer.slots["option"]), tuple(tracer.stages), tracer.sum_count, digest
    )


class _Tracer:
    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.slots = {
            "option": list(COMMON_OPTIONS),
            "given": ["step", "grad_norm"],
            "scalar": list(rule.scalars),
            "element": ["param", "grad", *rule.state],
        }
        self.stages: list[Stage] = []
        self.sum_count = 0
        self.log: list[object] = [rule.counts_steps, self.slots]
        self._reads: dict[tuple[str, str, int | None], Node] = {}

    def read(self, source: str, name: str) -> Node:
        sweep = len(self.stages) if source in ("scalar", "element") else None
        if (source, name, sweep) not in self._reads:
            if name not in self.slots[source]:
                self.slots[source].append(name)
            node = self._record(source, Kind(source == "element"), (), sweep, name)
            node.slot = self.slots[source].index(name)
            self._reads[source, name, sweep] = node
        return self._reads[source, name, sweep]

    def apply(self, op: str, kind: Kind, payloads: Sequence[Any]) -> Node:
        self._use(payloads)
        in_memory = any(isinstance(p, Node) and p.sweep is not None for p in payloads)
        return self._record(op, kind, tuple(payloads), len(self.stages) if in_memory else None)

    def suggest_name(self, payload: Any, name: str) -> None:
        if isinstance(payload, Node) and payload.name is None:
            payload.name = name

    def end_sweep(self, stores: dict[str, Any], terms: Sequence[Any]) -> list[Node]:
        self._use([*stores.values(), *terms])
        self.log.append((list(stores), _identify([*stores.values(), *terms])))

        def stores_to(source: str) -> dict[int, Any]:
            return {i: stores[name] for i, name in enumerate(self.slots[source]) if name in stores}

        advances_step = self.rule.counts_steps and not self.stages
        self.stages.append(
            Stage(
                advances_step, stores_to("scalar"), stores_to("element"), (*terms,), self.sum_count
            )
        )
        sums = [self._record("sum", Kind(False), (), None) for _ in terms]
        for node in sums:
            node.slot, node.name = self.sum_count, f"sum{self.sum_count}"
            self.sum_count += 1
        return sums

    def _record(
        self, op: str, kind: Kind, args: tuple[Any, ...], sweep: int | None, name: str | None = None
    ) -> Node:
        self.log.append((op, _identify(args), name))
        return Node(op, kind, args, len(self.log), sweep, name=name)

    def _use(self, payloads: Sequence[Any]) -> None:
        if any(isinstance(p, Node) and p.sweep not in (None, len(self.stages)) for p in payloads):
            raise RuleError(
                "a value read from x does not outlive a `yield`: compute it again from x, "
                "or keep it in the state"
            )
        _borrow_local_names()


def _identify(payloads: Iterable[Node | float]) -> list[int | str]:
    return [p.order if isinstance(p, Node) else p.hex() for p in payloads]


def _borrow_local_names() -> None:
    """Name nodes after the rule's variables, so that generated code reads like its source."""
    frames = []
    # Not this function's own frame: holding it would make a cycle that keeps every caller alive.
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not execute.__code__:
        if frame.f_globals["__name__"] not in ("fusedopt.lang.values", "fusedopt.lang.functions"):
            frames.append(frame)
        frame = frame.f_back
    for frame in reversed(frames):
        for name, value in sorted(frame.f_locals.items()):
            if isinstance(value, Value) and isinstance(value.payload, Node):
                value.payload.name = value.payload.name or name
