"""What may happen during a step inside backward leaves an optimizer that can be saved."""

import math
import pickle
import signal

import pytest
import torch

import fusedopt
from fusedopt.step import in_backward
from tests.support.bits import assert_same_contents
from tests.support.environment import python


@pytest.fixture(autouse=True)
def _a_bucket_for_each_tensor(monkeypatch):
    monkeypatch.setattr(in_backward, "BUCKET_BYTES", 1)


def build(device="cpu", **options):
    params = [torch.nn.Parameter(torch.ones(4, device=device)) for _ in range(3)]
    return params, fusedopt.FusedAdam(params, lr=0.1, **options)


def loss_of(params, factors=(1.0, 2.0, 3.0)):
    return sum(param.sum() * factor for param, factor in zip(params, factors, strict=True))


def stepped_as_usual():
    params, optimizer = build()
    loss_of(params).backward()
    optimizer.step()
    return optimizer


def test_a_scaler_that_is_made_later_is_refused():
    params, optimizer = build()
    with optimizer.step_in_backward():
        loss_of(params).backward()
    scaler = torch.amp.GradScaler("cpu")
    with pytest.raises(RuntimeError, match="GradScaler"), optimizer.step_in_backward():
        scaler.scale(loss_of(params)).backward()
    assert_same_contents(optimizer, stepped_as_usual())


class OwnScale(torch.amp.GradScaler):
    """Like FSDP's scaler, it never calls torch's `scale`."""

    def scale(self, loss):
        self._lazy_init_scale_growth_tracker(loss.device)
        return loss * self._scale


@pytest.mark.parametrize(
    "new_scaler",
    [lambda: OwnScale("cpu"), lambda: pickle.loads(pickle.dumps(torch.amp.GradScaler("cpu")))],
    ids=["subclass", "unpickled"],
)
def test_a_scaler_that_bypasses_one_of_torchs_methods_is_refused(new_scaler):
    (params, optimizer), scaler = build(), new_scaler()
    with pytest.raises(RuntimeError, match="GradScaler"), optimizer.step_in_backward():
        scaler.scale(loss_of(params)).backward()
    assert not optimizer.state


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_between_buckets_waits_for_the_whole_step(number):
    (params, optimizer), checkpoints = build(), []
    params[1].register_hook(lambda grad: signal.raise_signal(number))
    old = signal.signal(number, lambda *_: checkpoints.append(optimizer.state_dict()))
    try:
        with optimizer.step_in_backward():
            loss_of(params).backward()
    finally:
        signal.signal(number, old)
    (checkpoint,) = checkpoints
    assert (len(checkpoint["state"]), checkpoint["param_groups"][0]["step"]) == (3, 1)


def test_an_exception_after_the_backward_pass_leaves_a_whole_step():
    params, optimizer = build()
    with pytest.raises(ZeroDivisionError), optimizer.step_in_backward():
        loss_of(params).backward() or 1 / 0
    assert optimizer.state_dict()["param_groups"][0]["step"] == 1
    assert_same_contents(optimizer, stepped_as_usual())


def test_clipping_after_the_block_is_refused():
    params, optimizer = build()
    with optimizer.step_in_backward():
        loss_of(params).backward()
    with pytest.raises(RuntimeError, match="already used and freed"):
        fusedopt.clip_grad_norm_(params, 1.0)
    loss_of(params, (1.0, 0.0, 0.0)).backward()
    assert fusedopt.clip_grad_norm_(params, 1.0) == 2


def test_only_a_tensor_whose_gradient_is_not_finite_sits_the_step_out(backend):
    params, optimizer = build(backend.device, skip_nonfinite=True, backend=backend.backend)
    for factors, is_skipped in (((1.0, math.nan, 3.0), False), ((math.inf,) * 3, True)):
        with optimizer.step_in_backward():
            loss_of(params, factors).backward()
        assert optimizer.step_skipped == is_skipped
        assert len(optimizer.nonfinite_grads()) == (3 if is_skipped else 1)
    assert [param[0].item() for param in params] == pytest.approx([0.9, 1.0, 0.9])
    assert [optimizer.state[param]["step"].item() for param in params] == [1, 0, 1]
    assert (optimizer.skipped_steps, optimizer.param_groups[0]["step"]) == (1, 1)


def test_compiled_autograd_trains():
    params, optimizer = build()
    compiler = torch.compile(backend="eager")
    with torch._dynamo.compiled_autograd._enable(compiler), optimizer.step_in_backward():
        loss_of(params).backward()
    assert all(param.grad is None for param in params)
    assert_same_contents(optimizer, stepped_as_usual())


CHAINED_HANDLER = """
import faulthandler, signal, sys, torch, fusedopt
signal.signal(signal.SIGUSR1, lambda *_: print("Python's handler"))
faulthandler.register(signal.SIGUSR1, sys.stdout, chain=True)
param = torch.nn.Parameter(torch.ones(2))
param.grad = torch.ones(2)
fusedopt.FusedAdam([param]).step()
signal.raise_signal(signal.SIGUSR1)
"""


def test_a_chained_faulthandler_stays():
    output = python("-c", CHAINED_HANDLER)
    assert "most recent call first" in output
    assert "Python's handler" in output
