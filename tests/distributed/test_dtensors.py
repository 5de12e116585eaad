"""Sharded parameters take the steps that whole ones take."""

import contextlib
import copy
import functools
import math
import re
from unittest import mock

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from fusedopt.step import inputs
from tests.support.bits import assert_same_bits, assert_same_contents, contents
from tests.support.cases import KERNELS, STORAGE, SUMMING, TILED, TYPICAL
from tests.support.ranks import on_ranks, whole
from tests.support.runs import normal
from tests.support.targets import CPU, INTERPRETER, REFERENCE, SHIM

R = Replicate()
#: A shape, and its placements on a mesh of one and of two dimensions. Some shards are uneven, and
#: some are empty.
TENSORS = [
    ((7, 5), [Shard(0)], [Shard(0), Shard(1)]),
    ((3, 601), [Shard(1)], [R, Shard(1)]),
    ((1, 6), [Shard(0)], [Shard(0), Shard(0)]),
    ((4, 1), [Shard(1)], [Shard(1), R]),
    ((5, 4, 3), [Shard(0)], [Shard(2), Shard(0)]),
    ((2, 5, 3), [Shard(1)], [Shard(1), Shard(1)]),
    ((2, 3, 7), [Shard(2)], [R, Shard(2)]),
    # Walked in slabs, unless the shards cut through the short lines.
    ((1030, 2), [Shard(0)], [Shard(0), Shard(1)]),
    ((1, 1100), [Shard(1)], [Shard(0), Shard(1)]),
    ((9,), [Shard(0)], [R, Shard(0)]),
    ((6, 4), [R], [R, R]),
    ((3, 4), None, None),
]
SHAPES = [shape for shape, *_ in TENSORS]
WORLDS = {2: (2,), 3: (3,), 4: (2, 2)}


@functools.cache
def mesh(device="cpu"):
    return init_device_mesh(device, WORLDS[distributed.get_world_size()])


def placed(values, dtype, sharded, device="cpu"):
    tensors = [value.to(device, dtype) for value in values]
    if not sharded:
        return tensors
    every = (placements[mesh().ndim] for placements in TENSORS)
    return [
        tensor if own is None else distribute_tensor(tensor, mesh(device), own, src_data_rank=None)
        for tensor, own in zip(tensors, every, strict=True)
    ]


class Model:
    def __init__(self, name, storage="fp32", target=CPU, sharded=True, **options):
        self.dtype, _, keywords = STORAGE[storage]
        self._placing = self.dtype, sharded, target.device
        self.params = list(map(torch.nn.Parameter, placed(normal(SHAPES, 0), *self._placing)))
        self.optimizer = target.optimizer(name, self.params, **TYPICAL[name] | keywords | options)

    def set_grads(self, seed):
        grads = placed(normal(SHAPES, seed), *self._placing)
        for param, grad in zip(self.params, grads, strict=True):
            param.grad = grad
        return self

    def train(self, seeds):
        for seed in seeds:
            self.set_grads(seed).optimizer.step()
        return self

    def whole(self):
        found = contents(self.optimizer)
        if self.optimizer.grad_norm is not None:
            found["grad_norm"] = self.optimizer.grad_norm
        return {key: whole(value) for key, value in found.items()}


def trained(name, storage, options, targets=(CPU,), steps=3):
    target = targets[distributed.get_rank() % len(targets)]
    model = Model(name, storage, target, **options).train(range(1, steps + 1))
    for param in model.params:
        for key, value in model.optimizer.state[param].items():
            assert isinstance(value, DTensor) == (isinstance(param, DTensor) and value.ndim > 0)
            if isinstance(value, DTensor) and not re.search("_row|_col|accumulator|second_", key):
                assert value.placements == param.placements
    return model.whole()


def assert_as_one_process(size, name, storage, options, targets=(CPU,), steps=3):
    results = on_ranks(size, trained, name, storage, options, targets, steps)
    for result in results:
        assert_same_contents(result, results[0], "on another rank")
    alone = Model(name, storage, sharded=False, **options).train(range(1, steps + 1)).whole()
    if name in SUMMING or options:
        torch.testing.assert_close(results[0], alone, rtol=2e-6, atol=1e-6)
    else:
        assert_same_contents(results[0], alone)


@pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.exhaustive), 3, 4])
def test_every_rule(size, name):
    assert_as_one_process(size, name, "fp32", {})


@pytest.mark.parametrize("storage", ["bf16-master", "bf16-split", "bf16-stochastic"])
@pytest.mark.parametrize("size", WORLDS)
def test_storage(size, storage):
    for name in ("AdamW", "MADGRAD", "SM3"):
        assert_as_one_process(size, name, storage, {})


@pytest.mark.parametrize("size", WORLDS)
def test_clipping_counts_replicas_once(size):
    assert_as_one_process(size, "SGD", "fp32", dict(max_grad_norm=1.0))


@pytest.mark.parametrize("other", [REFERENCE, SHIM, INTERPRETER], ids=lambda target: target.id)
def test_each_back_end_beside_the_cpu_engine(other, monkeypatch):
    """One of the ranks runs it, so the two must also agree on what they exchange."""
    targets = CPU, other.activate(monkeypatch)
    assert_as_one_process(2, "SM3", "bf16-stochastic", {}, targets, steps=1)
    for name in ["Lamb"] if other.slow else ["Lamb", *TILED]:
        assert_as_one_process(2, name, "fp32", {}, targets, steps=2)


def overflowing(name, index, by_scaler):
    target = (CPU, REFERENCE)[distributed.get_rank() % 2]
    model = Model(name, target=target, skip_nonfinite=not by_scaler).train([1])
    before = model.set_grads(2).whole()
    here = distributed.get_rank() == 1
    if by_scaler:
        model.optimizer.found_inf = torch.tensor(float(here))
    elif here:
        grad = model.params[index].grad
        getattr(grad, "_local_tensor", grad).view(-1)[0] = math.inf
    model.optimizer.step()
    after = model.whole()
    for found in (before, after):
        found.pop("grad_norm", None)
    assert_same_contents(after, before)
    return bool(model.optimizer.step_skipped)


@pytest.mark.parametrize(("index", "by_scaler"), [(0, False), (-2, False), (-1, False), (0, True)])
@pytest.mark.parametrize("size", WORLDS)
def test_an_overflow_on_one_rank_skips_on_all(size, index, by_scaler):
    """In a shard, in a replica, in a plain tensor, and in a scaler's flag."""
    assert on_ranks(size, overflowing, "Adafactor", index, by_scaler) == [True] * size


def count_collectives(name, options):
    model = Model(name, **options).train([1]).set_grads(2)
    with mock.patch.object(distributed, "all_reduce", wraps=distributed.all_reduce) as spy:
        model.optimizer.step()
    return spy.call_count


@pytest.mark.parametrize("size", [2, 4])
def test_one_collective_for_each_stage_and_group(size):
    stages = dict.fromkeys(KERNELS, 0) | dict(Lamb=1, LARS=1, NovoGrad=1, SM3=1)
    stages |= dict(
        AdamP=2, SGDP=2, Adafactor=3, Muon=1, StableAdamW=1, CAME=5, NorMuon=5, Prodigy=2
    )
    for name, expected in stages.items():
        for options in ({}, dict(max_grad_norm=1.0, skip_nonfinite=True)):
            count = on_ranks(size, count_collectives, name, options)[0]
            # The statistics take a second all-reduce, because the model has a plain tensor.
            votes, statistics = bool(expected or options), 2 * bool(options)
            assert count == (votes + statistics + expected) * len(WORLDS[size]), name


def refusals():
    for spoil, message in [
        (lambda p: DTensor.from_local(p.full_tensor(), mesh(), [Partial()]), "Partial"),
        (lambda p: p.redistribute(placements=[Shard(1)]), r"Shard\(dim=1\).*redistribute"),
        (lambda p: p.full_tensor(), "no DTensor"),
    ]:
        model = Model("Lamb").train([1])
        before = model.whole()
        model.params[0].grad = spoil(model.params[0].grad)
        with pytest.raises(RuntimeError, match=f"parameter 0 of group 0.*{message}"):
            model.optimizer.step()
        assert_same_contents(model.whole(), before)

    param = torch.nn.Parameter(DTensor.from_local(torch.ones(3), mesh(), [Partial()]))
    param.grad = param.detach().clone()
    with pytest.raises(RuntimeError, match="has the placement Partial"):
        CPU.optimizer("SGD", [param]).step()


def python_snapshots(enabled):
    stand_in = mock.patch.object(inputs, "native_reader", return_value=None)
    return stand_in if enabled else contextlib.nullcontext()


def refusals_with(python):
    with python_snapshots(python):
        refusals()


@pytest.mark.parametrize("python", [False, True], ids=["native", "python"])
def test_other_placements_are_refused_by_name(python):
    on_ranks(2, refusals_with, python)


def resumed_from_whole_tensors(name):
    alone = Model(name, "bf16-master", sharded=False).train([1, 2])
    model = Model(name, "bf16-master")
    model.optimizer.load_state_dict(copy.deepcopy(alone.optimizer.state_dict()))
    for param, value in zip(model.params, placed(alone.params, torch.bfloat16, True), strict=True):
        param.detach().copy_(value.detach())
    assert_same_contents(model.train([3]).whole(), alone.train([3]).whole())
    master = model.optimizer.master_param(model.params[0])
    assert_same_bits(master.full_tensor(), alone.optimizer.master_param(alone.params[0]))


@pytest.mark.parametrize("size", WORLDS)
def test_a_checkpoint_of_whole_tensors_loads_into_shards(size):
    for name in ("AdamW", "SM3"):
        on_ranks(size, resumed_from_whole_tensors, name)


def switched():
    models = [
        Model("SGDScheduleFree", "bf16-master", sharded=s).train([1, 2]) for s in (True, False)
    ]
    for model in models:
        model.optimizer.eval()
    assert_same_contents(*(model.whole() for model in models))


def test_schedule_free_switches_its_shards():
    on_ranks(3, switched)
