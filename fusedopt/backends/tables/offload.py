"""Runs a batch whose state or gradients are in the host's memory, one window after another.

A **window** is as many of the batch's tensors as share a buffer of the ring. It has tables of its
own, which point into that buffer, so the kernels know nothing of offloading. A tensor that is too
large is a window by itself, and each kernel that walks its elements is launched once for each
**piece** of it. Every sum keeps its order, because each piece is a range of whole chunks or tiles.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from fusedopt._torch import local
from fusedopt.backends.tables.batch import TableBatch
from fusedopt.backends.tables.builder import TILES
from fusedopt.backends.tables.kernels import Elementwise, SlabPass
from fusedopt.backends.tables.layout import Column
from fusedopt.lang.extents import ELEMENTS, Blocks, Extent
from fusedopt.lang.program import Program, Term
from fusedopt.plan import operations as ops
from fusedopt.plan.backend import LoweredBatch, Lowering
from fusedopt.plan.batch import Batch
from fusedopt.plan.params import BatchKey
from fusedopt.plan.tiles import CHUNK, TILE_ROWS, Matrices
from fusedopt.plan.workspace import StepContext, WorkspaceView
from fusedopt.state import blocks
from fusedopt.state.offload import ring

#: Each tensor starts at a multiple of this in its buffer, so that kernels can use wide accesses.
_ALIGNMENT = 256


class _Placed(NamedTuple):
    """Some bytes of the offloaded tensor `name` of the parameter in `row`, placed in a buffer."""

    row: int
    name: str
    start: int
    size: int
    offset: int


class _Load(NamedTuple):
    """What a buffer holds during one visit."""

    buffer: int
    placed: list[_Placed]


class _Piece(NamedTuple):
    load: _Load
    #: Its chunks or tiles, by their numbers within the tensor.
    chunks: range
    #: The index of the first word of its own copy of the tensor's row.
    table: int


class OffloadedBatch(LoweredBatch):
    def __init__(self, batch: Batch) -> None:
        self._ring = ring.ring_of(batch.key.device)
        self._windows = [_Window(batch.part(rows), self._ring) for rows in _divide(batch)]
        self._buffers = self._ring.reserve(max(window.buffer_bytes for window in self._windows))

    def lowering(self, *arguments: Any) -> Lowering:
        each = [(window, window.tables.lowering(*arguments)) for window in self._windows]
        return lambda sweeps: [
            op for window, own in each for op in window.visits(list(own(sweeps)))
        ]

    def line_results(self, term: Term) -> Sequence[WorkspaceView]:
        return [view for window in self._windows for view in window.tables.line_results(term)]

    def tensor_option_copies(self) -> Iterable[ops.Operation]:
        return (op for window in self._windows for op in window.tables.tensor_option_copies())

    def point_at(self, addresses: Mapping[str, bytes]) -> None:
        for window in self._windows:
            window.tables.point_at(addresses)

    def fill(self, step: StepContext, grad_addresses: bytes) -> None:
        # The step keeps this memory, even if another thread makes the ring grow.
        step.carried.setdefault(self._ring, self._buffers.rows)
        for window in self._windows:
            window.fill(step, grad_addresses)


class _Window:
    def __init__(self, batch: Batch, own_ring: ring.Ring) -> None:
        self._batch, self._key, self._ring = batch, batch.key, own_ring
        self.tables = TableBatch(batch)
        numels = [math.prod(info.shard.shape) for info in batch.infos]
        #: For a tensor that is cut, its pieces in the table of elements and in that of tiles.
        self._pieces: dict[Extent, list[_Piece]] = {}
        # One pass over slabs covers several stages and their sums, and so cannot be cut.
        if _bytes_of(self._key, numels[0]) > ring.LARGEST_WHOLE and not self._key.slabbing:
            labels = [label for label in (ELEMENTS, TILES) if label in self.tables.tables.by_label]
            self._pieces = {label: list(self._cut(label)) for label in labels}
            loads = [piece.load for pieces in self._pieces.values() for piece in pieces]
        else:
            self._whole = self._load(enumerate(map(range, numels)))
            loads = [self._whole]
        self.buffer_bytes = max(load.placed[-1].offset + load.placed[-1].size for load in loads)

    def _load(self, elements: Iterable[tuple[int, range]]) -> _Load:
        """Place these elements of each row's offloaded tensors in the ring's next buffer."""
        placed, offset = [], 0
        for (row, own), name in itertools.product(elements, self._key.offloaded):
            start, end = (_bytes_before(self._key, name, each) for each in (own.start, own.stop))
            placed.append(_Placed(row, name, start, end - start, offset))
            offset += _aligned(end - start)
        return _Load(self._ring.next_buffer(), placed)

    def _cut(self, label: Extent) -> Iterator[_Piece]:
        """Cut the window's one tensor between chunks, or else between bands of tiles."""
        shape, table = self._batch.infos[0].shard.shape, self.tables.tables.by_label[label]
        starts: Sequence[int] = range(0, numel := math.prod(shape), CHUNK)
        length, chunks = CHUNK, 1
        if label == TILES:
            stacked, rows, columns = matrices = Matrices.of(shape, self._key.program.lines[0])
            tops = itertools.product(range(stacked), range(0, rows, TILE_ROWS))
            starts = [(matrix * rows + top) * columns for matrix, top in tops]
            length, chunks = min(rows, TILE_ROWS) * columns, matrices.tiles_across
        count = max(1, ring.WINDOW_BYTES // _bytes_of(self._key, length))
        for first in range(0, len(starts), count):
            end = min(first + count, len(starts))
            elements = range(starts[first], starts[end] if end < len(starts) else numel)
            own_table = self._batch.workspace.append(bytes(8 * table.width))
            yield _Piece(
                self._load([(0, elements)]), range(first * chunks, end * chunks), own_table
            )

    def fill(self, step: StepContext, grad_addresses: bytes) -> None:
        """Point the tables at the ring, where `point_at` has left the host's addresses."""
        self.tables.fill(step, grad_addresses)
        words, tables = step.workspaces[self._key.device].words, self.tables.tables
        rows = step.carried[self._ring]

        def addresses(load: _Load) -> Iterator[tuple[int, int]]:
            """The index of each word to set, and the address that the tensor's start would have."""
            buffer = rows.data_ptr() + load.buffer * rows.shape[1]
            for row, name, start, _, offset in load.placed:
                for column in tables.slot_columns[name]:
                    yield column.start + row * column.step, buffer + offset - start

        if not self._pieces:
            for index, address in addresses(self._whole):
                words[index] = address
        for label, pieces in self._pieces.items():
            source, _, width, _, _ = tables.by_label[label]
            for load, chunks, table in pieces:
                words[table : table + width] = words[source : source + width]
                # A launch numbers its chunks from 0, so this makes it begin within the tensor.
                words[table + Column.FIRST_CHUNK] = -chunks.start
                for index, address in addresses(load):
                    if source <= index < source + width:
                        words[table + index - source] = address

    def visits(self, kernels: Sequence[Any]) -> Iterator[ops.Operation]:
        """The operations that run `kernels`, each while its tensors are in the ring."""
        if not self._pieces:
            yield from self._visit(self._whole, kernels)
            return
        for kernel in kernels:
            if isinstance(kernel, Elementwise) and _used_by([kernel], self._key)[0]:
                yield from self._piece_by_piece(kernel)
            else:
                yield kernel

    def _piece_by_piece(self, kernel: Elementwise) -> Iterator[ops.Operation]:
        stage, args, device = kernel.program.stages[kernel.stage], kernel.args, self._key.device
        pieces = self._pieces[TILES if stage.operands else ELEMENTS]
        # A launch spaces its rows of partial sums by its own number of chunks. So each piece leaves
        # them in scratch memory, from where they are copied to their place.
        whole = WorkspaceView(device, args.partials, torch.float32, (stage.sums, args.chunks))
        scratch = self._batch.workspace.reserve(4 * stage.sums * len(pieces[0].chunks))
        for load, chunks, table in pieces:
            own = args._replace(table=8 * table, chunks=len(chunks), partials=scratch)
            yield from self._visit(load, [dataclasses.replace(kernel, args=own)])
            if stage.sums:
                partials = whole._replace(offset=scratch, shape=(stage.sums, len(chunks)))
                yield ops.Copy(
                    "a piece's partial sums", partial(_copy_partials, partials, whole, chunks)
                )

    def _visit(self, load: _Load, kernels: Sequence[Any]) -> Iterator[ops.Operation]:
        used, written = _used_by(kernels, self._key)
        # Whatever is downloaded must be uploaded too, because a skipped step writes nothing.
        up, down = (
            [p for p in load.placed if p.size and p.name in names] for names in (used, written)
        )
        if not up:
            yield from kernels
            return
        launch = self._key.backend.bind(self._key.device, kernels)
        what = (
            f"{self._batch.name}: {sum(p.size for p in up):,} bytes up, {len(kernels)} kernel(s) "
            f"of {kernels[0].program.name}, {sum(p.size for p in down):,} bytes down"
        )
        yield ops.Visit(what, partial(self._run, load.buffer, up, launch, down))

    def _run(
        self,
        buffer: int,
        up: list[_Placed],
        launch: Callable[[StepContext], None],
        down: list[_Placed],
        step: StepContext,
    ) -> None:
        def move(placed: _Placed) -> ring.Move:
            place = self._batch.places[placed.row]
            tensor = step.grads[place] if placed.name == "grad" else step.states[place][placed.name]
            return ring.Move(local(tensor), placed.start, placed.size, placed.offset)

        uploads, downloads = list(map(move, up)), list(map(move, down))
        self._ring.visit(
            step.carried[self._ring], buffer, uploads, partial(launch, step), downloads
        )


def _divide(batch: Batch) -> Iterator[range]:
    """The rows of each window."""
    first, size = 0, 0
    for row, info in enumerate(batch.infos):
        own = _bytes_of(batch.key, math.prod(info.shard.shape))
        if row > first and size + own > ring.WINDOW_BYTES:
            yield range(first, row)
            first, size = row, 0
        size += own
    yield range(first, len(batch.infos))


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def _bytes_before(key: BatchKey, name: str, element: int) -> int:
    """The bytes of the tensor `name` that belong to the first `element` real numbers."""
    own = key.format.tensors[name]
    if isinstance(own.extent, Blocks):
        return -(-element // own.extent.size)
    return element * own.numbers.dtype.to_real().itemsize


def _bytes_of(key: BatchKey, numel: int) -> int:
    """The room in a buffer for all that is offloaded of this many elements."""
    return sum(_aligned(_bytes_before(key, name, numel)) for name in key.offloaded)


def _used_by(kernels: Iterable[Any], key: BatchKey) -> tuple[set[str], set[str]]:
    """The offloaded tensors that these kernels read or write, and those that they write."""
    used, written = set[str](), set[str]()
    for kernel in kernels:
        numbers = [kernel.stage] if isinstance(kernel, Elementwise) else []
        for number in kernel.code.stages if isinstance(kernel, SlabPass) else numbers:
            if (stage := kernel.program.stages[number]).extent == ELEMENTS:
                used.update(_names_of(stage.reads | stage.writes, kernel.program, key))
                written.update(_names_of(stage.writes, kernel.program, key))
    return used.intersection(key.offloaded), written.intersection(key.offloaded)


def _names_of(slots: int, program: Program, key: BatchKey) -> Iterator[str]:
    """The tensors behind a mask of the program's slots."""
    for number, name in enumerate(map(str, program.slots[ELEMENTS])):
        if slots >> number & 1:
            yield from blocks.keys_of(name) if name in key.format.eight_bit else [name]
            if name == "param" and key.format.master_key:
                yield key.format.master_key


def _copy_partials(
    own: WorkspaceView, whole: WorkspaceView, chunks: range, step: StepContext
) -> None:
    whole.view(step)[:, chunks.start : chunks.stop].copy_(own.view(step))
