"""The 8-bit format in plain PyTorch, which defines the right bits. docs/numerics.md specifies it.

A state called `name` is stored as two uint8 tensors. `name_codes` has a byte for each element, and
`name_exponents` has a byte for each block of 32 or 8 consecutive elements. The key `name` itself
is absent, so that no reader can mistake the codes for values.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedopt.lang.contents import MAGNITUDES, SIGNED, SQUARES, Contents
from fusedopt.lang.extents import BLOCK, Blocks, ShortBlocks
from fusedopt.lang.program import Program

#: The state of a smaller tensor stays in fp32, because eight bits would save little memory.
LEAST_NUMEL = 4096
#: The state of a shorter vector stays in fp32. Such a vector may be a bias or a norm's gain, whose
#: shards could cut through a block. A longer one is assumed to be the flattened parameters that
#: ZeRO and Megatron hand over.
LEAST_VECTOR = 2**19

#: How many low bits of an fp32 bit pattern a code drops.
DROPPED_BITS = {SIGNED: 18, SQUARES: 19, MAGNITUDES: 18}
#: The number of octaves from a block's exponent up to that of its largest magnitude.
OCTAVES_BELOW = {SIGNED: 3, SQUARES: 15, MAGNITUDES: 7}
#: This is added to the bit pattern of a block's largest magnitude before its exponent is read. If
#: that magnitude would exceed the largest code, the sum carries into the next octave, so no value
#: is ever clamped from above.
HEADROOM = {SIGNED: 0x13FFFF, SQUARES: 0x7FFFF, MAGNITUDES: 0x3FFFF}
#: The exponent of a block with a finite value that no code can hold. All its elements read as NaN.
NOT_FINITE = 255

#: The random number that rounds a block of SQUARES or MAGNITUDES advances by these strides from
#: block to block, and from step to step. It favours rounding up by one part in 2^UPWARD_SHIFT.
#: `Dither` in csrc/core/storage.h gives the reasons.
BLOCK_STRIDE, STEP_STRIDE, UPWARD_SHIFT = 0x413F_A9A9, 0x61C8_8647, 6

_INFINITY, _NAN = 0x7F800000, 0x7FC00000
#: Conversions go piece by piece, so that their temporaries stay small.
_PIECE = 2**22


def blocks_of(shape: Sequence[int]) -> Blocks | None:
    """The extent of the exponents for a parameter of this whole shape.

    Returns None if the shape is too small or cannot be cut into blocks, so that state stays in
    fp32.
    """
    if len(shape) == 1:
        return Blocks(f"blocks of {BLOCK}", 0) if shape[0] >= LEAST_VECTOR else None
    # No block crosses the first axis, so a shard of any number of rows holds whole blocks.
    for kind in (Blocks, ShortBlocks) if math.prod(shape) >= LEAST_NUMEL else ():
        for axis in reversed(range(1, len(shape))):
            if math.prod(shape[axis:]) % kind.size == 0:
                return kind(f"blocks of {kind.size}", axis)
    return None


def fits_tiles(program: Program, shape: Sequence[int], blocks: Blocks) -> bool:
    """Whether no block crosses a row of the matrices that `program` walks in tiles."""
    if not program.lines:
        return True
    row = math.prod(shape[-1 if program.lines[0].axis is None else 1 :])
    return row % blocks.size == 0


def keys_of(name: str) -> tuple[str, str]:
    """The keys of the codes and of the exponents."""
    return f"{name}_codes", f"{name}_exponents"


def names_in(keys: Iterable[Any], declared: Iterable[str]) -> set[Any]:
    """A state's keys, with the `declared` name in place of the two keys of its 8-bit form."""
    names = {key: name for name in declared for key in keys_of(name)}
    return {names.get(key, key) for key in keys}


def encode(
    values: Tensor, contents: Contents, noise: Tensor | int, block: int
) -> tuple[Tensor, Tensor]:
    """Encode a flat fp32 tensor as codes and exponents. `noise` has 32 random bits per element."""
    dropped, count = DROPPED_BITS[contents], len(values)
    # An infinity or a NaN must not ruin the rest of its block.
    values = values.nan_to_num(0.0, 0.0, 0.0)
    # Adding zero turns -0 into +0. In an unsigned encoding, any other negative value makes its
    # block NaN.
    magnitudes = _in_blocks(values.abs() if contents is SIGNED else values + 0.0, block)
    peaks = _patterns(magnitudes).amax(1, keepdim=True)
    tops = (peaks.clamp(max=_INFINITY) + HEADROOM[contents]) >> 23
    exponents = torch.where(tops < 255, (tops - OCTAVES_BELOW[contents]).clamp(min=0), NOT_FINITE)
    base = exponents << 23
    if contents is SIGNED:
        # With the base added, small values share its exponent, and so get evenly spaced codes.
        magnitudes = magnitudes + _floats(base)
    distances = (_patterns(magnitudes) - base).clamp(min=0).flatten()[:count]
    codes = (distances + (noise >> (32 - dropped))) >> dropped
    if contents is SIGNED:
        codes |= values.signbit() * 0x80
    codes = torch.where(exponents == NOT_FINITE, 0, _in_blocks(codes, block)).flatten()[:count]
    return codes.to(torch.uint8), exponents.flatten().to(torch.uint8)


def decode(codes: Tensor, exponents: Tensor, contents: Contents, block: int) -> Tensor:
    """The fp32 values of flat codes."""
    count, codes, exponents = len(codes), _in_blocks(codes, block).int(), exponents[:, None].int()
    base = torch.where(exponents == NOT_FINITE, _NAN, exponents << 23)
    if contents is SIGNED:
        magnitudes = _floats(base + ((codes & 0x7F) << DROPPED_BITS[contents])) - _floats(base)
        values = torch.where(codes < 0x80, magnitudes, -magnitudes)
    else:
        values = _floats(base + (codes << DROPPED_BITS[contents]))
    return values.flatten()[:count]


def narrow(
    values: Tensor, contents: Contents, block: int, codes: Tensor, exponents: Tensor
) -> None:
    """Round `values`, of any float dtype and on any device, to the nearest codes."""
    for piece, own_codes, own_exponents in _pieces(values.reshape(-1), codes, exponents, block):
        # Noise that is halfway through its range rounds to nearest.
        encoded = encode(piece.to(codes.device, torch.float32), contents, 2**31, block)
        own_codes.copy_(encoded[0])
        own_exponents.copy_(encoded[1])


def widen(codes: Tensor, exponents: Tensor, contents: Contents, block: int) -> Tensor:
    values = torch.empty(codes.shape, dtype=torch.float32, device=codes.device)
    stored = codes.contiguous(), exponents.to(codes.device).contiguous()
    for piece, own_codes, own_exponents in _pieces(values.view(-1), *stored, block):
        piece.copy_(decode(own_codes, own_exponents, contents, block))
    return values


def _pieces(
    values: Tensor, codes: Tensor, exponents: Tensor, block: int
) -> Iterable[tuple[Tensor, ...]]:
    parts = values.split(_PIECE), codes.view(-1).split(_PIECE)
    return zip(*parts, exponents.view(-1).split(_PIECE // block), strict=True)


def _in_blocks(flat: Tensor, block: int) -> Tensor:
    """A row for each block. Zeros fill the last block of a vector."""
    return torch.nn.functional.pad(flat, (0, -len(flat) % block)).view(-1, block)


def _patterns(values: Tensor) -> Tensor:
    return values.view(torch.int32).long() & 0xFFFF_FFFF


def _floats(patterns: Tensor) -> Tensor:
    return patterns.int().view(torch.float32)
