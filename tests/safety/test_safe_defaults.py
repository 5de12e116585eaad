"""Inputs on which an optimizer could silently lose a run, with the right result for each."""

import math

import pytest
import torch

import fusedopt
from fusedopt.compat import apex
from fusedopt.state import number_formats
from tests.support.bits import assert_same_bits
from tests.support.cases import BF16, FP16, TYPICAL
from tests.support.runs import Run, assert_parity, normal, typical
from tests.support.targets import CPU, optimizer_class

sixteen_bits = pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)


def ones(dtype, *shape):
    param = torch.nn.Parameter(torch.ones(shape, dtype=dtype))
    param.grad = torch.ones_like(param)
    return param


@sixteen_bits
@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 0.9), (dict(stochastic_rounding=True), 0.9), (dict(stochastic_rounding=False), 1.0)],
)
def test_small_steps_add_up_without_masters(dtype, options, expected):
    optimizer = fusedopt.FusedAdam([param := ones(dtype, 4096)], lr=1e-4, **options)
    for _ in range(1000):
        optimizer.step()
    assert param.float().mean().item() == pytest.approx(expected, abs=0.002)


@sixteen_bits
def test_small_steps_add_up_in_apexs_function(dtype):
    param = torch.ones(8, 16, 4, 8, dtype=dtype).to(memory_format=torch.channels_last)
    moments = [[torch.zeros_like(param, dtype=torch.float32)] for _ in range(2)]
    lists, flag = [[torch.ones_like(param)], [param], *moments], torch.zeros(1, dtype=torch.int32)
    for step in range(1, 201):
        apex.multi_tensor_adam(0, flag, lists, 1e-4, 0.9, 0.999, 1e-8, step, 1, 1, 0.0)
    assert param.float().mean().item() == pytest.approx(0.98, abs=0.001)


@sixteen_bits
def test_every_class_rounds_at_random_by_default(name, dtype):
    results = []
    for options in ({}, dict(stochastic_rounding=True), dict(stochastic_rounding=False)):
        param = torch.nn.Parameter(normal([(32, 32)], 0)[0].to(dtype))
        own = TYPICAL[name] | options | dict(master_weights=False)
        optimizer = CPU.optimizer(name, [param], **own)
        for seed in range(1, 4):
            param.grad = normal([(32, 32)], seed)[0].to(dtype)
            optimizer.step()
        results.append(param)
    assert_same_bits(*results[:2])
    assert not torch.equal(results[0], results[2])


@pytest.mark.parametrize(
    "value", [0.0, 2.0**-26, 3e-6, 2.0**-14 - 2.0**-26, 2.0**-14, 0.1, 1.0, 65503.0, -3e-6, -0.1]
)
def test_rounding_to_fp16_is_unbiased(value):
    exact = torch.full((2**16,), value)
    rounded = number_formats.round_at_random(exact, torch.arange(2**16), FP16)
    spacing = 2.0 ** (math.floor(math.log2(max(abs(value), 2.0**-14))) - 10)
    assert (rounded.double() - exact).abs().max() < spacing
    assert abs(rounded.double().mean() - exact[0]) <= spacing * 2.0**-13


def test_every_back_end_rounds_fp16s_edges_alike(engine):
    edges = [0.0, -0.0, 2.0**-24, -(2.0**-15), 2.0**-14, 65504.0, -65504.0, math.inf, math.nan]
    values = torch.tensor(edges).repeat(64)
    scales = torch.tensor([2.0**-24, 2.0**-16, 1.0, 300.0]).repeat_interleave(len(values) // 4)
    gradients = [[normal([values.shape], seed)[0] * scales] for seed in (1, 2)]
    assert_parity(engine, "SGD", [values], gradients, storage="fp16-stochastic", lr=0.3)


@pytest.mark.parametrize("storage", ["bf16-stochastic", "fp16-stochastic", "bf16-stochastic-8bit"])
def test_copies_of_a_weight_stay_equal_wherever_they_stand(backend, storage):
    tied, other = normal([(64, 64), (5,)], 0)
    first = Run(backend, "AdamW", [tied, other], storage)
    last = Run(backend, "AdamW", [other, other, tied], storage)
    for seed in (1, 2):
        shared, own = normal([(64, 64), (5,)], seed)
        first.step([shared, own])
        last.step([own, None, shared])
    assert_same_bits(first.params[0], last.params[2])
    assert not torch.equal(first.params[0].cpu(), tied.to(first.dtype))


def test_centred_rmsprop_keeps_its_averages_in_fp32(engine):
    gradients = [[1 + 0.1 * normal([(256,)], seed)[0]] for seed in range(3)]
    options = dict(centered=True, momentum=0.9, storage="bf16-split-bf16state")
    run = assert_parity(engine, "RMSprop", [torch.ones(256)], gradients, **options)
    state = run.optimizer.state[run.params[0]]
    dtypes = [state[key].dtype for key in ("square_avg", "grad_avg", "momentum_buffer")]
    assert dtypes == [torch.float32, torch.float32, BF16]


def test_centred_rmsprop_stays_finite_on_steady_gradients():
    param = ones(torch.float32, 256)
    optimizer = fusedopt.RMSprop([param], centered=True, state_dtype=BF16)
    for seed in range(600):
        param.grad = 1 + 0.1 * normal([(256,)], seed)[0]
        optimizer.step()
    assert param.isfinite().all()


@pytest.mark.parametrize("size", [1.0, 1e-25, 0.0])
def test_a_tiny_eps_and_idle_gradients_give_finite_weights(name, size):
    run = Run(CPU, name, normal([(8, 8)], 0), **TYPICAL[name])
    (group,) = run.optimizer.param_groups
    if type(group.get("eps")) is float:
        group["eps"] = 1e-30
    grad = normal([(8, 8)], 1)[0] * size
    grad[0, 0] = 0
    assert run.step([grad]).step([grad]).params[0].isfinite().all()


@pytest.mark.parametrize("bad", [math.nan, -math.nan, math.inf])
@pytest.mark.parametrize(
    "options",
    [dict(storage="fp32-8bit"), dict(max_tensor_grad_norm=1.0), dict(max_grad_norm=1.0)],
    ids=str,
)
def test_one_bad_gradient_ruins_one_weight(backend, options, bad):
    gradients = [normal([(64, 64)], seed) for seed in (1, 2)]
    gradients[0][0][3, 5] = bad
    run = assert_parity(backend, "AdamW", normal([(64, 64)], 0), gradients, **options)
    assert (~run.params[0].isfinite()).nonzero().tolist() == [[3, 5]]


def test_a_gradient_whose_square_overflows_is_skipped(backend):
    run = Run(backend, "AdamW", [torch.ones(4)], skip_nonfinite=True)
    run.step([torch.tensor([1.0, 1e22, 1.0, 1.0])])
    assert run.optimizer.step_skipped
    assert run.optimizer.nonfinite_grads() == ["parameter 0 of group 0"]
    assert run.step([torch.ones(4)]).params[0].lt(1).all()


def test_axpby_flags_only_what_is_not_finite():
    flag, x = torch.zeros(1, dtype=torch.int32), torch.full((2,), 1e22)
    apex.multi_tensor_axpby(0, flag, [[x], [x], [torch.empty(2)]], 1.0, 1.0, -1)
    assert not flag


def skipped(target, norms):
    run, flags = Run(target, "SGD", [torch.ones(1)], lr=0.0, skip_spikes=6.0), []
    for norm in norms:
        flags.append(bool(run.step([torch.tensor([norm])]).optimizer.step_skipped))
    return flags


USUAL = [1 + 0.1 * math.sin(step) for step in range(66)]


def test_one_huge_norm_does_not_hide_the_next_spikes(backend):
    flags = skipped(backend, [*USUAL, 1e6, 1.0, 1e4, 1e4, 1.0, 10.0])
    assert flags == [False] * len(USUAL) + [True, False, True, True, False, True]


def test_a_huge_norm_before_the_window_is_full_hides_nothing():
    assert skipped(CPU, [1.0, 1e6, *USUAL, 1e4])[-2:] == [False, True]


@pytest.mark.parametrize("usual", [USUAL, [0.0] * 66], ids=["ones", "zeros"])
def test_a_lasting_rise_is_accepted_within_twenty_steps(usual):
    flags = skipped(CPU, [*usual, *[1e4] * 40])
    assert flags[len(usual)]
    assert not any(flags[len(usual) + 20 :])


@pytest.mark.parametrize(
    ("name", "options"), [("Lamb", {}), ("LARS", {}), ("AdamW", dict(max_grad_norm=1.0))]
)
def test_norms_of_flattened_parameters_are_refused(name, options):
    matrix, bias = ones(torch.float32, 4, 4), ones(torch.float32, 4)
    optimizer = optimizer_class(name)([matrix, bias], lr=0.1, **options)
    optimizer.param_groups[0]["params"] = [bias]
    optimizer.step()
    optimizer.param_groups[0]["params"] = [flat := ones(torch.float32, 20)]
    with pytest.raises(ValueError, match="have been flattened"):
        optimizer.step()
    assert flat.eq(1).all()


def test_a_step_that_a_scaler_skips_is_reported():
    param, scaler = ones(torch.float32, 4), torch.amp.GradScaler("cpu", init_scale=4.0)
    optimizer = fusedopt.FusedAdam([param], lr=0.1, max_grad_norm=10.0)
    reports = []
    for size in [1.0, math.inf, 2.0] + [math.inf, 0.0] * 70:
        optimizer.zero_grad()
        before = param.tolist()
        scaler.scale(param.sum() * size).backward()
        scaler.step(optimizer)
        scaler.update(4.0)
        reports.append((bool(optimizer.step_skipped), optimizer.grad_norm.item()))
        assert (param.tolist() == before) == (size == math.inf)
    assert reports[:3] == [(False, 2.0), (True, math.inf), (False, 4.0)]
    assert (optimizer.skipped_steps, optimizer.param_groups[0]["step"]) == (71, 72)


@pytest.mark.parametrize("kind", ["AdamW", "Lamb", "Adan", "FusedLAMB"])
def test_no_clipping_formula_spreads_a_nan_to_other_tensors(kind):
    run = typical(CPU, kind, max_grad_norm=1.0)
    grads = normal([(5, 7), (3,)], 1)
    grads[0][0, 0] = math.nan
    assert run.step(grads).params[1].isfinite().all()


def test_a_master_that_is_assigned_in_mid_run_replaces_a_split_one():
    run = typical(CPU, "SGD", storage="bf16-split", lr=0.0).train([1])
    master = run.params[0].detach().float() * (1 + 2**-12)
    run.optimizer.state[run.params[0]]["master_param"] = master.clone()
    assert_same_bits(run.train([2]).optimizer.master_param(run.params[0]), master)


@pytest.mark.parametrize(
    ("kind", "key"), [("SGD", "caution"), ("NAdam", "cautious_decay"), ("Muon", "caution")]
)
def test_a_class_without_a_cautious_option_refuses_it(kind, key):
    with pytest.raises(ValueError, match=f"has no option {key}"):
        typical(CPU, kind, groups=lambda params: [{"params": params, key: True}])
