"""Streams, devices and CUDA graphs: on a GPU where there is one, and as far as the shim reaches."""

import contextlib
import copy
import importlib.util
import math
import weakref

import pytest
import torch

from fusedopt.backends import devices, selection
from tests.support import graphs, shim
from tests.support.bits import assert_same_contents, contents
from tests.support.cases import typical_options
from tests.support.environment import require
from tests.support.runs import assert_same_outcome, normal, pair, typical
from tests.support.targets import REFERENCE, optimizer_class

# An expected refusal ends a capture with nothing in it.
pytestmark = pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")


@pytest.fixture
def on_device(streamed, monkeypatch):
    if streamed.device == "cpu":
        graphs.treat_cpu_as_gpu(monkeypatch)
    return streamed


def test_each_step_takes_the_current_stream(shimmed, name, monkeypatch):
    run = typical(shimmed, name, max_grad_norm=1.0)
    for stream in (0x7F00_0000_1234, 0):
        monkeypatch.setattr(devices, "current_stream", lambda device, stream=stream: stream)
        run.train([1])
        assert shim.load().controls.stream == stream


def test_launches_name_their_device_and_are_all_guarded(shimmed, name, monkeypatch):
    controls, guarded = shim.load().controls, []
    run = typical(shimmed, name, max_grad_norm=1.0)

    @contextlib.contextmanager
    def guard(device):
        before = controls.launches
        yield
        guarded.append(controls.launches - before)

    backend, gpu = selection.select("shim", torch.device("cpu")), torch.device("cuda", 3)

    def run_as_on_another_gpu(launches, device, step):
        step.buffers[gpu] = step.buffers[device]
        type(backend).run(backend, launches, gpu, step)

    monkeypatch.setattr(devices, "guard", guard)
    monkeypatch.setattr(devices, "current_stream", lambda device: 100 + (device.index or 0))
    monkeypatch.setattr(backend, "run", run_as_on_another_gpu)
    before = controls.launches
    run.train([2])
    assert (controls.device, controls.stream) == (3, 103)
    assert sum(guarded) == controls.launches - before


def test_the_device_is_set_only_when_it_differs(shimmed):
    """Setting it would take the thread out of a green context."""
    controls, run = shim.load().controls, typical(shimmed, "Lamb").train([1])
    device, before = controls.current_device, controls.device_changes
    run.train([2])
    assert controls.device_changes == before
    controls.current_device = device + 1
    run.train([3])
    assert (controls.current_device, controls.device_changes) == (device, before + 1)


def test_a_launch_that_fails_leaves_the_optimizer_damaged(shimmed):
    controls, run = shim.load().controls, typical(shimmed, "Lamb").train([1])
    controls.error = 701
    try:
        with pytest.raises(RuntimeError, match="CUDA"):
            run.train([2])
    finally:
        controls.error = 0
    with pytest.raises(RuntimeError, match="damaged"):
        run.optimizer.state_dict()


def test_a_step_never_waits_for_the_device(on_device, name):
    def scalar(value):
        return torch.tensor(value, device=on_device.device)

    options = dict(max_grad_norm=1.0, skip_nonfinite=True, lr=scalar(0.01))
    # Another optimizer loads the kernels, so that this one's first step is covered too.
    warm, run = pair(on_device, name, storage="bf16-master", **options)
    for each in (warm, run):
        each.optimizer.grad_scale, each.optimizer.found_inf = scalar(4.0), scalar(0.0)
    for param, twin in zip(run.params, warm.train([1]).params, strict=True):
        param.grad = twin.grad
    with graphs.no_waiting(on_device):
        run.optimizer.step()
        run.optimizer.step()
        norm, skipped = run.optimizer.grad_norm, run.optimizer.step_skipped
    assert (norm.shape, skipped.shape, norm.device.type) == ((), (), on_device.device)
    assert_same_outcome(run.optimizer, warm.train([1]).optimizer)


def replay_with(replay, run, grads):
    for param, grad in zip(run.params, grads, strict=True):
        param.grad.copy_(grad)
    replay()


@pytest.mark.parametrize("storage", ["fp32", "bf16-stochastic"])
def test_ten_replays_equal_ten_steps(on_device, name, storage):
    options = dict(storage=storage, max_grad_norm=1.0, skip_nonfinite=True)
    graphed = typical(on_device, name, capturable=True, **options).train([1])
    eager = typical(on_device, name, **options).train([1])
    replay = graphs.capture(on_device, graphed.optimizer.step)
    assert_same_contents(graphed.optimizer, eager.optimizer, "after the capture alone")
    for step in range(10):
        grads = normal([param.shape for param in eager.params], step)
        grads[1][0] = math.inf if step == 4 else 0.5
        graphed.optimizer.param_groups[0]["lr"].fill_(0.1 / (1 + step))
        eager.optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
        replay_with(replay, graphed, grads)
        assert_same_outcome(graphed.optimizer, eager.step(grads).optimizer, f"on replay {step}")
    assert graphed.optimizer.state_dict()["param_groups"][0].get("step", 10) == 10


def test_replays_with_8_bit_state(on_device):
    settings = dict(shapes=[(32, 128), (3,)], storage="bf16-stochastic-8bit", max_grad_norm=1.0)
    graphed, eager = (
        run.train([1]) for run in pair(on_device, "AdamW", capturable=True, **settings)
    )
    replay = graphs.capture(on_device, graphed.optimizer.step)
    saved = copy.deepcopy(eager.optimizer.state_dict())
    for step in range(4):
        if step == 2:
            for run in (graphed, eager):
                run.optimizer.load_state_dict(saved)
        grads = normal(settings["shapes"], step)
        replay_with(replay, graphed, grads)
        assert_same_outcome(graphed.optimizer, eager.step(grads).optimizer, f"on replay {step}")
    assert "exp_avg_codes" in graphed.optimizer.state[graphed.params[0]]


def test_a_graph_survives_eager_steps_and_a_load(on_device, name):
    graphed, eager = (
        run.train([1]) for run in pair(on_device, name, capturable=True, skip_nonfinite=True)
    )
    replay = graphs.capture(on_device, graphed.optimizer.step)
    saved = copy.deepcopy(eager.optimizer.state_dict())
    grads = [param.grad for param in graphed.params]
    for run in (graphed, eager):
        run.optimizer.param_groups[0]["lr"].fill_(0.2)
        run.train([2]).optimizer.load_state_dict(saved)
    replay()
    assert_same_outcome(graphed.optimizer, eager.step(grads).optimizer)

    before = contents(graphed.optimizer)
    with pytest.raises(RuntimeError, match="capture again"):
        graphed.optimizer.load_state_dict(typical(on_device, name).optimizer.state_dict())
    saved["param_groups"][0]["maximize"] = True
    with pytest.raises(RuntimeError, match="frozen maximize"):
        graphed.optimizer.load_state_dict(saved)
    assert_same_contents(graphed.optimizer, before)

    captured_lr = weakref.ref(graphed.optimizer.param_groups[0]["lr"])
    graphed.optimizer.param_groups[0]["lr"] = 0.3
    with pytest.warns(UserWarning, match="replays will not follow"):
        graphed.train([3])
    assert captured_lr() is not None


def test_capturable_never_overwrites_an_lr_that_the_user_holds(backend):
    runs = [typical(backend, "AdamW", capturable=capturable) for capturable in (True, False)]
    for run in runs:
        group = run.optimizer.param_groups[0]
        base = group["lr"]
        for step in range(3):
            group["lr"] = step * base / 2 if step else 0.0
            run.train([step])
    assert_same_contents(runs[0].optimizer, runs[1].optimizer)


def test_unsafe_captures_are_refused(on_device, name):
    run = typical(on_device, name, capturable=False).train([1])
    with pytest.raises(RuntimeError, match="capturable=True"):
        graphs.capture(on_device, run.optimizer.step)

    run = typical(on_device, name, capturable=True).train([1])
    run.optimizer.param_groups[0]["lr"] = 0.1
    with pytest.raises(RuntimeError, match="would freeze it"):
        graphs.capture(on_device, run.optimizer.step)

    run.train([2]).optimizer.backend = "reference"
    with pytest.raises(RuntimeError, match="would not move on replay"):
        graphs.capture(on_device, run.optimizer.step)

    run.optimizer.state.clear()
    with pytest.raises(RuntimeError, match="take one step before capturing"):
        graphs.capture(on_device, run.optimizer.step)


def test_tritons_captured_tables_are_never_reused(monkeypatch):
    require(importlib.util.find_spec("triton"), "triton is not installed")
    from fusedopt.backends.triton import launcher

    monkeypatch.setattr(launcher, "pinned_words", lambda n: torch.zeros(n, dtype=torch.int64))
    arena, tables = launcher.PinnedArena(), []
    for number in range(40):
        if number % 8 == 0:
            arena.reserve(10_000)
        tables.append(arena.take(10_000).fill_(number))
    assert [table.unique().tolist() for table in tables] == [[number] for number in range(40)]
    with pytest.raises(RuntimeError, match="ordinary step"):
        arena.take(10**7)


def test_a_side_stream(gpu, name):
    run, expected = typical(gpu, name).train([1]), typical(REFERENCE, name).train([1, 2])
    grads = [param.grad.cuda() for param in expected.params]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # On any other stream, the step would run before its gradients arrive.
        torch.cuda._sleep(200_000_000)
        for param, grad in zip(run.params, grads, strict=True):
            param.grad.copy_(grad)
        run.optimizer.step()
    torch.cuda.synchronize()
    assert_same_contents(run.optimizer, expected.optimizer)


@pytest.mark.parametrize("places", [("cpu", "cuda:0"), ("cuda:1", "cuda:1"), ("cuda:0", "cuda:1")])
def test_parameters_on_other_devices(gpu, name, places):
    if "cuda:1" in places and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    expected = typical(REFERENCE, name, max_grad_norm=1.0)
    params = [
        p.detach().to(place, copy=True) for p, place in zip(expected.params, places, strict=True)
    ]
    backend = "auto" if "cpu" in places else gpu.backend
    optimizer = optimizer_class(name)(
        params, backend=backend, **typical_options(name, max_grad_norm=1.0)
    )
    for seed in (1, 2):
        for param, twin in zip(params, expected.train([seed]).params, strict=True):
            param.grad = twin.grad.to(param.device)
        optimizer.step()
    assert torch.cuda.current_device() == 0
    assert_same_outcome(optimizer, expected.optimizer)
