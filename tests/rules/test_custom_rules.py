"""A rule of one's own gets the kernels and all that the built-in ones have."""

import copy
import math
from dataclasses import dataclass

import pytest
import torch

import fusedopt
from fusedopt.lang import COLUMNS, ROWS, RuleError, cbrt, norm, peak, power, sign, sqrt, total
from tests.support.bits import assert_same_bits, assert_same_contents
from tests.support.cases import MAIN_STORAGE
from tests.support.environment import ROOT
from tests.support.runs import Run, assert_moved, assert_parity, normal, resume, saved
from tests.support.targets import BACKENDS, CPU, INTERPRETER, REFERENCE, SHIM

SHAPES = [(3, 300), (2, 2, 5)]


@pytest.fixture(params=BACKENDS[1:], ids=lambda target: target.id)
def compiled(request, monkeypatch):
    return request.param.activate(monkeypatch)


@pytest.fixture
def lion(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return dict(rule=__import__("lion").LionRule(), lr=0.01, betas=(0.9, 0.99), weight_decay=0.1)


def check(target, **settings):
    values, gradients = normal(SHAPES, 0), [normal(SHAPES, seed) for seed in (1, 2)]
    assert_moved(assert_parity(target, "RuleOptimizer", values, gradients, **settings), values)


@pytest.mark.parametrize("storage", MAIN_STORAGE)
def test_lion_has_kernels(compiled, lion, storage):
    check(compiled, storage=storage, max_grad_norm=1.0, skip_nonfinite=True, **lion)


def test_lion_is_lion(lion):
    run = Run(REFERENCE, "RuleOptimizer", normal([50], 0), **lion)
    (weight,), momentum = normal([50], 0), 0
    for seed in range(1, 9):
        grad = run.train([seed]).params[0].grad
        weight = weight * (1 - 0.01 * 0.1) - 0.01 * (0.9 * momentum + 0.1 * grad).sign()
        momentum = 0.99 * momentum + 0.01 * grad
    torch.testing.assert_close(run.params[0].detach(), weight)


def test_it_resumes_and_can_be_copied(lion):
    unbroken, resumed = (
        Run(REFERENCE, "RuleOptimizer", normal([9], 0), "bf16-split", **lion) for _ in range(2)
    )
    resume(resumed, saved(unbroken.train([1])))
    copied = copy.deepcopy(unbroken)
    for run in (resumed, copied, unbroken):
        run.train([2])
    assert_same_contents(resumed.optimizer, unbroken.optimizer)
    assert_same_contents(copied.optimizer, unbroken.optimizer)


def test_by_default_the_cpu_runs_it_natively(lion):
    param = torch.ones(3)
    param.grad, optimizer = torch.ones(3), fusedopt.RuleOptimizer([param], **lion)
    optimizer.step()
    assert optimizer.backends_used == {"cpu"}


class Everything(fusedopt.Rule):
    """Sums and peaks together, over rows, columns and the tensor; and old line state."""

    line_state = {"rows": ROWS}
    scalars = ("highest",)

    def update(self, x, o):
        rows, columns, size, highest = yield (
            peak(x.grad, ROWS),
            norm(x.param, COLUMNS),
            norm(x.grad),
            peak(x.param),
        )
        x.highest = highest
        x.param -= o.lr * x.grad / (rows + x.rows + columns) / size * (1 + abs(sign(rows - 2)))
        x.rows += sqrt(rows)
        count, top = yield total(rows), peak(columns)
        x.param *= 1 - o.lr / (count + top)


def test_every_kind_of_reduction(compiled):
    check(compiled, rule=Everything(), lr=0.5)


def test_a_tensor_with_too_few_axes_is_refused():
    with pytest.raises(ValueError, match=r"parameter 0 of group 0 has 1 axes.*for_rank"):
        Run(REFERENCE, "RuleOptimizer", normal([3], 0), rule=Everything(), lr=0.5).train([1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda options: options.pop("weight_decay"), r"reads o\.weight_decay"),
        (lambda options: options.pop("betas"), r"pass betas="),
        (lambda options: options.update(eps=1e-8), r"never reads o\.eps"),
        (lambda options: options.update(weight_decay="0.1"), "weight_decay"),
        (lambda options: options.update(betas=(0.9, 1.0)), r"betas\[1\]"),
        (lambda options: options.update(rule=type(options["rule"])), "instance"),
    ],
)
def test_bad_options(lion, change, message):
    change(lion)
    with pytest.raises((TypeError, ValueError), match=message):
        fusedopt.RuleOptimizer([torch.ones(1)], **lion)


def test_settings_of_a_rule_must_be_fields():
    class Loose(fusedopt.Rule):
        def __init__(self, gain):
            self.gain = gain

        def update(self, x, o):
            x.param -= self.gain * x.grad

    with pytest.raises(RuleError, match="dataclass"):
        fusedopt.RuleOptimizer([torch.ones(1)], Loose(2.0), lr=1.0)

    @dataclass(frozen=True)
    class Tight(fusedopt.Rule):
        gain: float
        update = Loose.update

    for gain in (2.0, 3.0):
        run = Run(REFERENCE, "RuleOptimizer", [torch.zeros(1)], rule=Tight(gain), lr=1.0)
        assert run.step([torch.ones(1)]).params[0] == -gain


class CubeRoot(fusedopt.Rule):
    def update(self, x, o):
        x.param = cbrt(x.grad)


def test_the_cube_root_is_within_two_units():
    every = torch.arange(1, 0x7F80_0000, 1021, dtype=torch.int32).view(torch.float32)
    special = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan])
    values = torch.cat([special, every, -every])
    (roots,) = (
        Run(REFERENCE, "RuleOptimizer", [values], rule=CubeRoot(), lr=0.0).step([values]).params
    )
    assert_same_bits(roots[:5], special)
    exact = (values.sign() * values.double().abs() ** (1 / 3)).float()
    assert (roots.view(torch.int32) - exact.view(torch.int32))[5:].abs().max() <= 2


class Power(fusedopt.Rule):
    scalars = ("result",)

    def update(self, x, o):
        x.result = power(o.base, o.exponent)


@pytest.mark.parametrize(
    "target", [REFERENCE, CPU, SHIM, INTERPRETER], ids=lambda target: target.id
)
def test_power_has_thirteen_digits(target, monkeypatch):
    bases, exponents = (0, 1e-30, 0.3, 0.96, 1, 1.49, 2, 7e5, 2**53), (0, 0.004, 0.5, 2, 3.3, -0.8)
    cases = [(base, exponent) for base in bases for exponent in exponents if base or exponent >= 0]
    run = Run(
        target.activate(monkeypatch),
        "RuleOptimizer",
        [torch.ones(1)] * len(cases),
        groups=lambda params: [
            dict(params=[p], base=b, exponent=e) for p, (b, e) in zip(params, cases, strict=True)
        ],
        rule=Power(),
        lr=0.0,
        base=1,
        exponent=1,
    ).train([1])
    results = [run.optimizer.state[param]["result"].item() for param in run.params]
    assert results == pytest.approx([base**exponent for base, exponent in cases], rel=1e-13, abs=0)


@dataclass(frozen=True)
class Recomputing(fusedopt.lang.Rule):
    """It has a sum over rows, a sweep that meets no line, and lines from an earlier pass."""

    state = ("last",)

    def update(self, x, o):
        rows, columns = yield total(x.grad * x.grad, ROWS), peak(x.grad, COLUMNS)
        weight = yield total(rows)
        x.last = x.grad / weight
        largest = yield peak(x.last)
        x.param -= o.lr * x.last * rows / columns / largest


@dataclass(frozen=True)
class Overwriting(fusedopt.lang.Rule):
    """Its rows come from weights that it then changes, so no later pass can compute them again."""

    def update(self, x, o):
        rows = yield total(x.param * x.param, ROWS)
        x.param -= o.lr * x.grad * rows
        weight = yield total(x.param * x.param * rows)
        x.param -= o.lr * x.grad * rows / weight


@pytest.mark.parametrize(("rule", "in_slabs"), [(Recomputing(), True), (Overwriting(), False)])
def test_small_and_thin_matrices(compiled, rule, in_slabs):
    shapes = [(130, 3, 3), (1030, 1), (1, 1030)] if in_slabs else [(2, 3, 3)]
    values, gradients = normal(shapes, 0), [normal(shapes, 1)]
    run = assert_parity(compiled, "RuleOptimizer", values, gradients, rule=rule, lr=0.1)
    assert_moved(run, values)
    assert bool(run.optimizer.step_plan.batches[0].key.slabbing) == in_slabs


def test_a_rule_that_refuses_some_of_its_variants_resumes():
    @dataclass(frozen=True)
    class Picky(fusedopt.Rule):
        momentum: bool = False
        nesterov: bool = False
        state = ("total",)

        def __post_init__(self):
            if self.nesterov and not self.momentum:
                raise ValueError("nesterov needs momentum")

        def update(self, x, o):
            x.total += x.grad
            x.param -= o.lr * x.total

    assert len(Picky().variants()) == 3
    old, new = (Run(REFERENCE, "RuleOptimizer", normal([3], 0), rule=Picky(), lr=0.1) for _ in "ab")
    assert_same_contents(resume(new, saved(old.train([1]))).optimizer, old.optimizer)
