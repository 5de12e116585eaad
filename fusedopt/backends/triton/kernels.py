"""The Triton engine's kernels: the twins of csrc/cuda/multi_tensor_apply.cuh.

A stage's mathematics arrives as a generated function. Formats are compile-time here, since
only those in use are ever compiled.
"""

import triton
import triton.language as tl

from fusedopt.backends import interface
from fusedopt.backends.formats import Master
from fusedopt.backends.table import Column
from fusedopt.backends.triton.storage import (
    FP32,
    decode,
    encode,
    join,
    master_unless_stale,
    mix,
    split,
)

CHUNK = tl.constexpr(interface.CHUNK)
LANES = tl.constexpr(interface.LANES)
FOLD_LANES = tl.constexpr(interface.FOLD_LANES)
TREE_DEPTH = tl.constexpr(interface.LANES.bit_length() - 1)
#: Tensors that one program finishes: one for each thread.
FINISH_ROWS = tl.constexpr(128)

NUMEL = tl.constexpr(Column.NUMEL.value)
FIRST_CHUNK = tl.constexpr(Column.FIRST_CHUNK.value)
OPTIONS = tl.constexpr(Column.OPTIONS.value)
POSITION = tl.constexpr(Column.POSITION.value)
ROUNDING_SEED = tl.constexpr(Column.ROUNDING_SEED.value)
STEP = tl.constexpr(Column.STEP.value)
MASTER = tl.constexpr(Column.MASTER.value)
PARAM = tl.constexpr(Column.PARAM.value)
STATE = tl.constexpr(Column.STATE.value)

MASTER_COPY = tl.constexpr(Master.COPY.value)
MASTER_SPLIT = tl.constexpr(Master.SPLIT.value)

# Sizes change from model to model; specialising on them would compile again for nothing.
kernel = triton.jit(
    do_not_specialize=["rows", "width", "chunks", "positions", "first_sum"],
    do_not_specialize_on_alignment=["verdict"],
)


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
def pairwise_sum(lanes):
    """Adds neighbours until one is left. A plain tl.sum's order follows the number of warps."""
    for _ in tl.static_range(TREE_DEPTH):
        if lanes.shape[0] > 1:
            lanes = tl.sum(tl.reshape(lanes, (lanes.shape[0] // 2, 2)), 1)
    return tl.sum(lanes)


@triton.jit
def folded(values, count):
    lanes = tl.full((FOLD_LANES,), 0, tl.float64)
    start = tl.full((), 0, tl.int64)
    while start < count:
        index = start + tl.arange(0, FOLD_LANES)
        lanes += tl.load(values + index, index < count, other=0).to(tl.float64)
        start += FOLD_LANES
    return pairwise_sum(lanes)


@triton.jit
def skip_flag(verdict):
    return (verdict + 1).to(tl.pointer_type(tl.int8))


@triton.jit
def scalar_at(row, column):
    return tl.load(row + column).to(tl.pointer_type(tl.float64))


@triton.jit
def row_of_chunk(table, rows, width, chunk):
    """The last row that starts at or before `chunk`, which passes over empty tensors."""
    low, high = tl.full((), 0, tl.int64), rows.to(tl.int64)
    while high - low > 1:
        middle = (low + high) >> 1
        starts_before = tl.load(table + middle * width + FIRST_CHUNK) <= chunk
        low = tl.where(starts_before, middle, low)
        high = tl.where(starts_before, high, middle)
    return low


@triton.jit
def pointers(address, index, ENCODING: tl.constexpr, WHOLE: tl.constexpr):
    start = address.to(tl.pointer_type(tl.float32 if ENCODING == FP32 else tl.uint16))
    if WHOLE:
        # The hint is lost unless it comes after the cast.
        start = tl.multiple_of(start, 16)
    return start + index


@triton.jit
def visit(
    tensor,
    start,
    totals,
    SWEEP: tl.constexpr,
    READS: tl.constexpr,
    WRITES: tl.constexpr,
    ENCODINGS: tl.constexpr,
    MASTER_KIND: tl.constexpr,
    WHOLE: tl.constexpr,
):
    """Loads, updates and stores the LANES elements from `start`, and returns the new totals.

    A WHOLE tile is aligned and inside the tensor. Only then are the accesses wide.
    """
    numel, addresses, master_address, k, noise_key = tensor
    index = tl.multiple_of(start, LANES) + tl.arange(0, LANES)
    if not WHOLE:
        # In the shape of a whole tile, these loads would take its layout, and every store would
        # be transposed through shared memory.
        index = start + tl.arange(0, 4)[:, None] * (LANES // 4) + tl.arange(0, LANES // 4)[None, :]
    inside = None if WHOLE else index < numel
    master = pointers(
        master_address, index, FP32 if MASTER_KIND == MASTER_COPY else ENCODINGS[0], WHOLE
    )

    x = ()
    for slot in tl.static_range(len(addresses)):
        value = tl.full((), 0, tl.float32)
        if READS >> slot & 1:
            stored = tl.load(pointers(addresses[slot], index, ENCODINGS[slot], WHOLE), inside)
            value = decode(stored, ENCODINGS[slot])
            if slot == 0 and MASTER_KIND == MASTER_COPY:
                value = master_unless_stale(value, tl.load(master, inside), ENCODINGS[0])
            if slot == 0 and MASTER_KIND == MASTER_SPLIT:
                value = join(value, tl.load(master, inside))
        x = x + (value,)

    x, terms = SWEEP(k, x)

    for slot in tl.static_range(len(addresses)):
        if WRITES >> slot & 1:
            if slot == 0 and MASTER_KIND == MASTER_SPLIT:
                result, low_bits = split(x[0])
                tl.store(master, low_bits, inside)
            else:
                result = encode(x[slot], ENCODINGS[slot], noise_key + slot, index)
            if slot == 0 and MASTER_KIND == MASTER_COPY:
                tl.store(master, x[0], inside)
            tl.store(pointers(addresses[slot], index, ENCODINGS[slot], WHOLE), result, inside)

    new_totals = ()
    for i in tl.static_range(len(terms)):
        term = terms[i] if WHOLE else tl.reshape(tl.where(inside, terms[i], 0), (LANES,))
        new_totals = new_totals + (totals[i] + term,)
    return new_totals


@kernel
def sweep(
    table,
    rows,
    width,
    chunks,
    coefficients,
    partials,
    verdict,
    SWEEP: tl.constexpr,
    READS: tl.constexpr,
    WRITES: tl.constexpr,
    COEFFICIENTS: tl.constexpr,
    TERMS: tl.constexpr,
    ENCODINGS: tl.constexpr,
    MASTER_KIND: tl.constexpr,
):
    """One program for each chunk of each tensor. ENCODINGS has an entry for each element slot."""
    if tl.load(skip_flag(verdict)) != 0:
        return
    chunk = tl.program_id(0).to(tl.int64)
    row_number = row_of_chunk(table, rows, width, chunk)
    row = table + row_number * width

    master_address = tl.load(row + MASTER)
    address_bits = master_address
    addresses = ()
    for slot in tl.static_range(len(ENCODINGS)):
        addresses = addresses + (tl.load(row + PARAM + slot),)
        if (READS | WRITES) >> slot & 1:
            address_bits |= addresses[slot]
    k = ()
    for i in tl.static_range(COEFFICIENTS):
        k = k + (tl.load(coefficients + row_number * COEFFICIENTS + i),)
    noise_key = mix(tl.load(row + ROUNDING_SEED).to(tl.uint32) + 1)
    noise_key = mix(noise_key + tl.load(row + POSITION).to(tl.uint32))
    noise_key = mix(noise_key + tl.load(scalar_at(row, STEP)).to(tl.int64).to(tl.uint32))
    numel = tl.load(row + NUMEL)
    tensor = (numel, addresses, master_address, k, noise_key)

    totals = ()
    for _ in tl.static_range(TERMS):
        totals = totals + (tl.full((LANES,), 0, tl.float32),)
    start = (chunk - tl.load(row + FIRST_CHUNK)) * CHUNK
    end = tl.minimum(start + CHUNK, numel)
    # With a single input, one tile at a time would keep too few bytes in flight.
    TILES: tl.constexpr = 2 if READS & (READS - 1) == 0 else 1
    while (start + TILES * LANES <= end) & (address_bits % 16 == 0):
        for _ in tl.static_range(TILES):
            totals = visit(
                tensor, start, totals, SWEEP, READS, WRITES, ENCODINGS, MASTER_KIND, True
            )
            start += LANES
    while start < end:
        totals = visit(tensor, start, totals, SWEEP, READS, WRITES, ENCODINGS, MASTER_KIND, False)
        start += LANES
    for i in tl.static_range(TERMS):
        tl.store(partials + i * chunks.to(tl.int64) + chunk, pairwise_sum(totals[i]))


@kernel
def fold(table, rows, width, chunks, partials, sums, positions, first_sum, verdict):
    """One program for each tensor and term."""
    if tl.load(skip_flag(verdict)) != 0:
        return
    row = table + tl.program_id(0).to(tl.int64) * width
    term = tl.program_id(1).to(tl.int64)
    own_partials = partials + term * chunks + tl.load(row + FIRST_CHUNK)
    total = folded(own_partials, (tl.load(row + NUMEL) + (CHUNK - 1)) // CHUNK)
    tl.store(sums + (first_sum + term) * positions + tl.load(row + POSITION), total)


@kernel
def finish(
    table,
    rows,
    width,
    coefficients,
    sums,
    positions,
    verdict,
    FINISH: tl.constexpr,
    ADVANCES_STEP: tl.constexpr,
    OPTION_COUNT: tl.constexpr,
    SUMS: tl.constexpr,
    STATES: tl.constexpr,
    SCALARS: tl.constexpr,
    SCALAR_WRITES: tl.constexpr,
):
    """One lane for each tensor. Spare lanes repeat the last row and store nothing."""
    if tl.load(skip_flag(verdict)) != 0:
        return
    row_number = tl.program_id(0).to(tl.int64) * FINISH_ROWS + tl.arange(0, FINISH_ROWS)
    live = row_number < rows
    row = table + tl.minimum(row_number, rows - 1) * width

    step = tl.load(scalar_at(row, STEP))
    if ADVANCES_STEP:
        step += 1
        tl.store(scalar_at(row, STEP), step, live)
    first_option = table + tl.load(row + OPTIONS)
    options, own_sums, scalars = (), (), ()
    for i in tl.static_range(OPTION_COUNT):
        options = options + (tl.load(first_option + i).to(tl.float64, bitcast=True),)
    for i in tl.static_range(SUMS):
        own_sums = own_sums + (tl.load(sums + tl.load(row + POSITION) + i * positions),)
    for i in tl.static_range(SCALARS):
        scalars = scalars + (tl.load(scalar_at(row, STATE + STATES + i)),)
    grad_norm = tl.load(verdict + 0 * row_number).to(tl.float64)

    k, scalars = FINISH(options, (step, grad_norm), scalars, own_sums)

    for i in tl.static_range(len(k)):
        tl.store(coefficients + row_number * len(k) + i, k[i].to(tl.float32), live)
    for i in tl.static_range(SCALARS):
        if SCALAR_WRITES >> i & 1:
            tl.store(scalar_at(row, STATE + STATES + i), scalars[i], live)


@triton.jit(do_not_specialize=["positions"], do_not_specialize_on_alignment=["found_inf"])
def judge(survey, positions, found_inf, verdict, SKIP_NONFINITE: tl.constexpr):
    """One program. `found_inf` may be None."""
    tl.store(verdict, tl.sqrt(folded(survey, positions)).to(tl.float32))
    skip = tl.full((), 0, tl.int1)
    if SKIP_NONFINITE:
        skip |= folded(survey + positions, positions) != 0
    if found_inf is not None:
        skip |= tl.load(found_inf) != 0
    tl.store(skip_flag(verdict), skip.to(tl.int8))
