"""tests/data/trajectories.json."""

import json

import torch

from tests.support.environment import ROOT

DATA = ROOT / "tests" / "data"
TOLERANCE = 2e-5

_FILE = json.loads((DATA / "trajectories.json").read_text())
CASES = {case["id"]: case for case in _FILE["cases"]}


def tensors(flat):
    shapes = _FILE["inputs"]["shapes"]
    return [torch.tensor(values).view(shape) for values, shape in zip(flat, shapes, strict=True)]


PARAMS = tensors(_FILE["inputs"]["params"])
GRADS = [tensors(step) for step in _FILE["inputs"]["grads"]]


def keywords(case):
    return {k: tuple(v) if isinstance(v, list) else v for k, v in case["kwargs"].items()}


def assert_final(params, case):
    for param, expected in zip(params, tensors(case["final"]), strict=True):
        torch.testing.assert_close(param.detach().cpu(), expected, atol=TOLERANCE, rtol=0)


#: What upstreams reach in 120 steps of `descend`.
LONG_RUNS = torch.load(DATA / "long_runs.pt", weights_only=True)


def descend(optimizer, params, steps):
    """Steps on a noisy bowl, so that each gradient depends on all the steps before it.

    The rate warms up from 0 in ten steps, and is halved from step 80 on.
    """
    for step in steps:
        for group in optimizer.param_groups:
            base = group.setdefault("initial_lr", group["lr"])
            group["lr"] = base * min(step / 10, 1) * (0.5 if step >= 80 else 1)
        for param, bottom, noise in zip(params, GRADS[0], GRADS[step % 11 + 1], strict=True):
            param.grad = (param.detach() - bottom.to(param) + 0.5 * noise.to(param)).clone()
        optimizer.step()
