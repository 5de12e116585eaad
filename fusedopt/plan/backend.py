"""What a plan needs from a back end."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fusedopt.lang.program import Program, Term
from fusedopt.plan.params import ParamInfo
from fusedopt.plan.status import When
from fusedopt.plan.workspace import StepContext, WorkspaceView
from fusedopt.state.formats import ParamFormat

if TYPE_CHECKING:
    from fusedopt.plan.batch import Batch
    from fusedopt.plan.operations import Kernel, Operation

#: Lists the operations that run a range of a program's sweeps.
Lowering = Callable[[range], Iterable["Operation"]]


class UnavailableError(RuntimeError):
    """A back end cannot run here. The message gives the cause."""


class Backend(ABC):
    """Runs programs. A new plan calls the methods in the order in which they stand here."""

    name: str
    #: Whether a bound list of kernels is one native call, which no Python exception can cut short.
    launches_at_once = False
    #: Whether the host reads results from the device during a step, which no graph can capture.
    waits_for_device = False

    @abstractmethod
    def prepare(self, program: Program, param_format: ParamFormat, numel: int) -> None:
        """Get ready to run `program` on this format, or raise `UnavailableError`.

        `numel` is the number of elements in the whole step.
        """

    def admit(self, info: ParamInfo, tensors: Mapping[str, Tensor], name: str) -> ParamInfo:
        """Check that the `tensors` of the parameter `name` can be reached, and set `info.row`."""
        return info

    @abstractmethod
    def lower(self, batch: Batch) -> LoweredBatch:
        """Place whatever the batch needs in its workspace."""

    @abstractmethod
    def bind(
        self, device: torch.device, kernels: Sequence[Kernel]
    ) -> Callable[[StepContext], None]:
        """Return a function that launches `kernels` in order, without waiting for the device."""

    @abstractmethod
    def describe(self) -> str:
        """A few words on what would run, for `python -m fusedopt info`."""


class LoweredBatch(ABC):
    """A batch in the form in which its back end runs it."""

    @abstractmethod
    def lowering(
        self,
        program: Program,
        sums: WorkspaceView,
        when: When,
        statistics: WorkspaceView | None,
        total_statistics: WorkspaceView | None,
    ) -> Lowering:
        """How to run `program`, which is the batch's own or one that only measures its tensors.

        `sums` receives a row for each of the program's sums. The last two are the gradient
        statistics of this batch and of the whole model, if the step has computed them by then.
        """

    @abstractmethod
    def line_results(self, term: Term) -> Sequence[WorkspaceView]:
        """Where the results of a term over lines are, for one parameter after another."""

    def results(self, term: Term, sums: WorkspaceView) -> Sequence[WorkspaceView]:
        if term.per.is_lines:
            return self.line_results(term)
        offset = sums.offset + 8 * term.slot * sums.shape[1]
        return [WorkspaceView(sums.device, offset, sums.dtype, sums.shape[1:])]

    def tensor_option_copies(self) -> Iterable[Operation]:
        """The operations that fetch options from GPU memory. They run after the upload."""
        return ()

    def point_at(self, addresses: Mapping[str, bytes]) -> None:  # noqa: B027
        """Take note of `StepInputs.addresses`, which hold until the next call."""

    def fill(self, step: StepContext, grad_addresses: bytes) -> None:  # noqa: B027
        """Put what differs from step to step into the host's copy of the workspace."""
