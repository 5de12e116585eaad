"""The random bits of stochastic rounding: 32 for each element of a slot, in row-major order.

`Noise` and `Dither` in csrc/core/storage.h give the reasons for each formula.
"""

from __future__ import annotations

from typing import TypeVar

import torch
from torch import Tensor

from fusedopt.backends.interface import Entry
from fusedopt.lang.extents import BLOCK
from fusedopt.state.blocks import BLOCK_STRIDE, STEP_STRIDE, UPWARD_SHIFT

_Words = TypeVar("_Words", int, Tensor)
_WORD = 0xFFFF_FFFF


def hashed(entry: Entry, step: int, slot: int) -> Tensor:
    """The random bits for any slot of a parameter that has no 8-bit state."""
    return _mix(_mix(_indices(entry)) ^ _slot_key(entry, step, slot))


def for_elements(entry: Entry, step: int, slot: int) -> Tensor:
    """The random bits for `SIGNED` codes, and for the weight of a parameter with 8-bit state."""
    key = _slot_key(entry, step, slot)
    # As a signed number, the factor cannot make the product overflow 64 bits.
    factor = (_mix(key) ^ 2**31) - 2**31
    return (_indices(entry) * factor + key) & _WORD


def for_blocks(entry: Entry, step: int, slot: int) -> Tensor:
    """The random bits for `SQUARES` and `MAGNITUDES` codes. A block's elements share theirs."""
    phase = (_mix(_parameter_key(entry) + slot) + step * STEP_STRIDE) & _WORD
    even = (_indices(entry) // BLOCK * BLOCK_STRIDE + phase) & _WORD
    return even + (torch.minimum(even, _WORD - even) >> UPWARD_SHIFT)


def _parameter_key(entry: Entry) -> int:
    return _mix(_mix(entry.rounding_seed + 1) + entry.position)


def _slot_key(entry: Entry, step: int, slot: int) -> int:
    return _mix(_mix(_parameter_key(entry) + step) + slot)


def _mix(x: _Words) -> _Words:
    """MurmurHash3's 32-bit finaliser, in int64. The factors are reduced to avoid overflow."""
    x = x & _WORD
    x = (x ^ x >> 16) * (0x85EB_CA6B - 2**32) & _WORD
    x = (x ^ x >> 13) * (0xC2B2_AE35 - 2**32) & _WORD
    return x ^ x >> 16


def _indices(entry: Entry) -> Tensor:
    """Each local element's index in the whole tensor, modulo 2^32."""
    index = torch.zeros((), dtype=torch.int64, device=entry.kind.device)
    for size, whole, start in zip(*entry.shard, strict=True):
        index = index[..., None] * whole + torch.arange(start, start + size, device=index.device)
    return index.flatten() & _WORD
