"""Makes sure that processes are about to take the same step, before any of them writes.

Otherwise their all-reduces would pair up wrongly, which mixes unrelated numbers, aborts or hangs.
So a step that communicates begins with a **vote**: one small all-reduce on each dimension of a
mesh.

Reading the result would make the host wait for its GPU. So a process whose step is like its last
one **goes ahead** without reading it. If the vote fails, that process's kernels skip the step, and
it raises at its next step.

A process whose step has changed waits for the result, and raises if the vote has failed. Any
process that went ahead is by then waiting in the all-reduces of an ordinary step. To release it,
the waiting process repeats the all-reduces of its own last step before it raises.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, distributed

from fusedopt import devices
from fusedopt.distributed.dtensors import Peers
from fusedopt.distributed.meshes import Meshes
from fusedopt.plan.operations import AllReduce, AllToAll
from fusedopt.plan.options import OptionTable
from fusedopt.plan.plan import StepPlan
from fusedopt.plan.workspace import StepContext
from fusedopt.state.types import Group, Settings, parameter_name, summary

#: For each vote in turn: the processes, and a digest of what they must have in common.
Votes = Sequence[tuple[Peers, int]]

# A ballot holds a digest, its negative, and three flags. The all-reduce takes maxima, so the first
# two add up to zero only if all digests are equal. The flags say that the digests differ, that a
# process met an error, and that a process did not wait for the result.
_DIFFERS, _REFUSED, _WENT_AHEAD = range(3)


def digest(description: object) -> int:
    """A 56-bit hash of `description`. Unlike Python's `hash`, it is the same in every process."""
    return int.from_bytes(hashlib.sha256(repr(description).encode()).digest()[:7], "little")


def _votes_on(plan: StepPlan | None, meshes: Meshes, groups: Sequence[Group] = ()) -> Votes:
    """The votes for a step of `plan`. Each mesh votes on all that decides its all-reduces.

    `plan` is None if this process takes no step.
    """
    names = dict(enumerate(name for group in groups for name in group.get("param_names", ())))
    votes = []
    for mesh in meshes.each:
        outline = None if plan is None else _outline(plan, meshes, mesh.param_indices, names)
        votes += [(peers, digest(outline)) for peers in mesh.peers]
    # Unless the last mesh has every process, one more vote takes its flags to the others.
    last_spans = meshes.everyone == meshes.each[-1].peers
    return votes if last_spans else votes + [(peers, 0) for peers in meshes.everyone]


def _outline(
    plan: StepPlan, meshes: Meshes, param_indices: Container[int], names: Mapping[int, str]
) -> object:
    """The plan as far as it concerns the parameters at `param_indices`."""
    batches = []
    for batch in plan.batches:
        infos = [info for info in batch.infos if info.param_index in param_indices]
        tensors = [
            (each.param_index, names.get(each.param_index), each.shard.whole_shape)
            for each in infos
        ]
        if tensors:
            batches.append((batch.key.program.name, tensors))
    statistics = plan.measures_norm, plan.may_skip, bool(meshes.plain), bool(meshes.on_sub_meshes)
    return batches, plan.key.param_count, plan.key.skips_spikes, statistics


def describe_gradients(groups: Sequence[Group], with_gradient: Sequence[Tensor]) -> str:
    stepped = set(map(id, with_gradient))
    absent = [
        parameter_name(group, group_index, index)
        for group_index, group in enumerate(groups)
        for index, param in enumerate(group["params"])
        if param.requires_grad and id(param) not in stepped
    ]
    if not absent:
        return f" Rank {distributed.get_rank()} has all its gradients."
    return (
        f" Rank {distributed.get_rank()} has no gradient for {summary(absent)}. If another rank "
        "has one, give this rank a gradient of zeros."
    )


class RankCheck:
    """Votes on the steps of one `Runner`."""

    def __init__(self) -> None:
        #: These describe the last step whose vote passed: its votes, the ballots to send when going
        #: ahead with the same votes, and a function that repeats the step's other collectives.
        self._votes: Votes | None = None
        self._ballots: list[Tensor] = []
        self._repeat: Callable[[], None] = lambda: None
        #: Returns the flags of a vote that the host has not read yet.
        self._unread: Callable[[], list[int]] | None = None
        #: The last plan, and its votes.
        self._planned: tuple[StepPlan, Votes] | None = None

    def check_last(self) -> None:
        """Raise if the last step went ahead of a vote that failed."""
        if self._unread and not devices.is_capturing(self._ballots[-1].device):
            flags, self._unread = self._unread(), None
            if flags[_DIFFERS] or flags[_REFUSED]:
                self._votes = None
                raise _error(flags, "the previous step changed nothing on any rank", "")

    def confirm_step(self, plan: StepPlan, step: StepContext, groups: Sequence[Group]) -> None:
        """Raise, or else have the kernels skip `step`, unless all processes take the same step."""
        assert plan.meshes
        if self._planned is None or self._planned[0] is not plan:
            self._planned = plan, _votes_on(plan, plan.meshes, groups)
        describe = partial(describe_gradients, groups, step.params)
        repeat = partial(_repeat_collectives, plan)
        failed = self.confirm(self._planned[1], describe, repeat, plan.skips_on_failed_check)
        if plan.skips_on_failed_check:
            # Kernels skip the step on a failed vote as they do on a scaler's flag.
            failed = failed.to(plan.status_device, torch.float32)
            step.found_inf = failed if step.found_inf is None else step.found_inf + failed

    def confirm_end(self, meshes: Meshes) -> None:
        """After the last bucket of a step inside backward, make sure that no rank has another."""
        self.confirm(_votes_on(None, meshes), lambda: " This rank's backward pass has ended.")

    def confirm(
        self,
        votes: Votes,
        describe: Callable[[], str],
        repeat: Callable[[], None] = lambda: None,
        may_go_ahead: bool = False,
    ) -> Tensor:
        """Vote, and raise if that fails. `describe` says what this process steps, for the error.

        If `may_go_ahead`, a vote like the last is not waited for. Kernels must then read the
        returned flag, which is set if the vote has failed.
        """
        device = torch.device(votes[-1][0].device_type)
        if may_go_ahead and votes == self._votes:
            result = _count(votes, self._ballots)
            if not devices.is_capturing(result.device):
                self._unread = devices.Transfer(result).read
        elif may_go_ahead and devices.is_capturing(device):
            raise RuntimeError("take one ordinary step with these gradients before capturing it")
        else:
            result = _count(votes, _ballots(votes))
            if (flags := result.tolist())[_DIFFERS] or flags[_REFUSED]:
                self._give_up(flags)
                raise _error(flags, "this step changes nothing on any rank", describe())
            self._votes, self._ballots = votes, _ballots(votes, _WENT_AHEAD) if may_go_ahead else []
        self._repeat = repeat
        return result[_DIFFERS] | result[_REFUSED]

    def report_error(self, to: Meshes | Peers) -> None:
        """Tell the other processes that this one has met an error, so that they do not wait."""
        votes = _votes_on(None, to) if isinstance(to, Meshes) else [(to, 0)]
        if not devices.is_capturing(torch.device(votes[-1][0].device_type)):
            self._give_up(_count(votes, _ballots(votes, _REFUSED)).tolist())

    def _give_up(self, flags: list[int]) -> None:
        self._votes = None
        if flags[_WENT_AHEAD]:
            self._repeat()


def _repeat_collectives(plan: StepPlan) -> None:
    """Take part in the collectives of `plan`, without reading or writing any parameter."""
    workspaces = {device: layout.allocate(device) for device, layout in plan.workspaces.items()}
    for workspace in workspaces.values():
        workspace.memory.zero_()
    flag = torch.zeros((), device=plan.status_device)
    step = StepContext([], [], [], OptionTable(Settings()), flag, workspaces)
    for operation in plan.operations:
        if isinstance(operation, AllReduce | AllToAll):
            operation(step)


def _ballots(votes: Votes, set_flag: int | None = None) -> list[Tensor]:
    flags = [int(flag == set_flag) for flag in range(3)]
    return [torch.tensor([own, -own, *flags], device=peers.device_type) for peers, own in votes]


def _count(votes: Votes, ballots: list[Tensor]) -> Tensor:
    """Run the all-reduce of each vote, and return the flags.

    Each ballot carries the flags of the earlier votes, so that a failure reaches every process.
    """
    flags = ballots[0][2:]
    for (peers, _), own in zip(votes, ballots, strict=True):
        ballot = torch.cat([own[:2], flags.to(own.device)])
        distributed.all_reduce(ballot, distributed.ReduceOp.MAX, peers.group)
        flags = ballot[2:]
        flags[_DIFFERS].bitwise_or_(ballot[:2].sum() != 0)
    return flags


def _error(flags: list[int], outcome: str, own_step: str) -> RuntimeError:
    if flags[_REFUSED]:
        return RuntimeError(f"another rank met an error in the optimizer's step, so {outcome}")
    return RuntimeError(
        "the ranks have gradients for different parameters, or differ in their list of parameters "
        f"or in whether they clip or skip, so {outcome}.{own_step}"
    )
