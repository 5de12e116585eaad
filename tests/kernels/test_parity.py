"""The parity table: every engine gives the reference's bits."""

import math

import pytest
import torch
from hypothesis import given, settings, strategies as st

from fusedopt.plan.tiles import CHUNK, FOLD_LANES, LANES, TILE_COLUMNS, TILE_ROWS
from tests.support.bits import assert_same_bits
from tests.support.cases import (
    KERNELS,
    MAIN_STORAGE,
    OPTIONS,
    REPRESENTATIVES,
    STORAGE,
    TILED,
    TYPICAL,
    case_id,
    required,
)
from tests.support.runs import (
    assert_moved,
    assert_parity,
    assert_same_outcome,
    normal,
    set_grad,
    typical,
)
from tests.support.targets import REFERENCE

SMALL = [(37,), (6, 11)]


def check(engine, name, shapes, steps, **settings):
    values = normal(shapes, 0)
    gradients = (normal(shapes, seed) for seed in range(1, steps + 1))
    assert_moved(assert_parity(engine, name, values, gradients, **settings), values)


@pytest.mark.parametrize("case", OPTIONS, ids=case_id)
def test_options(engine, case):
    name, options = case
    check(engine, name, SMALL, 4 if engine.slow else 12, **options)


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("name", KERNELS)
def test_storage(engine, name, storage):
    shapes = [(LANES + 37,), *[(2, TILE_COLUMNS + 8)] * (name in TILED)]
    check(
        engine,
        name,
        shapes,
        2 if engine.slow else 5,
        storage=storage,
        max_grad_norm=20,
        **TYPICAL[name],
    )


@pytest.mark.parametrize("name", KERNELS)
def test_many_steps(engine, name):
    steps = 40 if engine.slow else 300
    check(engine, name, [(19,)], steps, storage="bf16-master", **TYPICAL[name])


@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "misaligned"])
@pytest.mark.parametrize("name", KERNELS)
def test_sizes(engine, name, offset, exhaustive):
    if engine.slow:
        sizes = [0, 1, LANES - 1, LANES, 0, 2 * CHUNK + LANES + 3, 0]
    else:
        edges = [4, 8, 16, 32, 256, LANES, 2 * LANES, CHUNK, 2 * CHUNK]
        sizes = [0, 1, 2, *(edge + d for edge in edges for d in (-1, 0, 1)), 0, 9 * CHUNK + 77, 0]
    shapes = [(), *((size,) for size in sizes)]
    storages = MAIN_STORAGE if exhaustive or name in REPRESENTATIVES else MAIN_STORAGE[offset::2]
    for storage in ["bf16-master"] if engine.slow else storages:
        settings = dict(storage=storage, offset=offset, max_grad_norm=50, **TYPICAL[name])
        check(engine, name, shapes, 2, **settings)


#: Whole tiles, their edges, stacks of matrices, and inner axes of every size.
TILED_SHAPES = [
    *((TILE_ROWS + d, TILE_COLUMNS + d) for d in (-1, 0, 1)),
    *[
        (2 * TILE_ROWS + 3, 2 * TILE_COLUMNS + 8),
        (1, 1),
        (1, 700),
        (200, 1),
        (0, 3),
        (3, 0),
        (CHUNK + 9, 2),
    ],
    *[(3, 70, 5), (2, 0, 3), (2, 1, 300), (2, 300, 1), (5, 40, 3, 3), (2, 3, 1, 4, 30)],
]


@pytest.mark.everywhere
@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "misaligned"])
@pytest.mark.parametrize("name", TILED)
def test_tiles(engine, name, offset, exhaustive):
    few = [(2, 2 * TILE_COLUMNS + 8), (0, 3), (2, 2, 3)] + [(TILE_ROWS + 1, 2), (1, 17, 2)] * offset
    storages = ["fp32", "bf16-master", "bf16-stochastic"]
    if engine.backend == "shim" and not exhaustive:
        # The two thread orders and the two offsets still meet every storage between them.
        storages = [storages[(offset + 2 * (engine.id == "shim-reversed")) % 3]]
    for storage in ["bf16-master"] if engine.slow else storages:
        shapes, steps = (few, 1) if engine.slow else (TILED_SHAPES, 2)
        check(engine, name, shapes, steps, storage=storage, offset=offset, **TYPICAL[name])


@pytest.mark.parametrize("offset", range(2, 8))
def test_offsets(engine, offset):
    for storage in ("fp32", "bf16-split"):
        check(engine, "AdamW", [(LANES + 9,)], 1, storage=storage, offset=offset)


def test_more_chunks_than_lanes_to_fold_them(engine):
    shapes = [((FOLD_LANES + 1) * CHUNK + 5,)]
    runs = [typical(target, "AdamW", shapes, max_grad_norm=1.0) for target in (engine, REFERENCE)]
    for run in runs:
        # A skipped step still takes the norm, and spares the interpreter a minute.
        run.optimizer.found_inf = torch.tensor(float(engine.slow))
        run.train([1])
    assert_same_outcome(runs[0].optimizer, runs[1].optimizer)
    assert runs[0].optimizer.grad_norm.item() == pytest.approx(shapes[0][0] ** 0.5, rel=0.01)


def test_more_tensors_than_lanes_to_fold_them(engine):
    check(engine, "AdamW", [(3,)] * (FOLD_LANES + 2), 1, max_grad_norm=1.0)


TINY = [0.0, -0.0, 1e-45, -1e-45, 1e-40, -3e-39, 1.1754944e-38, 1e-30, -1e-22, 6e-8, -3e-8, 6.1e-5]
HUGE = [65504.0, 65519.9, -65520.0, 1e19, -2e19, 3.39e38, -3.4028235e38]
NONFINITE = [math.inf, -math.inf, math.nan]


def _pairs(special):
    """Weights and gradients in which each special value meets each other one, and ordinary ones."""
    numbers = torch.tensor([*special, 0.0, 1.0, -0.3])
    return numbers.repeat_interleave(len(numbers)), numbers.repeat(len(numbers))


@pytest.mark.parametrize(
    "storage",
    [
        pytest.param("fp32", marks=pytest.mark.everywhere),
        *MAIN_STORAGE[1:],
        "bf16-plain",
        "fp16-plain-bf16grad",
    ],
)
@pytest.mark.parametrize("name", KERNELS)
def test_special_values(engine, name, storage):
    # Each kind in its own tensor, since one NaN spreads through a trust ratio.
    tiny, zeros = torch.tensor(TINY[:7]), torch.zeros(9)
    pairs = [
        *map(_pairs, (TINY, HUGE, NONFINITE)),
        (tiny, tiny),
        (zeros, zeros),
        (zeros + 1, zeros),
    ]
    if name in TILED:
        pairs += [(v.view(6, -1), g.view(6, -1)) for v, g in map(_pairs, (TINY[:3], NONFINITE))]
        # Now each column has numbers below its NaN.
        pairs.append(pairs[-1][::-1])
    values, grads = zip(*pairs, strict=True)
    gradients = [grads, [grad.flip(0) for grad in grads], [grad * 0 for grad in grads]]
    gradients = gradients[:2] if engine.slow else gradients * 2
    assert_parity(engine, name, values, gradients, storage=storage, **TYPICAL[name])


@pytest.mark.parametrize("poison", [*NONFINITE, 1e30, 0.0])
@pytest.mark.everywhere
@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Adan"])
def test_clipping_by_a_special_norm(engine, name, poison):
    grads = [torch.tensor([0.0, poison]), torch.zeros(3)]
    assert_parity(engine, name, normal([2, 3], 0), [grads], max_grad_norm=1.0, **TYPICAL[name])


@pytest.mark.parametrize("storage", ["bf16-plain", "fp16-plain-bf16grad"])
def test_rounding_at_every_boundary(engine, storage):
    """Plain SGD from zero stores the gradient: each 16-bit value, each tie, and either side."""
    dtype = STORAGE[storage][0]
    patterns = torch.arange(-(2**15), 2**15, 61 if engine.slow else 1)
    exact, following = (p.to(torch.int16).view(dtype).double() for p in (patterns, patterns + 1))
    ties = ((exact + following) / 2).float()
    grad = torch.cat([exact.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])
    zeros = (torch.zeros_like(grad, dtype=dtype), torch.zeros_like(exact, dtype=torch.float32))
    params = [engine.parameter(-zero) for zero in zeros]
    to_nearest = dict(master_weights=False, stochastic_rounding=False)
    optimizer = engine.optimizer("LARS", params, lr=1.0, maximize=True, **to_nearest)
    set_grad(params[0], grad.to(engine.device))
    set_grad(params[1], exact.to(engine.device, dtype))
    optimizer.step()
    assert_same_bits(params[0], grad.to(dtype), "narrowed")
    assert_same_bits(params[1], exact.float(), "widened")


@st.composite
def scenarios(draw, largest):
    dims = st.lists(st.integers(0, 9), max_size=3).map(tuple)
    shapes = draw(st.lists(dims | st.tuples(st.integers(0, largest)), min_size=1, max_size=6))
    name = draw(st.sampled_from(list(TYPICAL)))
    choices = [options for other, options in OPTIONS if other == name]
    per_group = [
        {k: v for k, v in options.items() if k not in WHOLE_OPTIMIZER}
        for options in draw(st.lists(st.sampled_from(choices), min_size=1, max_size=3))
    ]
    present = st.lists(st.sampled_from([1, 1, 1, 0]), min_size=len(shapes), max_size=len(shapes))
    return dict(
        name=name,
        shapes=shapes,
        per_group=per_group,
        presence=draw(st.lists(present, min_size=2, max_size=4)),
        scale=draw(st.sampled_from([1e-20, 1e-3, 1.0, 300.0])),
        storage=draw(st.sampled_from(list(STORAGE))),
        offset=draw(st.integers(0, 3)),
    )


WHOLE_OPTIMIZER = {"skip_nonfinite", "capturable", "fused", "foreach", "adam_w_mode", "step"}


def test_random_shapes_groups_and_options(engine):
    # Triton compiles kernels for each example.
    @settings(max_examples=15 if engine.backend == "triton" else 120)
    @given(scenarios(largest=2 * LANES if engine.slow else 3 * CHUNK))
    def run(scenario):
        name, shapes, per_group, presence, scale, storage, offset = scenario.values()

        def groups(params):
            count = len(per_group)
            return [{"params": params[i::count], **own} for i, own in enumerate(per_group)]

        gradients = [
            [g * scale if on else None for g, on in zip(normal(shapes, seed), present, strict=True)]
            for seed, present in enumerate(presence, 1)
        ]
        values = normal(shapes, 0)
        assert_parity(
            engine,
            name,
            values,
            gradients,
            storage=storage,
            groups=groups,
            offset=offset,
            **required(name),
        )

    run()
