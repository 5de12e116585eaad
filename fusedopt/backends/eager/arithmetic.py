"""The primitives and the order of sums, exactly, in Python floats and torch tensors."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedopt.backends.interface import CHUNK, FOLD_LANES, LANES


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
    name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "eq", "ne")
} | {"and": operator.and_, "or": operator.or_}

ON_SCALARS: dict[str, Callable[..., Any]] = _SHARED | {
    "div": _divide,
    "sqrt": lambda x: math.sqrt(x) if x >= 0 else math.nan,
    "powi": _powi,
    "not": operator.not_,
    "where": lambda test, a, b: a if test else b,
}

#: Every operand is a tensor on the device: with a Python number, torch divides inexactly.
ON_ELEMENTS: dict[str, Callable[..., Any]] = _SHARED | {
    "div": operator.truediv,
    "sqrt": _tensor_sqrt,
    "not": operator.invert,
    "where": torch.where,
    "spread": lambda x: x,
}


def _lane_sum(blocks: Tensor) -> Tensor:
    """[..., rounds, lanes] to [...]: each lane in sequence from +0, then neighbours in pairs."""
    lanes = blocks.new_zeros(blocks.shape[:-2] + blocks.shape[-1:])
    for block in blocks.unbind(-2):
        lanes = lanes + block
    while lanes.shape[-1] > 1:
        lanes = lanes[..., 0::2] + lanes[..., 1::2]
    return lanes[..., 0]


def _padded(values: Tensor, multiple: int) -> Tensor:
    return torch.nn.functional.pad(values, (0, -len(values) % multiple))


def fold(values: Tensor) -> float:
    """The sum of a vector of partial sums, in float64."""
    return _lane_sum(_padded(values.double(), FOLD_LANES).reshape(-1, FOLD_LANES)).item()


def ordered_sum(terms: Tensor) -> float:
    """The sum of a tensor's elements: within chunks in their own precision, then folded."""
    return fold(_lane_sum(_padded(terms, CHUNK).reshape(-1, CHUNK // LANES, LANES)))
