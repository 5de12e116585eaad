"""What a step tells of itself, clipping by tensor, and skipping spikes."""

import copy
import math
import pickle
import statistics
import warnings

import pytest
import torch
from torch import distributed
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import fusedopt
from fusedopt import devices
from fusedopt.lang import RuleError, total
from fusedopt.step.history import SKIPS_KEY, WINDOW_KEY
from tests.support import graphs
from tests.support.bits import assert_same_bits, assert_same_contents, contents
from tests.support.cases import EIGHT_BIT_STORAGE, STORAGE, TYPICAL
from tests.support.ranks import on_ranks
from tests.support.runs import Run, assert_same_outcome, normal, pair, resume, saved, typical
from tests.support.targets import CPU, REFERENCE

#: Chunks or tiles, a stack of small matrices, a thin matrix, a vector and an empty tensor.
SHAPES = [(70, 300), (40, 3, 3), (1030, 2), (9,), (0,)]
SMALL = [(5, 7), (3,)]
FIRST, SECOND = "parameter 0 of group 0", "parameter 1 of group 0"


def with_bad(value, shapes=SMALL):
    grads = normal(shapes, 9)
    grads[1].view(-1)[-1] = value
    return grads


def test_tracking_changes_no_bit_and_gives_the_references_norms(backend, name):
    shapes = [(6, 40), (8, 3, 3), (9,), (0,)] if backend.slow else SHAPES
    tracked, plain, reference = (
        typical(t, name, shapes, "bf16-master", skip_nonfinite=True, track_norms=tracks).train([1])
        for t, tracks in ((backend, True), (backend, False), (REFERENCE, True))
    )
    for grads in (normal(shapes, 2), with_bad(math.inf, shapes), normal(shapes, 3)):
        assert_same_contents(tracked.step(grads).optimizer, plain.step(grads).optimizer)
        assert_same_outcome(tracked.optimizer, reference.step(grads).optimizer)


def test_the_norms_are_those_of_the_tensors(name):
    run = typical(CPU, name, SHAPES, track_norms=True, max_grad_norm=1.0).train([1])
    before = [param.detach().double() for param in run.params]
    with run.optimizer.using_gradients(lambda param: 8 * param.grad, 8.0):
        run.train([2])
    for param, old, found in zip(
        run.params, before, run.optimizer.tensor_norms().values(), strict=True
    ):
        tensors = param.grad.double(), param.double(), param.double() - old
        assert found == pytest.approx([tensor.norm().item() for tensor in tensors], rel=1e-6)


@pytest.mark.parametrize("storage", STORAGE | EIGHT_BIT_STORAGE)
def test_every_storage_is_tracked(engine, storage):
    shapes = [(33, 128), (3,)]
    run, reference, plain = (
        typical(target, "AdamW", shapes, storage, track_norms=on).train([1, 2]).optimizer
        for target, on in ((engine, True), (REFERENCE, True), (REFERENCE, False))
    )
    assert_same_outcome(run, reference)
    assert_same_contents(run, plain)


def test_a_skipped_step_reports_the_weights_as_they_are(backend):
    run = typical(backend, "Lamb", track_norms=True, skip_nonfinite=True)
    for _ in range(2):
        norms = run.step(with_bad(math.nan)).optimizer.tensor_norms()
        assert math.isnan(norms[SECOND].grad)
        for param, found in zip(run.params, norms.values(), strict=True):
            assert (found.weight, found.update) == (pytest.approx(param.norm().item()), 0)
        run.train([1])


def test_tracking_can_be_switched_between_steps_and_costs_no_kernel_when_off():
    run, plain = pair(CPU, "AdamW")
    for step in range(4):
        run.optimizer.track_norms = step == 1
        assert_same_contents(run.train([step]).optimizer, plain.train([step]).optimizer)
        assert (repr(run.optimizer.step_plan) == repr(plain.optimizer.step_plan)) == (step != 1)


def test_names_and_missing_gradients():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    groups = [{"params": model.named_parameters()}, {"params": [("0.bias", torch.ones(1))]}]
    optimizer = fusedopt.AdamW(groups, track_norms=True)
    model[0](torch.full((3,), math.inf)).sum().backward()
    optimizer.step()
    assert optimizer.nonfinite_grads() == ["0.weight"]
    # A name that two parameters have would hide one of them.
    assert list(optimizer.tensor_norms()) == ["0.weight", SECOND]


def test_what_was_not_measured_is_an_error():
    run = typical(CPU, "AdamW")
    with pytest.raises(RuntimeError, match="there has been none"):
        run.optimizer.nonfinite_grads()
    with pytest.raises(RuntimeError, match="pass skip_nonfinite=True"):
        run.train([1]).optimizer.nonfinite_grads()
    run.optimizer.skip_nonfinite = True
    with pytest.raises(RuntimeError, match="pass track_norms=True"):
        run.train([2]).optimizer.tensor_norms()


def test_a_large_workspace_is_released_and_its_measurements_are_kept(monkeypatch):
    expected = typical(CPU, "Adafactor", track_norms=True).train([1]).optimizer
    monkeypatch.setattr("fusedopt.plan.plan._MOST_KEPT_BYTES", 0)
    optimizer = typical(CPU, "Adafactor", track_norms=True).train([1]).optimizer
    assert not optimizer._runner.measurements._workspaces
    assert_same_outcome(optimizer, expected)


class Idle(fusedopt.Rule):
    state = ("seen",)

    def update(self, x, o):
        x.seen += o.lr * x.grad


class Early(Idle):
    def update(self, x, o):
        x.param -= o.lr * x.grad
        size = yield total(x.param)
        x.seen += size


class Twice(fusedopt.Rule):
    def update(self, x, o):
        x.param -= o.lr * x.grad
        mean = yield total(x.param)
        x.param -= mean


def custom_norms(rule):
    weight = torch.tensor([3.0, 4.0])
    weight.grad = weight.clone()
    optimizer = fusedopt.RuleOptimizer([weight], rule, 0.25, backend="reference", track_norms=True)
    optimizer.step()
    return optimizer.tensor_norms()[FIRST]


def test_custom_rules():
    assert custom_norms(Idle()) == (5, 5, 0)
    assert custom_norms(Early()) == (5, 3.75, 1.25)
    with pytest.raises(RuleError, match="in one sweep only"):
        custom_norms(Twice())


@pytest.mark.parametrize("name", ["AdamW", "LARS", "Adafactor"])
def test_clipping_by_tensor_is_clipping_each_tensor_alone(backend, name):
    values, grads = normal(SMALL, 0), normal(SMALL, 1)
    run = Run(backend, name, values, max_tensor_grad_norm=3.0, **TYPICAL[name]).step(grads)
    assert grads[0].norm() > 3 > grads[1].norm()
    for param, value, grad in zip(run.params, values, grads, strict=True):
        alone = Run(REFERENCE, name, [value], max_grad_norm=3.0, **TYPICAL[name]).step([grad])
        assert_same_bits(param, alone.params[0])


def test_with_both_limits_the_smaller_factor_applies():
    grads = [torch.tensor([40.0]), torch.tensor([9.0])]
    limits = dict(max_grad_norm=20.5, max_tensor_grad_norm=10.0)
    run = Run(CPU, "SGD", [torch.zeros(1)] * 2, lr=1.0, **limits).step(grads)
    assert [param.item() for param in run.params] == pytest.approx([-10, -4.5])


def test_a_checkpoint_has_the_new_keys_only_where_they_are_used():
    plain, using = (
        typical(CPU, "AdamW", track_norms=True, **options).train([1])
        for options in ({}, dict(max_tensor_grad_norm=1.0, skip_spikes=6.0))
    )
    (few,), (more,) = (saved(run)["optimizer"]["param_groups"] for run in (plain, using))
    assert more.keys() - few.keys() == {"max_tensor_grad_norm", SKIPS_KEY, WINDOW_KEY}
    old, new = saved(plain), saved(using)
    assert resume(using, old).optimizer.param_groups[0]["max_tensor_grad_norm"] == 1
    assert saved(using)["optimizer"]["param_groups"][0][WINDOW_KEY] == []
    assert WINDOW_KEY not in saved(resume(plain, new))["optimizer"]["param_groups"][0]


def one_weight(target, **options):
    return Run(target, "SGD", [torch.zeros(1)], lr=0.1, **options)


def skips(run, norms):
    return [bool(run.step([torch.tensor([norm])]).optimizer.step_skipped) for norm in norms]


#: A spike before there are enough norms, single ones after that, and a lasting rise.
NORMS = [1 + index * 37 % 16 / 64 for index in range(200)]
NORMS[10], NORMS[70], NORMS[75], NORMS[80], NORMS[150] = 2.0, 2.0, math.nan, 3e30, 2.25
NORMS[170:] = [norm + 2 for norm in NORMS[170:]]


def test_spikes_are_those_of_the_definition(backend):
    window, expected, start = [], [], 145 * backend.slow
    for index, norm in enumerate(NORMS):
        if index == start:
            first_window = window[-128:]
        is_finite, recent = norm < 1e19, window[-128:]
        deviation = statistics.stdev(recent) if len(recent) > 1 else 0
        bound = statistics.mean(recent) + 4 * deviation if recent else math.inf
        expected.append(not is_finite or (len(recent) >= 64 and norm > bound))
        window += [min(norm, max(bound, 2 * recent[-1])) if recent else norm] * is_finite
    assert [i for i, skip in enumerate(expected) if skip][:5] == [70, 75, 80, 150, 170]
    assert not expected[-1]
    run = one_weight(backend, skip_spikes=4.0)
    run.optimizer._history.restore(0, first_window)
    assert skips(run, NORMS[start:]) == expected[start:]
    assert run.optimizer.skipped_steps == sum(expected[start:])
    assert run.optimizer.state_dict()["param_groups"][0][WINDOW_KEY] == window[-128:]


def through_flat_dcp(new, old):
    options = dcp.StateDictOptions(flatten_optimizer_state_dict=True)
    models = [torch.nn.ParameterList(run.params) for run in (new, old)]
    flat = [
        dcp.get_optimizer_state_dict(model, run.optimizer, options=options)
        for model, run in zip(models, (new, old), strict=True)
    ]
    assert flat[0].keys() == flat[1].keys()
    dcp.set_optimizer_state_dict(models[0], new.optimizer, copy.deepcopy(flat[1]), options=options)


@pytest.mark.parametrize("way", ["state_dict", "pickle", "flat"])
def test_the_window_resumes(way):
    old, new = (one_weight(CPU, skip_spikes=4.0) for _ in range(2))
    skips(old, NORMS[:140])
    if way == "state_dict":
        resume(new, saved(old))
    elif way == "pickle":
        new.params, new.optimizer = pickle.loads(pickle.dumps((old.params, old.optimizer)))
    else:
        through_flat_dcp(new, old)
    assert (expected := skips(old, NORMS[140:])) == skips(new, NORMS[140:])
    assert any(expected)


@pytest.mark.parametrize("window", ["norms", [1.0, math.nan], [-1.0], None])
def test_a_bad_window_is_refused(window):
    run = one_weight(CPU, skip_spikes=6.0).train([1])
    checkpoint = saved(run)
    checkpoint["optimizer"]["param_groups"][0][WINDOW_KEY] = window
    with pytest.raises(ValueError, match="no list of norms"):
        resume(run, checkpoint)


@pytest.mark.parametrize(
    "options",
    [
        *(dict(skip_spikes=value) for value in (True, -1.0, "6", math.nan)),
        *(dict(max_tensor_grad_norm=value) for value in (-1.0, "1e-3", math.nan)),
        dict(track_norms="yes"),
    ],
    ids=str,
)
def test_bad_settings_are_refused_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        one_weight(CPU, **options)


def test_skipped_steps_counts_a_scalers_skips_too(backend):
    run = typical(backend, "AdamW", skip_nonfinite=True)
    assert run.optimizer.skipped_steps == 0
    counts = [
        run.step(grads).optimizer.skipped_steps for grads in (with_bad(1), with_bad(math.inf))
    ]
    assert run.optimizer.nonfinite_grads() == [SECOND]
    run.optimizer.skip_nonfinite, run.optimizer.found_inf = (
        False,
        torch.ones((), device=backend.device),
    )
    counts.append(run.train([1]).optimizer.skipped_steps)
    assert [(count.item(), count.dtype) for count in counts] == [(n, torch.int64) for n in range(3)]


def test_a_script_may_keep_its_own_skipped_steps():
    optimizer = typical(CPU, "AdamW").optimizer
    optimizer.skipped_steps = 7
    assert optimizer.skipped_steps == 7


def warnings_of(run, grads, steps):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(steps):
            run.step(grads)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("by_flag", [False, True])
def test_each_long_run_of_skips_warns_once_with_a_name(by_flag):
    run = typical(CPU, "AdamW", skip_nonfinite=not by_flag)
    for _ in range(2):
        run.optimizer.found_inf = torch.ones(()) if by_flag else None
        assert not warnings_of(run, with_bad(math.nan), 39)
        (message,) = warnings_of(run, with_bad(math.nan), 200)
        assert f"in a row were skipped. The gradient of {SECOND} was infinite or NaN" in message
        run.optimizer.found_inf = torch.zeros(()) if by_flag else None
        assert not warnings_of(run, with_bad(1), 30)


def test_the_warning_does_not_wait_for_a_transfer(monkeypatch):
    run = typical(CPU, "AdamW", skip_nonfinite=True)
    with monkeypatch.context() as slow:
        slow.setattr(devices.Transfer, "has_arrived", lambda _: False)
        slow.setattr(devices.Transfer, "read", lambda _: pytest.fail("the step waited"))
        assert not warnings_of(run, with_bad(math.inf), 100)
    assert len(warnings_of(run, with_bad(math.inf), 40)) == 1


def test_graphs_keep_the_reports_and_no_step_waits(gpu):
    options = dict(track_norms=True, skip_spikes=2.0, max_tensor_grad_norm=2.0)
    graphed, eager = (r.train([1]) for r in pair(gpu, "AdamW", capturable=True, **options))
    with graphs.no_waiting():
        for _ in range(70):
            graphed.optimizer.step(), eager.optimizer.step()
    replay = graphs.capture(graphed.optimizer.step)
    for step, factor in enumerate((0.5, 9, 0.25, math.inf, 0.75)):
        grads = [factor * grad for grad in normal(SMALL, 1)]
        for param, grad in zip(graphed.params, grads, strict=True):
            param.grad.copy_(grad)
        # An ordinary step between replays must not hide the later ones.
        graphed.optimizer.step() if step == 2 else replay()
        assert_same_outcome(graphed.optimizer, eager.step(grads).optimizer, f"at {step}")
        assert graphed.optimizer.nonfinite_grads() == [FIRST, SECOND] * (step == 3)
    assert graphed.optimizer.skipped_steps == 2


def on_shards(name):
    mesh, shapes = init_device_mesh("cpu", (distributed.get_world_size(),)), [(7, 40), (2,), (5,)]

    def cut(tensors):
        # The last tensor stays plain.
        return [*(distribute_tensor(t, mesh, [Shard(0)]) for t in tensors[:-1]), tensors[-1]]

    options = dict(TYPICAL[name], track_norms=True, skip_nonfinite=True, max_tensor_grad_norm=3.0)
    params = list(map(torch.nn.Parameter, cut(normal(shapes, 0))))
    optimizer, whole = CPU.optimizer(name, params, **options), typical(CPU, name, shapes, **options)
    for grads in (normal(shapes, 1), with_bad(math.inf, shapes), normal(shapes, 2)):
        for param, grad in zip(params, cut(grads), strict=True):
            param.grad = grad
        optimizer.step()
        expected = whole.step(grads).optimizer
        # One rank may ask alone, since the answers need no collective.
        if distributed.get_rank() == 2:
            assert optimizer.nonfinite_grads() == expected.nonfinite_grads()
            for key, norms in expected.tensor_norms().items():
                assert optimizer.tensor_norms()[key] == pytest.approx(norms, rel=1e-5)
    assert optimizer.skipped_steps == 1


@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Adafactor"])
def test_shards_report_whole_tensors(name):
    on_ranks(3, on_shards, name)


def test_other_rules_leave_the_reports_alone():
    run = typical(CPU, "AdamWScheduleFree", track_norms=True, skip_spikes=6.0).train([1, 2])
    norms, before = run.optimizer.tensor_norms(), contents(run.optimizer)
    run.optimizer.eval()
    assert not torch.equal(run.params[0], before["param 0"])
    assert run.optimizer.tensor_norms() == norms
    assert len(run.optimizer.state_dict()["param_groups"][0][WINDOW_KEY]) == 2
