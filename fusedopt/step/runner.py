"""Runs a step: finds the plan, fills in this step's addresses and options, and calls the list."""

from __future__ import annotations

import copy
import struct
from array import array
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedopt import devices
from fusedopt._torch import active_tracer, local
from fusedopt.backends.tables.layout import address_of
from fusedopt.distributed.meshes import Meshes
from fusedopt.lang.gradients import GradStatistics
from fusedopt.lang.tracer import trace
from fusedopt.plan import operations as ops, stacks
from fusedopt.plan.backend import Buffers, StepContext
from fusedopt.plan.batch import Batch
from fusedopt.plan.options import OptionTable
from fusedopt.plan.plan import PlanKey, StepPlan
from fusedopt.state.types import Gradients, Group, States
from fusedopt.step import rank_check, validation
from fusedopt.step.counts import GroupCounts
from fusedopt.step.graphs import Captures
from fusedopt.step.guard import Guard
from fusedopt.step.history import StepHistory
from fusedopt.step.inputs import InputReader, StepInputs
from fusedopt.step.kept_buffers import KeptBuffers
from fusedopt.step.known_params import KnownParams
from fusedopt.step.measurements import Measurements

_STATISTICS = trace(GradStatistics())

#: Something that Python changes in a step, such as giving a parameter its first state.
Change = Callable[[], None]


class Runner:
    """What an optimizer remembers from one step to the next. None of it belongs in a checkpoint."""

    def __init__(
        self,
        option_names: Collection[str],
        guard: Guard,
        counts: GroupCounts | None = None,
        history: StepHistory | None = None,
        takes_sparse: bool = False,
    ) -> None:
        self._takes_sparse = takes_sparse
        self.captures = Captures(option_names)
        self._guard, self._history = guard, history
        self._reader, self._known = InputReader(), KnownParams()
        starting_count = counts.starting_count if counts else None
        self._validator = validation.Validator(option_names, starting_count)
        self._forget_last_step()

    def _forget_last_step(self) -> None:
        self.plan: StepPlan | None = None
        self.status: Any = None
        self.measurements: Measurements | None = None
        self._signatures: list[Any] = []
        self._version = self._known.version
        self._votes: rank_check.Votes = ()
        self._kept, self._agreement = KeptBuffers(), rank_check.RankCheck()

    def sibling(self) -> Runner:
        """A stepper that keeps a plan of its own, and shares all that this one has validated.

        It takes only a part of a step, and so keeps no history.
        """
        other = copy.copy(self)
        other._history = None
        other.captures = self.captures.sibling()
        other._forget_last_step()
        return other

    def step(
        self,
        groups: Sequence[Group],
        states: States,
        options: OptionTable,
        gradients: Gradients | list[Tensor | None] | None,
        skip_nonfinite: bool,
        found_inf: Tensor | None = None,
        finish: Change | None = None,
    ) -> None:
        """Take one step of every parameter that has a gradient.

        `gradients` replaces `.grad` if given. It is a function of the parameter, or a list with an
        item for every parameter. `found_inf` is a gradient scaler's overflow flag. `finish` runs
        after the update and inside the same guard, so that Ctrl-C cannot separate the two.
        """
        plan, votes, found = self.plan, self._votes, None
        skips_spikes = bool(options.settings.skip_spikes)
        skip_nonfinite = skip_nonfinite or skips_spikes
        needs_peers = options.needs_norms or skip_nonfinite or found_inf is not None
        if votes:
            self._agreement.check_last_vote()
        try:
            grads = _evaluate(gradients, groups) if callable(gradients) else gradients
            inputs = self._reader.take(groups, options.versions, states, grads)
            if self._takes_sparse and self._signatures != inputs.signatures:
                inputs = self._with_dense_gradients(inputs, groups, states, options)
            statistics = _STATISTICS if options.measures_norm or skip_nonfinite else None
            mode = PlanKey(
                inputs.total,
                len(groups),
                statistics,
                skip_nonfinite,
                found_inf is not None,
                options.has_tensors,
                needs_peers,
                skips_spikes,
            )
            if plan is None or plan.mode != mode or not self._fits(plan, inputs):
                plan, inputs, found = self._new_plan(inputs, groups, states, options, mode)
                votes = rank_check.votes_on(plan, plan.meshes, groups)
            if inputs.may_alias:
                validation.check_gradients_apart(inputs, plan.batches, groups)
            kept = None
            if any(map(devices.is_capturing, plan.workspaces)):
                self.captures.record(plan, groups, options.settings)
                self._kept.drop()
            else:
                if self.captures.options:
                    self.captures.warn_of_changes(groups)
                kept = self._kept.take(plan)
            step = prepare(plan, inputs, options, found_inf, self.captures, kept)
            if plan.may_skip and self._history:
                _attach_history(plan, step, self._history)
        except Exception:
            if needs_peers and (meshes := _meshes_of(groups)):
                self._agreement.veto(rank_check.votes_on(None, meshes, groups))
            raise

        if votes:
            self._vote(votes, plan, step, groups)
        if found or finish or not plan.writes_at_once:
            remember = partial(self._remember, plan, inputs, votes, step)
            self._run_guarded(plan, step, found, remember, finish)
        else:
            read(plan, step)
            # Ctrl-C cannot interrupt a single native call, so this path saves the cost of the
            # guard.
            try:
                write(plan, step)
            except RuntimeError:
                # CUDA may have refused a launch after others had run.
                self._guard.unfinished = "a step"
                raise
            self._remember(plan, inputs, votes, step)
        if plan.may_skip and self._history:
            self._history.watch(step, groups)

    def _fits(self, plan: StepPlan, inputs: StepInputs) -> bool:
        """Whether the last step's plan can serve these tensors, wherever they are now."""
        if self._signatures != inputs.signatures or self._version != self._known.version:
            return False
        # Tensors that have moved may now share memory, in which their updates would race.
        if not inputs.may_overlap or inputs.addresses == plan.addresses:
            return True
        return not inputs.collide((i, b.key.format) for b in plan.batches for i in b.indices)

    def _with_dense_gradients(
        self, inputs: StepInputs, groups: Sequence[Group], states: States, options: OptionTable
    ) -> StepInputs:
        if all(grad.layout == torch.strided for grad in inputs.grads):
            return inputs
        pairs = zip(inputs.params, inputs.grads, strict=True)
        dense = {id(param): grad.detach().to_dense() for param, grad in pairs}
        grads = _evaluate(lambda param: dense.get(id(param)), groups)
        return self._reader.take(groups, options.versions, states, grads)

    def _run_guarded(
        self,
        plan: StepPlan,
        step: StepContext,
        found: validation.Validated | None,
        *last: Change | None,
    ) -> None:
        """Install any new state, run the plan, and make the `last` changes, inside one guard."""
        # A weight that is rewritten must be in place before the plan makes its staging copy.
        reads_late = found is not None and found.rewrites_weights
        if not reads_late:
            read(plan, step)
        with self._guard.writing("a step"):
            for change in found.changes if found else ():
                change()
            if reads_late:
                read(plan, step)
            write(plan, step)
            for change in filter(None, last):
                change()

    def veto(self) -> None:
        """Tell the processes that shared the last step that this one cannot take the next."""
        if self._votes:
            self._agreement.check_last_vote()
            self._agreement.veto(self._votes)

    def confirm_end(self, groups: Sequence[Group]) -> None:
        """After the last bucket of a step inside backward, make sure that no rank has another."""
        if meshes := _meshes_of(groups):
            votes = rank_check.votes_on(None, meshes, groups)
            self._agreement.confirm(votes, lambda: " This rank's backward pass has ended.")

    def _remember(
        self, plan: StepPlan, inputs: StepInputs, votes: rank_check.Votes, step: StepContext
    ) -> None:
        self._kept.keep(step.buffers)
        self.plan, self._signatures, self._votes = plan, inputs.signatures, votes
        self._version = self._known.version
        self.status = step.buffers[plan.status_device].status if plan.status_device else None
        is_measured = plan.measures_norm
        self.measurements = Measurements(plan, step.buffers, self.captures) if is_measured else None

    def _new_plan(
        self,
        inputs: StepInputs,
        groups: Sequence[Group],
        states: States,
        options: OptionTable,
        mode: PlanKey,
    ) -> tuple[StepPlan, StepInputs, validation.Validated | None]:
        """Return a new plan, the snapshot to run it on, and the result of validation if any ran."""
        meshes = _meshes_of(groups) if mode.needs_peers else None
        if (infos := self._known.find(inputs)) is not None:
            return StepPlan(infos, range(len(infos)), mode, meshes), inputs, None
        found = self._validator.validate(inputs, groups, states, options)
        # New or converted state changes the signatures.
        after = self._reader.retake(inputs, groups, options.versions, found.states)
        validation.check_unchanged(inputs, found, after)
        found.changes.append(partial(self._known.add, found.infos, after, states))
        plan = StepPlan(list(found.infos.values()), list(found.infos), mode, meshes)
        return plan, after, found

    def _vote(
        self, votes: rank_check.Votes, plan: StepPlan, step: StepContext, groups: Any
    ) -> None:
        describe = partial(rank_check.describe_gradients, groups, step.params)
        repeat = partial(_all_reduce_zeros, plan)
        failed = self._agreement.confirm(votes, describe, repeat, plan.skips_on_failed_vote)
        if plan.skips_on_failed_vote:
            # Kernels skip the step on a failed vote as they do on a scaler's flag.
            failed = failed.to(plan.status_device, torch.float32)
            step.found_inf = failed if step.found_inf is None else step.found_inf + failed


def refuse_tracing() -> None:
    if tracer := active_tracer():
        raise RuntimeError(
            f"fusedopt cannot run under {tracer}: its kernels write real memory, out of torch's "
            "sight. Take the step outside"
        )


@torch.no_grad()
def _evaluate(gradients: Gradients, groups: Sequence[Group]) -> list[Tensor | None]:
    return [gradients(param) for group in groups for param in group["params"]]


def _meshes_of(groups: Sequence[Group]) -> Meshes | None:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    return Meshes.of(param for group in groups for param in group["params"])


def prepare(
    plan: StepPlan,
    inputs: StepInputs,
    options: OptionTable,
    found_inf: Any,
    captures: Captures,
    kept: dict[torch.device, Buffers] | None = None,
) -> StepContext:
    """Allocate the step's memory and fill in its tables. This writes no parameter and no state."""
    if found_inf is not None and plan.status_device:
        found_inf = torch.as_tensor(
            local(found_inf), dtype=torch.float32, device=plan.status_device
        )
        address_of(found_inf, plan.status_device, "the scaler's found_inf", 4)
    plan.point_at(inputs.addresses)
    buffers = _allocate(plan, captures, kept)
    step = StepContext(inputs.params, inputs.grads, inputs.states, options, found_inf, buffers, {})
    for batch in plan.batches:
        if batch.key.backend.uses_tables:
            _fill_tables(batch, inputs, step)
        if batch.stacks:
            stacks.try_allocation(batch.stacks, options)
    return step


def _attach_history(plan: StepPlan, step: StepContext, history: StepHistory) -> None:
    """Give the status kernel the history's address and `skip_spikes`, in its `controls` words."""
    assert plan.status_device
    step.history = history.on(plan.status_device)
    words = step.buffers[plan.status_device].words
    words[plan.controls] = address_of(step.history, plan.status_device, "the history of steps")
    if limit := step.options.settings.skip_spikes:
        (words[plan.controls + 1],) = struct.unpack("q", struct.pack("d", limit))


def read(plan: StepPlan, step: StepContext) -> None:
    """Run the plan's first operations, which change no parameter and no state."""
    for action in plan.reads:
        action(step)


def write(plan: StepPlan, step: StepContext) -> None:
    """Run the rest of the plan's operations, which include the update."""
    if plan.writes_params:
        # Autograd cannot see a write through an address, and must notice a step before backward.
        torch.autograd.graph.increment_version(step.params)
    for action in plan.writes:
        action(step)


def _allocate(
    plan: StepPlan, captures: Captures, kept: dict[torch.device, Buffers] | None = None
) -> dict[torch.device, Buffers]:
    buffers = {}
    for device, layout in plan.workspaces.items():
        origin, previous = layout.scratch_bytes, None
        if kept:
            workspace, _, address, previous, _, _ = kept[device]
        else:
            workspace = torch.empty(
                origin // 8 + len(layout.words), dtype=torch.int64, device=device
            )
            address = address_of(workspace, device, "the step's workspace") + origin
        status = captures.new_status(device) if plan.status_device else None
        buffers[device] = Buffers(workspace, origin, address, layout.words[:], previous, status)
    return buffers


def _all_reduce_zeros(plan: StepPlan) -> None:
    """Take part in the collectives of `plan`, without reading or writing any parameter."""
    flag = torch.zeros((), device=plan.status_device)
    step = StepContext([], [], [], None, flag, _allocate(plan, Captures()), {})
    for buffers in step.buffers.values():
        buffers.workspace.zero_()
    for operation in plan.operations:
        if isinstance(operation, ops.AllReduce | ops.AllToAll):
            operation(step)


def _fill_tables(batch: Batch, inputs: StepInputs, step: StepContext) -> None:
    tables, buffers = batch.tables, step.buffers[batch.key.device]
    words = buffers.words
    words[tables.options] = array("q", step.options.packed(batch.key).numbers.tobytes())
    batch.write_addresses(words, "grad", inputs.grad_addresses)
    for column in tables.scratch_columns:
        words[column] = array("q", [buffers.address + offset for offset in words[column]])
