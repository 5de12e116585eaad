"""What a plan lists, when it is reused, and how its cost grows."""

import contextlib
import dataclasses
import gc
import re
import sys
import textwrap
import warnings
import weakref

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import fusedopt
from fusedopt.backends.tables import backend as table_backend
from fusedopt.backends.tables.layout import Column
from fusedopt.plan import workspace
from fusedopt.state import layout
from fusedopt.step import runner, validation
from tests.support.bits import assert_same_bits, assert_same_contents
from tests.support.environment import ROOT
from tests.support.runs import Run, assert_same_outcome, normal, pair, typical
from tests.support.targets import CPU, REFERENCE

pytestmark = pytest.mark.base_class


def operations(optimizer):
    return " ".join(type(operation).__name__ for operation in optimizer.step_plan.operations)


def test_the_manual_shows_what_a_plan_prints():
    shown = re.search(r"```text\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    run = typical(CPU, "AdamW", [(256, 256), (256,)], "bf16-master", max_grad_norm=1.0).train([1])
    assert repr(run.optimizer.step_plan).endswith(textwrap.indent(shown[1], "  ").rstrip())


def test_there_is_no_plan_before_the_first_step():
    assert typical(CPU, "AdamW").optimizer.step_plan is None


def test_all_the_kernels_of_a_step_are_one_call(name):
    run = typical(CPU, name, max_grad_norm=1.0, skip_nonfinite=True)
    run.params[1].data = run.params[1].data.bfloat16()
    for param in run.params:
        param.grad = torch.ones_like(param)
    run.optimizer.step()
    assert len(run.optimizer.step_plan.batches) == 2
    plan = run.optimizer.step_plan
    # Muon's matrix products come between two calls. So does Prodigy's sum over all tensors, and
    # its shared scalars are copied before and after.
    calls = {"Muon": 3, "NorMuon": 3, "Prodigy": 5}.get(name, 1)
    assert (len(plan.before_update), len(plan.update), plan.updates_at_once) == (
        name == "Prodigy",
        calls,
        calls == 1,
    )


def test_staging_copies_are_listed_around_the_kernels():
    param = torch.nn.Parameter(torch.ones(4, 6)[:, ::2])
    param.grad = torch.ones(4, 3)
    optimizer = fusedopt.AdamW([param])
    optimizer.step()
    assert operations(optimizer) == "Upload Copy PerTensor Elementwise Copy"
    assert "to staging copies: param 0" in str(optimizer.step_plan)


def test_the_reference_is_listed_as_a_call():
    assert operations(typical(REFERENCE, "Lamb").train([1]).optimizer) == "Upload Call"


@pytest.mark.usefixtures("either_snapshot")
def test_new_gradients_and_new_options_keep_the_plan():
    run = typical(CPU, "AdamW").train([1])
    plan = run.optimizer.step_plan
    run.optimizer.param_groups[0].update(lr=0.5, betas=(0.5, 0.5))
    assert run.train([2]).optimizer.step_plan is plan


def move_everything(run, trash):
    """As an offloader does between steps. The old memory is spoilt, and kept from being reused."""
    for param in run.params:
        state = run.optimizer.state[param]
        old = [param.data, *state.values()]
        param.data = param.data.clone()
        state.update({key: value.clone() for key, value in state.items()})
        trash += (tensor.fill_(3) for tensor in old)


@pytest.mark.usefixtures("either_snapshot")
@pytest.mark.parametrize("storage", ["bf16-master", "fp32-8bit"])
def test_tensors_that_move_keep_the_plan(name, storage):
    # These shapes take chunks, tiles and slabs, and the first takes 8-bit state.
    shapes, trash = [(64, 64), (4, 3, 2, 2), (1024, 2), (1, 1024)], []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", 'state_dtype="8bit" has no effect')
        moving, still = (run.train([1, 2]) for run in pair(CPU, name, shapes, storage))
    plan = moving.optimizer.step_plan
    for seed in (3, 4):
        move_everything(moving, trash)
        assert_same_contents(moving.train([seed]).optimizer, still.train([seed]).optimizer)
    assert moving.optimizer.step_plan is plan
    assert all((tensor == 3).all() for tensor in trash)


@pytest.mark.usefixtures("either_snapshot")
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_tied_weights_in_one_buffer_keep_the_plan_when_their_state_moves():
    first, second = params = list(torch.ones(2, 3).unbind())
    first.grad, second.grad = torch.ones(2, 3).unbind()
    optimizer, plans = fusedopt.SGD([*params, first], lr=0.25, momentum=0.5), []
    for _ in range(3):
        optimizer.step()
        plans.append(optimizer.step_plan)
        for state in optimizer.state.values():
            state["momentum_buffer"] = state["momentum_buffer"].clone()
    assert plans[1] is plans[2]
    assert first.tolist() == second.tolist() == [1 - 0.25 * (1 + 1.5 + 1.75)] * 3


@pytest.mark.usefixtures("either_snapshot")
def test_a_master_in_place_of_the_parameter_itself_is_noticed():
    param = torch.ones(4)
    param.grad = torch.zeros(4)
    optimizer = fusedopt.AdamW([param], weight_decay=0)
    for master in (param, param, torch.full((4,), 1.001)):
        optimizer.state[param]["master_param"] = master
        optimizer.step()
    assert_same_bits(param, master)


@pytest.mark.usefixtures("either_snapshot")
def test_a_return_to_an_earlier_dtype_is_a_cast_too():
    """The plan of the step inside backward has not seen the dtype in between."""
    results = []
    for forgets in (False, True):
        param = torch.nn.Parameter(normal([(999,)], 0)[0].bfloat16())
        optimizer = fusedopt.AdamW([param], lr=0.01)
        for dtype in (torch.bfloat16, torch.bfloat16, torch.float16, torch.bfloat16):
            param.data = param.data.to(dtype)
            if forgets:
                optimizer.param_groups[0]["rounding_seed"] += 1
            is_ordinary = dtype == torch.float16
            with contextlib.nullcontext() if is_ordinary else optimizer.step_in_backward():
                param.square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append(optimizer.master_param(param))
    assert_same_bits(*results)


@pytest.mark.usefixtures("either_snapshot")
def test_any_number_of_partial_steps_in_turn_validate_once(monkeypatch):
    """ZeRO 3 hands the optimizer one flat piece after another."""
    shapes = [(3,)] * 20
    swapped, together = pair(CPU, "AdamW", shapes)
    for seed in (1, 2):
        for param, twin in zip(swapped.params, together.train([seed]).params, strict=True):
            param.grad = twin.grad
            swapped.optimizer.param_groups[0]["params"] = [param]
            swapped.optimizer.step()
        monkeypatch.setattr(validation.Validator, "validate", None)
    swapped.optimizer.param_groups[0]["params"] = swapped.params
    assert_same_contents(swapped.optimizer, together.optimizer)


@pytest.mark.usefixtures("either_snapshot")
def test_a_plan_keeps_no_tensor_alive(backend, name):
    """Frameworks free memory by dropping gradients, or by moving the state to the CPU."""
    run = typical(backend, name, storage="bf16-master", max_grad_norm=1.0).train([1, 2])
    state = (value for own in run.optimizer.state.values() for value in own.values())
    tensors = [weakref.ref(t) for t in (*state, *run.params, *(p.grad for p in run.params))]
    gc.disable()
    try:
        run.optimizer.state.clear()
        run.params = run.optimizer.param_groups[0]["params"] = []
        assert [ref() for ref in tensors] == [None] * len(tensors)
    finally:
        gc.enable()


def test_two_devices_share_one_status(backend, monkeypatch):
    """The second batch is labelled as being on another device, and gets a workspace of its own."""

    def run_on(target):
        run = Run(target, "Lamb", normal([(5, 7), (3,)], 0), max_grad_norm=1.0, skip_nonfinite=True)
        run.params[1].data = run.params[1].data.bfloat16()
        for poison in (1.0, torch.inf, 2.0):
            for param, grad in zip(run.params, normal([(5, 7), (3,)], 1), strict=True):
                param.grad = grad.to(param)
            run.params[1].grad[0] = poison
            run.optimizer.step()
        return run.optimizer

    if backend.device != "cpu":
        pytest.skip("test_parameters_on_other_devices uses real ones")
    expected, kind = run_on(REFERENCE), validation.BatchKey

    def relabelled(*fields):
        own = kind(*fields)
        return dataclasses.replace(own, device=torch.device("cpu", 0)) if own.format.master else own

    monkeypatch.setattr(validation, "BatchKey", relabelled)
    for module in (runner, table_backend, workspace):
        monkeypatch.setattr(module, "address_of", lambda tensor, *_: tensor.data_ptr())
    optimizer = run_on(backend)
    assert len(optimizer.step_plan.workspaces) == 2
    assert_same_outcome(optimizer, expected)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.ones(4, device="meta"), "is on meta, but its kernel runs on cpu"),
        (torch._efficientzerotensor(4), "no real memory"),
        (torch.ones(8)[5:], "less than the 16 bytes"),
    ],
    ids=["foreign", "null", "short"],
)
def test_the_gate_refuses(tensor, message):
    with pytest.raises(RuntimeError, match=f"the tensor.*{message}"):
        layout.address_of(tensor, torch.device("cpu"), "the tensor", 16)


def test_every_address_in_a_table_has_passed_the_gate(monkeypatch):
    passed, steps, fill = set(), [], runner.Runner._fill_tables

    def gate(*arguments):
        passed.add(address := layout.address_of(*arguments))
        return address

    for module in (table_backend, workspace):
        monkeypatch.setattr(module, "address_of", gate)
    monkeypatch.setattr(
        runner.Runner, "_fill_tables", lambda *a: steps.append(fill(*a)) or steps[0]
    )
    params = [torch.ones(4, 6, dtype=torch.bfloat16)[:, ::2], torch.ones(3, dtype=torch.bfloat16)]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = fusedopt.Lamb(params)
    optimizer.step()
    (own,) = optimizer.step_plan.batches
    (table,) = own.lowered.tables.by_label.values()
    (memory,) = steps[0].workspaces.values()
    columns = (memory.words[table.column(each)] for each in range(Column.STEP, table.width))
    found = {address for column in columns for address in column}
    assert len(found) == 2 * 9
    staged = {memory.address + view.offset for view in own.scratch.staged.values()}
    assert all(memory.memory.data_ptr() <= address < memory.address for address in staged)
    assert found - staged <= passed


def python_calls(action):
    """This counts work without a clock. Calls into C count too."""
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        action()
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")


def with_gradients(count):
    params = [torch.nn.Parameter(torch.ones(2)) for _ in range(count)]
    for param in params:
        param.grad = torch.ones(2)
    return params


def building_groups(count):
    groups = [{"params": [param]} for param in with_gradients(count)]
    return lambda: fusedopt.AdamW(groups, capturable=True)


def one_gradient_a_step(count):
    params = [torch.nn.Parameter(torch.ones(2)) for _ in range(count)]
    optimizer = fusedopt.AdamW(params)

    def first_pass():
        for param in params:
            param.grad = torch.ones(2)
            optimizer.step()
            param.grad = None

    return first_pass


def reading_all_state(count):
    optimizer = fusedopt.AdamW(params := with_gradients(count))
    optimizer.step()
    return lambda: [optimizer.state_value(param, "exp_avg") for param in params]


@pytest.mark.parametrize("either_snapshot", ["native"], indirect=True)
@pytest.mark.parametrize("work", [building_groups, one_gradient_a_step, reading_all_state])
def test_the_work_in_python_grows_linearly(either_snapshot, work):
    work(2)()
    assert python_calls(work(400)) < 4.1 * python_calls(work(100))


@pytest.mark.parametrize("either_snapshot", ["native"], indirect=True)
def test_a_steady_step_does_no_python_work_for_each_tensor(either_snapshot):
    counts = []
    for count in (2, 200):
        optimizer = fusedopt.AdamW(with_gradients(count), max_grad_norm=1.0)
        optimizer.step()
        counts.append(python_calls(optimizer.step))
    assert counts[0] == counts[1]


class ElementsTouched(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view:
            self.count += sum(arg.numel() for arg in args if isinstance(arg, torch.Tensor))
        return func(*args, **kwargs or {})


def test_the_first_step_on_columns_of_one_buffer_grows_linearly():
    counts = []
    for columns in (20, 80):
        params = [torch.nn.Parameter(column) for column in torch.ones(50, columns).unbind(1)]
        for param in params:
            param.grad = torch.ones(50)
        with ElementsTouched() as touched:
            fusedopt.AdamW(params).step()
        counts.append(touched.count)
    assert counts[1] == 4 * counts[0]


def test_strides_that_interleave_are_taken_unless_they_collide():
    def step(shape, strides):
        param = torch.nn.Parameter(torch.ones(20).as_strided(shape, strides))
        param.grad = torch.ones(shape)
        fusedopt.SGD([param], lr=0.5).step()
        return param

    assert (step((2, 3), (3, 2)) == 0.5).all()
    with pytest.raises(RuntimeError, match="shares memory"):
        step((3, 4), (3, 2))


def test_parameters_that_come_and_go_leave_no_growing_trail():
    params = with_gradients(50)
    optimizer = fusedopt.AdamW(params[:1])
    for param in params:
        optimizer.state.clear()
        optimizer.param_groups[0]["params"] = [param]
        optimizer.step()
    assert len(optimizer._runner.planner._infos) <= 3


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
def test_a_list_function_survives_a_call_under_fake_tensors():
    (param,) = with_gradients(1)
    param.grad.fill_(3)
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        pytest.raises(RuntimeError, match="real memory"),
    ):
        fusedopt.clip_grad_norm_(param, 1.0)
    assert fusedopt.clip_grad_norm_(param, 1.0).item() == pytest.approx(18**0.5)
