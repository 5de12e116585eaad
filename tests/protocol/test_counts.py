"""The step count in a group: scripts read it, write it, and edit it in checkpoints."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch

from fusedopt.step.deferred import DeferredCount
from tests.support import graphs
from tests.support.bits import assert_same_bits, assert_same_contents
from tests.support.runs import normal, pair, resume, saved, typical
from tests.support.targets import CPU, GPU_CUDA

SHAPES = [(5, 7), (3,)]
KEYS = dict.fromkeys(
    ["FusedAdam", "FusedLAMB", "FusedMixedPrecisionLamb", "FusedNovoGrad", "Adan"], "step"
) | {"AdamWScheduleFree": "k", "SGDScheduleFree": "k"}
on_cpu_and_gpu = pytest.mark.parametrize("target", [CPU, GPU_CUDA], ids=lambda target: target.id)
each_class = pytest.mark.parametrize(("kind", "key"), KEYS.items())
OVERFLOW = [torch.full(shape, math.inf) for shape in SHAPES]


def own_counts(run):
    return [int(run.optimizer.state[param]["step"]) for param in run.params]


def with_own_counts(run, count):
    """The run that a write of the group's count must equal."""
    for param in run.params:
        run.optimizer.state[param]["step"].fill_(count)
    return run


def group_of(run):
    return run.optimizer.param_groups[0]


@each_class
@pytest.mark.parametrize("count", [0, 100, np.int64(7), 7.0, torch.tensor([7])], ids=repr)
def test_a_written_count_reaches_the_parameters(kind, key, count):
    run, expected = (each.train([1, 2, 3]) for each in pair(CPU, kind))
    group_of(run)[key] = count
    with_own_counts(expected, int(count))
    assert_same_contents(run.train([4, 5]).optimizer, expected.train([4, 5]).optimizer)
    assert group_of(run)[key] == int(count) + 2


def test_zeroing_the_moments_and_the_count_starts_afresh(backend):
    used = typical(backend, "FusedAdam").train([1, 2, 3])
    fresh = typical(backend, "FusedAdam")
    for old, new in zip(used.params, fresh.params, strict=True):
        new.data.copy_(old)
        for moment in ("exp_avg", "exp_avg_sq"):
            used.optimizer.state[old][moment].zero_()
    group_of(used)["step"] = 0
    assert_same_contents(used.train([4]).optimizer, fresh.train([4]).optimizer)


@on_cpu_and_gpu
@pytest.mark.parametrize("kind", ["FusedAdam", "FusedMixedPrecisionLamb"])
def test_a_tensor_count_is_written_in_place(target, kind):
    run = typical(target, kind, capturable=True).train([1, 2])
    group_of(run)["step"].fill_(40)
    assert own_counts(run.train([3])) == [41, 41]
    assert_same_bits(group_of(run)["step"], torch.tensor([41], dtype=torch.int32))


@each_class
def test_a_count_that_is_written_before_the_first_step(kind, key):
    run, resumed = pair(CPU, kind)
    group_of(run)[key] = 100
    resume(resumed, saved(run))
    assert own_counts(run.train([1])) == own_counts(resumed.train([1])) == [101, 101]


def test_a_deleted_count_is_zero():
    run = typical(CPU, "FusedAdam").train([1, 2])
    del group_of(run)["step"]
    assert own_counts(run.train([3])) == [1, 1]


@pytest.mark.parametrize("count", [-1, 2.5, math.nan, math.inf, "3", True, torch.ones(2)], ids=repr)
def test_a_bad_count_is_refused(count):
    run, untouched = (each.train([1]) for each in pair(CPU, "FusedAdam"))
    group_of(run)["step"] = count
    with pytest.raises(ValueError, match=r"'step' of group 0 .* whole number"):
        run.train([2])
    assert_same_contents(run.optimizer, untouched.optimizer)


@each_class
@pytest.mark.parametrize("count", [0, 100])
@pytest.mark.parametrize("running", [[], [8, 9]], ids=["fresh", "running"])
def test_a_count_that_is_edited_in_a_checkpoint_holds(kind, key, count, running):
    """The second phase of NVIDIA's BERT zeroes it there."""
    expected = typical(CPU, kind).train([1, 2, 3])
    checkpoint = saved(expected)
    checkpoint["optimizer"]["param_groups"][0][key] = count
    run = resume(typical(CPU, kind).train(running), checkpoint)
    assert own_counts(run) == [count, count]
    run.train([4]).optimizer.state_dict()
    assert group_of(run)[key] == count + 1
    assert_same_contents(run.optimizer, with_own_counts(expected, count).train([4]).optimizer)


def uneven_steps(run, key, seeds, between=lambda run: run):
    """As in NVIDIA's BERT, the rate follows the count. Steps are skipped, and gradients missing."""
    for seed in seeds:
        group_of(run)["lr"] = 0.1 * (1 - (group_of(run).get(key, 0) + 1) / 20) ** 0.5
        grads = OVERFLOW if seed % 3 == 0 else normal(SHAPES, seed)
        run = between(run.step([g if (seed + i) % 2 else None for i, g in enumerate(grads)]))
    return run


def only_saving(run):
    before = copy.deepcopy(group_of(run).get("step"))
    saved(run)
    assert group_of(run).get("step") == before
    return run


def pickled(run):
    run.optimizer = pickle.loads(pickle.dumps(run.optimizer))
    run.params = group_of(run)["params"]
    return run


@each_class
@pytest.mark.filterwarnings("ignore:the checkpoint has no state for")
@pytest.mark.parametrize("how", ["saved", "resumed", "pickled"])
@on_cpu_and_gpu
def test_no_break_changes_a_run_whose_schedule_reads_the_count(target, kind, key, how):
    def new():
        return typical(target, kind, skip_nonfinite=True)

    breaks = dict(saved=only_saving, resumed=lambda r: resume(new(), saved(r)), pickled=pickled)
    unbroken = uneven_steps(new(), key, range(1, 11))
    broken = uneven_steps(new(), key, range(1, 11), breaks[how])
    assert_same_contents(broken.optimizer, unbroken.optimizer)
    assert group_of(broken)[key] == group_of(unbroken)[key] == 7
    assert own_counts(broken) == [3, 4]


@pytest.mark.parametrize("kind", ["FusedAdam", "FusedMixedPrecisionLamb"])
def test_skipped_steps_are_left_out_without_waiting(gpu, kind):
    run, seen = typical(gpu, kind, skip_nonfinite=True).train([1]), []
    for overflows in (True, False, True):
        run.params[0].grad.fill_(math.inf if overflows else 1)
        with graphs.no_waiting():
            run.optimizer.step()
        seen.append(copy.copy(c) if not torch.is_tensor(c := group_of(run)["step"]) else c.item())
    assert seen == [1, 2, 2]


def test_the_count_follows_the_replays_of_a_graph(gpu):
    run = typical(gpu, "FusedAdam", capturable=True, skip_nonfinite=True).train([1])
    checkpoint, replay = saved(run), graphs.capture(run.optimizer.step)
    for value in (1, math.inf, 1):
        run.params[0].grad.fill_(value)
        replay()
    assert group_of(run)["step"] == 3
    checkpoint["optimizer"]["param_groups"][0]["step"] = 50
    resume(run, checkpoint)
    replay()
    assert [int(group_of(run)["step"]), *own_counts(run)] == [51] * 3
    group_of(run)["step"] = 9
    with pytest.raises(RuntimeError, match="every replay would write it again"):
        graphs.capture(run.optimizer.step)
    run.optimizer.step()
    replay()
    assert [int(group_of(run)["step"]), *own_counts(run)] == [11] * 3


def test_groups_without_gradients_keep_the_same_count():
    """Megatron demands one count in all groups that have parameters."""
    run = typical(CPU, "FusedAdam", groups=lambda ps: [{"params": p} for p in (*ps, [])])
    run.step([torch.ones(5, 7), None]).step([None, None])
    assert [group.get("step") for group in run.optimizer.param_groups] == [1, 1, None]


def test_groups_that_are_copied_or_stepped_in_turn_were_not_written():
    run = typical(
        CPU, "FusedAdam", [(2,)] * 3, groups=lambda ps: [{"params": ps[:2]}, {"params": ps[2:]}]
    )
    optimizer, one = run.optimizer, torch.ones(2)
    run.step([one, None, one]).step([None, one, one])
    groups = optimizer.param_groups = [dict(group) for group in optimizer.param_groups]
    run.step([one, None, one])
    for group in reversed(groups):
        optimizer.param_groups = [group]
        run.step([one, one, one])
    assert own_counts(run) == [3, 2, 4]
    assert [group["step"] for group in groups] == [4, 4]


@pytest.mark.parametrize("count", [2, 100])
def test_a_count_that_travels_in_the_groups_alone(count):
    """Megatron then copies a saved tensor into every key of the state, and has none for "step"."""
    run = typical(CPU, "FusedAdam").train([1, 2])
    own = run.optimizer.state_dict()
    run.optimizer.load_state_dict(own)
    assert own_counts(run) == [2, 2]
    own = run.optimizer.state_dict()
    groups = [{**own["param_groups"][0], "step": count}]
    run.optimizer.load_state_dict({"state": own["state"], "param_groups": groups})
    assert run.optimizer.state[run.params[0]].keys() == {"exp_avg", "exp_avg_sq"}
    assert own_counts(run.train([3])) == [count + 1] * 2


@pytest.mark.parametrize(
    "use",
    [
        lambda n: (n + 1, 2 - n, n * 0.5, 0.9**n, n / 4, n // 2, n % 2, 1.5 / n, n + n, -n),
        lambda n: (n == 5, n != 5, n < 5.5, n > 4.5, min(n, 9) + 0, {n, 5} == {5}, bool(n)),
        lambda n: (f"{n} {n:03d} {n:.1f}", math.sqrt(n), list(range(n)), copy.deepcopy(n)),
        lambda n: ((torch.ones(()) * n).item(), float(np.float32(2) * n), float(n), round(n)),
        lambda n: (+n, n & 1, 2 | n, n >> 1, np.sqrt(n)),
    ],
)
def test_a_deferred_count_acts_as_an_int(use):
    assert repr(use(DeferredCount(7, torch.tensor(2)))) == repr(use(5))


@pytest.mark.parametrize(("edits", "expected"), [("delete", 1), ("5 idle 2", 3)])
@pytest.mark.parametrize("resumes", [False, True])
def test_edits_that_no_step_has_counted_yet(edits, expected, resumes):
    run = typical(CPU, "FusedAdam", SHAPES).train([1, 2])
    for edit in edits.split():
        if edit == "delete":
            del group_of(run)["step"]
        elif edit == "idle":
            run.optimizer.zero_grad()
            run.optimizer.step()
        else:
            group_of(run)["step"] = int(edit)
    if resumes:
        run.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))
    assert own_counts(run.train([3])) == [expected] * 2
