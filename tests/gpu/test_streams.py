"""A step runs on the current stream, and the host never waits for it."""

import copy
import math

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fusedopt.compat.bitsandbytes import GlobalOptimManager
from tests.gpu.features import GUARDED, SHAPES, assert_same_training, each_feature, run_with
from tests.support import graphs
from tests.support.bits import assert_same_contents
from tests.support.gpusim import runtime
from tests.support.runs import Run, assert_same_outcome, normal, pair, typical
from tests.support.targets import CPU, GPU_CUDA, REFERENCE


def test_a_step_never_waits_for_the_device(gpu, name):
    def scalar(value):
        return torch.tensor(value, device=gpu.device)

    # Another optimizer loads the kernels, so that this one's first step is covered too.
    warm, run = pair(gpu, name, storage="bf16-master", lr=scalar(0.01), **GUARDED)
    for each in (warm, run):
        each.optimizer.grad_scale, each.optimizer.found_inf = scalar(4.0), scalar(0.0)
    for param, twin in zip(run.params, warm.train([1]).params, strict=True):
        param.grad = twin.grad
    with graphs.no_waiting():
        run.optimizer.step()
        run.optimizer.step()
        norm, skipped = run.optimizer.grad_norm, run.optimizer.step_skipped
    assert (norm.shape, skipped.shape, norm.device.type) == ((), (), gpu.device)
    assert_same_outcome(run.optimizer, warm.train([1]).optimizer)


@each_feature
def test_many_queued_steps_equal_steps_that_were_waited_for(gpu, feature):
    """The host fetches the count of skipped steps now and then. These steps include two fetches."""
    twin, run = run_with(gpu, feature).train(range(25)), run_with(gpu, feature)
    gradients = [[g.to("cuda", run.dtype) for g in normal(SHAPES, seed)] for seed in range(25)]
    with graphs.no_waiting():
        for grads in gradients:
            for param, grad in zip(run.params, grads, strict=True):
                param.grad = grad
            run.optimizer.step()
            reports = run.optimizer.grad_norm, run.optimizer.step_skipped
    assert all(report is None or report.is_cuda for report in reports)
    assert_same_training(run, twin)


@pytest.mark.simulate_triton
def test_bitsandbytes_class_steps_lora_with_no_wait(gpu):
    """One of the parameters has an override, and half of them have short blocks."""
    shapes, name = (
        [(8, 512), (512, 8)] * (2 if gpu.backend == "triton" else 256),
        "compat.bitsandbytes.AdamW8bit",
    )
    runs = [Run(target, name, normal(shapes, 0)) for target in (gpu, CPU)]
    for run in runs:
        GlobalOptimManager.get_instance().override_config(run.params[0], "optim_bits", 32)
        run.train([1])
        with graphs.no_waiting():
            run.optimizer.step()
    assert_same_outcome(*(run.optimizer for run in runs))
    assert len(runs[0].optimizer.step_plan.batches) == 3


def test_queued_steps_keep_their_own_options(gpu):
    runs = [typical(target, "AdamW").train([1]) for target in (gpu, CPU)]
    for run in runs:
        for lr in (0.1, 0.2, 0.3):
            run.optimizer.param_groups[0]["lr"] = lr
            run.optimizer.step()
    assert_same_outcome(*(run.optimizer for run in runs))


@pytest.mark.parametrize("kind", ["AdamWScheduleFree", "SophiaG"])
def test_a_classs_other_methods_never_wait(gpu, kind):
    runs = [typical(target, kind, capturable=True).train([1]) for target in (gpu, CPU)]
    with graphs.no_waiting():
        for run in runs:
            for method in ("update_hessian",) if kind == "SophiaG" else ("eval", "train"):
                getattr(run.optimizer, method)()
            run.optimizer.step()
    assert_same_contents(*(run.optimizer for run in runs))


def test_a_long_run_of_skipped_steps_warns_with_no_wait(gpu):
    run = typical(gpu, "AdamW", skip_nonfinite=True).train([1])
    run.params[1].grad.fill_(math.nan)

    def skip_steps():
        for _ in range(80):
            with graphs.no_waiting():
                run.optimizer.step()
            # A training loop's own wait, such as for the loss, lets the copies arrive.
            torch.cuda.synchronize()

    with pytest.warns(UserWarning, match="in a row were skipped. The gradient of parameter 1"):
        skip_steps()


def test_reports_wait_for_the_step_that_they_describe(gpu):
    runs = [typical(target, "AdamW", track_norms=True).train([1]) for target in (gpu, CPU)]
    torch.cuda._sleep(100_000_000)
    for run in runs:
        run.optimizer.step()
    assert runs[0].optimizer.tensor_norms() == runs[1].optimizer.tensor_norms()


@pytest.mark.simulate_triton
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


@pytest.mark.simulated
def test_a_workspace_is_not_kept_for_another_stream():
    """The last step may still be reading it, since nothing orders two streams."""
    optimizer = typical(GPU_CUDA, "AdamW").train([1]).optimizer
    used = [optimizer._runner._kept.workspace.memory]
    with graphs.on_side_stream():
        for _ in range(2):
            optimizer.step()
            used.append(optimizer._runner._kept.workspace.memory)
    first, second, third = (memory.data_ptr() for memory in used)
    assert first != second == third


@pytest.mark.gpu
@pytest.mark.parametrize("target", [GPU_CUDA, CPU], ids=lambda target: target.id)
def test_a_gpu_as_the_default_device_changes_nothing(target, every_name):
    runs = pair(target, every_name, storage="bf16-master", **GUARDED)
    for run, default in zip(runs, ("cuda", "cpu"), strict=True):
        optimizer = run.optimizer
        for param, grad in zip(run.params, normal([p.shape for p in run.params], 1), strict=True):
            param.grad = grad.to(param)
        with torch.device(default):
            optimizer.step()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            optimizer.step()
            assert optimizer.nonfinite_grads() == []
            assert optimizer.master_param(run.params[0]).device.type == target.device
            for key in optimizer.param_groups[0].keys() & {"step", "k"}:
                count = optimizer.param_groups[0][key]
                # A lazy count must also work as NumPy's argument.
                assert (count if torch.is_tensor(count) else np.absolute(count)) == 2
    assert_same_outcome(*(run.optimizer for run in runs))


class Operations(TorchDispatchMode):
    """Counts torch's operations, but for views, which launch nothing."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("kind", ["AdamW", "FusedAdam"])
def test_groups_with_options_on_the_gpu_share_their_launches(gpu, kind):
    def stepped(target, groups):
        params = [target.parameter(value) for value in normal([(5,)] * groups, 0)]
        listed = [{"params": [param], "lr": 0.1 / (1 + i)} for i, param in enumerate(params)]
        optimizer = target.optimizer(kind, listed, capturable=True, skip_nonfinite=True)
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
        with Operations() as operations:
            optimizer.step()
        return optimizer, operations.count

    (_, for_one), (optimizer, for_many) = stepped(gpu, 1), stepped(gpu, 50)
    assert for_many == for_one
    assert_same_contents(optimizer, stepped(REFERENCE, 50)[0])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Prodigy", dict(ema_decay=0.9)),
        ("CAME", {}),
        ("NorMuon", dict(ns_steps=1, cautious_decay=True)),
        ("AdamW", dict(caution=True, ema_decay=0.9)),
    ],
)
@pytest.mark.simulated
def test_launches_do_not_depend_on_the_number_of_tensors(kind, options):
    def launches(pairs):
        run = typical(GPU_CUDA, kind, [(8, 16), (16, 8)] * pairs, **options).train([1])
        run.params[0].grad = run.params[1].grad = None
        run.optimizer.step()
        before = runtime.counts().kernels
        with Operations() as operations, graphs.no_waiting():
            run.optimizer.step()
        return runtime.counts().kernels - before, operations.count

    assert launches(2) == launches(16)
