"""Whatever happens to an optimizer, in whatever order, it stays with the reference."""

import copy
import math

import pytest
from hypothesis import settings, strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.support.bits import assert_same_contents, parameters_of
from tests.support.cases import REPRESENTATIVES, STORAGE, TYPICAL
from tests.support.runs import Run, normal, resume, saved
from tests.support.targets import CPU, GPUS, INTERPRETER, REFERENCE, SHIM

pytestmark = pytest.mark.base_class

SHAPES = [(7, 5), (1030,), (0,), (), (2, 3, 4)]
seeds = st.integers(1, 1000)


def life_on(targets, name):
    class Life(RuleBasedStateMachine):
        """The reference only steps. The other run is also saved, copied and moved about."""

        def build(self, target, groups):
            def first(params):
                return [{"params": [param]} for param in params[:groups]]

            options = dict(TYPICAL[name], skip_nonfinite=True, max_grad_norm=self.limit)
            return Run(target, name, normal(SHAPES, 0), self.storage, first, **options)

        @initialize(storage=st.sampled_from(list(STORAGE)), limit=st.sampled_from([None, 5.0]))
        def start(self, storage, limit):
            self.storage, self.limit = storage, limit
            self.runs = [self.build(targets[0], 2), self.build(REFERENCE, 2)]

        @property
        def groups(self):
            return len(self.runs[0].optimizer.param_groups)

        @rule(seed=seeds, missing=st.sets(st.integers(0, 4), max_size=2), skip=st.integers(0, 4))
        def step(self, seed, missing, skip):
            grads = normal(SHAPES, seed)
            if skip == 4:
                grads[0][0, 0] = math.inf
            for run in self.runs:
                run.step([None if i in missing else grad for i, grad in enumerate(grads)])

        @rule(seed=seeds)
        def plain_step(self, seed):
            self.step(seed, (), 0)

        @precondition(lambda self: self.groups < len(SHAPES))
        @rule(lr=st.sampled_from([0.0, 0.05]))
        def add_group(self, lr):
            index = self.groups
            for run in self.runs:
                run.optimizer.add_param_group({"params": [run.params[index]]})
                run.optimizer.param_groups[-1]["lr"] = lr

        @rule(seed=seeds, scale=st.sampled_from([0.0, 1.0]))
        def write_weights_from_outside(self, seed, scale):
            for run in self.runs:
                run.params[1].data[::2] = normal([515], seed)[0] * scale

        @rule(target_index=st.integers(0, len(targets) - 1))
        def save_and_load(self, target_index):
            self.runs[0] = resume(
                self.build(targets[target_index], self.groups), saved(self.runs[0])
            )

        @rule(target_index=st.integers(0, len(targets) - 1))
        def change_backend(self, target_index):
            if targets[target_index].device == self.runs[0].target.device:
                self.runs[0].optimizer.backend = targets[target_index].backend

        @rule()
        def deep_copy(self):
            self.runs[0] = copy.deepcopy(self.runs[0])

        @invariant()
        def equals_the_reference(self):
            assert len(parameters_of(self.runs[0].optimizer)) == self.groups
            assert_same_contents(self.runs[0].optimizer, self.runs[1].optimizer)

    return Life


@pytest.mark.parametrize(
    ("targets", "examples"),
    [([CPU, SHIM, REFERENCE], 40), ([INTERPRETER, CPU], 3), ([*GPUS, CPU], 20)],
    ids=["cpu-and-shim", "triton-interpreter", "gpu"],
)
@pytest.mark.filterwarnings("ignore:the checkpoint has no state for")
def test_never_leaves_the_reference(name, targets, examples, monkeypatch, exhaustive):
    if name not in REPRESENTATIVES and not exhaustive:
        examples = -(-examples // 20)
    machine = life_on([target.activate(monkeypatch) for target in targets], name)
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=25)
    )
