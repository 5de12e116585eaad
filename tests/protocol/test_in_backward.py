"""`step_in_backward` takes the step that `step` would take, or refuses."""

import contextlib
import copy
import weakref

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import fusedopt
from fusedopt.compat import transformer_engine
from fusedopt.step import in_backward
from tests.support import graphs
from tests.support.bits import assert_same_bits, assert_same_contents, contents
from tests.support.cases import BF16, EIGHT_BIT_STORAGE, FP32, STORAGE, TYPICAL
from tests.support.ranks import on_ranks, shards_of
from tests.support.runs import assert_same_outcome, normal
from tests.support.targets import CPU

WIDTH = 64
#: Two of the model's matrices in fp32.
BUCKET_BYTES = 2 * 4 * WIDTH * WIDTH


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(in_backward, "BUCKET_BYTES", BUCKET_BYTES)


class Model(torch.nn.Module):
    """It has a tied weight, a frozen one, and one that only some batches use."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(6))
        self.layers[4].weight = self.layers[1].weight
        self.layers[2].bias.requires_grad_(False)
        self.rare, self.reentrant = torch.nn.Parameter(torch.ones(WIDTH)), reentrant

    def forward(self, seed):
        x = normal([(4, WIDTH)], seed)[0].to(self.layers[0].bias.device, self.rare.dtype)
        for index, layer in enumerate(self.layers):
            if index and self.reentrant is not None:
                x = checkpoint(lambda x, f=layer: f(x).tanh(), x, use_reentrant=self.reentrant)
            else:
                x = layer(x).tanh()
        return (x * self.rare if seed % 2 else x).float().square().mean()


def built(target=CPU, name="AdamW", dtype=FP32, reentrant=None, **options):
    model = Model(reentrant).to(target.device, dtype)
    return model, target.optimizer(name, model.named_parameters(), **TYPICAL[name] | options)


def train(model, optimizer, inside, steps=3, micro_batches=1):
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for step in range(steps):
        *earlier, last = range(step * micro_batches + 1, (step + 1) * micro_batches + 1)
        for seed in earlier:
            model(seed).backward()
        loss = model(last)
        with optimizer.step_in_backward() if inside else contextlib.nullcontext():
            loss.backward()
        assert inside == all(param.grad is None for param in model.parameters())
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        schedule.step()
    return optimizer


def assert_as_ordinary(*args, steps=3, micro_batches=1, **options):
    inside, after = (
        train(*built(*args, **options), way, steps, micro_batches) for way in (True, False)
    )
    assert_same_contents(inside, after)
    assert inside.state_dict()["param_groups"] == after.state_dict()["param_groups"]


def test_every_optimizer(backend, name):
    if name == "Prodigy":
        pytest.skip("it needs all gradients at once, and is refused")
    assert_as_ordinary(backend, name, steps=1 if backend.slow else 3)


SAME_DTYPES = {k: v for k, v in (STORAGE | EIGHT_BIT_STORAGE).items() if v[0] == v[1]}


@pytest.mark.parametrize("storage", SAME_DTYPES)
def test_every_storage(storage):
    dtype, _, keywords = SAME_DTYPES[storage]
    assert_as_ordinary(CPU, "Lamb", dtype, **keywords)


def test_earlier_micro_batches_count_even_for_a_parameter_that_the_last_leaves_out():
    assert_as_ordinary(CPU, "FusedAdam", micro_batches=2)


def test_each_tensor_is_clipped_and_reported_as_in_an_ordinary_step(backend):
    options = dict(max_tensor_grad_norm=0.01, track_norms=True)
    inside, after = (train(*built(backend, **options), way, steps=1) for way in (True, False))
    assert_same_contents(inside, after)
    assert inside.tensor_norms() == after.tensor_norms()
    assert max(norms.grad for norms in inside.tensor_norms().values()) > 0.01
    assert (inside.nonfinite_grads(), inside.backends_used) == ([], after.backends_used)
    # Each bucket's norm is rounded before they are combined.
    torch.testing.assert_close(inside.grad_norm, after.grad_norm, rtol=2e-7, atol=0)


def test_an_ordinary_step_may_follow_one_inside_backward():
    results = []
    for first in (True, False):
        model, optimizer = built(CPU, "FusedAdam", track_norms=True)
        for inside in (first, False, first, False):
            train(model, optimizer, inside, steps=1)
        results.append(optimizer)
    assert_same_outcome(*results)


def test_buckets_keep_their_reports_apart_after_a_capture(gpu):
    optimizers = []
    for inside in (True, False):
        model, optimizer = built(gpu, capturable=True, track_norms=True)
        model(1).backward()
        optimizer.step()
        graphs.capture(optimizer.step)
        optimizers.append(train(model, optimizer, inside, steps=1))
    assert optimizers[0].tensor_norms() == optimizers[1].tensor_norms()


def test_non_reentrant_checkpointing():
    assert_as_ordinary(reentrant=False)


def test_a_count_that_the_user_writes_and_a_lent_master_reach_every_bucket():
    optimizers = []
    for inside in (True, False):
        model, optimizer = built(CPU, "FusedAdam", BF16)
        optimizer.param_groups[0]["step"] = 40
        for master in optimizer.param_groups_master[0]["params"]:
            master.mul_(1 + 2**-12)
        optimizers.append(train(model, optimizer, inside, steps=1))
    assert_same_contents(*optimizers)


def test_sophias_batch_size():
    (model, inside), (twin, after) = built(CPU, "SophiaG"), built(CPU, "SophiaG")
    for each, optimizer in ((model, inside), (twin, after)):
        each(1).backward()
        optimizer.update_hessian()
    with inside.step_in_backward(bs=1e12):
        model(2).backward()
    twin(2).backward()
    after.step(bs=1e12)
    assert_same_contents(inside, after)


def test_gradients_are_freed_bucket_by_bucket():
    model, optimizer = built()
    alive, most = weakref.WeakSet(), []

    def note(param):
        alive.add(param.grad.untyped_storage())
        most.append(sum(storage.nbytes() for storage in alive))

    for param in filter(lambda p: p.requires_grad, model.parameters()):
        param.register_post_accumulate_grad_hook(note)
    train(model, optimizer, inside=True)
    assert BUCKET_BYTES <= max(most) < BUCKET_BYTES + 4 * WIDTH * WIDTH
    assert not alive


def test_a_steady_run_builds_no_new_plan(monkeypatch):
    model, optimizer = built()
    for _ in range(2):
        with optimizer.step_in_backward():
            model(2).backward()
        optimizer.step()
        monkeypatch.setattr("fusedopt.step.runner.StepPlan", None)
    assert optimizer.state[model.layers[0].weight]["step"] == 2


class OwnStep(fusedopt.AdamW):
    def step(self, closure=None):
        return super().step(closure)


class DividesByTheNorm(fusedopt.Rule):
    def update(self, x, o):
        x.param -= o.lr * x.grad / x.grad_norm


class ForVectorsOnly(fusedopt.Rule):
    def for_rank(self, rank):
        return DividesByTheNorm() if rank == 1 else self

    def update(self, x, o):
        x.param -= o.lr * x.grad


REFUSED = {
    "reads x.grad_norm": lambda params: fusedopt.RuleOptimizer(params, ForVectorsOnly(), lr=0.1),
    "max_grad_norm": lambda params: fusedopt.AdamW(params, max_grad_norm=1.0),
    "cannot go with max_grad_norm": fusedopt.FusedLAMB,
    "skip_spikes.*max_tensor_grad_norm": lambda params: fusedopt.AdamW(params, skip_spikes=6.0),
    "x.grad_norm": lambda params: fusedopt.RuleOptimizer(params, DividesByTheNorm(), lr=0.1),
    "OnebitAdam has a step of its own": fusedopt.OnebitAdam,
    "FusedAdam has a step of its own": transformer_engine.FusedAdam,
    "OwnStep has a step of its own": OwnStep,
}


@pytest.mark.filterwarnings("ignore:fusedopt is using its slow reference")
@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_work_is_refused_on_entry(message):
    model = Model()
    optimizer = REFUSED[message](model.parameters())
    with pytest.raises(RuntimeError, match=message), optimizer.step_in_backward():
        pytest.fail("the block was entered")
    model(1).backward()
    optimizer.step()


def test_a_scaler_is_refused_before_anything_is_written():
    (model, optimizer), scaler = built(), torch.amp.GradScaler("cpu")
    before = contents(optimizer)
    with pytest.raises(RuntimeError, match="a GradScaler"), optimizer.step_in_backward():
        scaler.scale(model(1)).backward()
    assert_same_contents(optimizer, before)
    optimizer.zero_grad()
    with optimizer.step_in_backward(gradients_are_final=True):
        model(1).backward()
    assert_same_contents(optimizer, train(*built(), inside=False, steps=1))


def test_a_step_or_another_block_within_the_block_is_refused():
    _, optimizer = built()
    with optimizer.step_in_backward():
        with pytest.raises(RuntimeError, match="after the block"):
            optimizer.step()
        with pytest.raises(RuntimeError, match="already within"), optimizer.step_in_backward():
            pass
        with pytest.raises(RuntimeError, match="after the block"):
            optimizer.step()


def test_a_gradient_that_arrives_twice_is_an_error():
    model, optimizer = built(reentrant=True)
    with pytest.raises(RuntimeError, match=r"'layers.1.weight' got a gradient twice"):
        train(model, optimizer, inside=True)


def fail(_):
    raise MemoryError


def test_an_exception_before_the_first_bucket_does_no_harm():
    model, optimizer = built()
    (loss := model(1)).register_hook(fail)
    with pytest.raises(MemoryError), optimizer.step_in_backward():
        loss.backward()
    assert_same_contents(train(model, optimizer, True), train(*built(), False))


def test_a_later_exception_leaves_an_optimizer_that_says_so_until_it_is_loaded():
    model, optimizer = built(CPU, "FusedAdam")
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    hook = model.layers[0].weight.register_hook(fail)
    with pytest.raises(MemoryError), optimizer.step_in_backward():
        model(1).backward()
    hook.remove()
    for action in (optimizer.step, optimizer.state_dict, optimizer.step_in_backward().__enter__):
        with pytest.raises(RuntimeError, match="a step inside backward stopped halfway"):
            action()
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    optimizer.zero_grad()
    assert_same_contents(train(model, optimizer, True), train(*built(CPU, "FusedAdam"), False))


def under_fsdp2(name, reentrant):
    in_backward.BUCKET_BYTES, results = BUCKET_BYTES, []
    mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
    for inside in (True, False):
        model = Model(reentrant)
        for part in (model.layers[0], model.layers[3], model.layers[5], model):
            fully_shard(part, mesh=mesh)
        # Each rank has batches of its own, and all use the same parameters.
        model.register_forward_pre_hook(lambda _, seed: seed[0] + 2 * distributed.get_rank())
        options = dict(TYPICAL[name], state_dtype="8bit", max_tensor_grad_norm=0.01)
        optimizer = CPU.optimizer(name, model.parameters(), **options)
        results.append(shards_of(train(model, optimizer, inside, micro_batches=2)))
    assert_same_contents(*results)


@pytest.mark.parametrize(("name", "reentrant"), [("AdamW", None), ("Lamb", False)])
def test_fsdp2(name, reentrant):
    on_ranks(2, under_fsdp2, name, reentrant)


def under_ddp():
    model = DistributedDataParallel(torch.nn.Linear(WIDTH, WIDTH))
    optimizer, weight = fusedopt.AdamW(model.parameters()), model.module.weight.detach().clone()
    with pytest.raises(RuntimeError, match="DistributedDataParallel"), optimizer.step_in_backward():
        model(torch.ones(WIDTH)).sum().backward()
    assert_same_bits(model.module.weight, weight)


@pytest.mark.parametrize("ranks", [1, 2])
def test_ddp_is_refused(ranks):
    on_ranks(ranks, under_ddp)


def test_the_step_is_taken_when_backward_returns():
    model, optimizer = built()
    with optimizer.step_in_backward():
        model(1).backward()
        optimizer.zero_grad()
    assert_same_contents(optimizer, train(*built(), False, steps=1))


def test_a_scaler_that_starts_later_is_refused():
    (model, optimizer), scaler = built(), torch.amp.GradScaler("cpu")
    before = contents(train(model, optimizer, True, steps=1))
    with pytest.raises(RuntimeError, match="a GradScaler"), optimizer.step_in_backward():
        scaler.scale(model(1)).backward()
    assert_same_contents(optimizer, before)
