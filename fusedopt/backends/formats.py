"""How values are stored. csrc/core/storage.h has the same numbers."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import torch


class Encoding(IntEnum):
    FP32 = 0
    BF16 = 1
    FP16 = 2
    BF16_STOCHASTIC = 3
    #: On the reference alone.
    FP64 = 4


class Master(IntEnum):
    NONE = 0
    #: An fp32 copy beside the 16-bit weight.
    COPY = 1
    #: The low 16 bits of an fp32 value whose high half is the bf16 weight.
    SPLIT = 2


class Format(NamedTuple):
    """The storage of one parameter and of all that goes with it."""

    param: Encoding
    grad: Encoding
    state: Encoding
    master: Master

    @property
    def stochastic(self) -> bool:
        return Encoding.BF16_STOCHASTIC in (self.param, self.state)


ALL_FP32 = Format(Encoding.FP32, Encoding.FP32, Encoding.FP32, Master.NONE)

#: The dtypes that a parameter or a gradient may have. Complex numbers are pairs of reals.
ENCODINGS = {
    torch.float32: Encoding.FP32,
    torch.bfloat16: Encoding.BF16,
    torch.float16: Encoding.FP16,
    torch.float64: Encoding.FP64,
    torch.complex64: Encoding.FP32,
    torch.complex128: Encoding.FP64,
}

#: Where a parameter's state keeps its master, and as what.
MASTER_KEYS = {Master.COPY: "master_param", Master.SPLIT: "master_low_bits"}
MASTER_DTYPES = {Master.COPY: torch.float32, Master.SPLIT: torch.int16}
