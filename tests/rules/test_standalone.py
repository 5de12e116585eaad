"""Kernels and reference share their rules. These optimizers share nothing, and agree to the bit."""

import pytest
import torch

from tests.support import standalone
from tests.support.bits import assert_same_bits
from tests.support.runs import Run, normal
from tests.support.targets import CPU, REFERENCE

SHAPES = [(7,), (3, 5), (8192 + 1100,)]
COMMON = dict(lr=0.03, eps=1e-6, weight_decay=0.1)
CASES = [
    ("Adam", dict(betas=(0.9, 0.999))),
    ("Adam", dict(betas=(0.5, 0.6), amsgrad=True)),
    ("AdamW", dict(betas=(0.9, 0.95))),
    ("Lamb", dict(betas=(0.9, 0.999), debias=True)),
    ("Lamb", dict(betas=(0.9, 0.999), bias_correction=True)),
    ("Adan", dict(betas=(0.98, 0.92, 0.99))),
    ("Adan", dict(betas=(0.8, 0.7, 0.9), no_prox=True)),
    ("LARS", dict(momentum=0.9, nesterov=True)),
    ("LARS", dict(momentum=0.7, dampening=0.3)),
]


def as_lists(tensors):
    return [list(map(standalone.F, tensor.flatten().tolist())) for tensor in tensors]


@pytest.mark.parametrize(("storage", "limit"), [("fp32", None), ("bf16-master", 2.0)])
@pytest.mark.parametrize(
    ("name", "options"), CASES, ids=lambda case: "-".join([case] if isinstance(case, str) else case)
)
def test_bit_for_bit(name, options, storage, limit):
    options, update = COMMON | options, getattr(standalone, name.lower())
    runs = [
        Run(target, name, normal(SHAPES, 0), storage, max_grad_norm=limit, **options)
        for target in (REFERENCE, CPU)
    ]
    weights, states = as_lists(runs[0].params), [{} for _ in SHAPES]
    for step in range(1, 6):
        for run in runs:
            run.train([step])
        grads = as_lists(param.grad for param in runs[0].params)
        if limit:
            grads = standalone.clipped(update, grads, limit, options["eps"])
        for tensor in zip(weights, grads, states, strict=True):
            update(*tensor, step, **options)

    for run in runs:
        for param, weight, state in zip(run.params, weights, states, strict=True):
            assert_same_bits(run.optimizer.master_param(param).flatten(), torch.tensor(weight))
            assert_same_bits(param.flatten(), torch.tensor(weight).to(param.dtype))
            for key, values in state.items():
                assert_same_bits(
                    run.optimizer.state[param][key].flatten(), torch.tensor(values), key
                )
