"""What the benchmark times, and what happens when one contender fails."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

Step = Callable[[], object]

NOT_INSTALLED = "not installed"
LEFT_OUT = "left out"


class Contender(NamedTuple):
    optimizer: Any
    step: Step
    #: Whether a whole training step should use `step_in_backward`.
    in_backward: bool = False

    @property
    def backend(self) -> str | None:
        """What fusedopt's last step ran on, or None for a peer."""
        return " and ".join(sorted(getattr(self.optimizer, "backends_used", ()))) or None


Builder = Callable[[list[Tensor]], Contender]


class NotInstalledError(Exception):
    """A peer's package is absent."""


class FaultError(Exception):
    """A contender's kernel faulted, after which the process cannot use the GPU."""

    def __init__(self, contender: str) -> None:
        super().__init__(f"a kernel of {contender} left the GPU unusable")
        self.contender = contender


class Failures:
    """The contenders that dropped out of one case, so that the others can go on."""

    def __init__(self, device: torch.device, baseline: str) -> None:
        self.reasons: dict[str, str] = {}
        self._device, self._baseline = device, baseline

    @contextlib.contextmanager
    def noted(self, name: str) -> Iterator[None]:
        """Record an exception as the failure of contender `name`.

        The exception still ends the case if the baseline raised it, because every ratio needs the
        baseline's time, or if it left the GPU unusable.
        """
        try:
            yield
            # A kernel's fault is reported only by a later call, which must not be another's.
            wait_for(self._device)
        except NotInstalledError:
            self.reasons[name] = NOT_INSTALLED
        except Exception as error:
            if name == self._baseline:
                raise
            if not is_usable(self._device):
                raise FaultError(name) from error
            traceback.print_exc()
            self.reasons[name] = failure_message(error)


def failure_message(error: Exception) -> str:
    return f"failed: {type(error).__name__}: {error}".splitlines()[0][:200].replace("|", "/")


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def is_usable(device: torch.device) -> bool:
    """After a kernel's fault, such as an illegal address, every CUDA call of the process fails."""
    try:
        wait_for(device)
    except RuntimeError:
        return False
    return True
