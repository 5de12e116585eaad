"""Records a rule as a program of stages, in the written order and with no optimisation."""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from types import FrameType
from typing import Any

from fusedopt.lang.extents import ELEMENTS, TENSOR, Extent
from fusedopt.lang.program import Node, Program, Stage, Sweep, Term, ancestors, crossings
from fusedopt.lang.rule import TRANSFORMED, Rule, execute
from fusedopt.lang.values import SCALAR, Request, RuleError, Value, ValueType

#: Every program's options start with these, so that the gradient statistics can use the table
#: and the options of any rule.
COMMON_OPTIONS = ("grad_scale", "max_grad_norm", "maximize", "max_tensor_grad_norm")


def trace(rule: Rule, tracks_norms: bool = False) -> Program:
    """Record `rule` as a `Program`. `execute` explains `tracks_norms`.

    Equal arguments return the same object, so programs can be compared by identity. The rule is
    therefore recorded only once: pass a user's rule through `up_to_date` first.
    """
    return _trace(rule, tracks_norms)


def up_to_date(rule: Rule, ranks: Iterable[int] = range(6)) -> Rule:
    """A rule that acts as `rule` does now on parameters with these numbers of axes.

    Programs, storage formats and much else are cached under a rule. But rules compare by their
    class and fields alone, while `update` may also read class attributes, globals and closures. So
    this function records the rule afresh. If the record is not the one that the caches know, the
    result is a stand-in that compares unequal to `rule`, and so misses every cache. Equal records
    give the same result, so that optimizers still share their kernels.
    """
    variants = {rank: rule.for_rank(rank) for rank in ranks}
    digests = {v: _record(_copy_as(type(v), v), False).digest for v in set(variants.values())}
    record = rule.name, *((rank, v, v.name, digests[v]) for rank, v in variants.items())
    known = _revisions[rule]
    if record not in known:
        # A variant may have been traced without this function, or for another rule's sake.
        is_new = not known and all(trace(v).digest == digest for v, digest in digests.items())
        current = rule if is_new else _Revision().stand_in(rule)
        # If these programs were first traced at a step, the rule might have changed again by then.
        for variant in map(current.for_rank, variants):
            trace(variant)
            # A rule that cannot track norms raises again if a step asks for them.
            with contextlib.suppress(RuleError):
                trace(variant, True)
        known[record] = current
    return known[record]


#: For each rule, what `up_to_date` has returned for each of its records.
_revisions: dict[Rule, dict[Hashable, Rule]] = defaultdict(dict)


class _Revision:
    """Makes stand-ins for a rule and its variants, from new subclasses that no cache knows."""

    def __init__(self) -> None:
        self._subclasses: dict[type[Rule], type[Rule]] = {}

    def stand_in(self, rule: Rule) -> Rule:
        original = type(rule)
        if original not in self._subclasses:
            members = {
                "__module__": original.__module__,
                "name": original.name,
                "for_rank": lambda own, rank: self.stand_in(_copy_as(original, own).for_rank(rank)),
            }
            self._subclasses[original] = type(original.__name__, (original,), members)
        return _copy_as(self._subclasses[original], rule)


def _copy_as(cls: type[Rule], rule: Rule) -> Rule:
    """A copy of `rule` with the class `cls`, and without the properties that `rule` has cached."""
    copied = copy.copy(rule)
    object.__setattr__(copied, "__class__", cls)
    for name in list(vars(copied)):
        if isinstance(getattr(cls, name, None), functools.cached_property):
            del vars(copied)[name]
    return copied


@functools.cache
def _trace(rule: Rule, tracks_norms: bool) -> Program:
    return _record(rule, tracks_norms)


def _record(rule: Rule, tracks_norms: bool) -> Program:
    tracer = _Tracer(rule)
    for _ in execute(rule, tracer, tracks_norms):
        pass
    if not tracer.stages:
        raise RuleError("the rule changes nothing: assign to x.param, as in x.param -= o.lr * g")
    if len({lines.axis is None for lines in tracer.slots if lines.is_lines}) > 1:
        raise RuleError("a rule sees a tensor in one way: write ROWS and COLUMNS, or axis(...)")
    return Program(
        rule,
        tuple(tracer.names["option"]),
        tuple(tracer.names["length"]),
        {extent: tuple(slots) for extent, slots in tracer.slots.items()},
        tuple(tracer.stages),
        tuple(tracer.sweeps),
        hashlib.sha256(repr(tracer.log).encode()).hexdigest()[:12],
        tracer.reads_grad_norm,
        frozenset(tracer.scalars_read.intersection(rule.scalars)),
        frozenset(tracer.shared_options),
        trace(rule) if tracks_norms else None,
    )


class _Tracer:
    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.names: dict[str, list[Any]] = {
            "option": list(COMMON_OPTIONS),
            "given": ["step", "grad_norm", "tensor_grad_norm"],
            "scalar": [*rule.scalars, *rule.shared_scalars],
            "length": [],
        }
        self.slots: dict[Extent, list[str | None]] = defaultdict(list)
        for name, extent in rule.extents.items():
            if extent != TENSOR:
                self.slots[extent].append(name)
        self.stages: list[Stage] = []
        self.sweeps: list[Sweep] = []
        self.log: list[object] = [rule.counts_steps, self.names, list(rule.extents.items())]
        self.log += [*rule.starts_as_param, *rule.narrowable.items()]
        self.log += [(name, "fp32") for name in rule.needs_fp32]
        self.log += [(name, "shared") for name in rule.shared_scalars]
        self.shared_options = set[str]()
        self.reads_grad_norm, self.scalars_read = False, set[str]()
        self._reads: dict[tuple[str, object, int | None], Node] = {}

    def read(self, source: str, name: Any) -> Node:
        is_transformed = self.rule.transforms and (source, name) == ("slot", TRANSFORMED)
        if is_transformed and not any(sweep.transforms for sweep in self.sweeps):
            raise RuleError(
                "x.transformed has no value before the rule yields transformed(...), and keeps "
                "none from the last step: to carry a value over, assign it to declared state"
            )
        self.reads_grad_norm |= (source, name) == ("given", "grad_norm")
        if source == "scalar":
            self.scalars_read.add(name)
        source = "given" if source == "clipping" else source
        sweep = len(self.sweeps) if source in ("scalar", "slot") else None
        if (source, name, sweep) not in self._reads:
            extent = self.rule.extents[name] if source == "slot" else TENSOR
            names = self.slots[extent] if source == "slot" else self.names[source]
            if name not in names:
                names.append(name)
            label = f"{name.name}_length" if source == "length" else name
            node = self._record(source, ValueType(extent), (), sweep, label)
            node.slot = names.index(name)
            self._reads[source, name, sweep] = node
        return self._reads[source, name, sweep]

    def apply(self, op: str, value_type: ValueType, payloads: Sequence[Any]) -> Node:
        self._use(payloads)
        in_memory = any(isinstance(p, Node) and p.sweep is not None for p in payloads)
        return self._record(
            op, value_type, tuple(payloads), len(self.sweeps) if in_memory else None
        )

    def suggest_name(self, payload: Any, name: str) -> None:
        if isinstance(payload, Node) and payload.name is None:
            payload.name = name

    def end_sweep(self, stores: dict[str, Any], requests: Sequence[Request]) -> list[Node]:
        """Cut the sweep into stages: one for each kind of lines, and then the elements'."""
        roots = [*stores.values(), *(request.term for request in requests)]
        self._use(roots)
        self.log.append((list(stores), _identify(roots), [request[1:] for request in requests]))

        for name in stores.keys() & self.rule.shared_scalars:
            self._check_shared(name, stores[name])
        scalar_stores, slot_stores = {}, defaultdict[Extent, dict[int, Node]](dict)
        for name, extent in self.rule.extents.items():
            if name in stores and extent == TENSOR:
                scalar_stores[self.names["scalar"].index(name)] = stores[name]
            elif name in stores:
                slot_stores[extent][self.slots[extent].index(name)] = stores[name]
        line_inputs = self._hand_over([r for r in roots if isinstance(r, Node)], slot_stores)
        swept = {*slot_stores, *(request.over for request in requests)} or {ELEMENTS}

        terms: dict[int, Term] = {}
        for extent in (order := sorted(swept, key=lambda e: (e == ELEMENTS, e.name))):
            own = [i for i, request in enumerate(requests) if request.over == extent]
            own.sort(key=lambda i: requests[i].per != TENSOR)
            first_sum = sum(stage.sums for stage in self.stages)
            terms |= {i: self._term(requests[i], slot) for slot, i in enumerate(own, first_sum)}
            self.stages.append(
                Stage(
                    extent,
                    self.rule.counts_steps and not self.stages,
                    # The sweep's last stage stores the scalars, because the per-tensor kernels of
                    # all its stages must read their old values.
                    scalar_stores if extent == order[-1] else {},
                    slot_stores[extent],
                    tuple(terms[i] for i in own),
                    line_inputs if extent == ELEMENTS else {},
                    first_sum,
                    sum(len(stage.operands) for stage in self.stages),
                )
            )
        stages = range(len(self.stages) - len(order), len(self.stages))
        in_order = tuple(terms[i] for i in range(len(requests)))
        self.sweeps.append(Sweep(stages, in_order, self.rule.transforms and TRANSFORMED in stores))
        return [self._result(term) for term in self.sweeps[-1].terms]

    def _check_shared(self, name: str, value: Node | float) -> None:
        """Each tensor computes a shared scalar for itself, so all must have the same inputs."""
        joint = {slot for sweep in self.sweeps for slot in sweep.joint_slots}
        for node in (node for node in ancestors([value]) if not node.args):
            if node.op == "option":
                self.shared_options.add(self.names["option"][node.slot])
            elif not (
                (node.op == "scalar" and node.slot >= len(self.rule.scalars))
                or (node.op == "sum" and node.slot in joint)
                or (node.op, node.name) == ("given", "grad_norm")
            ):
                raise RuleError(
                    f"x.{name} belongs to all tensors, so it cannot depend on one tensor's step, "
                    "length, scalars or sums. Use shared scalars, and total(..., ALL_TENSORS)"
                )

    def _hand_over(
        self, roots: list[Node], stores: dict[Extent, dict[int, Node]]
    ) -> dict[Node, int]:
        """Find a slot for each per-line value that the elements read, and return those slots.

        A value that is in no slot yet gets a scratch slot, and its store is added to `stores`.
        """
        slots = {}
        for node in crossings(roots, ELEMENTS):
            lines = node.kind.extent
            if node.op == "slot" and node.slot not in stores.get(lines, ()):
                slots[node] = node.slot
            elif stored := [slot for slot, value in stores.get(lines, {}).items() if value is node]:
                slots[node] = stored[0]
            elif lines.is_lines:
                slots[node] = self._scratch(lines)
                stores[lines][slots[node]] = node
        return slots

    def _term(self, request: Request, sum_slot: int) -> Term:
        slot = sum_slot if request.per == TENSOR else self._scratch(request.per)
        return Term(request.term, request.per, request.is_peak, slot, request.is_joint)

    def _result(self, term: Term) -> Node:
        op, value_type = ("sum", SCALAR) if term.per == TENSOR else ("slot", ValueType(term.per))
        node = self._record(op, value_type, (), None)
        node.slot = term.slot
        return node

    def _scratch(self, lines: Extent) -> int:
        self.slots[lines].append(None)
        return len(self.slots[lines]) - 1

    def _record(
        self,
        op: str,
        value_type: ValueType,
        args: tuple[Any, ...],
        sweep: int | None,
        name: str | None = None,
    ) -> Node:
        self.log.append((op, value_type.extent, _identify(args), name))
        return Node(op, value_type, args, len(self.log), sweep, name=name)

    def _use(self, payloads: Sequence[Any]) -> None:
        current = (None, len(self.sweeps))
        if any(isinstance(p, Node) and p.sweep not in current for p in payloads):
            raise RuleError(
                "a value read from x does not outlive a `yield`: compute it again from x, "
                "or keep it in the state"
            )
        _borrow_local_names()


def _identify(payloads: Iterable[Node | float]) -> list[int | str]:
    return [p.order if isinstance(p, Node) else p.hex() for p in payloads]


_NAMELESS_MODULES = {f"fusedopt.lang.{name}" for name in ("values", "functions")}


def _borrow_local_names() -> None:
    """Name nodes after the rule's variables, so that generated code reads like its source."""
    frames = []
    # Start at the caller. A local variable that held this function's own frame would make a
    # reference cycle, which keeps every caller's frame alive.
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not execute.__code__:
        if frame.f_globals.get("__name__") not in _NAMELESS_MODULES:
            frames.append(frame)
        frame = frame.f_back
    for frame in reversed(frames):
        for name, value in sorted(frame.f_locals.items()):
            if isinstance(value, Value) and isinstance(value.payload, Node):
                value.payload.name = value.payload.name or name
