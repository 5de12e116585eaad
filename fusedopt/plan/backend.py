"""What a plan hands to a back end, and what a back end must offer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fusedopt.distributed.dtensors import Shard, Sharding
from fusedopt.lang import Rule
from fusedopt.lang.program import Program
from fusedopt.plan.slabs import Slabbing
from fusedopt.state.formats import ParamFormat
from fusedopt.state.layout import Strides
from fusedopt.state.types import State

if TYPE_CHECKING:
    from fusedopt.plan.operations import Kernel


class UnavailableError(RuntimeError):
    """A back end cannot run here. The message gives the cause."""


@dataclass(frozen=True, eq=False)
class BatchKey:
    """What parameters must have in common for one kernel launch to serve them all."""

    device: torch.device
    backend: Backend
    #: The group's rule. `program` is its variant for the parameter's number of axes.
    rule: Rule
    program: Program
    format: ParamFormat
    sharding: Sharding | None
    #: None unless the rule works with lines, and the matrices are too small or thin for tiles.
    slabbing: Slabbing | None


class ParamInfo(NamedTuple):
    """A parameter that has passed validation. It holds no tensor, so it keeps no memory alive."""

    key: BatchKey
    shard: Shard
    group: int
    param_index: int
    rounding_seed: int
    #: The slots, "param" or "grad", that need a staging copy, each with the copy's strides.
    staged: dict[str, Strides]
    #: Whether it has a step count. A tensor that is only scaled or measured has none.
    has_count: bool = False
    #: Its row in the table of elements, with 0 for each address. Empty on the reference back end.
    row: bytes = b""


class Buffers(NamedTuple):
    """One step's memory on one device."""

    #: An int64 tensor. Offsets into it count from byte `origin`, whose address is `address`.
    workspace: Tensor
    origin: int
    address: int
    #: The host's copy of the tables, which `Upload` sends to offset 0.
    words: array[int]
    #: If the workspace was kept from the last step, the words that it still holds. Otherwise None.
    previous_words: array[int] | None
    #: A tensor of four float32 words that holds the two gradient statuses (see `STATUS_BYTES` in
    #: tables/layout.py), or None if the plan computes no status.
    status: Any


@dataclass(slots=True)
class StepContext:
    """Everything that a plan's operations work on during one step."""

    params: list[Tensor]
    grads: list[Tensor]
    states: Sequence[State]
    #: The step's `OptionTable`.
    options: Any
    #: A gradient scaler's overflow flag, as float32 on the device that computes the status.
    found_inf: Tensor | None
    buffers: dict[torch.device, Buffers]
    #: Objects that one operation leaves for a later one. For example, a staging copy is kept under
    #: the key (slot name, index in `params`).
    carried: dict[object, Any]
    #: The tensor with the numbers of `status.History`, if this step updates them.
    history: Tensor | None = None

    def addresses(self, device: torch.device) -> tuple[int, int, int, int, int]:
        """The addresses that a launch needs, with 0 for anything that this step lacks.

        They are those of the workspace's offset 0, `words`, `previous_words`, the status and
        `found_inf`.
        """
        _, _, workspace, words, previous, status = self.buffers[device]
        return (
            workspace,
            words.buffer_info()[0],
            0 if previous is None else previous.buffer_info()[0],
            0 if status is None else status.data_ptr(),
            0 if self.found_inf is None else self.found_inf.data_ptr(),
        )


class WorkspaceView(NamedTuple):
    """An array inside a device's workspace."""

    device: torch.device
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def view(self, step: StepContext) -> Tensor:
        return self.within(step.buffers[self.device])

    def within(self, buffers: Buffers) -> Tensor:
        start = (buffers.origin + self.offset) // self.dtype.itemsize
        end = start + torch.Size(self.shape).numel()
        return buffers.workspace.view(self.dtype)[start:end].view(self.shape)


class Backend(ABC):
    name: str
    #: Whether the back end finds tensors through tables of addresses. The reference does not.
    uses_tables = True
    #: Whether a bound list of kernels is one native call, which no Python exception can cut short.
    launches_at_once = False

    def prepare(self, program: Program, param_format: ParamFormat, numel: int) -> None:
        """Get ready to run `program` on these slots, or raise `UnavailableError`.

        `numel` is the number of elements in the whole step.
        """
        if param_format.tensors["param"].numbers.dtype in (torch.float64, torch.complex128):
            raise UnavailableError("its kernels do not compute in float64")

    @abstractmethod
    def bind(
        self, device: torch.device, kernels: Sequence[Kernel]
    ) -> Callable[[StepContext], None]:
        """Return a function that launches `kernels` in order, without waiting for the device."""

    @abstractmethod
    def describe(self) -> str:
        """A few words on what would run, for `python -m fusedopt info`."""
