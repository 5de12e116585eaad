"""The Triton kernel for slabs: the twin of csrc/core/slab.h.

A buffer is a tensor of SLAB floats. passes.py prints each pass as calls of the functions here.
"""

import triton
import triton.language as tl

from fusedopt.backends.tables import layout
from fusedopt.backends.triton.apply import (
    FIRST_CHUNK,
    NUMEL,
    floats_at,
    open_tensor,
    pointer,
    row_of_chunk,
    skip_flag,
    visit,
)
from fusedopt.backends.triton.kernels import CHUNK, LANES, kernel
from fusedopt.backends.triton.reduce import across, combine
from fusedopt.plan import tiles as order

SLAB = tl.constexpr(order.SLAB)
PER_ELEMENT = tl.constexpr(layout.Per.ELEMENT.value)
PER_ROW = tl.constexpr(layout.Per.ROW.value)
PER_COLUMN = tl.constexpr(layout.Per.COLUMN.value)
PER_TILE = tl.constexpr(layout.Per.TILE.value)
PER_SLAB = tl.constexpr(layout.Per.SLAB.value)


@triton.jit
def span(slab, PER: tl.constexpr):
    """Return the start and length of this slab's part of an array with one value for each PER."""
    row, height, width, tiles, number, run = slab
    size = tiles * height * width
    elements = tl.minimum(size, tl.load(row + NUMEL) - number * size).to(tl.int32)
    used_tiles = tl.cdiv(elements, height * width)
    if PER == PER_ELEMENT:
        first, count = number * size, elements
    elif PER == PER_ROW:
        first, count = number * tiles * height, tl.cdiv(elements, width)
    elif PER == PER_COLUMN:
        first, count = number * tiles * width, tl.minimum(used_tiles * width, elements)
    elif PER == PER_TILE:
        first, count = number * tiles, used_tiles
    else:
        first, count = number if PER == PER_SLAB else number // run, tl.full((), 1, tl.int32)
    return first, count


@triton.jit
def pick(values, index):
    """Return `values[index]`. An index outside the buffer wraps, and callers ignore that lane."""
    return tl.gather(values, index & (SLAB - 1), 0)


@triton.jit
def load(slab, PER: tl.constexpr, COLUMN: tl.constexpr):
    first, count = span(slab, PER)
    i = tl.arange(0, SLAB)
    return tl.load(floats_at(slab[0], COLUMN) + first + i, i < count, other=0)


@triton.jit
def store(slab, PER: tl.constexpr, values, COLUMN: tl.constexpr):
    first, count = span(slab, PER)
    i = tl.arange(0, SLAB)
    tl.store(floats_at(slab[0], COLUMN) + first + i, values, i < count)


@triton.jit
def gather(slab, COLUMN: tl.constexpr):
    record = slab[0] + COLUMN
    size, inner = tl.load(record + 1).to(tl.int32), tl.load(record + 2).to(tl.int32)
    return tl.load(floats_at(record, 0) + tl.arange(0, SLAB) // inner % size)


@triton.jit
def spread(slab, PER: tl.constexpr, values):
    height, width, i = slab[1], slab[2], tl.arange(0, SLAB)
    return pick(values, i // width if PER == PER_ROW else i // (height * width) * width + i % width)


@triton.jit
def reduce(slab, PER: tl.constexpr, values, IS_PEAK: tl.constexpr):
    height, width, i = slab[1], slab[2], tl.arange(0, SLAB)
    if PER == PER_COLUMN:
        top = i + i // width * (height - 1) * width
        totals = pick(values, top)
        for y in range(1, height):
            totals = combine(IS_PEAK, totals, pick(values, top + y * width))
    elif PER == PER_ROW or PER == PER_TILE:  # noqa: SIM109
        totals = values
        while width > 1:
            pairs = (width + 1) // 2
            x = i % pairs * 2
            left = i // pairs * width + x
            right = tl.where(x + 1 < width, pick(totals, left + 1), 0)
            totals, width = combine(IS_PEAK, pick(totals, left), right), pairs
    else:
        totals = tl.broadcast_to(across(IS_PEAK, values), (SLAB,))
    return totals


@triton.jit
def accumulate(slab, PER: tl.constexpr, lanes, values, IS_PEAK: tl.constexpr):
    first, count = span(slab, PER)
    offset = tl.arange(0, SLAB) - (first % LANES).to(tl.int32)
    own = tl.where((offset >= 0) & (offset < count), pick(values, offset), 0)
    return combine(IS_PEAK, lanes, own)


@triton.jit
def as_buffers(values, inside):
    """Turn terms into buffers, with zeros outside the slab and +0 in place of -0.

    The reference starts every sum from +0, so even a line of one element never sums to -0.
    """
    buffers = ()
    for i in tl.static_range(len(values)):
        buffers = buffers + (tl.where(inside & (values[i] != 0), values[i], 0),)
    return buffers


@triton.jit
def run_on_elements(
    slab,
    coefficients,
    lines,
    COEFFICIENTS: tl.constexpr,
    ELEMENTWISE: tl.constexpr,
    READS: tl.constexpr,
    WRITES: tl.constexpr,
    ENCODINGS: tl.constexpr,
    MASTER_KIND: tl.constexpr,
):
    """Run a stage on the slab's elements, which it loads and stores. Return the stage's terms."""
    first, count = span(slab, PER_ELEMENT)
    i = tl.arange(0, SLAB)
    tensor, _ = open_tensor(slab[0], 0, coefficients, 0, ENCODINGS, COEFFICIENTS)
    terms = visit(
        tensor, first, i, i < count, lines, ELEMENTWISE, READS, WRITES, ENCODINGS, MASTER_KIND
    )
    # The next stage may give these elements to other threads, which must see the stores.
    tl.debug_barrier()
    return as_buffers(terms, i < count)


@triton.jit
def run_on_lines(
    slab,
    PER: tl.constexpr,
    coefficients,
    slots,
    COEFFICIENTS: tl.constexpr,
    ELEMENTWISE: tl.constexpr,
    WRITES: tl.constexpr,
):
    """Run a stage on the values of local lines. Return the slots it writes, and then its terms."""
    k, written = (), ()
    for i in tl.static_range(COEFFICIENTS):
        k = k + (tl.load(coefficients + i),)
    slots, terms = ELEMENTWISE(k, slots, ())
    for i in tl.static_range(len(slots)):
        if WRITES >> i & 1:
            written = written + (tl.broadcast_to(slots[i], (SLAB,)),)
    _, count = span(slab, PER)
    tl.debug_barrier()
    return written + as_buffers(terms, tl.arange(0, SLAB) < count)


@kernel
def slab_pass(
    workspace: tl.int64,
    status: tl.int64,
    table_offset: tl.int64,
    rows: tl.int32,
    width: tl.int32,
    coefficients_offset: tl.int64,
    BODY: tl.constexpr,
    TAIL: tl.constexpr,
    SHAPE_COLUMN: tl.constexpr,
    LINE_SUMS: tl.constexpr,
    SUMMED_LINES: tl.constexpr,
    ENCODINGS: tl.constexpr,
    MASTER_KIND: tl.constexpr,
):
    """Run a pass, with one program for each slab.

    If the pass sums the values of lines, the program for the first slab of each chunk of lines
    processes all the chunk's slabs in order, and the other programs return at once.
    """
    if tl.load(skip_flag(status)) != 0:
        return
    table = pointer(workspace + table_offset, tl.int64)
    row_number = row_of_chunk(table, rows, width, tl.program_id(0).to(tl.int64))
    row = table + row_number * width
    first = tl.program_id(0).to(tl.int64) - tl.load(row + FIRST_CHUNK)
    tile_height = tl.load(row + SHAPE_COLUMN).to(tl.int32)
    tile_width = tl.load(row + SHAPE_COLUMN + 1).to(tl.int32)
    tiles = tl.load(row + SHAPE_COLUMN + 2).to(tl.int32)
    run = tl.full((), 1, tl.int32)
    if LINE_SUMS > 0:
        run = CHUNK // (tiles * (tile_height if SUMMED_LINES == PER_ROW else tile_width))
    if first % run != 0:
        return

    coefficients = pointer(workspace + coefficients_offset, tl.float32)
    lanes = ()
    for _ in tl.static_range(LINE_SUMS):
        lanes = lanes + (tl.full((SLAB,), 0, tl.float32),)
    end = tl.minimum(first + run, tl.cdiv(tl.load(row + NUMEL), tiles * tile_height * tile_width))
    number = first
    while number < end:
        slab = (row, tile_height, tile_width, tiles, number, run)
        lanes = BODY(slab, lanes, coefficients, rows, row_number, ENCODINGS, MASTER_KIND)
        number += 1
    TAIL((row, tile_height, tile_width, tiles, first, run), lanes)
