"""Two ranks on GPUs give the bits that they give on CPUs: a sum of two has only one order."""

import contextlib
import math
from unittest import mock

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import fusedopt
from fusedopt.step import in_backward
from tests.distributed.test_dtensors import Model, mesh
from tests.distributed.test_onebit import SHAPES, own_seeds
from tests.gpu.test_devices import assert_onebit_adam_as_on_the_cpu
from tests.support import graphs
from tests.support.bits import assert_same_contents
from tests.support.cases import BF16, TILED
from tests.support.models import network
from tests.support.offload import small_ring
from tests.support.ranks import NCCL, on_ranks, shards_of
from tests.support.runs import Run, normal
from tests.support.targets import CPU

pytestmark = pytest.mark.gpu


def sharded_steps(target):
    for name in ("AdamW", "Lamb", *TILED):
        options = dict(max_grad_norm=1.0, skip_nonfinite=True)
        models = [Model(name, "bf16-master", t, **options).train([1, 2]) for t in (target, CPU)]
        for model in models:
            grad = model.set_grads(3).params[0].grad.to_local()
            grad[0, 0] = math.inf if distributed.get_rank() == 1 else 0
            with graphs.no_waiting():
                model.optimizer.step()
            assert model.optimizer.step_skipped
        assert_same_contents(*(shards_of(model.train([4]).optimizer) for model in models), name)


def copy_gradients(source, target):
    for param, twin in zip(source.parameters(), target.parameters(), strict=True):
        twin.grad = torch.empty_like(twin)
        twin.grad.to_local().copy_(param.grad.to_local())


def fsdp2_steps(target):
    """The model on the CPU is handed the gradients of the other."""
    models = [
        fully_shard(network(BF16), mesh=init_device_mesh(t.device, (2,))) for t in (target, CPU)
    ]
    optimizers = [
        t.optimizer("Lamb", model.parameters(), max_grad_norm=1.0)
        for t, model in zip((target, CPU), models, strict=True)
    ]
    for seed in own_seeds(1, 2, 3):
        optimizers[0].zero_grad()
        models[0](normal([(16, 8)], seed)[0].to(target.device, BF16)).square().mean().backward()
        copy_gradients(*models)
        for optimizer in optimizers:
            optimizer.step()
    assert_same_contents(*map(shards_of, optimizers))


def onebit_steps(target):
    runs = [Run(t, "OnebitAdam", normal(SHAPES, 0), freeze_step=2) for t in (target, CPU)]
    assert_same_contents(*(run.train(own_seeds(1, 2, 3, 4)).optimizer for run in runs))


@pytest.mark.parametrize(
    "steps",
    [sharded_steps, pytest.param(fsdp2_steps, marks=pytest.mark.simulate_triton), onebit_steps],
)
def test_over_nccl(gpu, steps):
    on_ranks(2, steps, gpu)


def onebit_steps_on_two_devices():
    own_gpu = f"cuda:{torch.cuda.current_device()}"
    for places in ((own_gpu, "cpu", own_gpu), ("cpu", own_gpu, "cpu")):
        assert_onebit_adam_as_on_the_cpu(places, own_seeds(1, 2, 3, 4))


def test_onebit_adam_exchanges_tensors_of_several_devices():
    on_ranks(2, onebit_steps_on_two_devices, world=NCCL)


def trained_under_fsdp2(name, options, inside, **sharding):
    """Each layer is sharded apart, so FSDP2 overlaps them on its own streams."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
    for module in (*model, model):
        fully_shard(module, mesh=mesh("cuda"), **sharding)
    optimizer = getattr(fusedopt, name)(model.parameters(), lr=0.01, **options)
    before = shards_of(optimizer)
    for batch in [normal([(4, 8)], seed)[0].cuda() for seed in own_seeds(1, 2, 3)]:
        with optimizer.step_in_backward() if inside else contextlib.nullcontext():
            model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    after = shards_of(optimizer)
    assert all(after[key].isfinite().all() and not after[key].equal(before[key]) for key in before)
    return after


def assert_inside_backward_as_after_it(bucket_bytes, name, options, **sharding):
    with mock.patch.object(in_backward, "BUCKET_BYTES", bucket_bytes):
        results = [trained_under_fsdp2(name, options, way, **sharding) for way in (True, False)]
    assert_same_contents(*results)


each_bucket_size = pytest.mark.parametrize("bucket_bytes", [1, 500, 2**25])


@each_bucket_size
@pytest.mark.parametrize(
    ("kind", "options"),
    [("AdamW", {}), ("Lamb", dict(track_norms=True)), ("Muon", dict(use_muon=None))],
)
def test_fsdp2_steps_inside_backward(kind, options, bucket_bytes):
    on_ranks(2, assert_inside_backward_as_after_it, bucket_bytes, kind, options, world=NCCL)


def offloaded_steps_inside_backward(bucket_bytes):
    """Before torch 2.13, FSDP2 calls a gradient's hooks as soon as its download has been queued."""
    to = torch.Tensor.to

    def never_blocking(tensor, *args, **kwargs):
        return to(tensor, *args, **kwargs | dict.fromkeys(kwargs.keys() & {"non_blocking"}, True))

    with mock.patch.object(torch.Tensor, "to", never_blocking):
        policy = CPUOffloadPolicy()
        assert_inside_backward_as_after_it(bucket_bytes, "AdamW", {}, offload_policy=policy)


@each_bucket_size
def test_a_step_inside_backward_waits_for_offloaded_gradients(bucket_bytes):
    on_ranks(2, offloaded_steps_inside_backward, bucket_bytes, world=NCCL)


def offloaded_steps():
    """The twin's mesh is on the CPU, and it is handed the offloaded model's gradients."""
    policy, meshes = CPUOffloadPolicy(), [init_device_mesh(d, (2,)) for d in ("cuda", "cpu")]
    model = fully_shard(network(BF16), mesh=meshes[0], offload_policy=policy)
    twin = fully_shard(network(BF16), mesh=meshes[1])
    optimizers = [fusedopt.Lamb(each.parameters(), max_grad_norm=1.0) for each in (model, twin)]
    for seed in own_seeds(1, 2, 3):
        optimizers[0].zero_grad()
        model(normal([(16, 8)], seed)[0].to("cuda", BF16)).square().mean().backward()
        copy_gradients(model, twin)
        for optimizer in optimizers:
            optimizer.step()
    assert optimizers[0].backends_used == {"cpu"}
    assert {shard.device.type for shard in shards_of(optimizers[0]).values()} == {"cpu"}
    assert_same_contents(*map(shards_of, optimizers))


def test_fsdp2_with_cpu_offload():
    on_ranks(2, offloaded_steps, world=NCCL)


def with_offload(offloads, kind, options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        *(torch.nn.Linear(*size) for size in ((64, 401), (401, 64), (64, 1)))
    )
    for module in (*model, model):
        fully_shard(module, mesh=mesh("cuda"))
    optimizer = fusedopt.create(
        kind, model.parameters(), lr=0.01, max_grad_norm=0.1, offload_state=offloads, **options
    )
    scaler, before = torch.amp.GradScaler(init_scale=4.0), shards_of(optimizer)
    for step, seed in enumerate(own_seeds(1, 2, 3)):
        for batch in normal([(4, 64)] * 2, seed):
            loss = model(batch.cuda()).square().mean() * (math.inf if step == 1 else 1)
            with optimizer.offload_grads() if offloads else contextlib.nullcontext():
                scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    after = shards_of(optimizer)
    assert scaler.get_scale() == 2
    assert all(value.isfinite().all() for value in after.values())
    assert not after["param 0"].equal(before["param 0"])
    return after


def runs_with_and_without_offload():
    with small_ring():
        for kind, options in [
            ("AdamW", dict(state_dtype="8bit")),
            ("Lamb", {}),
            ("Adafactor", dict(relative_step=False, beta1=0.9)),
            ("Muon", dict(use_muon=None)),
        ]:
            assert_same_contents(*(with_offload(on, kind, options) for on in (True, False)), kind)
        model = torch.nn.Linear(4, 4).cuda()
        optimizer = fusedopt.AdamW(model.parameters())
        with pytest.raises(RuntimeError, match="offload_grads would take its gradient before"):
            optimizer.offload_grads().__enter__()


def test_fsdp2_with_both_kinds_of_offload_and_a_scaler():
    on_ranks(2, runs_with_and_without_offload, world=NCCL)
