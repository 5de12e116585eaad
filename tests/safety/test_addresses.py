"""Nothing that Python can do makes a kernel follow a null, foreign or too-short address."""

import contextlib
import copy
import warnings

import pytest
import torch
from torch._C._dynamo.guards import _reinterpret_tensor
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from fusedopt.compat import apex
from tests.support.bits import assert_same_contents, contents
from tests.support.cases import FP32
from tests.support.runs import normal, pair, typical
from tests.support.targets import CPU, REFERENCE

pytestmark = pytest.mark.base_class


def functionalized(action):
    torch.func.functionalize(lambda x: (action(), x)[1])(torch.ones(1))


def vmapped(action):
    torch.vmap(lambda x: (action(), x)[1])(torch.ones(2))


def faked(action):
    with FakeTensorMode(allow_non_fake_inputs=True):
        action()


def fx_traced(action):
    make_fx(lambda x: (action(), x)[1])(torch.ones(1))


def fx_traced_before_dispatch(action):
    make_fx(lambda x: (action(), x)[1], pre_dispatch=True)(torch.ones(1))


def jit_traced(action):
    torch.jit.trace(lambda x: (action(), x + 1)[1], torch.ones(1))


TRACERS = [functionalized, vmapped, faked, fx_traced, fx_traced_before_dispatch, jit_traced]


@pytest.mark.parametrize("has_stepped", [False, True], ids=["first", "later"])
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_step_cannot_be_traced(backend, tracer, has_stepped):
    run, twin = (each.train([1] * has_stepped) for each in pair(backend, "Lamb"))
    for param in run.params:
        param.grad = torch.ones_like(param)
    with pytest.raises(RuntimeError, match="fusedopt cannot run under"):
        tracer(run.optimizer.step)
    assert_same_contents(run.train([2]).optimizer, twin.train([2]).optimizer)


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_function_on_lists_cannot_be_traced(tracer):
    params = typical(CPU, "SGD").train([1]).params
    with pytest.raises(RuntimeError, match="fusedopt cannot run under"):
        tracer(lambda: apex.clip_grad_norm_(params, 0.1))


@pytest.mark.usefixtures("either_snapshot")
@pytest.mark.parametrize("which", ["param", "grad", "exp_avg"])
def test_a_storage_that_returns_to_its_address_with_fewer_bytes(backend, which):
    run = typical(backend, "AdamW", [(400,)]).train([1, 2])
    (param,) = run.params
    tensor = {"param": param, "grad": param.grad, **run.optimizer.state[param]}[which]
    # `resize_` does this only when the allocator happens to reuse the block. This always does.
    shorter = torch.from_dlpack(tensor.data[:399])
    block, tensor.data = tensor.data, _reinterpret_tensor(shorter, (400,), (1,), 0)
    assert (tensor.data_ptr(), tensor.untyped_storage().nbytes()) == (block.data_ptr(), 1596)
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        run.optimizer.step()


@pytest.mark.usefixtures("either_snapshot")
@pytest.mark.parametrize("which", ["param", "grad", "exp_avg"])
@pytest.mark.parametrize("view", [torch.conj, torch._neg_view])
def test_a_lazily_conjugated_or_negated_view(backend, view, which):
    dtype = torch.complex64 if view is torch.conj else FP32
    results = []
    for resolve in (lambda t: t, lambda t: t.resolve_conj().resolve_neg()):
        param = backend.parameter(torch.view_as_complex(normal([(5, 2)], 0)[0]))
        param.data = param.data if dtype.is_complex else param.data.real.clone()
        optimizer = backend.optimizer("Adam", [param], lr=0.1)
        param.grad = param.detach().flip(0)
        optimizer.step()
        tensor = {"param": param, "grad": param.grad, **optimizer.state[param]}[which]
        tensor.data = resolve(view(tensor.data))
        optimizer.step()
        results.append(contents(optimizer))
    assert_same_contents(*results)


@pytest.mark.usefixtures("either_snapshot")
@pytest.mark.parametrize("other", ["its parameter", "another parameter", "another state"])
def test_state_in_the_memory_of_something_else_gets_its_own(backend, other):
    runs = [run.train([1]) for run in pair(backend, "AdamW", [(6,), (6,)])]
    for run, own_memory in zip(runs, (torch.detach, torch.clone), strict=True):
        first, second = run.params
        shared = {"its parameter": second, "another parameter": first}.get(other)
        shared = run.optimizer.state[first]["exp_avg"] if shared is None else shared.data
        run.optimizer.state[second]["exp_avg"] = own_memory(shared)
    assert_same_contents(*(run.train([2, 3]).optimizer for run in runs))


@pytest.mark.usefixtures("either_snapshot")
@pytest.mark.parametrize("where", ["another parameter", "its own, shifted", "a state"])
def test_a_gradient_in_memory_that_the_step_writes_is_refused(backend, where):
    run = typical(backend, "AdamW", [(6,), (6,)])
    first, second = run.params
    block = second.new_ones(7)
    second.data = block[:6]
    before = contents(run.train([1, 2]).optimizer)
    places = {"another parameter": first.data, "its own, shifted": block[1:]}
    second.grad = places.get(where, run.optimizer.state[first]["exp_avg"])
    with pytest.raises(RuntimeError, match="gradient of parameter 1 of group 0 shares memory"):
        run.optimizer.step()
    assert_same_contents(run.optimizer, before)


@pytest.mark.usefixtures("either_snapshot")
def test_gradients_may_share_memory_with_each_other_or_be_their_own_parameter(backend, name):
    runs = [run.train([1]) for run in pair(backend, name, [(2, 3)] * 3)]
    for run, own_memory in zip(runs, (torch.detach, torch.clone), strict=True):
        first, second, third = run.params
        second.grad, third.grad = own_memory(first.grad), own_memory(third.data)
        run.optimizer.step()
    assert_same_contents(*(run.optimizer for run in runs))


def test_a_first_step_in_inference_mode(backend, name):
    def stepped(mode):
        run = typical(backend, name)
        run.optimizer.backend = "auto" if backend is not REFERENCE else "reference"
        run.params[1].data = run.params[1].data.double()
        for context in (mode, contextlib.nullcontext):
            for param in run.params:
                param.grad = torch.ones_like(param)
            with context():
                run.optimizer.step()
        states = run.optimizer.state.values()
        assert not any(tensor.is_inference() for state in states for tensor in state.values())
        return run.optimizer

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fusedopt is using its slow reference")
        assert_same_contents(stepped(torch.inference_mode), stepped(contextlib.nullcontext))


@pytest.mark.parametrize("storage", ["fp32", "bf16-split", "bf16-stochastic"])
def test_another_default_device_changes_nothing(backend, name, storage):
    """Models are often built under `torch.device("meta")`, and some scripts never leave it."""
    run, plain = pair(backend, name, storage=storage, max_grad_norm=1.0, skip_nonfinite=True)
    for seed in (1, 2):
        for param, twin in zip(run.params, plain.train([seed]).params, strict=True):
            param.grad = twin.grad
        with torch.device("meta"):
            run.optimizer.step()
            run.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))
    assert_same_contents(run.optimizer, plain.optimizer)
