"""The tensor table that the three engines work from, and the order of their launches.

The table is a run of 64-bit words, described in csrc/core/table.h: a row for each tensor, a
blank verdict, then the options of each group.
"""

from __future__ import annotations

from abc import abstractmethod
from array import array
from enum import IntEnum
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fusedopt.backends.formats import MASTER_KEYS, Encoding, Format
from fusedopt.backends.interface import (
    CHUNK,
    Backend,
    Batch,
    Job,
    Operands,
    UnavailableError,
    Verdict,
)
from fusedopt.lang.survey import Survey
from fusedopt.lang.tracer import Program, trace


class Column(IntEnum):
    NUMEL = 0
    FIRST_CHUNK = 1
    OPTIONS = 2
    POSITION = 3
    ROUNDING_SEED = 4
    STEP = 5
    MASTER = 6
    PARAM = 7
    GRAD = 8
    #: The rule's per-element state, then its scalars.
    STATE = 9


class Frame(NamedTuple):
    """The arguments of every kernel."""

    table: Tensor
    rows: int
    width: int
    chunks: int
    format: Format
    coefficients: Tensor
    partials: Tensor
    sums: Tensor | None = None
    verdict: Verdict | None = None


class Kernels(Protocol):
    """An engine's kernels, bound to a frame."""

    def finish(self, program: Program, stage: int) -> None:
        """For each tensor, compute the stage's coefficients and scalars."""

    def sweep(self, program: Program, stage: int) -> None:
        """For each chunk, update the elements and leave a partial sum of each term."""

    def fold(self, first_sum: int, count: int) -> None:
        """For each tensor, add up its chunks' partial sums."""


class TableBackend(Backend):
    """A back end whose kernels serve a whole table with each launch."""

    def __init__(self) -> None:
        self._templates: WeakKeyDictionary[Batch, _Template] = WeakKeyDictionary()

    @abstractmethod
    def upload(self, words: array[int], device: torch.device) -> Tensor:
        """`words` as an int64 tensor on `device`, without waiting for the device."""

    @abstractmethod
    def bind(self, frame: Frame) -> Kernels: ...

    def check(self, batch: Batch) -> None:
        if batch.format.param is Encoding.FP64:
            raise UnavailableError("its kernels do not compute in float64")

    def prepare(self, batch: Batch, operands: Operands) -> Job:
        if batch not in self._templates:
            self._templates[batch] = _Template(batch, operands)
        template = self._templates[batch]
        table = self.upload(template.words(operands), batch.device)
        template.copy_tensor_options(operands, table)
        coefficients, partials = (
            torch.empty(size, dtype=torch.float32, device=batch.device)
            for size in template.scratch_sizes
        )
        shape = (template.rows, template.width, template.chunks)
        return _TableJob(self, Frame(table, *shape, batch.format, coefficients, partials))


class _TableJob(NamedTuple):
    backend: TableBackend
    frame: Frame

    def run(self, program: Program, sums: Tensor | None, verdict: Verdict | None) -> None:
        kernels = self.backend.bind(self.frame._replace(sums=sums, verdict=verdict))
        for index, stage in enumerate(program.stages):
            kernels.finish(program, index)
            if self.frame.chunks:
                kernels.sweep(program, index)
            if stage.terms:
                kernels.fold(stage.first_sum, len(stage.terms))


class _Template:
    """The part of a batch's table that is the same on every step."""

    def __init__(self, batch: Batch, operands: Operands) -> None:
        program = batch.program
        state_keys = (*program.rule.state, *program.rule.scalars)
        master_key = MASTER_KEYS.get(batch.format.master)
        self.rows = len(batch.members)
        self.width = Column.STATE + len(state_keys)
        self.chunks = 0
        self._option_offsets = {
            group: self.rows * self.width + 1 + i * len(program.options)
            for i, group in enumerate(operands.options)
        }
        self._moving_rows = batch.moving_rows
        self._words = array("q")
        for member, param, state in zip(
            batch.members, operands.params, operands.states, strict=True
        ):
            # In the order of `Column`.
            self._words.fromlist(
                [
                    member.numel,
                    self.chunks,
                    self._option_offsets[member.group],
                    member.position,
                    member.rounding_seed,
                    state["step"].data_ptr(),
                    state[master_key].data_ptr() if master_key else 0,
                    param.data_ptr(),
                    0,
                    *[state[key].data_ptr() for key in state_keys],
                ]
            )
            self.chunks += -(-member.numel // CHUNK)

        stages = (*program.stages, *trace(Survey()).stages)
        self.scratch_sizes = (
            self.rows * max(len(stage.coefficients) for stage in stages),
            self.chunks * max(len(stage.terms) for stage in stages),
        )

    def words(self, operands: Operands) -> array[int]:
        words = self._words[:]
        for row in self._moving_rows:
            words[row * self.width + Column.PARAM] = operands.params[row].data_ptr()
        words[Column.GRAD :: self.width] = array("q", map(Tensor.data_ptr, operands.grads))
        words.append(0)
        for group in self._option_offsets:
            numbers = [0.0 if isinstance(v, Tensor) else v for v in operands.options[group]]
            words.frombytes(array("d", numbers).tobytes())
        return words

    def copy_tensor_options(self, operands: Operands, table: Tensor) -> None:
        for group, offset in self._option_offsets.items():
            for slot, value in enumerate(operands.options[group], offset):
                if isinstance(value, Tensor):
                    table.view(torch.float64)[slot].copy_(value.reshape(()))


def as_tensor(words: array[int]) -> Tensor:
    """A CPU tensor over the memory of `words`."""
    return torch.frombuffer(words, dtype=torch.int64)
