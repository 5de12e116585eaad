"""Storage formats in Triton: the twin of csrc/core/storage.h.

bf16 is converted with integer operations, because the casts of Triton's interpreter are wrong.
"""

import triton
import triton.language as tl

from fusedopt.state.number_formats import Encoding

FP32 = tl.constexpr(Encoding.FP32.value)
FP16 = tl.constexpr(Encoding.FP16.value)
BF16_STOCHASTIC = tl.constexpr(Encoding.BF16_STOCHASTIC.value)
FP16_STOCHASTIC = tl.constexpr(Encoding.FP16_STOCHASTIC.value)
_LEAST_NORMAL_FP16 = tl.constexpr(2.0**-14)


@triton.jit
def bits_of(value):
    return value.to(tl.uint32, bitcast=True)


@triton.jit
def mix(x):
    """MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def hashed(index, key, slot):
    """Thirty-two random bits for each element. See `Noise` in csrc/core/storage.h."""
    x = index.to(tl.uint32) * 0x9E3779B9 + key
    x = (x ^ (x >> 15)) * 0x85EBCA6B
    return (x ^ (x >> 13)) * (mix(tl.full((), slot + 1, tl.uint32)) | 1)


@triton.jit
def round_to_bf16(value, bias):
    return tl.where(value != value, 0x7FC0, (bits_of(value) + bias) >> 16).to(tl.uint16)


@triton.jit
def decode(stored, ENCODING: tl.constexpr):
    if ENCODING == FP32:
        value = stored
    elif (ENCODING == FP16) | (ENCODING == FP16_STOCHASTIC):
        value = stored.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        value = (stored.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return value


@triton.jit
def encode(value, ENCODING: tl.constexpr):
    """Round to nearest."""
    if ENCODING == FP32:
        stored = value
    elif ENCODING == FP16:
        stored = value.to(tl.float16).to(tl.uint16, bitcast=True)
    else:
        stored = round_to_bf16(value, 0x7FFF + ((bits_of(value) >> 16) & 1))
    return stored


@triton.jit
def round_at_random(value, noise, ENCODING: tl.constexpr):
    if ENCODING == BF16_STOCHASTIC:
        stored = round_to_bf16(value, noise)
    else:
        lift = tl.where(tl.abs(value) < _LEAST_NORMAL_FP16, _LEAST_NORMAL_FP16, 0.0)
        lifted = (bits_of(tl.abs(value) + lift) + (noise >> 3)) >> 13 << 13
        size = lifted.to(tl.float32, bitcast=True) - lift
        signed = (bits_of(size) | bits_of(value) >> 31 << 31).to(tl.float32, bitcast=True)
        stored = encode(tl.where(value != value, value, signed), FP16)
    return stored


@triton.jit
def master_unless_stale(weight, master, ENCODING: tl.constexpr):
    if ENCODING == FP16:
        nearest = decode(encode(master, ENCODING), ENCODING)
        near = (weight == nearest) | ((master - weight) + (master - nearest) == 0)
    else:
        near = (bits_of(master) - bits_of(weight) + 0x8000 < 0x10001) & (master == master)
    return tl.where(near, master, weight)


@triton.jit
def join(weight, low_bits):
    sign_extended = low_bits.to(tl.int16, bitcast=True).to(tl.int32)
    joined = (weight.to(tl.int32, bitcast=True) + sign_extended).to(tl.float32, bitcast=True)
    return tl.where(joined != joined, weight, joined)


@triton.jit
def split(value):
    low_bits = tl.where(value != value, 0, bits_of(value)).to(tl.uint16)
    return round_to_bf16(value, 0x8000), low_bits
