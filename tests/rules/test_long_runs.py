"""Prodigy, CAME, schedule-free RAdam and the cautious options follow their upstreams for long."""

import copy

import pytest
import torch

import fusedopt
from tests.support.bits import assert_same_bits
from tests.support.known_answers import DATA, LONG_RUNS, PARAMS, descend
from tests.support.runs import Run, normal
from tests.support.targets import CPU, REFERENCE


def assert_ends_at(optimizer, params, case, tolerance):
    if hasattr(optimizer, "eval"):
        optimizer.eval()
    torch.testing.assert_close([p.double() for p in params], case["final"], rtol=0, atol=tolerance)
    for name, value in case.get("shared", {}).items():
        assert optimizer.param_groups[0][name] == pytest.approx(value, rel=100 * tolerance), name


@pytest.mark.parametrize("case_id", LONG_RUNS)
def test_120_steps_in_float64(case_id):
    case, params = LONG_RUNS[case_id], [param.double() for param in PARAMS]
    optimizer = REFERENCE.optimizer(case["class"], params, **case["kwargs"])
    descend(optimizer, params, range(120))
    # HeavyBall rounds its options to fp32.
    assert_ends_at(optimizer, params, case, 1e-7 if "heavyball" in case["peer"] else 1e-9)


# In fp32, Prodigy's first steps are a few units in the last place, and any two runs part ways.
@pytest.mark.parametrize("case_id", [each for each in LONG_RUNS if "Prodigy" not in each])
def test_120_steps_in_fp32(case_id):
    case, params = LONG_RUNS[case_id], [param.clone() for param in PARAMS]
    optimizer = CPU.optimizer(case["class"], params, **case["kwargs"])
    descend(optimizer, params, range(120))
    assert_ends_at(optimizer, params, case, 1e-4)


@pytest.mark.parametrize("case_id", [each for each in LONG_RUNS if "step60" in LONG_RUNS[each]])
def test_an_upstreams_checkpoint_continues_its_run(case_id):
    case = LONG_RUNS[case_id]
    params = [param.float() for param in case["step60"]["params"]]
    optimizer = CPU.optimizer(case["class"], params, lr=123.0)
    optimizer.load_state_dict(copy.deepcopy(case["step60"]["state_dict"]))
    descend(optimizer, params, range(60, 120))
    assert_ends_at(optimizer, params, case, 1e-4)


@pytest.mark.parametrize(
    ("case_id", "other"),
    [
        ("RAdamScheduleFree.default", "AdamWScheduleFree"),
        ("CAME.default", "Adafactor"),
        ("Prodigy.default", "AdamW"),
    ],
)
def test_another_class_refuses_that_checkpoint(case_id, other):
    with pytest.raises(ValueError, match=r"was saved by|is not that of"):
        fusedopt.create(other, PARAMS).load_state_dict(LONG_RUNS[case_id]["step60"]["state_dict"])


NORMUON = torch.load(DATA / "normuon.pt", weights_only=True)


@pytest.mark.parametrize("case_id", NORMUON)
def test_normuon(case_id):
    """The products round to bf16. Plain Muon misses by a tenth of the way or more."""
    case = NORMUON[case_id]
    run = Run(CPU, "NorMuon", case["start"], **case["kwargs"])
    for step in range(120):
        run.step(case["grads"][step % 5])
    for param, final, start in zip(run.params, case["final"], case["start"], strict=True):
        assert (param - final).norm() < 0.02 * (final - start).norm()


@pytest.mark.parametrize("is_stacked", [False, True])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_normuon_finds_the_neurons_of_experts_and_of_transposed_weights(is_stacked, is_transposed):
    def arranged(matrices):
        matrices = [matrix.T if is_transposed else matrix for matrix in matrices]
        return [torch.stack(matrices)] if is_stacked else [m.contiguous() for m in matrices]

    def groups(params):
        return [{"params": params, "transposed": is_transposed}]

    shapes, options = [(12, 5)] * 3, dict(lr=1.0, ns_steps=0)
    plain = Run(CPU, "NorMuon", normal(shapes, 0), **options)
    other = Run(CPU, "NorMuon", arranged(normal(shapes, 0)), groups=groups, **options)
    for seed in range(1, 4):
        grads = [grad * torch.logspace(0, -2, 12)[:, None] for grad in normal(shapes, seed)]
        plain.step(grads), other.step(arranged(grads))
    torch.testing.assert_close(other.params, arranged(plain.params), rtol=0, atol=0.01)


@pytest.mark.parametrize("kind", ["Muon", "NorMuon"])
def test_polar_express_brings_small_singular_values_closer_to_one(kind):
    left, _, right = torch.linalg.svd(normal([(16, 64)], 0)[0], full_matrices=False)
    grad = left * torch.logspace(0, -2.5, 16) @ right

    def least_singular_value(**options):
        run = Run(CPU, kind, [0 * grad], lr=1.0, **options).step([grad])
        values = torch.linalg.svdvals(run.params[0].detach())
        assert values.max() < 1.4
        return values.min()

    assert least_singular_value(ns_coefficients="polar_express") > least_singular_value()
    with pytest.raises(ValueError, match="polar_express"):
        least_singular_value(ns_coefficients="polar-express")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("AdamW", {}),
        ("Lamb", dict(adam=True)),
        ("Adan", {}),
        ("Adan", dict(no_prox=True)),
        ("Lion", {}),
        ("Muon", {}),
        ("Muon", dict(use_muon=False)),
        ("NorMuon", {}),
    ],
    ids=str,
)
def test_cautious_decay_spares_the_weights_that_move_away_from_zero(kind, options):
    (start,) = normal([(16, 16)], 0)

    def stepped(**decay):
        return Run(CPU, kind, [start], lr=0.01, **options, **decay).train([1]).params[0].detach()

    free, decayed = stepped(weight_decay=0.0), stepped(weight_decay=1.0)
    grows = (free - start) * start > 0
    assert 0.3 < grows.float().mean() < 0.7
    assert_same_bits(stepped(weight_decay=1.0, cautious_decay=True), free.where(grows, decayed))


def test_cautious_decay_refuses_an_l2_penalty():
    with pytest.raises(ValueError, match="cautious_decay needs decoupled"):
        fusedopt.Adam(PARAMS, cautious_decay=True)
