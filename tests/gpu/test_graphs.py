"""A CUDA graph's replays equal ordinary steps, and a capture that could not is refused."""

import copy
import math
import weakref

import pytest
import torch

from fusedopt.compat import apex
from tests.gpu.features import SHAPES, assert_same_training, each_feature, run_with, write_grads
from tests.support import graphs
from tests.support.bits import assert_same_bits, assert_same_contents, contents
from tests.support.environment import python
from tests.support.runs import assert_moved, assert_same_outcome, normal, pair, typical

TYPICAL_VALUES = normal([(5, 7), (3,)], 0)


def replay_with(replay, run, grads):
    for param, grad in zip(run.params, grads, strict=True):
        param.grad.copy_(grad)
    replay()


@pytest.mark.parametrize(
    "storage", [pytest.param("fp32", marks=pytest.mark.simulate_triton), "bf16-stochastic"]
)
def test_ten_replays_equal_ten_steps(gpu, name, storage):
    options = dict(storage=storage, max_grad_norm=1.0, skip_nonfinite=True)
    graphed = typical(gpu, name, capturable=True, **options).train([1])
    eager = typical(gpu, name, **options).train([1])
    replay = graphs.capture(graphed.optimizer.step)
    assert_same_contents(graphed.optimizer, eager.optimizer, "after the capture alone")
    for step in range(10):
        grads = normal([param.shape for param in eager.params], step)
        grads[1][0] = math.inf if step == 4 else 0.5
        graphed.optimizer.param_groups[0]["lr"].fill_(0.1 / (1 + step))
        eager.optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
        replay_with(replay, graphed, grads)
        assert_same_outcome(graphed.optimizer, eager.step(grads).optimizer, f"on replay {step}")
    assert graphed.optimizer.state_dict()["param_groups"][0].get("step", 10) == 10
    assert_moved(graphed, TYPICAL_VALUES)


@each_feature
@pytest.mark.parametrize("is_transposed", [False, True], ids=["dense", "staged"])
def test_replays_and_ordinary_steps_take_turns(gpu, feature, is_transposed):
    run = write_grads(run_with(gpu, feature, capturable=True), 1)
    if is_transposed:
        run.params[0].grad = run.params[0].grad.T.contiguous().T
    with graphs.on_side_stream():
        run.optimizer.step()
    replay = graphs.capture(run.optimizer.step)
    for seed, action in enumerate([replay, run.optimizer.step, replay], 2):
        write_grads(run, seed)
        action()
    assert_same_training(run, run_with(gpu, feature).train([1, 2, 3, 4]))


@each_feature
def test_steps_in_inference_mode_leave_nothing_that_others_cannot_write(gpu, feature):
    run = write_grads(run_with(gpu, feature, capturable=True), 1)
    for mode in (torch.inference_mode, torch.no_grad):
        with torch.inference_mode():
            run.optimizer.step()
        with mode():
            replay = graphs.capture(run.optimizer.step)
        replay()
        run.optimizer.step()
    assert_same_training(run, run_with(gpu, feature).train([1] * 6))


FIRST_STEP_IN_INFERENCE_MODE = """
import torch, fusedopt
param = torch.zeros(3, device="cuda")
param.grad = torch.ones_like(param)
optimizer = fusedopt.SGD([param], lr=1.0, capturable=True, backend="triton")
with torch.inference_mode():
    optimizer.step()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    optimizer.step()
graph.replay()
print(param.tolist())
"""


@pytest.mark.gpu
def test_a_capture_after_the_processs_first_triton_step_ran_in_inference_mode():
    """That step allocates the pinned memory which the process's captures write."""
    assert python("-c", FIRST_STEP_IN_INFERENCE_MODE) == "[-2.0, -2.0, -2.0]\n"


def test_replays_with_8_bit_state(gpu):
    settings = dict(shapes=[(32, 128), (3,)], storage="bf16-stochastic-8bit", max_grad_norm=1.0)
    graphed, eager = (run.train([1]) for run in pair(gpu, "AdamW", capturable=True, **settings))
    replay = graphs.capture(graphed.optimizer.step)
    saved = copy.deepcopy(eager.optimizer.state_dict())
    for step in range(4):
        if step == 2:
            for run in (graphed, eager):
                run.optimizer.load_state_dict(saved)
        grads = normal(settings["shapes"], step)
        replay_with(replay, graphed, grads)
        assert_same_outcome(graphed.optimizer, eager.step(grads).optimizer, f"on replay {step}")
    assert_moved(graphed, normal(settings["shapes"], 0))
    assert "exp_avg_codes" in graphed.optimizer.state[graphed.params[0]]


def test_a_graph_survives_eager_steps_and_a_load(gpu, name):
    graphed, eager = (
        run.train([1]) for run in pair(gpu, name, capturable=True, skip_nonfinite=True)
    )
    replay = graphs.capture(graphed.optimizer.step)
    saved = copy.deepcopy(eager.optimizer.state_dict())
    grads = [param.grad for param in graphed.params]
    for run in (graphed, eager):
        run.optimizer.param_groups[0]["lr"].fill_(0.2)
        run.train([2]).optimizer.load_state_dict(saved)
    replay()
    assert_same_outcome(graphed.optimizer, eager.step(grads).optimizer)
    assert_moved(graphed, TYPICAL_VALUES)

    before = contents(graphed.optimizer)
    with pytest.raises(RuntimeError, match="capture again"):
        graphed.optimizer.load_state_dict(typical(gpu, name).optimizer.state_dict())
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


def test_unsafe_captures_are_refused(gpu, name):
    run = typical(gpu, name, capturable=False).train([1])
    with pytest.raises(RuntimeError, match="capturable=True"):
        graphs.capture(run.optimizer.step)

    run = typical(gpu, name, capturable=True).train([1])
    run.optimizer.param_groups[0]["lr"] = 0.1
    with pytest.raises(RuntimeError, match="would freeze it"):
        graphs.capture(run.optimizer.step)

    run.train([2]).optimizer.backend = "reference"
    with pytest.raises(RuntimeError, match="would not move on replay"):
        graphs.capture(run.optimizer.step)

    run.optimizer.state.clear()
    with pytest.raises(RuntimeError, match="take one step before capturing"):
        graphs.capture(run.optimizer.step)


@pytest.mark.gpu
def test_tritons_captured_tables_are_never_reused():
    from fusedopt.backends.triton.launcher import PinnedArena

    arena, tables = PinnedArena(), []
    for number in range(40):
        if number % 8 == 0:
            arena.reserve(10_000)
        tables.append(arena.take(10_000).fill_(number))
    assert [table.unique().tolist() for table in tables] == [[number] for number in range(40)]
    assert all(table.is_pinned() for table in tables)
    with pytest.raises(RuntimeError, match="ordinary step"):
        arena.take(10**7)


def clip_and_step(flag, grads, params, means, squares, count, lr):
    norm, _ = apex.multi_tensor_l2norm(2048, flag, [grads], True)
    apex.multi_tensor_scale(2048, flag, [grads, grads], 0.5)
    adam = 0.9, 0.99, 1e-8, count, 1, 1, 0.1, norm.double().reciprocal().float()
    apex.multi_tensor_adam_capturable(2048, flag, [grads, params, means, squares], lr, *adam)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "place", ["cuda:0", pytest.param("cuda:1", marks=pytest.mark.gpu(devices=2))]
)
def test_the_functions_on_lists_replay(place):
    def arguments(device):
        lists = [[t.abs().to(device) for t in normal(SHAPES, seed)] for seed in range(4)]
        flag, count = (torch.tensor([n], dtype=torch.int32, device=device) for n in (0, 1))
        return flag, *lists, count, torch.tensor(0.1, device=device)

    graphed, eager = arguments(place), arguments("cpu")
    with graphs.no_waiting():
        clip_and_step(*graphed)
    graphs.capture(lambda: clip_and_step(*graphed), place)()
    for _ in range(2):
        clip_and_step(*eager)
    for own, expected in zip(graphed[1:5], eager[1:5], strict=True):
        assert_same_bits(
            torch.cat([t.flatten() for t in own]), torch.cat([t.flatten() for t in expected])
        )
