"""The language's primitives on Python floats and on tensors, with the bits that kernels give."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _divide(a: float, b: float) -> float:
    return a / b if b != 0 else a * math.copysign(math.inf, b)


def _powi(base: float, exponent: float) -> float:
    power, remaining = 1.0, int(exponent)
    while remaining > 0:
        if remaining & 1:
            power *= base
        base, remaining = base * base, remaining >> 1
    return power


def _tensor_sqrt(x: Tensor) -> Tensor:
    # torch's own float32 root is not correctly rounded on the CPU.
    return x.double().sqrt().to(x.dtype)


_SHARED: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "abs", "lt", "le", "eq", "ne")
} | {"and": operator.and_, "or": operator.or_}

ON_SCALARS: dict[str, Callable[..., Any]] = _SHARED | {
    "div": _divide,
    "sqrt": lambda x: math.sqrt(x) if x >= 0 else math.nan,
    "powi": _powi,
    "bits": lambda x: float(*struct.unpack("q", struct.pack("d", x))),
    "from_bits": lambda x: struct.unpack("d", struct.pack("q", int(x)))[0],
    "not": operator.not_,
    "where": lambda test, a, b: a if test else b,
}

#: Every operand of these must be a tensor on the device. Given a Python number as the divisor,
#: torch may multiply by its reciprocal, which rounds differently.
ON_TENSORS: dict[str, Callable[..., Any]] = _SHARED | {
    "div": operator.truediv,
    "sqrt": _tensor_sqrt,
    "bits": lambda x: x.float().view(torch.int32).to(x.dtype),
    "from_bits": lambda x: x.to(torch.int32).view(torch.float32).to(x.dtype),
    "not": operator.invert,
    "where": torch.where,
    "spread": lambda x: x,
}
