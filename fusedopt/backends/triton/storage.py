"""Storage formats in Triton: the twin of csrc/core/storage.h.

bf16 is converted with integer operations, because the casts of Triton's interpreter are wrong.
"""

import triton
import triton.language as tl

from fusedopt.state.codecs import Encoding

FP32 = tl.constexpr(Encoding.FP32.value)
FP16 = tl.constexpr(Encoding.FP16.value)
BF16_STOCHASTIC = tl.constexpr(Encoding.BF16_STOCHASTIC.value)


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
def round_to_bf16(value, bias):
    return tl.where(value != value, 0x7FC0, (bits_of(value) + bias) >> 16).to(tl.uint16)


@triton.jit
def decode(stored, ENCODING: tl.constexpr):
    if ENCODING == FP32:
        value = stored
    elif ENCODING == FP16:
        value = stored.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        value = (stored.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return value


@triton.jit
def encode(value, ENCODING: tl.constexpr, noise_key=None, index=None):
    if ENCODING == FP32:
        stored = value
    elif ENCODING == FP16:
        stored = value.to(tl.float16).to(tl.uint16, bitcast=True)
    elif ENCODING == BF16_STOCHASTIC:
        stored = round_to_bf16(value, mix(mix(index.to(tl.uint32)) ^ mix(noise_key)) >> 16)
    else:
        stored = round_to_bf16(value, 0x7FFF + ((bits_of(value) >> 16) & 1))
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
