"""The mathematics is that of the upstream optimizers, up to rounding."""

import inspect
import itertools

import pytest
import torch

import fusedopt
from tests.support import known_answers
from tests.support.bits import assert_same_contents
from tests.support.cases import TYPICAL
from tests.support.runs import Run, normal
from tests.support.targets import CPU, REFERENCE

KNOWN = [case for case in known_answers.CASES.values() if case["class"] in TYPICAL]


def test_every_class_is_tested_has_known_answers_and_a_reference():
    public = set(fusedopt.__all__) - {"FusedOptimizer", "reference"}
    assert public == set(TYPICAL) == set(fusedopt.reference.__all__)
    assert public == {case["class"] for case in KNOWN}


@pytest.mark.parametrize("target", [REFERENCE, CPU], ids=lambda target: target.id)
@pytest.mark.parametrize("case", KNOWN, ids=lambda case: case["id"])
def test_known_answer(case, target):
    assert case["calls"].keys() <= {"halve_lr_after"}
    run = Run(target, case["class"], known_answers.PARAMS, **known_answers.keywords(case))
    for step, grads in enumerate(known_answers.GRADS, 1):
        run.step(grads)
        if step == case["calls"].get("halve_lr_after"):
            run.optimizer.param_groups[0]["lr"] /= 2
    known_answers.assert_final(run.params, case)


LIVE = [
    (name, dict(amsgrad=amsgrad, maximize=maximize, weight_decay=decay, **more))
    for name, more in [("Adam", {}), ("Adam", {"decoupled_weight_decay": True}), ("AdamW", {})]
    for amsgrad, maximize, decay in itertools.product([False, True], [False, True], [0, 0.1])
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128])
@pytest.mark.parametrize(("name", "options"), LIVE)
def test_agrees_with_live_torch(name, options, dtype):
    double = dtype in (torch.float64, torch.complex128)
    generator = torch.Generator().manual_seed(0)
    start, *grads = torch.randn(31, 9, 4, dtype=dtype, generator=generator)
    own, other = (torch.nn.Parameter(start.clone()) for _ in range(2))
    options = dict(lr=0.01, betas=(0.8, 0.9), eps=1e-4, **options)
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
    assert ours.state[own].keys() == theirs.state[other].keys()
    for key, value in theirs.state[other].items():
        torch.testing.assert_close(ours.state[own][key], value, check_dtype=key != "step", **close)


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


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_signature_is_torchs(name):
    def parameters(package):
        found = inspect.signature(getattr(package, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in found if p.kind != p.VAR_KEYWORD]

    assert parameters(fusedopt) == parameters(torch.optim)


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


def test_adan_restarts_as_if_new():
    used = Run(CPU, "Adan", normal([9], 0)).train([1, 2])
    new = Run(CPU, "Adan", [param.detach() for param in used.params])
    used.optimizer.restart_opt()
    assert_same_contents(used.train([3, 4]).optimizer, new.train([3, 4]).optimizer)
    assert used.optimizer.param_groups[0]["step"] == 2
