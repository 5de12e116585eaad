"""The twins of torch's optimizers pass the inputs and the error cases of torch's own tests."""

import copy
import warnings

import pytest
import torch

import fusedopt
from tests.support.environment import imported
from tests.support.runs import normal

TWINS = [name for name in torch.optim.__all__ if name in fusedopt.__all__ and name != "Adafactor"]
SHAPES = [(4, 6), (3, 3)]
#: These cases are limits of torch's own kernels. fusedopt documents each as a feature.
SUPPORTED = ("Tensor doesn't work with foreach", "both floats or both Tensors", "only support 2D")
SUPPORTED += ("as a Tensor is not supported for capturable=False",)


@pytest.fixture(params=TWINS)
def listed(request):
    """One optimizer's entry in torch's `optim_db`."""
    imported("expecttest")
    database = imported("torch.testing._internal.common_optimizers").optim_db
    return next(entry for entry in database if entry.optim_cls.__name__ == request.param)


def trained(kind, options):
    params = [torch.nn.Parameter(values) for values in normal(SHAPES, 0)]
    optimizer = kind(params, **copy.deepcopy(options))
    for seed in range(1, 8):
        for param, grad in zip(params, normal(SHAPES, seed), strict=True):
            param.grad = grad
        optimizer.step()
    return [param.detach() - start for param, start in zip(params, normal(SHAPES, 0), strict=True)]


def test_the_inputs_give_torchs_result(listed):
    name = listed.optim_cls.__name__
    # Muon's products are in bf16, and the two libraries round at different points.
    tolerance = dict(atol=2e-3, rtol=0.05) if name == "Muon" else {}
    inputs = listed.optim_inputs_func(device="cpu")
    assert inputs
    for each in inputs:
        ours, theirs = (
            trained(k, each.kwargs) for k in (getattr(fusedopt, name), listed.optim_cls)
        )
        torch.testing.assert_close(
            ours, theirs, msg=lambda text, e=each: f"{e}: {text}", **tolerance
        )


def test_the_error_cases_are_refused(listed):
    kind, missed = getattr(fusedopt, listed.optim_cls.__name__), []
    cases = listed.optim_error_inputs_func(device="cpu", dtype=torch.float32)
    assert cases
    for case in cases:
        given = case.optimizer_error_input
        params = [torch.nn.Parameter(torch.ones(2, 2))] if given.params is None else given.params
        if any(words in given.desc for words in SUPPORTED):
            kind(params, **given.kwargs).step()
            continue
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            try:
                kind(params, **given.kwargs).step()
            except Exception as error:
                if not isinstance(error, case.error_type):
                    missed.append((given.desc, error))
            else:
                missed.append((given.desc, None))
    assert not missed
