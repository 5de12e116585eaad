"""The step, from the groups' options to the launch: `Runner.read_options`, then `Runner.step`."""

from __future__ import annotations

import struct
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedopt import devices
from fusedopt._torch import local, refuse_tracing
from fusedopt.distributed.meshes import Meshes
from fusedopt.lang.gradients import GradStatistics
from fusedopt.lang.tracer import trace
from fusedopt.plan import stacks
from fusedopt.plan.options import OptionTable, ReadGroup
from fusedopt.plan.plan import PlanKey, StepPlan
from fusedopt.plan.status import new_status, skip_flag_of
from fusedopt.plan.workspace import StepContext, Workspace
from fusedopt.schema import Schema, checks
from fusedopt.state.layout import address_of
from fusedopt.state.types import Change, Gradients, Group, Settings, States
from fusedopt.step.counts import GroupCounts
from fusedopt.step.graphs import Captures
from fusedopt.step.guard import Guard
from fusedopt.step.history import HISTORY_KEYS, StepHistory
from fusedopt.step.inputs import Listing, StepInputs
from fusedopt.step.measurements import Measurements
from fusedopt.step.planner import OptimizerPlanner, Planner
from fusedopt.step.rank_check import RankCheck
from fusedopt.step.shared_scalars import SharedScalars

_STATISTICS = trace(GradStatistics())


class _Kept(NamedTuple):
    plan: StepPlan
    stream: int
    workspace: Workspace


class Runner:
    """Takes steps, and remembers whatever makes the next one quick.

    `captures` is None if each step is a call of its own, as for the tensor-list functions. Such a
    step keeps no memory, and needs no preparation for a CUDA graph. With `is_part`, each step is
    one bucket of a step inside backward.
    """

    def __init__(
        self,
        planner: Planner,
        guard: Guard,
        captures: Captures | None = None,
        history: StepHistory | None = None,
        counts: GroupCounts | None = None,
        is_part: bool = False,
    ) -> None:
        self.planner, self.guard, self.captures = planner, guard, captures
        self.history, self.counts, self._is_part = history, counts, is_part
        self.options: OptionTable | None = None
        #: What the last step ran, and what it has left on the device for the reports.
        self.plan: StepPlan | None = None
        self.status: Any = None
        self.measurements: Measurements | None = None
        #: The `PlanKey`, the planner's version and the signatures for which `plan` was made.
        self._made_for: object = None
        #: Allocating a workspace takes a tenth of a small model's step, so one is kept with its
        #: plan and its stream. Only on that stream are the two steps' kernels ordered.
        self._kept: _Kept | None = None
        self._ranks, self.shared = RankCheck(), SharedScalars()

    @staticmethod
    def of(
        schema: Schema,
        guard: Guard,
        history: StepHistory | None = None,
        counts: GroupCounts | None = None,
    ) -> Runner:
        planner = OptimizerPlanner(schema, counts)
        return Runner(planner, guard, Captures(schema.options), history, counts)

    def for_part(self) -> Runner:
        """A runner for one bucket. It has a plan of its own, and shares all that was validated."""
        assert self.captures
        return Runner(self.planner, self.guard, self.captures.sibling(), is_part=True)

    def read_options(
        self,
        groups: Sequence[Group],
        states: States,
        settings: Settings,
        shared: Callable[[], Mapping[str, Any]],
        read_group: ReadGroup,
    ) -> OptionTable:
        """Bring the options up to date. `read_group` is called only for a group that has changed.

        `shared` returns the options that hold for all groups in this step, such as the loss scale.
        """
        self.guard.check()
        if self.guard.holds_averages:
            raise RuntimeError(
                "within ema_weights(), the optimizer cannot change the weights: do that outside"
            )
        refuse_tracing()
        options = self.options
        try:
            if options is None or options.settings != settings:
                checks.settings(settings)
                options = self.options = OptionTable(settings, self._keys_beside_options())
            options.refresh(groups, shared(), read_group)
            if self.counts:
                self.counts.before_step(groups, states)
        except (TypeError, ValueError):
            if self.plan and self.plan.meshes:
                self._ranks.check_last()
                self._ranks.report_error(self.plan.meshes)
            raise
        return options

    def step(
        self,
        groups: Sequence[Group],
        states: States,
        options: OptionTable,
        gradients: Gradients | Listing | None,
        skip_nonfinite: bool,
        found_inf: Tensor | None = None,
        finish: Change | None = None,
        ranks_agree: bool = False,
    ) -> StepContext:
        """Take one step of every parameter that has a gradient.

        `gradients` replaces `.grad` if given, and `found_inf` is a gradient scaler's overflow flag.
        `finish` runs after the update and inside the same guard, so Ctrl-C cannot separate the two.
        `ranks_agree` says that `found_inf` is the same on all ranks, so it needs no all-reduce.
        """
        plan, planner = self.plan, self.planner
        # These install any new or converted state.
        state_changes: Sequence[Change] = ()
        skips_spikes = bool(options.settings.skip_spikes)
        skip_nonfinite = skip_nonfinite or skips_spikes
        needs_peers = options.needs_norms or skip_nonfinite
        needs_peers |= found_inf is not None and not ranks_agree
        if plan and plan.meshes:
            self._ranks.check_last()

        # First comes all that can refuse the step. It writes no parameter and no state.
        try:
            inputs = planner.reader.read(groups, options.versions, states, gradients)
            key = PlanKey(
                param_count=inputs.param_count,
                statistics=_STATISTICS if options.measures_norm or skip_nonfinite else None,
                skip_nonfinite=skip_nonfinite,
                skips_spikes=skips_spikes,
                reads_found_inf=found_inf is not None,
                tensor_options=options.has_tensors,
                needs_peers=needs_peers,
                is_part=self._is_part,
            )
            if plan is None or not self._fits(plan, key, inputs):
                plan, inputs, state_changes = planner.plan(inputs, groups, states, options, key)
            if inputs.may_alias and plan.key.updates:
                place = inputs.overwritten_gradient(plan.formats())
                if place is not None:
                    raise RuntimeError(planner.overwritten_gradient(inputs, groups, place))
            context = self._fill_tables(plan, inputs, groups, options, found_inf)
        except Exception:
            if needs_peers and (meshes := Meshes.of_groups(groups)):
                self._ranks.report_error(meshes)
            raise
        if plan.meshes:
            self._ranks.confirm_step(plan, context, groups)
        for action in plan.before_update:
            action(context)

        # Then comes the update. Ctrl-C cannot interrupt one native call, so that needs no guard.
        last: list[Change] = [finish] if finish else []
        if context.shared is not None:
            last.insert(0, partial(self.shared.show, groups, options.settings.capturable))
        if (counts := self.counts) and (plan.batches or counts.is_shared):
            # Some classes, such as FusedAdam, also count the steps in each group. If the step is
            # sure to be taken, the native call stores those counts, and still needs no guard.
            is_sure = plan.update and plan.updates_at_once and not (plan.may_skip or state_changes)
            if is_sure and (assignments := counts.assignments(groups, options.settings)):
                context.assignments = assignments
            else:
                last.insert(0, lambda: counts.advance(groups, skip_flag([self]), options.settings))
        if state_changes or last or not plan.updates_at_once:
            update: Change = partial(self._update, plan, key, inputs, context)
            with self.guard.writing("a step"):
                for change in (*state_changes, update, *last):
                    change()
        else:
            self._update(plan, key, inputs, context)
        if plan.may_skip and self.history:
            self.history.watch(context, groups)
        return context

    def _fits(self, plan: StepPlan, key: PlanKey, inputs: StepInputs) -> bool:
        """Whether the last step's plan can serve these tensors, wherever they are now."""
        if self._made_for != (key, self.planner.version, inputs.signatures):
            return False
        # Tensors that have moved may now share memory, in which their updates would race.
        has_moved = inputs.may_overlap and inputs.addresses != plan.addresses
        return not (has_moved and inputs.collide(plan.formats()))

    def _fill_tables(
        self,
        plan: StepPlan,
        inputs: StepInputs,
        groups: Sequence[Group],
        options: OptionTable,
        found_inf: Tensor | None,
    ) -> StepContext:
        """Get the step's memory, and put its addresses and options into the host's tables."""
        device = plan.status_device
        if found_inf is not None and device:
            found_inf = torch.as_tensor(local(found_inf), dtype=torch.float32, device=device)
            address_of(found_inf, device, "the scaler's found_inf", 4)
        if inputs.addresses != plan.addresses:
            plan.point_at(inputs.addresses)
        workspaces = self._workspaces(plan, groups, options.settings)
        step = StepContext(
            inputs.params, inputs.grads, inputs.states, options, found_inf, workspaces
        )
        for batch in plan.batches:
            batch.lowered.fill(step, inputs.grad_addresses)
            if batch.scratch.stacks:
                stacks.try_allocation(batch.scratch.stacks, options)
        if (lead := plan.joint_lead) and lead.key.program.rule.shared_scalars:
            step.shared = self.shared.before_step(lead.key, groups, options)
        if plan.may_skip and self.history and device:
            # These are the two words of `GradStatus.controls`.
            step.history, words = self.history.on(device), workspaces[device].words
            words[plan.controls] = address_of(step.history, device, "the history of steps")
            if limit := options.settings.skip_spikes:
                (words[plan.controls + 1],) = struct.unpack("q", struct.pack("d", limit))
        return step

    def _workspaces(
        self, plan: StepPlan, groups: Sequence[Group], settings: Settings
    ) -> dict[torch.device, Workspace]:
        captures, may_keep = self.captures, False
        if captures and any(map(devices.is_capturing, plan.workspaces)):
            captures.record(plan, groups, settings)
        elif captures:
            may_keep = plan.reuses_workspace
            if captures.options:
                captures.warn_of_changes(groups)
        workspaces, kept, self._kept = {}, self._kept, None
        for device, layout in plan.workspaces.items():
            stream = devices.current_stream(device)
            if kept and may_keep and kept.plan is plan and kept.stream == stream:
                self._kept, workspace = kept, kept.workspace
            else:
                workspace = layout.allocate(device)
                self._kept = _Kept(plan, stream, workspace) if may_keep else None
            status = new_status(device) if plan.status_device else None
            if captures and captures.options and status is not None:
                status = captures.shared_status(status)
            memory, origin, address, _, _ = workspace
            workspaces[device] = Workspace(memory, origin, address, layout.words[:], status)
        return workspaces

    def _update(self, plan: StepPlan, key: PlanKey, inputs: StepInputs, step: StepContext) -> None:
        if plan.writes_params:
            # Autograd cannot see a write through an address, and must notice a step that comes
            # between a forward pass and its backward pass.
            torch.autograd.graph.increment_version(step.params)
        try:
            for action in plan.update:
                action(step)
        except RuntimeError:
            # CUDA may have refused a launch after others had run.
            self.guard.leave_unfinished("a step")
            raise
        self.plan, self._made_for = plan, (key, self.planner.version, inputs.signatures)
        self.status = step.workspaces[plan.status_device].status if plan.status_device else None
        captures = self.captures if plan.measures_norm else None
        self.measurements = Measurements(plan, step.workspaces, captures) if captures else None

    def _keys_beside_options(self) -> Collection[object]:
        return {"params", "param_names", *HISTORY_KEYS, self.counts and self.counts.key}


def skip_flag(runners: Sequence[Runner]) -> Tensor | None:
    """Whether all these runners skipped their last step, or None if none of them could skip."""
    flags = [skip_flag_of(each.status) for each in runners if each.plan and each.plan.may_skip]
    if len(flags) > 1:
        return torch.stack([flag.to(flags[0].device) for flag in flags]).all()
    return flags[0] if flags else None
