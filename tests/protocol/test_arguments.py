"""A bad argument is refused at construction, by name."""

import math

import numpy
import pytest
import torch

import fusedopt
from tests.support.cases import TYPICAL, required
from tests.support.targets import optimizer_class

FOR_ALL = [
    *(("lr", bad) for bad in (-1e-3, math.nan, math.inf, "1e-3", None, True)),
    *(("lr", bad) for bad in (torch.tensor(-1.0), torch.ones(2), torch.tensor(1))),
    *(("eps", bad) for bad in (-1e-8, math.nan, (1e-30, -1e-3))),
    *(("weight_decay", bad) for bad in (-0.1, math.nan, None, torch.tensor(-0.1))),
    *(("max_grad_norm", bad) for bad in (-1.0, math.nan, "1", True)),
    *(("rounding_seed", bad) for bad in (-1, 2**32, 0.5)),
    ("backend", "gpu"),
    ("master_weights", "fp32"),
    ("master_weights", None),
    ("state_dtype", torch.float16),
    ("state_dtype", "float16"),
    ("stochastic_rounding", "no"),
    ("skip_nonfinite", "false"),
    ("capturable", 2),
    ("maximize", "false"),
    ("fused", "cuda"),
    ("foreach", 0.5),
    ("differentiable", True),
    ("weight_decai", 0.1),
]
BAD_BETAS = [(1.0, 0.9), (0.9, -0.1), (0.9, math.nan), 0.9, (0.9,), (0.9,) * 3, "ab"]
CASES = [
    *(
        (name, *bad)
        for name in TYPICAL
        for bad in FOR_ALL
        if name != "Adafactor" or bad[1] is not None
    ),
    *((name, "betas", bad) for name in ("Adam", "AdamW", "FusedAdam", "Lamb") for bad in BAD_BETAS),
    ("Adam", "amsgrad", "no"),
    ("Adam", "decoupled_weight_decay", 0.1),
    ("FusedAdam", "amsgrad", True),
    ("FusedAdam", "bias_correction", (0.9, 0.999)),
    ("FusedAdam", "adam_w_mode", 0.01),
    ("Lamb", "clamp_value", -1),
    ("Lamb", "debias", None),
    ("Adan", "betas", (0.9, 0.9)),
    ("Adan", "betas", (0.9, 0.9, 1.0)),
    ("LARS", "momentum", -0.1),
    ("LARS", "dampening", -0.1),
    ("LARS", "trust_coefficient", -1),
    ("LARS", "nesterov", True),
    ("SGD", "nesterov", True),
    ("Adadelta", "rho", 1.5),
    ("AdaBound", "lr", 0.0),
    ("AdaBound", "gamma", 0),
    ("AdamWScheduleFree", "betas", (0.0, 0.9)),
    ("SGDScheduleFree", "momentum", 0),
    ("SGDP", "momentum", 1.0),
    ("SM3", "beta", 1.0),
    ("Adafactor", "lr", 0.1),
    ("Adafactor", "relative_step", False),
    ("Adafactor", "decay_rate", 0.8),
    ("Adafactor", "eps", 1e-30),
    ("FusedLAMB", "amsgrad", True),
    ("FusedLAMB", "use_nvlamb", "no"),
    ("FusedMixedPrecisionLamb", "step", -1),
    ("FusedMixedPrecisionLamb", "reduced_precision_dtype", torch.float32),
    ("FusedNovoGrad", "norm_type", 1),
    ("OnebitAdam", "freeze_step", 0),
    ("OnebitAdam", "max_grad_norm", 1.0),
    ("OnebitAdam", "capturable", True),
]


def parameters():
    return [torch.nn.Parameter(torch.ones(2))]


@pytest.mark.parametrize("package", [fusedopt, fusedopt.reference], ids=["fused", "reference"])
def test_refused_by_name(package):
    for name, argument, value in CASES:
        kind = getattr(package, name, None) or optimizer_class(name)
        with pytest.raises((TypeError, ValueError, RuntimeError), match=rf"\b{argument}\b"):
            kind(parameters(), **{**required(name), argument: value})


@pytest.mark.parametrize(
    "option",
    [{"lr": math.nan}, {"betas": (0.9, 1)}, {"master_weights": "half"}, {"backend": "triton"}],
)
def test_a_bad_group_is_not_added(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        fusedopt.AdamW([{"params": parameters(), **option}])
    optimizer = fusedopt.AdamW(parameters())
    with pytest.raises(ValueError, match=next(iter(option))):
        optimizer.add_param_group({"params": parameters(), **option})
    assert len(optimizer.param_groups) == 1


def test_numbers_of_other_types_are_taken():
    results = []
    for lr, betas, decay in [
        (0.5, (0.5, 0.75), 1.0),
        (numpy.float32(0.5), [0.5, torch.tensor(0.75)], 1),
    ]:
        (param,) = parameters()
        param.grad = torch.ones(2)
        fusedopt.AdamW([param], lr=lr, betas=betas, weight_decay=decay).step()
        results.append(param.tolist())
    assert results == [[0.0, 0.0]] * 2


def test_stochastic_rounding_beside_masters_warns():
    with pytest.warns(UserWarning, match="master_weights=False"):
        fusedopt.AdamW(parameters(), stochastic_rounding=True)


def test_a_negative_rate_is_refused_at_construction_only():
    with pytest.raises(ValueError, match="lr"):
        fusedopt.AdamW([{"params": parameters(), "lr": -1}])
    optimizer = fusedopt.AdamW(parameters())
    optimizer.add_param_group({"params": parameters(), "lr": -3e-20})
    assert len(optimizer.param_groups) == 2


def test_settings_as_a_configuration_file_spells_them():
    groups = [{"params": [torch.ones(2)], "state_dtype": "torch.float32"}]
    optimizer = fusedopt.AdamW(groups, state_dtype="bfloat16", skip_spikes=False)
    assert optimizer.state_dtype is torch.bfloat16
    assert optimizer.param_groups[0]["state_dtype"] is torch.float32
    groups[0]["params"][0].grad = torch.ones(2)
    optimizer.step()
    assert optimizer.step_skipped is None
