"""How values are stored, and the conversions in plain PyTorch that define the right bits."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from fusedopt.lang.contents import Contents


class Encoding(IntEnum):
    """The number by which kernels know a number format."""

    FP32 = 0
    BF16 = 1
    FP16 = 2
    BF16_STOCHASTIC = 3
    FP16_STOCHASTIC = 4
    #: Only the reference computes in float64.
    FP64 = 5
    #: The 8-bit encodings, one for each kind of `Contents`.
    SIGNED = 6
    SQUARES = 7
    MAGNITUDES = 8
    #: This describes a parameter's state as a whole: each slot has an 8-bit encoding, or is fp32.
    EIGHT_BIT = 9


#: The dtypes that a parameter or a gradient may have. Complex numbers are pairs of reals.
ENCODINGS = {
    torch.float32: Encoding.FP32,
    torch.bfloat16: Encoding.BF16,
    torch.float16: Encoding.FP16,
    torch.float64: Encoding.FP64,
    torch.complex64: Encoding.FP32,
    torch.complex128: Encoding.FP64,
}


class NumberFormat(NamedTuple):
    """The dtype of a stored tensor, and whether a store rounds at random or to nearest."""

    dtype: torch.dtype
    stochastic: bool = False
    #: What the codes of the 8-bit format stand for. None for any other tensor.
    contents: Contents | None = None

    @property
    def encoding(self) -> Encoding:
        if self.contents:
            return Encoding[self.contents.name]
        return Encoding[ENCODINGS[self.dtype].name + "_STOCHASTIC" * self.stochastic]

    def __str__(self) -> str:
        if self.contents:
            return f"8-bit {self.contents.value}"
        return "stochastic " * self.stochastic + str(self.dtype).removeprefix("torch.")


#: Converting a master takes about 28 bytes of temporaries for each element, so a larger tensor is
#: converted piece by piece.
_PIECE = 2**20

_Conversion = Callable[[Tensor, Tensor], Tensor]


def _pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Cut tensors of one shape alike, into views of at most `_PIECE` elements."""
    shape = tensors[0].shape
    if shape.numel() <= _PIECE:
        yield tensors
        return
    axis = next(axis for axis, length in enumerate(shape) if length > 1)
    for halves in zip(*(tensor.chunk(2, axis) for tensor in tensors), strict=True):
        yield from _pieces(*halves)


def _piece_by_piece(convert: _Conversion) -> _Conversion:
    @functools.wraps(convert)
    def in_pieces(weight: Tensor, master: Tensor) -> Tensor:
        value = torch.empty_like(weight, dtype=torch.promote_types(weight.dtype, torch.float32))
        for piece, *inputs in _pieces(value, weight.detach(), master.detach()):
            piece.copy_(convert(*inputs))
        return value

    return in_pieces


def _bits(value: Tensor) -> Tensor:
    return value.resolve_neg().view(torch.int32).long()


def round_to_bf16(value: Tensor, bias: Tensor | int) -> Tensor:
    """Add `bias` to the low 16 bits of each fp32 magnitude, and keep the high 16."""
    high = ((_bits(value) + bias) >> 16).to(torch.int16).view(torch.bfloat16)
    return torch.where(value.isnan(), torch.nan, high)


def round_at_random(value: Tensor, noise: Tensor, dtype: torch.dtype) -> Tensor:
    """Round fp32 values to bf16 or fp16, given 16 random bits for each."""
    if dtype == torch.bfloat16:
        return round_to_bf16(value, noise)
    # fp16 drops the low 13 bits of a normal value. Its subnormals are as far apart as the values of
    # its lowest normal octave, so they are lifted there and back.
    least_normal = torch.finfo(dtype).smallest_normal
    lift = (value.abs() < least_normal).float() * least_normal
    lifted = (_bits(value.abs() + lift) + (noise >> 3)) & ~0x1FFF
    size = lifted.to(torch.int32).view(torch.float32) - lift
    return torch.where(value.isnan(), value, size.copysign(value)).to(dtype)


def split(value: Tensor) -> tuple[Tensor, Tensor]:
    """A bf16 weight, with ties rounded away from zero, and the int16 that restores `value`."""
    weight = torch.empty_like(value, dtype=torch.bfloat16)
    low_bits = torch.empty_like(value, dtype=torch.int16)
    for piece, own_weight, own_low_bits in _pieces(value, weight, low_bits):
        own_weight.copy_(round_to_bf16(piece, 0x8000))
        own_low_bits.copy_(torch.where(piece.isnan(), 0, _bits(piece)))
    return weight, low_bits


@_piece_by_piece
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


@_piece_by_piece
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
