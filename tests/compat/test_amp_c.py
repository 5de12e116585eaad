"""The functions of `amp_C` give the bits of the optimizers that have the same rule."""

import math

import pytest
import torch

from fusedopt.optim.apex import amp_c
from fusedopt.step import tensor_lists
from tests.support import graphs
from tests.support.bits import assert_same_bits
from tests.support.cases import BF16, FP16, FP32
from tests.support.runs import Run, normal
from tests.support.targets import CPU, REFERENCE

SHAPES = [(300,), (0,), (4, 5), ()]
ADAM = dict(lr=0.01, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.1)


def on(target, seed, dtype=FP32):
    return [value.to(target.device, dtype) for value in normal(SHAPES, seed)]


def zeros(target, dtype=FP32):
    return [torch.zeros(shape, dtype=dtype, device=target.device) for shape in SHAPES]


def flag_on(target, value=0):
    return torch.full((1,), value, dtype=torch.int32, device=target.device)


def assert_all_same(actual, expected):
    for own, other in zip(actual, expected, strict=True):
        assert_same_bits(own, other.detach())


def adam(target, lists, step, mode=1, bias_correction=1):
    numbers = 0.01, 0.8, 0.9, 1e-3, step, mode, bias_correction, 0.1
    amp_c.multi_tensor_adam(0, flag_on(target, 1), lists, *numbers, backend=target.backend)


@pytest.mark.parametrize(("mode", "bias_correction"), [(0, 1), (1, 0)])
def test_adam(backend, mode, bias_correction):
    switches = dict(adam_w_mode=mode, bias_correction=bias_correction)
    expected = Run(REFERENCE, "FusedAdam", normal(SHAPES, 0), **ADAM, **switches).train([1, 2, 3])
    tensors, kept = [on(backend, 0), zeros(backend), zeros(backend)], []
    for step in (1, 2, 3):
        # Every tensor has another address on each call, and the flag is ignored.
        kept.append(tensors := [[tensor.clone() for tensor in own] for own in tensors])
        adam(backend, [on(backend, step), *tensors], step, mode, bias_correction)
    assert_all_same(tensors[0], expected.params)


def test_new_tensors_of_the_same_shapes_are_not_examined_again(monkeypatch):
    adam(CPU, [on(CPU, 1), on(CPU, 0), zeros(CPU), zeros(CPU)], 1)
    monkeypatch.delattr(tensor_lists, "examine")
    adam(CPU, [on(CPU, 1), on(CPU, 0), moments := zeros(CPU), zeros(CPU)], 2)
    assert moments[0].all()


def capturable_step(target, flag, lists, step):
    lr = torch.tensor(0.01, dtype=torch.float64, device=target.device)
    inv_scale = torch.tensor([0.25], device=target.device)
    numbers = lr, 0.8, 0.9, 1e-3, step, 1, 1, 0.1, inv_scale
    return lambda: amp_c.multi_tensor_adam_capturable_master(
        0, flag, lists, *numbers, backend=target.backend
    )


def test_capturable_adam_unscales_skips_and_writes_weights_from_the_masters(backend):
    grads = on(backend, 1, FP16)
    expected = Run(REFERENCE, "FusedAdam", normal(SHAPES, 0), **ADAM)
    expected.step([grad.float().cpu() / 4 for grad in grads])
    weights, masters, flag = zeros(backend, FP16), on(backend, 0), flag_on(backend, 1)
    lists = [grads, weights, zeros(backend), zeros(backend), masters]
    step = capturable_step(backend, flag, lists, flag_on(backend, 1))
    step()
    assert_all_same(masters + weights, on(backend, 0) + zeros(backend, FP16))
    flag.zero_()
    step()
    assert_all_same(masters + weights, expected.params + [p.half() for p in expected.params])
    assert_all_same(grads, on(backend, 1, FP16))


def test_capturable_adam_replays_in_a_graph(gpu):
    params, count = on(gpu, 0), flag_on(gpu, 1)
    lists = [on(gpu, 1), params, zeros(gpu), zeros(gpu)]
    step = capturable_step(gpu, flag_on(gpu), lists, count)
    step()
    replay = graphs.capture(step)
    expected = Run(REFERENCE, "FusedAdam", normal(SHAPES, 0), **ADAM)
    for _ in range(2):
        count += 1
        replay()
    for _ in range(3):
        expected.step([grad / 4 for grad in normal(SHAPES, 1)])
    assert_all_same(params, expected.params)


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_narrow_or_transposed_moments_are_rounded_once(dtype):
    wide = [on(CPU, 1), on(CPU, 0), zeros(CPU), zeros(CPU)]
    narrow = [on(CPU, 1), on(CPU, 0), zeros(CPU, dtype), zeros(CPU)]
    narrow[3][2] = torch.zeros(5, 4).T
    for lists in (wide, narrow):
        adam(CPU, lists, 1)
    assert_all_same(narrow[1] + narrow[3], wide[1] + wide[3])
    assert_all_same(narrow[2], [moment.to(dtype) for moment in wide[2]])


@pytest.mark.parametrize(
    ("momentum", "dampening", "nesterov", "late"),
    [(0, 0, False, False), (0.9, 0.2, False, True), (0.9, 0, True, False)],
)
def test_sgd(backend, momentum, dampening, nesterov, late):
    options = dict(
        momentum=momentum, dampening=dampening, nesterov=nesterov, wd_after_momentum=late
    )
    expected = Run(REFERENCE, "FusedSGD", normal(SHAPES, 0), lr=0.1, weight_decay=0.2, **options)
    params, buffers, copies = on(backend, 0), on(backend, 9), zeros(backend, FP16)
    for step, skips in [(1, 0), (7, 1), (2, 0)]:
        lists = [[2 * grad for grad in on(backend, step)], params, buffers, copies]
        numbers = 0.2, momentum, dampening, 0.1, nesterov, step == 1, late, 0.5
        amp_c.multi_tensor_sgd(0, flag_on(backend, skips), lists, *numbers, backend=backend.backend)
    expected.train([1, 2])
    assert_all_same(params + copies, expected.params + [p.half() for p in expected.params])


@pytest.mark.parametrize("limit", [1.0, 1e9, 0])
def test_lamb(backend, limit):
    expected = Run(REFERENCE, "FusedLAMB", normal(SHAPES, 0), **ADAM, max_grad_norm=limit)
    tensors, flag = [on(backend, 0), zeros(backend), zeros(backend)], flag_on(backend)
    for step in (1, 2):
        grads = on(backend, step)
        norm, _ = amp_c.multi_tensor_l2norm(0, flag, [grads], backend=backend.backend)
        numbers = 0.01, 0.8, 0.9, 1e-3, step, 1, 0.1, 1, 1, norm, limit
        amp_c.multi_tensor_lamb(0, flag, [grads, *tensors], *numbers, backend=backend.backend)
    assert_all_same(tensors[0], expected.train([1, 2]).params)


@pytest.mark.parametrize("into", ["x", "y", "another"])
def test_axpby(backend, into):
    xs, ys, flag = on(backend, 1, FP16), on(backend, 2), flag_on(backend)
    outs = dict(x=xs, y=ys, another=zeros(backend, BF16))[into]
    expected = [(0.3 * x.float() + -1.7 * y).to(outs[0].dtype) for x, y in zip(xs, ys, strict=True)]
    amp_c.multi_tensor_axpby(0, flag, [xs, ys, outs], 0.3, -1.7, -1, backend=backend.backend)
    assert_all_same(outs, expected)
    assert flag.item() == 0


@pytest.mark.parametrize("checked", [-1, 0, 1, 2])
@pytest.mark.parametrize("bad", [0, 1])
def test_axpby_checks_the_operand_that_it_is_told_to(bad, checked):
    lists, flag = [on(CPU, 1), on(CPU, 2), zeros(CPU)], flag_on(CPU)
    lists[bad][2][1, 1] = math.inf
    amp_c.multi_tensor_axpby(0, flag, lists, 1.0, 1.0, checked)
    assert flag.item() == (checked in (-1, bad))


def test_unscale_l2norm(backend):
    tensors, flag = on(backend, 1, FP16), flag_on(backend)
    inv_scale, how = torch.tensor([0.3], device=backend.device), dict(backend=backend.backend)
    found = amp_c.multi_tensor_unscale_l2norm(0, flag, [tensors], inv_scale, True, **how)
    unscaled = [tensor.float() * inv_scale[0] for tensor in tensors]
    assert_all_same(found, amp_c.multi_tensor_l2norm(0, flag, [unscaled], True, **how))
    assert_all_same(tensors, on(backend, 1, FP16))


def freed():
    tensor = torch.zeros(3)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("lists", "step", "message"),
    [
        (lambda g, p, m, v: [[g], [p], [m]], 1, "4 or 5 list"),
        (lambda g, p, m, v: [[g], [p], [m], []], 1, "1 params, but 0 of 'exp_avg_sq'"),
        (lambda g, p, m, v: [[g], [p], [m], [v[:2]]], 1, r"its 'exp_avg_sq' is \[2\]"),
        (lambda g, p, m, v: [[g], [p], [m], [v.int()]], 1, "int32"),
        (lambda g, p, m, v: [[g], [p], [m], [None]], 1, "NoneType"),
        (lambda g, p, m, v: [[g], [p], [m], [freed()]], 1, "freed"),
        (lambda g, p, m, v: [[g], [p], [m], [v.to("meta")]], 1, "meta"),
        (lambda g, p, m, v: [[g], [p], [m], [m]], 1, "shares its memory"),
        (lambda g, p, m, v: [[g], [p], [g], [v]], 1, "shares its memory"),
        (lambda g, p, m, v: [[g], [p[:2].half()], [m], [v], [p]], 1, "masters and the weights"),
        (lambda g, p, m, v: [[g], [p.int()], [m], [v], [p]], 1, "int32"),
        (lambda g, p, m, v: [[g], [p], [m], [v]], 0, "counts from 1"),
        (lambda g, p, m, v: [[g], [p], [m], [v]], torch.tensor(0), "counts from 1"),
        (lambda g, p, m, v: [[g], [p], [m], [v]], 1.5, "whole number"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(lists, step, message):
    tensors = torch.ones(3), torch.zeros(3), torch.zeros(3), torch.zeros(3)
    adam(CPU, [[tensor.clone()] for tensor in tensors], 1)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        adam(CPU, lists(*tensors), step)
    assert not any(tensor.any() for tensor in tensors[1:])
