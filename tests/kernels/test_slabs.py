"""Small and thin matrices, which the engines walk in slabs."""

import math

import pytest
import torch

from fusedopt.backends.tables.kernels import PerTensor, Reduce, SlabPass
from fusedopt.plan import operations as ops
from fusedopt.plan.tiles import CHUNK, LANES, SLAB, TILE_ROWS
from tests.kernels.test_parity import check
from tests.support.cases import TILED, TYPICAL
from tests.support.runs import assert_parity, typical
from tests.support.targets import CPU

#: Each has several slabs, and a last one that ends early.
STACKS = [(SLAB + 5, 1, 1), (130, 2, 3, 3), (300, 2, 2), (37, 7, 7), (3, 64, 16), (5, 4, 256)]
STACKS += [(250, 1, 5), (170, 6, 1), (9, 5, 37), (3, 33, 31), (90, 3, 4)]
TALL = [(CHUNK + LANES + 9, 1), (CHUNK + 9, 3), (LANES + 1, 16), (LANES, 7), (LANES + 70, 2, 2)]
TALL += [(LANES + 3, 1, 1), (LANES + 3, 2, 1, 3)]
FLAT = [(1, LANES), (1, CHUNK + LANES + 300), (1, 1, 2 * LANES + 1)]


@pytest.mark.everywhere
@pytest.mark.parametrize("name", TILED)
def test_parity(engine, name, exhaustive):
    if engine.slow:
        shapes = [(120, 3, 3), (LANES + 9, 1), (1, LANES + 300)]
        return check(engine, name, shapes, 1, storage="bf16-master", **TYPICAL[name])
    cases = [("fp32", 0), ("bf16-master", 1), ("bf16-stochastic", 0)]
    if engine.backend == "shim" and not exhaustive:
        cases = [cases[2 * (engine.id == "shim-reversed")]]
    for storage, offset in cases:
        settings = dict(storage=storage, offset=offset, max_grad_norm=50, **TYPICAL[name])
        check(engine, name, [*STACKS, *TALL, *FLAT], 2, **settings)


def test_edges_in_cuda(shimmed):
    """This is small enough to run under the sanitizers, which see an access past an array's end."""
    check(shimmed, "Adafactor", [(115, 3, 3), (LANES + 1, 1), (1, LANES + 1)], 1)


@pytest.mark.parametrize("name", TILED)
def test_special_values(engine, name):
    special = torch.tensor([0.0, -0.0, 1e-45, -1e-22, 1, 3e38, math.inf, math.nan])
    values, grads = special.repeat(LANES // 8), special.repeat_interleave(LANES // 8)
    shapes = [(-1, 1, 1)] + [(-1, 2, 2), (1, -1)] * (not engine.slow)
    gradients = [[grads.view(shape) for shape in shapes]]
    assert_parity(engine, name, [values.view(s) for s in shapes], gradients, **TYPICAL[name])


def test_a_long_line_keeps_the_order_of_its_sum(backend):
    """The sum is a tie in sequence, where each tiny term is lost. Any other order rounds it up."""
    grad = torch.zeros(512 * TILE_ROWS, 1)
    grad[::TILE_ROWS], grad[0], grad[TILE_ROWS] = 2.0**-27, 1, 2.0**-12
    param = backend.parameter(torch.ones_like(grad))
    param.grad = grad.to(param.device)
    optimizer = backend.optimizer("Adafactor", [param])
    optimizer.step()
    assert optimizer.state[param]["exp_avg_sq_col"].item() == 1 / len(grad)


@pytest.mark.parametrize("name", TILED)
def test_long_lines(engine, name):
    if engine.slow:
        pytest.skip("the test of a long line's order takes the interpreter through this kernel")
    check(engine, name, [(520 * TILE_ROWS, 2), (1, 520 * 256), (3, 300, 20, 3)], 1, **TYPICAL[name])


@pytest.mark.parametrize("shape", [(10**5, 1, 1), (10**5, 1), (1, 10**5), (10**5, 2, 2)], ids=str)
@pytest.mark.parametrize("name", TILED)
def test_scratch_memory_is_a_small_part_of_the_tensor(name, shape):
    run = typical(CPU, name, [shape]).train([1])
    (workspace,) = run.optimizer.step_plan.workspaces.values()
    assert 0 < workspace.scratch_bytes < run.params[0].nbytes / 10


def test_adafactor_passes_over_convolutions_twice():
    plan = typical(CPU, "Adafactor", [(8, 4, 3, 3), (8, 8, 1, 1)]).train([1]).optimizer.step_plan
    kernels = [op for op in plan.operations if not isinstance(op, ops.Upload | PerTensor)]
    assert list(map(type, kernels)) == [SlabPass, Reduce, SlabPass]
    assert "stages 0, 1, 2, 3, 4, 5, 6, over slabs" in str(plan)
