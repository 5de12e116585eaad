import math
from unittest import mock

import pytest
import torch
from torch import distributed

import fusedopt
from tests.support import known_answers
from tests.support.bits import assert_same_bits, assert_same_contents, contents
from tests.support.cases import MAIN_STORAGE
from tests.support.models import loss_on, network, weights
from tests.support.ranks import on_ranks
from tests.support.runs import Run, assert_moved, assert_parity, normal, resume, saved
from tests.support.targets import CPU

KNOWN = [case for case in known_answers.CASES.values() if case["class"] == "OnebitAdam"]
SHAPES = [(40, 3), (5,), (0,)]


def known_run(case, package):
    rank = distributed.get_rank() if distributed.is_initialized() else 0
    params = [CPU.parameter(values) for values in known_answers.PARAMS]
    kind = fusedopt.reference.OnebitAdam if package == "reference" else fusedopt.OnebitAdam
    optimizer = kind(params, **known_answers.keywords(case))
    for step in range(12):
        for param, grad in zip(params, known_answers.GRADS[(step + 5 * rank) % 12], strict=True):
            param.grad = grad.clone()
        optimizer.step()
    known_answers.assert_final(params, case)
    return contents(optimizer)


@pytest.mark.parametrize("case", KNOWN, ids=lambda case: case["id"])
def test_known_answer(case):
    size = case["calls"].get("ranks", 1)
    fused, reference = (
        on_ranks(size, known_run, case, package) if size > 1 else [known_run(case, package)]
        for package in ("fused", "reference")
    )
    for own, other in zip(fused, reference, strict=True):
        assert_same_contents(own, other)
        assert_same_bits(own["param 1"], fused[0]["param 1"], "on another rank")


@pytest.mark.parametrize("storage", MAIN_STORAGE)
def test_parity(engine, storage):
    values, gradients = normal(SHAPES, 0), [normal(SHAPES, seed) for seed in (1, 2, 3)]
    options = dict(storage=storage, lr=0.01, freeze_step=2, weight_decay=0.1)
    assert_moved(assert_parity(engine, "OnebitAdam", values, gradients, **options), values)


def new_run(**options):
    return Run(CPU, "OnebitAdam", normal(SHAPES, 0), "bf16-master", freeze_step=2, **options)


def own_seeds(*steps):
    return [100 * distributed.get_rank() + step for step in steps]


def unused_until_after_the_freeze():
    """The first ten rows never have a gradient, and the next ten get their first in step 5."""
    run = new_run(lr=0.01)
    for step, seed in enumerate(own_seeds(*range(1, 9))):
        grads = normal(SHAPES, seed)
        grads[0][: 10 if step >= 4 else 20] = 0
        run.step(grads)
    return run.optimizer.master_param(run.params[0]) - normal(SHAPES, 0)[0].bfloat16()


def test_an_element_stays_put_until_its_first_gradient_and_then_learns():
    first, second = on_ranks(2, unused_until_after_the_freeze)
    assert torch.equal(first, second)
    assert not first[:10].any()
    assert 0 < first[10:].abs().min() <= first[10:].abs().max() < 1


def resuming():
    unbroken = new_run().train(own_seeds(1, 2, 3, 4))
    checkpoint, others = saved(unbroken), saved(unbroken)
    resumed = resume(new_run(), checkpoint)
    assert resumed.optimizer.state[resumed.params[0]]["server_error"].any()
    assert_same_contents(*(run.train(own_seeds(5)).optimizer for run in (resumed, unbroken)))

    others["optimizer"]["state"][0]["error_owner"][0] ^= 1
    with pytest.warns(UserWarning, match="not those of this rank"):
        resume(resumed, others)
    assert "worker_error" not in resumed.optimizer.state[resumed.params[0]]


def test_checkpoints_keep_each_ranks_errors():
    on_ranks(3, resuming)


def overflowing(after):
    run = new_run(skip_nonfinite=True).train(own_seeds(*range(1, after + 1)))
    before, grads = contents(run.optimizer), normal(SHAPES, 9)
    grads[1][0] = math.inf if distributed.get_rank() == 1 else 0
    assert run.step(grads).optimizer.step_skipped
    assert_same_contents(run.optimizer, before)


@pytest.mark.parametrize("after", [1, 4], ids=["warming-up", "frozen"])
def test_an_overflow_on_one_rank_skips_on_all(after):
    on_ranks(2, overflowing, after)


def scaled_apart():
    runs = new_run(), new_run()
    scale = 4.0 ** distributed.get_rank()
    for seed in own_seeds(1, 2, 3, 4):
        runs[0].train([seed])
        with runs[1].optimizer.using_gradients(lambda p: p.grad * scale, scale):
            runs[1].train([seed])
    assert_same_contents(runs[0].optimizer, runs[1].optimizer)


def test_each_rank_may_have_its_own_loss_scale():
    on_ranks(2, scaled_apart)


def input_bytes(call):
    return [value for value in call.args if isinstance(value, torch.Tensor)][-1].nbytes


def handed_to_collectives():
    """For each step, the calls and the bytes of their inputs."""
    run, steps = Run(CPU, "OnebitAdam", normal([(64, 64)] * 5, 0), freeze_step=1), []
    for seed in own_seeds(1, 2):
        spies = {
            name: mock.Mock(wraps=getattr(distributed, name))
            for name in ("all_reduce", "all_to_all_single", "all_gather")
        }
        with mock.patch.multiple(distributed, **spies):
            run.train([seed])
        steps.append({name: list(map(input_bytes, spy.mock_calls)) for name, spy in spies.items()})
    return steps


def test_one_bit_an_element_travels_in_two_collectives():
    warm, frozen = on_ranks(2, handed_to_collectives)[0]
    elements, scales, vote = 5 * 64 * 64, 5 * 4, 40
    piece = elements // 2 // 8 + scales
    assert warm == dict(all_reduce=[vote, 4 * elements], all_to_all_single=[], all_gather=[])
    # A word for each tensor says whether an idle element has its first gradient.
    votes = [vote, 5 * 4]
    assert frozen == dict(all_reduce=votes, all_to_all_single=[2 * piece], all_gather=[piece])


def learning():
    model = torch.nn.parallel.DistributedDataParallel(network())
    optimizer, losses = fusedopt.OnebitAdam(model.parameters(), 1e-3, 30, betas=(0.9, 0.9)), []
    for seed in own_seeds(*range(99)):
        optimizer.zero_grad()
        with model.no_sync():
            loss_on(model, seed).backward()
        optimizer.step()
        losses.append(loss_on(model.module, 999, 256).item())
    return losses, weights(model)


def test_it_goes_on_learning_after_the_freeze():
    (losses, first), (_, second) = on_ranks(2, learning)
    assert losses[-1] < 0.6 * losses[30] < losses[0]
    assert_same_bits(first, second)


@pytest.mark.parametrize("option", ["capturable", "max_tensor_grad_norm"])
def test_a_group_cannot_ask_for_what_the_constructor_refuses(option):
    value = True if option == "capturable" else 1.0
    for group, keywords in (({option: value}, {}), ({}, {option: value})):
        with pytest.raises(ValueError, match=option):
            fusedopt.OnebitAdam([{"params": [torch.ones(2)], **group}], **keywords)
