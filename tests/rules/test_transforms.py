"""The result of a rule's `transform` lasts as long as the rule needs it, and no longer."""

from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import fusedopt
from fusedopt.lang import RuleError, peak, transformed
from fusedopt.plan import scratch
from tests.support.bits import assert_same_bits
from tests.support.ranks import on_ranks, whole
from tests.support.targets import INTERPRETER, REFERENCE

SHAPE = (4, 8, 16)


class Doubling(fusedopt.Rule):
    def transform(self, tensors, options):
        return 2 * tensors


@dataclass(frozen=True)
class ReadsLater(Doubling):
    batch_axes = 1

    def update(self, x, o):
        direction = yield transformed(x.grad)
        largest = yield peak(direction)
        x.param -= o.lr * x.transformed / largest


class StepsFirst(Doubling):
    """It yields no reduction itself, but `track_norms` adds two to its first pass."""

    state = ("direction",)
    batch_axes = 1

    def update(self, x, o):
        x.param -= o.lr * x.direction
        x.direction = (yield transformed(x.grad)) / 2


def parameters(dtypes, axes):
    """Zeros with gradients of 1, -1, 1 and so on. An axis of None leaves the tensor whole."""
    mesh, params = init_device_mesh("cpu", (2,)), []
    for index, (dtype, axis) in enumerate(zip(dtypes, axes, strict=True)):
        pair = [torch.full(SHAPE, value, dtype=dtype) for value in (0, (-1) ** index)]
        if axis is not None:
            pair = [distribute_tensor(tensor, mesh, [Shard(axis)]) for tensor in pair]
        params.append(torch.nn.Parameter(pair[0]))
        params[-1].grad = pair[1]
    return params


def after_two_steps(target, rule, dtypes, axes):
    params = parameters(dtypes, axes)
    optimizer = target.optimizer(
        "RuleOptimizer", params, rule=rule, lr=1.0, track_norms=isinstance(rule, StepsFirst)
    )
    with mock.patch.object(scratch, "MOST_STACKED", 1):
        optimizer.step()
        optimizer.step()
    assert len(optimizer.step_plan.batches) == 2
    return [whole(param.detach()) for param in params]


@pytest.mark.parametrize("target", [REFERENCE, INTERPRETER], ids=lambda target: target.id)
@pytest.mark.parametrize(("rule", "distance"), [(ReadsLater(), 2), (StepsFirst(), 1)], ids=str)
@pytest.mark.parametrize(
    ("dtypes", "axes"),
    [
        pytest.param((torch.float32, torch.bfloat16), (0, 0), id="two-dtypes"),
        pytest.param((torch.float32, torch.float32), (0, 0), id="too-large-for-one-batch"),
        pytest.param((torch.float32, torch.float32), (0, None), id="beside-a-whole-tensor"),
        pytest.param((torch.float32, torch.bfloat16), (1, 1), id="gathered"),
    ],
)
def test_each_batch_reads_its_own_result(target, rule, distance, dtypes, axes, monkeypatch):
    for weights in on_ranks(2, after_two_steps, target.activate(monkeypatch), rule, dtypes, axes):
        for weight, dtype, sign in zip(weights, dtypes, (-1, 1), strict=True):
            assert_same_bits(weight, torch.full(SHAPE, sign * distance, dtype=dtype))


def muons_stacks(axis, track_norms):
    """How many batches Muon's plan has, and at how many places their stacks start."""
    params = parameters([torch.float32, torch.bfloat16] * 2, [axis] * 4)
    optimizer = fusedopt.Muon(params, backend="reference", track_norms=track_norms)
    with mock.patch.object(scratch, "MOST_STACKED", 1):
        optimizer.step()
    batches = optimizer.step_plan.batches
    return len(batches), len({batch.scratch.transformed[0].offset for batch in batches})


@pytest.mark.parametrize("track_norms", [False, True])
@pytest.mark.parametrize("axis", [None, 0], ids=["whole", "sharded-experts"])
def test_muons_batches_share_their_scratch_memory(axis, track_norms):
    assert on_ranks(2, muons_stacks, axis, track_norms) == [(4, 1)] * 2


class ReadsAtOnce(Doubling):
    def update(self, x, o):
        x.param -= o.lr * (yield transformed(x.grad + x.transformed))


class ReadsAfterAReduction(Doubling):
    def update(self, x, o):
        largest = yield peak(x.grad)
        x.param -= o.lr * x.transformed / largest


@pytest.mark.parametrize("rule", [ReadsAtOnce(), ReadsAfterAReduction()], ids=lambda r: r.name)
def test_reading_before_any_transform_is_refused(rule):
    with pytest.raises(RuleError, match=r"x\.transformed has no value before"):
        fusedopt.RuleOptimizer([torch.ones(2, 2)], rule, lr=1.0)


def test_a_rule_with_no_transform_may_call_its_state_transformed():
    class Summing(fusedopt.Rule):
        state = ("transformed",)

        def update(self, x, o):
            x.transformed += x.grad
            x.param -= o.lr * x.transformed

    weight = torch.zeros(1)
    weight.grad = torch.ones(1)
    fusedopt.RuleOptimizer([weight], Summing(), lr=1.0, backend="reference").step()
    assert weight == -1
