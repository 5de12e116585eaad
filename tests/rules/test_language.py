"""The rule language and its printers."""

import dataclasses
import math

import numpy as np
import pytest
import torch

import fusedopt
from fusedopt.cli import programs
from fusedopt.lang import (
    Rule,
    RuleError,
    exp,
    log,
    maximum,
    minimum,
    norm,
    power,
    powi,
    sqrt,
    total,
    transformed,
    where,
)
from fusedopt.lang.extents import ELEMENTS
from fusedopt.lang.tracer import trace
from tests.support.bits import assert_same_bits
from tests.support.environment import ROOT
from tests.support.targets import INTERPRETER, REFERENCE
from tools import generate


def rule_of(update):
    members = dict(name="test", state=("m",), scalars=("s",), update=staticmethod(update))
    return type("TestRule", (Rule,), members)()


def test_generated_sources_are_current():
    committed = {path.name: path.read_text() for path in (ROOT / "csrc/generated").iterdir()}
    assert committed == generate.files(), "run `make generate`"


#: Bytes an fp32 element, of each rule for a matrix, with its class's default options.
TRAFFIC = {
    4: "grad_statistics weight_norm", 8: "scale dummy",
    12: "sgd sm3 sophia_hessian schedule_free_switch",
    20: "adagrad lars lion rmsprop sgd_schedule_free", 24: "adafactor novograd sophia",
    28: "adabelief adabound adadelta adam adamax adamw_schedule_free nadam onebit_adam "
    "radam radam_schedule_free yogi",
    32: "madgrad sgdp", 36: "ademamix came muon stable_adamw", 40: "lamb normuon",
    44: "adamp adan", 52: "prodigy",
}  # fmt: skip


def test_the_bytes_that_each_rule_moves():
    def moved(rule):
        stages = [s for s in trace(rule.for_rank(2)).stages if s.extent == ELEMENTS]
        return 4 * sum(s.reads.bit_count() + s.writes.bit_count() for s in stages)

    expected = {name: count for count, names in TRAFFIC.items() for name in names.split()}
    assert {rule.name: moved(rule) for rule in programs.built_in_rules()} == expected


def across_a_yield(x, o):
    doubled = x.grad * 2
    (size,) = yield (norm(doubled),)
    x.param -= doubled / size


def through_a_variable(x, o):
    m = x.m
    m *= 0.9
    m += x.grad
    x.param -= m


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
        (lambda x, o: x.grad**2, r"write g \* g"),
        (lambda x, o: x.step % 10, "no whole numbers"),
        (lambda x, o: x.grad[0], "one element at a time"),
        (lambda x, o: max(x.grad, 0), "minimum and maximum"),
        (lambda x, o: torch.sign(x.grad), "fusedopt.lang"),
        (lambda x, o: math.sqrt(o.lr), "fusedopt.lang"),
        (lambda x, o: x.grad.sign(), "fusedopt.lang"),
        (lambda x, o: x.grad.clamp(-1, 1), r"minimum\(maximum"),
        (lambda x, o: x.param - x.grad, "assign to x.param"),
        (lambda x, o: None, "changes nothing"),
        (lambda x, o: (yield x.grad), "yields total"),
        (lambda x, o: x.grad / norm(x.grad), "until you yield them"),
        (lambda x, o: 2 * total(x.grad), "until you yield them"),
        (lambda x, o: norm(x.grad) + 1e-8, "until you yield them"),
        (lambda x, o: sqrt(total(x.grad)), "until you yield them"),
        (lambda x, o: maximum(norm(x.grad), 1), "until you yield them"),
        (lambda x, o: setattr(x, "s", norm(x.grad)), "until you yield them"),
        (lambda x, o: 1 if o.nesterov else 0, "compiled as a variant"),
        (lambda x, o: exp(x.grad), "per-tensor values"),
        (lambda x, o: log(2.0), "math.log"),
        (lambda x, o: powi(o.lr, -1), r"write power\(base, -1\)"),
        (lambda x, o: powi(o.lr, 0.5), "a whole exponent"),
        (lambda x, o: norm(x.grad, 0), "ROWS, COLUMNS or axis"),
        (lambda x, o: x.grad * transformed(x.grad), "yield transformed"),
        (across_a_yield, "compute it again"),
        (through_a_variable, r"write x.m \*= 0.9"),
    ],
)
def test_mistakes_say_what_to_write(update, advice):
    with pytest.raises(RuleError, match=advice):
        trace(rule_of(update))


def step_once(target, update, param, grad):
    class Optimizer(fusedopt.LARS):
        _schema = dataclasses.replace(fusedopt.LARS._schema, rule=rule_of(update))

    param = target.parameter(torch.tensor(param))
    param.grad = torch.tensor(grad)
    optimizer = Optimizer([param], lr=0.5, backend=target.backend)
    optimizer.step()
    return param, optimizer.state[param]


@pytest.fixture(params=[REFERENCE, INTERPRETER], ids=lambda target: target.id)
def uncompiled(request, monkeypatch):
    """The back ends that can run a rule that is not built in."""
    return request.param.activate(monkeypatch)


def test_a_variable_that_is_assigned_back_is_stored(uncompiled):
    def update(x, o):
        m = x.m
        m += x.grad
        x.m = m
        x.param -= m

    param, state = step_once(uncompiled, update, [1.0], [3.0])
    assert (param.item(), state["m"].item()) == (-2, 3)


def test_a_rule_that_reads_the_norm_gets_it_without_clipping(uncompiled):
    def update(x, o):
        x.param -= x.grad * x.grad_norm

    param, _ = step_once(uncompiled, update, [0.0, 0.0], [3.0, 4.0])
    assert param.tolist() == [-15, -20]


@pytest.mark.parametrize(
    ("function", "exact", "arguments"),
    [
        (exp, torch.exp, [-math.inf, -800, -700, -1e-9, 0, 1, 33.3, 700, 800, math.inf, math.nan]),
        (log, torch.log, [-1, 0, 5e-324, 1e-300, 0.9999, 1, 1.49, 7, 1.7e308, math.inf, math.nan]),
    ],
)
def test_exp_and_log(monkeypatch, function, exact, arguments):
    def results(target):
        params = [torch.ones(1) for _ in arguments]
        rule = rule_of(lambda x, o: setattr(x, "s", function(x.s)))
        optimizer = fusedopt.RuleOptimizer(params, rule, 1.0, backend=target.backend)
        for param, argument in zip(params, arguments, strict=True):
            param.grad, optimizer.state[param]["s"] = torch.ones(1), float(argument)
        optimizer.step()
        return torch.stack([optimizer.state[param]["s"] for param in params])

    expected = exact(torch.tensor(arguments, dtype=torch.float64))
    torch.testing.assert_close(results(REFERENCE), expected, rtol=2e-13, atol=0, equal_nan=True)
    assert_same_bits(results(INTERPRETER.activate(monkeypatch)), results(REFERENCE))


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


def test_constant_exponents_and_numpy_numbers(uncompiled):
    def update(x, o):
        x.param -= np.float64(3) * x.grad * power(o.lr, -2)

    param, _ = step_once(uncompiled, update, [0.0], [1.0])
    assert param.item() == -12


def test_a_transform_may_return_its_result(uncompiled):
    class Transposing(Rule):
        def update(self, x, o):
            direction = yield transformed(x.grad)
            x.param -= o.lr * direction

        def transform(self, stack, _):
            return stack.float().mT

    param = torch.zeros(2, 2)
    param.grad = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    fusedopt.RuleOptimizer([param], Transposing(), 1.0, backend=uncompiled.backend).step()
    assert_same_bits(param, -param.grad.T)


def test_a_field_cannot_hide_a_method():
    @dataclasses.dataclass(frozen=True)
    class Clipping(Rule):
        clip: bool = True

    with pytest.raises(RuleError, match=r"hides Rule\.clip"):
        fusedopt.RuleOptimizer([torch.ones(1)], Clipping(), 1.0)


@pytest.mark.parametrize(
    ("kind", "name"),
    [("ADOPT", "a_d_o_p_t"), ("CautiousAdamW", "cautious_adam_w"), ("SGDPlusRule", "s_g_d_plus")],
)
def test_a_rule_is_named_after_its_class(kind, name):
    assert type(kind, (fusedopt.Rule,), {}).name == name
