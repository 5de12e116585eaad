"""Puts a program's kernels in order. For slabs, it joins as many stages as it can in a pass."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from fusedopt.backends.tables.kernels import Elementwise, PerTensor, Reduce, StageKernel
from fusedopt.backends.tables.passes import Pass, UnfitError, compile_pass
from fusedopt.distributed.dtensors import Sharding
from fusedopt.lang.extents import TENSOR
from fusedopt.lang.program import Program, Slot, Stage
from fusedopt.plan.slabs import Slabbing


class Work(NamedTuple):
    #: `Reduce` stands for all the reductions of the stage.
    kernel: type[StageKernel]
    stage: int


#: For each of a program's sweeps, the work to launch at that point. A slab pass that joins several
#: sweeps is listed where it ends.
Schedule = tuple[tuple[Work | Pass, ...], ...]


def choose_slabbing(
    program: Program, whole_shape: Sequence[int], sharding: Sharding | None
) -> Slabbing | None:
    """How to walk a tensor in slabs, or None if it must be walked in tiles.

    The choice goes by the whole shape, and not the shard's, so that all ranks choose alike. A
    tensor stays in tiles if its shards cut through the local lines, or if the rule keeps more
    values alive than a pass has buffers for.
    """
    slabbing = Slabbing.of(whole_shape, program.lines)
    return slabbing if slabbing and _fits(program, slabbing, sharding) else None


@functools.lru_cache(256)
def _fits(program: Program, slabbing: Slabbing, sharding: Sharding | None) -> bool:
    local = (t for stage in program.stages for t in stage.terms if slabbing.is_local(t.per))
    if sharding and any(map(sharding.holders, local)):
        return False
    try:
        schedule(program, slabbing, reduced_sweeps(program, sharding))
    except UnfitError:
        return False
    return True


def reduced_sweeps(program: Program, sharding: Sharding | None) -> tuple[bool, ...]:
    """For each sweep, whether an all-reduce or a sum over all tensors follows it."""
    return tuple(
        bool(sweep.joint_slots or (sharding and any(map(sharding.holders, sweep.terms))))
        for sweep in program.sweeps
    )


def runs_on_slabs(stage: Stage, slabbing: Slabbing | None) -> bool:
    return bool(slabbing and (stage.operands or slabbing.is_local(stage.extent)))


@functools.cache
def schedule(program: Program, slabbing: Slabbing | None, reduced: tuple[bool, ...]) -> Schedule:
    """Order the work of `program`. `reduced` is the result of `reduced_sweeps`.

    No pass continues beyond such a sweep, because what follows it needs its finished sums.
    """
    scheduler, result = _Scheduler(program, slabbing), []
    for sweep, is_reduced in zip(program.sweeps, reduced, strict=True):
        for index in sweep.stages:
            scheduler.add(index)
        if is_reduced or sweep is program.sweeps[-1]:
            scheduler.end_pass()
        result.append(tuple(scheduler.launched))
        scheduler.launched.clear()
    return tuple(result)


class _Scheduler:
    """Takes the stages in order, and gathers those that run on slabs into passes.

    A per-tensor kernel is launched at once, and so before the pass that is being gathered. The
    sweep of a stage that does not run on slabs is held back until that pass has ended.
    """

    def __init__(self, program: Program, slabbing: Slabbing | None) -> None:
        self.launched: list[Work | Pass] = []
        self._program, self._slabbing = program, slabbing
        self._in_pass: list[int] = []
        self._waiting: list[int] = []

    def add(self, index: int) -> None:
        stage = self._program.stages[index]
        joins = runs_on_slabs(stage, self._slabbing)
        if self._needs_pending_sum(stage) or (joins and self._cannot_join(stage)):
            self.end_pass()
        if stage.advances_step or stage.coefficients or stage.scalar_stores:
            self.launched.append(Work(PerTensor, index))
        (self._in_pass if joins else self._waiting).append(index)
        if not self._in_pass:
            self.end_pass()

    def end_pass(self) -> None:
        if self._slabbing:
            code = compile_pass(self._program, self._slabbing, self._in_pass)
            self.launched += [code] if code.body else []
        self.launched += [Work(Reduce, index) for index in self._in_pass]
        for index in self._waiting:
            self.launched += [Work(Elementwise, index), Work(Reduce, index)]
        self._in_pass, self._waiting = [], []

    def _stages(self, indices: list[int]) -> list[Stage]:
        return [self._program.stages[index] for index in indices]

    def _needs_pending_sum(self, stage: Stage) -> bool:
        pending = self._stages(self._in_pass + self._waiting)
        sums = {term.slot for each in pending for term in each.terms if term.per == TENSOR}
        return bool(sums & stage.sums_read)

    def _cannot_join(self, stage: Stage) -> bool:
        """Whether `stage` needs a sum of the current pass, or conflicts with a held-back stage."""
        assert self._slabbing
        terms = (term for each in self._stages(self._in_pass) for term in each.line_terms)
        folded = {Slot(t.per, t.slot) for t in terms if not self._slabbing.is_local(t.per)}
        return bool(folded & stage.slots_read) or any(
            each.slots_written & (stage.slots_read | stage.slots_written)
            or each.slots_read & stage.slots_written
            for each in self._stages(self._waiting)
        )
