"""Compiles some stages of a program into a pass: the instructions that run on each slab.

Instructions work on a few buffers of `SLAB` floats, which stay in shared memory or in the CPU's
cache. Of the values of local lines, only state is written to memory. So if a pass needs a temporary
value that an earlier pass computed, it runs the stage that computes it again.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusedopt.backends.tables.layout import SLAB_BUFFERS, Opcode, Per
from fusedopt.lang.extents import ELEMENTS, TENSOR, Extent
from fusedopt.lang.program import Program, Slot, Term
from fusedopt.plan.slabs import Slabbing


class UnfitError(Exception):
    """A program cannot run in slabs, and must be walked in tiles."""


class Instruction(NamedTuple):
    opcode: Opcode
    #: What the values in its buffers belong to: each element, each row of the slab, and so on.
    per: Per
    #: The buffers that the instruction reads and writes. Before `_allocate` has run, these are
    #: instead the numbers of values, each of which is written exactly once.
    sources: tuple[int, ...]
    targets: tuple[int, ...]
    #: For `RUN`, the index of the stage. For an access to memory, the slot, or the term whose
    #: partial results are stored.
    operand: int | Slot | Term | None = None
    is_peak: bool = False


class Pass(NamedTuple):
    #: The instructions that run on every slab.
    body: tuple[Instruction, ...]
    #: The instructions that complete the sums of per-line values. They run after the last slab of
    #: each chunk of lines.
    tail: tuple[Instruction, ...]

    @property
    def stages(self) -> list[int]:
        return [each.operand for each in self.body if isinstance(each.operand, int)]

    @property
    def buffers(self) -> int:
        return 1 + max((buffer for each in self.body for buffer in each.targets), default=0)

    @property
    def summed_lines(self) -> Per:
        """The lines whose sums the tail completes. Without a tail, the value has no meaning."""
        return next((each.per for each in self.body if each.opcode is Opcode.ACCUMULATE), Per.ROW)


def compile_pass(program: Program, slabbing: Slabbing, stages: Sequence[int]) -> Pass:
    """Compile `stages` into one pass. Raises `UnfitError` if they cannot run in slabs.

    Instructions whose results are neither stored nor used are dropped, so the body may be empty.
    """
    writer = _Writer(program, slabbing)
    for index in stages:
        writer.append(index)
    return _allocate(Pass(_without_unused(program, writer.body), tuple(writer.tail)))


class _Writer:
    def __init__(self, program: Program, slabbing: Slabbing) -> None:
        self.body: list[Instruction] = []
        self.tail: list[Instruction] = []
        self._program, self._slabbing = program, slabbing
        self._numbers = itertools.count()
        #: The current value of each local slot that this pass has loaded or computed.
        self._values: dict[Slot, int] = {}

    def append(self, index: int) -> None:
        stored, terms = self._run(index, index)
        for slot, value in stored.items():
            self._values[slot] = value
            if self._program.is_state(slot):
                self.body.append(Instruction(Opcode.STORE, _per(slot.extent), (value,), (), slot))
        for term, value in terms.items():
            if term.per == TENSOR:
                self._sum(term, value)
            elif not self._slabbing.is_local(term.per):
                self._reduce_and_store(self.body, term, value, _per(term.per))

    def _run(self, index: int, now: int) -> tuple[dict[Slot, int], dict[Term, int]]:
        """Emit stage `index`, and return the values of the line slots it writes and of its terms.

        `now` is the stage that is being compiled. It is later than `index` if a value is
        recomputed.
        """
        stage, stored = self._program.stages[index], []
        if stage.extent == ELEMENTS:
            sources = [self._spread(slot, now) for slot in stage.line_slots]
        else:
            sources = [self._value(slot, now) for slot in sorted(stage.slots_read)]
            stored = [Slot(stage.extent, slot) for slot in sorted(stage.stores)]
        slots = {slot: next(self._numbers) for slot in stored}
        terms = {term: next(self._numbers) for term in stage.terms}
        targets = (*slots.values(), *terms.values())
        self.body.append(Instruction(Opcode.RUN, _per(stage.extent), (*sources,), targets, index))
        for term in (term for term in terms if self._slabbing.is_local(term.per)):
            result = self._reduce(self.body, term, terms[term], _per(term.per))
            self._values[Slot(term.per, term.slot)] = result
        return slots, terms

    def _value(self, slot: Slot, now: int) -> int:
        """The value of a local slot. On first use, state is loaded and scratch is recomputed."""
        if slot not in self._values and self._program.is_state(slot):
            self._values[slot] = self._emit(Opcode.LOAD, _per(slot.extent), (), slot)
        elif slot not in self._values:
            stages = self._program.stages
            source = next(i for i, stage in enumerate(stages) if slot in stage.slots_written)
            rewrites = stages[source].extent == ELEMENTS and stages[source].stores
            since = {slot for stage in stages[source:now] for slot in stage.slots_written}
            if rewrites or since & stages[source].slots_read:
                raise UnfitError(f"stage {source} cannot run again, since its inputs have changed")
            stored, _ = self._run(source, now)
            self._values |= {s: v for s, v in stored.items() if not self._program.is_state(s)}
        return self._values[slot]

    def _spread(self, slot: Slot, now: int) -> int:
        """Emit the instruction that gives each element the value of its line in `slot`."""
        if not self._slabbing.is_local(slot.extent):
            return self._emit(Opcode.GATHER, Per.ELEMENT, (), slot)
        return self._emit(Opcode.SPREAD, _per(slot.extent), (self._value(slot, now),))

    def _sum(self, term: Term, value: int) -> None:
        """Emit the partial results of a sum over the tensor, in the order of docs/numerics.md."""
        if self._slabbing is Slabbing.STACK:
            self._reduce_and_store(self.body, term, value, Per.SLAB)
        elif term.over == ELEMENTS:
            columns = self._reduce(self.body, term, value, Per.COLUMN)
            self._reduce_and_store(self.body, term, columns, Per.TILE)
        else:
            lanes = self._emit(Opcode.ACCUMULATE, _per(term.over), (value,), None, term.is_peak)
            self._reduce_and_store(self.tail, term, lanes, Per.CHUNK)

    def _emit(
        self,
        opcode: Opcode,
        per: Per,
        sources: tuple[int, ...],
        slot: Slot | None = None,
        is_peak: bool = False,
    ) -> int:
        result = next(self._numbers)
        self.body.append(Instruction(opcode, per, sources, (result,), slot, is_peak))
        return result

    def _reduce(self, code: list[Instruction], term: Term, value: int, per: Per) -> int:
        result = next(self._numbers)
        code.append(Instruction(Opcode.REDUCE, per, (value,), (result,), None, term.is_peak))
        return result

    def _reduce_and_store(self, code: list[Instruction], term: Term, value: int, per: Per) -> None:
        partials = self._reduce(code, term, value, per)
        code.append(Instruction(Opcode.STORE, per, (partials,), (), term))


def _per(extent: Extent) -> Per:
    return Per.ELEMENT if extent == ELEMENTS else Per.ROW if extent.runs_across else Per.COLUMN


def _without_unused(program: Program, body: list[Instruction]) -> tuple[Instruction, ...]:
    kept, used = [], set[int]()
    for each in reversed(body):
        has_effect = each.opcode in (Opcode.STORE, Opcode.ACCUMULATE)
        if isinstance(each.operand, int) and each.per is Per.ELEMENT:
            has_effect = bool(program.stages[each.operand].stores)
        if has_effect or used.intersection(each.targets):
            kept.append(each)
            used.update(each.sources)
    return tuple(reversed(kept))


def _allocate(code: Pass) -> Pass:
    """Give each value a buffer. Raises `UnfitError` if `SLAB_BUFFERS` are too few.

    A result reuses the buffer of a source that no later instruction reads. The back ends rely on
    that, because their `REDUCE` works only in place. The running totals of an `ACCUMULATE` get a
    buffer of their own, which must survive from slab to slab.
    """
    listed = [*code.body, *code.tail]
    last_use = {value: i for i, each in enumerate(listed) for value in each.sources}
    lanes = [each.targets[0] for each in listed if each.opcode is Opcode.ACCUMULATE]
    buffers = {value: buffer for buffer, value in enumerate(lanes)}
    free = list(reversed(range(len(lanes), SLAB_BUFFERS)))

    def allocated() -> Iterator[Instruction]:
        for i, each in enumerate(listed):
            free.extend(buffers[value] for value in each.sources if last_use[value] == i)
            for value in (value for value in each.targets if value not in buffers):
                if not free:
                    raise UnfitError(f"a pass needs more than {SLAB_BUFFERS} buffers")
                buffers[value] = free.pop()
            free.extend(buffers[value] for value in each.targets if value not in last_use)
            sources, targets = (tuple(buffers[v] for v in c) for c in (each.sources, each.targets))
            yield each._replace(sources=sources, targets=targets)

    result = tuple(allocated())
    return Pass(result[: len(code.body)], result[len(code.body) :])
