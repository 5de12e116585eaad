"""What single optimizers have of their own."""

import pytest
import torch

import fusedopt
from tests.support.bits import assert_same_bits, assert_same_contents, contents
from tests.support.cases import MAIN_STORAGE, TYPICAL
from tests.support.models import loss_on, network, train
from tests.support.runs import Run, normal, pair, resume, saved, typical
from tests.support.targets import CPU, REFERENCE


def test_it_trains_a_network(name):
    model = network(torch.bfloat16)
    before = loss_on(model, 999, 256)
    optimizer = CPU.optimizer(name, model.parameters(), **TYPICAL[name])
    train(model, optimizer, range(80))
    # Dummy only shrinks the weights, and an output of zero is better than a random one.
    assert loss_on(model, 999, 256) < before * (0.9 if "Dummy" in name else 0.4)


SCHEDULE_FREE = ["AdamWScheduleFree", "SGDScheduleFree"]


@pytest.mark.parametrize("storage", MAIN_STORAGE)
def test_switching_modes_is_exact(engine, storage):
    runs = [
        typical(t, "AdamWScheduleFree", storage=storage).train([1, 2]) for t in (engine, REFERENCE)
    ]
    for switch in ("eval", "train"):
        before = contents(runs[0].optimizer)
        for run in runs:
            run.optimizer.zero_grad()
            getattr(run.optimizer, switch)()
        assert_same_contents(runs[0].optimizer, runs[1].optimizer)
        assert not torch.equal(runs[0].params[0], before["param 0"])


@pytest.mark.parametrize("name", SCHEDULE_FREE)
def test_modes_act_on_the_masters_and_only_on_a_change(name):
    run = typical(CPU, name, storage="bf16-master")
    run.optimizer.eval()
    run.optimizer.train()
    assert not run.optimizer.state
    master = run.train([1, 2, 3]).optimizer.master_param(run.params[0])
    run.optimizer.train()
    assert_same_bits(run.optimizer.master_param(run.params[0]), master)

    run.optimizer.eval()
    evaluating = contents(run.optimizer)
    run.optimizer.eval()
    with pytest.raises(RuntimeError, match=r"optimizer\.train\(\)"):
        run.optimizer.step()
    assert_same_contents(run.optimizer, evaluating)
    resumed = resume(typical(CPU, name, storage="bf16-master"), saved(run))
    resumed.optimizer.train()
    torch.testing.assert_close(resumed.optimizer.master_param(resumed.params[0]), master)


def as_schedulefree(state, group):
    for entry in state.values():
        for key in ("step", "weight_sum", "lr_max", "scheduled_lr"):
            del entry[key]
    assert group["k"] == 2


def as_madgrad(state, group):
    for entry in state.values():
        del entry["step"]
    state["k"] = torch.tensor([2])


def as_neox_sm3(state, group):
    for entry in state.values():
        entry.update(step=2, momentum_buffer=0.0)


def as_transformers_adafactor(state, group):
    for entry in state.values():
        entry.update(step=2, RMS=entry["RMS"].float())


@pytest.mark.parametrize(
    ("name", "options", "rewrite"),
    [
        *((name, {}, as_schedulefree) for name in SCHEDULE_FREE),
        ("MADGRAD", {}, as_madgrad),
        ("compat.neox.madgrad_wd", {}, as_madgrad),
        ("SM3", {"momentum": 0.0}, as_neox_sm3),
        ("Adafactor", {}, as_transformers_adafactor),
    ],
)
def test_state_laid_out_as_its_upstream_does(name, options, rewrite):
    unbroken, resumed = pair(CPU, name, **options)
    checkpoint = saved(unbroken.train([1, 2]))
    (group,) = checkpoint["optimizer"]["param_groups"]
    del group["fusedopt_format"], group["fusedopt_rule"]
    rewrite(checkpoint["optimizer"]["state"], group)
    resume(resumed, checkpoint)
    assert_same_contents(resumed.train([3]).optimizer, unbroken.train([3]).optimizer)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam"])
def test_torchs_checkpoint_resumes(name):
    ours, other = pair(CPU, name)
    other.optimizer = getattr(torch.optim, name)(other.params, **TYPICAL[name])
    resume(ours, saved(other.train([1, 2])))
    torch.testing.assert_close(ours.train([3]).params, other.train([3]).params, rtol=0, atol=1e-6)


@pytest.mark.parametrize("storage", MAIN_STORAGE)
def test_updating_the_hessian_is_exact_and_no_step(engine, storage):
    runs = [typical(t, "SophiaG", storage=storage, max_grad_norm=0.1) for t in (engine, REFERENCE)]
    for run in runs:
        before = run.train([1]).params[0].detach().clone(), run.params[0]._version
        run.optimizer.update_hessian()
        assert_same_bits(run.params[0], before[0])
        assert run.params[0]._version == before[1]
        state = run.optimizer.state[run.params[0]]
        assert state["step"] == 1
        expected = 0.01 * run.params[0].grad.float() ** 2
        torch.testing.assert_close(state["hessian"].float(), expected, rtol=0.01, atol=0)
        run.train([2])
    assert_same_contents(runs[0].optimizer, runs[1].optimizer)


def test_an_overflow_stays_out_of_the_hessian():
    run = typical(CPU, "SophiaG", skip_nonfinite=True).train([1])
    run.params[1].grad[0] = torch.inf
    run.optimizer.update_hessian()
    assert not run.optimizer.state[run.params[0]]["hessian"].any()


@pytest.mark.parametrize("view", ["rows", "whole", "none"])
def test_projection_takes_the_first_view_that_is_invariant(engine, view):
    weight, grad = normal([(3, 40)] * 2, 0)
    grad -= (grad * weight).sum(1, True) / weight.square().sum(1, True) * weight
    along = {"rows": [0.01, 0.01, 0.01], "whole": [0.5, -0.5, 0.01], "none": [0.5, 0.5, 0.5]}[view]
    grad += torch.tensor(along)[:, None] * weight * 40 / weight.square().sum(1, True)
    run = Run(engine, "SGDP", [weight], lr=1.0, delta=0.1).step([grad])
    radial = ((weight - run.params[0].detach().cpu()) * weight).sum(1)
    assert (radial.abs().max() < 1e-4, radial.sum().abs() < 1e-4) == (
        view == "rows",
        view != "none",
    )


def test_sm3_has_kernels_for_six_axes():
    param = torch.ones((2,) * 6)
    param.grad = torch.ones_like(param)
    optimizer = fusedopt.SM3([param])
    optimizer.step()
    assert optimizer.backends_used == {"cpu"}
    assert optimizer.state[param]["accumulator_5"].flatten().tolist() == [1, 1]
