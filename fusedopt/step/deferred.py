"""An integer that depends on what a GPU has decided, and waits for the GPU only when it is read."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


@numbers.Integral.register
class DeferredCount:
    """A number of steps, less those that the GPU skipped. It acts as an int, and pickles as one."""

    def __init__(self, steps: int, skips: Tensor) -> None:
        self._parts: tuple[int, Tensor | None] = steps, skips

    def parts(self) -> tuple[int, Tensor | None]:
        """The steps, and the skips that remain to be subtracted."""
        return self._parts

    def __index__(self) -> int:
        steps, skips = self._parts
        if skips is not None:
            self._parts = steps - int(skips), None
        return self._parts[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return torch.tensor(int(self), device="cpu").numpy().astype(dtype or "int64")

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def _on_int(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    if reflected:
        return lambda count, other: function(other, int(count))
    return lambda count, *others: function(int(count), *others)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    _operator = getattr(operator, f"__{_name}__")
    setattr(DeferredCount, f"__{_name}__", _on_int(_operator))
    setattr(DeferredCount, f"__r{_name}__", _on_int(_operator, reflected=True))
for _name in ("eq", "lt", "le", "gt", "ge", "neg", "pos", "lshift", "rshift"):
    setattr(DeferredCount, f"__{_name}__", _on_int(getattr(operator, _name)))
for _builtin in (abs, bool, divmod, format, hash, repr, round):
    setattr(DeferredCount, f"__{_builtin.__name__}__", _on_int(_builtin))
