import copy
import functools
import io
import pickle

import pytest
import torch

from tests.support.bits import assert_same_contents, contents
from tests.support.cases import MAIN_STORAGE, TYPICAL
from tests.support.runs import pair, resume, saved, typical
from tests.support.targets import CPU, REFERENCE


@pytest.mark.parametrize("storage", MAIN_STORAGE)
def test_a_resumed_run_is_the_unbroken_run(backend, name, storage):
    """Written by the reference, so that the back end changes too."""
    unbroken = typical(REFERENCE, name, storage=storage, max_grad_norm=2.0).train([1, 2])
    # For apex's Lambs, TYPICAL switches clipping off, and no checkpoint overrules that.
    limit = {"max_grad_norm": 2.0} if "max_grad_norm" in TYPICAL[name] else {}
    resumed = typical(backend, name, storage=storage, lr=123.0, **limit)
    resumed.optimizer.param_groups[0]["rounding_seed"] = 99
    resume(resumed, saved(unbroken))
    assert_same_contents(resumed.optimizer, unbroken.optimizer, "as loaded")
    assert_same_contents(resumed.train([3]).optimizer, unbroken.train([3]).optimizer)
    assert_same_contents(resume(unbroken, saved(resumed)).optimizer, resumed.optimizer, "and back")


def test_loading_shares_nothing_with_the_checkpoint(name):
    source, run = (each.train([1]) for each in pair(CPU, name, storage="bf16-master"))
    before = contents(source.optimizer)
    run.optimizer.load_state_dict(source.optimizer.state_dict())
    run.train([2])
    assert_same_contents(source.optimizer, before)


def assert_not_loaded(run, state_dict, message):
    before, groups = (
        contents(run.optimizer),
        copy.deepcopy(run.optimizer.state_dict()["param_groups"]),
    )
    with pytest.raises(ValueError, match=message):
        run.optimizer.load_state_dict(state_dict)
    assert_same_contents(run.optimizer, before)
    assert run.optimizer.state_dict()["param_groups"] == groups


@pytest.mark.parametrize("shape", [(4,), (3, 1), (1,)])
def test_a_checkpoint_of_another_shape(name, shape):
    other = typical(CPU, name, [(5, 7), shape], lr=0.123).train([1, 2]).optimizer.state_dict()
    assert_not_loaded(typical(CPU, name).train([1]), other, "parameter 1 of group 0")


@functools.cache
def checkpoint_of(name):
    return typical(CPU, name).train([1]).optimizer.state_dict()


def rule_of(name):
    return checkpoint_of(name)["param_groups"][0]["fusedopt_rule"]


def test_a_checkpoint_of_another_optimizer(name):
    run = typical(CPU, name).train([1])
    for other in TYPICAL:
        if rule_of(other) != rule_of(name):
            assert_not_loaded(run, checkpoint_of(other), "parameter 0 of group 0")

    torchs = {n.lower(): getattr(torch.optim, n) for n in ("Adagrad", "Adamax", "NAdam", "RMSprop")}
    for rule, build in {**torchs, "adam": torch.optim.AdamW, "sgd": sgd_with_momentum}.items():
        if rule != rule_of(name):
            optimizer = build(typical(CPU, name).train([1]).params)
            optimizer.step()
            assert_not_loaded(run, optimizer.state_dict(), "group 0")


def sgd_with_momentum(params):
    return torch.optim.SGD(params, momentum=0.9)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: d["param_groups"].append(d["param_groups"][0]), "has 1 groups"),
        (lambda d: d["param_groups"][0]["params"].pop(), "has 2 parameters"),
        (lambda d: d["param_groups"][0].update(fusedopt_format=2), "upgrade fusedopt"),
        (lambda d: d["param_groups"][0].update(lr=float("nan")), "lr"),
        (lambda d: d["state"][1].pop("exp_avg"), "parameter 1 .* lacks .*exp_avg"),
        (lambda d: d["state"][1].update(step=-3), "count of parameter 1"),
        (lambda d: d["state"][1].update(step=torch.ones(2)), "'step' of parameter 1"),
        (lambda d: d["state"][1].update(exp_avg=torch.ones(3, dtype=torch.uint8)), "uint8"),
        (lambda d: d["state"][1].update(exp_avg=[0.0] * 3), "must be a tensor"),
    ],
)
def test_a_damaged_checkpoint(damage, message):
    run = typical(CPU, "AdamW").train([1])
    state_dict = saved(run)["optimizer"]
    damage(state_dict)
    assert_not_loaded(run, state_dict, message)


def through_pickle(value):
    return pickle.load(io.BytesIO(pickle.dumps(value)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
def test_a_copy_steps_as_the_original_does(backend, name, duplicate):
    options = dict(adam_w_mode=False) if name == "FusedAdam" else {}
    run = typical(backend, name, storage="bf16-split", skip_nonfinite=True, **options)
    torch.optim.lr_scheduler.StepLR(run.optimizer, 1)
    twin = copy.copy(run.train([1]))
    twin.params, twin.optimizer = duplicate((run.params, run.optimizer))
    assert_same_contents(twin.train([2]).optimizer, run.train([2]).optimizer)
    assert twin.optimizer.step_skipped is not None
    assert twin.optimizer.backends_used == run.optimizer.backends_used


def test_a_master_that_was_set_before_the_first_step_resumes():
    first, second = (typical(CPU, "AdamW", storage="bf16-master") for _ in range(2))
    for param in first.params:
        first.optimizer.state[param]["master_param"] = param.detach().float() * (1 + 2**-12)
    resume(second, saved(first))
    assert_same_contents(second.train([1]).optimizer, first.train([1]).optimizer)
