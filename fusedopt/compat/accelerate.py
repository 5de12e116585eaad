"""Lets accelerate's wrapper of an optimizer show what one of fusedopt's has beyond torch's.

accelerate takes a step for skipped only if its GradScaler never called the optimizer. So it would
miss `skip_nonfinite`, `skip_spikes` and an overflow under GradScaler's fused protocol, and its
scheduler would move on. The wrapper also hides attributes such as `grad_norm`.
"""

from __future__ import annotations

import sys
from typing import Any

from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.compat.redirects import redirect


def extend() -> None:
    """Extend the wrapper as soon as the script has imported accelerate.

    It stays the same around the optimizers of other libraries.
    """
    if redirect.has_submodule("accelerate", "optimizer"):
        redirect.on_import("accelerate.optimizer", _extend_wrapper)


def _extend_wrapper() -> None:
    kind = sys.modules["accelerate.optimizer"].AcceleratedOptimizer
    original = kind.step_was_skipped

    # The flag is read when someone asks for it, so that the step itself never waits for the GPU.
    def step_was_skipped(wrapper: Any) -> bool:
        inner = unwrapped(wrapper)
        return bool(original.fget(wrapper) or (inner and inner.step_skipped))

    def get(wrapper: Any, name: str) -> Any:
        if inner := _owner_of(name, wrapper):
            return getattr(inner, name)
        raise AttributeError(f"{type(wrapper).__name__!r} object has no attribute {name!r}")

    def assign(wrapper: Any, name: str, value: Any) -> None:
        is_wrappers = name in vars(wrapper) or hasattr(type(wrapper), name)
        if not is_wrappers and (inner := _owner_of(name, wrapper)):
            setattr(inner, name, value)
        else:
            object.__setattr__(wrapper, name, value)

    kind.step_was_skipped = property(step_was_skipped, doc=original.__doc__)
    kind.__getattr__, kind.__setattr__ = get, assign


def unwrapped(optimizer: Any) -> FusedOptimizer | None:
    """`optimizer` without accelerate's wrappers, or None if it is another library's.

    There may be several wrappers, since a Trainer adds one each time that it trains.
    """
    module = sys.modules.get("accelerate.optimizer")
    while module and isinstance(optimizer, module.AcceleratedOptimizer):
        optimizer = vars(optimizer).get("optimizer")
    return optimizer if isinstance(optimizer, FusedOptimizer) else None


def _owner_of(name: str, wrapper: Any) -> FusedOptimizer | None:
    """The wrapped optimizer, if it is fusedopt's and has this public attribute."""
    inner = unwrapped(wrapper)
    is_there = inner and (name in vars(inner) or hasattr(type(inner), name))
    return inner if is_there and not name.startswith("_") else None
