"""Keeps a small workspace from one step to the next.

Allocating a workspace takes a tenth of a small model's step. A kept one also still holds the last
step's tables, so CUDA uploads only the words that changed, and often launches no upload at all.
"""

from __future__ import annotations

import torch

from fusedopt import devices
from fusedopt.plan.backend import Buffers
from fusedopt.plan.plan import StepPlan


class KeptBuffers:
    """Holds the last step's buffers.

    They are reused only on the same stream, because nothing else orders the two steps' kernels.
    """

    def __init__(self) -> None:
        self._plan: StepPlan | None = None
        self._may_keep = False
        self._stream = 0
        self._buffers: dict[torch.device, Buffers] | None = None

    def take(self, plan: StepPlan) -> dict[torch.device, Buffers] | None:
        """Return the last step's buffers if they fit a step of `plan` on the current stream.

        The buffers are forgotten until `keep` is called, because a step that fails leaves their
        contents unknown.
        """
        buffers, self._buffers = self._buffers, None
        if plan is not self._plan:
            self._plan, self._may_keep, buffers = plan, _is_small_and_native(plan), None
        if not self._may_keep:
            return None
        (device,) = plan.workspaces
        last_stream, self._stream = self._stream, devices.current_stream(device)
        return buffers if self._stream == last_stream else None

    def keep(self, buffers: dict[torch.device, Buffers]) -> None:
        """Call this when the step that called `take` has launched all its kernels."""
        if self._may_keep:
            self._buffers = buffers

    def drop(self) -> None:
        """Call this instead of `take` during a graph capture, whose kernels have yet to run."""
        self._plan, self._may_keep, self._buffers = None, False, None


def _is_small_and_native(plan: StepPlan) -> bool:
    """Whether the workspace is small, and the step is one native call, so torch never writes it."""
    return plan.is_small and plan.writes_at_once and not plan.reads and len(plan.workspaces) == 1
