"""A group is read again only when it has changed, and no change goes unnoticed."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch

import fusedopt
from fusedopt.schema import Schema
from tests.support.bits import assert_same_contents
from tests.support.runs import pair, typical
from tests.support.targets import CPU


def one_each(params):
    return [{"params": [param]} for param in params]


def forget_plans(optimizer):
    optimizer._start(optimizer._history)


def test_unchanged_groups_and_new_rates_are_not_validated_again(name):
    run = typical(CPU, name, groups=one_each, capturable=False).train([1, 2])
    first, second = run.optimizer.param_groups
    with mock.patch.object(Schema, "check_options") as check:
        first["lr"] = 0.125
        run.train([3])
        assert not check.called
        second["maximize"] = True
        run.train([4])
        check.assert_called_once_with(second)


def test_a_rate_of_none_is_not_validated_again():
    run = typical(CPU, "Adafactor", lr=None, relative_step=True).train([1])
    with mock.patch.object(Schema, "check_options") as check:
        run.train([2])
    assert not check.called


def write_a_list(optimizer):
    optimizer.param_groups[0]["betas"][0] = 0.5


def write_a_tensor_in_a_tuple(optimizer):
    optimizer.param_groups[0]["betas"][1].fill_(0.5)


def write_a_tensor_rate(optimizer):
    optimizer.param_groups[0]["lr"].fill_(0.5)


def write_the_loss_scale(optimizer):
    optimizer.grad_scale.fill_(1e9)


def setting(**options):
    return lambda optimizer: optimizer.param_groups[1].update(options)


def attribute(name, value):
    return lambda optimizer: setattr(optimizer, name, value)


def swap_the_groups(optimizer):
    first, second = optimizer.param_groups
    optimizer.param_groups = [{**first, "lr": 0.3}, {**second, "amsgrad": True}]


#: Each change, with a function that gives the constructor's options for it.
CHANGES = {
    "list": (write_a_list, lambda: dict(betas=[0.9, 0.99])),
    "tensor-beta": (write_a_tensor_in_a_tuple, lambda: dict(betas=(0.9, torch.tensor(0.99)))),
    "tensor-lr": (write_a_tensor_rate, lambda: dict(groups=None, lr=torch.tensor(0.01))),
    "tensor-scale": (write_the_loss_scale, dict),
    "scale": (attribute("grad_scale", 1e9), dict),
    "lr": (setting(lr=0.3), dict),
    "zero-lr": (setting(lr=0.0), dict),
    "new-key": (setting(max_tensor_grad_norm=1e-3), dict),
    "removed-key": (
        lambda optimizer: optimizer.param_groups[1].pop("amsgrad"),
        lambda: dict(amsgrad=True),
    ),
    "rule": (setting(amsgrad=True), dict),
    "seed": (setting(rounding_seed=5), dict),
    "clipping": (setting(max_grad_norm=1e-3), dict),
    "state-dtype": (attribute("state_dtype", torch.float32), dict),
    "new-dicts": (swap_the_groups, dict),
}


@pytest.mark.usefixtures("either_snapshot")
@pytest.mark.parametrize("case", CHANGES)
def test_a_change_reaches_the_next_step(case):
    change, options = CHANGES[case]
    runs = []
    for changes, forgets in ((True, False), (True, True), (False, False)):
        run = typical(
            CPU, "AdamW", [(64,), (64,)], "bf16-stochastic", **dict(groups=one_each) | options()
        )
        if case == "tensor-scale":
            run.optimizer.grad_scale = torch.tensor(1.0)
        run.train([1, 2])
        if changes:
            change(run.optimizer)
        if forgets:
            forget_plans(run.optimizer)
        runs.append(run.train([3]).optimizer)
    assert_same_contents(runs[0], runs[1])
    if case != "removed-key":
        with pytest.raises(AssertionError):
            assert_same_contents(runs[0], runs[2])


def test_a_group_that_leaves_and_returns_with_another_rule():
    run, expected = (each.train([1]) for each in pair(CPU, "AdamW", groups=one_each))
    for each in (run, expected):
        second = each.optimizer.param_groups.pop()
        each.train([2]).optimizer.param_groups.append({**second, "amsgrad": True})
    forget_plans(expected.optimizer)
    assert_same_contents(run.train([3]).optimizer, expected.train([3]).optimizer)
    assert "max_exp_avg_sq" in run.optimizer.state[run.params[1]]


@pytest.mark.parametrize("bad", [-math.inf, math.inf, math.nan, True, "0.1", None])
def test_a_bad_rate_is_refused_on_every_try(bad):
    run, expected = (each.train([1, 2]) for each in pair(CPU, "AdamW"))
    good, run.optimizer.param_groups[0]["lr"] = run.optimizer.param_groups[0]["lr"], bad
    for _ in range(2):
        with pytest.raises((TypeError, ValueError), match="lr"):
            run.optimizer.step()
    run.optimizer.param_groups[0]["lr"] = good
    assert_same_contents(run.train([3]).optimizer, expected.train([3]).optimizer)


def test_a_bad_setting_is_refused_at_the_next_step():
    run = typical(CPU, "AdamW").train([1])
    run.optimizer.master_weights = "fp32"
    with pytest.raises(ValueError, match="master_weights"):
        run.optimizer.step()


@pytest.mark.parametrize("earlier", [0, 1, 2])
def test_a_parameter_cannot_join_a_second_group(earlier):
    params = [torch.nn.Parameter(torch.ones(2)) for _ in range(3)]
    with pytest.raises(ValueError, match="more than one parameter group"):
        fusedopt.AdamW(one_each([*params, params[earlier]]))
    optimizer = fusedopt.AdamW(one_each(params))
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": [params[earlier]]})
    assert len(optimizer.param_groups) == 3


def test_a_parameter_that_was_listed_by_hand_cannot_join_a_second_group_either():
    *others, second = (torch.nn.Parameter(torch.ones(2)) for _ in range(3))
    second.grad, optimizer = torch.ones(2), fusedopt.SGD(one_each(others), lr=0.5)
    optimizer.param_groups[1]["params"].append(second)
    optimizer.add_param_group({"params": [second]})
    for _ in range(2):
        with pytest.raises(ValueError, match="more than one parameter group"):
            optimizer.step()
    optimizer.param_groups.pop()
    optimizer.step()
    assert second.tolist() == [0.5, 0.5]


def test_a_key_that_takes_the_place_of_another_is_noticed():
    param = torch.nn.Parameter(torch.zeros(1))
    param.grad, optimizer = torch.full((1,), 4.0), fusedopt.SGD([("weight", param)], lr=1.0)
    optimizer.step()
    del optimizer.param_groups[0]["param_names"]
    optimizer.param_groups[0]["max_tensor_grad_norm"] = 1.0
    optimizer.step()
    assert param.item() == pytest.approx(-5)


def test_a_rule_optimizer_follows_a_new_rule():
    class Descend(fusedopt.Rule):
        def update(self, x, o):
            x.param -= o.lr * x.grad

    class Ascend(fusedopt.Rule):
        def update(self, x, o):
            x.param += 4 * o.lr * x.grad

    param = torch.zeros(1)
    param.grad = torch.ones(1)
    optimizer = fusedopt.reference.RuleOptimizer([param], Descend(), lr=1.0)
    optimizer.step()
    optimizer.rule = Ascend()
    optimizer.step()
    assert param.item() == 3


def test_a_subclass_may_transform_the_rate():
    class Doubled(fusedopt.SGD):
        _schema = replace(fusedopt.SGD._schema, derive=lambda group: {"lr": 2 * group["lr"]})

    param = torch.zeros(1)
    param.grad = torch.ones(1)
    optimizer = Doubled([param])
    for lr in (1.0, 4.0):
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
    assert param.item() == -10


def test_a_rate_that_requires_a_gradient_is_read_without_a_warning():
    run, expected = pair(CPU, "AdamW", lr=0.25)
    run.optimizer.param_groups[0]["lr"] = torch.tensor(0.25, requires_grad=True)
    assert_same_contents(run.train([1]).optimizer, expected.train([1]).optimizer)
