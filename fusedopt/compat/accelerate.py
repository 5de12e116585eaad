"""Tells accelerate about the steps that one of fusedopt's optimizers has skipped.

accelerate takes a step for skipped only if its GradScaler never called the optimizer. So it would
miss `skip_nonfinite`, `skip_spikes` and an overflow under GradScaler's fused protocol, and its
scheduler would move on.
"""

from __future__ import annotations

import sys
from typing import Any

from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.compat.redirects import redirect


def report_skipped_steps() -> None:
    """Extend accelerate's `step_was_skipped` as soon as the script has imported accelerate.

    The property's answer stays the same for the optimizers of other libraries.
    """
    if redirect.has_submodule("accelerate", "optimizer"):
        redirect.on_import("accelerate.optimizer", _extend_wrapper)


def _extend_wrapper() -> None:
    kind = sys.modules["accelerate.optimizer"].AcceleratedOptimizer
    original = kind.step_was_skipped

    # The flag is read when someone asks for it, so that the step itself never waits for the GPU.
    def step_was_skipped(wrapper: Any) -> bool:
        inner = wrapper.optimizer
        return bool(
            original.fget(wrapper) or (isinstance(inner, FusedOptimizer) and inner.step_skipped)
        )

    kind.step_was_skipped = property(step_was_skipped, doc=original.__doc__)
