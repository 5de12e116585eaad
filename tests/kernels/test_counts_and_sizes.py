import pytest
import torch

from fusedopt.backends.tables.backend import TableBatch
from fusedopt.backends.tables.layout import Column
from fusedopt.plan.tiles import CHUNK
from tests.support import shim
from tests.support.bits import assert_same_bits, assert_same_contents
from tests.support.cases import BF16, TYPICAL
from tests.support.runs import Run, assert_moved, normal, typical
from tests.support.targets import CPU, GPUS, REFERENCE


def test_each_parameter_counts_its_own_steps(backend, name):
    both, alone = (Run(backend, name, [torch.ones(3)] * n, **TYPICAL[name]) for n in (2, 1))
    for step in range(4):
        (grad,) = normal([3], step)
        both.step([grad, grad if step % 2 else None])
        alone.step([grad if step % 2 else None])
    assert [both.optimizer.state[param]["step"].item() for param in both.params] == [4, 2]
    # Prodigy's rate depends on the other parameter too.
    if name != "Prodigy":
        assert_same_bits(both.params[1], alone.params[0])


@pytest.mark.parametrize("count", [2**24, 2**31, 2**40])
def test_counts_stay_exact(backend, name, count):
    runs = [typical(t, name, storage="bf16-stochastic").train([1]) for t in (backend, REFERENCE)]
    for run in runs:
        run.optimizer.state[run.params[0]]["step"].fill_(count)
        run.train([2])
    assert runs[0].optimizer.state_dict()["state"][0]["step"].item() == count + 1
    assert_same_contents(runs[0].optimizer, runs[1].optimizer)


@pytest.mark.parametrize("shapes", [[(33,), (0,)], [(0,), (), (2, 0, 3), (33,)], [(0,)]])
def test_empty_and_scalar_tensors_and_empty_groups(backend, name, shapes):
    def groups(params):
        return [{"params": []}, {"params": params}, {"params": []}]

    run = typical(backend, name, shapes, groups=groups, max_grad_norm=1e9).train([1])
    assert_moved(run, normal(shapes, 0))
    assert [run.optimizer.state[param]["step"] for param in run.params] == [1] * len(shapes)


@pytest.mark.base_class
def test_no_gradients_at_all(backend, name):
    run = typical(backend, name, max_grad_norm=1.0).step([None, None])
    assert not run.optimizer.state
    assert run.optimizer.grad_norm is None


def step_ones(target, name, count):
    """Parameters that are all alike must end all alike, and as a single one does."""
    runs = [Run(target, name, [torch.ones(1)] * n, **TYPICAL[name]) for n in (count, 1)]
    for run in runs:
        for param in run.params:
            param.grad = torch.ones_like(param)
        run.optimizer.step()
    assert runs[1].params[0] < 1
    assert_same_bits(torch.cat(runs[0].params), runs[1].params[0].expand(count))


@pytest.mark.base_class
def test_many_parameters(backend, name):
    slow = backend.slow or backend == REFERENCE
    most = 130 if slow else 21_000
    step_ones(backend, name, most if name == "AdamW" else 5 if slow else 1000)


def test_tables_around_what_one_launch_uploads(shimmed):
    """AdamW's rows are 12 words, and 10 more words go with them. A launch carries 4,088."""
    launches = []
    for count in (338, 339, 340, 341, 679, 680, 681):
        before = shim.controls().launches
        step_ones(shimmed, "AdamW", count)
        launches.append(shim.controls().launches - before)
    assert len(set(launches)) == 3, "these counts no longer straddle the capacity"


@pytest.mark.parametrize(
    ("skipped", "storage"),
    [(2**31 - CHUNK, "fp32"), (2**32 - CHUNK, "bf16-master"), (2**40, "bf16-stochastic")],
)
def test_index_arithmetic_far_into_a_tensor(engine, monkeypatch, skipped, storage):
    """The table claims `skipped` more elements before the real ones, in chunks that never run."""
    shapes = [(CHUNK + 5,)]
    far, near = (typical(target, "AdamW", shapes, storage) for target in (engine, REFERENCE))
    near.train([1])
    state = near.optimizer.state[near.params[0]]
    columns = {Column.PARAM: far.dtype, Column.GRAD: far.grad_dtype, Column.MASTER: torch.float32}
    columns |= dict.fromkeys([Column.STATE, Column.STATE + 1], state["exp_avg"].dtype)
    fill_tables = TableBatch.fill

    def fill_shifted_tables(batch, step, grad_addresses):
        fill_tables(batch, step, grad_addresses)
        words = step.workspaces[batch.tables.key.device].words
        row = batch.tables.slot_columns["param"][0].start - Column.PARAM
        words[row + Column.NUMEL] += skipped
        words[row + Column.FIRST_CHUNK] -= skipped // CHUNK
        for column, dtype in columns.items():
            words[row + column] -= skipped * dtype.itemsize

    monkeypatch.setattr(TableBatch, "fill", fill_shifted_tables)
    assert_same_contents(far.train([1]).optimizer, near.optimizer)


@pytest.fixture(params=[CPU, *GPUS], ids=lambda target: target.id)
def roomy(request, monkeypatch):
    if not request.config.getoption("--huge"):
        pytest.skip("needs 17 GiB: pass --huge")
    return request.param.activate(monkeypatch)


def test_a_tensor_of_more_than_two_to_the_31_elements(roomy):
    size, marked = 2**31 + 5, [0, 2**31 - 1, 2**31, 2**31 + 4]
    param = torch.ones(size, dtype=BF16, device=roomy.device)
    param.grad = torch.zeros_like(param)
    param.grad[marked] = torch.tensor([2.0, 4.0, 5.0, 6.0], dtype=BF16, device=roomy.device)
    options = dict(lr=0.5, eps=0.5, max_grad_norm=4.5, master_weights=False, state_dtype=BF16)
    optimizer = roomy.optimizer("Adam", [param], **options)
    optimizer.step()
    assert optimizer.grad_norm.item() == 9
    # The clipped gradients are 1, 2, 2.5 and 3, and a first step is lr * g / (g + eps).
    expected = [1 - 0.5 * g / (g + 0.5) for g in (1, 2, 2.5, 3)]
    assert_same_bits(param[marked], torch.tensor(expected).to(BF16))
    assert sum(int((piece != 1).sum()) for piece in param.split(2**26)) == len(marked)
