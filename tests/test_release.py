"""What the releases offered, computed and saved still holds. tests/data/README.md has the data."""

import functools
import inspect
import json
import pickle
import pkgutil
import re

import pytest
import torch
from torch.distributed import checkpoint
from torch.distributed.checkpoint import state_dict as sharded

from tests.support import release, stored_runs
from tests.support.cases import TYPICAL, case_id
from tests.support.known_answers import DATA
from tests.support.released_noise import hash_as_released, round_as_released

RELEASE = DATA / "release"


def rows(name):
    return [json.loads(line) for line in (RELEASE / name).read_text().splitlines()]


BITS = rows("bits.jsonl")
CHECKPOINTS = torch.load(RELEASE / "checkpoints.pt", weights_only=False)
DISTRIBUTED = [case for case in CHECKPOINTS if case.split()[0] in release.DISTRIBUTED]


def test_every_name_still_takes_its_arguments():
    """Arguments keep their order and their defaults.

    A keyword may be added and a required argument may gain a default, since neither breaks a call.
    """
    for module, name, expected in rows("names.jsonl"):
        if module == "fusedopt.compat.launch":
            # The manual has only ever shown the command, `python -m fusedopt run`.
            continue
        if name == "EvaluationWeights":
            # This class had no constructor, and so took no arguments.
            inspect.signature(pkgutil.resolve_name(f"{module}:{name}")).bind()
            continue
        found = release.arguments(pkgutil.resolve_name(f"{module}:{name}"))
        for i, argument in enumerate(found or []):
            label, kind, _ = argument.split(" ", 2)
            if (required := f"{label} {kind} {inspect.Parameter.empty!r}") in expected:
                found[i] = required
        kept = found and [a for a in found if a in expected or " KEYWORD_ONLY" not in a]
        kept = kept and [a for a in kept if a in expected or " VAR_KEYWORD" not in a]
        if name == "FusedOptimizer":
            # CHANGELOG.md has this one new default.
            expected.remove("stochastic_rounding KEYWORD_ONLY False")
        assert kept == expected, f"{module}.{name}"


def test_star_imports_give_every_name():
    for module, name, _ in rows("names.jsonl"):
        if module in ("fusedopt", "fusedopt.reference", "fusedopt.lang") and "." not in name:
            assert name in pkgutil.resolve_name(module).__all__, f"{module}.{name}"


@pytest.fixture(autouse=True)
def _hash_as_released(monkeypatch):
    hash_as_released(monkeypatch)


@pytest.mark.parametrize("row", BITS, ids=lambda row: f"{case_id((row[0], row[2]))}-{row[1]}")
def test_the_same_inputs_give_the_same_bits(row):
    """The parity tests tie every other back end to the CPU engine."""
    name, storage, options, expected = row
    optimizer = release.build(name, storage, options, release.SHAPES, backend="cpu")
    if re.search("stochastic|bf16state", storage):
        round_as_released(optimizer)
    # The release narrowed the state that copies the weights, which CHANGELOG.md lists as wrong.
    corrected = storage == "bf16-stochastic" and re.search("(?i)madgrad|schedulefree", name)
    same = release.digest(release.train(optimizer, storage, [1, 2, 3])) == expected
    assert same == (not corrected)


@pytest.mark.parametrize(("name", "shapes", "expected"), rows("thin-bits.jsonl"))
def test_thin_tensors_give_the_same_bits(name, shapes, expected):
    """Only a sum over a stack of small matrices has a new order, as CHANGELOG.md says."""
    reordered = (name, shapes) == ("Adafactor", "stacked")
    assert (release.thin_digest(name, shapes, "cpu") == expected) == (not reordered)


def new_optimizer(case):
    name, storage = case.split()
    return release.build(name, storage, TYPICAL.get(name, {}), release.SAVED_SHAPES)


def assert_resumes(optimizer, case):
    for param, weight in zip(
        release.parameters(optimizer), CHECKPOINTS[case]["weights"], strict=True
    ):
        param.detach().copy_(weight.detach())
    release.train(round_as_released(optimizer), case.split()[1], [3, 4])
    assert release.digest(optimizer) == CHECKPOINTS[case]["two steps later"]


@pytest.mark.parametrize("case", CHECKPOINTS)
def test_a_state_dict_resumes(case):
    optimizer = new_optimizer(case)
    optimizer.load_state_dict(CHECKPOINTS[case]["optimizer"])
    assert_resumes(optimizer, case)


@pytest.mark.parametrize("case", CHECKPOINTS)
def test_a_pickled_optimizer_resumes(case):
    optimizer = pickle.loads(CHECKPOINTS[case]["pickled"])
    assert type(optimizer) is type(new_optimizer(case))
    assert_resumes(optimizer, case)


@functools.cache
def loaded_by_torch_distributed():
    """A plain load fails if today's state dict has a key that the file lacks."""
    stepped = {
        case: release.train(new_optimizer(case), case.split()[1], [7, 8]) for case in DISTRIBUTED
    }
    loaded = {case: optimizer.state_dict() for case, optimizer in stepped.items()}
    checkpoint.load(loaded, checkpoint_id=RELEASE / "distributed", no_dist=True)
    return loaded


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("case", DISTRIBUTED)
def test_a_distributed_checkpoint_resumes(case):
    optimizer = new_optimizer(case)
    optimizer.load_state_dict(loaded_by_torch_distributed()[case])
    assert_resumes(optimizer, case)


RUNS = torch.load(DATA / "4472e4d/checkpoints.pt", weights_only=False)


def assert_goes_on(optimizer, title):
    stored_runs.train(round_as_released(optimizer), [3, 4])
    assert release.digest(optimizer) == RUNS[title]["two steps later"]


@pytest.mark.parametrize("title", RUNS)
def test_a_state_dict_of_4472e4d_resumes(title):
    model, optimizer = stored_runs.build(title)
    model.load_state_dict(RUNS[title]["weights"])
    optimizer.load_state_dict(RUNS[title]["optimizer"])
    assert_goes_on(optimizer, title)


@pytest.mark.parametrize("title", RUNS)
def test_a_pickle_of_4472e4d_resumes(title):
    assert_goes_on(pickle.loads(RUNS[title]["pickled"]), title)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("form", stored_runs.FORMS)
@pytest.mark.parametrize("title", stored_runs.SHARDED)
def test_a_sharded_folder_of_4472e4d_resumes(title, form):
    """The seed is not given, so it has to come from the folder."""
    model, optimizer = stored_runs.build(title, rounding_seed=0)
    options, key = stored_runs.FORMS[form], f"{title} {form}"
    saved = {key: sharded.get_optimizer_state_dict(model, optimizer, options=options)}
    checkpoint.load(saved, checkpoint_id=DATA / "4472e4d/distributed", no_dist=True)
    sharded.set_optimizer_state_dict(model, optimizer, saved[key], options=options)
    model.load_state_dict(RUNS[title]["weights"])
    groups = zip(
        optimizer.state_dict()["param_groups"],
        RUNS[title]["optimizer"]["param_groups"],
        strict=True,
    )
    for own, old in groups:
        assert {
            name: list(own[name]) if type(old[name]) is list else own[name] for name in old
        } == old
    assert_goes_on(optimizer, title)
