"""Sharded 8-bit state has the codes of one process, and moves between world sizes."""

import copy

import pytest
import torch
from torch import distributed
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import fusedopt
from tests.distributed.test_dtensors import mesh
from tests.support.bits import assert_same_contents, contents
from tests.support.cases import BF16
from tests.support.ranks import on_ranks, whole
from tests.support.runs import normal
from tests.support.targets import CPU, REFERENCE

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

OPTIONS = dict(lr=0.01, state_dtype="8bit", master_weights=False, stochastic_rounding=True)


def gathered(optimizer):
    return {key: whole(value) for key, value in contents(optimizer).items()}


def under_fsdp2(seeds, load=None, save=None):
    """Few matrices' rows divide by two or by three, and the last leaves a rank with none."""
    torch.manual_seed(0)
    sizes = [(64, 97), (97, 4096), (4096, 8), (8, 521), (521, 4096), (4096, 1)]
    model = torch.nn.Sequential(*(torch.nn.Linear(*size, dtype=BF16) for size in sizes))
    if is_sharded := distributed.is_initialized():
        fully_shard(model, mesh=init_device_mesh("cpu", (distributed.get_world_size(),)))
    optimizer = fusedopt.AdamW(model.parameters(), **OPTIONS)
    if load:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=load)
        saved = dict(model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        set_state_dict(model, optimizer, **saved)
    for seed in seeds:
        optimizer.zero_grad()
        # Only rank 0 has a loss, so that the sum over the ranks is exact.
        if is_sharded:
            model.set_gradient_divide_factor(1)
            model.set_force_sum_reduction_for_comms(True)
        share = not is_sharded or distributed.get_rank() == 0
        (model(normal([(8, 64)], seed)[0].to(BF16)).square().mean() * share).backward()
        optimizer.step()
    if save:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.save(state, checkpoint_id=save)
    return gathered(optimizer)


@pytest.mark.parametrize(("first", "second"), [(2, 3), (3, 2)])
def test_fsdp2_gives_the_bits_of_one_process_and_reshards(first, second, tmp_path):
    alone = under_fsdp2([1, 2])
    assert {"exp_avg_codes 0", "exp_avg 2", "exp_avg_codes 4", "exp_avg_codes 6"} < alone.keys()
    for found in on_ranks(first, under_fsdp2, [1, 2], None, tmp_path):
        assert_same_contents(found, alone)
    for found in on_ranks(second, under_fsdp2, [3, 4], tmp_path):
        assert_same_contents(found, under_fsdp2([1, 2, 3, 4]))


#: A shape, and its placements on a mesh of one and of two dimensions.
TENSORS = [
    ((25, 192), [Shard(1)], [Shard(0), Shard(1)]),
    ((5, 7, 384), [Shard(2)], [Shard(2), Shard(2)]),
    ((5, 7, 384), [Shard(1)], [Replicate(), Shard(1)]),
    ((5, 192, 3, 3), [Shard(1)], [Shard(1), Shard(0)]),
    ((521, 8), [Shard(0)], [Shard(0), Shard(0)]),
    ((87, 48), [Shard(1)], [Shard(0), Shard(1)]),
    ((25, 7, 24), [Shard(1)], [Shard(1), Shard(1)]),
    ((2**19 + 256,), [Shard(0)], [Shard(0), Shard(0)]),
]


def on_mesh(seed, sharded):
    values = [value.to(BF16) for value in normal([shape for shape, *_ in TENSORS], seed)]
    if not sharded:
        return values
    every = (placements[mesh().ndim] for placements in TENSORS)
    pairs = zip(values, every, strict=True)
    return [distribute_tensor(value, mesh(), own, src_data_rank=None) for value, own in pairs]


def trained(sharded, seeds, checkpoint=None, state_dtype="8bit"):
    target = REFERENCE if sharded and distributed.get_rank() == 1 else CPU
    params = on_mesh(0, sharded)
    optimizer = target.optimizer("AdamW", params, state_dtype=state_dtype, master_weights=False)
    if checkpoint:
        optimizer.load_state_dict(copy.deepcopy(checkpoint))
    for seed in seeds:
        for param, grad in zip(params, on_mesh(seed, sharded), strict=True):
            param.grad = grad
        optimizer.step()
    values = {
        f"value {i}": whole(optimizer.state_value(p, "exp_avg")) for i, p in enumerate(params)
    }
    return gathered(optimizer) | values, None if sharded else optimizer.state_dict()


@pytest.mark.parametrize("size", [3, 4])
def test_cuts_along_other_axes(size):
    alone, _ = trained(False, [1, 2])
    assert all(f"exp_avg_codes {index}" in alone for index in range(len(TENSORS)))
    for found, _ in on_ranks(size, trained, True, [1, 2]):
        assert_same_contents(found, alone)


@pytest.mark.parametrize("formats", [("8bit", "8bit"), ("8bit", torch.float32), (BF16, "8bit")])
def test_a_whole_checkpoint_is_cut_into_shards(formats):
    _, checkpoint = trained(False, [1], None, formats[0])
    alone, _ = trained(False, [2], checkpoint, formats[1])
    for found, _ in on_ranks(4, trained, True, [2], checkpoint, formats[1]):
        assert_same_contents(found, alone)


def refuses_a_cut_through_blocks(shape, axis):
    param = distribute_tensor(torch.ones(shape), mesh(), [Shard(axis)], src_data_rank=None)
    param.grad, optimizer = torch.ones_like(param), fusedopt.AdamW([param], state_dtype="8bit")
    with pytest.raises(RuntimeError, match=r"cuts through the blocks .* state_dtype=torch.float32"):
        optimizer.step()
    assert not optimizer.state
    optimizer.param_groups[0]["state_dtype"] = torch.float32
    optimizer.step()


@pytest.mark.parametrize(
    ("shape", "axis"), [((64, 128), 1), ((256, 16), 1), ((2**19,), 0), ((8, 96, 3, 3), 2)]
)
def test_a_cut_through_blocks_is_refused(shape, axis):
    on_ranks(3, refuses_a_cut_through_blocks, shape, axis)


def from_wide_state(folder, how):
    """Earlier releases kept fp32 state for rows of 16, even under `state_dtype="8bit"`."""

    def build(state_dtype):
        torch.manual_seed(0)
        model = torch.nn.Linear(16, 257)
        fully_shard(model, mesh=init_device_mesh("cpu", (distributed.get_world_size(),)))
        return model, fusedopt.AdamW(model.parameters(), state_dtype=state_dtype)

    (model, wide), (own, narrow), (_, expected) = map(build, (torch.float32, "8bit", "8bit"))
    model(normal([(8, 16)], 1)[0]).square().sum().backward()
    wide.step()
    options = StateDictOptions(**how)
    _, state = get_state_dict(model, wide, options=options)
    if not options.full_state_dict:
        dcp.save(state, checkpoint_id=folder)
        dcp.load(state := get_state_dict(own, narrow, options=options)[1], checkpoint_id=folder)
    elif options.broadcast_from_rank0 and distributed.get_rank():
        state = {}
    set_optimizer_state_dict(own, narrow, state, options=options)
    expected.load_state_dict(wide.state_dict())
    found = gathered(narrow)
    assert found["exp_avg_codes 0"].any()
    assert_same_contents(found, gathered(expected))


@pytest.mark.parametrize(
    "how",
    [
        {},
        dict(flatten_optimizer_state_dict=True),
        dict(full_state_dict=True),
        dict(full_state_dict=True, broadcast_from_rank0=True),
    ],
    ids=lambda how: " ".join(how) or "plain",
)
def test_a_sharded_checkpoint_with_wider_state_is_narrowed(how, tmp_path):
    on_ranks(2, from_wide_state, tmp_path, how)
