"""The Triton kernels for rules that use rows, columns or axes: the twin of csrc/core/tile.h."""

import triton
import triton.language as tl

from fusedopt.backends.tables import layout
from fusedopt.backends.triton.apply import (
    FIRST_CHUNK,
    NUMEL,
    PARAM,
    consecutive,
    floats_at,
    open_tensor,
    pointer,
    row_of_chunk,
    skip_flag,
    visit,
)
from fusedopt.backends.triton.kernels import CHUNK, THREADS, kernel
from fusedopt.backends.triton.reduce import LOADS_AT_ONCE, across, add_loaded, combine
from fusedopt.plan import tiles as order

TILE_ROWS = tl.constexpr(order.TILE_ROWS)
TILE_COLUMNS = tl.constexpr(order.TILE_COLUMNS)
LINES_WORDS = tl.constexpr(layout.LINES_WORDS)
# csrc/cuda/tuning.cuh gives the reason for these two.
LONG_LINE, FEW_LINES = tl.constexpr(512), tl.constexpr(64)
#: The partial results of one long line that a program loads at once. With more, Triton 3.8 spills.
LONG_LINE_BLOCK = tl.constexpr(1024)


@triton.jit
def walk_down(
    tensor,
    place,
    operands,
    partials,
    chunks,
    ELEMENTWISE: tl.constexpr,
    READS: tl.constexpr,
    WRITES: tl.constexpr,
    SUMS: tl.constexpr,
    TERMS: tl.constexpr,
    PEAKS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROW_OPERANDS: tl.constexpr,
    ENCODINGS: tl.constexpr,
    BLOCK: tl.constexpr,
    MASTER_KIND: tl.constexpr,
    WHOLE: tl.constexpr,
):
    rows, columns, matrix, top, left, band, stripe = place
    column = left + tl.arange(0, TILE_COLUMNS)
    inside = None if WHOLE else column < columns
    offsets = consecutive(TILE_COLUMNS, BLOCK)
    mask = None if WHOLE else left + offsets < columns
    ROW_TERMS: tl.constexpr = ROW_OPERANDS >> INPUTS << SUMS

    # A row input is kept as its address, and read row by row. A column input is loaded once.
    inputs, outputs, totals = (), (), ()
    for i in tl.static_range(INPUTS):
        operand = operands + i * LINES_WORDS
        size, inner = tl.load(operand + 1), tl.load(operand + 2)
        values = floats_at(operand, 0) + matrix * size
        inputs = inputs + (
            values if ROW_OPERANDS >> i & 1 else tl.load(values + column // inner % size),
        )
    for i in tl.static_range(TERMS):
        totals = totals + (tl.full((TILE_COLUMNS,), 0, tl.float32),)
        if i >= SUMS:
            outputs = outputs + (floats_at(operands, (INPUTS + i - SUMS) * LINES_WORDS),)

    y = top
    while y < tl.minimum(top + TILE_ROWS, rows):
        start = (matrix * rows + y) * columns + left
        if WHOLE:
            start = tl.multiple_of(start, 8)
        lines = ()
        for i in tl.static_range(INPUTS):
            line = tl.load(inputs[i] + y) if ROW_OPERANDS >> i & 1 else inputs[i]
            lines = lines + (tl.reshape(tl.broadcast_to(line, (TILE_COLUMNS,)), offsets.shape),)
        terms = visit(
            tensor, start, offsets, mask, lines, ELEMENTWISE, READS, WRITES, ENCODINGS, MASTER_KIND
        )
        new_totals = ()
        for i in tl.static_range(TERMS):
            term = tl.reshape(terms[i], (TILE_COLUMNS,))
            if ROW_TERMS >> i & 1:
                tl.store(outputs[i - SUMS] + stripe * rows + y, across(PEAKS >> i & 1, term))
            new_totals = new_totals + (combine(PEAKS >> i & 1, totals[i], term),)
        totals = new_totals
        y += 1

    for i in tl.static_range(TERMS):
        if i < SUMS:
            tl.store(partials + i * chunks.to(tl.int64), across(PEAKS >> i & 1, totals[i]))
        elif not ROW_TERMS >> i & 1:
            tl.store(outputs[i - SUMS] + band * columns + column, totals[i], inside)


@kernel
def elementwise_in_tiles(
    workspace: tl.int64,
    status: tl.int64,
    table_offset: tl.int64,
    rows: tl.int32,
    width: tl.int32,
    chunks: tl.int32,
    coefficients_offset: tl.int64,
    partials_offset: tl.int64,
    ELEMENTWISE: tl.constexpr,
    READS: tl.constexpr,
    WRITES: tl.constexpr,
    COEFFICIENTS: tl.constexpr,
    SUMS: tl.constexpr,
    PEAKS: tl.constexpr,
    ENCODINGS: tl.constexpr,
    BLOCK: tl.constexpr,
    MASTER_KIND: tl.constexpr,
    TERMS: tl.constexpr,
    INPUTS: tl.constexpr,
    FIRST_OPERAND: tl.constexpr,
    ROW_OPERANDS: tl.constexpr,
):
    """One program for each tile."""
    if tl.load(skip_flag(status)) != 0:
        return
    table = pointer(workspace + table_offset, tl.int64)
    coefficients = pointer(workspace + coefficients_offset, tl.float32)
    partials = pointer(workspace + partials_offset, tl.float32)
    number = tl.program_id(0).to(tl.int64)
    row_number = row_of_chunk(table, rows, width, number)
    row = table + row_number * width
    own_coefficients = coefficients + row_number * COEFFICIENTS
    tensor, aligned = open_tensor(
        row, width, own_coefficients, READS | WRITES, ENCODINGS, COEFFICIENTS
    )

    shape = row + PARAM + len(ENCODINGS)
    height, columns = tl.load(shape), tl.load(shape + 1)
    down, tiles_across = tl.cdiv(height, TILE_ROWS), tl.cdiv(columns, TILE_COLUMNS)
    own_number = number - tl.load(row + FIRST_CHUNK)
    band, x = own_number // tiles_across, own_number % tiles_across
    matrix, left = band // down, x * TILE_COLUMNS
    place = (
        height,
        columns,
        matrix,
        band % down * TILE_ROWS,
        left,
        band,
        matrix * tiles_across + x,
    )

    whole = aligned & (columns % 8 == 0) & (left + TILE_COLUMNS <= columns)
    for WHOLE in tl.static_range(2):
        if whole.to(tl.int32) == WHOLE:
            walk_down(
                tensor,
                place,
                shape + 2 + FIRST_OPERAND * LINES_WORDS,
                partials + number,
                chunks,
                ELEMENTWISE,
                READS,
                WRITES,
                SUMS,
                TERMS,
                PEAKS,
                INPUTS,
                ROW_OPERANDS,
                ENCODINGS,
                BLOCK,
                MASTER_KIND,
                WHOLE,
            )


@triton.jit
def first_partial(lines, line):
    values, size, inner, outer = lines
    return values + (line // size * outer * size + line % size) * inner


@triton.jit
def in_sequence(IS_PEAK: tl.constexpr, lines, line):
    """Fold each line in `line`, by adding its partial results in sequence in float64."""
    _, size, inner, outer = lines
    first = first_partial(lines, line)
    result = tl.full(line.shape, 0, tl.float64)
    for run in range(inner):
        for start in range(0, outer, LOADS_AT_ONCE):
            index = tl.full(line.shape, 0, tl.int64) + start
            result = add_loaded(IS_PEAK, result, first + run, size * inner, index, 1, outer)
    return result.to(tl.float32)


@triton.jit
def folded_long_line(IS_PEAK: tl.constexpr, lines, line):
    """Fold one line with a whole program, and give the same bits as `in_sequence`.

    `folded_long_line` in csrc/cuda/reduce.cuh explains the margin.
    """
    _, size, inner, outer = lines
    first = first_partial(lines, line)
    totals = tl.full((LONG_LINE_BLOCK,), 0, tl.float64)
    magnitudes = totals
    for run in range(inner):
        for start in range(0, outer, LONG_LINE_BLOCK):
            index = start + tl.arange(0, LONG_LINE_BLOCK)
            partials = tl.load(first + run + index * size * inner, index < outer, other=0)
            totals = combine(IS_PEAK, totals, partials.to(tl.float64))
            magnitudes += tl.abs(partials.to(tl.float64))
    if IS_PEAK:
        result = across(True, totals).to(tl.float32)
    else:
        total, margin = tl.sum(totals), tl.sum(magnitudes) * (inner * outer).to(tl.float64) * 2**-51
        result = (total + margin).to(tl.float32)
        if not (total - margin).to(tl.float32) == result:  # noqa: SIM201
            result = in_sequence(False, lines, line)
    return result


@kernel
def reduce_lines(
    workspace: tl.int64,
    status: tl.int64,
    table_offset: tl.int64,
    rows: tl.int32,
    width: tl.int32,
    column: tl.int32,
    slot: tl.int32,
    IS_PEAK: tl.constexpr,
):
    """Fold each line's partial results, with several programs (axis 1) for each chunk (axis 0).

    A line normally gets one lane, but a whole program if the tensor has only a few, long lines.
    """
    if tl.load(skip_flag(status)) != 0:
        return
    table = pointer(workspace + table_offset, tl.int64)
    chunk = tl.program_id(0).to(tl.int64)
    row = table + row_of_chunk(table, rows, width, chunk) * width
    numel, results = tl.load(row + NUMEL), floats_at(row, PARAM + slot)
    inner, outer = tl.load(row + column + 2), tl.load(row + column + 3)
    lines = (floats_at(row, column), tl.load(row + column + 1), inner, outer)
    start = (chunk - tl.load(row + FIRST_CHUNK)) * CHUNK + tl.program_id(1) * THREADS
    if (numel <= FEW_LINES) & (inner * outer >= LONG_LINE):
        long_line = tl.program_id(1).to(tl.int64)
        while long_line < numel:
            tl.store(results + long_line, folded_long_line(IS_PEAK, lines, long_line))
            long_line += tl.num_programs(1)
    elif start < numel:
        line = start + tl.arange(0, THREADS)
        result = in_sequence(IS_PEAK, lines, tl.minimum(line, numel - 1))
        tl.store(results + line, result, line < numel)
