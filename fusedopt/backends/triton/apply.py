"""Applies a generated stage to a block of elements, as csrc/core/apply.h does for a pack."""

import triton
import triton.language as tl

from fusedopt.backends.tables.layout import Column
from fusedopt.backends.triton.codes import SIGNED, decode_codes, dither, encode_codes
from fusedopt.backends.triton.storage import (
    BF16_STOCHASTIC,
    FP16_STOCHASTIC,
    FP32,
    decode,
    encode,
    hashed,
    join,
    master_unless_stale,
    mix,
    round_at_random,
    split,
)
from fusedopt.plan.status import SKIP_BYTE
from fusedopt.state.formats import Master

NUMEL = tl.constexpr(Column.NUMEL.value)
FIRST_CHUNK = tl.constexpr(Column.FIRST_CHUNK.value)
OPTIONS = tl.constexpr(Column.OPTIONS.value)
PARAM_INDEX = tl.constexpr(Column.PARAM_INDEX.value)
NUMBERING = tl.constexpr(Column.NUMBERING.value)
STEP = tl.constexpr(Column.STEP.value)
MASTER = tl.constexpr(Column.MASTER.value)
PARAM = tl.constexpr(Column.PARAM.value)
STATE = tl.constexpr(Column.STATE.value)

SKIP_FLAG = tl.constexpr(SKIP_BYTE)
MASTER_COPY = tl.constexpr(Master.COPY.value)
MASTER_SPLIT = tl.constexpr(Master.SPLIT.value)


@triton.jit
def pointer(address, DTYPE: tl.constexpr):
    return address.to(tl.int64).to(tl.pointer_type(DTYPE))


@triton.jit
def skip_flag(status):
    return pointer(status, tl.int8) + SKIP_FLAG


@triton.jit
def scalar_at(row, column):
    return tl.load(row + column).to(tl.pointer_type(tl.float64))


@triton.jit
def floats_at(row, column):
    return tl.load(row + column).to(tl.pointer_type(tl.float32))


@triton.jit
def row_of_chunk(table, rows, width, chunk):
    """Find the last row that starts at or before `chunk`. That skips the rows of empty tensors."""
    low, high = tl.full((), 0, tl.int64), rows.to(tl.int64)
    while high - low > 1:
        middle = (low + high) >> 1
        starts_before = tl.load(table + middle * width + FIRST_CHUNK) <= chunk
        low = tl.where(starts_before, middle, low)
        high = tl.where(starts_before, high, middle)
    return low


@triton.jit
def open_tensor(
    row,
    width,
    coefficients,
    USED: tl.constexpr,
    ENCODINGS: tl.constexpr,
    COEFFICIENTS: tl.constexpr,
):
    """Return the `tensor` argument of `visit`, and whether its addresses are 16-byte aligned."""
    master_address = tl.load(row + MASTER)
    address_bits = master_address
    addresses, exponents, k = (), (), ()
    for slot in tl.static_range(len(ENCODINGS)):
        addresses = addresses + (tl.load(row + PARAM + slot),)
        # A slot without codes has no exponents, and repeats its address to fill its place.
        own = addresses[slot]
        if ENCODINGS[slot] >= SIGNED:
            own = tl.load(row + width - len(ENCODINGS) + slot)
        exponents = exponents + (pointer(own, tl.uint8),)
        if USED >> slot & 1:
            address_bits |= addresses[slot]
    for i in tl.static_range(COEFFICIENTS):
        k = k + (tl.load(coefficients + i),)

    low, high = tl.load(row + NUMBERING), tl.load(row + NUMBERING + 1)
    seed = mix(mix(low.to(tl.uint32) + 1))
    step = tl.load(scalar_at(row, STEP)).to(tl.int64).to(tl.uint32)
    noise = (seed, step, low >> 32, high.to(tl.uint32).to(tl.int64), high >> 32)
    return (addresses, exponents, master_address, k, noise), address_bits % 16 == 0


@triton.jit
def pointers(address, index, ENCODING: tl.constexpr, WHOLE: tl.constexpr):
    NARROW: tl.constexpr = tl.uint8 if ENCODING >= SIGNED else tl.uint16
    start = address.to(tl.pointer_type(tl.float32 if ENCODING == FP32 else NARROW))
    if WHOLE:
        # The hint is lost unless it comes after the cast.
        start = tl.multiple_of(start, 16)
    return start + index


@triton.constexpr_function
def has_codes(encodings):
    return any(encoding >= SIGNED for encoding in encodings)


@triton.jit
def consecutive(COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """The offsets 0 to `COUNT` - 1. With 8-bit state, `visit` needs a row for each block."""
    if BLOCK:
        offsets = tl.arange(0, COUNT // BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    else:
        offsets = tl.arange(0, COUNT)
    return offsets


@triton.jit
def visit(
    tensor,
    start,
    offsets,
    inside,
    lines,
    ELEMENTWISE: tl.constexpr,
    READS: tl.constexpr,
    WRITES: tl.constexpr,
    ENCODINGS: tl.constexpr,
    MASTER_KIND: tl.constexpr,
):
    """Loads, updates and stores the elements at `start + offsets`, and returns their terms.

    `inside` masks the elements past the tensor's end. It is None for a block that is aligned and
    complete, and only such a block is moved in wide accesses.
    """
    WHOLE: tl.constexpr = inside is None
    addresses, exponents, master_address, k, noise = tensor
    index = start + offsets
    if has_codes(ENCODINGS):
        blocks = start // offsets.shape[1] + tl.arange(0, offsets.shape[0])[:, None]
        live = None if WHOLE else tl.max(inside.to(tl.int32), 1, keep_dims=True) != 0
    master = pointers(
        master_address, index, FP32 if MASTER_KIND == MASTER_COPY else ENCODINGS[0], WHOLE
    )

    x = ()
    for slot in tl.static_range(len(addresses)):
        value = tl.full((), 0, tl.float32)
        if READS >> slot & 1:
            stored = tl.load(pointers(addresses[slot], index, ENCODINGS[slot], WHOLE), inside)
            if ENCODINGS[slot] >= SIGNED:
                exponent = tl.load(exponents[slot] + blocks, live)
                value = decode_codes(stored, exponent, ENCODINGS[slot])
            else:
                value = decode(stored, ENCODINGS[slot])
            if slot == 0 and MASTER_KIND == MASTER_COPY:
                value = master_unless_stale(value, tl.load(master, inside), ENCODINGS[0])
            if slot == 0 and MASTER_KIND == MASTER_SPLIT:
                value = join(value, tl.load(master, inside))
        x = x + (value,)

    x, terms = ELEMENTWISE(k, x, lines)

    seed, step, first, run, skip = noise
    whole_index = index + first
    if skip != 0:
        whole_index += index // run * skip
    for slot in tl.static_range(len(addresses)):
        if WRITES >> slot & 1:
            if slot == 0 and MASTER_KIND == MASTER_SPLIT:
                result, low_bits = split(x[0])
                tl.store(master, low_bits, inside)
            elif ENCODINGS[slot] >= SIGNED:
                bits = dither(whole_index, slot, seed, step, ENCODINGS[slot])
                value = (
                    tl.broadcast_to(x[slot], index.shape) if WHOLE else tl.where(inside, x[slot], 0)
                )
                result, exponent = encode_codes(value, bits, ENCODINGS[slot])
                # Several threads read each exponent, and all must have done so before it changes.
                tl.debug_barrier()
                tl.store(exponents[slot] + blocks, exponent, live)
            elif ENCODINGS[slot] == BF16_STOCHASTIC or ENCODINGS[slot] == FP16_STOCHASTIC:
                if has_codes(ENCODINGS):
                    bits = dither(whole_index, slot, seed, step, ENCODINGS[slot])
                else:
                    bits = hashed(whole_index, mix(seed + step), slot)
                result = round_at_random(x[slot], bits >> 16, ENCODINGS[slot])
            else:
                result = encode(x[slot], ENCODINGS[slot])
            if slot == 0 and MASTER_KIND == MASTER_COPY:
                tl.store(master, x[0], inside)
            tl.store(pointers(addresses[slot], index, ENCODINGS[slot], WHOLE), result, inside)

    masked = ()
    for i in tl.static_range(len(terms)):
        masked = masked + (
            tl.broadcast_to(terms[i], index.shape) if WHOLE else tl.where(inside, terms[i], 0),
        )
    return masked
