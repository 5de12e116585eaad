"""Whatever cuts a step or a load short, the optimizer is as before, as after, or says so."""

import contextlib
import copy
import inspect
import itertools
import signal
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fusedopt.step.guard import Guard
from tests.support.bits import assert_same_contents, contents
from tests.support.cases import TYPICAL
from tests.support.runs import Run, normal, resume, saved, typical
from tests.support.targets import CPU, GPUS, INTERPRETER, REFERENCE, SHIM

SHAPES = [(2, 3)]


def is_cleanup(frame):
    """An exception here is ignored by Python, or leaves torch itself in another mode."""
    code = frame.f_code
    is_finaliser = code.co_flags & inspect.CO_GENERATOR or code.co_name in (
        "__del__",
        "remove",
        "_remove",
        "gc_callback",
    )
    modes = "torch/autograd/grad_mode.py", "torch/amp/autocast_mode.py"
    return is_finaliser or any(
        each.f_code.co_filename.endswith(modes) for each in (frame, frame.f_back)
    )


@contextlib.contextmanager
def at_call(number, fail):
    calls, old = itertools.count(), sys.gettrace()

    def trace(frame, event, argument):
        if not is_cleanup(frame) and next(calls) == number:
            fail()

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(old)


def exception(number, reached):
    def fail():
        reached.append(True)
        raise MemoryError

    return at_call(number, fail)


def ctrl_c(number, reached):
    return at_call(number, lambda: (reached.append(True), signal.raise_signal(signal.SIGINT)))


class no_memory(TorchDispatchMode):
    def __init__(self, number, reached):
        super().__init__()
        self._left, self._reached = number, reached

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not (func.is_view or func._schema.is_mutable or "profiler" in str(func)):
            self._left -= 1
            if self._left == -1:
                self._reached.append(True)
                raise torch.OutOfMemoryError("out of memory")
        return func(*args, **kwargs or {})


def new_run(target, name, **options):
    own = dict(freeze_step=1) if name == "OnebitAdam" else TYPICAL[name] | {"max_grad_norm": 1.0}
    return Run(target, name, normal(SHAPES, 0), "bf16-master", **own | options)


def with_gradients(run):
    for param, grad in zip(run.params, normal(SHAPES, 9), strict=True):
        param.grad = grad.to(param)
    return run


def first_step(target, name):
    run = new_run(target, name)
    return with_gradients(run), run.optimizer.step


def later_step(target, name):
    run = new_run(target, name).train([1])
    return with_gradients(run), run.optimizer.step


def plain_step(target, name):
    """For the reference, in which clipping and masters take thousands of calls."""
    run = typical(target, name, SHAPES).train([1])
    return with_gradients(run), run.optimizer.step


def converting_step(target, name):
    run, step = later_step(target, name)
    run.optimizer.master_weights = "split"
    return run, step


def load(target, name):
    run, _ = later_step(target, name)
    other = new_run(CPU, name, lr=0.3).train([4, 5])
    state_dict = other.optimizer.state_dict()
    return run, lambda: run.optimizer.load_state_dict(state_dict)


def load_into_new(target, name):
    run, checkpoint = new_run(target, name), saved(new_run(CPU, name).train([4]))["optimizer"]
    return run, lambda: run.optimizer.load_state_dict(checkpoint)


def in_backward(target, name):
    """Two buckets, if the test has made them small."""
    run = typical(target, name, SHAPES * 2).train([1])

    def step():
        run.optimizer.zero_grad()
        with run.optimizer.step_in_backward():
            torch.autograd.backward(run.params, normal(SHAPES * 2, 9))

    return run, step


def switch_to_eval(target, name):
    run, _ = later_step(target, name)
    return with_gradients(run.train([2])), run.optimizer.eval


def condition(run):
    """All that a checkpoint would hold. Raises if the optimizer is damaged."""
    groups = copy.deepcopy(run.optimizer.state_dict()["param_groups"])
    found = contents(run.optimizer)
    return groups, {key: (value.dtype, value.tolist()) for key, value in found.items()}


def cases():
    listed = [(CPU, "Lamb", work) for work in (first_step, later_step, load)]
    listed += [(CPU, "FusedAdam", later_step), (CPU, "SGDScheduleFree", switch_to_eval)]
    listed += [(CPU, "Muon", later_step), (CPU, "AdamW", load_into_new)]
    listed += [(CPU, "FusedAdam", in_backward)]
    listed += [(target, "Lamb", later_step) for target in (SHIM, *GPUS)]
    slow = [
        (CPU, "Lamb", converting_step),
        (CPU, "OnebitAdam", later_step),
        (REFERENCE, "SGD", plain_step),
    ]
    return [
        pytest.param(target, name, work, id=f"{target.id}-{name}-{work.__name__}", marks=marks)
        for some, marks in ((listed, ()), (slow, pytest.mark.exhaustive))
        for target, name, work in some
    ]


@pytest.mark.parametrize("failure", [exception, ctrl_c, no_memory])
@pytest.mark.parametrize(("target", "kind", "work"), cases())
def test_at_every_point(target, kind, work, failure, monkeypatch):
    target.activate(monkeypatch)
    monkeypatch.setattr("fusedopt.step.in_backward.BUCKET_BYTES", 1)
    run, action = work(target, kind)
    before, checkpoint = condition(run), saved(run)
    action()
    after, outcomes = condition(run), set()
    assert before != after

    for number in itertools.count():
        (run, action), reached = work(target, kind), []
        failures = MemoryError, KeyboardInterrupt, torch.OutOfMemoryError
        with contextlib.suppress(*failures), failure(number, reached):
            action()
        assert torch.is_grad_enabled()
        # Inside an autocast that was never left, torch keeps its casts of the weights for ever.
        torch.autocast_increment_nesting()
        assert torch.autocast_decrement_nesting() == 0
        if not reached:
            break
        try:
            found = condition(run)
        except RuntimeError as error:
            found = str(error)
        if isinstance(found, str):
            assert "damaged" in found
            with pytest.raises(RuntimeError, match=r"damaged|eval mode"):
                run.optimizer.step()
            outcomes.add("damaged")
            resume(run, copy.deepcopy(checkpoint))
        else:
            assert found in (before, after), number
            outcomes.add("after" if found == after else "before")
        if found != after:
            action()
            assert condition(run) == after, number
    assert outcomes - {"after"}
    assert failure is not ctrl_c or outcomes == {"before", "after"}
    if failure is no_memory and work in (load, load_into_new):
        assert "damaged" not in outcomes


class MemoryLimit(TorchDispatchMode):
    """Refuses any one allocation of more than `most` bytes."""

    def __init__(self, most):
        super().__init__()
        self._most = most

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        is_new = isinstance(result, torch.Tensor) and not (func.is_view or func._schema.is_mutable)
        if is_new and result.nbytes > self._most:
            raise torch.OutOfMemoryError("out of memory")
        return result


@pytest.mark.parametrize("ns_gram", [False, True])
def test_muon_is_as_before_if_its_products_do_not_fit(ns_gram):
    run = typical(CPU, "Muon", [(64, 128)], ns_gram=ns_gram).train([1])
    before, refusals = condition(run), 0
    for most in (2**power for power in range(10, 20)):
        try:
            with MemoryLimit(most):
                run.optimizer.step()
            break
        except torch.OutOfMemoryError:
            refusals += 1
            assert condition(run) == before
    assert refusals > 5
    assert condition(run) != before


def test_ctrl_c_between_tritons_launches(monkeypatch):
    run, whole = (later_step(INTERPRETER.activate(monkeypatch), "Lamb")[0] for _ in range(2))
    whole.optimizer.step()
    interpreter = sys.modules["triton.runtime.interpreter"]
    launch, launches = interpreter.GridExecutor.__call__, itertools.count()

    def launch_and_interrupt(*args, **kwargs):
        launch(*args, **kwargs)
        if next(launches) == 6:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run.optimizer.step()
    assert condition(run) == condition(whole)


def test_a_second_ctrl_c_stops_work_that_hangs():
    guard, progress = Guard(), []

    def hang():
        with guard.writing("a step"):
            for _ in range(3):
                signal.raise_signal(signal.SIGINT)
                progress.append(True)

    with pytest.raises(KeyboardInterrupt):
        hang()
    assert progress == [True]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    with pytest.raises(RuntimeError, match="damaged: a step stopped halfway"):
        guard.check()


def test_ctrl_c_does_not_swallow_another_signal():
    seen, old = [], signal.signal(signal.SIGTERM, lambda *_: seen.append(True))

    def write():
        with Guard().writing("a step"):
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGTERM)

    try:
        with pytest.raises(KeyboardInterrupt):
            write()
    finally:
        signal.signal(signal.SIGTERM, old)
    assert seen == [True]


@pytest.mark.parametrize("warning", [signal.SIGTERM, signal.SIGUSR1], ids=lambda s: s.name)
def test_a_handler_that_saves_sees_a_whole_step(warning):
    """Schedulers of clusters warn a job in this way before they end it."""
    (run, step), (whole, _) = (later_step(REFERENCE, "Lamb") for _ in range(2))
    before, seen = condition(run), []
    whole.optimizer.step()
    old = signal.signal(warning, lambda *_: seen.append(condition(run)))
    try:
        for number in range(0, 1 << 20, 97):
            run, step = later_step(REFERENCE, "Lamb")
            seen.clear()
            with at_call(number, lambda: signal.raise_signal(warning)):
                step()
            if seen != [before]:
                break
    finally:
        signal.signal(warning, old)
    assert seen == [condition(whole)]


@pytest.mark.parametrize("fused", [False, True])
def test_ctrl_c_inside_a_scalers_step_never_unscales_twice(fused):
    def scaled_step(run, scaler):
        run.optimizer.zero_grad()
        scaler.scale(run.params[0].square().sum()).backward()
        scaler.step(run.optimizer)

    def fresh():
        run = typical(CPU, "SGD", SHAPES, momentum=0, fused=fused).train([1])
        return run, torch.amp.GradScaler("cpu", 4.0)

    for number in itertools.count():
        (run, scaler), reached = fresh(), []
        scaler.scale(run.params[0].square().sum()).backward()
        with contextlib.suppress(KeyboardInterrupt), ctrl_c(number, reached):
            scaler.step(run.optimizer)
        if not reached:
            break
        twin = resume(fresh()[0], saved(run))
        for each in (run, twin):
            scaled_step(each, torch.amp.GradScaler("cpu", 4.0))
        assert_same_contents(run.optimizer, twin.optimizer, f"after call {number}")
    assert number > 20
