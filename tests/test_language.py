"""The rule language, its printers, and the shape of the package."""

import ast
import math

import pytest
import torch

import fusedopt
from fusedopt.codegen.cpp import headers
from fusedopt.lang import Rule, RuleError, maximum, minimum, norm, powi, sqrt, total, where
from fusedopt.lang.tracer import trace
from fusedopt.optim import COMPILED_RULES
from tests.support.bits import assert_same_bits
from tests.support.environment import ROOT
from tests.support.targets import INTERPRETER, REFERENCE


def rule_of(update):
    members = dict(name="test", state=("m",), scalars=("s",), update=staticmethod(update))
    return type("TestRule", (Rule,), members)()


def test_generated_sources_are_current():
    committed = {path.name: path.read_text() for path in (ROOT / "csrc/generated").iterdir()}
    assert committed == headers(COMPILED_RULES), "run `make generate`"


def test_each_rule_moves_the_fewest_bytes():
    moved = {
        variant.variant_name: 4 * sum(s.reads.bit_count() + s.writes.bit_count() for s in stages)
        for rule in COMPILED_RULES
        for variant in rule.variants()
        for stages in [trace(variant).stages]
    }
    expected = dict(survey=4, adam=28, adam_amsgrad=36, adan=44, lamb=40, lars=20, lars_momentum=28)
    assert moved == expected


def across_a_yield(x, o):
    doubled = x.grad * 2
    (size,) = yield (norm(doubled),)
    x.param -= doubled / size


@pytest.mark.parametrize(
    ("update", "advice"),
    [
        (lambda x, o: x.grad if x.grad > 0 else 0, r"write where\("),
        (lambda x, o: x.momentum, "not among the state"),
        (lambda x, o: setattr(x, "grad", 0), "cannot be assigned"),
        (lambda x, o: setattr(x, "s", x.grad), "one number a tensor"),
        (lambda x, o: x.grad * (x.grad > 0), "not a number"),
        (lambda x, o: x.grad * torch.ones(1), "its own values"),
        (lambda x, o: powi(x.grad, x.step), "multiply elements out"),
        (lambda x, o: sqrt(2.0), "plain Python"),
        (across_a_yield, "compute it again"),
    ],
)
def test_mistakes_say_what_to_write(update, advice):
    with pytest.raises(RuleError, match=advice):
        trace(rule_of(update))


def step_once(target, update, param, grad):
    rule = rule_of(update)

    class Optimizer(fusedopt.LARS):
        def _rule(self, group):
            return rule

    param = target.parameter(torch.tensor(param))
    param.grad = torch.tensor(grad)
    optimizer = Optimizer([param], lr=0.5, backend=target.backend)
    optimizer.step()
    return param, optimizer.state[param]


@pytest.fixture(params=[REFERENCE, INTERPRETER], ids=lambda target: target.id)
def uncompiled(request, monkeypatch):
    """The back ends that can run a rule that is not built in."""
    return request.param.activate(monkeypatch)


def test_minimum_and_maximum_at_nan_and_zero(uncompiled):
    def update(x, o):
        x.param, x.m = minimum(x.param, x.grad), maximum(x.param, x.grad)

    nan = math.nan
    param, state = step_once(uncompiled, update, [nan, 1, 0.0, -0.0, 1], [1, nan, -0.0, 0.0, 2])
    assert_same_bits(param, torch.tensor([nan, nan, -0.0, 0.0, 1]))
    assert_same_bits(state["m"], torch.tensor([nan, nan, -0.0, 0.0, 2]))


def test_brackets_constants_and_conditions_are_printed_faithfully(uncompiled):
    def update(x, o):
        (count,) = yield (total(where(~(x.grad < 0) & o.lr, 1, 0)),)
        x.s = count + 0.1
        x.m = -0.0
        x.param = x.param - (x.grad - o.lr) / (count / (x.grad * x.grad))

    param, state = step_once(uncompiled, update, [1.0, 1.0, 1.0], [2.0, -1.0, 4.0])
    assert param.tolist() == [-2.0, 1.75, -27.0]
    assert state["s"].item() == 2.1
    assert_same_bits(state["m"], torch.full((3,), -0.0))


LAYERS = ["lang", "codegen", "backends", "runtime", "keywords", "optimizer", "optim", "reference"]


def test_imports_run_one_way():
    for rank, layer in enumerate(LAYERS):
        files = [*ROOT.glob(f"fusedopt/{layer}.py"), *ROOT.glob(f"fusedopt/{layer}/**/*.py")]
        assert files
        for path in files:
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("fusedopt"):
                    assert node.module.split(".")[1] in LAYERS[: rank + 1], (path, node.module)
