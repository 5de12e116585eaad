"""Master weights and stochastic rounding, in plain PyTorch. 32-bit words travel as int64."""

from __future__ import annotations

from typing import TypeVar

import torch
from torch import Tensor

from fusedopt.backends.interface import Member

Words = TypeVar("Words", int, Tensor)

_WORD = 0xFFFF_FFFF


def _mix(x: Words) -> Words:
    """MurmurHash3's finaliser. The factors are taken below 2^31, so that int64 cannot overflow."""
    x = x & _WORD
    x = (x ^ x >> 16) * (0x85EB_CA6B - 2**32) & _WORD
    x = (x ^ x >> 13) * (0xC2B2_AE35 - 2**32) & _WORD
    return x ^ x >> 16


def noise(member: Member, step: int, slot: int, device: torch.device) -> Tensor:
    """Sixteen random bits for each element, in row-major order."""
    key = _mix(_mix(_mix(_mix(member.rounding_seed + 1) + member.position) + step) + slot)
    index = torch.zeros((), dtype=torch.int64, device=device)
    for size, whole, start in zip(member.shape, member.whole, member.corner, strict=True):
        index = index[..., None] * whole + torch.arange(start, start + size, device=device)
    return _mix(_mix(index.flatten()) ^ key) >> 16


def _bits(value: Tensor) -> Tensor:
    return value.view(torch.int32).long()


def round_to_bf16(value: Tensor, bias: Tensor | int) -> Tensor:
    """The high half of `value`, after `bias` is added to the low half of its magnitude."""
    high = ((_bits(value) + bias) >> 16).to(torch.int16).view(torch.bfloat16)
    return torch.where(value.isnan(), torch.nan, high)


def split(value: Tensor) -> tuple[Tensor, Tensor]:
    """A bf16 weight, with ties rounded away from zero, and the int16 that restores `value`."""
    low_bits = torch.where(value.isnan(), 0, _bits(value)).to(torch.int16)
    return round_to_bf16(value, 0x8000), low_bits


def master_value(weight: Tensor, master: Tensor) -> Tensor:
    """The fp32 value that `weight` stands for, given its fp32 copy or its low bits.

    The weight may have been overwritten since the master was stored, and then it prevails.
    """
    widened = weight.float()
    if master.dtype == torch.int16:
        joined = (_bits(widened) + master).to(torch.int32).view(torch.float32)
        return torch.where(joined.isnan(), widened, joined)
    if weight.dtype == torch.bfloat16:
        near = (_bits(master) - _bits(widened)).abs() <= 0x8000
        return torch.where(near & ~master.isnan(), master, widened)
    nearest = master.to(weight.dtype).float()
    equally_near = (master - widened) + (master - nearest) == 0
    return torch.where((widened == nearest) | equally_near, master, widened)
