"""Checkpoints across master formats, releases and libraries."""

import copy
from contextlib import nullcontext

import pytest
import torch

from tests.support import known_answers
from tests.support.bits import assert_same_bits, assert_same_contents, contents
from tests.support.cases import BF16, required
from tests.support.released_noise import hash_as_released, round_as_released
from tests.support.runs import Run, normal, pair, resume, saved, typical
from tests.support.targets import CPU

SAME_VALUE = ("bf16-master", "bf16-split")


def masters(run):
    return torch.cat([run.optimizer.master_param(param).flatten() for param in run.params])


@pytest.mark.parametrize(("old", "new"), [SAME_VALUE, SAME_VALUE[::-1]])
def test_between_master_formats(backend, name, old, new):
    source = typical(CPU, name, storage=old).train([1])
    # Ties, on which the two formats round the weight differently.
    ties = torch.tensor([1 + 2**-8, -1 - 2**-8, 1 + 3 * 2**-8])
    state = source.optimizer.state[source.params[1]]
    if old == "bf16-master":
        source.params[1].data.copy_(state["master_param"].copy_(ties))
    else:
        source.params[1].data.copy_(ties + ties.sign() * 2**-8)
        state["master_low_bits"].fill_(-32768)
    assert_same_bits(masters(source)[-3:], ties)

    resumed = resume(typical(backend, name, storage=new), saved(source))
    assert_same_bits(masters(resumed), masters(source))
    assert_same_bits(masters(resumed.train([2])), masters(source.train([2])))
    keys = resumed.optimizer.state[resumed.params[0]].keys() & {"master_param", "master_low_bits"}
    assert keys == {"master_param" if new == "bf16-master" else "master_low_bits"}


def test_the_constructor_decides_how_state_is_stored():
    source = typical(CPU, "AdamW", storage="bf16-master").train([1])
    small = resume(typical(CPU, "AdamW", storage="bf16-stochastic"), saved(source))
    moment = source.optimizer.state[source.params[0]]["exp_avg"]
    assert_same_bits(small.optimizer.state[small.params[0]]["exp_avg"], moment.bfloat16())
    assert small.train([2]).optimizer.state[small.params[0]].keys() == {
        "step",
        "exp_avg",
        "exp_avg_sq",
    }


@pytest.mark.filterwarnings("ignore:.* lacks 'decoupled_weight_decay'")
def test_format_1_opens_and_goes_on_to_the_same_bits(monkeypatch):
    hash_as_released(monkeypatch)
    cases = torch.load(known_answers.DATA / "format1.pt", weights_only=True)
    assert len(cases) == 18
    for case in cases:
        assert case["optimizer"]["param_groups"][0]["fusedopt_format"] == 1
        run = resume(Run(CPU, case["class"], case["weights"], case["storage"]), case)
        if "stochastic" in case["storage"]:
            round_as_released(run.optimizer)
        for grads in case["gradients"]:
            run.step(grads)
        assert_same_contents(run.optimizer, case["contents"], f"of {case['class']}")


def as_apex(state, group):
    group["step"] = 3
    for entry in state.values():
        del entry["step"]


def as_deepspeed_fused_adam(state, group):
    group["step"] = 0
    state[0]["step"], state[1]["step"] = 0, 3


def as_deepspeed_cpu_adam(state, group):
    state[0]["step"] = state[1]["step"] = 3


def as_transformer_engine(state, group):
    as_apex(state, group)
    for entry in state.values():
        if "master_low_bits" in entry:
            entry["master_param"] = entry.pop("master_low_bits")


@pytest.mark.parametrize("name", ["AdamW", "FusedAdam"])
@pytest.mark.parametrize(
    ("rewrite", "storage"),
    [
        (as_apex, "bf16-plain"),
        (as_deepspeed_fused_adam, "fp32"),
        (as_deepspeed_cpu_adam, "fp32"),
        (as_transformer_engine, "bf16-master"),
        (as_transformer_engine, "bf16-split"),
    ],
)
def test_state_laid_out_as_other_libraries_do(name, rewrite, storage):
    unbroken, resumed = pair(CPU, name, storage=storage)
    checkpoint = saved(unbroken.train([1, 2, 3]))
    (own,) = checkpoint["optimizer"]["param_groups"]
    group = {key: own[key] for key in ("params", "lr", "betas", "eps", "weight_decay")}
    checkpoint["optimizer"]["param_groups"] = [group]
    group["bias_correction"] = True
    rewrite(checkpoint["optimizer"]["state"], group)
    resume(resumed, checkpoint)
    assert_same_contents(resumed.train([4]).optimizer, unbroken.train([4]).optimizer)


def test_adam_goes_on_with_fused_adams_kind_of_decay():
    unbroken = typical(CPU, "FusedAdam").train([1])
    resumed = resume(typical(CPU, "Adam", amsgrad=False), saved(unbroken))
    assert_same_contents(resumed.train([2]).optimizer, unbroken.train([2]).optimizer)
    assert "step" not in resumed.optimizer.param_groups[0], "a count that nothing keeps up"


def test_lmflows_adan_keeps_the_previous_gradient_with_the_other_sign():
    unbroken, resumed = pair(CPU, "Adan")
    checkpoint = saved(unbroken.train([1, 2]))
    del checkpoint["optimizer"]["param_groups"][0]["fusedopt_rule"]
    for entry in checkpoint["optimizer"]["state"].values():
        entry["pre_grad"] = -entry.pop("neg_pre_grad")
        del entry["step"]
    resume(resumed, checkpoint)
    assert_same_contents(resumed.train([3]).optimizer, unbroken.train([3]).optimizer)


def test_a_momentum_buffer_with_no_count_is_not_seeded_again():
    unbroken, resumed = pair(CPU, "LARS")
    checkpoint = saved(unbroken.train([1]))
    del checkpoint["optimizer"]["param_groups"][0]["fusedopt_rule"]
    for entry in checkpoint["optimizer"]["state"].values():
        del entry["step"]
    resume(resumed, checkpoint)
    assert_same_contents(resumed.train([2]).optimizer, unbroken.train([2]).optimizer)


def test_moments_filled_in_by_a_host_take_the_groups_count():
    unbroken, filled = (run.train([1, 2]) for run in pair(CPU, "FusedAdam"))
    for state in filled.optimizer.state.values():
        del state["step"]
    assert_same_contents(filled.train([3]).optimizer, unbroken.train([3]).optimizer)


@pytest.mark.parametrize("name", ["AdamW", "FusedAdam"])
@pytest.mark.parametrize("switch", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_there_and_back_with_torch(name, switch):
    run = typical(CPU, name)
    params = [torch.nn.Parameter(param.detach().clone()) for param in run.params]
    theirs = torch.optim.AdamW(params, lr=0.01, weight_decay=0.1, **switch)

    def step_theirs(seed):
        for param, grad in zip(params, normal([p.shape for p in params], seed), strict=True):
            param.grad = grad
        theirs.step()

    step_theirs(1)
    step_theirs(2)
    resume(run, {"optimizer": theirs.state_dict(), "weights": params}).train([3])
    step_theirs(3)
    torch.testing.assert_close(run.params, params, rtol=0, atol=1e-6)

    theirs = torch.optim.AdamW(params)
    theirs.load_state_dict(saved(run)["optimizer"])
    step_theirs(4)
    torch.testing.assert_close(run.train([4]).params, params, rtol=0, atol=1e-6)


@pytest.mark.parametrize("storage", ["bf16-master", "bf16-split"])
def test_masters_that_torch_has_cast_to_bf16_do_no_harm(storage):
    run = typical(CPU, "AdamW", storage=storage).train([1])
    theirs = torch.optim.AdamW(run.params)
    theirs.load_state_dict(saved(run)["optimizer"])
    theirs.step()
    assert {value.dtype for value in theirs.state[run.params[0]].values()} == {BF16, torch.float64}
    with pytest.warns(match="lacks 'master_low_bits'") if "split" in storage else nullcontext():
        run.optimizer.load_state_dict(theirs.state_dict())
    run.optimizer.param_groups[0]["lr"] = 0.0
    weights = torch.cat([param.detach().flatten().float() for param in run.params])
    assert_same_bits(masters(run.train([2])), weights)


def test_hooks_see_the_whole_checkpoint():
    run, seen = typical(CPU, "AdamW").train([1]), []
    checkpoint = copy.deepcopy(run.optimizer.state_dict())
    run.optimizer.register_load_state_dict_pre_hook(lambda _, d: seen.append(len(d["state"])))
    run.optimizer.register_load_state_dict_post_hook(lambda o: seen.append(len(o.state)))
    before = contents(run.optimizer)
    run.optimizer.load_state_dict(state_dict=checkpoint)
    run.optimizer.load_state_dict(state_dict=checkpoint)
    assert seen == [2] * 4
    assert_same_contents(run.optimizer, before)


def test_an_empty_state_loads(name):
    optimizer = CPU.optimizer(name, [torch.nn.Parameter(torch.ones(2))], **required(name))
    before = optimizer.state_dict()
    optimizer.load_state_dict(before)
    assert optimizer.state_dict() == before
