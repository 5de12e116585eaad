"""A traced rule: a list of stages over a graph of nodes."""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fusedopt.lang.contents import Contents
from fusedopt.lang.extents import ELEMENTS, TENSOR, Extent
from fusedopt.lang.rule import TRANSFORMED, Rule
from fusedopt.lang.values import ValueType


@dataclass(eq=False)
class Node:
    """One value in a traced rule.

    A node with `args` is the primitive `op` applied to them. A node without `args` is an input:
    `op` then names its source, such as "option" or "slot", and `slot` is its index in that source.
    """

    op: str
    kind: ValueType
    args: tuple[Node | float, ...]
    order: int
    #: The sweep that loaded the tensors or state on which this value depends; the value is valid
    #: only in that sweep. None for a value that is valid for the whole step, such as an option or a
    #: sum.
    sweep: int | None
    slot: int = 0
    name: str | None = None


def ancestors(roots: Iterable[Node | float], known: Container[Node] = ()) -> list[Node]:
    """`roots` and every node that they depend on, in the order in which the rule computed them.

    The search includes a node in `known`, but does not go on to that node's arguments.
    """
    found: set[Node] = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if isinstance(node, Node) and node not in found:
            found.add(node)
            pending.extend(() if node in known else node.args)
    return sorted(found, key=lambda node: node.order)


def crossings(roots: Iterable[Node], extent: Extent) -> list[Node]:
    """The nodes of other extents that are direct arguments of the `extent` nodes under `roots`.

    For the elements, these are the per-tensor and per-line values that a sweep must be given.
    """
    own = (node for node in ancestors(roots) if node.kind.extent == extent)
    args = (arg for node in own for arg in node.args if isinstance(arg, Node))
    return list({arg: None for arg in args if arg.kind.extent != extent})


class Slot(NamedTuple):
    """An array that a program loads or stores: `Program.slots[extent][number]`."""

    extent: Extent
    number: int


class Term(NamedTuple):
    """A value that is reduced, by a sum or a peak, to one result for each `per`."""

    node: Node
    per: Extent
    is_peak: bool
    #: The index of the result: among the program's sums if `per` is `TENSOR`, and otherwise among
    #: the slots of `per`.
    slot: int
    #: Whether the plan then replaces each tensor's sum by the total over all tensors.
    is_joint: bool = False

    @property
    def over(self) -> Extent:
        return self.node.kind.extent


@dataclass(frozen=True, eq=False)
class Stage:
    """Some work for each tensor, and then a walk over the elements or over one kind of lines.

    The walk goes by tiles if the elements read the values of lines, or are reduced over lines.
    """

    extent: Extent
    advances_step: bool
    scalar_stores: dict[int, Node | float]
    #: The value to store in each slot that the stage writes, by the slot's number.
    stores: dict[int, Node]
    #: The terms that are reduced over the whole tensor come first, and then those over lines.
    terms: tuple[Term, ...]
    #: The per-line values that the elements read, each with the number of the slot that holds it.
    line_inputs: dict[Node, int]
    #: How many sums, and how many line inputs and line terms, earlier stages have.
    first_sum: int
    first_operand: int

    @functools.cached_property
    def roots(self) -> list[Node]:
        return [*self.stores.values(), *(term.node for term in self.terms)]

    @functools.cached_property
    def coefficients(self) -> list[Node]:
        """The per-tensor values that the sweep uses. The per-tensor kernel computes them."""
        return [node for node in crossings(self.roots, self.extent) if not node.kind.varies]

    @functools.cached_property
    def sums(self) -> int:
        return sum(term.per == TENSOR for term in self.terms)

    @functools.cached_property
    def line_terms(self) -> tuple[Term, ...]:
        return self.terms[self.sums :]

    @functools.cached_property
    def operands(self) -> list[Extent]:
        """The extent of each line input, followed by that of each term over lines."""
        return [*(node.kind.extent for node in self.line_inputs), *(t.per for t in self.line_terms)]

    @functools.cached_property
    def slots_read(self) -> frozenset[Slot]:
        loads = (n for n in ancestors(self.roots, self.line_inputs) if n.op == "slot")
        own = (Slot(self.extent, n.slot) for n in loads if n.kind.extent == self.extent)
        return frozenset([*own, *self.line_slots])

    @functools.cached_property
    def slots_written(self) -> frozenset[Slot]:
        results = (Slot(term.per, term.slot) for term in self.line_terms)
        return frozenset([*(Slot(self.extent, number) for number in self.stores), *results])

    @functools.cached_property
    def line_slots(self) -> list[Slot]:
        """The slot of each line input."""
        return [Slot(node.kind.extent, number) for node, number in self.line_inputs.items()]

    @functools.cached_property
    def sums_read(self) -> frozenset[int]:
        """The sums of earlier stages that the per-tensor kernel needs."""
        nodes = ancestors([*self.coefficients, *self.scalar_stores.values()])
        return frozenset(node.slot for node in nodes if node.op == "sum")

    # The properties below are masks, with a bit for each slot, term or operand.

    @functools.cached_property
    def reads(self) -> int:
        return sum(1 << slot.number for slot in self.slots_read if slot.extent == self.extent)

    @functools.cached_property
    def writes(self) -> int:
        return sum(1 << slot for slot in self.stores)

    @functools.cached_property
    def peaks(self) -> int:
        return sum(term.is_peak << i for i, term in enumerate(self.terms))

    @functools.cached_property
    def row_operands(self) -> int:
        return sum(lines.runs_across << i for i, lines in enumerate(self.operands))


class Sweep(NamedTuple):
    """The part of a rule up to the next `yield`, or after the last. It has one or more stages."""

    #: The stages over lines come first, because the stage over elements may need their values.
    stages: range
    #: The terms, in the order in which the rule yielded them.
    terms: tuple[Term, ...]
    #: Whether the rule's `transform` follows.
    transforms: bool

    @property
    def joint_slots(self) -> list[int]:
        return [term.slot for term in self.terms if term.is_joint]


@dataclass(frozen=True, eq=False)
class Program:
    rule: Rule
    options: tuple[str, ...]
    #: The extents whose length the rule reads, through `x.length` or `mean`.
    lengths: tuple[Extent, ...]
    #: What each extent's sweeps load and store: "param", "grad", state, or None for scratch.
    slots: Mapping[Extent, tuple[str | None, ...]]
    stages: tuple[Stage, ...]
    sweeps: tuple[Sweep, ...]
    #: A hash of the whole trace. It tells apart rules that compare equal but have changed.
    digest: str
    #: Whether the rule itself reads `x.grad_norm`, so that a step needs it even without clipping.
    reads_grad_norm: bool
    #: The scalars whose value from an earlier step the rule reads.
    scalars_read: frozenset[str]
    #: The options from which the shared scalars are computed, and which all groups must share.
    shared_options: frozenset[str]
    #: If this program also sums the squares of the new weights and of their change, the same
    #: program without those sums.
    untracked: Program | None

    @property
    def tracks_norms(self) -> bool:
        return self.untracked is not None

    @property
    def name(self) -> str:
        return "_".join([self.rule.variant_name, *["with_norms"] * self.tracks_norms])

    @property
    def scalars(self) -> tuple[str, ...]:
        """The float64 numbers in each tensor's row of the tables: its own, then the shared."""
        return (*self.rule.scalars, *self.rule.shared_scalars)

    @functools.cached_property
    def joins_tensors(self) -> bool:
        """Whether the rule has a sum over all tensors, or a shared scalar."""
        return bool(self.rule.shared_scalars) or any(sweep.joint_slots for sweep in self.sweeps)

    @functools.cached_property
    def first_norm(self) -> int:
        """The index, among the program's sums, of the first of the two that `tracks_norms` adds."""
        stage = self.stages[self.shared_stages]
        return stage.first_sum + stage.sums - 2

    @functools.cached_property
    def shared_stages(self) -> int:
        """How many stages come before those two sums, and so use the kernels of `untracked`."""
        if not self.untracked:
            return 0
        writers = (i for i, s in enumerate(self.stages) if s.extent == ELEMENTS and s.writes & 1)
        return next(writers, len(self.stages) - 1)

    @functools.cached_property
    def lines(self) -> list[Extent]:
        return [extent for extent in self.slots if extent != ELEMENTS]

    def is_state(self, slot: Slot) -> bool:
        """Whether `slot` outlives the step. Scratch slots do not, and are written only once."""
        return self.slots[slot.extent][slot.number] is not None

    @functools.cached_property
    def writes_param(self) -> bool:
        return any(stage.extent == ELEMENTS and stage.writes & 1 for stage in self.stages)

    @functools.cached_property
    def fp32_slots(self) -> int:
        """A bit for each slot of the elements that stays in fp32 under every `state_dtype`."""
        slots = enumerate(self.slots[ELEMENTS])
        return sum(1 << slot for slot, name in slots if name in self.rule.always_fp32)

    @property
    def transforms(self) -> bool:
        return self.rule.transforms

    @property
    def bf16_scratch(self) -> int:
        """A bit for the slot of the elements that `transform` works on, if there is one."""
        return 1 << self.slots[ELEMENTS].index(TRANSFORMED) if self.transforms else 0

    def slots_holding(self, contents: Contents) -> int:
        """A bit for each slot of the elements that holds `contents`, and so can take eight bits."""
        held = map(self.rule.narrowable.get, map(str, self.slots[ELEMENTS]))
        return sum(1 << slot for slot, own in enumerate(held) if own is contents)

    @functools.cached_property
    def has_terms(self) -> bool:
        """Whether the rule combines elements, as a norm does."""
        return any(sweep.terms or sweep.transforms for sweep in self.sweeps)

    @functools.cached_property
    def sum_count(self) -> int:
        return sum(stage.sums for stage in self.stages)

    @functools.cached_property
    def stage_ids(self) -> list[str]:
        shared = self.untracked.stage_ids[: self.shared_stages] if self.untracked else []
        own = range(len(shared), len(self.stages))
        return [*shared, *(f"{self.name}_{i}_{self.digest}" for i in own)]
