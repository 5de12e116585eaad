"""Parameters on another GPU than the current one, on several devices, and on the move."""

import copy
import io
import math
import pickle

import pytest
import torch

from tests.gpu.features import (
    SHAPES,
    assert_same_training,
    each_feature,
    each_portable_feature,
    run_with,
    write_grads,
)
from tests.support import graphs
from tests.support.cases import typical_options
from tests.support.runs import (
    Run,
    assert_moved,
    assert_same_outcome,
    normal,
    resume,
    saved,
    typical,
)
from tests.support.targets import CPU, GPU_CUDA, REFERENCE, Target, optimizer_class

pytestmark = pytest.mark.gpu
two_gpus = pytest.mark.gpu(devices=2)

#: It starts on the CPU, and takes the usual back end wherever its parameters go.
ANYWHERE = Target("anywhere", "auto")
SECOND_GPU = Target("second-gpu", "cuda", "cuda:1")


def move(run, places):
    for param, place in zip(run.params, places, strict=True):
        param.data, param.grad = param.data.to(place), None
    return run


@pytest.mark.parametrize(
    "places",
    [
        ("cpu", "cuda:0"),
        pytest.param(("cuda:1", "cuda:1"), marks=two_gpus),
        pytest.param(("cuda:0", "cuda:1"), marks=[two_gpus, pytest.mark.simulate_triton]),
    ],
    ids="+".join,
)
def test_parameters_on_other_devices(gpu, name, places):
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


@two_gpus
@each_feature
def test_a_graph_on_the_second_gpu(feature):
    run = run_with(SECOND_GPU, feature, capturable=True).train([1, 2])
    replay = graphs.capture(run.optimizer.step, "cuda:1")
    write_grads(run, 3)
    replay()
    assert_same_training(run, run_with(GPU_CUDA, feature).train([1, 2, 3]))
    assert torch.cuda.current_device() == 0


@each_portable_feature
@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize(
    "places",
    [
        ("cuda:0", "cpu", "cuda:0"),
        pytest.param(("cpu", "cuda:1", "cuda:0"), marks=two_gpus),
    ],
    ids="+".join,
)
def test_several_devices_clip_and_skip_as_one(feature, places, capturable):
    run = move(run_with(ANYWHERE, feature, capturable=capturable), places)
    twin = run_with(CPU, feature)
    for each in (run, twin):
        for seed in range(12):
            write_grads(each, seed)
            if seed == 4 and (each.optimizer.skip_nonfinite or each.optimizer.skip_spikes):
                each.params[1].grad[0, 0] = math.inf
            each.optimizer.step()
    assert_same_training(run, twin)


@each_portable_feature
@pytest.mark.parametrize("capturable", [False, True])
def test_a_model_that_moves_between_steps(feature, capturable):
    run, twin = run_with(ANYWHERE, feature, capturable=capturable), run_with(CPU, feature)
    last_gpu = f"cuda:{torch.cuda.device_count() - 1}"
    for seed, place in enumerate(["cuda:0", "cpu", last_gpu, "cuda:0", "cpu"], 1):
        write_grads(move(run, [place] * len(SHAPES)), seed).optimizer.step()
        assert_same_training(run, twin.train([seed]), f"on {place}")


@each_portable_feature
@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize(
    ("target", "map_location"),
    [
        (GPU_CUDA, "cpu"),
        (CPU, None),
        pytest.param(SECOND_GPU, None, marks=two_gpus),
        pytest.param(GPU_CUDA, "cuda:1", marks=two_gpus),
    ],
    ids=["through-cpu", "to-cpu", "to-second-gpu", "through-second-gpu"],
)
def test_a_checkpoint_crosses_devices(feature, target, map_location, capturable):
    run = run_with(GPU_CUDA, feature, capturable=capturable).train([1, 2])
    torch.save(saved(run), file := io.BytesIO())
    checkpoint = torch.load(io.BytesIO(file.getvalue()), map_location)
    resumed = resume(run_with(target, feature, capturable=capturable), checkpoint)
    assert_same_training(resumed.train([3]), run.train([3]))


@each_feature
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_steps_as_the_original(feature, copied):
    """After ten steps the optimizer's history holds an event, which cannot be copied."""
    run, twin = run_with(GPU_CUDA, feature).train(range(11)), run_with(GPU_CUDA, feature)
    twin.optimizer = copied(run.optimizer)
    twin.params = twin.optimizer.param_groups[0]["params"]
    assert_same_training(twin.train([11]), run.train([11]))


@pytest.mark.parametrize(
    "places",
    [("cuda:0", "cpu", "cuda:0"), pytest.param(("cuda:0", "cuda:1", "cpu"), marks=two_gpus)],
    ids="+".join,
)
def test_onebit_adam_on_several_devices(places):
    assert_onebit_adam_as_on_the_cpu(places, seeds=[1, 2, 3])


def assert_onebit_adam_as_on_the_cpu(places, seeds):
    values = normal(SHAPES, 0)
    run, twin = (Run(target, "OnebitAdam", values, freeze_step=1) for target in (ANYWHERE, CPU))
    move(run, places)
    for seed in seeds:
        write_grads(run, seed).optimizer.step()
    assert_same_outcome(run.optimizer, twin.train(seeds).optimizer)
    assert_moved(run, values)
    for param in run.params:
        assert {value.device for value in run.optimizer.state[param].values()} == {param.device}
