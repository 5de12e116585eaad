import sys

import pytest
import torch

from fusedopt.step.validation import Validator
from tests.support.bits import assert_same_bits, assert_same_contents
from tests.support.runs import normal, pair, typical
from tests.support.targets import CPU, REFERENCE


def test_a_group_added_later_trains_with_masters(backend, name):
    late = typical(backend, name, storage="bf16-master", groups=lambda params: params[:1])
    late.train([1]).optimizer.add_param_group({"params": late.params[1:]})
    always = typical(backend, name, storage="bf16-master").step([normal([(5, 7)], 1)[0], None])
    assert_same_contents(late.train([2]).optimizer, always.train([2]).optimizer)
    assert "master_param" in late.optimizer.state[late.params[1]]


@pytest.mark.base_class
def test_a_weight_listed_twice_is_updated_once(backend, name):
    with pytest.warns(UserWarning, match="duplicate parameters"):
        tied = typical(backend, name, groups=lambda params: [*params, params[0]], max_grad_norm=1.0)
    once = typical(backend, name, max_grad_norm=1.0).train([1, 2])
    tied.train([1, 2]).optimizer.param_groups[0]["params"].pop()
    assert_same_contents(tied.optimizer, once.optimizer)


@pytest.mark.base_class
def test_autograd_notices_a_step_before_backward(backend, name):
    run = typical(backend, name).train([1])
    loss = run.params[0].square().sum()
    run.optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("as_tensor", [False, True], ids=["numbers", "tensors"])
def test_options_are_read_on_every_step(backend, name, as_tensor, monkeypatch):
    def given(number):
        return (
            torch.tensor(number, dtype=torch.float64, device=backend.device)
            if as_tensor
            else number
        )

    run = typical(backend, name).train([1])
    for seed, lr, beta in [(2, 0.0, 0.5), (3, 0.3, 0.7)]:
        # A new optimizer cannot be holding on to old options.
        fresh = typical(REFERENCE, name)
        fresh.optimizer.load_state_dict(run.optimizer.state_dict())
        for param, twin in zip(fresh.params, run.params, strict=True):
            param.data.copy_(twin)
        for each, convert in ((fresh, float), (run, given)):
            group = each.optimizer.param_groups[0]
            group["lr"] = convert(lr)
            if "betas" in group:
                group["betas"] = (convert(beta), *group["betas"][1:])
        fresh.train([seed])
        with monkeypatch.context() as patch:
            patch.delattr(Validator, "validate")
            run.train([seed])
        assert_same_contents(run.optimizer, fresh.optimizer)


def test_schedulers_follow_each_groups_own_tensor_lr(name):
    def scheduled(lr):
        run = typical(CPU, name, groups=lambda params: [{"params": [p]} for p in params], lr=lr)
        schedule = torch.optim.lr_scheduler.LambdaLR(run.optimizer, [lambda t: 1, lambda t: 0.5**t])
        for seed in (1, 2, 3):
            run.train([seed])
            schedule.step()
        return run.optimizer

    assert_same_contents(scheduled(torch.tensor(0.25)), scheduled(0.25))


def test_gradients_are_left_as_they_were(backend, name):
    run = typical(backend, name, max_grad_norm=0.1, maximize=True).train([1])
    grad = run.params[0].grad
    before, version = grad.clone(), grad._version
    run.optimizer.grad_scale = torch.tensor(8.0, device=backend.device)
    run.optimizer.step()
    assert run.params[0].grad is grad
    assert grad._version == version
    assert_same_bits(grad, before)


@pytest.mark.base_class
def test_a_closure_and_hooks_run_once(name):
    run, direct = pair(CPU, name)
    calls = []
    run.optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    run.optimizer.register_step_post_hook(lambda *_: calls.append("after"))

    def closure():
        calls.append("closure")
        loss = sum(param.sum() for param in run.params)
        loss.backward()
        return loss

    with torch.no_grad():
        assert run.optimizer.step(closure).requires_grad
    assert calls == ["before", "closure", "after"]
    direct.step([torch.ones_like(param) for param in direct.params])
    assert_same_contents(run.optimizer, direct.optimizer)


@pytest.mark.usefixtures("either_snapshot")
def test_other_gradients_on_every_step_are_not_examined_again(monkeypatch):
    shapes = [(3,)] * 4
    together, apart = pair(CPU, "AdamW", shapes)
    for run in (together, apart):
        run.train([1])
    monkeypatch.delattr(Validator, "validate")
    grads = normal(shapes, 2)
    for chosen in ({0, 3}, {1}, {2}):
        apart.step([grad if i in chosen else None for i, grad in enumerate(grads)])
    assert_same_contents(apart.optimizer, together.step(grads).optimizer)


@pytest.mark.parametrize("kind", ["AdamW", "FusedAdam"])
def test_a_steady_step_leaves_the_signal_handlers_alone(kind, monkeypatch):
    run = typical(CPU, kind).train([1, 2])
    monkeypatch.delattr("fusedopt.step.signals.postponed")
    assert run.train([3]).optimizer.state[run.params[0]]["step"] == 3
    assert run.optimizer.param_groups[0].get("step") == (3 if kind == "FusedAdam" else None)


@pytest.mark.parametrize("when", ["pre", "post"])
@pytest.mark.parametrize("is_global", [False, True])
def test_any_one_hook_is_called(when, is_global):
    run, calls = typical(CPU, "AdamW").train([1]), []
    register = getattr(run.optimizer, f"register_step_{when}_hook")
    if is_global:
        register = getattr(
            sys.modules["torch.optim.optimizer"], f"register_optimizer_step_{when}_hook"
        )
    with register(lambda optimizer, args, kwargs: calls.append(optimizer)):
        run.train([2])
    run.train([3])
    assert calls == [run.optimizer]


def test_the_profiler_sees_the_step():
    run = typical(CPU, "AdamW").train([1])
    with torch.profiler.profile(acc_events=True) as profiler:
        run.train([2])
    assert "Optimizer.step#AdamW.step" in {event.name for event in profiler.events()}
