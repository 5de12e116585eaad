import math
from functools import partial

import pytest
import torch

from benchmarks.footprint import tensor_peak
from fusedopt.state import number_formats
from tests.support.bits import assert_same_bits, assert_same_contents, contents
from tests.support.cases import required
from tests.support.runs import Run, normal, typical
from tests.support.targets import CPU

WITH_MASTERS = ["bf16-master", "bf16-split", "fp16-master"]


@pytest.mark.parametrize("storage", ["bf16-master", "bf16-split"])
def test_steps_too_small_for_the_weight_add_up(backend, storage):
    steps = 40 if backend.slow else 200
    run = Run(backend, "Adam", [torch.ones(4)], storage, lr=1e-4)
    for _ in range(steps):
        run.step([torch.ones(4)])
    (param,) = run.params
    master = run.optimizer.master_param(param)
    assert master.tolist() == pytest.approx([1 - steps * 1e-4] * 4, abs=1e-5)
    assert_same_bits(param, master.bfloat16())
    assert (param < 1).all()


@pytest.mark.parametrize("storage", WITH_MASTERS)
def test_weights_written_from_outside_stay(backend, name, storage):
    run = typical(backend, name, [(64,), (64,)], storage).train([1])
    run.optimizer.param_groups[0]["lr"] = 0.0
    untouched = run.optimizer.master_param(run.params[0])[32:]
    new = [value.to(run.dtype) for value in normal([32, 64], 9)]
    run.params[0].data[:32] = new[0]
    torch.nn.ParameterList(run.params[1:]).load_state_dict({"0": new[1]})
    # Some rules go on moving at a rate of zero: towards a point in their state, or by momentum.
    for param, state in run.optimizer.state.items():
        for key in state.keys() & {"z", "x0"}:
            state[key].copy_(run.optimizer.master_param(param))
        for key in state.keys() & {"s", "exp_avg"}:
            state[key].zero_()
    if "x0" in state:
        run.optimizer.param_groups[0].update(momentum=0.5, eps=0.0)
    run.train([2])
    assert_same_bits(run.params[0][:32], new[0])
    assert_same_bits(run.params[1], new[1])
    assert_same_bits(run.optimizer.master_param(run.params[0])[32:], untouched)


@pytest.mark.parametrize("weight", [0.0, -0.0, math.inf, -math.inf, 3.38e38, 1e-40])
def test_leftover_low_bits_never_make_a_nan(backend, weight):
    run = Run(backend, "LARS", [torch.ones(5)], "bf16-split", lr=0.0).train([1])
    (param,) = run.params
    run.optimizer.state[param]["master_low_bits"].copy_(torch.tensor([-32768, -1, 0, 1, 32767]))
    param.data.fill_(weight)
    run.train([2])
    assert torch.equal(param.cpu(), torch.full((5,), weight).bfloat16())
    assert not run.optimizer.master_param(param).isnan().any()


@pytest.mark.parametrize(("storage", "ulp"), [("bf16-master", 2**-7), ("fp16-master", 2**-10)])
def test_a_master_is_fresh_beside_either_nearest_weight(backend, storage, ulp):
    run = Run(backend, "LARS", [torch.ones(4)], storage, lr=0.0).train([1])
    (param,) = run.params
    tie, below_tie = 1 + ulp / 2, 1 + ulp / 2 - 2**-23
    run.optimizer.state[param]["master_param"].copy_(torch.tensor([tie, tie, below_tie, tie]))
    param.data.copy_(torch.tensor([1, 1 + ulp, 1 + ulp, 1 + 2 * ulp]))
    run.train([2])
    assert run.optimizer.state[param]["master_param"].tolist() == [tie, tie, 1 + ulp, 1 + 2 * ulp]


@pytest.mark.parametrize("storage", ["bf16-master", "fp16-master"])
def test_a_nan_master_yields_to_any_weight(backend, storage):
    """The first two patterns lie next to those of the zeros."""
    run = Run(backend, "LARS", [torch.ones(3)], storage, lr=0.0).train([1])
    (param,) = run.params
    nans = torch.tensor([2**31 - 1, -1, 0x7FC0_0000], dtype=torch.int32)
    run.optimizer.state[param]["master_param"].view(torch.int32).copy_(nans)
    param.data.copy_(torch.tensor([-0.0, 0.0, 1.0]))
    assert run.train([2]).params[0].tolist() == [0, 0, 1]


def test_masters_are_made_from_the_weights_at_the_first_step(backend, name):
    """DDP broadcasts its weights after the optimizer has been built."""
    late = Run(backend, name, [torch.zeros(5)], "bf16-master", **required(name))
    late.params[0].data.fill_(3)
    early = Run(backend, name, [torch.full((5,), 3.0)], "bf16-master", **required(name))
    masters = (run.train([1]).optimizer.master_param(run.params[0]) for run in (late, early))
    assert_same_bits(*masters)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
@pytest.mark.parametrize("storage", ["bf16-master", "bf16-split"])
def test_training_goes_on_from_the_master_after_a_cast(backend, storage, dtype):
    """As after `model.float()`. The second weight is then overwritten, and that value wins."""
    run = Run(backend, "SGD", [torch.ones(2)], storage, lr=2**-12).step([torch.ones(2)])
    (param,) = run.params
    assert param.tolist() == [1, 1]
    if dtype == torch.float64:
        run.optimizer.backend = "reference"
    param.data = param.data.to(dtype)
    param.data[1] = 0.3
    written, param.grad = param[1].item(), torch.ones_like(param)
    run.optimizer.step()
    assert run.optimizer.master_param(param).tolist() == [1 - 2**-11, written - 2**-12]


@pytest.mark.parametrize("kind", ["AdamWScheduleFree", "SGDScheduleFree", "MADGRAD"])
def test_a_copy_of_the_weights_is_never_narrowed(backend, kind):
    values = normal([100], 0)
    run = Run(backend, kind, values, state_dtype=torch.bfloat16, lr=0.01)
    for _ in range(3):
        run.step([torch.zeros(100)])
    torch.testing.assert_close(run.params[0].cpu(), values[0], rtol=1e-6, atol=0)
    state = run.optimizer.state[run.params[0]]
    assert state["x0" if kind == "MADGRAD" else "z"].dtype == torch.float32


def test_a_cast_from_fp16_to_bf16_keeps_every_master():
    run = typical(CPU, "SGD", [(4000,)], "fp16-master").train([1])
    (param,) = run.params
    before = run.optimizer.master_param(param)
    param.data, run.optimizer.param_groups[0]["lr"] = param.data.bfloat16(), 0.0
    param.grad = torch.ones_like(param)
    run.optimizer.step()
    assert_same_bits(run.optimizer.master_param(param), before)


@pytest.mark.parametrize("has_gaps", [False, True])
@pytest.mark.parametrize("storage", ["bf16-master", "bf16-split"])
def test_a_refused_step_after_a_cast_converts_nothing(storage, has_gaps):
    results = []
    for is_refused in (True, False):
        run = typical(CPU, "AdamW", [(400,)] * 2, storage).train([1])
        for param in run.params:
            wide = torch.stack([param.data.half()] * 2, dim=1)
            param.data = wide[:, 0] if has_gaps and is_refused else param.data.half()
            param.grad = torch.ones_like(param)
        if is_refused:
            before, run.params[1].grad = contents(run.optimizer), run.params[0].data
            with pytest.raises(RuntimeError, match="shares memory"):
                run.optimizer.step()
            assert_same_contents(run.optimizer, before)
            run.params[1].grad = torch.ones_like(run.params[1])
        run.optimizer.step()
        results.append(run.optimizer)
    assert_same_contents(*results)


@pytest.mark.parametrize(("before", "after"), [("split", True), (True, "split")])
def test_a_large_master_is_read_and_converted_in_pieces(monkeypatch, before, after):
    shapes, results = [(1, 3, 101, 303)], []
    for piece in (2**30, 2**10):
        monkeypatch.setattr(number_formats, "_PIECE", piece)
        run = typical(CPU, "SGD", shapes, "bf16-master").train([1])
        optimizer, (param,) = run.optimizer, run.params
        optimizer.master_weights = before
        run.train([2])
        reading = tensor_peak(partial(optimizer.master_param, param), param.device)
        optimizer.master_weights = after
        converting = tensor_peak(optimizer.step, param.device)
        results.append(contents(optimizer))
    assert_same_contents(*results)
    # The fp32 value takes 4 bytes, and the new master, or the halves of a split one, 4 more.
    assert reading < 4.5 * param.numel()
    assert converting < 8.5 * param.numel()


def test_a_parameter_is_found_after_it_has_changed_groups():
    run = typical(CPU, "AdamW", [(3,), (4,)]).train([1])
    first, second = run.params
    expected = run.optimizer.state_value(second, "exp_avg")
    run.optimizer.param_groups[0]["params"] = {"second": second}.values()
    assert_same_bits(run.optimizer.state_value(second, "exp_avg"), expected)
    with pytest.raises(ValueError, match="does not hold that parameter"):
        run.optimizer.state_value(first, "exp_avg")
