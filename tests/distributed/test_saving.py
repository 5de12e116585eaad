"""Every way of saving resumes bit for bit, whichever options the resumed run switches on or off."""

import copy
import itertools
import warnings

import pytest
import torch
from torch import distributed
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import fusedopt
from tests.support.bits import assert_same_bits
from tests.support.cases import BF16, EIGHT_BIT_STORAGE, FP32, STORAGE, TYPICAL
from tests.support.ranks import on_ranks, shards_of
from tests.support.runs import normal
from tests.support.targets import CPU

SHAPES = [(64, 64), (6, 4)]
WAYS = {
    "plain": None,
    "sharded": StateDictOptions(),
    "flattened": StateDictOptions(flatten_optimizer_state_dict=True),
    "full": StateDictOptions(full_state_dict=True),
    "broadcast": StateDictOptions(full_state_dict=True, broadcast_from_rank0=True),
}
SWITCHES = dict(
    max_grad_norm=0.5,
    max_tensor_grad_norm=0.2,
    skip_nonfinite=True,
    skip_spikes=6.0,
    track_norms=True,
)
STORAGES = ["fp32", "bf16-master", "bf16-split", "bf16-stochastic", "bf16-stochastic-8bit"]


def placed(values, dtype):
    mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
    return distribute_tensor(values.to(dtype), mesh, [Shard(0)], src_data_rank=None)


def new_model(dtype):
    return torch.nn.ParameterList(placed(values, dtype) for values in normal(SHAPES, 0))


def build(name, storage, options):
    dtype, _, keywords = (STORAGE | EIGHT_BIT_STORAGE)[storage]
    model = new_model(dtype)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", 'state_dtype="8bit" has no effect')
        return model, CPU.optimizer(name, model.parameters(), **TYPICAL[name] | keywords | options)


def train(model, optimizer, seeds):
    for seed in seeds:
        for param, grad in zip(model, normal(SHAPES, seed), strict=True):
            param.grad = placed(grad, param.dtype)
        optimizer.step()
    optimizer.zero_grad()


def move(old, new, way, folder):
    """Save the first pair of a model and its optimizer, and load the second."""
    if (options := WAYS[way]) is None:
        new[1].load_state_dict(copy.deepcopy(old[1].state_dict()))
    else:
        saved = get_optimizer_state_dict(*old, options=options)
        if options.full_state_dict:
            is_left_out = options.broadcast_from_rank0 and distributed.get_rank()
            saved = {} if is_left_out else copy.deepcopy(saved)
        else:
            checkpoint.save({"optimizer": saved}, checkpoint_id=folder)
            wanted = {"optimizer": get_optimizer_state_dict(*new, options=options)}
            checkpoint.load(wanted, checkpoint_id=folder)
            saved = wanted["optimizer"]
        set_optimizer_state_dict(*new, saved, options=options)
    new[0].load_state_dict(old[0].state_dict())


def assert_alike(actual, expected, when):
    own, other = shards_of(actual), shards_of(expected)
    assert own.keys() == other.keys(), when
    for key in own:
        assert_same_bits(own[key], other[key], f"{key} {when}")


def resume_each(cases, way, folder):
    for number, (name, storage, before, after) in enumerate(cases):
        old, new = build(name, storage, before), build(name, storage, after)
        train(*old, [1, 2])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*but the run goes on with this optimizer's")
            move(old, new, way, folder / str(number))
        when = f"of {name} in {storage}, from {before} to {after}"
        if "skip_spikes" in before and "skip_spikes" in after:
            assert new[1]._history.window() == old[1]._history.window() != [], when
        # torch unflattens only the keys that the optimizer's groups have.
        if "max_tensor_grad_norm" not in after and way == "flattened":
            old[1].max_tensor_grad_norm = None
        for key, value in after.items():
            setattr(old[1], key, value)
        for each in (old, new):
            train(*each, [3])
        assert_alike(new[1], old[1], when)


@pytest.mark.parametrize("way", WAYS)
def test_every_class_and_storage(way, tmp_path, exhaustive):
    classes = (
        itertools.product(TYPICAL, STORAGES)
        if exhaustive
        else zip(TYPICAL, itertools.cycle(STORAGES))
    )
    cases = [(name, storage, {}, {}) for name, storage in classes]
    cases += [("AdamW", storage, SWITCHES, SWITCHES) for storage in STORAGES]
    on_ranks(2, resume_each, cases, way, tmp_path)


@pytest.mark.parametrize("way", WAYS)
def test_each_option_switched_on_or_off(way, tmp_path):
    changes = [pair for on in SWITCHES.items() for pair in (({}, dict([on])), (dict([on]), {}))]
    on_ranks(2, resume_each, [("AdamW", "bf16-split", *pair) for pair in changes], way, tmp_path)


TWINS = {"AdamW": {}, "Adam": {}, "SGD": dict(momentum=0.9), "RMSprop": {}, "Adagrad": {}}


def switch_from_torch(name, way, dtype, options, folder):
    models = [new_model(dtype) for _ in range(3)]
    theirs = getattr(torch.optim, name)(models[0].parameters(), lr=0.01, **TWINS[name])
    train(models[0], theirs, [1, 2])
    kind, resumed = getattr(fusedopt, name), []
    for model, own_way in zip(models[1:], (way, "plain"), strict=True):
        resumed.append(kind(model.parameters(), lr=0.5, **TWINS[name], **options))
        move((models[0], theirs), (model, resumed[-1]), own_way, folder)
        train(model, resumed[-1], [3])
    assert_alike(*resumed, "")
    return resumed[0].param_groups[0]["lr"], resumed[0].max_grad_norm


@pytest.mark.parametrize("options", [{}, SWITCHES], ids=["plain", "guarded"])
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("way", ["sharded", "flattened"])
@pytest.mark.parametrize("kind", TWINS)
def test_a_sharded_checkpoint_of_torch_resumes(kind, way, dtype, options, tmp_path):
    results = on_ranks(2, switch_from_torch, kind, way, dtype, options, tmp_path)
    assert results == [(0.01, options.get("max_grad_norm"))] * 2


def assign_after_loading(key, value, way, folder):
    old, new = (build("AdamW", "bf16-master", {}) for _ in range(2))
    train(*old, [1])
    with pytest.raises(checkpoint.CheckpointException, match=r"Missing key|other kind of master"):
        move(old, build("AdamW", "bf16-master", {key: value}), way, folder / "asked")
    move(old, new, way, folder / "assigned")
    for model, optimizer in (old, new):
        optimizer.param_groups[0][key] = value
        train(model, optimizer, [2])
    assert_alike(new[1], old[1], "")


@pytest.mark.parametrize("way", ["sharded", "flattened"])
@pytest.mark.parametrize("option", [("amsgrad", True), ("master_weights", "split")], ids=str)
def test_an_option_that_adds_state_is_assigned_after_a_sharded_load(option, way, tmp_path):
    on_ranks(2, assign_after_loading, *option, way, tmp_path)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_own_optimizers_still_miss_their_keys(tmp_path):
    param = torch.nn.Parameter(torch.ones(2))
    fusedopt.SGD([param]).state_dict()
    checkpoint.save({"optimizer": torch.optim.SGD([param]).state_dict()}, checkpoint_id=tmp_path)
    wanted = {"optimizer": torch.optim.SGD([{"params": [param], "new": 1}]).state_dict()}
    with pytest.raises(checkpoint.CheckpointException, match="Missing key"):
        checkpoint.load(wanted, checkpoint_id=tmp_path)


def resume_an_average(way, folder):
    averaged = dict(ema_decay=0.5, ema_warmup=True)
    resume_each([("AdamW", "bf16-split", averaged, averaged)], way, folder / "same")
    with pytest.warns(UserWarning, match="'ema_param', which will start afresh"):
        resume_each([("AdamW", "bf16-split", {}, averaged)], way, folder / "new")
    if way in ("sharded", "flattened"):
        with pytest.raises(checkpoint.CheckpointException, match="this load would lose"):
            resume_each([("AdamW", "bf16-split", averaged, {})], way, folder / "lost")
    else:
        resume_each([("AdamW", "bf16-split", averaged, {})], way, folder / "kept")


@pytest.mark.parametrize("way", WAYS)
def test_an_average_of_the_weights_is_never_lost(way, tmp_path):
    on_ranks(2, resume_an_average, way, tmp_path)
