"""A batch as the back ends with tables run it."""

from __future__ import annotations

import itertools
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from fusedopt._torch import copy_each
from fusedopt.backends.tables.builder import Tables
from fusedopt.backends.tables.lowering import Kernels
from fusedopt.backends.tables.slab_builder import SlabTables
from fusedopt.lang.program import Program, Term
from fusedopt.plan import operations as ops
from fusedopt.plan.backend import LoweredBatch, Lowering
from fusedopt.plan.batch import Batch
from fusedopt.plan.status import When
from fusedopt.plan.workspace import StepContext, WorkspaceView


class TableBatch(LoweredBatch):
    """A batch's tables, and what writes a step's addresses and options into them."""

    def __init__(self, batch: Batch) -> None:
        self._name, self._key, self._places = batch.name, batch.key, batch.places
        self.tables = tables = (SlabTables if batch.key.slabbing else Tables)(batch)
        #: The words that point at a staging copy, each with that copy's offset.
        self._staged = [
            (column.start + row * column.step, view.offset)
            for (row, name), view in batch.scratch.staged.items()
            for column in tables.slot_columns[name]
        ]
        #: For each run of consecutive groups, its options in the workspace and in `Packed.words`.
        self._options: list[tuple[slice, slice]] = []
        count, numbered = len(batch.key.program.options), enumerate(tables.group_starts)
        for _, run in itertools.groupby(numbered, lambda pair: pair[1] - pair[0]):
            (number, group), *others = run
            start, size = tables.options + number * count, (1 + len(others)) * count
            source = slice(group * count, group * count + size)
            self._options.append((slice(start, start + size), source))

    def lowering(
        self,
        program: Program,
        sums: WorkspaceView,
        when: When,
        statistics: WorkspaceView | None,
        total_statistics: WorkspaceView | None,
    ) -> Lowering:
        return Kernels(self._name, self.tables, program, sums, when, statistics).of_sweeps

    def line_results(self, term: Term) -> Sequence[WorkspaceView]:
        return [self.tables.line_results(term)]

    def tensor_option_copies(self) -> Iterator[ops.Operation]:
        yield ops.Copy(f"{self._name}: options in GPU memory", self._copy_tensor_options)

    def point_at(self, addresses: Mapping[str, bytes]) -> None:
        for name in self.tables.slot_columns.keys() - {"grad"}:
            self._write_addresses(self.tables.workspace.words, name, addresses[name])

    def fill(self, step: StepContext, grad_addresses: bytes) -> None:
        _, _, address, words, _ = step.workspaces[self._key.device]
        options, own = step.options.packed(self._key).words, memoryview(words)
        for target, source in self._options:
            own[target] = options[source]
        self._write_addresses(words, "grad", grad_addresses)
        for column in self.tables.scratch_columns:
            words[column] = array("q", [address + offset for offset in words[column]])
        for index, offset in self._staged:
            words[index] = address + offset

    def _write_addresses(self, words: array[int], name: str, of_whole_step: bytes) -> None:
        addresses = array("q", of_whole_step)
        # A batch that has every parameter of the step already has them in order.
        if len(addresses) != len(self._places):
            addresses = array("q", map(addresses.__getitem__, self._places))
        for column in self.tables.slot_columns[name]:
            words[column] = addresses

    def _copy_tensor_options(self, step: StepContext) -> None:
        workspace, tensors = (
            step.workspaces[self._key.device],
            step.options.packed(self._key).tensors,
        )
        options = workspace.memory[workspace.origin // 8 + self.tables.options :].view(
            torch.float64
        )
        alike = defaultdict[object, dict[int, Tensor]](dict)
        for group, start in self.tables.group_starts.items():
            for index, value in tensors[group].items():
                alike[value.device, value.dtype][start + index] = value.reshape(())
        for values in alike.values():
            copy_each([options[index] for index in values], list(values.values()))
