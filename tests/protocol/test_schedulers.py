"""Each of torch's schedulers runs as far with fusedopt as with torch, also past its end."""

import copy
import inspect
import math

import pytest
import torch
from torch.optim import lr_scheduler as lr, swa_utils

from tests.support.bits import assert_same_contents
from tests.support.environment import imported
from tests.support.runs import normal, resume, saved, typical
from tests.support.targets import CPU

pytestmark = pytest.mark.base_class

END = 10


def has_momentum(optimizer):
    return bool(optimizer.defaults.keys() & {"betas", "momentum"})


def one_cycle(strategy):
    return lambda o: lr.OneCycleLR(
        o, 0.1, END, anneal_strategy=strategy, cycle_momentum=has_momentum(o)
    )


def to_zero(optimizer):
    return lr.LinearLR(optimizer, 1.0, end_factor=0, total_iters=END)


SCHEDULERS = {
    "ChainedScheduler": lambda o: lr.ChainedScheduler([to_zero(o), lr.ExponentialLR(o, 0.9)]),
    "ConstantLR": lambda o: lr.ConstantLR(o, 0.5, END),
    "CosineAnnealingLR": lambda o: lr.CosineAnnealingLR(o, END),
    "CosineAnnealingWarmRestarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 4, 2),
    "CyclicLR": lambda o: lr.CyclicLR(o, 0, 0.1, 3, cycle_momentum=has_momentum(o)),
    "ExponentialLR": lambda o: lr.ExponentialLR(o, 1e-30),
    "LambdaLR": lambda o: lr.LambdaLR(o, lambda step: 1 - step / END),
    "LinearLR": to_zero,
    "LinearLR from a third": lambda o: lr.LinearLR(o, end_factor=0, total_iters=END),
    "MultiStepLR": lambda o: lr.MultiStepLR(o, [2, END], 0.0),
    "MultiplicativeLR": lambda o: lr.MultiplicativeLR(o, lambda step: 1 - step / END),
    "OneCycleLR": one_cycle("cos"),
    "OneCycleLR linear": one_cycle("linear"),
    "PolynomialLR": lambda o: lr.PolynomialLR(o, END, 2.0),
    "ReduceLROnPlateau": lambda o: lr.ReduceLROnPlateau(o, patience=0),
    "SequentialLR": lambda o: lr.SequentialLR(o, [lr.ConstantLR(o), to_zero(o)], [2]),
    "StepLR": lambda o: lr.StepLR(o, 3),
    "SWALR": lambda o: swa_utils.SWALR(o, 0.0, END, "linear"),
}


def test_none_is_missing():
    classes = {name for name in lr.__all__ if inspect.isclass(getattr(lr, name))}
    assert classes - SCHEDULERS.keys() == {"LRScheduler"}


def rates(optimizer, build):
    """The rate of each step, until the scheduler itself gives up."""
    scheduler, found = build(optimizer), []
    for param in optimizer.param_groups[0]["params"]:
        param.grad = normal([param.shape], 1)[0]
    for _ in range(END + 4):
        found.append(float(optimizer.param_groups[0]["lr"]))
        optimizer.step()
        try:
            scheduler.step(*[1.0] * isinstance(scheduler, lr.ReduceLROnPlateau))
        except ValueError:
            break
    return found


@pytest.mark.parametrize(
    "capturable", [False, pytest.param(True, marks=pytest.mark.exhaustive)], ids=["float", "tensor"]
)
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_past_the_end(name, scheduler, capturable):
    run, build = typical(CPU, name, lr=0.01, capturable=capturable), SCHEDULERS[scheduler]
    first = run.optimizer.param_groups[0]["lr"]
    torchs = torch.optim.AdamW([torch.ones(1)], copy.deepcopy(first), foreach=False)
    assert rates(run.optimizer, build) == rates(torchs, build)
    resumed = resume(typical(CPU, name, capturable=capturable), saved(run))
    assert_same_contents(resumed.train([2]).optimizer, run.train([2]).optimizer)


@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
def test_a_negative_rate_takes_torchs_step(backend, kind):
    run, param = typical(backend, kind, [(5,)], weight_decay=0.1), normal([(5,)], 0)[0]
    torchs = getattr(torch.optim, kind)([param], weight_decay=0.1)
    for optimizer in (run.optimizer, torchs):
        optimizer.param_groups[0]["lr"] = -0.014
    param.grad = normal([(5,)], 1)[0]
    torchs.step()
    torch.testing.assert_close(run.train([1]).params[0].cpu(), param)


def test_transformers_adafactor_schedule_after_a_skipped_first_step():
    optimization = imported("transformers.optimization")
    options = dict(lr=None, relative_step=True, skip_nonfinite=True)
    run = typical(CPU, "Adafactor", [(2, 2)], **options)
    schedule = optimization.AdafactorSchedule(run.optimizer)
    run.step([torch.full((2, 2), math.inf)])
    schedule.step()
    assert 0 < schedule.get_last_lr()[0] < 0.01
