"""A checkpoint overrules neither the script nor the class, and a load takes no needless memory."""

import copy
import io
import math
import pickle

import pytest
import torch
from torch.utils._pytree import tree_map_only

import fusedopt
from fusedopt.state.spec import StateSpec
from tests.support.bits import assert_same_contents, contents
from tests.support.cases import BF16, FP16
from tests.support.runs import normal, resume, saved, typical
from tests.support.targets import CPU

BIG = [(64, 64), (3,)]


def adamw(storage="fp32", **options):
    return typical(CPU, "AdamW", BIG, storage, **options)


@pytest.mark.parametrize("kind", ["AdamW", "FusedAdam"])
def test_a_checkpoint_of_adam_leaves_the_decay_decoupled(kind):
    optimizer = getattr(fusedopt, kind)(typical(CPU, kind).params)
    optimizer.load_state_dict(saved(typical(CPU, "Adam", amsgrad=False).train([1]))["optimizer"])
    assert optimizer.param_groups[0]["decoupled_weight_decay"] is True


def test_an_option_that_the_class_lacks_is_left_behind():
    checkpoint = saved(typical(CPU, "FusedAdam", bias_correction=False).train([1]))
    with pytest.warns(UserWarning, match="bias_correction=False, but the run goes on with"):
        run = resume(typical(CPU, "AdamW"), checkpoint)
    assert "bias_correction" not in run.train([2]).optimizer.param_groups[0]


@pytest.mark.parametrize("assigned", [False, True])
@pytest.mark.parametrize(
    ("key", "old", "new"),
    [
        ("max_grad_norm", 1.0, 0.1),
        ("max_grad_norm", None, 0.1),
        ("max_tensor_grad_norm", 1.0, 0.1),
        ("maximize", False, True),
    ],
)
def test_what_the_script_asks_for_wins(key, old, new, assigned):
    first, run = adamw(**{key: old}).train([1]), adamw(**{} if assigned else {key: new})
    if assigned:
        setattr(run.optimizer, key, new)
    with pytest.warns(UserWarning, match=f"{key}={old}, but") as caught:
        resume(run, saved(first))
    assert len(caught) == 1
    first.optimizer.param_groups[0][key] = new
    assert_same_contents(run.train([2]).optimizer, first.train([2]).optimizer)


@pytest.mark.parametrize(
    ("key", "on", "off"), [("max_grad_norm", 1, None), ("maximize", True, False)]
)
def test_an_assignment_that_switches_an_option_off_wins(key, on, off):
    setattr((run := adamw()).optimizer, key, off)
    with pytest.warns(UserWarning, match="but the run goes on"):
        resume(run, saved(adamw(**{key: on}).train([1])))
    assert run.optimizer.param_groups[0][key] is off


@pytest.mark.parametrize("kind", ["AdamW", "FusedLAMB", "Adan"])
def test_a_default_is_no_request_and_nor_is_an_earlier_checkpoint(kind):
    optimizer = getattr(fusedopt, kind)([torch.nn.Parameter(torch.ones(2))])
    for limit in (3.0, 4.0):
        other = getattr(fusedopt, kind)([torch.nn.Parameter(torch.ones(2))], max_grad_norm=limit)
        optimizer.load_state_dict(other.state_dict())
        assert optimizer.max_grad_norm == limit


def test_a_limit_that_equals_the_default_is_a_request_if_it_is_spelt_out():
    old, new = (fusedopt.FusedLAMB([torch.ones(2)], max_grad_norm=limit) for limit in (5.0, 1.0))
    with pytest.warns(UserWarning, match="max_grad_norm=5.0"):
        new.load_state_dict(old.state_dict())
    assert new.max_grad_norm == 1.0


def named(*names):
    optimizer = fusedopt.AdamW([(name, torch.nn.Parameter(torch.ones(2))) for name in names])
    for param in optimizer.param_groups[0]["params"]:
        param.grad = torch.ones(2)
    optimizer.step()
    return optimizer


def test_names_that_match_only_in_part_are_refused():
    with pytest.raises(ValueError, match=r"parameter 'v' where .* have 'k'"):
        named("q", "v").load_state_dict(named("q", "k").state_dict())
    named("net.q", "net.k").load_state_dict(named("q", "k").state_dict())


def addresses(states):
    return {v.data_ptr() for state in states.values() for v in state.values() if v.ndim}


@pytest.mark.parametrize("storage", ["fp32", "bf16-master", "bf16-split", "bf16-stochastic-8bit"])
def test_a_load_allocates_no_state(storage):
    whole, run = adamw(storage).train([1]), adamw(storage)
    checkpoint = saved(whole)
    adopted = addresses(checkpoint["optimizer"]["state"])
    assert addresses(resume(run, checkpoint).optimizer.state) == adopted

    del checkpoint
    run.train([7])
    assert addresses(resume(run, saved(whole)).optimizer.state) == adopted
    assert_same_contents(run.train([2]).optimizer, whole.train([2]).optimizer)


SHARING = {
    "itself": lambda state: state,
    "its tensors": dict,
    "its memory": lambda state: {key: value.detach() for key, value in state.items()},
}


@pytest.mark.parametrize("share", SHARING.values(), ids=SHARING)
@pytest.mark.parametrize("library", [fusedopt, torch.optim])
def test_the_state_of_a_live_optimizer_is_copied(library, share):
    owner, run = library.AdamW(adamw().train([1]).params), adamw()
    owner.step()
    checkpoint = owner.state_dict()
    checkpoint["state"] = {key: share(state) for key, state in checkpoint["state"].items()}
    run.optimizer.load_state_dict(checkpoint)
    assert not addresses(run.optimizer.state) & addresses(owner.state)


def test_a_mapped_file_is_copied(tmp_path):
    torch.save(adamw().train([1]).optimizer.state_dict(), tmp_path / "run.pt")
    checkpoint, run = torch.load(tmp_path / "run.pt", mmap=True), adamw()
    run.optimizer.load_state_dict(checkpoint)
    assert not addresses(run.optimizer.state) & addresses(checkpoint["state"])


@pytest.mark.parametrize("alias", [None, torch.Tensor.cpu, torch.Tensor.detach])
def test_a_state_dict_that_is_still_held_survives_a_load(alias):
    run, twin = adamw().train([1]), adamw().train([1])
    held = run.optimizer.state_dict()
    held = tree_map_only(torch.Tensor, alias, held) if alias else held
    run.optimizer.load_state_dict(saved(adamw().train([5, 6]))["optimizer"])
    run.optimizer.load_state_dict(held)
    assert_same_contents(run.optimizer, twin.optimizer)


def test_a_checkpoint_that_was_adopted_and_trained_on_is_refused():
    checkpoint = saved(adamw().train([1]))
    first, second = resume(adamw(), checkpoint), resume(adamw(), checkpoint)
    assert_same_contents(first.train([2]).optimizer, second.train([2]).optimizer)
    for late in (checkpoint, copy.deepcopy(checkpoint)):
        with pytest.raises(ValueError, match="adopted its tensors"):
            resume(first, late)


def test_a_checkpoint_stays_whole_until_the_first_step():
    source = adamw().train([1])
    checkpoint, run, file = saved(source), adamw(), io.BytesIO()
    for _ in range(3):
        resume(run, checkpoint)
    torch.save(checkpoint, file)
    early = copy.deepcopy(checkpoint), torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    run.train([2])
    for each in early:
        assert_same_contents(resume(adamw(), each).optimizer, source.optimizer)


def test_a_load_that_runs_out_of_memory_keeps_the_old_state(monkeypatch):
    run, twin = adamw("bf16-master").train([1]), adamw("bf16-master").train([1])
    checkpoint, create, calls = saved(adamw("bf16-split").train([5])), StateSpec._create, []

    def create_one(*args):
        calls.append(args)
        if len(calls) > 1:
            raise torch.OutOfMemoryError
        return create(*args)

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):  # noqa: PT012
        patch.setattr(StateSpec, "_create", create_one)
        run.optimizer.load_state_dict(checkpoint["optimizer"])
    assert_same_contents(run.train([2]).optimizer, twin.train([2]).optimizer)


def cast(run, dtype):
    run.dtype = run.grad_dtype = dtype
    for param in run.params:
        param.grad, param.data = None, param.data.to(dtype)
    return run


@pytest.mark.parametrize("when", ["before the save", "after the load"])
@pytest.mark.parametrize(("storage", "dtype"), [("bf16-master", FP16), ("fp16-master", BF16)])
def test_a_cast_beside_a_resume_gives_the_bits_of_an_unbroken_run(storage, dtype, when):
    whole, first, second = (typical(CPU, "AdamW", BIG[:1], storage) for _ in range(3))
    cast(whole.train([1, 2]), dtype).train([3])
    if when == "before the save":
        resume(cast(second, dtype), saved(cast(first.train([1, 2]), dtype)))
    else:
        cast(resume(second, saved(first.train([1, 2]))), dtype)
    assert_same_contents(second.train([3]).optimizer, whole.optimizer)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("count", [0, 1, 2, 7])
def test_a_copy_counts_as_its_original_after_the_count_was_written(count, clone):
    run = typical(CPU, "FusedAdam", BIG).train([1])
    run.step([normal(BIG, 2)[0], None])
    run.step([None, normal(BIG, 2)[1]])
    run.step([normal(BIG, 2)[0], None])
    run.optimizer.param_groups[0]["step"] = count + 1
    other = copy.copy(run)
    other.optimizer = clone(run.optimizer)
    other.params = other.optimizer.param_groups[0]["params"]
    assert_same_contents(other.train([3]).optimizer, run.train([3]).optimizer)


@pytest.mark.parametrize("goes_on_skipping", [True, False])
def test_the_count_of_skipped_steps_is_kept(goes_on_skipping):
    run = adamw(skip_nonfinite=True).train([1])
    run.step([torch.full(shape, math.nan) for shape in BIG])
    assert resume(adamw(skip_nonfinite=goes_on_skipping), saved(run)).optimizer.skipped_steps == 1


DAMAGE = [
    (["state"], None, "'state' is no dict"),
    (["param_groups"], None, "'param_groups' is no list"),
    (["param_groups", 0], None, "group 0 of the checkpoint is no dict"),
    (["param_groups", 0, "params"], 2, "'params' of group 0"),
    (["param_groups", 0, "params"], [[0], [1]], "'params' of group 0"),
    (["param_groups", 0, "param_names"], [1, 2], "'param_names' of group 0"),
    (["param_groups", 0, "fusedopt_skipped_steps"], -1, "fusedopt_skipped_steps"),
    *((["state", 0, "step"], bad, "step count of parameter 0") for bad in (1e30, math.nan, -1)),
    (["state", 0, "exp_avg"], torch.zeros(64, 64, dtype=torch.int32), "'exp_avg' is"),
    (["state", 0, "master_low_bits"], torch.zeros(64, 64), "'master_low_bits' of parameter 0"),
]


@pytest.mark.parametrize(("path", "value", "message"), DAMAGE)
def test_a_damaged_entry_is_named(path, value, message):
    run = adamw("bf16-split").train([1])
    holder = checkpoint = saved(run)["optimizer"]
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]], before = value, contents(run.optimizer)
    with pytest.raises(ValueError, match=message):
        run.optimizer.load_state_dict(checkpoint)
    torch.testing.assert_close(contents(run.optimizer), before, rtol=0, atol=0)
