"""The Triton back end's kernels: the twins of csrc/cuda/multi_tensor_apply.cuh.

A stage's mathematics arrives as a generated function. Formats are compile-time constants here,
since Triton compiles only the ones in use. Memory arrives as the addresses of the step's workspace
and gradient status, and as byte offsets into the workspace: see `KernelOffsets` in
tables/layout.py.
"""

import inspect

import triton
import triton.language as tl

from fusedopt.backends.triton.apply import (
    FIRST_CHUNK,
    NUMEL,
    OPTIONS,
    PARAM_INDEX,
    STATE,
    STEP,
    consecutive,
    open_tensor,
    pointer,
    row_of_chunk,
    scalar_at,
    skip_flag,
    visit,
)
from fusedopt.backends.triton.reduce import across, combine, folded
from fusedopt.plan import tiles as order

CHUNK = tl.constexpr(order.CHUNK)
LANES = tl.constexpr(order.LANES)
#: The block size of the kernels that give each thread one tensor, line or lane.
THREADS = tl.constexpr(128)


def kernel(function):
    """Like `triton.jit`, but one compiled kernel serves all values of the run-time arguments."""
    names = inspect.signature(function).parameters
    return triton.jit(function, do_not_specialize=[name for name in names if not name.isupper()])


@triton.jit
def powi(base, exponent):
    base, remaining = tl.broadcast(base, exponent.to(tl.int64))
    power = tl.full(base.shape, 1, tl.float64)
    while tl.max(remaining) > 0:
        power = tl.where((remaining & 1) != 0, power * base, power)
        base *= base
        remaining >>= 1
    return power


@triton.jit
def accumulate(PEAKS: tl.constexpr, totals, terms):
    combined = ()
    for i in tl.static_range(len(terms)):
        combined = combined + (combine(PEAKS >> i & 1, totals[i], tl.reshape(terms[i], (LANES,))),)
    return combined


@kernel
def elementwise(
    workspace: tl.int64,
    status: tl.int64,
    table_offset: tl.int64,
    rows: tl.int32,
    width: tl.int32,
    chunks: tl.int32,
    coefficients_offset: tl.int64,
    partials_offset: tl.int64,
    slices: tl.int32,
    SLICE: tl.constexpr,
    ELEMENTWISE: tl.constexpr,
    READS: tl.constexpr,
    WRITES: tl.constexpr,
    COEFFICIENTS: tl.constexpr,
    SUMS: tl.constexpr,
    PEAKS: tl.constexpr,
    ENCODINGS: tl.constexpr,
    BLOCK: tl.constexpr,
    MASTER_KIND: tl.constexpr,
):
    """Walk over elements, or over the values of lines.

    Each chunk is divided among `slices` programs, which take `SLICE` elements each. `ENCODINGS` has
    the encoding of each slot, and `BLOCK` is `KernelOffsets.block`.
    """
    if tl.load(skip_flag(status)) != 0:
        return
    table = pointer(workspace + table_offset, tl.int64)
    coefficients = pointer(workspace + coefficients_offset, tl.float32)
    partials = pointer(workspace + partials_offset, tl.float32)
    if SLICE == CHUNK:
        slices = 1  # As a constant, this saves a division and a register.
    chunk = (tl.program_id(0) // slices).to(tl.int64)
    row_number = row_of_chunk(table, rows, width, chunk)
    row = table + row_number * width
    own_coefficients = coefficients + row_number * COEFFICIENTS
    tensor, aligned = open_tensor(
        row, width, own_coefficients, READS | WRITES, ENCODINGS, COEFFICIENTS
    )

    totals = ()
    for _ in tl.static_range(SUMS):
        totals = totals + (tl.full((LANES,), 0, tl.float32),)
    start = (chunk - tl.load(row + FIRST_CHUNK)) * CHUNK + tl.program_id(0) % slices * SLICE
    end = tl.minimum(start + SLICE, tl.load(row + NUMEL))
    # With a single input, one block at a time would keep too few bytes in flight.
    AT_ONCE: tl.constexpr = 2 if READS & (READS - 1) == 0 else 1
    while (start + AT_ONCE * LANES <= end) & aligned:
        for _ in tl.static_range(AT_ONCE):
            first, offsets = tl.multiple_of(start, LANES), consecutive(LANES, BLOCK)
            terms = visit(
                tensor, first, offsets, None, (), ELEMENTWISE, READS, WRITES, ENCODINGS, MASTER_KIND
            )
            totals = accumulate(PEAKS, totals, terms)
            start += LANES
    while start < end:
        # The edge is indexed as a 4-row grid. If it had the shape of a whole block, Triton would
        # give both the same layout, and move every store through shared memory.
        grid = tl.arange(0, 4)[:, None] * (LANES // 4) + tl.arange(0, LANES // 4)[None, :]
        if BLOCK:
            grid = consecutive(LANES, BLOCK)
        inside = start + grid < end
        edge = visit(
            tensor, start, grid, inside, (), ELEMENTWISE, READS, WRITES, ENCODINGS, MASTER_KIND
        )
        totals = accumulate(PEAKS, totals, edge)
        start += LANES
    for i in tl.static_range(SUMS):
        tl.store(partials + i * chunks.to(tl.int64) + chunk, across(PEAKS >> i & 1, totals[i]))


@kernel
def reduce(
    workspace: tl.int64,
    status: tl.int64,
    table_offset: tl.int64,
    rows: tl.int32,
    width: tl.int32,
    chunks: tl.int32,
    partials_offset: tl.int64,
    sums_offset: tl.int64,
    param_count: tl.int32,
    first_sum: tl.int32,
    PEAKS: tl.constexpr,
):
    """One program for each tensor and term."""
    if tl.load(skip_flag(status)) != 0:
        return
    table = pointer(workspace + table_offset, tl.int64)
    partials = pointer(workspace + partials_offset, tl.float32)
    sums = pointer(workspace + sums_offset, tl.float64)
    row = table + tl.program_id(0).to(tl.int64) * width
    term = tl.program_id(1).to(tl.int64)
    first = tl.load(row + FIRST_CHUNK)
    end = tl.load(row + width + FIRST_CHUNK, tl.program_id(0) + 1 < rows, other=chunks)
    if PEAKS != 0 and (tl.full((), PEAKS, tl.int64) >> term) & 1 != 0:
        result = folded(True, partials + term * chunks + first, end - first)
    else:
        result = folded(False, partials + term * chunks + first, end - first)
    tl.store(sums + (first_sum + term) * param_count + tl.load(row + PARAM_INDEX), result)


@kernel
def per_tensor(
    workspace: tl.int64,
    status: tl.int64,
    table_offset: tl.int64,
    rows: tl.int32,
    width: tl.int32,
    options_offset: tl.int64,
    coefficients_offset: tl.int64,
    sums_offset: tl.int64,
    param_count: tl.int32,
    grad_squares_offset: tl.int64,
    PER_TENSOR: tl.constexpr,
    ADVANCES_STEP: tl.constexpr,
    OPTION_COUNT: tl.constexpr,
    EARLIER_SUMS: tl.constexpr,
    STATES: tl.constexpr,
    SCALARS: tl.constexpr,
    SCALAR_WRITES: tl.constexpr,
    LENGTHS: tl.constexpr,
):
    """Run a stage's per-tensor kernel, with one lane for each tensor.

    Lanes past the last tensor read the last row again, and store nothing.
    """
    if tl.load(skip_flag(status)) != 0:
        return
    table = pointer(workspace + table_offset, tl.int64)
    coefficients = pointer(workspace + coefficients_offset, tl.float32)
    sums = pointer(workspace + sums_offset, tl.float64)
    row_number = tl.program_id(0).to(tl.int64) * THREADS + tl.arange(0, THREADS)
    live = row_number < rows
    row = table + tl.minimum(row_number, rows - 1) * width

    step = tl.load(scalar_at(row, STEP))
    if ADVANCES_STEP:
        step += 1
        tl.store(scalar_at(row, STEP), step, live)
    first_option = pointer(workspace + options_offset, tl.float64) + tl.load(row + OPTIONS)
    options, own_sums, scalars, lengths = (), (), (), ()
    for i in tl.static_range(OPTION_COUNT):
        options = options + (tl.load(first_option + i),)
    for i in tl.static_range(EARLIER_SUMS):
        own_sums = own_sums + (tl.load(sums + tl.load(row + PARAM_INDEX) + i * param_count),)
    for i in tl.static_range(SCALARS):
        scalars = scalars + (tl.load(scalar_at(row, STATE + STATES + i)),)
    for i in tl.static_range(LENGTHS):
        lengths = lengths + (tl.load(row + STATE + STATES + SCALARS + i).to(tl.float64),)
    grad_norm = tl.load(pointer(status, tl.float32) + 0 * row_number).to(tl.float64)
    grad_squares = pointer(workspace + grad_squares_offset, tl.float64) + tl.load(row + PARAM_INDEX)
    own_squares = tl.load(grad_squares, grad_squares_offset != 0, other=0)
    tensor_grad_norm = tl.sqrt(own_squares).to(tl.float32).to(tl.float64)

    k, scalars = PER_TENSOR(
        options, (step, grad_norm, tensor_grad_norm), scalars, lengths, own_sums
    )

    for i in tl.static_range(len(k)):
        tl.store(coefficients + row_number * len(k) + i, k[i].to(tl.float32), live)
    for i in tl.static_range(SCALARS):
        if SCALAR_WRITES >> i & 1:
            tl.store(scalar_at(row, STATE + STATES + i), scalars[i], live)
