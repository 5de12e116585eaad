"""The average of the weights, `ema_decay`."""

import copy
import math

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim import swa_utils

import fusedopt
from fusedopt.compat import bitsandbytes, transformer_engine
from tests.support import graphs, models
from tests.support.bits import assert_same_bits, assert_same_contents, contents
from tests.support.cases import BF16
from tests.support.ranks import on_ranks, whole
from tests.support.runs import Run, assert_parity, normal, pair, resume, saved, typical
from tests.support.targets import CPU

SHAPES = [(64, 64), (5, 7), (3,)]


def moved(average, weight, decay):
    return average + torch.tensor(1 - decay) * (weight - average)


def without_averages(optimizer):
    return {key: value for key, value in contents(optimizer).items() if "ema_param" not in key}


def assert_averages_the_masters(run, twin):
    """The second parameter has no gradient in the third step, and the last has none before."""
    averages = [run.optimizer.master_param(param) for param in run.params]
    for seed in range(1, 5):
        grads = normal(SHAPES, seed)
        grads[1:] = [None, grads[2]] if seed == 3 else [grads[1], grads[2] if seed > 3 else None]
        run.step(grads), twin.step(grads)
        for index, param in enumerate(run.params):
            averages[index] = moved(averages[index], run.optimizer.master_param(param), 0.75)
            assert_same_bits(run.optimizer.ema_param(param), averages[index], f"at step {seed}")
    assert_same_contents(without_averages(run.optimizer), twin.optimizer)


def test_every_class_averages_its_masters_and_keeps_its_bits(name):
    runs = (typical(CPU, name, SHAPES, "bf16-master", ema_decay=on) for on in (0.75, None))
    assert_averages_the_masters(*runs)


@pytest.mark.parametrize(
    ("kind", "storage"),
    [
        ("AdamW", "bf16-split-8bit"),
        ("AdamW", "fp16-master"),
        ("OnebitAdam", "fp32"),
        ("compat.bitsandbytes.AdamW8bit", "fp32"),
    ],
)
def test_other_storage_and_classes(kind, storage):
    runs = (Run(CPU, kind, normal(SHAPES, 0), storage, ema_decay=on) for on in (0.75, None))
    assert_averages_the_masters(*runs)


@pytest.mark.parametrize("storage", ["bf16-stochastic", "bf16-stochastic-8bit"])
def test_it_changes_no_rounding_noise(storage):
    run, twin = (typical(CPU, "AdamW", SHAPES, storage, ema_decay=on) for on in (0.5, None))
    assert_same_contents(
        without_averages(run.train([1, 2]).optimizer), twin.train([1, 2]).optimizer
    )


@pytest.mark.parametrize("kind", ["AdamW", "Adafactor"])
def test_each_engine_has_the_references_bits(engine, kind):
    gradients = [normal(SHAPES, seed) for seed in (1, 2, 3)]
    gradients[1][0] = gradients[2][0] = None
    gradients[2][1][0] = math.inf
    options = dict(ema_decay=0.9, ema_warmup=True, skip_nonfinite=True, track_norms=True)
    assert_parity(engine, kind, normal(SHAPES, 0), gradients, storage="bf16-master-8bit", **options)


def test_it_follows_torchs_averaged_model():
    model = models.network()
    theirs = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.95))
    theirs.update_parameters(model)
    optimizer = fusedopt.AdamW(model.parameters(), lr=0.01, ema_decay=0.95)
    for seed in range(120):
        theirs.update_parameters(models.train(model, optimizer, [seed]))
    with optimizer.ema_weights():
        torch.testing.assert_close(models.weights(model), models.weights(theirs.module))


def test_the_warm_up_and_a_schedule():
    run = typical(CPU, "SGD", ema_decay=0.3, ema_warmup=True)
    average = run.params[0].detach().clone()
    for step, (written, decay) in enumerate(
        [(0.3, 2 / 11), (0.3, 3 / 12), (0.3, 0.3), (0, 0), (1, 0.4)], 1
    ):
        run.optimizer.param_groups[0]["ema_decay"] = written
        average = moved(average, run.train([step]).params[0].detach(), decay)
        assert_same_bits(run.optimizer.ema_param(run.params[0]), average)


def test_in_bf16_it_covers_the_distance_that_it_does_in_fp32():
    weight = torch.ones(64, dtype=BF16)
    weight.grad = torch.zeros_like(weight)
    optimizer = fusedopt.SGD([weight], lr=0.0, ema_decay=0.999)
    optimizer.step()
    weight.fill_(1.25)
    for _ in range(3000):
        optimizer.step()
    covered = (optimizer.ema_param(weight) - 1) / 0.25
    torch.testing.assert_close(covered, torch.full((64,), 1 - 0.999**3000), rtol=0, atol=1e-4)


def test_a_group_may_do_without_and_may_begin_in_mid_run():
    def groups(params):
        return [{"params": params[:1]}, {"params": params[1:], "ema_decay": None}]

    run, twin = typical(CPU, "SGD", groups=groups, ema_decay=0.5), typical(CPU, "SGD")
    late = run.train([1, 2]).params[1]
    assert "ema_param" not in run.optimizer.state[late]
    run.optimizer.ema_decay = 0.9
    assert [group["ema_decay"] for group in run.optimizer.param_groups] == [0.9, None]
    run.optimizer.param_groups[1]["ema_decay"], first = 0.5, late.detach().clone()
    assert_same_contents(
        without_averages(run.train([3]).optimizer), twin.train([1, 2, 3]).optimizer
    )
    assert_same_bits(run.optimizer.ema_param(late), moved(first, late.detach(), 0.5))


@pytest.mark.parametrize("by", ["the gradient", "a scaler", "a scaler, with no gradients"])
def test_a_skipped_step_moves_no_average(backend, by):
    run = typical(backend, "AdamW", ema_decay=0.5, skip_nonfinite=by == "the gradient").train([1])
    before, (grad, _) = contents(run.optimizer), normal([(5, 7), (3,)], 2)
    if by != "the gradient":
        run.optimizer.found_inf = torch.ones((), device=backend.device)
    run.step([None if "no gradients" in by else grad * math.inf, None])
    assert_same_contents(run.optimizer, before)


def test_idle_parameters_need_no_wait_and_follow_a_graph(gpu):
    options = dict(ema_decay=0.5, skip_nonfinite=True, capturable=True)
    run, twin = (typical(target, "AdamW", **options).train([1]) for target in (gpu, CPU))
    for each in (run, twin):
        each.params[1].grad = None
        with graphs.no_waiting():
            each.optimizer.step()
    graphs.capture(run.optimizer.step)()
    twin.optimizer.step()
    assert_same_contents(run.optimizer, twin.optimizer)


def test_the_step_inside_backward():
    def trained(in_backward):
        model = models.network(BF16)
        optimizer = fusedopt.AdamW(model.parameters(), ema_decay=0.5)
        for seed in range(3):
            model[0].requires_grad_(seed == 0)
            if in_backward:
                with optimizer.step_in_backward():
                    models.loss_on(model, seed).backward()
                optimizer.step()
            else:
                models.train(model, optimizer, [seed])
        return optimizer

    assert_same_contents(trained(True), trained(False))


@pytest.mark.parametrize("storage", ["fp32", "bf16-split", "bf16-stochastic-8bit"])
def test_the_model_holds_the_averages_and_gets_its_exact_weights_back(backend, storage):
    run, twin = pair(backend, "AdamW", SHAPES[:2], storage, ema_decay=0.5)
    before = contents(run.train([1]).optimizer)
    with pytest.raises(KeyError), run.optimizer.ema_weights():  # noqa: PT012
        with run.optimizer.ema_weights():
            pass
        for param in run.params:
            assert_same_bits(param, run.optimizer.ema_param(param).to(param.dtype))
        with pytest.raises(RuntimeError, match="within ema_weights"):
            run.optimizer.step()
        with pytest.raises(RuntimeError, match="outside ema_weights"):
            copy.deepcopy(run.optimizer)
        raise KeyError
    assert_same_contents(run.optimizer, before)
    assert_same_contents(run.train([2]).optimizer, twin.train([1, 2]).optimizer)


def test_autocast_does_not_keep_the_other_weights():
    model = models.network()
    optimizer = fusedopt.SGD(model.parameters(), lr=1.0, ema_decay=1.0)
    with torch.autocast("cpu"):
        first = models.loss_on(model, 9)
    models.train(model, optimizer, [1])
    with torch.autocast("cpu"):
        trained = models.loss_on(model, 9)
        with optimizer.ema_weights():
            assert models.loss_on(model, 9) == first != trained
        assert models.loss_on(model, 9) == trained


def under_fsdp2(kind, is_sharded):
    model = models.network()
    if is_sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (distributed.get_world_size(),)))
    optimizer = fusedopt.create(kind, model.parameters(), lr=0.1, ema_decay=0.5)
    params, losses = list(model.parameters()), []
    for seed in range(3):
        models.train(model, optimizer, [seed])
        with torch.no_grad():
            losses.append(models.loss_on(model, 9))
            getattr(optimizer, "eval", tuple)()
            losses.append(models.loss_on(model, 9))
            with optimizer.ema_weights():
                losses.append(models.loss_on(model, 9))
            losses.append(models.loss_on(model, 9))
            getattr(optimizer, "train", tuple)()
    return torch.stack(losses), whole(optimizer.ema_param(params[0]))


@pytest.mark.parametrize("kind", ["AdamW", "AdamWScheduleFree"])
def test_fsdp2_does_not_keep_the_other_weights(kind):
    # The plain run is a rank too, because LayerNorm's gradients depend on the number of threads.
    (plain,) = on_ranks(1, under_fsdp2, kind, False)
    for result in on_ranks(2, under_fsdp2, kind, True):
        for own, other in zip(result, plain, strict=True):
            assert_same_bits(own, other)


def test_every_class_resumes_its_average(name):
    run, resumed = typical(CPU, name, ema_decay=0.5, ema_warmup=True), typical(CPU, name)
    resume(resumed, saved(run.train([1, 2])))
    assert_same_contents(run.train([3]).optimizer, resumed.train([3]).optimizer)


@pytest.mark.parametrize("kind", [transformer_engine.FusedAdam, bitsandbytes.AdamW8bit])
def test_classes_with_checkpoints_of_their_own_resume_it(kind):
    first, second = models.network(BF16), models.network(BF16)
    old, new = (kind(each.parameters(), ema_decay=0.5) for each in (first, second))
    second.load_state_dict(models.train(first, old, [1, 2]).state_dict())
    new.load_state_dict(copy.deepcopy(old.state_dict()))
    models.train(first, old, [3]), models.train(second, new, [3])
    assert_same_contents(old, new)
    assert "ema_param 0" in contents(new)


def test_a_checkpoint_has_no_trace_of_an_unused_average_and_may_gain_one():
    checkpoint = saved(typical(CPU, "AdamW").train([1]))
    assert "ema" not in repr(checkpoint["optimizer"])
    run = typical(CPU, "AdamW", ema_decay=1.0)
    with pytest.warns(UserWarning, match="lacks 'ema_param', which will start afresh"):
        resume(run, checkpoint)
    assert_same_bits(run.train([2]).optimizer.ema_param(run.params[0]), checkpoint["weights"][0])


def test_asking_for_an_average_that_is_not_kept_is_an_error():
    run = typical(CPU, "AdamW", ema_decay=0.5).train([1])
    run.optimizer.ema_decay = None
    with pytest.raises(RuntimeError, match="pass ema_decay"), run.optimizer.ema_weights():
        pass
    with pytest.raises(RuntimeError, match="pass ema_decay"):
        run.optimizer.ema_param(run.params[0])


@pytest.mark.parametrize("value", [1.5, -0.1, True, "0.999", math.nan])
def test_a_bad_rate_is_refused(value):
    with pytest.raises((TypeError, ValueError), match="ema_decay"):
        typical(CPU, "AdamW", ema_decay=value)


def test_a_rule_of_your_own_gets_an_average_unless_it_reads_the_option():
    class Plain(fusedopt.Rule):
        def update(self, x, o):
            x.param -= o.lr * x.grad

    class Own(fusedopt.Rule):
        def update(self, x, o):
            x.param -= o.ema_decay * x.grad

    for rule, keys in ((Plain(), {"step", "ema_param"}), (Own(), {"step"})):
        run = Run(CPU, "RuleOptimizer", [torch.ones(2)], rule=rule, lr=0.5, ema_decay=0.5)
        assert run.step([torch.ones(2)]).params[0].tolist() == [0.5, 0.5]
        assert run.optimizer.state[run.params[0]].keys() == keys
