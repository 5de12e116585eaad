"""Keeps each group's lr in one tensor on its device, where a CUDA graph can follow it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedopt.backends import devices
from fusedopt.runtime.types import Group


class DeviceLearningRates:
    def __init__(self) -> None:
        self._homes: dict[int, Tensor] = {}

    def settle(self, groups: Sequence[Group]) -> None:
        """Move whatever was assigned to a group's "lr" into the tensor that it had before."""
        for index, group in enumerate(groups):
            lr, home = group["lr"], self._homes.get(index)
            if not group["params"]:
                continue
            device = group["params"][0].device
            at_home = home is not None and home.device == device
            # A write during a capture would be repeated by every replay.
            if (at_home and lr is home) or device.type == "meta" or devices.is_capturing(device):
                continue
            if home is None or not at_home:
                if isinstance(lr, Tensor) and lr.device == device:
                    home = lr
                else:
                    # float64, so that the steps are those that a Python float would give.
                    home = torch.empty((), dtype=torch.float64, device=device)
            if home is not lr:
                home.fill_(lr.reshape(()) if isinstance(lr, Tensor) else lr)
            group["lr"] = self._homes[index] = home
