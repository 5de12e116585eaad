"""What an optimizer knows of its earlier steps: how many were skipped, and their recent norms.

The gradient status kernel keeps these numbers on the device, so a step never waits for them.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedopt import devices
from fusedopt._torch import local
from fusedopt.plan.status import SPIKE_WINDOW, History, recent_norms
from fusedopt.plan.workspace import StepContext
from fusedopt.state.types import Group, parameter_names

#: With `skip_spikes`, a checkpoint's first group has the recent gradient norms under this key.
WINDOW_KEY = "fusedopt_recent_norms"
#: If steps can be skipped, that group has their number under this key.
SKIPS_KEY = "fusedopt_skipped_steps"
HISTORY_KEYS = (WINDOW_KEY, SKIPS_KEY)

#: A run of this many skipped steps gets a warning. A loss scaler needs fewer to find a good scale,
#: even if it starts at 2^32 and halves the scale each time. The warning comes two checks later.
_LONG_RUN = 40
#: The host checks the length of the current run of skipped steps once in this many steps.
_STEPS_BETWEEN_LOOKS = 10


class _Look(NamedTuple):
    """The copies to the host that one check has started, and that the next check reads."""

    in_a_row: devices.Transfer
    #: The largest magnitude of each gradient, by name. Empty unless the run was already long.
    peaks: dict[str, devices.Transfer]


class StepHistory:
    """Owns the tensor of `status.History`, and warns of long runs of skipped steps.

    The pickles of commit 4472e4d name this class by its module, so it must not be moved.
    """

    _numbers: Tensor | None = None
    _steps, _has_warned = 0, False
    _look: _Look | None = None

    def __init__(self, numbers: Tensor | None = None) -> None:
        self._numbers = numbers

    @property
    def numbers(self) -> Tensor | None:
        """All that a copy of the optimizer needs. None until a step could have been skipped."""
        return self._numbers

    def on(self, device: torch.device) -> Tensor:
        """Return the tensor of `status.History`, which this creates on `device` or moves there."""
        if self._numbers is None or self._numbers.device != device:
            if devices.is_capturing(device):
                raise RuntimeError("take one ordinary step before capturing a CUDA graph")
            with torch.inference_mode(False):
                size = History.WINDOW + SPIKE_WINDOW
                numbers = torch.zeros(size, dtype=torch.float64, device=device)
                self._numbers = numbers if self._numbers is None else numbers.copy_(self._numbers)
        return self._numbers

    def prepare_for_capture(self, lr: object) -> None:
        """Put the history on the GPU that holds `lr`, unless it is on a GPU already."""
        is_ready = self._numbers is not None and not devices.is_host(self._numbers.device)
        if is_ready or not isinstance(lr, Tensor) or lr.is_meta:
            return
        if not (devices.is_host(lr.device) or devices.is_capturing(lr.device)):
            self.on(lr.device)

    def skipped(self) -> Tensor:
        if self._numbers is None:
            return torch.zeros((), dtype=torch.int64, device="cpu")
        return self._numbers[History.SKIPPED].long()

    def window(self) -> list[float]:
        """The norms that `skip_spikes` compares with, oldest first. Waits for the device."""
        return [] if self._numbers is None else recent_norms(self._numbers)

    def restore(self, skipped: int, norms: Sequence[float]) -> None:
        """This writes in place, as a CUDA graph may hold the address."""
        if skipped or norms or self._numbers is not None:
            numbers = self.on(torch.device("cpu")) if self._numbers is None else self._numbers
            norms = norms[-SPIKE_WINDOW:]
            # These are the fields of `History`, in their order.
            values = [skipped, 0, len(norms), *norms]
            numbers[: len(values)] = torch.tensor(values, dtype=torch.float64, device="cpu")

    def count(self, skipped: Tensor) -> None:
        """Count a step for which no kernel has kept the history."""
        numbers = self.on(skipped.device)
        numbers[History.SKIPPED] += skipped
        numbers[History.IN_A_ROW] = (numbers[History.IN_A_ROW] + 1) * skipped

    def watch(self, step: StepContext, groups: Sequence[Group]) -> None:
        """Warn once of each long run of skipped steps. Call this after every step that may skip.

        This never waits for the device. Each check starts a copy to the host, and reads the copy
        that the previous check started, but only if that copy has arrived.
        """
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_LOOKS or step.history is None:
            return
        last = self._look
        if devices.is_capturing(step.history.device) or (last and not _has_arrived(last)):
            return
        run = int(last.in_a_row.read()) if last else 0
        peaks: dict[str, devices.Transfer] = {}
        report = None
        if run < _LONG_RUN:
            self._has_warned = False
        elif last and last.peaks:
            # The previous check fetched the gradients of a step within this run.
            self._has_warned, report = True, last.peaks
        elif not self._has_warned:
            peaks = _peaks(step, groups)
        self._look = _Look(devices.Transfer(step.history[History.IN_A_ROW]), peaks)
        if report:
            values = {name: peak.read() for name, peak in report.items()}
            _warn(run, values, bool(step.options.settings.skip_spikes))


def _has_arrived(look: _Look) -> bool:
    return all(each.has_arrived() for each in (look.in_a_row, *look.peaks.values()))


@torch.no_grad()
def _peaks(step: StepContext, groups: Sequence[Group]) -> dict[str, devices.Transfer]:
    """Start copying each gradient's largest magnitude to the host, by parameter name.

    torch computes these, because a step that only obeys a scaler's flag has no gradient statistics.
    """
    params = (param for group in groups for param in group["params"])
    names = dict(zip(map(id, params), parameter_names(groups), strict=True))
    return {
        names[id(param)]: devices.Transfer(torch.linalg.vector_norm(local(grad), math.inf))
        for param, grad in zip(step.params, step.grads, strict=True)
        if local(grad).numel()
    }


def _warn(run: int, peaks: dict[str, float], skips_spikes: bool) -> None:
    if bad := [name for name, peak in peaks.items() if not math.isfinite(peak)]:
        others = f", and so were {len(bad) - 1} more, which nonfinite_grads() lists" * (
            len(bad) > 1
        )
        clue = f"The gradient of {bad[0]} was infinite or NaN{others}"
    else:
        name = max(peaks, key=peaks.__getitem__)
        causes = "skip_spikes, " * skips_spikes + "another rank's gradients, or a scaler's flag"
        clue = (
            f"This process's gradients were finite, and that of {name} reached {peaks[name]:.3g}; "
            f"the cause may be {causes}"
        )
    warnings.warn(f"at least {run} optimizer steps in a row were skipped. {clue}", stacklevel=2)
