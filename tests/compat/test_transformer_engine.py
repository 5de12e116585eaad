"""TransformerEngine needs a GPU, so its layouts are written out here as its source has them."""

import copy
import functools
import inspect

import pytest
import torch

import fusedopt
from fusedopt.compat import transformer_engine as te
from tests.support import graphs
from tests.support.bits import assert_same_bits
from tests.support.cases import BF16, FP16, FP32
from tests.support.runs import normal, set_grad
from tests.support.targets import CPU

SHAPES = [(5, 7), (300,), (3,)]
DTYPES = [BF16, BF16, FP32]
BF16_MOMENTS = dict(exp_avg_dtype=BF16, exp_avg_sq_dtype=BF16)
#: TransformerEngine's arguments, and fusedopt's for the same storage.
STORAGE = {
    "masters": ({}, dict(master_weights=True)),
    "remainders": (dict(store_param_remainders=True), dict(master_weights="split")),
    "both": (
        dict(store_param_remainders=True, **BF16_MOMENTS),
        dict(master_weights="split", state_dtype=BF16),
    ),
}
each_storage = pytest.mark.parametrize("storage", STORAGE)


def new_params(target=CPU):
    pairs = zip(normal(SHAPES, 0), DTYPES, strict=True)
    return [target.parameter(value.to(dtype)) for value, dtype in pairs]


def precision_aware(storage, target=CPU):
    options = dict(master_weights=True, use_decoupled_grad=True, **STORAGE[storage][0])
    return te.FusedAdam(new_params(target), 0.01, backend=target.backend, **options)


def params_of(optimizer):
    return optimizer.param_groups[0]["params"]


def train(optimizer, seeds, left_out=()):
    for seed in seeds:
        for i, (param, grad) in enumerate(
            zip(params_of(optimizer), normal(SHAPES, seed), strict=True)
        ):
            grad = None if i in left_out else grad.to(param.device)
            if getattr(optimizer, "use_decoupled_grad", False):
                param.decoupled_grad = grad
            else:
                set_grad(param, grad)
        optimizer.step()
    return optimizer


def assert_same_masters(actual, expected):
    for own, other in zip(params_of(actual), params_of(expected), strict=True):
        assert_same_bits(actual.master_param(own), expected.master_param(other))


def take_weights(new, old):
    for own, other in zip(params_of(new), params_of(old), strict=True):
        own.data.copy_(other)


def test_the_signature():
    parameters = inspect.signature(te.FusedAdam).parameters
    positional = [name for name, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional == ["params", "lr", "betas", "eps", "weight_decay", "amsgrad"]
    asked = {"master_weight_dtype", "exp_avg_dtype", "exp_avg_sq_dtype", "use_decoupled_grad"}
    assert parameters.keys() >= asked


@each_storage
def test_the_precision_aware_mode_is_one_fused_step(backend, storage):
    optimizer = train(precision_aware(storage, backend), [1, 2, 3])
    expected = fusedopt.reference.FusedAdam(new_params(), 0.01, **STORAGE[storage][1])
    assert_same_masters(optimizer, train(expected, [1, 2, 3]))
    plan = optimizer.step_plan
    assert "Copy" not in str(plan)
    assert train(optimizer, [4]).step_plan is plan
    assert [param.grad for param in params_of(optimizer)] == [None] * 3


@each_storage
def test_the_checkpoint_has_transformer_engines_layout(storage):
    optimizer = train(precision_aware(storage), [1, 2], left_out=[0])
    saved = optimizer.state_dict()
    master = FP32 if storage == "masters" else torch.int16
    assert [{key: v.dtype for key, v in saved["state"][i].items()} for i in range(3)] == [
        {"exp_avg": FP32, "exp_avg_sq": FP32, "master_param": own} for own in (master, master, FP32)
    ]
    assert saved["param_groups"][0]["step"] == 2


def test_remainders_are_the_low_half_beside_a_weight_that_is_rounded_up():
    optimizer = train(precision_aware("remainders"), [1, 2])
    param = params_of(optimizer)[1]
    low, bits = (
        optimizer.state[param]["master_param"],
        optimizer.master_param(param).view(torch.int32),
    )
    assert_same_bits(low, bits.to(torch.int16))
    assert_same_bits(param.detach().view(torch.int16), ((bits >> 16) + (low < 0)).to(torch.int16))


@each_storage
@pytest.mark.parametrize("as_theirs", [False, True])
def test_resumes_exactly(storage, as_theirs):
    unbroken, resumed = (
        train(precision_aware(storage), [1, 2], left_out=[0]),
        precision_aware(storage),
    )
    saved = copy.deepcopy(unbroken.state_dict())
    if as_theirs:
        theirs = ("params", "lr", "bias_correction", "betas", "eps", "weight_decay", "step")
        saved["param_groups"] = [{key: saved["param_groups"][0][key] for key in theirs}]
        # TransformerEngine never updates the master of an fp32 parameter.
        saved["state"][2]["master_param"].zero_()
    resumed.load_state_dict(saved)
    take_weights(resumed, unbroken)
    assert_same_masters(train(resumed, [3, 4]), train(unbroken, [3, 4]))


@pytest.mark.parametrize("order", [1, -1])
def test_masters_and_remainders_convert_into_each_other(order):
    old, new = map(precision_aware, ["masters", "remainders"][::order])
    new.load_state_dict(train(old, [1, 2]).state_dict())
    take_weights(new, old)
    found = new.get_unscaled_state(params_of(new)[0], "master_param")
    assert found.dtype == (torch.int16 if order == 1 else FP32)
    assert_same_masters(train(new, [3]), train(old, [3]))


@each_storage
def test_state_moves_through_the_unscaled_values(storage):
    old, new = train(precision_aware(storage), [1, 2]), precision_aware(storage)
    new.initialize_state(params_of(new)[0])
    new.initialize_state(params_of(new)[1], storage != "masters")
    for own, other in zip(params_of(new), params_of(old), strict=True):
        for name in old.state[other]:
            new.set_scaled_state(own, name, old.get_unscaled_state(other, name))
    take_weights(new, old)
    new.param_groups[0]["step"] = 2
    assert_same_masters(train(new, [3]), train(old, [3]))


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_the_weight_follows_a_master_that_is_set(dtype, steps_before):
    param, master = torch.ones(300, dtype=dtype, requires_grad=True), normal([(300,)], 5)[0]
    param.grad = torch.ones_like(param)
    optimizer = te.FusedAdam([param], lr=0.0, master_weights=True)
    for _ in range(steps_before):
        optimizer.step()
    optimizer.set_scaled_state(param, "master_param", master)
    assert_same_bits(param, master.to(dtype))
    optimizer.step()
    assert_same_bits(optimizer.master_param(param), master)


@each_storage
@pytest.mark.parametrize("model_first", [False, True])
def test_megatron_may_load_the_model_before_or_after_the_masters(storage, model_first):
    old, new = train(precision_aware(storage), [1, 2]), precision_aware(storage)
    if model_first:
        take_weights(new, old)
    # Megatron first loads uninitialised tensors, which must not reach the weights.
    placeholder = copy.deepcopy(old.state_dict())
    for state in placeholder["state"].values():
        state["master_param"].fill_(77)
    new.load_state_dict(placeholder)
    for own, other in zip(params_of(new), params_of(old), strict=True):
        new.set_scaled_state(own, "master_param", old.get_unscaled_state(other, "master_param"))
    if not model_first:
        take_weights(new, old)
    assert_same_masters(train(new, [3]), train(old, [3]))


def test_every_parameter_and_every_group_goes_by_one_count():
    params = new_params()
    optimizer = te.FusedAdam([{"params": params}, {"params": []}])
    train(train(train(optimizer, [1], left_out=[0]), [2], left_out=[1]), [3])
    assert [int(optimizer.state[param]["step"]) for param in params] == [3] * 3
    assert [group["step"] for group in optimizer.param_groups] == [3, 3]


def test_attributes_that_megatrons_fsdp_sets_afterwards():
    optimizer = te.FusedAdam(new_params(), 0.01, master_weights=True, store_param_remainders=True)
    optimizer.master_weights, optimizer.use_decoupled_grad = False, True
    assert_same_masters(train(optimizer, [1]), train(fusedopt.FusedAdam(new_params(), 0.01), [1]))
    assert not any("master_param" in state for state in optimizer.state.values())


def test_zero_grad():
    optimizer = train(precision_aware("masters"), [1])
    param = params_of(optimizer)[0]
    optimizer.zero_grad(set_to_none=False)
    assert not param.decoupled_grad.any()
    optimizer.zero_grad()
    assert param.decoupled_grad is None
    sgd = train(te.FusedSGD(new_params(), lr=0.1, momentum=0.9), [1, 2])
    assert_same_masters(sgd, train(fusedopt.FusedSGD(new_params(), 0.1, 0.9), [1, 2]))
    sgd.zero_grad()
    assert params_of(sgd)[0].grad is None


@pytest.mark.parametrize(
    "options",
    [
        dict(master_weight_dtype=FP16),
        dict(exp_avg_dtype=FP16, exp_avg_sq_dtype=FP16),
        dict(exp_avg_dtype=torch.uint8),
        dict(exp_avg_sq_dtype=BF16),
    ],
    ids=str,
)
def test_other_storage_is_refused_by_name(options):
    name, dtype = next(iter(options.items()))
    with pytest.raises(ValueError, match=f"{name}={dtype}"):
        te.FusedAdam(new_params(), master_weights=True, **options)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("master_param", torch.ones(5, 7), "int16 remainders"),
        ("exp_avg", torch.ones(5, 7, dtype=torch.int16), "floating-point"),
        ("exp_avg", torch.ones(7), r"is \[7\]"),
        ("momentum", torch.ones(5, 7), "no state named"),
    ],
)
def test_a_wrong_value_is_not_set(name, value, message):
    optimizer = precision_aware("remainders")
    with pytest.raises(ValueError, match=message):
        optimizer.set_scaled_state(params_of(optimizer)[0], name, value)
    assert not optimizer.state


def test_the_applier_leaves_out_empty_tensors():
    flag, empty = torch.zeros(1, dtype=torch.int32), torch.ones(0)
    lists = [[empty, torch.tensor([3.0, 4.0])]]
    assert te.multi_tensor_applier(te.multi_tensor_l2norm, flag, lists, True)[1].tolist() == [5]
    assert te.multi_tensor_applier(te.multi_tensor_l2norm, flag, [[empty]], False) is None


@pytest.mark.parametrize("kind", [te.FusedAdam, fusedopt.FusedAdam])
def test_megatrons_cpu_offload_causes_no_new_plan(kind, either_snapshot):
    """`HybridDeviceOptimizer` needs CUDA streams. These are the changes that it makes in a step."""
    param, plans = torch.ones(3), []
    param.grad = torch.ones(3)
    optimizer = kind([{"params": [param], "gpu_optimizer_cls": kind}])
    for _ in range(4):
        optimizer.param_groups = [group.copy() for group in optimizer.param_groups]
        optimizer.step()
        plans.append(optimizer.step_plan)
        optimizer.state[param]["master_param"] = param
    assert plans[1] is plans[2] is plans[3]
    assert optimizer.param_groups[0]["step"] == optimizer.state[param]["step"] == 4


def test_megatrons_clipping_never_waits_for_the_gpu(gpu):
    """megatron-core 0.16 reads the norm itself. These are the calls of its later sources."""
    grads = [torch.tensor([3.0, 4.0], device=gpu.device)]
    flag = torch.zeros(1, dtype=torch.int32, device=gpu.device)
    l2norm, scale = (
        functools.partial(op, backend=gpu.backend)
        for op in (te.multi_tensor_l2norm, te.multi_tensor_scale_tensor)
    )
    with graphs.no_waiting():
        norm, _ = te.multi_tensor_applier(l2norm, flag, [grads], False)
        te.multi_tensor_applier(scale, flag, [grads, grads], (2.5 / norm).clamp_max_(1.0))
    assert grads[0].tolist() == [1.5, 2.0]


def test_state_that_was_cleared_starts_again_at_the_groups_count():
    optimizer = te.FusedAdam([param := torch.ones(3)])
    param.grad = torch.ones(3)
    optimizer.step()
    optimizer.state.clear()
    optimizer.step()
    assert optimizer.state[param]["step"] == optimizer.param_groups[0]["step"] == 2


def test_a_foreign_parameter_gets_no_state():
    optimizer = precision_aware("masters")
    with pytest.raises(ValueError, match="does not hold"):
        optimizer.set_scaled_state(torch.ones(3), "exp_avg", torch.ones(3))
    assert not optimizer.state


@pytest.mark.parametrize("kind", [te.FusedSGD, fusedopt.FusedSGD])
def test_sgd_needs_no_rate_if_every_group_has_one(kind):
    param = torch.ones(3)
    param.grad = torch.ones(3)
    optimizer = kind([{"params": [param], "lr": 0.25}])
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert param.tolist() == [0.75] * 3
    with pytest.raises(ValueError, match="lr is required"):
        kind([param])
