"""Properties of the engines, beside their bits: threads, launches and memory."""

from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from fusedopt.backends import selection
from fusedopt.plan.tiles import CHUNK
from tests.support import shim
from tests.support.bits import assert_same_contents
from tests.support.runs import Run, normal, typical
from tests.support.targets import CPU, INTERPRETER, REFERENCE

MANY_CHUNKS = [(70 * CHUNK + 3,), (5,), (9 * CHUNK,)]


@pytest.fixture
def _restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("_restore_threads")
def test_any_number_of_threads_gives_the_same_bits(name):
    def trained(target):
        run = typical(target, name, MANY_CHUNKS, "bf16-stochastic", max_grad_norm=1.0)
        return run.train([1, 2]).optimizer

    expected = trained(REFERENCE)
    for threads in (1, 2, 7):
        torch.set_num_threads(threads)
        assert_same_contents(trained(CPU), expected, f"on {threads} threads")


@pytest.mark.usefixtures("_restore_threads")
def test_the_cpu_engine_follows_torchs_thread_count():
    tasks = Path("/proc/self/task")
    if not tasks.exists():
        pytest.skip("counts threads in /proc")
    torch.set_num_threads(1)
    run = typical(CPU, "AdamW", MANY_CHUNKS).train([1])
    before = len(list(tasks.iterdir()))
    torch.set_num_threads(before + 20)
    idle = len(list(tasks.iterdir()))
    run.optimizer.step()
    assert len(list(tasks.iterdir())) >= idle + 20


def test_flushing_denormals_elsewhere_changes_nothing():
    runs = [Run(target, "AdamW", [torch.full((9,), 1e-40)]) for target in (CPU, REFERENCE)]
    runs[1].step([torch.full((9,), 1e-41)])
    runs[0].params[0].grad = runs[1].params[0].grad
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush denormals")
    try:
        runs[0].optimizer.step()
        assert torch.tensor(1e-30) * 1e-10 == 0, "the caller's mode was not restored"
    finally:
        torch.set_flush_denormal(False)
    assert_same_contents(runs[0].optimizer, runs[1].optimizer)


FEW, LARGE, MANY = [(1,)] * 3, [(3 * CHUNK + 1,), (CHUNK,), (7,)], [(2,)] * 30
#: Name, options, kernels in a step. CUDA has one more, which uploads the tables.
LAUNCHES = [("AdamW", {}, 2), ("AdamW", {"max_grad_norm": 1.0}, 6), ("Lamb", {}, 5)]


@pytest.mark.parametrize(("name", "options", "expected"), LAUNCHES)
@pytest.mark.parametrize("shapes", [FEW, LARGE, MANY], ids=["few", "large", "many"])
def test_cuda_launches_do_not_follow_the_tensors(shimmed, shapes, name, options, expected):
    run = typical(shimmed, name, shapes, **options)
    assert launches_of(lambda: run.train([1])) == expected + 1
    assert launches_of(run.optimizer.step) == expected + 1


def launches_of(action):
    before = shim.controls().launches
    action()
    return shim.controls().launches - before


@pytest.mark.parametrize(("tensors", "uploads"), [(300, 1), (700, 3)])
def test_cuda_uploads_large_tables_in_pieces(shimmed, tensors, uploads):
    run, expected = (typical(t, "AdamW", [(2,)] * tensors).train([1]) for t in (shimmed, CPU))
    for each in (run, expected):
        each.optimizer.param_groups[0]["lr"] = 0.5
    old_grads = [param.grad for param in run.params]
    assert launches_of(lambda: run.train([2])) == 2 + uploads
    assert not {grad.data_ptr() for grad in old_grads} & {p.grad.data_ptr() for p in run.params}
    assert_same_contents(run.optimizer, expected.train([2]).optimizer)


def test_the_context_is_set_only_when_its_device_differs(shimmed):
    """Setting it would take the thread out of a green context."""
    controls, run = shim.controls(), typical(shimmed, "Lamb").train([1])
    device, before = controls.current_device, controls.context_changes
    run.train([2])
    assert controls.context_changes == before
    controls.current_device = device + 1
    run.train([3])
    assert (controls.current_device, controls.context_changes) == (device, before + 1)


def test_a_launch_that_fails_leaves_the_optimizer_damaged(shimmed):
    controls, run = shim.controls(), typical(shimmed, "Lamb").train([1])
    controls.error = 701
    try:
        with pytest.raises(RuntimeError, match="CUDA"):
            run.train([2])
    finally:
        controls.error = 0
    with pytest.raises(RuntimeError, match="damaged"):
        run.optimizer.state_dict()


@pytest.mark.parametrize(("name", "options", "expected"), LAUNCHES)
@pytest.mark.parametrize("shapes", [FEW, LARGE, MANY], ids=["few", "large", "many"])
def test_triton_launches_do_not_follow_the_tensors(monkeypatch, shapes, name, options, expected):
    run = typical(INTERPRETER.activate(monkeypatch), name, shapes, **options)
    selection.select("triton", torch.device("cpu"))  # loading it makes a trial launch
    launches = []
    monkeypatch.setattr(
        "fusedopt.backends.triton.launcher.launcher",
        lambda kernel, *_, **constants: lambda *arguments: launches.append(kernel),
    )
    run.train([1])
    assert len(launches) == expected


def bytes_allocated(action):
    with profile(
        activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as profiler:
        action()
    return sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events())


@pytest.mark.parametrize("storage", ["fp32", "bf16-master", "bf16-stochastic"])
def test_a_step_allocates_nothing_of_parameter_size(name, storage):
    run = typical(CPU, name, MANY_CHUNKS, storage, max_grad_norm=1.0).train([1])
    size = sum(param.nbytes for param in run.params)
    assert bytes_allocated(run.params[0].clone) > size / 2, "the profiler sees nothing"
    assert bytes_allocated(run.optimizer.step) < size / 400


def test_state_is_lazy_and_comes_all_at_once():
    run = Run(CPU, "Lamb", normal([3, 4], 0), "bf16-master")
    assert not run.optimizer.state
    run.step([torch.ones(3), None])
    assert list(run.optimizer.state) == [run.params[0]]
    assert {key: value.dtype for key, value in run.optimizer.state[run.params[0]].items()} == {
        **dict.fromkeys(["step", "weight_norm", "adam_norm", "trust_ratio"], torch.float64),
        **dict.fromkeys(["exp_avg", "exp_avg_sq", "master_param"], torch.float32),
    }
