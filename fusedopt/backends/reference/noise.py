"""The random bits of stochastic rounding: 32 for each element of a slot, in row-major order.

`Noise` and `Dither` in csrc/core/storage.h give the reasons for each formula.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fusedopt.lang.extents import BLOCK
from fusedopt.plan.params import ParamInfo
from fusedopt.state.blocks import BLOCK_STRIDE, STEP_STRIDE, UPWARD_SHIFT

_WORD = 0xFFFF_FFFF


def hashed(info: ParamInfo, step: int, slot: int) -> Tensor:
    """The random bits for any slot of a parameter that has no 8-bit state."""
    x = _times(_indices(info), 0x9E3779B9) + _mix(_seed_key(info) + step) & _WORD
    x = _times(x ^ (x >> 15), 0x85EBCA6B)
    return _times(x ^ (x >> 13), _mix(slot + 1) | 1)


def for_elements(info: ParamInfo, step: int, slot: int) -> Tensor:
    """The random bits for `SIGNED` codes, and for the weight of a parameter with 8-bit state."""
    key = _slot_key(info, step, slot)
    return (_times(_indices(info), _mix(key)) + key) & _WORD


def for_blocks(info: ParamInfo, step: int, slot: int) -> Tensor:
    """The random bits for `SQUARES` and `MAGNITUDES` codes. Each 32 elements share theirs."""
    phase = (_mix(_seed_key(info) + slot) + step * STEP_STRIDE) & _WORD
    even = (_indices(info) // BLOCK * BLOCK_STRIDE + phase) & _WORD
    return even + (torch.minimum(even, _WORD - even) >> UPWARD_SHIFT)


def _seed_key(info: ParamInfo) -> int:
    return _mix(_mix(info.rounding_seed + 1))


def _slot_key(info: ParamInfo, step: int, slot: int) -> int:
    return _mix(_mix(_seed_key(info) + step) + slot)


def _mix(x: int) -> int:
    """The finaliser of MurmurHash3."""
    x &= _WORD
    x = (x ^ (x >> 16)) * 0x85EBCA6B & _WORD
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & _WORD
    return x ^ (x >> 16)


def _times(words: Tensor, factor: int) -> Tensor:
    # As a signed number, the factor cannot make the product overflow 64 bits.
    return words * ((factor ^ 2**31) - 2**31) & _WORD


def _indices(info: ParamInfo) -> Tensor:
    """Each local element's index in the whole tensor, modulo 2^32."""
    first, run, gap = info.shard.numbering()
    own = torch.arange(math.prod(info.shard.shape), device=info.key.device)
    return (first + own + own // run * gap) & _WORD
