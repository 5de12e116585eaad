"""Numbers that depend on what a GPU has computed, and wait for the GPU only when they are read."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _Deferred:
    """Computes and compares as its `value`, and pickles as that."""

    def value(self) -> Any:
        raise NotImplementedError

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        kind = torch.int64 if isinstance(value := self.value(), int) else torch.float64
        array = torch.tensor(value, dtype=kind, device="cpu").numpy()
        return array.astype(dtype or array.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(value := self.value()), (value,)


@numbers.Integral.register
class DeferredCount(_Deferred):
    """A number of steps, less those that the GPU skipped."""

    def __init__(self, steps: int, skips: Tensor) -> None:
        self._parts: tuple[int, Tensor | None] = steps, skips

    def parts(self) -> tuple[int, Tensor | None]:
        """The steps, and the skips that remain to be subtracted."""
        return self._parts

    def value(self) -> int:
        steps, skips = self._parts
        if skips is not None:
            self._parts = steps - int(skips), None
        return self._parts[0]

    __index__ = value


@numbers.Real.register
class DeferredFloat(_Deferred):
    """One element of a vector."""

    def __init__(self, values: Tensor, index: int) -> None:
        self._values, self._index = values, index

    def value(self) -> float:
        return float(self._values[self._index])


def _on_value(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    if reflected:
        return lambda number, other: function(other, number.value())
    return lambda number, *others: function(number.value(), *others)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    _operator = getattr(operator, f"__{_name}__")
    setattr(_Deferred, f"__{_name}__", _on_value(_operator))
    setattr(_Deferred, f"__r{_name}__", _on_value(_operator, reflected=True))
for _name in ("eq", "lt", "le", "gt", "ge", "neg", "pos", "lshift", "rshift"):
    setattr(_Deferred, f"__{_name}__", _on_value(getattr(operator, _name)))
for _builtin in (abs, bool, divmod, float, format, hash, int, repr, round, math.trunc):
    setattr(_Deferred, f"__{_builtin.__name__}__", _on_value(_builtin))
