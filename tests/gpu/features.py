"""One set-up for each feature that has host code of its own on a GPU."""

import pytest

from tests.support.runs import assert_moved, assert_same_outcome, normal, typical

SHAPES = [(64, 64), (5, 7), (3,)]
GUARDED = dict(max_grad_norm=1.0, skip_nonfinite=True)

FEATURES = {
    "8bit": ("AdamW", dict(storage="bf16-stochastic-8bit", **GUARDED)),
    "8bit-master": ("Lion", dict(storage="bf16-master-8bit")),
    "split": ("Lamb", dict(storage="bf16-split", **GUARDED)),
    "spikes": ("FusedAdam", dict(skip_spikes=3.0)),
    "norms": ("AdamW", dict(track_norms=True, **GUARDED)),
    "tensor-clip": ("Adan", dict(max_tensor_grad_norm=0.5)),
    "muon": ("Muon", dict(ns_steps=3, **GUARDED)),
    "slabs": ("Adafactor", GUARDED),
    "schedule-free": ("AdamWScheduleFree", GUARDED),
    "prodigy": ("Prodigy", dict(storage="bf16-master-8bit", ema_decay=0.5, **GUARDED)),
    "tensor-count": ("FusedMixedPrecisionLamb", GUARDED),
}

each_feature = pytest.mark.parametrize("feature", FEATURES)
#: Muon's matrix products give other bits on a GPU than on a CPU.
each_portable_feature = pytest.mark.parametrize("feature", [f for f in FEATURES if f != "muon"])


def run_with(target, feature, **more):
    name, options = FEATURES[feature]
    return typical(target, name, SHAPES, **options | more)


def write_grads(run, seed):
    """Sets the gradients that `run.train([seed])` would. It writes in place, as a graph needs."""
    for param, grad in zip(run.params, normal([p.shape for p in run.params], seed), strict=True):
        if param.grad is None:
            param.grad = grad.to(param)
        else:
            param.grad.copy_(grad.to(param))
    return run


def assert_same_training(run, twin, when=""):
    """The two runs of `run_with` agree, also in their group's count, and have really trained."""
    assert_same_outcome(run.optimizer, twin.optimizer, when)
    counts = [each.optimizer.param_groups[0].get("step") for each in (run, twin)]
    assert len({count if count is None else int(count) for count in counts}) == 1, when
    assert_moved(run, normal(SHAPES, 0))
