import copy

import pytest
import torch

from tests.support.bits import assert_same_bits, assert_same_contents, contents
from tests.support.cases import BF16, STORAGE, SUMMING, TYPICAL
from tests.support.runs import Run, assert_same_outcome, normal, pair, set_grad, typical
from tests.support.targets import CPU, REFERENCE

SHAPE = (2, 3, 4, 5)


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def transposed(tensor):
    return tensor.mT.contiguous().mT


def sliced(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


def negated_view(tensor):
    return torch._neg_view(-tensor)


def train(target, name, storage, weight_layout, grad_layouts):
    dtype, _, keywords = STORAGE[storage]
    param = torch.nn.Parameter(weight_layout(normal([SHAPE], 0)[0].to(target.device, dtype)))
    optimizer = target.optimizer(name, [param], **TYPICAL[name] | keywords)
    for seed, layout in enumerate(grad_layouts, 1):
        param.grad = layout(normal([SHAPE], seed)[0].to(target.device, dtype))
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("storage", ["bf16-master", "bf16-stochastic"])
@pytest.mark.parametrize("weight_layout", [torch.clone, channels_last, sliced])
@pytest.mark.base_class
def test_elements_are_paired_by_index(backend, name, weight_layout, storage):
    mixed = train(backend, name, storage, weight_layout, [torch.clone, transposed, negated_view])
    # A sum's order may follow the weight's layout; stochastic rounding's noise may not.
    sums_differ = name in SUMMING and storage == "bf16-master"
    layout = weight_layout if sums_differ else torch.clone
    assert_same_contents(mixed, train(REFERENCE, name, storage, layout, [layout] * 3))


def test_sums_follow_memory_but_still_pair_elements(name):
    runs = [train(CPU, name, "fp32", x, [torch.clone] * 3) for x in (channels_last, torch.clone)]
    torch.testing.assert_close(*map(contents, runs), rtol=1e-5, atol=1e-6)


@pytest.mark.base_class
def test_an_expanded_gradient(backend, name):
    expanded, whole = pair(backend, name, [(4, 3)])
    expanded.params[0].grad = torch.arange(3.0, device=backend.device).expand(4, 3)
    expanded.optimizer.step()
    assert_same_contents(expanded.optimizer, whole.step([torch.arange(3.0).repeat(4, 1)]).optimizer)


def test_loaded_state_takes_the_weights_layout(backend, name):
    unbroken = train(backend, name, "bf16-master", channels_last, [torch.clone])
    saved = unbroken.state_dict()
    saved["state"] = {0: {key: value.contiguous() for key, value in saved["state"][0].items()}}
    (param,) = unbroken.param_groups[0]["params"]
    twin = torch.nn.Parameter(param.detach().clone())
    resumed = backend.optimizer(name, [twin], **TYPICAL[name])
    resumed.load_state_dict(saved)
    param.grad = twin.grad = param.grad.flip(1)
    unbroken.step()
    resumed.step()
    assert_same_contents(resumed, unbroken)


@pytest.mark.base_class
def test_columns_of_one_buffer_leave_their_neighbours_alone(backend, name):
    (start,) = normal([(6, 5)], 0)
    buffer = start.to(backend.device, copy=True)
    run = Run(backend, name, [start[:, 1], start[:, 3]], **TYPICAL[name])
    for param, column in zip(run.params, (1, 3), strict=True):
        param.data = buffer[:, column]
    dense = Run(backend, name, [start[:, 1], start[:, 3]], **TYPICAL[name])
    assert_same_contents(run.train([1, 2]).optimizer, dense.train([1, 2]).optimizer)
    assert_same_bits(buffer[:, 3], dense.params[1])
    assert_same_bits(buffer[:, ::2], start[:, ::2])


@pytest.mark.base_class
def test_views_at_odd_offsets_are_not_copied(backend, name):
    odd, aligned = (typical(backend, name, [(1100,)], "bf16-master", offset=n) for n in (1, 0))
    assert_same_contents(odd.train([1]).optimizer, aligned.train([1]).optimizer)
    assert "staging" not in str(odd.optimizer.step_plan)


def replace_data(run):
    run.params[0].data = run.params[0].data.clone()


def replace_data_with_a_transposed_view_of_it(run):
    run.params[0].data.copy_(run.params[0].data.T.clone())
    run.params[0].data = run.params[0].data.T


def replace_state(run):
    state = run.optimizer.state[run.params[0]]
    state.update({key: value.clone() for key, value in state.items()})


def replace_state_data(run):
    for value in run.optimizer.state[run.params[0]].values():
        value.data = value.data.clone()


def replace_count_with_a_number(run):
    run.optimizer.state[run.params[0]]["step"] = 1


def replace_parameter(run):
    old, run.params[0] = run.params[0], torch.nn.Parameter(run.params[0].detach().clone())
    run.optimizer.param_groups[0]["params"] = list(run.params)
    run.optimizer.state[run.params[0]] = run.optimizer.state.pop(old)


@pytest.mark.usefixtures("either_snapshot")
@pytest.mark.parametrize(
    "replace",
    [
        replace_data,
        replace_data_with_a_transposed_view_of_it,
        replace_state,
        replace_state_data,
        replace_count_with_a_number,
        replace_parameter,
    ],
)
def test_replacements_between_steps_are_noticed(backend, replace):
    changed, untouched = (run.train([1]) for run in pair(backend, "AdamW", [(4, 4), (3,)]))
    # Held, so that the allocator cannot hand the old addresses out again.
    old = [
        t.detach()
        for t in (changed.params[0], *changed.optimizer.state[changed.params[0]].values())
    ]
    replace(changed)
    assert_same_contents(changed.train([2]).optimizer, untouched.train([2]).optimizer)
    del old


@pytest.mark.usefixtures("either_snapshot")
def test_a_gradient_that_changes_form_in_place_is_noticed(backend):
    changed, untouched = pair(backend, "AdamW", [(4, 4)])
    grad = normal([(4, 4)], 1)[0].to(backend.device)
    for view in (grad, grad.T, torch._neg_view(grad), grad.view(BF16)[:, 1::2], grad):
        set_grad(changed.params[0], view)
        changed.optimizer.step()
        untouched.step([view.float().resolve_neg().contiguous()])
    assert_same_contents(changed.optimizer, untouched.optimizer)


@pytest.mark.usefixtures("either_snapshot")
def test_a_gradient_of_zeros_that_has_no_memory(backend):
    run, expected = (each.train([1]) for each in pair(backend, "AdamW", [(4,)]))
    run.optimizer.zero_grad()
    run.params[0].sgn().sum().backward()
    run.optimizer.step()
    assert_same_contents(run.optimizer, expected.step([torch.zeros(4)]).optimizer)


def test_state_shared_by_a_shallow_copy_is_separated(backend):
    shallow, deep = (run.train([1]) for run in pair(backend, "AdamW", [(4,), (4,)]))
    for run, duplicate in ((shallow, copy.copy), (deep, copy.deepcopy)):
        run.optimizer.state[run.params[1]] = duplicate(run.optimizer.state[run.params[0]])
    assert_same_contents(shallow.train([2]).optimizer, deep.train([2]).optimizer)


@pytest.mark.base_class
def test_a_model_cast_between_steps(backend, name):
    run = typical(backend, name, [(9,)], master_weights=True).train([1])
    (param,) = run.params
    for dtype, has_master in [(BF16, True), (torch.float32, False)]:
        param.data, run.grad_dtype, param.grad = param.data.to(dtype), dtype, None
        before = param.detach().float().clone()
        run.train([2])
        assert ("master_param" in run.optimizer.state[param]) == has_master
        assert 0 < (run.optimizer.master_param(param) - before).abs().max() < 0.5


@pytest.mark.filterwarnings("ignore:the parameters of .* have been flattened")
@pytest.mark.base_class
def test_lists_swapped_in_turn_as_zero_does(backend, name):
    if name == "Prodigy":
        pytest.skip("its step depends on all tensors, so ZeRO is refused")
    swapped, together = pair(backend, name)
    for seed in (1, 2):
        together.train([seed])
        for param, twin in zip(swapped.params, together.params, strict=True):
            param.grad = twin.grad
            swapped.optimizer.param_groups[0]["params"] = [param]
            swapped.optimizer.step()
    swapped.optimizer.param_groups[0]["params"] = swapped.params
    assert_same_contents(swapped.optimizer, together.optimizer)


def test_staging_copies_take_turns_in_memory_of_a_fixed_size(backend, monkeypatch):
    shapes, sizes = [(8, 64, 3, 3)] * 6, []
    monkeypatch.setattr("fusedopt.plan.scratch.MOST_STAGED", 2 * 8 * 64 * 9)
    for count in (2, 6):
        values, options = normal(shapes[:count], 0), dict(state_dtype="8bit", max_grad_norm=1.0)
        staged = Run(backend, "AdamW", values, **options)
        for param in staged.params:
            param.data = channels_last(param.data)
        dense = Run(REFERENCE, "AdamW", values, **options)
        assert_same_outcome(staged.train([1, 2]).optimizer, dense.train([1, 2]).optimizer)
        plan = staged.optimizer.step_plan
        assert len(plan.batches) == count // 2
        sizes += [workspace.scratch_bytes for workspace in plan.workspaces.values()]
    # Each batch adds a few coefficients and partial sums, but no copy of a tensor.
    assert sizes[1] - sizes[0] < 8 * 64 * 9
