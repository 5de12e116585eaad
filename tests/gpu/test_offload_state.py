"""`offload_state=True` changes no bit, and leaves only the ring on the GPU."""

import copy
import gc
import itertools
import math
import pickle
import signal
from unittest import mock

import pytest
import torch

import fusedopt
from fusedopt.compat import bitsandbytes
from fusedopt.compat.bitsandbytes import paging
from fusedopt.state.offload import memory, ring
from tests.gpu.features import FEATURES, GUARDED, each_feature
from tests.support import graphs
from tests.support.bits import assert_same_bits, assert_same_contents, contents
from tests.support.cases import BF16, EIGHT_BIT, EIGHT_BIT_STORAGE, STORAGE, TILED
from tests.support.offload import LARGEST_WHOLE, small_ring
from tests.support.runs import (
    Run,
    assert_moved,
    assert_same_outcome,
    normal,
    resume,
    saved,
    set_grad,
    typical,
)
from tests.support.targets import GPU_CUDA, Target

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("_small_ring")]

#: The first two are cut, in chunks and in bands of tiles, and have long and short blocks. The next
#: ones share windows, and the last but one is walked in slabs.
SHAPES = [(130, 288), (2, 70, 264), (64, 64), *[(9, 40)] * 8, (3,), (130, 2, 3, 3), (0,)]


@pytest.fixture
def _small_ring():
    # An earlier test's garbage would hold a larger ring, and freeing its state would wait.
    gc.collect()
    with small_ring():
        yield


def queue_steps(run, seeds, spoiled=()):
    """After a first step, which creates the state, nothing waits for the device."""
    shapes = [param.shape for param in run.params]
    every = [[g.to("cuda", run.grad_dtype) for g in normal(shapes, seed)] for seed in seeds]
    for number in spoiled:
        every[number][0].fill_(math.inf)
    for number, grads in enumerate(every):
        for param, grad in zip(run.params, grads, strict=True):
            set_grad(param, grad)
        if number == 0 or run.target.backend == "reference":
            run.optimizer.step()
            continue
        with graphs.no_waiting():
            run.optimizer.step()
    return run


def on_host(run):
    """The keys of the first parameter's state that are in the host's memory."""
    return {key for key, value in run.optimizer.state[run.params[0]].items() if value.is_cpu}


def assert_offload_changes_nothing(target, name, shapes=SHAPES, spoiled=(), **options):
    runs = [typical(target, name, shapes, offload_state=on, **options) for on in (True, False)]
    for run in runs:
        queue_steps(run, range(1, 5), spoiled)
    assert_same_outcome(*(run.optimizer for run in runs))
    assert_moved(runs[0], normal(shapes, 0))
    state = runs[0].optimizer.state[runs[0].params[0]]
    assert on_host(runs[0]) >= {key for key, value in state.items() if value.shape == shapes[0]}
    assert not on_host(runs[1])
    return runs[0]


def test_every_rule(gpu, name):
    shapes = [shape for shape in SHAPES if len(shape) != 3] if "Muon" in name else SHAPES
    assert_offload_changes_nothing(gpu, name, shapes, [2], storage="bf16-master", **GUARDED)


@pytest.mark.parametrize("storage", [*STORAGE, *EIGHT_BIT_STORAGE])
def test_every_storage(gpu, storage):
    assert on_host(assert_offload_changes_nothing(gpu, "AdamW", storage=storage))


@each_feature
def test_every_feature(gpu, feature):
    name, options = FEATURES[feature]
    shapes = [shape for shape in SHAPES if len(shape) != 3] if "Muon" in name else SHAPES
    assert_offload_changes_nothing(gpu, name, shapes, **options)


@pytest.mark.parametrize("kind", ["Lamb", *sorted(set(TILED) & set(EIGHT_BIT))[:2]])
def test_8_bit_state_in_several_passes(gpu, kind):
    assert_offload_changes_nothing(gpu, kind, storage="bf16-master-8bit", track_norms=True)


@pytest.mark.simulate_triton
@pytest.mark.parametrize("kind", ["Lamb", "AdamP"])
def test_pieces_on_each_back_end(gpu, kind):
    assert_offload_changes_nothing(gpu, kind, [(66, 128), (3,)], storage="bf16-master")


@pytest.mark.parametrize("storage", ["bf16-split-8bit", "bf16-master"])
def test_the_reference(storage):
    assert_offload_changes_nothing(
        Target("on-gpu", "reference", "cuda"), "Lamb", SHAPES[1:4], storage=storage
    )


def test_the_reference_waits_for_the_kernels_state():
    runs = [typical(GPU_CUDA, "AdamW", SHAPES[2:4], offload_state=on) for on in (True, False)]
    for run in runs:
        queue_steps(run, [1, 2]).optimizer.backend = "reference"
        run.optimizer.step()
    assert_same_contents(*(run.optimizer for run in runs))


def test_one_window_waits_for_its_own_last_download():
    runs = [typical(GPU_CUDA, "AdamW", [(5, 7), (3,)], offload_state=on) for on in (True, False)]
    grads = [grad.cuda() for grad in normal([(5, 7), (3,)], 1)]
    for run in runs:
        for step in range(8):
            # Each change of the gradients that there are makes a new plan, with the next buffer.
            run.params[0].grad, run.params[1].grad = grads[0], grads[1] if step % 2 else None
            run.optimizer.step()
    assert_same_contents(*(run.optimizer for run in runs))


def test_two_visits_to_the_same_buffer_take_turns():
    own = ring.ring_of(device := torch.device("cuda", 0))
    rows, hosts = (
        own.reserve(512).rows,
        [memory.empty([512], [1], torch.uint8, device) for _ in range(2)],
    )
    for value, host in enumerate(hosts):
        move = ring.Move(host.fill_(value), 0, 512, 0)
        own.visit(rows, 0, [move], lambda: rows[0].add_(1), [move])
    own._up.synchronize()
    ring.finish_copies()
    assert [host.unique().tolist() for host in hosts] == [[1], [2]]


def test_a_visit_waits_for_those_that_the_ring_has_forgotten():
    own, host = (
        ring.ring_of(torch.device("cuda", 0)),
        memory.empty([512], [1], torch.uint8, torch.device("cuda", 0)),
    )
    rows, move = own.reserve(512).rows, ring.Move(host.zero_(), 0, 512, 0)
    own.visit(rows, 0, [move], lambda: rows[0].add_(1), [move])
    for _ in range(ring.BUFFERS):
        own.visit(rows, 1, [], lambda: None, [])
    own.visit(rows, 2, [move], lambda: rows[2].add_(1), [move])
    ring.finish_copies()
    assert host.tolist() == [2] * 512


def test_a_new_ring_waits_for_the_last_use_of_its_memory():
    torch.cuda.empty_cache()
    own = ring.ring_of(device := torch.device("cuda", 0))
    move = ring.Move(memory.empty([512], [1], torch.uint8, device).fill_(7), 0, 512, 0)
    earlier = torch.ones(ring.BUFFERS, 512, dtype=torch.uint8, device=device)
    torch.cuda.synchronize()
    read = earlier.clone()
    del earlier
    own.visit(own.reserve(512).rows, 0, [move], lambda: None, [])
    own._up.synchronize()
    assert read.all() and read.max() == 1  # noqa: PT018


def test_a_freed_ring_keeps_its_memory_until_its_last_download():
    torch.cuda.empty_cache()
    own = ring.ring_of(device := torch.device("cuda", 0))
    move = ring.Move(memory.empty([512], [1], torch.uint8, device).zero_(), 0, 512, 0)
    rows = own.reserve(512).rows
    own.visit(rows, 0, [], rows.zero_, [move])
    del rows
    later = torch.ones(ring.BUFFERS, 512, dtype=torch.uint8, device=device)
    assert later.all()
    ring.finish_copies()
    assert not move.host.any()


def test_a_buffer_is_not_reused_before_a_failed_visit_has_ended():
    own = ring.ring_of(device := torch.device("cuda", 0))
    rows, host = own.reserve(512).rows, memory.empty([512], [1], torch.uint8, device)
    move = ring.Move(host.fill_(7), 0, 512, 0)

    def fail():
        rows.zero_()
        raise RuntimeError("a launch was refused")

    with pytest.raises(RuntimeError, match="refused"):
        own.visit(rows, 0, [], fail, [])
    own.visit(rows, 0, [move], lambda: None, [move])
    own._up.synchronize()
    ring.finish_copies()
    assert host.all()


def test_state_is_not_freed_while_it_is_being_copied(monkeypatch):
    runtime, copying = torch.cuda.cudart(), []
    unpin = runtime.cudaHostUnregister
    monkeypatch.setattr(
        runtime,
        "cudaHostUnregister",
        lambda address: (copying.append(bool(ring.unfinished)), unpin(address)),
    )
    queue_steps(typical(GPU_CUDA, "AdamW", offload_state=True), [1, 2])
    gc.collect()
    assert copying == [False] * 4


def test_each_group_chooses_and_may_change_in_mid_run():
    def groups(params):
        return [{"params": params[:1], "offload_state": True}, {"params": params[1:]}]

    options = dict(storage="bf16-master-8bit", max_grad_norm=1.0)
    run, twin = (
        typical(GPU_CUDA, "AdamW", SHAPES, groups=groups, **options),
        typical(GPU_CUDA, "AdamW", SHAPES, **options),
    )
    for seed, is_on in ((1, True), (4, False), (7, True)):
        run.optimizer.param_groups[0]["offload_state"] = is_on
        queue_steps(run, [seed, seed + 1, seed + 2])
        assert bool(run.optimizer.step_plan.batches[0].key.offloaded) == is_on
    assert run.optimizer.state[run.params[1]]["master_param"].is_cuda
    assert_same_outcome(run.optimizer, queue_steps(twin, range(1, 10)).optimizer)


def test_a_conversion_waits_for_the_state():
    runs = [typical(GPU_CUDA, "AdamW", SHAPES, offload_state=on) for on in (True, False)]
    for run in runs:
        queue_steps(run, [1, 2]).optimizer.state_dtype = BF16
        run.optimizer.step()
    assert_same_contents(*(run.optimizer for run in runs))


def test_another_rule_of_the_class_finds_the_masters_up_to_date():
    runs = [
        typical(GPU_CUDA, "AdamWScheduleFree", SHAPES, "bf16-master", offload_state=on)
        for on in (True, False)
    ]
    for run in runs:
        queue_steps(run, [1, 2, 3]).optimizer.eval()
    assert_same_contents(*(run.optimizer for run in runs))


def test_channels_last_and_complex_parameters():
    def trained(is_on):
        weight, other = normal([(16, 32, 3, 3), (9000, 2)], 0)
        params = [
            weight.to("cuda", BF16, memory_format=torch.channels_last),
            torch.view_as_complex(other).cuda(),
        ]
        optimizer = fusedopt.AdamW(params, state_dtype="8bit", offload_state=is_on)
        for _ in range(3):
            for param in params:
                param.grad = param * 2
            optimizer.step()
        return optimizer

    assert_same_contents(trained(True), trained(False))


@pytest.mark.gpu(devices=2)
def test_parameters_on_two_gpus_and_the_cpu():
    def trained(is_on):
        places = ["cuda:0", "cuda:1", "cpu"]
        params = [v.to(place) for v, place in zip(normal(SHAPES[:3], 0), places, strict=True)]
        optimizer = fusedopt.Lamb(params, max_grad_norm=1.0, offload_state=is_on)
        for _ in range(3):
            for param in params:
                param.grad = param * 2
            optimizer.step()
        return optimizer

    assert_same_contents(trained(True), trained(False))


@pytest.mark.parametrize("storage", ["bf16-split-8bit", "bf16-master"])
@pytest.mark.parametrize("is_saved_offloaded", [True, False])
def test_checkpoints_move_both_ways(storage, is_saved_offloaded):
    first, second = (
        typical(GPU_CUDA, "AdamW", SHAPES, storage, offload_state=on)
        for on in (is_saved_offloaded, not is_saved_offloaded)
    )
    resume(queue_steps(second, [8, 9]), saved(queue_steps(first, [1, 2])))
    assert bool(on_host(second)) != is_saved_offloaded
    assert (
        first.optimizer.state_dict()["param_groups"]
        == second.optimizer.state_dict()["param_groups"]
    )
    assert_same_contents(*(queue_steps(run, [3, 4]).optimizer for run in (first, second)))


def test_a_load_waits_for_the_state_that_it_overwrites():
    run = queue_steps(typical(GPU_CUDA, "AdamW", SHAPES, offload_state=True), [1])
    checkpoint, expected = saved(run), contents(run.optimizer)
    resume(queue_steps(run, [2, 3]), checkpoint)
    assert_same_contents(run.optimizer, expected)


@pytest.mark.parametrize(
    "read",
    [
        lambda optimizer, param: optimizer.state[param]["exp_avg"].clone(),
        lambda optimizer, param: optimizer.state_value(param, "exp_avg"),
        lambda optimizer, param: optimizer.state_dict()["state"][0]["exp_avg"].clone(),
        lambda optimizer, param: next(iter(copy.deepcopy(optimizer).state.values()))["exp_avg"],
        lambda optimizer, param: optimizer.master_param(param),
    ],
    ids=["state", "state_value", "state_dict", "deepcopy", "master_param"],
)
def test_the_host_never_reads_state_that_is_on_its_way(read):
    runs = [
        typical(GPU_CUDA, "AdamW", SHAPES[2:4], "bf16-master", offload_state=on)
        for on in (True, False)
    ]
    assert_same_bits(*(read(queue_steps(run, [1, 2]).optimizer, run.params[0]) for run in runs))


def test_the_optimizers_own_work_waits_for_a_master():
    """That holds the lock, under which reading `optimizer.state` does not wait."""
    masters = []
    for is_on in (True, False):
        run = typical(GPU_CUDA, "AdamW", SHAPES[2:4], "bf16-master", offload_state=is_on)
        with queue_steps(run, [1, 2]).optimizer._runner.guard.lock:
            masters.append(run.optimizer.master_param(run.params[0]))
    assert_same_bits(*masters)


def test_a_pickle_goes_on_offloaded():
    run = queue_steps(typical(GPU_CUDA, "AdamW", SHAPES[:3], offload_state=True), [1, 2])
    twin = pickle.loads(pickle.dumps(run.optimizer))
    for own, param in zip(twin.param_groups[0]["params"], run.params, strict=True):
        own.grad = param.grad
    for optimizer in (run.optimizer, twin):
        optimizer.step()
    assert_same_contents(twin, run.optimizer)
    assert all(state["exp_avg"].is_pinned() for state in twin.state.values())


LARGE = [(256, 512), *[(64, 128)] * 24]


def peak_of(action):
    """The most bytes that `action` adds to the GPU's memory."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    action()
    return torch.cuda.max_memory_allocated() - before


def test_the_gpu_holds_only_the_ring_and_the_host_only_the_state():
    run, resumed = (
        Run(GPU_CUDA, "AdamW", normal(LARGE, 0), "bf16-master-8bit", offload_state=True)
        for _ in range(2)
    )
    for param in run.params:
        param.grad = torch.ones_like(param)

    def train_save_and_load():
        run.optimizer.step()
        resumed.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))

    # Each tensor also has a step count and a few rows in the tables.
    assert peak_of(train_save_and_load) < ring.BUFFERS * (2 * LARGEST_WHOLE) + 3000 * len(LARGE)
    assert run.optimizer.state_bytes() > 10 * ring.BUFFERS * 2 * LARGEST_WHOLE
    held = [v for state in run.optimizer.state.values() for v in state.values() if v.ndim]
    assert all(v.is_pinned() and v.untyped_storage().nbytes() == v.nbytes for v in held)


@pytest.mark.parametrize(("kind", "shapes"), [("AdamW", LARGE), ("Lamb", LARGE[1:])])
def test_each_byte_crosses_once_in_each_direction(kind, shapes):
    run = Run(GPU_CUDA, kind, normal(shapes, 0), "fp32-8bit", offload_state=True, **GUARDED)
    queue_steps(run, [1])
    with mock.patch.object(ring.Ring, "visit", autospec=True, side_effect=ring.Ring.visit) as visit:
        run.optimizer.step()
    moved = [sum(move.size for call in visit.mock_calls for move in call.args[i]) for i in (3, 5)]
    held = (v for state in run.optimizer.state.values() for v in state.values() if v.ndim)
    assert moved == [sum(value.nbytes for value in held)] * 2


def test_too_little_host_memory_is_refused_before_anything_is_written(monkeypatch):
    run = typical(GPU_CUDA, "AdamW", SHAPES, offload_state=True)
    monkeypatch.setattr(memory, "_available", lambda: 400_000)
    before = contents(run.optimizer)
    with pytest.raises(MemoryError, match="more of the host's memory"):
        run.train([1])
    assert_same_contents(run.optimizer, before)
    monkeypatch.undo()
    assert on_host(run.train([1]))


@pytest.mark.parametrize(("limit", "expected"), [("max", 8192), ("5000", 1030), ("99000", 8192)])
def test_the_limit_of_a_container_counts(limit, expected, tmp_path):
    files = {
        "proc/meminfo": "MemFree: 1 kB\nMemAvailable:  8 kB",
        "proc/self/cgroup": "0::/job/task",
        "sys/fs/cgroup/job/task/memory.max": "max",
        "sys/fs/cgroup/job/memory.max": limit,
        "sys/fs/cgroup/job/memory.current": "4000",
        "sys/fs/cgroup/job/memory.stat": "inactive_anon 1\ninactive_file 10\nactive_file 20",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert memory._available(tmp_path) == expected


def test_memory_that_cannot_be_pinned_is_pageable(monkeypatch):
    runtime = torch.cuda.cudart()
    monkeypatch.setattr(runtime, "cudaHostRegister", lambda *_: runtime.cudaError(2))
    runs = [typical(GPU_CUDA, "AdamW", SHAPES, offload_state=on) for on in (True, False)]
    with pytest.warns(UserWarning, match="cannot be pinned"):
        runs[0].train([1, 2, 3])
    assert not runs[0].optimizer.state[runs[0].params[0]]["exp_avg"].is_pinned()
    assert_same_contents(runs[0].optimizer, runs[1].train([1, 2, 3]).optimizer)


def test_ctrl_c_leaves_a_whole_step():
    runs = [typical(GPU_CUDA, "AdamW", SHAPES, offload_state=on).train([1]) for on in (True, False)]
    visit, numbers = ring.Ring.visit, itertools.count()

    def interrupted(*args):
        if next(numbers) == 1:
            signal.raise_signal(signal.SIGINT)
        visit(*args)

    with mock.patch.object(ring.Ring, "visit", interrupted), pytest.raises(KeyboardInterrupt):
        runs[0].train([2])
    assert_same_contents(runs[0].optimizer, runs[1].train([2]).optimizer)


def test_a_graph_and_onebit_adam_refuse_it():
    run = typical(GPU_CUDA, "AdamW", offload_state=True, capturable=True).train([1])
    with pytest.raises(RuntimeError, match="graph cannot capture a step with offload_state"):
        graphs.capture(run.optimizer.step)
    with pytest.raises(RuntimeError, match="OnebitAdam cannot go with offload_state"):
        Run(GPU_CUDA, "OnebitAdam", normal([(3,)], 0), offload_state=True).train([1])


@pytest.mark.parametrize(
    ("share", "options", "is_offloaded"),
    [(0.9, {}, True), (1.1, {}, False), (0.9, dict(offload_state=False), False)],
)
def test_paged_optimizers_decide_together(share, options, is_offloaded, monkeypatch, capsys):
    """As in torchtune, each parameter has an optimizer of its own."""
    params = [value.cuda().requires_grad_() for value in normal([(64, 64)] * 6, 0)]
    total = torch.cuda.get_device_properties(0).total_memory
    monkeypatch.setattr(paging, "LARGEST_SHARE", share * 6 * 2.0625 * 4096 / total)
    paging._report.cache_clear()
    optimizers = [bitsandbytes.PagedAdamW8bit([param], **options) for param in params]
    twin = bitsandbytes.AdamW8bit([param.detach().clone() for param in params])
    for _ in range(3):
        for param in (*params, *twin.param_groups[0]["params"]):
            param.grad = param.detach() * 2
        for optimizer in (*optimizers, twin):
            optimizer.step()
    assert_same_bits(torch.stack(params), torch.stack(twin.param_groups[0]["params"]))
    assert [each.offload_state for each in optimizers] == [is_offloaded] * 6
    assert capsys.readouterr().err.count("stays in the host's memory") == is_offloaded
    resumed = bitsandbytes.PagedAdamW8bit(params[:1], **options)
    resumed.load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
    if share < 1:
        assert resumed.state[params[0]]["exp_avg_codes"].is_cpu == is_offloaded
