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
