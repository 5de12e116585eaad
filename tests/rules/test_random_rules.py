"""Rules that nobody has written yet: each seed makes one from all parts of the language."""

import functools
import operator
import random
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import fusedopt
from fusedopt.lang import (
    COLUMNS,
    ROWS,
    axis,
    maximum,
    mean,
    minimum,
    norm,
    peak,
    powi,
    sign,
    sqrt,
    total,
    transformed,
    where,
)
from fusedopt.lang.extents import TENSOR
from fusedopt.plan import scratch
from tests.support.bits import assert_same_contents, contents
from tests.support.ranks import on_ranks, whole
from tests.support.runs import normal
from tests.support.targets import BACKENDS, CPU, INTERPRETER, REFERENCE

#: None of these makes an infinity or a NaN from moderate values, and most depend on the order of
#: their arguments.
OPERATIONS = [
    operator.add,
    operator.sub,
    operator.mul,
    minimum,
    maximum,
    lambda a, b: a / (1 + abs(b)),
    lambda a, b: sqrt(abs(a)) - b,
    lambda a, b: sign(a) * b,
    lambda a, b: where((a < b) | (b > 0.5), a, -b),
]


@dataclass(frozen=True)
class RandomRule(fusedopt.Rule):
    seed: int
    #: Whether the rule adds up only small whole numbers. Such sums are exact in any order, so
    #: shards must then give the same bits as one process.
    has_exact_sums: bool

    state = ("first", "second")
    scalars = ("scalar",)

    @property
    def lines(self):
        return [(ROWS, COLUMNS), (axis(0), axis(2)), (ROWS, COLUMNS)][self.seed % 3]

    @property
    def line_state(self):
        return {"line": self.lines[self.seed // 3 % 2]}

    def update(self, x, o):
        chance = random.Random(self.seed)
        # The values that outlive a `yield`, by what they vary over.
        lasting = {TENSOR: [o.lr, powi(o.lr, x.step)], **{lines: [] for lines in self.lines}}
        names = ["param", "grad", "first", "second", "line", "scalar"]

        def combined(first, others):
            value = first
            for other in chance.choices(others, k=chance.randint(1, 3)):
                value = chance.choice(OPERATIONS)(*chance.sample([value, other], 2))
            # Bounded values stay finite however long the rule is. Adding `first` keeps an operation
            # such as `minimum` from hiding it.
            return (value + 0.5 * first) / (1 + abs(value + 0.5 * first))

        def on_elements():
            results = [value for values in lasting.values() for value in values]
            value = combined(x.grad, [*(getattr(x, name) for name in names), *results])
            return value + 0.25 * x.transformed if "transformed" in names else value

        def reduction(per):
            if per == TENSOR and chance.random() < 0.25:
                term = combined(x.line, lasting[TENSOR])
            else:
                term = on_elements()
            function = chance.choice([total, mean, norm, peak])
            if self.has_exact_sums and function is not peak:
                term = where(term > 0.1, 1, -2)
            return function(term, per)

        passes = chance.randint(2, 5)
        # `track_norms` allows only one pass to store the weights.
        stores_weights = chance.randrange(passes)
        for number in range(passes):
            for name in chance.sample(self.state, chance.randint(0, 2)):
                setattr(x, name, on_elements())
            if chance.random() < 0.5:
                x.line = combined(x.line, lasting[self.line_state["line"]] + lasting[TENSOR])
            if chance.random() < 0.5:
                x.scalar = combined(x.scalar, lasting[TENSOR])
            if number == stores_weights:
                x.param -= o.lr * on_elements()
            if number == passes - 1:
                # Every result reaches the state, so that a wrong one cannot go unnoticed.
                results = (value for values in lasting.values() for value in values)
                x.first = sum((value / (1 + abs(value)) for value in results), on_elements())
            elif self.transforms and chance.random() < (0.8 if number == 0 else 0.25):
                yield transformed(on_elements())
                names.append("transformed")
            else:
                extents = chance.choices([TENSOR, *self.lines], k=chance.randint(1, 3))
                results = yield tuple(map(reduction, extents))
                for per, result in zip(extents, results, strict=True):
                    lasting[per].append(result)


class RandomRuleWithTransform(RandomRule):
    @property
    def batch_axes(self):
        return int(self.seed % 8 != 1)

    def transform(self, tensors, options):
        # This rounds nothing, and is wrong unless it sees all of the axes that it is promised.
        return -tensors.flip(tuple(range(1 + self.batch_axes, tensors.ndim)))


def rule_of(seed, has_exact_sums):
    return (RandomRuleWithTransform if seed % 2 else RandomRule)(seed, has_exact_sums)


#: Stacks of small matrices, a matrix of two tiles, and a tensor that leaves some shards empty.
SHAPES = [(4, 3, 5), (4, 3, 5), (5, 6, 2), (2, 3, 260), (1, 1, 7)]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@functools.cache
def mesh_of(shape):
    return init_device_mesh("cpu", shape)


def trained(target, rule, mesh_shape=None):
    """The weights and the state after two steps. The rule's seed also chooses the parameters."""
    chance = random.Random(f"parameters {rule.seed}")
    shapes = chance.sample(SHAPES, 4)
    dtypes = [*(pair := chance.sample(DTYPES, 2)), *chance.choices(pair, k=2)]
    track_norms, most_elements = chance.random() < 0.5, chance.choice([64, scratch.MOST_STACKED])
    cuts = [Shard(0), Shard(0), Shard(0), Shard(1), Shard(2), Replicate()]
    placements = [chance.choices(cuts, k=len(mesh_shape or ())) for _ in shapes]
    placements[-1] = chance.choice([placements[-1], []])

    def tensors(seed):
        for values, dtype, own in zip(normal(shapes, seed), dtypes, placements, strict=True):
            tensor = values.to(target.device, dtype)
            yield (
                distribute_tensor(tensor, mesh_of(mesh_shape), own, src_data_rank=None)
                if own
                else tensor
            )

    params = [torch.nn.Parameter(tensor) for tensor in tensors(0)]
    groups = [{"params": params[:3]}, {"params": params[3:], "lr": 0.25}]
    optimizer = target.optimizer(
        "RuleOptimizer", groups, rule=rule, lr=0.5, track_norms=track_norms
    )
    with mock.patch.object(scratch, "MOST_STACKED", most_elements):
        for seed in (1, 2):
            for param, grad in zip(params, tensors(seed), strict=True):
                param.grad = grad
            optimizer.step()
    assert len(optimizer.step_plan.batches) > 1
    found = {name: whole(tensor) for name, tensor in contents(optimizer).items()}
    assert all(tensor.isfinite().all() for tensor in found.values())
    for index, start in enumerate(tensors(0)):
        assert not torch.equal(found[f"param {index}"], whole(start))
    return found


def seeds(quick, in_all):
    """The first `quick` seeds always run, and the others only under --exhaustive."""
    more = (pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(quick, in_all))
    return pytest.mark.parametrize("seed", [*range(quick), *more])


@seeds(4, 24)
@pytest.mark.parametrize("target", BACKENDS[1:], ids=lambda target: target.id)
def test_kernels_have_the_bits_of_the_reference(target, seed, monkeypatch):
    rule = rule_of(seed, has_exact_sums=False)
    assert_same_contents(trained(target.activate(monkeypatch), rule), trained(REFERENCE, rule))


@seeds(24, 120)
def test_shards_have_the_bits_of_one_process(seed):
    rule, mesh_shape = rule_of(seed, has_exact_sums=True), (2, 2) if seed % 5 == 4 else (3,)
    alone = trained(REFERENCE, rule)
    for result in on_ranks(4 if len(mesh_shape) == 2 else 3, trained, REFERENCE, rule, mesh_shape):
        assert_same_contents(result, alone)


@seeds(1, 8)
@pytest.mark.parametrize("target", [CPU, INTERPRETER], ids=lambda target: target.id)
def test_kernels_on_shards_have_the_bits_of_one_process(target, seed, monkeypatch):
    # Only odd seeds give a rule with a transform.
    rule = rule_of(2 * seed + 3, has_exact_sums=True)
    alone = trained(REFERENCE, rule)
    for result in on_ranks(3, trained, target.activate(monkeypatch), rule, (3,)):
        assert_same_contents(result, alone)
