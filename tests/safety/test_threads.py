"""Other threads cannot break an optimizer, or free memory that its step is writing."""

import gc
import sys
import threading
from concurrent import futures

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fusedopt.step.runner import Runner
from tests.support.bits import assert_same_contents
from tests.support.runs import normal, pair, typical

pytestmark = pytest.mark.base_class


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("frequent_switches")
def test_steps_from_several_threads_take_turns(backend, name):
    shared, alone = pair(backend, name, max_grad_norm=1.0)
    for run in (shared, alone):
        for param, grad in zip(run.params, normal([(5, 7), (3,)], 1), strict=True):
            param.grad = grad.to(backend.device)
    steps, start = 1 if backend.slow else 10, threading.Barrier(3)

    def work(_):
        start.wait()
        for _ in range(steps):
            shared.optimizer.step()

    with futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    for _ in range(3 * steps):
        alone.optimizer.step()
    assert_same_contents(shared.optimizer, alone.optimizer)


@pytest.mark.usefixtures("either_snapshot")
@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_a_step_keeps_alive_all_that_it_reads_and_writes(backend, earlier_steps, monkeypatch):
    """This does what another thread could do, at the last moment before the kernels run."""
    run = typical(backend, "AdamW", storage="bf16-master").train([1] * earlier_steps)
    write, alive = Runner._update, []

    def replace_everything(*arguments):
        states = run.optimizer.state.values()
        tensors = [*run.params, *(p.grad for p in run.params)]
        tensors += [tensor for state in states for tensor in state.values()]
        storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]
        for tensor in tensors:
            tensor.data = tensor.data.clone()
        for state in states:
            state.update({key: value.clone() for key, value in state.items()})
        del tensors, tensor
        gc.collect()
        alive.extend(not storage.expired() for storage in storages)
        write(*arguments)

    monkeypatch.setattr(Runner, "_update", replace_everything)
    run.optimizer.zero_grad()
    for param in run.params:
        param.grad = torch.ones_like(param)
    run.optimizer.step()
    assert alive == [True] * 12


def test_a_save_waits_for_a_step(backend, monkeypatch):
    run = typical(backend, "Lamb").train([1])
    write, saves = Runner._update, []

    with futures.ThreadPoolExecutor(1) as pool:

        def write_while_another_thread_saves(*arguments):
            saves.append(pool.submit(lambda: run.optimizer.state_dict()["state"][0]["step"].item()))
            with pytest.raises(futures.TimeoutError):
                saves[0].result(timeout=0.05)
            write(*arguments)

        monkeypatch.setattr(Runner, "_update", write_while_another_thread_saves)
        run.train([2])
    assert saves[0].result() == 2
