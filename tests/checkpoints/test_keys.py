"""No checkpoint with a key too few, too many or out of place loads silently as another run."""

import copy
import functools
import json
import warnings

import pytest
import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint import state_dict as dcp_state

import fusedopt
from tests.checkpoints.test_loading import assert_not_loaded
from tests.support.bits import assert_same_bits, assert_same_contents, contents
from tests.support.cases import BF16, TYPICAL, required
from tests.support.models import network, train, weights
from tests.support.runs import Run, normal, resume, saved, typical
from tests.support.targets import CPU

SHAPES = [(5, 7), (3,)]
EVERY = TYPICAL | {"OnebitAdam": dict(lr=0.01, freeze_step=2)}


@functools.cache
def checkpoint_of(name):
    options = EVERY[name] | ({} if name == "OnebitAdam" else dict(max_grad_norm=2.0))
    run = Run(CPU, name, normal(SHAPES, 0), "bf16-master", **options).train([1, 2, 3])
    return saved(run)


def continued(name, checkpoint):
    """The run goes on in an optimizer with the default options, so it needs all that was saved."""
    run = Run(CPU, name, normal(SHAPES, 0), "bf16-master", **required(name))
    return contents(resume(run, checkpoint).train([4, 5]).optimizer)


def outcome(name, checkpoint, expected):
    """The error or warnings of a load, or else whether the run goes on as expected."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            found = continued(name, checkpoint)
        except ValueError as error:
            return str(error)
    same = all(key in found and torch.equal(found[key], value) for key, value in expected.items())
    return " ".join(str(warning.message) for warning in caught) or same


def places(checkpoint):
    state_dict = checkpoint["optimizer"]
    return [state_dict, state_dict["param_groups"][0], *state_dict["state"].values()]


@pytest.mark.parametrize("kind", EVERY)
def test_each_key_removed(kind):
    whole, silent = checkpoint_of(kind), []
    expected = continued(kind, copy.deepcopy(whole))
    for index, key in [(i, key) for i, place in enumerate(places(whole)) for key in place]:
        checkpoint = copy.deepcopy(whole)
        del places(checkpoint)[index][key]
        said = outcome(kind, checkpoint, expected)
        if said is False or (said is not True and key not in said and kind != "OnebitAdam"):
            silent.append((index, key, said))
    for index in range(len(SHAPES)):
        checkpoint = copy.deepcopy(whole)
        del checkpoint["optimizer"]["state"][index]
        assert f"no state for parameter {index}" in outcome(kind, checkpoint, expected)
    assert silent == []


@functools.cache
def keys_of_all():
    """For each place in a checkpoint, what any optimizer keeps there, with switches both ways."""
    found = [{} for _ in places(checkpoint_of("AdamW"))]
    for name in EVERY:
        for known, place in zip(found, places(checkpoint_of(name)), strict=True):
            for key, value in place.items():
                values = [True, False] if isinstance(value, bool) else [value]
                known.setdefault(key, values)
    found[2]["master_low_bits"] = [torch.ones(SHAPES[0], dtype=torch.int16)]
    return found[:3]


#: A group may have these keys of an upstream's, so a checkpoint with one is that of another run.
HONOURED = {"Lamb": {"grad_averaging"}}
_CAUTIOUS = ["Adam", "AdamW", "FusedAdam", "Lamb", "Adan", "FusedLAMB", "FusedMixedPrecisionLamb"]
_CAUTIOUS += ["compat.deepspeed.FusedAdam", "compat.deepspeed.DeepSpeedCPUAdam"]
HONOURED |= {kind: {"caution", *HONOURED.get(kind, ())} for kind in _CAUTIOUS}


@pytest.mark.parametrize("kind", EVERY)
def test_each_key_added(kind):
    whole, silent = checkpoint_of(kind), []
    expected = continued(kind, copy.deepcopy(whole))
    for index, known in enumerate(keys_of_all()):
        for key in known.keys() - places(whole)[index].keys() - HONOURED.get(kind, set()):
            for value in known[key]:
                checkpoint = copy.deepcopy(whole)
                places(checkpoint)[index][key] = copy.deepcopy(value)
                if outcome(kind, checkpoint, expected) is False:
                    silent.append((index, key, value))
    assert silent == []


def test_indices_that_json_has_turned_into_text(name):
    run = typical(CPU, name).train([1, 2])
    checkpoint = saved(run)
    states = checkpoint["optimizer"]["state"]
    checkpoint["optimizer"]["state"] = {json.dumps(index): states[index] for index in states}
    assert_same_contents(resume(typical(CPU, name), checkpoint).optimizer, run.optimizer)


@pytest.mark.parametrize("key", [2, "2", "0", "layer.weight"])
def test_state_that_no_parameter_claims(key):
    run = typical(CPU, "AdamW").train([1])
    state_dict = saved(run)["optimizer"]
    state_dict["state"][key] = state_dict["state"][0]
    assert_not_loaded(run, state_dict, "no group lists|two states for one index")


def named(order, *, groups=1):
    def arrange(params):
        listed = [(name, params["abc".index(name[-1])]) for name in order]
        return [{"params": listed[start::groups]} for start in range(groups)]

    return typical(CPU, "AdamW", [(4,)] * 3, groups=arrange)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
def test_parameters_in_another_order_are_matched_by_name(prefix):
    run, other = named([prefix + name for name in "abc"]).train([1, 2]), named("cab")
    resume(other, saved(run))
    assert other.optimizer.param_groups[0]["param_names"] == list("cab")
    for ours, theirs in zip(other.train([3]).params, run.train([3]).params, strict=True):
        assert_same_bits(ours, theirs)


def test_parameters_in_other_groups_are_refused():
    state_dict = named("abc", groups=3).train([1]).optimizer.state_dict()
    assert_not_loaded(named("bac", groups=3).train([2]), state_dict, "'b' where .* 'a'")


def test_parameters_with_other_names_are_matched_by_position():
    run = named("abc").train([1])
    other = resume(named(["new.a", "new.b", "new.c"]), saved(run))
    assert_same_contents(other.optimizer, run.optimizer)


TORCHS = ["SGD", "Adam", "AdamW", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam"]


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("theirs", [*TORCHS, "RMSprop", "ASGD", "Rprop"])
@pytest.mark.parametrize("ours", TORCHS)
def test_torchs_checkpoints_load_only_into_the_same_algorithm(ours, theirs, steps):
    run = typical(CPU, ours).train([1])
    optimizer = getattr(torch.optim, theirs)(typical(CPU, "SGD").train([1]).params)
    for _ in range(steps):
        optimizer.step()
    # Before their first step, nothing tells Adamax from the RAdam of torch 2.0.
    if ours.rstrip("W") == theirs.rstrip("W") or (ours, theirs, steps) == ("RAdam", "Adamax", 0):
        run.optimizer.load_state_dict(optimizer.state_dict())
        assert run.optimizer.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"]
    else:
        assert_not_loaded(run, optimizer.state_dict(), "parameter 0 of group 0")


@pytest.mark.parametrize("option", [{"max_grad_norm": 1.0}, {"maximize": True}], ids=str)
def test_a_checkpoint_cannot_switch_off_what_the_script_asks_for(name, option):
    checkpoint = saved(typical(CPU, name).train([1]))
    with pytest.warns(UserWarning, match=f"has {next(iter(option))}=.*, but the run goes on"):
        run = resume(typical(CPU, name, **option), checkpoint)
    assert option.items() <= run.optimizer.param_groups[0].items()


@pytest.mark.parametrize("steps", [[], [1]], ids=["new", "stepped"])
def test_a_wrappers_keys_are_kept(name, steps):
    """timm's Lookahead keeps its slow weights in the state of the optimizer that it wraps."""
    run = typical(CPU, name).train(steps)
    for param in run.params:
        run.optimizer.state[param]["lookahead_slow_buff"] = param.detach() + 1
    run.optimizer.state["wrapper"] = {"sum": 3}
    resumed = resume(typical(CPU, name), saved(run))
    assert resumed.optimizer.state["wrapper"] == {"sum": 3}
    assert_same_contents(resumed.train([2]).optimizer, run.train([2]).optimizer)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
class TestDistributedCheckpoints:
    @staticmethod
    def moved(folder, kinds, dtype):
        """Train with one class, and resume with the other as the manual says."""
        old, new = network(dtype), network(dtype)
        first, second = (kind(m.parameters()) for kind, m in zip(kinds, (old, new), strict=True))
        train(old, first, range(3))
        dcp.save(dict(enumerate(dcp_state.get_state_dict(old, first))), checkpoint_id=folder)

        model_state, optimizer_state = dcp_state.get_state_dict(new, second)
        planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
        dcp.load({"0": model_state, "1": optimizer_state}, checkpoint_id=folder, planner=planner)
        dcp_state.set_state_dict(
            new, second, model_state_dict=model_state, optim_state_dict=optimizer_state
        )
        return old, first, new, second

    @pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
    @pytest.mark.parametrize("order", [1, -1], ids=["from torch", "to torch"])
    def test_between_torchs_adamw_and_ours(self, tmp_path, order, dtype):
        kinds = [torch.optim.AdamW, fusedopt.AdamW][::order]
        old, first, new, second = self.moved(tmp_path, kinds, dtype)
        plain = network(dtype)
        third = kinds[1](plain.parameters())
        plain.load_state_dict(old.state_dict())
        third.load_state_dict(first.state_dict())
        for model, optimizer in ((new, second), (plain, third)):
            train(model, optimizer, range(3, 6))
        assert_same_bits(weights(new), weights(plain))
        assert {float(state["step"]) for state in second.state.values()} == {6}

    def test_the_state_is_held_once(self, name):
        model = network(BF16)
        optimizer = CPU.optimizer(name, model.parameters(), **TYPICAL[name])
        state_dict = dcp_state.get_optimizer_state_dict(model, optimizer)
        dcp_state.set_optimizer_state_dict(model, optimizer, state_dict)

        def addresses(states):
            return {tensor.data_ptr() for state in states.values() for tensor in state.values()}

        assert addresses(optimizer.state) == addresses(state_dict["state"]) != set()
