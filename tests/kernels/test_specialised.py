"""A library that is specialised for one format gives the reference's bits, like a general one."""

import math

import pytest
import torch

from fusedopt.distributed.dtensors import Shard
from fusedopt.plan.tiles import CHUNK, LANES, TILE_COLUMNS
from tests.support.cases import EIGHT_BIT_STORAGE, STORAGE, TILED, TYPICAL
from tests.support.runs import assert_moved, assert_parity, normal
from tests.support.targets import ENGINES

#: These have loops for whole and aligned packs, for the rest of a chunk, and for a short block.
SHAPES = [(2 * CHUNK,), (CHUNK + 2 * LANES,), (CHUNK + LANES + 37,), (3,)]
FORMATS = [*STORAGE, *EIGHT_BIT_STORAGE]
SOME_FORMATS = ["bf16-master", "bf16-stochastic", "fp16-stochastic", "bf16-stochastic-8bit"]


@pytest.fixture(
    params=[t.specialised() for t in ENGINES if t.backend != "triton" and "reversed" not in t.id],
    ids=lambda target: target.id,
)
def target(request, monkeypatch):
    return request.param.activate(monkeypatch)


@pytest.mark.parametrize(
    "storage",
    [s if s in SOME_FORMATS else pytest.param(s, marks=pytest.mark.exhaustive) for s in FORMATS],
)
def test_adamw(target, storage):
    values, gradients = normal(SHAPES, 0), [normal(SHAPES, seed) for seed in (1, 2, 3)]
    for offset in (0, 1):
        settings = dict(storage=storage, offset=offset, max_grad_norm=20)
        assert_moved(assert_parity(target, "AdamW", values, gradients, **settings), values)

    gradients[1][0][[5, 70, 200, 999]] = torch.tensor([math.nan, -math.inf, 1e30, 1e-42])
    assert_parity(target, "AdamW", values, gradients, storage=storage)


@pytest.mark.parametrize("storage", ["bf16-stochastic", "bf16-stochastic-8bit"])
def test_a_shard_whose_indices_have_gaps(target, storage, monkeypatch):
    """These are the numbers of the middle third of a matrix's columns."""
    monkeypatch.setattr(Shard, "numbering", lambda _: (LANES, LANES, 2 * LANES))
    values, gradients = normal([(8, LANES)], 0), [normal([(8, LANES)], 1)]
    assert_moved(assert_parity(target, "AdamW", values, gradients, storage=storage), values)


@pytest.mark.parametrize(("name", "storage"), [("Lamb", "bf16-master-8bit"), ("Adafactor", "fp32")])
def test_sums_and_tiles(target, name, storage):
    shapes = [(70, TILE_COLUMNS + 8), (40, 3, 3), (LANES,)] if name in TILED else SHAPES
    values, gradients = normal(shapes, 0), [normal(shapes, seed) for seed in (1, 2)]
    run = assert_parity(target, name, values, gradients, storage=storage, **TYPICAL[name])
    assert_moved(run, values)
