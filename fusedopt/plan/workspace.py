"""The memory that a step works in: one block on each device, called its workspace."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedopt.plan.options import OptionTable
from fusedopt.state.layout import Strides, address_of
from fusedopt.state.types import State


class WorkspaceLayout:
    """Lays out a workspace while a plan is built.

    Tables grow upwards from offset 0 and scratch memory grows downwards, so that each can be placed
    before the size of the other is known. Only the tables are uploaded.
    """

    def __init__(self) -> None:
        # The first word stays zero. Kernels that never skip read it as their gradient status.
        self.words, self.scratch_bytes = array("q", [0]), 0

    def append(self, words: bytes) -> int:
        """Add to the uploaded words, and return the index of the first new one."""
        self.words.frombytes(words)
        return len(self.words) - len(words) // 8

    def reserve(self, nbytes: int) -> int:
        """Return the offset of new scratch memory, aligned for 16-byte accesses."""
        self.scratch_bytes += -(-nbytes // 16) * 16
        return -self.scratch_bytes

    def allocate(self, device: torch.device) -> Workspace:
        size = self.scratch_bytes // 8 + len(self.words)
        memory = torch.empty(size, dtype=torch.int64, device=device)
        address = address_of(memory, device, "the step's workspace") + self.scratch_bytes
        return Workspace(memory, self.scratch_bytes, address, self.words, None)


class Workspace(NamedTuple):
    """One step's memory on one device."""

    #: An int64 tensor. Offsets into it count from byte `origin`, whose address is `address`.
    memory: Tensor
    origin: int
    address: int
    #: The host's copy of the tables, which `Upload` sends to offset 0.
    words: array[int]
    #: The tensor with the gradient status of status.py, or None if the plan computes none.
    status: Any


@dataclass(slots=True)
class StepContext:
    """Everything that a plan's operations work on during one step."""

    params: list[Tensor]
    grads: list[Tensor]
    states: Sequence[State]
    options: OptionTable
    #: A gradient scaler's overflow flag, as float32 on the device that computes the status.
    found_inf: Tensor | None
    workspaces: dict[torch.device, Workspace]
    #: The tensor with the numbers of `status.History`, if this step updates them.
    history: Tensor | None = None
    #: The optimizer's shared scalars, if its rule has any.
    shared: Any = None
    #: A back end that `launches_at_once` does `target[key] = value` for each of these triples, in
    #: the same native call as its launches.
    assignments: list[tuple[Any, Any, Any]] = field(default_factory=list)
    #: Objects that one operation leaves for a later one.
    carried: dict[object, Any] = field(default_factory=dict)

    def addresses(self, device: torch.device) -> tuple[int, int, int, int]:
        """The addresses of the workspace, its `words`, the status and `found_inf`. 0 means none."""
        _, _, workspace, words, status = self.workspaces[device]
        return (
            workspace,
            words.buffer_info()[0],
            0 if status is None else status.data_ptr(),
            0 if self.found_inf is None else self.found_inf.data_ptr(),
        )


class WorkspaceView(NamedTuple):
    """An array with no gaps inside a device's workspace. Without `strides`, it is row-major."""

    device: torch.device
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: Strides | None = None

    def view(self, step: StepContext) -> Tensor:
        return self.within(step.workspaces[self.device])

    def within(self, workspace: Workspace) -> Tensor:
        start = workspace.origin + self.offset
        end = start + torch.Size(self.shape).numel() * self.dtype.itemsize
        flat = workspace.memory.view(torch.uint8)[start:end].view(self.dtype)
        return flat.as_strided(self.shape, self.strides) if self.strides else flat.view(self.shape)
