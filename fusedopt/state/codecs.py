"""How values are stored, and the conversions in plain PyTorch that define the right bits."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from fusedopt.lang.contents import Contents


class Encoding(IntEnum):
    """The number by which kernels know a codec."""

    FP32 = 0
    BF16 = 1
    FP16 = 2
    BF16_STOCHASTIC = 3
    #: Only the reference computes in float64.
    FP64 = 4
    #: The 8-bit encodings, one for each kind of `Contents`.
    SIGNED = 5
    SQUARES = 6
    MAGNITUDES = 7
    #: This describes a parameter's state as a whole: each slot has an 8-bit encoding, or is fp32.
    EIGHT_BIT = 8


#: The dtypes that a parameter or a gradient may have. Complex numbers are pairs of reals.
ENCODINGS = {
    torch.float32: Encoding.FP32,
    torch.bfloat16: Encoding.BF16,
    torch.float16: Encoding.FP16,
    torch.float64: Encoding.FP64,
    torch.complex64: Encoding.FP32,
    torch.complex128: Encoding.FP64,
}


class Codec(NamedTuple):
    """The dtype of a stored tensor, and whether a store rounds at random or to nearest."""

    dtype: torch.dtype
    stochastic: bool = False
    #: What the codes of the 8-bit format stand for. None for any other tensor.
    contents: Contents | None = None

    @property
    def encoding(self) -> Encoding:
        if self.contents:
            return Encoding[self.contents.name]
        return Encoding.BF16_STOCHASTIC if self.stochastic else ENCODINGS[self.dtype]

    def __str__(self) -> str:
        if self.contents:
            return f"8-bit {self.contents.value}"
        return "stochastic " * self.stochastic + str(self.dtype).removeprefix("torch.")


def _bits(value: Tensor) -> Tensor:
    return value.resolve_neg().view(torch.int32).long()


def round_to_bf16(value: Tensor, bias: Tensor | int) -> Tensor:
    """Add `bias` to the low 16 bits of each fp32 magnitude, and keep the high 16."""
    high = ((_bits(value) + bias) >> 16).to(torch.int16).view(torch.bfloat16)
    return torch.where(value.isnan(), torch.nan, high)


def split(value: Tensor) -> tuple[Tensor, Tensor]:
    """A bf16 weight, with ties rounded away from zero, and the int16 that restores `value`."""
    low_bits = torch.where(value.isnan(), 0, _bits(value)).to(torch.int16)
    return round_to_bf16(value, 0x8000), low_bits


def master_value(weight: Tensor, master: Tensor) -> Tensor:
    """The fp32 value that `weight` stands for, given its fp32 copy or its low bits.

    Where the user has overwritten the weight since the master was stored, the weight is used.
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


def recast_master_value(weight: Tensor, master: Tensor) -> Tensor:
    """`master_value` for a weight that was cast to another dtype after its master was stored.

    The master is used wherever the weight still equals the master rounded to 16 bits. Elsewhere the
    user has overwritten the weight, and the weight is used.
    """
    value = weight.to(torch.promote_types(weight.dtype, torch.float32), copy=True)
    for dtype in (torch.bfloat16, torch.float16)[: 1 if master.dtype == torch.int16 else 2]:
        narrow = weight.to(dtype)
        restored = master_value(narrow, master)
        value = torch.where((narrow == weight) & (restored != narrow), restored, value)
        if master.dtype != torch.int16:
            # A cast between the two 16-bit types rounds the master a second time.
            value = torch.where(master.to(dtype).to(weight.dtype) == weight, master, value)
    return value
