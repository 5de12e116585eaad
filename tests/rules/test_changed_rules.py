"""A new optimizer runs its rule as the rule is now, whatever earlier optimizers have run."""

import copy
import pickle
from dataclasses import dataclass

import pytest
import torch

import fusedopt
from fusedopt.lang import SIGNED, total
from tests.support.runs import Run, resume, saved
from tests.support.targets import CPU, GPU_TRITON, INTERPRETER, REFERENCE

GAIN = 1.0


@pytest.fixture(params=[REFERENCE, CPU, INTERPRETER, GPU_TRITON], ids=lambda target: target.id)
def target(request, monkeypatch):
    return request.param.activate(monkeypatch)


def built(target, rule, shape=(2, 2), **options):
    return Run(target, "RuleOptimizer", [torch.zeros(shape)], rule=rule, lr=1.0, **options)


def distance(run):
    """How far one step with gradients of 1 moves the weights."""
    (param,) = run.params
    before = param.detach().clone()
    run.step([torch.ones(param.shape)])
    return (before - param).unique().item()


def scaled_descent():
    """A new class, which no other test has traced."""

    class Scaled(fusedopt.Rule):
        gain = 1.0

        def update(self, x, o):
            x.param -= o.lr * self.gain * x.grad

    return Scaled


@pytest.mark.parametrize("track_norms", [False, True])
def test_a_class_attribute(target, track_norms):
    kind = scaled_descent()
    rule = kind()
    for kind.gain in (1.0, 2.0, 3.0, 1.0, 2.0):
        for each in (rule, kind()):
            assert distance(built(target, each, track_norms=track_norms)) == kind.gain


class ReadsAGlobal(fusedopt.Rule):
    def update(self, x, o):
        x.param -= o.lr * GAIN * x.grad


def test_a_global(target, monkeypatch):
    for gain in (1.0, 2.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        run = built(target, ReadsAGlobal())
        assert distance(run) == gain
        assert distance(copy.deepcopy(run)) == gain
        assert distance(pickle.loads(pickle.dumps(run))) == gain


@pytest.mark.parametrize("rank", [1, 7])
def test_a_variant_of_another_class(target, rank):
    inner = scaled_descent()

    class Outer(ReadsAGlobal):
        def for_rank(self, axes):
            return inner() if axes == rank else self

    # The variant is traced first for its own sake, before `Outer` has been seen.
    assert distance(built(target, inner())) == 1
    for inner.gain in (2.0, 3.0):
        assert distance(built(target, Outer(), (1,) * rank)) == inner.gain


def test_a_change_between_building_and_stepping_spoils_no_later_optimizer(target):
    kind = scaled_descent()
    first = built(target, kind(), track_norms=True)
    kind.gain = 2.0
    distance(first)
    kind.gain = 1.0
    assert distance(built(target, kind(), track_norms=True)) == 1


def test_new_state_options_and_reductions(target):
    kind = scaled_descent()
    rule = kind()
    assert distance(built(target, rule)) == 1

    def update(self, x, o):
        x.sum += x.grad
        size = yield total(x.sum)
        x.param -= o.lr * o.factor * size

    kind.state, kind.update = ("sum",), update
    with pytest.raises(TypeError, match=r"reads o\.factor"):
        built(target, rule)
    run = built(target, rule, factor=0.5)
    assert distance(run) == 2
    assert run.optimizer.rule is rule
    assert distance(resume(built(target, rule, factor=0.5), saved(run))) == 4


def test_new_storage():
    @dataclass(frozen=True, slots=True)
    class Summing(fusedopt.Rule):
        gain: float = 1.0
        state = ("sum", "last")

        def update(self, x, o):
            x.sum += self.gain * x.grad
            x.param -= o.lr * x.sum

    rule = Summing(2.0)
    for name in ("last", "sum"):
        Summing.holds = {name: SIGNED}
        run = built(REFERENCE, rule, (64, 64), state_dtype="8bit")
        assert distance(run) == 2
        state = run.optimizer.state[run.params[0]]
        assert [key for key in state if key.endswith("_codes")] == [f"{name}_codes"]


def test_a_rule_that_comes_to_read_the_norm_cannot_step_inside_backward():
    def step_inside_backward():
        run = built(REFERENCE, kind())
        with run.optimizer.step_in_backward():
            run.params[0].sum().backward()

    def update(self, x, o):
        x.param -= o.lr * x.grad / x.grad_norm

    kind = scaled_descent()
    step_inside_backward()
    kind.update = update
    with pytest.raises((RuntimeError, ValueError), match=r"x\.grad_norm"):
        step_inside_backward()


def test_optimizers_with_the_same_mathematics_share_their_program():
    def program(gain):
        kind.gain = gain
        return built(REFERENCE, kind()).train([1]).optimizer.step_plan.batches[0].key.program

    kind = scaled_descent()
    one, two, one_again, two_again = map(program, (1.0, 2.0, 1.0, 2.0))
    assert one is one_again
    assert two is two_again
    assert one is not two
