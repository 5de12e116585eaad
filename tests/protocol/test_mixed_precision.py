"""Unscaling, skipping and clipping inside the step, and the smaller ways of storing."""

import math
from types import SimpleNamespace

import pytest
import torch

from fusedopt.backends.reference import noise
from tests.support.bits import assert_same_bits, assert_same_contents, contents
from tests.support.cases import BF16, FP16, FP32, required
from tests.support.runs import Run, assert_same_outcome, normal, pair, typical
from tests.support.targets import CPU

SHAPES = [(5, 7), (3,)]


def poisoned(seed, poison=math.inf):
    grads = normal(SHAPES, seed)
    grads[1][2] = poison
    return grads


@pytest.mark.parametrize("poison", [math.inf, math.nan])
def test_a_skipped_step_never_happened(backend, name, poison):
    skipping, clean = pair(backend, name, storage="bf16-master", skip_nonfinite=True)
    for seed in (1, 2):
        assert skipping.step(poisoned(seed, poison)).optimizer.step_skipped
        assert_same_outcome(skipping.train([seed]).optimizer, clean.train([seed]).optimizer)
    assert not skipping.optimizer.step_skipped
    assert skipping.optimizer.state_dict()["param_groups"][0].get("step", 2) == 2


def test_large_gradients_whose_squares_are_finite_are_not_skipped(backend):
    run = typical(backend, "AdamW", skip_nonfinite=True).step(poisoned(1, 1e19))
    assert not run.optimizer.step_skipped


def test_reports_are_none_where_nothing_computed_them():
    def reports(**options):
        optimizer = typical(CPU, "AdamW", **options).train([1]).optimizer
        return optimizer.grad_norm is not None, optimizer.step_skipped is not None

    assert reports() == reports(max_grad_norm=0) == (False, False)
    assert reports(max_grad_norm=1.0) == (True, False)
    assert reports(skip_nonfinite=True) == (True, True)


def test_an_infinite_limit_measures_without_clipping(name):
    measured, plain = typical(CPU, name, max_grad_norm=math.inf), typical(CPU, name)
    norms = [measured.train([seed]).optimizer.grad_norm for seed in (1, 2)]
    assert_same_contents(measured.optimizer, plain.train([1, 2]).optimizer)
    expected = [torch.nn.utils.get_total_norm(normal(SHAPES, seed)) for seed in (1, 2)]
    torch.testing.assert_close(norms, expected)


@pytest.mark.parametrize("poison", [math.nan, math.inf, 2e19])
@pytest.mark.base_class
def test_an_infinite_limit_spreads_no_bad_element(backend, name, poison):
    measured, plain = (typical(backend, name, max_grad_norm=limit) for limit in (math.inf, None))
    for run in (measured, plain):
        run.step(poisoned(1, poison))
    assert_same_contents(measured.optimizer, plain.optimizer)
    assert not measured.optimizer.grad_norm.isfinite()


def scaled_step(run, scaler, grads, unscale_first=False):
    run.optimizer.zero_grad(set_to_none=True)
    products = (p.float() * g.to(p.device) for p, g in zip(run.params, grads, strict=True))
    scaler.scale(sum(product.sum() for product in products)).backward()
    if unscale_first:
        scaler.unscale_(run.optimizer)
    scaler.step(run.optimizer)
    scaler.update()


@pytest.mark.parametrize(
    ("storage", "options", "unscale_first"),
    [
        ("fp32", {}, False),
        ("bf16-master", {}, True),
        ("fp32", {"fused": True}, False),
        ("fp32", {"fused": True}, True),
        ("bf16-split", {"capturable": True}, False),
        ("fp16-master", {}, False),
    ],
    ids=["ordinary", "ordinary-bf16", "fused", "fused-unscaled", "capturable", "fp16"],
)
@pytest.mark.base_class
def test_grad_scaler(backend, name, storage, options, unscale_first):
    """A power of two scales exactly, so the run must be the unscaled one, less its overflows."""
    if storage.startswith("bf16") and backend.device == "cuda":
        _require_bf16_unscaling()
    scaled, plain = pair(backend, name, storage=storage, max_grad_norm=1.0, **options)
    scaler = torch.amp.GradScaler(backend.device, init_scale=64.0)
    for seed in (1, 2):
        grads = [grad.to(scaled.dtype).float() for grad in normal(SHAPES, seed)]
        scaled_step(scaled, scaler, poisoned(seed), unscale_first)
        if options or storage == "fp16-master":
            assert scaled.optimizer.step_skipped
        scaled_step(scaled, scaler, grads, unscale_first)
        assert_same_contents(scaled.optimizer, plain.step(grads).optimizer)
        assert_same_bits(scaled.optimizer.grad_norm, plain.optimizer.grad_norm)
    assert scaler.get_scale() == 16


def _require_bf16_unscaling():
    grad, flag, scale = (
        torch.ones(1, dtype=BF16).cuda(),
        torch.zeros(1).cuda(),
        torch.ones(1).cuda(),
    )
    try:
        torch._amp_foreach_non_finite_check_and_unscale_([grad], flag, scale)
    except RuntimeError:
        pytest.skip("this torch's GradScaler cannot check bf16 gradients on a GPU")


@pytest.mark.parametrize(
    ("dtype", "options", "expected"),
    [
        (FP32, {}, False),
        (BF16, {"fused": False}, False),
        (FP16, {}, True),
        (FP32, {"fused": True}, True),
        (BF16, {"capturable": True}, True),
    ],
)
@pytest.mark.base_class
def test_the_fused_protocol_is_on_only_where_wanted(name, dtype, options, expected):
    optimizer = CPU.optimizer(
        name, [torch.ones(1), torch.ones(1, dtype=dtype)], **options, **required(name)
    )
    assert optimizer._step_supports_amp_scaling is (expected or name == "FusedMixedPrecisionLamb")


def test_a_step_retried_after_a_refusal_is_unscaled_once():
    retried, plain = pair(CPU, "LARS", fused=True, weight_decay=0)
    scaler, group = torch.amp.GradScaler("cpu"), retried.optimizer.param_groups[0]
    lr, group["lr"] = group["lr"], math.nan
    with pytest.raises(ValueError, match="lr"):
        scaled_step(retried, scaler, normal(SHAPES, 1))
    group["lr"] = lr
    scaler.step(retried.optimizer)
    assert_same_contents(retried.optimizer, plain.train([1]).optimizer)


@pytest.mark.parametrize("where", ["the optimizer", "a group"])
def test_grad_scaler_with_given_gradients(backend, where):
    def groups(params):
        return [{"params": params, "fused": where == "a group"}]

    run = typical(backend, "AdamW", groups=groups, fused=where == "the optimizer")
    plain, scaler = typical(backend, "AdamW"), torch.amp.GradScaler(backend.device, 64.0)
    for seed in (1, 2):
        with run.optimizer.using_gradients(lambda param: 4 * param.grad, scale=4):
            scaled_step(run, scaler, normal(SHAPES, seed))
        assert not run.optimizer.step_skipped
    assert_same_contents(run.optimizer, plain.train([1, 2]).optimizer)


@pytest.mark.parametrize("scale", [0, -1.0, math.nan, math.inf, torch.tensor(0.0), "2"], ids=repr)
def test_a_bad_scale_of_given_gradients(scale):
    optimizer = typical(CPU, "AdamW").optimizer
    with pytest.raises((TypeError, ValueError), match="scale must be"):
        optimizer.using_gradients(torch.ones_like, scale).__enter__()


def test_a_scale_that_goes_bad_later():
    optimizer, scale = typical(CPU, "AdamW").optimizer, torch.ones(())
    with optimizer.using_gradients(torch.ones_like, scale):
        scale.zero_()
        with pytest.raises(ValueError, match="scale must be"):
            optimizer.step()


def test_grad_scaler_with_no_gradients():
    run, scaler = typical(CPU, "AdamW", fused=True), torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    before = contents(run.optimizer)
    scaler.step(run.optimizer)
    assert_same_contents(run.optimizer, before)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 12),
        ({"master_weights": "split"}, 10),
        ({"master_weights": False, "stochastic_rounding": True, "state_dtype": BF16}, 4),
    ],
)
def test_bytes_of_state_for_each_parameter(options, expected):
    param = torch.ones(1000, dtype=BF16)
    param.grad = torch.ones_like(param)
    optimizer = CPU.optimizer("AdamW", [param], **options)
    optimizer.step()
    assert sum(value.nbytes for value in optimizer.state[param].values()) == 1000 * expected + 8


def test_every_kind_of_master_is_the_fp32_run(name):
    values = [value.bfloat16().float() for value in normal([(3000,)], 0)]
    runs = [
        Run(CPU, name, values, storage, **required(name))
        for storage in ("fp32", "bf16-master", "bf16-split")
    ]
    for seed in range(1, 30):
        for run in runs:
            run.step([grad.bfloat16().float() for grad in normal([(3000,)], seed)])
    for run in runs[1:]:
        assert_same_bits(run.optimizer.master_param(run.params[0]), runs[0].params[0])


ULP, COUNT = 2**-7, 400_000


def rounded_up(fraction, sign=1, **options):
    """Which weights of 1 reach the next bf16 value, after a step of `fraction` of the way."""
    run = Run(CPU, "LARS", [torch.full((COUNT,), float(sign))], "bf16-stochastic", lr=fraction)
    run.optimizer.param_groups[0].update(options)
    while True:
        run.step([torch.full((COUNT,), -sign * ULP)])
        for param in run.params:
            assert set(param.abs().unique().tolist()) <= {1, 1 + ULP}
            yield (param.detach().abs() > 1).double()
            param.data.fill_(sign)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("fraction", [0, 2**-10, 0.125, 0.5, 0.875, 1 - 2**-10, 1])
def test_stochastic_rounding_is_unbiased(fraction, sign):
    deviation = math.sqrt(fraction * (1 - fraction) / COUNT)
    assert abs(next(rounded_up(fraction, sign)).mean() - fraction) <= 4 * deviation


def test_draws_are_independent_across_elements_steps_and_seeds():
    draws = rounded_up(0.5)
    samples = [next(draws) for _ in range(6)] + [next(rounded_up(0.5, rounding_seed=8))]
    samples += [samples[0].roll(shift) for shift in (1, 2, 1024, 8192)]
    correlations = torch.stack(samples).corrcoef() - torch.eye(len(samples))
    assert correlations.abs().max() < 4.5 / math.sqrt(COUNT)


def draws(step=1, slot=0, seed=0):
    """The 16 random bits of each element, centred and scaled to a variance of 1."""
    whole = SimpleNamespace(shape=(2**20,), numbering=lambda: (0, 1, 0))
    info = SimpleNamespace(shard=whole, rounding_seed=seed, key=SimpleNamespace(device="cpu"))
    return ((noise.hashed(info, step, slot) >> 16).double() - 32767.5) / 65536 * math.sqrt(12)


@pytest.mark.parametrize("slot", range(4))
def test_the_random_bits_are_uniform(slot):
    counts = torch.histc(draws(slot=slot), 2**16, -math.sqrt(3), math.sqrt(3))
    chi_squared = ((counts - 16) ** 2 / 16).sum()
    assert abs(chi_squared - 2**16) < 4 * math.sqrt(2 * 2**16)


@pytest.mark.parametrize("other", [{}, {"slot": 2}, {"slot": 3}], ids=str)
def test_the_random_bits_of_a_step_are_uncorrelated_at_every_distance(other):
    """Among a million correlations of true noise, the largest is about five standard deviations."""
    spectra = torch.fft.rfft(draws()), torch.fft.rfft(draws(**other))
    deviations = torch.fft.irfft(spectra[0] * spectra[1].conj()) / 2**10
    # At a distance of zero, a sequence equals itself.
    assert deviations[0 if other else 1 :].abs().max() < 6


@pytest.mark.parametrize("key", ["step", "seed"])
def test_an_elements_random_bits_are_uncorrelated_between_steps_and_between_seeds(key):
    """Among these 496 correlations of true noise, the largest is about three deviations."""
    samples = torch.stack([draws(**{key: number}).float() for number in range(1, 33)])
    assert (samples @ samples.T / 2**10).triu(1).abs().max() < 4.5


def test_a_bf16_second_moment_does_not_stall():
    """Rounded to nearest, it would stop at a quarter: 0.001 of the rest is below half a unit."""
    run = Run(CPU, "Adam", [torch.zeros(4096)], "bf16-stochastic").step([torch.ones(4096)])
    for _ in range(1999):
        run.optimizer.step()
    moment = run.optimizer.state[run.params[0]]["exp_avg_sq"]
    assert moment.double().mean().item() == pytest.approx(1 - 0.999**2000, rel=0.005)
