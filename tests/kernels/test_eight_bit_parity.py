"""The parity table for 8-bit state: every engine gives the reference's codes and exponents."""

import math

import pytest
import torch

import fusedopt
from fusedopt.lang import SIGNED, SQUARES, Rule
from fusedopt.plan.tiles import CHUNK, LANES, TILE_COLUMNS, TILE_ROWS
from fusedopt.state import blocks
from tests.support.bits import assert_same_contents, contents
from tests.support.cases import EIGHT_BIT, EIGHT_BIT_STORAGE, TILED, TYPICAL
from tests.support.runs import Run, assert_moved, assert_parity, normal, typical
from tests.support.targets import REFERENCE

pytestmark = pytest.mark.usefixtures("small_tensors_take_eight_bits")


@pytest.fixture
def small_tensors_take_eight_bits(monkeypatch):
    monkeypatch.setattr(blocks, "LEAST_NUMEL", 0)
    monkeypatch.setattr(blocks, "LEAST_VECTOR", 0)


def has_codes(run):
    return [any("_codes" in key for key in run.optimizer.state[p]) for p in run.params]


def check(engine, name, shapes, steps, **settings):
    # The magnitudes differ enough to give neighbouring blocks other exponents, and to raise some.
    scales = [(3 * each).exp().clamp(max=1e3) for each in normal(shapes, 99)]
    values = normal(shapes, 0)
    gradients = (map(torch.mul, normal(shapes, seed), scales) for seed in range(1, steps + 1))
    run = assert_parity(engine, name, values, map(list, gradients), **TYPICAL[name], **settings)
    assert_moved(run, values)
    assert all(has_codes(run))


@pytest.mark.everywhere
@pytest.mark.parametrize("name", EIGHT_BIT)
def test_every_rule(engine, name, exhaustive):
    every = exhaustive or name == "AdamW" or engine.backend not in ("triton", "shim")
    storages = list(EIGHT_BIT_STORAGE)
    for storage in storages if every else [storages[EIGHT_BIT.index(name) % len(storages)]]:
        shapes = [(2, TILE_COLUMNS + 32) if name in TILED else (11, 96)]
        # The rows of these hold short blocks, and the last pack of the widest CPU is half full.
        shapes += [(3, 40)] * (not engine.slow or name in ("AdamW", "Lamb", "Adamax"))
        check(engine, name, shapes, 2 if engine.slow else 5, storage=storage, max_grad_norm=20)


@pytest.mark.everywhere
@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "misaligned"])
@pytest.mark.parametrize("name", ["AdamW", "Lamb"])
def test_vectors_with_a_short_last_block(engine, name, offset):
    edges = [8, 32, 256, 512, LANES, 2 * LANES, CHUNK]
    sizes = [1, *(edge + d for edge in edges for d in (-1, 0, 1)), 9 * CHUNK + 77]
    shapes = [(size,) for size in ([31, 2 * LANES + 33] if engine.slow else sizes)]
    check(engine, name, [(0,), *shapes], 2, storage="bf16-stochastic-8bit", offset=offset)


@pytest.mark.everywhere
@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "misaligned"])
def test_rows_of_short_blocks(engine, offset):
    shapes = [(1, 8), (LANES // 8 + 3, 8)]
    shapes += [] if engine.slow else [(CHUNK // 4, 16), (9, 1000), (CHUNK // 8 + 1, 8, 3, 3)]
    check(engine, "AdamW", shapes, 2, storage="bf16-stochastic-8bit", offset=offset)


class LargeAtZero(Rule):
    state = ("m",)
    holds = {"m": SIGNED}

    def update(self, x, o):
        x.m = m = 1 / (abs(x.grad) + 1e-9)
        x.param -= o.lr * m


def test_lanes_past_a_short_last_block_do_not_raise_its_exponent(engine):
    """Those lanes have a gradient of 0, from which this rule computes a huge value."""
    values, grads = normal([(13,)], 0), [1 + torch.arange(13.0) / 13]
    options = dict(rule=LargeAtZero(), lr=0.1, storage="fp32-8bit")
    run = assert_parity(engine, "RuleOptimizer", values, [grads], **options)
    assert all(has_codes(run))
    assert (run.optimizer.state_value(run.params[0], "m") > 0.25).all()


def test_nans_in_those_lanes_leave_the_block_alone(engine):
    """With no eps, those lanes compute 0 / 0. Most rules compute a harmless 0 there."""
    shapes, options = [(13,)], dict(eps=0.0, momentum=0.5, storage="fp32-8bit")
    run = assert_parity(engine, "RMSprop", normal(shapes, 0), [normal(shapes, 1)], **options)
    assert all(has_codes(run))
    assert run.optimizer.state_value(run.params[0], "momentum_buffer").isfinite().all()


@pytest.mark.everywhere
@pytest.mark.parametrize("name", TILED)
def test_tiles(engine, name):
    shapes = [(2, 2 * TILE_COLUMNS + 32), (3, 2, 32), (2, TILE_COLUMNS + 8)]
    shapes += [] if engine.slow else [(TILE_ROWS + 1, 5 * TILE_COLUMNS), (1, LANES + 64)]
    check(engine, name, shapes, 2, storage="bf16-master-8bit")


def test_many_steps(engine):
    check(engine, "AdamW", [(2, 32)], 30 if engine.slow else 300, storage="fp32-8bit")


@pytest.mark.everywhere
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adamax"])
@pytest.mark.parametrize("block", [32, 8])
def test_blocks_of_special_values(engine, name, block):
    """Each special gradient fills a block, and stands alone among zeros and among ones."""
    largest_signed = 14.75 * 2.0**124
    special = [0.0, -0.0, 1e-45, -1e-40, 1.2e-38, 1e-22, 1.5, -14.75, 14.76, 1.8e19, 2e19]
    special += [largest_signed, -largest_signed * 1.001, 3.4e38, math.inf, -math.inf, math.nan]
    grad = torch.tensor(special)[:, None, None].repeat(1, 3, block)
    grad[:, 1, 1:], grad[:, 2, :-1] = 0, 1
    gradients = [[grad], [grad.flip(2)], [torch.zeros_like(grad)]]
    options = dict(TYPICAL[name], storage="fp32-8bit", weight_decay=0)
    assert all(
        has_codes(assert_parity(engine, name, [torch.ones_like(grad)], gradients, **options))
    )


class Unsigned(fusedopt.Rule):
    state = ("kept",)
    holds = {"kept": SQUARES}

    def update(self, x, o):
        x.param -= x.kept
        x.kept = x.grad


def test_unsigned_state_takes_minus_zero_but_no_negative_value(engine):
    grad = torch.ones(32, 32)
    grad[1, 5], grad[2], grad[19, 7] = -0.0, -0.0, -1.0
    options = dict(storage="fp32-8bit", rule=Unsigned(), lr=1.0)
    run = assert_parity(engine, "RuleOptimizer", [torch.ones_like(grad)], [[grad]], **options)
    kept = run.optimizer.state_value(run.params[0], "kept")
    assert kept.isnan().any(dim=1).nonzero().tolist() == [[19]]


@pytest.mark.parametrize("name", ["AdamW", "Adamax"])
def test_every_code_under_every_exponent(engine, name):
    """This includes pairs that no step writes."""
    exponents = torch.arange(256)[:: 51 if engine.slow else 1]
    runs = [typical(t, name, [(len(exponents), 256)], "fp32-8bit") for t in (engine, REFERENCE)]
    for run in runs:
        for key, value in run.train([1]).optimizer.state[run.params[0]].items():
            if key != "step":
                value.copy_(torch.arange(256) if "_codes" in key else exponents[:, None])
        run.train([2])
    assert_same_contents(*(run.optimizer for run in runs))


@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Adafactor"])
def test_a_skipped_step_writes_nothing(engine, name):
    shapes = [(2, 64)]
    run = Run(engine, name, normal(shapes, 0), "fp32-8bit", skip_nonfinite=True, **TYPICAL[name])
    before = contents(run.train([1]).optimizer)
    run.step([torch.full(shapes[0], math.inf)])
    assert_same_contents(run.optimizer, before)
    assert all(has_codes(run))
