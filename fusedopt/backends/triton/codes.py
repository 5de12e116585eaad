"""The 8-bit format in Triton. csrc/core/codes.h has the same code, and explains it."""

import triton
import triton.language as tl

from fusedopt.backends.triton.storage import bits_of, mix
from fusedopt.lang import extents
from fusedopt.state import blocks
from fusedopt.state.number_formats import Encoding

BLOCK = tl.constexpr(extents.BLOCK)
SIGNED = tl.constexpr(Encoding.SIGNED.value)
NOT_FINITE = tl.constexpr(blocks.NOT_FINITE)
BLOCK_STRIDE = tl.constexpr(blocks.BLOCK_STRIDE)
UPWARD_SHIFT = tl.constexpr(blocks.UPWARD_SHIFT)
STEP_STRIDE = tl.constexpr(blocks.STEP_STRIDE)

# These tuples have a number for each 8-bit encoding, at the index `ENCODING - SIGNED`.
DROPPED_BITS = tl.constexpr(tuple(blocks.DROPPED_BITS.values()))
OCTAVES_BELOW = tl.constexpr(tuple(blocks.OCTAVES_BELOW.values()))
HEADROOM = tl.constexpr(tuple(blocks.HEADROOM.values()))


@triton.jit
def as_float(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def base_of(exponent):
    return tl.where(exponent < NOT_FINITE, exponent << 23, 0x7FC00000)


@triton.jit
def dither(index, slot, seed, step, ENCODING: tl.constexpr):
    """Thirty-two random bits for each element. See `Dither` in csrc/core/storage.h."""
    if ENCODING > SIGNED:
        phase = mix(seed + slot) + step * STEP_STRIDE
        even = index.to(tl.uint32) // BLOCK * BLOCK_STRIDE + phase
        bits = even + (tl.minimum(even, even ^ 0xFFFFFFFF) >> UPWARD_SHIFT)
    else:
        key = mix(mix(seed + step) + slot)
        bits = index.to(tl.uint32) * mix(key) + key
    return bits


@triton.jit
def decode_codes(codes, exponent, ENCODING: tl.constexpr):
    DROPPED: tl.constexpr = DROPPED_BITS[ENCODING - SIGNED]
    codes, base = codes.to(tl.uint32), base_of(exponent.to(tl.uint32))
    if ENCODING == SIGNED:
        size = as_float(((codes & 0x7F) << DROPPED) + base) - as_float(base)
        value = as_float(bits_of(size) ^ (codes >> 7 << 31))
    else:
        value = as_float((codes << DROPPED) + base)
    return value


@triton.jit
def encode_codes(value, noise, ENCODING: tl.constexpr):
    """Return the elements' codes and the blocks' exponents. `value` has a row for each block."""
    DROPPED: tl.constexpr = DROPPED_BITS[ENCODING - SIGNED]
    BELOW: tl.constexpr = OCTAVES_BELOW[ENCODING - SIGNED]
    ROOM: tl.constexpr = HEADROOM[ENCODING - SIGNED]
    value = tl.where(tl.abs(value) < float("inf"), value, 0.0)
    sizes = bits_of(tl.abs(value) if ENCODING == SIGNED else value + 0.0)
    peak = tl.max(sizes, 1, keep_dims=True)
    exponent = tl.maximum((peak + ROOM) >> 23, BELOW) - BELOW
    exponent = tl.where(peak < 0x7F800000 - ROOM, exponent, NOT_FINITE)

    base = exponent << 23
    bias = (noise >> (32 - DROPPED)) - base
    if ENCODING == SIGNED:
        codes = (bits_of(as_float(sizes) + as_float(base)) + bias) >> DROPPED
        codes |= bits_of(value) >> 31 << 7
    else:
        codes = (tl.maximum(sizes, base) + bias) >> DROPPED
    return tl.where(exponent < NOT_FINITE, codes, 0).to(tl.uint8), exponent.to(tl.uint8)
