"""The mathematics is that of the upstream optimizers, up to rounding."""

import copy
import inspect
import itertools

import pytest
import torch

import fusedopt
from fusedopt.catalogue import OPTIMIZERS
from tests.support import known_answers
from tests.support.bits import assert_same_contents
from tests.support.cases import OPTIONS, TYPICAL
from tests.support.runs import Run, normal
from tests.support.targets import CPU, REFERENCE


def _renamed(case, renames):
    return {renames.get(name, name): value for name, value in case["kwargs"].items()}


# 1-bit Adam has tests of its own, which need several processes.
KNOWN = [case for case in known_answers.CASES.values() if case["class"] != "OnebitAdam"]
KNOWN += [
    {**case, "id": f"{case['id']}-as-{twin}", "class": twin, "kwargs": _renamed(case, renames)}
    for original, twin, renames in [
        ("FusedLAMB", "FusedMixedPrecisionLamb", {}),
        ("FusedAdam", "compat.deepspeed.FusedAdam", {}),
        ("FusedAdam", "compat.deepspeed.DeepSpeedCPUAdam", {"adam_w_mode": "adamw_mode"}),
    ]
    for case in KNOWN
    if case["class"] == original
]


def test_every_class_is_tested_has_known_answers_and_a_reference():
    def classes(package):
        exported = (getattr(package, name) for name in package.__all__)
        found = {c.__name__ for c in exported if inspect.isclass(c) and hasattr(c, "step")}
        return found - {"FusedOptimizer", "RuleOptimizer"}

    assert classes(fusedopt) == classes(fusedopt.reference) == set(OPTIMIZERS)
    assert classes(fusedopt) - set(TYPICAL) == {"OnebitAdam"}
    assert set(TYPICAL) == {name for name, _ in OPTIONS}
    # Muon's products round to bf16, so test_muon.py compares it with the live torch instead.
    # test_long_runs.py has NorMuon's answers.
    answered = {case["class"] for case in (*KNOWN, *known_answers.LONG_RUNS.values())}
    assert set(TYPICAL) - answered == {"Muon", "NorMuon"}


@pytest.mark.parametrize("target", [REFERENCE, CPU], ids=lambda target: target.id)
@pytest.mark.parametrize("case", KNOWN, ids=lambda case: case["id"])
def test_known_answer(case, target):
    params = [target.parameter(values) for values in known_answers.PARAMS]
    optimizer = target.optimizer(case["class"], params, **known_answers.keywords(case))
    calls = dict(case["calls"])
    halve_lr_after, hessians = (
        calls.pop("halve_lr_after", None),
        calls.pop("update_hessian_before", ()),
    )
    step_kwargs = calls.pop("step_kwargs", {})
    if calls.pop("train_first", False):
        optimizer.train()
    for step, grads in enumerate(known_answers.GRADS, 1):
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        if step in hessians:
            optimizer.update_hessian()
        optimizer.step(**step_kwargs)
        if step == halve_lr_after:
            optimizer.param_groups[0]["lr"] /= 2
    if calls.pop("eval_last", False):
        optimizer.eval()
    assert not calls
    known_answers.assert_final(params, case)


STEP_6 = torch.load(known_answers.DATA / "upstreams_step6.pt", weights_only=True)


@pytest.mark.parametrize("case_id", STEP_6)
def test_an_upstreams_checkpoint_continues_its_trajectory(case_id):
    case, params = known_answers.CASES[case_id], [p.clone() for p in STEP_6[case_id]["params"]]
    optimizer = CPU.optimizer(case["class"], params, lr=123.0)
    optimizer.load_state_dict(copy.deepcopy(STEP_6[case_id]["state_dict"]))
    for grads in known_answers.GRADS[6:]:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        optimizer.step()
    known_answers.assert_final(params, case)


def test_optimis_compensation_becomes_the_master():
    saved = copy.deepcopy(STEP_6["optimi.StableAdamW.usual"])
    params = [param.bfloat16() for param in saved["params"]]
    for param, state in zip(params, saved["state_dict"]["state"].values(), strict=True):
        state["kahan_comp"] = param * 2**-10
    optimizer = fusedopt.StableAdamW(params, 1.0)
    optimizer.load_state_dict(saved["state_dict"])
    assert torch.equal(optimizer.master_param(params[0]), params[0].float() * (1 + 2**-10))


_MOMENTS = dict(betas=[(0.8, 0.9)], eps=[1e-4])
_DECOUPLED = dict(decoupled_weight_decay=[False, True])
#: The values of each option of torch's classes, beside `maximize` and `weight_decay`.
TORCHS = {
    "Adam": dict(amsgrad=[False, True], **_MOMENTS, **_DECOUPLED),
    "AdamW": dict(amsgrad=[False, True], **_MOMENTS),
    "SGD": dict(momentum=[0, 0.7], dampening=[0, 0.3], nesterov=[False, True]),
    "Adagrad": dict(lr_decay=[0, 0.1], initial_accumulator_value=[0, 0.5], eps=[1e-4]),
    "Adadelta": dict(rho=[0.7], eps=[1.0]),
    "Adamax": _MOMENTS,
    "NAdam": dict(momentum_decay=[4e-3, 0.3], **_MOMENTS, **_DECOUPLED),
    "RAdam": dict(**_MOMENTS, **_DECOUPLED),
    "RMSprop": dict(alpha=[0.8], eps=[1e-2], momentum=[0, 0.3], centered=[False, True]),
}


def _settings(**choices):
    for values in itertools.product(*choices.values()):
        options = dict(zip(choices, values, strict=True))
        if not options.get("nesterov") or (options["momentum"] and not options["dampening"]):
            yield options


LIVE = [
    (name, options)
    for name, choices in TORCHS.items()
    for options in _settings(maximize=[False, True], weight_decay=[0, 0.1], lr=[0.02], **choices)
]


@pytest.fixture
def default_dtype():
    """torch keeps NAdam's product of momenta in the default dtype."""
    yield torch.set_default_dtype
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128])
@pytest.mark.parametrize(("name", "options"), LIVE)
def test_agrees_with_live_torch(name, options, dtype, default_dtype):
    double = dtype in (torch.float64, torch.complex128)
    default_dtype(torch.float64 if double else torch.float32)
    generator = torch.Generator().manual_seed(0)
    start, *grads = torch.randn(31, 9, 4, dtype=dtype, generator=generator)
    own, other = (torch.nn.Parameter(start.clone()) for _ in range(2))
    ours = getattr(fusedopt.reference if double else fusedopt, name)([own], **options)
    theirs = getattr(torch.optim, name)([other], **options)
    for grad in grads:
        own.grad, other.grad = grad.clone(), grad.clone()
        ours.step()
        theirs.step()

    # The update is judged, not the weight, which an optimizer doing nothing would nearly match.
    close = dict(rtol=0, atol=1e-13 if double else 4e-6)
    assert (other - start).abs().mean() > 0.01
    torch.testing.assert_close(own - start, other - start, **close)
    assert ours.state[own].keys() == theirs.state[other].keys() | {"step"}
    for key, value in theirs.state[other].items():
        scale = max(value.abs().max().item(), 1)
        torch.testing.assert_close(
            ours.state[own][key] / scale, value / scale, check_dtype=value.ndim > 0, **close
        )


def test_clipping_agrees_with_torch():
    ours = Run(CPU, "Adam", normal([40, 9], 0), lr=0.01, eps=1.0, max_grad_norm=0.5)
    params = [torch.nn.Parameter(value) for value in normal([40, 9], 0)]
    theirs = torch.optim.Adam(params, lr=0.01, eps=1.0)
    for seed in range(1, 9):
        ours.train([seed])
        for param, own in zip(params, ours.params, strict=True):
            param.grad = own.grad.clone()
        torch.testing.assert_close(
            ours.optimizer.grad_norm, torch.nn.utils.clip_grad_norm_(params, 0.5)
        )
        theirs.step()
    torch.testing.assert_close(ours.params, params, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", [*TORCHS, *["Muon"] * hasattr(torch.optim, "Muon")])
def test_signature_is_torchs(name):
    def parameters(package, kind):
        found = inspect.signature(getattr(package, name)).parameters.values()
        return [(p.name, p.default) for p in found if p.kind == kind]

    placed, keyword = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    assert parameters(fusedopt, placed) == parameters(torch.optim, placed)
    getattr(fusedopt, name)([torch.ones(1, 1)], **dict(parameters(torch.optim, keyword)))


def test_fused_adam_has_apexs_surface():
    param = torch.nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
    optimizer = fusedopt.FusedAdam([param], 0.1, False, (0.5, 0.6), 1e-3, False, 0.2, False, False)
    expected = dict(lr=0.1, bias_correction=False, betas=(0.5, 0.6), eps=1e-3, weight_decay=0.2)
    assert expected.items() <= optimizer.param_groups[0].items()
    assert (optimizer.adam_w_mode, optimizer.master_weights, optimizer.capturable) == (
        0,
        False,
        False,
    )

    param.grad = torch.ones_like(param)
    optimizer.step(None, None, None, scale=None)
    assert optimizer.param_groups[0]["step"] == 1
    assert optimizer.state[param].keys() == {"step", "exp_avg", "exp_avg_sq"}
    with pytest.raises(RuntimeError, match="grads"):
        optimizer.step(grads=[param.grad])

    optimizer.zero_grad()
    assert not param.grad.any()
    optimizer.zero_grad(set_to_none=True)
    assert param.grad is None


@pytest.mark.parametrize("storage", ["fp32", "fp32-8bit"])
def test_adan_restarts_as_if_new(storage):
    used = Run(CPU, "Adan", normal([(64, 64)], 0), storage).train([1, 2])
    new = Run(CPU, "Adan", [param.detach() for param in used.params], storage)
    used.optimizer.restart_opt()
    assert_same_contents(used.train([3, 4]).optimizer, new.train([3, 4]).optimizer)
    assert used.optimizer.param_groups[0]["step"] == 2
