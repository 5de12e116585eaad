"""Turns values from NumPy, OmegaConf and the like into Python's own numbers and containers."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

_PLAIN = (float, int, bool, str, type(None))


def of(value: Any) -> Any:
    """Convert `value` to Python's own numbers and containers.

    A tensor with one number stays a tensor, and a list of plain values stays the same list, because
    the user may go on writing to either. A vector, such as `betas`, becomes a tuple of views.
    """
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Tensor):
        return tuple(value) if value.ndim == 1 and len(value) > 1 else value
    if _package(value) == "numpy":
        value = value.item() if value.size == 1 else value.tolist()
        return tuple(value) if isinstance(value, list) else value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, Mapping):
        return {key: of(item) for key, item in value.items()}
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        return value
    items = [of(item) for item in value]
    if type(value) in (list, tuple) and all(map(operator.is_, items, value)):
        return value
    return items if type(value) is list else tuple(items)


def is_from_config(value: Any) -> bool:
    """Whether `value` comes from OmegaConf or is a NumPy scalar, or is a list with such an item.

    `of` loses nothing in converting such a value, so it is safe even for a user's own key in a
    group.
    """
    if type(value) in (list, tuple):
        return any(map(is_from_config, value))
    return _package(value) == "omegaconf" or (_package(value) == "numpy" and value.ndim == 0)


def _package(value: Any) -> str:
    return type(value).__module__.partition(".")[0]
