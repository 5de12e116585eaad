"""Lets the groups follow the one tensor that a script has given as their `lr`.

Schedulers write each group's rate in place, so groups that shared a tensor would all get the last
group's rate. Each later group therefore has a copy, which follows the original unless something
has written to both.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedopt import devices
from fusedopt._torch import version


@dataclass
class RateCopy:
    original: Tensor
    copy: Tensor
    #: The stamps of the two tensors when `follow` last saw them.
    _seen: tuple[Any, Any]
    _had_own_value: bool = False

    @staticmethod
    def of(original: Tensor, copy: Tensor) -> RateCopy:
        return RateCopy(original, copy, (_stamp(original), _stamp(copy)))

    def follow(self) -> None:
        is_written = _stamp(self.copy) != self._seen[1]
        self._had_own_value |= is_written
        if devices.is_capturing(self.copy.device):
            # A replay cannot tell who wrote what, so it goes by what has happened so far.
            follows = not self._had_own_value and self.original.device == self.copy.device
        else:
            follows = not is_written and _stamp(self.original) != self._seen[0]
        if follows:
            with torch.inference_mode():
                self.copy.copy_(self.original)
        self._seen = _stamp(self.original), _stamp(self.copy)


def _stamp(rate: Tensor) -> Any:
    """Changes with each write. A write through `.data` shows only in the value."""
    return rate.is_inference() or version(rate), devices.is_host(rate.device) and rate.item()
