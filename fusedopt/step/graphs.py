"""Support for CUDA graphs, which keep the addresses they captured and freeze Python options."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedopt import devices
from fusedopt.plan.plan import StepPlan
from fusedopt.state.types import Group, Settings


def move_learning_rate(group: Group) -> None:
    """Make the group's lr a tensor on its parameters' device, where a graph can follow it.

    The old lr is never overwritten, because the user may have kept it as a base rate.
    """
    lr, device = group["lr"], group["params"][0].device if group["params"] else None
    if lr is None or device is None or device.type == "meta" or devices.is_capturing(device):
        return
    if isinstance(lr, Tensor) and lr.device == device:
        return
    # A scheduler could not write to a tensor that was created in inference mode.
    with torch.inference_mode(False):
        # In float64, the tensor gives the same steps as the Python float would.
        is_tensor = isinstance(lr, Tensor)
        group["lr"] = (
            lr.to(device) if is_tensor else torch.full((), lr, dtype=torch.float64, device=device)
        )


class Captures:
    """What an optimizer's graphs read and write, beside its state."""

    def __init__(self, option_names: Collection[str]) -> None:
        self._names = option_names
        #: The options of every capture are kept, so that no replay reads a freed tensor. Changes
        #: are measured against the last capture.
        self.options: list[list[Group]] = []
        self._shared: dict[object, Tensor] = {}

    def sibling(self) -> Captures:
        """The same captures, for a runner whose results must not overwrite this one's."""
        other = Captures(self._names)
        other.options = self.options
        return other

    def record(self, plan: StepPlan, groups: Sequence[Group], settings: Settings) -> None:
        """Note a capture of `plan`. Raise unless its replays would equal ordinary steps."""
        if not settings.capturable:
            raise RuntimeError("capturing a step in a CUDA graph needs capturable=True")
        for key in (batch.key for batch in plan.batches):
            if key.offloaded:
                raise RuntimeError(
                    "a CUDA graph cannot capture a step with offload_state or offload_grads"
                )
            if key.backend.waits_for_device or not devices.is_capturing(key.device):
                raise RuntimeError(
                    f"the {key.backend.name!r} back end on {key.device} cannot be part of this "
                    "CUDA graph: its parameters would not move on replay"
                )
        for index in sorted({info.group for batch in plan.batches for info in batch.infos}):
            if groups[index]["lr"] is not None and not _is_live(groups[index]["lr"]):
                raise RuntimeError(
                    f"lr of group {index} is not on the GPU, so a CUDA graph would freeze it; "
                    "take one ordinary step after assigning it"
                )
        self.options.append([{n: g[n] for n in self._names if n in g} for g in groups])

    def shared_status(self, new: Tensor) -> Tensor:
        """The tensor that all steps use for their gradient status once a graph has been captured.

        `grad_norm` then follows replays as well as ordinary steps. The first `new` one is taken.
        """
        return self._shared.setdefault(new.device, new)

    def copy_of(self, sums: Tensor, number: int) -> Tensor:
        """A copy of `sums`, which is array `number` of a step's measurements.

        Once a graph has been captured, every step copies that array to the same tensor, so that the
        reports follow replays as well as ordinary steps.
        """
        if not self.options:
            return sums.clone()
        key = sums.device, sums.shape, number
        with torch.inference_mode(False):
            return self._shared.setdefault(key, torch.empty_like(sums)).copy_(sums)

    def warn_of_changes(self, groups: Sequence[Group]) -> None:
        for title, old, new in self._pairs(groups):
            if old is not new if _is_live(old) else old != new:
                warnings.warn(
                    f"{title} was replaced after a CUDA graph captured it, and replays will not "
                    "follow; write a tensor in place, or capture again",
                    stacklevel=2,
                )

    def check_loadable(self, groups: Sequence[Group]) -> None:
        for title, old, new in self._pairs(groups):
            if not _is_live(old) and old != new:
                raise RuntimeError(
                    f"a CUDA graph has frozen {title}, and the checkpoint has another; load it "
                    "into a new optimizer and capture again"
                )

    def take_loaded(self, groups: Sequence[Group]) -> None:
        """Write the loaded options into the tensors that the graph reads, and put those back."""
        for _, old, new in self._pairs(groups):
            if _is_live(old):
                old.fill_(float(new))
        for group, captured in zip(groups, self.options[-1] if self.options else (), strict=False):
            group.update(captured)

    def _pairs(self, groups: Sequence[Group]) -> Iterator[tuple[str, Any, Any]]:
        """For each option or beta: its name, its captured value, and its value in `groups`."""
        for index, captured in enumerate(self.options[-1] if self.options else ()):
            for name, old in captured.items():
                new, several = groups[index][name], isinstance(old, tuple | list)
                for pair in zip(old, new, strict=True) if several else [(old, new)]:
                    yield f"{name} of group {index}", *pair


def _is_live(option: Any) -> bool:
    """Whether a replay reads the option's present value."""
    return isinstance(option, Tensor) and not devices.is_host(option.device)
