import io
import math
import random
import sys
import types
from unittest import mock

import pytest
import torch
from torch import distributed

import fusedopt
from fusedopt.compat import megatron
from fusedopt.compat.megatron import (
    ConstantGradScaler,
    DynamicGradScaler,
    DynamicLossScaler,
    Float16OptimizerWithFloat16Params,
    FP16_Optimizer,
    FP32Optimizer,
)
from tests.support.bits import assert_same_bits
from tests.support.cases import BF16, FP16
from tests.support.models import loss_on, network, train, weights
from tests.support.ranks import on_ranks

INNER = {"fused": fusedopt.FusedAdam, "torch": torch.optim.AdamW}
OPTIONS = dict(lr=0.01, weight_decay=0.1, eps=1e-4)
CLIP = 0.5
TINY = 2.0**-30


def scaler():
    return DynamicGradScaler(2.0**24, 1, 2, 0.5, 8, 2)


WRAPPERS = {
    "2020": lambda inner: FP16_Optimizer(
        inner, 1, True, dict(init_scale=2**24, scale_window=8, min_scale=1, delayed_shift=2)
    ),
    "v2.0": lambda inner: megatron.FP16OptimizerWithFP16Params(inner, scaler(), CLIP),
    "v2.5": lambda inner: Float16OptimizerWithFloat16Params(
        inner, CLIP, True, False, False, scaler()
    ),
    "v2.6": lambda inner: Float16OptimizerWithFloat16Params(
        inner, CLIP, False, False, True, False, scaler()
    ),
}


class Training:
    def __init__(self, version, inner):
        self.model = network(FP16)
        self.wrapper = WRAPPERS[version](INNER[inner](self.model.parameters(), **OPTIONS))

    def step(self, seed):
        """Whether it stepped."""
        wrapper, loss = self.wrapper, loss_on(self.model, seed)
        wrapper.zero_grad()
        if isinstance(wrapper, FP16_Optimizer):
            wrapper.backward(loss)
            assert (wrapper.clip_master_grads(CLIP) == -1) == wrapper.overflow
            wrapper.step()
            return not wrapper.overflow
        wrapper.scale_loss(loss).backward()
        outcome = wrapper.step()
        return outcome if isinstance(outcome, bool) else outcome[0]

    def masters(self):
        return torch.cat([master.flatten() for master in self.wrapper.fp32_from_fp16_groups[0]])

    def resume_from(self, other):
        file = io.BytesIO()
        torch.save([other.model.state_dict(), other.wrapper.state_dict()], file)
        file.seek(0)
        model, wrapper = torch.load(file, weights_only=True)
        self.wrapper.load_state_dict(wrapper)
        self.model.load_state_dict(model)
        return self


@pytest.mark.parametrize("inner", INNER)
@pytest.mark.parametrize("version", WRAPPERS)
def test_trains_over_real_overflows_and_resumes_exactly(version, inner):
    run = Training(version, inner)
    stepped = [run.step(seed) for seed in range(30)]
    resumed = Training(version, inner).resume_from(run)
    for seed in range(30, 60):
        stepped.append(run.step(seed))
        assert resumed.step(seed) == stepped[-1]
    assert_same_bits(resumed.masters(), run.masters())
    assert_same_bits(weights(resumed.model), run.masters().half())
    assert not stepped[0], "the first scale overflows"
    assert not all(stepped[30:]), "and so does one that has grown"

    exact = network(FP16).float()
    optimizer = torch.optim.AdamW(exact.parameters(), **OPTIONS)
    optimizer.register_step_pre_hook(
        lambda *_: torch.nn.utils.clip_grad_norm_(exact.parameters(), CLIP) and None
    )
    train(exact, optimizer, [seed for seed in range(60) if stepped[seed]])
    torch.testing.assert_close(run.masters(), weights(exact), rtol=0, atol=2e-3)
    assert loss_on(run.model, 99) < loss_on(network(), 99) / 4


@pytest.mark.parametrize(("first", "second"), [("torch", "fused"), ("fused", "torch")])
def test_checkpoints_pass_between_both_kinds_of_inner_optimizer(first, second):
    run = Training("v2.5", first)
    for seed in range(20):
        run.step(seed)
    resumed = Training("v2.5", second).resume_from(run)
    assert_same_bits(resumed.masters(), run.masters())
    assert [each.step(20) for each in (run, resumed)] == [True, True]
    torch.testing.assert_close(resumed.masters(), run.masters(), rtol=0, atol=1e-6)


def test_a_fused_optimizer_keeps_the_models_parameters_and_its_gradients():
    run = Training("v2.5", "fused")
    while not run.step(1):
        pass
    assert all(
        a is b for a, b in zip(run.wrapper.get_parameters(), run.model.parameters(), strict=True)
    )
    assert run.model[0].weight.grad.abs().max() > 100, "still scaled"
    assert run.wrapper.optimizer.backends_used == {"cpu"}


@pytest.mark.parametrize("inner", INNER)
def test_reloading_takes_the_weights_as_masters(inner):
    run = Training("v2.0", inner)
    while not run.step(1):
        pass
    assert not torch.equal(run.masters(), weights(run.model).float())
    run.wrapper.reload_model_params()
    assert_same_bits(run.masters(), weights(run.model).float())


def sgd(inner, params):
    return (fusedopt.SGD if inner == "fused" else torch.optim.SGD)(params, lr=1.0)


@pytest.mark.parametrize("inner", INNER)
def test_main_grad_and_zeros(inner):
    narrow, wide = (
        torch.zeros(2, dtype=dtype, requires_grad=True) for dtype in (BF16, torch.float32)
    )
    narrow.main_grad, wide.main_grad = torch.tensor([3.0, 0.0]), torch.tensor([0.0, 4.0])
    narrow.grad = torch.ones_like(narrow)
    wrapper = Float16OptimizerWithFloat16Params(
        sgd(inner, [narrow, wide]), 10.0, True, True, True, None
    )
    assert wrapper.step() == (True, 5.0, 2)
    assert narrow.tolist() + wide.tolist() == [-3, 0, 0, -4]
    wrapper.zero_grad()
    assert (narrow.grad, wrapper.count_zeros()) == (None, 2)
    assert (wrapper.float16_groups, wrapper.fp32_from_fp32_groups) == ([[narrow]], [[wide]])

    assert wrapper.clip_grad_norm(2.5) == 5
    assert wide.main_grad.tolist() == pytest.approx([0, 2])
    wide.main_grad[0] = math.nan
    assert wrapper.step() == (False, None, None)


@pytest.mark.parametrize("inner", INNER)
@pytest.mark.parametrize(("more", "expected"), [((), True), ((False, False), (True, 5.0, None))])
def test_fp32_optimizer(inner, more, expected):
    param = torch.zeros(2, requires_grad=True)
    param.grad = torch.tensor([3.0, 4.0])
    wrapper = FP32Optimizer(sgd(inner, [param]), 1.0, *more)
    assert wrapper.step() == expected
    assert param.tolist() == pytest.approx([-0.6, -0.8])
    assert wrapper.state_dict().keys() == {"state", "param_groups"}
    assert wrapper.get_loss_scale().tolist() == [1]


def test_fp32_optimizer_trains_over_overflows_and_resumes_exactly():
    def build():
        model = network()
        return model, FP32Optimizer(fusedopt.FusedAdam(model.parameters(), **OPTIONS), CLIP)

    (model, wrapper), (twin, resumed) = build(), build()
    train(model, wrapper, range(20))
    model[0].bias.grad[0] = math.inf
    assert wrapper.step() is False
    resumed.load_state_dict(wrapper.state_dict())
    twin.load_state_dict(model.state_dict())
    assert_same_bits(weights(train(twin, resumed, [20])), weights(train(model, wrapper, [20])))


def test_fp16_optimizer_with_a_static_scale_and_a_closure():
    param = torch.zeros(2, dtype=FP16, requires_grad=True)
    wrapper = FP16_Optimizer(sgd("fused", [param]), static_loss_scale=128)
    wrapper.backward(param @ torch.tensor([3.0, 4.0]).half(), update_master_grads=False)
    wrapper.update_master_grads()
    assert wrapper.clip_master_grads(2.0, math.inf) == 4
    assert wrapper.inspect_master_grad_data()[0][0].tolist() == pytest.approx([1.5, 2])
    wrapper.step()
    assert param.tolist() == [-1.5, -2]

    def closure():
        wrapper.zero_grad()
        wrapper.backward(param.sum())

    wrapper = FP16_Optimizer(sgd("fused", [param]), dynamic_loss_scale=True)
    wrapper.step(closure)
    assert (param.tolist(), wrapper.loss_scale) == ([-2.5, -3], 2**15)


def listed(wrapper):
    return [param for group in wrapper.param_groups for param in group["params"]]


def two_dtypes(inner):
    """Unscaled, the gradients are 3 and 4 times `TINY`, and would be zero in fp16."""
    params = [torch.zeros(1, dtype=dtype, requires_grad=True) for dtype in (FP16, torch.float32)]
    wrapper = FP16_Optimizer(sgd(inner, params), static_loss_scale=1 / TINY)
    return params, wrapper, lambda: (3 * params[0].float() + 4 * params[1]).sum() * TINY


@pytest.mark.parametrize("inner", INNER)
@pytest.mark.parametrize("clip", [torch.nn.utils.clip_grad_norm_, fusedopt.clip_grad_norm_])
@pytest.mark.parametrize("listed_once", [False, True])
def test_clipping_over_the_groups_sees_unscaled_gradients(inner, clip, listed_once):
    params, wrapper, loss = two_dtypes(inner)
    early, factor = listed(wrapper), 1e-7 / (5 * TINY + 1e-6)
    for steps in (1, 2):
        wrapper.zero_grad()
        wrapper.backward(loss())
        assert clip(early if listed_once else listed(wrapper), 1e-7) == 5 * TINY
        assert [param.grad.item() for param in params] == [3, 4]
        wrapper.step()
        moved = [wrapper.fp32_from_fp16_groups[0][0].item() / TINY, params[1].item() / TINY]
        assert moved == pytest.approx([-3 * factor * steps, -4 * factor * steps])


@pytest.mark.parametrize("inner", INNER)
def test_edits_through_the_groups_combine_with_accumulation_and_the_wrappers_clipping(inner):
    params, wrapper, loss = two_dtypes(inner)
    for _ in range(2):
        wrapper.backward(loss())
        listed(wrapper)[0].grad = None
    # Megatron's own functions write through `.data`, which no version counter sees.
    listed(wrapper)[1].grad.data.mul_(1 / TINY)
    assert wrapper.clip_master_grads(2.0) == 8
    assert listed(wrapper)[1].grad.item() == pytest.approx(2)
    wrapper.step()
    assert [param.item() for param in params] == pytest.approx([0, -2])


def test_the_usual_path_steps_on_the_models_own_gradients():
    params, wrapper, loss = two_dtypes("fused")
    wrapper.backward(loss())
    wrapper.clip_master_grads(1.0)
    for group in wrapper.param_groups:
        group["lr"] = 2.0 * len(group["params"])
    inner = wrapper.optimizer
    with mock.patch.object(inner, "using_gradients", wraps=inner.using_gradients) as using:
        wrapper.step()
    gradient_of, scale = using.call_args.args
    assert [gradient_of(param) is param.grad for param in params] == [True, True]
    assert (using.call_count, scale, params[1].item()) == (1, 1 / TINY, -16 * TINY)


@pytest.mark.parametrize("inner", INNER)
def test_the_groups_parameters_find_their_state_and_can_be_assigned_back(inner):
    run = Training("2020", inner)
    while not run.step(1):
        pass
    wrapper, own = run.wrapper, listed(run.wrapper.optimizer)
    assert all("exp_avg" in wrapper.state[param] for param in listed(wrapper))
    wrapper.param_groups = [{**group, "lr": 0.5} for group in wrapper.param_groups]
    assert list(map(id, listed(wrapper.optimizer))) == list(map(id, own))
    assert wrapper.optimizer.param_groups[0]["lr"] == 0.5
    with pytest.raises(TypeError, match=r"wrapper\.optimizer"):
        wrapper.param_groups.append({"params": []})


def test_an_edit_through_the_groups_is_never_lost_silently():
    params, wrapper, loss = two_dtypes("fused")
    wrapper.backward(loss(), update_master_grads=False)
    listed(wrapper)[1].grad.zero_()
    for call in (wrapper.update_master_grads, wrapper.step, lambda: wrapper.backward(loss())):
        with pytest.raises(RuntimeError, match="between update_master_grads and step"):
            call()
    assert not params[1].any()


def edited_on_one_rank():
    param = torch.zeros(1, dtype=FP16, requires_grad=True)
    param.model_parallel, world = True, distributed.group.WORLD
    wrapper = FP16_Optimizer(sgd("fused", [param]), 128, model_parallel_group=world)
    wrapper.backward(3 * param.sum())
    if distributed.get_rank():
        listed(wrapper)[0].grad.add_(1)
    return wrapper.clip_master_grads(100.0), listed(wrapper)[0].model_parallel


def test_one_rank_alone_may_use_the_gradients_in_the_groups():
    assert on_ranks(2, edited_on_one_rank) == [(5, True)] * 2


def test_clipping_the_models_scaled_gradients_is_refused():
    param = torch.zeros(2, dtype=FP16, requires_grad=True)
    wrapper = FP16_Optimizer(sgd("fused", [param]), static_loss_scale=128)
    wrapper.backward(param.sum())
    torch.nn.utils.clip_grad_norm_([param], 1.0)
    with pytest.raises(RuntimeError, match="clip_master_grads"):
        wrapper.step()
    assert not param.any()


@pytest.mark.parametrize("inner", INNER)
def test_a_weight_frozen_later_keeps_its_master(inner):
    run = Training("v2.0", inner)
    while not run.step(1):
        pass
    before = run.masters()
    run.model[0].requires_grad_(False)
    assert_same_bits(run.resume_from(run).masters(), before)


def scales(overflows, start, least, window, hysteresis):
    new = DynamicGradScaler(start, least, 2, 0.5, window, hysteresis)
    old = DynamicLossScaler(start, 2, window, least, hysteresis)
    for overflow in overflows:
        new.update(overflow)
        old.update_scale(overflow)
        assert new.scale.item() == 1 / new.inv_scale.item() == old.loss_scale
        yield old.loss_scale


def test_both_dynamic_scalers_follow_megatrons():
    expected = [16, 8, 4, 4, 4, 8, 8, 8, 4, 2, 2, 2, 4]
    assert list(scales([mark == "O" for mark in "OOO...O.OO..."], 16, 2, 3, 2)) == expected
    generator = random.Random(0)
    for window, hysteresis in [(1, 1), (2, 3), (5, 2)]:
        overflows = [generator.random() < 0.3 for _ in range(200)]
        assert len(set(scales(overflows, 1024, 1, window, hysteresis))) > 3


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: FP16_Optimizer(fusedopt.OnebitAdam([torch.ones(1)])), "OnebitAdam"),
        (lambda: ConstantGradScaler(0), "initial_scale"),
        (lambda: DynamicGradScaler(4, 8, 2, 0.5, 1, 1), "min_scale"),
        (lambda: DynamicGradScaler(4, 1, 2, 2, 1, 1), "backoff_factor"),
        (lambda: DynamicLossScaler(scale_window=0), "scale_window"),
        (lambda: FP32Optimizer(sgd("fused", network(FP16).parameters()), 0), "no masters"),
        (
            lambda: Float16OptimizerWithFloat16Params(
                sgd("fused", [torch.ones(1)]), 0, False, False, False, None
            ),
            "grad_scaler",
        ),
    ],
)
def test_bad_arguments(build, name):
    with pytest.raises((TypeError, ValueError), match=name):
        build()


def model_parallel(through_mpu):
    rank = distributed.get_rank()
    sharded, replicated, shared = (torch.zeros(2, dtype=FP16, requires_grad=True) for _ in range(3))
    sharded.tensor_model_parallel = shared.shared = True
    sharded.grad = torch.tensor([0, 1.0 + rank], dtype=FP16)
    replicated.grad, shared.grad = torch.tensor([[0, 2.0], [0, 9.0]], dtype=FP16)
    mpu = types.SimpleNamespace(
        model_parallel_is_initialized=lambda: True,
        get_model_parallel_group=lambda: distributed.group.WORLD,
    )
    groups = {} if through_mpu else {"model_parallel_group": distributed.group.WORLD}
    inner = sgd("fused", [sharded, replicated, shared])
    wrapper = Float16OptimizerWithFloat16Params(
        inner, 100, True, False, False, ConstantGradScaler(1), **groups
    )
    with mock.patch.dict(sys.modules, {"megatron.mpu": mpu} if through_mpu else {}):
        first = wrapper.step()
        shared.grad[0] = math.inf if rank else 0
        return first, wrapper.step()


@pytest.mark.parametrize("through_mpu", [False, True])
def test_model_parallel_norms_count_each_parameter_once(through_mpu):
    assert on_ranks(2, model_parallel, through_mpu) == [((True, 3.0, 3), (False, None, None))] * 2


def test_a_group_without_masters_is_refused():
    group = {"params": [torch.ones(2, dtype=FP16, requires_grad=True)], "master_weights": False}
    with pytest.raises(ValueError, match="master_weights=False"):
        FP16_Optimizer(fusedopt.FusedAdam([group]))
