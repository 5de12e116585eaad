"""Ranks take the same step, or all of them say why they cannot. None hangs or drifts away."""

import functools
import math
from unittest import mock

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from tests.distributed.test_dtensors import Model, mesh
from tests.support import graphs
from tests.support.bits import assert_same_contents
from tests.support.ranks import on_ranks, shards_of
from tests.support.runs import Run, normal
from tests.support.targets import CPU, GPU_CUDA, GPUS, REFERENCE

COMMUNICATING = [
    ("Lamb", {}),
    ("SM3", {}),
    ("Adafactor", {}),
    ("AdamW", {"max_grad_norm": 1.0}),
    ("AdamW", {"skip_nonfinite": True}),
]


def lacks_one_gradient(model):
    model.params[1].grad = None


def lacks_every_gradient(model):
    model.optimizer.zero_grad()


def has_a_freed_gradient(model):
    model.params[0].grad.to_local().untyped_storage().resize_(0)


def has_a_bad_option(model):
    model.optimizer.param_groups[0]["lr"] = math.nan


#: What goes wrong on rank 1, what that rank says, and what the others say.
MISHAPS = [
    (lacks_one_gradient, "Rank 1 has no gradient for parameter 1 of", "different parameters"),
    (lacks_every_gradient, "Rank 1 has no gradient for .* and 11 more", "different parameters"),
    (has_a_freed_gradient, "freed or shrunk", "another rank met an error"),
    (has_a_bad_option, "lr must be finite", "another rank met an error"),
]


def step_with_a_mishap(target, earlier_steps, name, options, mishap, own_error, others_error):
    model, twin = (Model(name, target=target, **options).train(earlier_steps) for _ in range(2))
    before, group = shards_of(model.set_grads(3).optimizer), model.optimizer.param_groups[0]
    rate, is_culprit = group["lr"], distributed.get_rank() == 1
    if is_culprit:
        mishap(model)
    elif earlier_steps and target.on_gpu:
        with graphs.no_waiting():
            model.optimizer.step()
        assert_same_contents(shards_of(model.optimizer), before)
    with pytest.raises(Exception, match=own_error if is_culprit else others_error):
        model.optimizer.step()
    assert_same_contents(shards_of(model.optimizer), before)
    group["lr"] = rate
    assert_same_contents(*(shards_of(each.train([4, 5]).optimizer) for each in (model, twin)))


def every_mishap(target, earlier_steps, optimizers):
    for name, options in optimizers:
        # Until one step has read the options, a rank cannot know whether the others wait.
        for mishap in MISHAPS if earlier_steps else MISHAPS[:-1]:
            step_with_a_mishap(target, earlier_steps, name, options, *mishap)


@pytest.mark.parametrize("earlier_steps", [[], [1, 2]], ids=["first", "later"])
@pytest.mark.parametrize(
    ("size", "target"),
    [(2, CPU), (2, REFERENCE), *((2, gpu) for gpu in GPUS), (4, CPU), (4, GPU_CUDA)],
    ids=lambda value: getattr(value, "id", None),
)
def test_a_mishap_on_one_rank_is_an_error_on_all(size, target, earlier_steps, exhaustive):
    every = exhaustive or (size == 2 and target != REFERENCE and earlier_steps)
    on_ranks(size, every_mishap, target, earlier_steps, COMMUNICATING[: None if every else 1])


def unused_on_every_rank(target):
    model = Model("Lamb", target=target).train([1, 2])
    for seed in (3, 4):
        lacks_one_gradient(model.set_grads(seed))
        model.optimizer.step()
    return [float(state["step"]) for state in model.train([5, 6]).optimizer.state.values()][:3]


@pytest.mark.parametrize("target", [CPU, GPU_CUDA], ids=lambda target: target.id)
def test_a_gradient_may_be_missing_on_every_rank(target):
    assert on_ranks(2, unused_on_every_rank, target) == [[6, 4, 6]] * 2


def onebit_with_other_gradients(steps):
    run = Run(CPU, "OnebitAdam", normal([4, 4], 0), freeze_step=1).train(range(steps))
    before, grads = shards_of(run.optimizer), normal([4, 4], 9)
    grads[distributed.get_rank()] = None
    with pytest.raises(RuntimeError, match=r"different parameters.*no gradient for parameter"):
        run.step(grads)
    assert_same_contents(shards_of(run.optimizer), before)
    return run.train([10]).params[0].tolist()


@pytest.mark.parametrize("steps", [0, 2], ids=["warm-up", "frozen"])
def test_onebit_adam_never_averages_unrelated_tensors(steps):
    first, second = on_ranks(2, onebit_with_other_gradients, steps)
    assert first == second


@functools.cache
def expert_meshes(device):
    grid = init_device_mesh(device, (2, 2), mesh_dim_names=("a", "b"))
    return init_device_mesh(device, (4,)), grid


def clipped_with_experts(target, experts_differ, has_spanning_mesh):
    world, grid = expert_meshes(target.device)
    row, _ = grid.get_coordinate()
    weight = distribute_tensor(torch.zeros(8), world, [Replicate()], src_data_rank=None)
    expert = DTensor.from_local(torch.zeros(2), grid["b"], [Shard(0)])
    if not has_spanning_mesh:
        weight = DTensor.from_local(torch.zeros(8), grid["a"], [Replicate()])
    params = [torch.nn.Parameter(value) for value in (weight, expert)]
    params[0].grad = torch.full_like(weight, 2.0)
    params[1].grad = torch.full_like(expert, 20.0 * (row if experts_differ else 1))
    optimizer = target.optimizer("SGD", params, lr=1.0, max_grad_norm=1.0)
    optimizer.step()
    return optimizer.grad_norm.item(), params[0].to_local().tolist()


@pytest.mark.parametrize("has_spanning_mesh", [True, False], ids=["world", "two sub-meshes"])
@pytest.mark.parametrize("experts_differ", [True, False], ids=["experts", "copies"])
@pytest.mark.parametrize("target", [CPU, REFERENCE, GPU_CUDA], ids=lambda target: target.id)
def test_one_norm_on_every_rank_with_a_sub_mesh(target, experts_differ, has_spanning_mesh):
    results = on_ranks(4, clipped_with_experts, target, experts_differ, has_spanning_mesh)
    assert results == results[:1] * 4
    assert results[0][0] == pytest.approx(math.sqrt(8 * 2**2 + 4 * 20**2))


def clipped_outside_a_mesh():
    world, pair = expert_meshes("cpu")[0], DeviceMesh("cpu", [0, 1])
    params = [
        torch.nn.Parameter(distribute_tensor(torch.zeros(4), own, [Shard(0)], src_data_rank=None))
        for own in (world, pair)
    ]
    for param, value in zip(
        params[: 2 if distributed.get_rank() < 2 else 1], (1.5, 2), strict=False
    ):
        param.grad = torch.full_like(param, value)
    optimizer = CPU.optimizer("SGD", params, max_grad_norm=1.0)
    optimizer.step()
    return optimizer.grad_norm.item()


def test_one_norm_also_on_ranks_that_are_not_part_of_a_sub_mesh():
    assert on_ranks(4, clipped_outside_a_mesh) == [5] * 4


def listed_in_another_order():
    first, second = (Model("Lamb").set_grads(1).params[0] for _ in range(2))
    named = [("first", first), ("second", second)][:: 1 if distributed.get_rank() else -1]
    with pytest.raises(RuntimeError, match="differ in their list of parameters"):
        CPU.optimizer("Lamb", named).step()


def test_named_parameters_must_come_in_one_order():
    on_ranks(2, listed_in_another_order)


def offloaded(name):
    """FSDP2's CPU offload leaves shards on the CPU under a mesh of another device type."""
    model, twin = (Model(name, "bf16-master") for _ in range(2))
    twin.train([1, 1])
    model.set_grads(1)
    with mock.patch.object(mesh(), "_device_type", "meta", create=True):
        assert mesh().device_type == "meta"
        model.optimizer.step()
        model.optimizer.load_state_dict(model.optimizer.state_dict())
        model.optimizer.step()
    assert model.optimizer.backends_used == {"cpu"}
    assert_same_contents(shards_of(model.optimizer), shards_of(twin.optimizer))


@pytest.mark.parametrize("kind", ["AdamW", "MADGRAD", "SGDScheduleFree"])
def test_state_stays_beside_a_shard_that_is_off_its_meshs_device(kind):
    on_ranks(2, offloaded, kind)


def peer_dies():
    model = Model("Lamb").train([1]).set_grads(2)
    all_reduce = distributed.all_reduce

    def fail_after_the_vote(tensor, *args, **kwargs):
        if tensor.is_floating_point():
            raise RuntimeError("Connection closed by peer")
        all_reduce(tensor, *args, **kwargs)

    with (
        mock.patch.object(distributed, "all_reduce", fail_after_the_vote),
        pytest.raises(RuntimeError, match="closed by peer"),
    ):
        model.optimizer.step()
    for action in (model.optimizer.step, model.optimizer.state_dict):
        with pytest.raises(RuntimeError, match="damaged: a step stopped halfway"):
            action()


def test_a_step_that_a_collective_cuts_short_is_not_saved():
    on_ranks(2, peer_dies)
