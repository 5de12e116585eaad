import inspect
import math

import pytest
import torch

import fusedopt
from fusedopt import clip_grad_norm_, multi_tensor_applier, multi_tensor_l2norm, multi_tensor_scale
from fusedopt.plan.tiles import CHUNK
from fusedopt.step import tensor_lists
from tests.support import known_answers
from tests.support.bits import assert_same_bits, assert_same_contents
from tests.support.cases import BF16, FP16, FP32
from tests.support.runs import Run, normal, pair, resume, saved
from tests.support.targets import CPU

SHAPES = [(CHUNK + 3,), (0,), (4, 5), ()]


def tensors_on(target, dtypes, seed=1):
    values = normal(SHAPES, seed)
    return [v.to(target.device, dtypes[i % len(dtypes)]) for i, v in enumerate(values)]


def new_flag(target):
    return torch.zeros(1, dtype=torch.int32, device=target.device)


def test_l2norm(backend):
    tensors, flag = tensors_on(backend, [FP32, BF16, FP16]), new_flag(backend)
    tensors += [tensors[2].T, tensors[0]]
    total, each = multi_tensor_l2norm(65536, flag, [tensors], True, backend=backend.backend)
    expected = torch.stack([tensor.double().norm() for tensor in tensors])
    torch.testing.assert_close(
        (total, each), (expected.norm().reshape(1).float(), expected.float())
    )
    on_cpu = [tensor.cpu() for tensor in tensors]
    assert_same_bits(total, multi_tensor_l2norm(0, flag, [on_cpu], backend="reference")[0])
    assert flag.item() == 0

    tensors[2][1, 1] = math.nan
    _, each = multi_tensor_l2norm(65536, flag, [tensors], False, backend=backend.backend)
    assert (flag.item(), each.shape) == (1, (0,))


@pytest.mark.parametrize("target_dtype", [FP32, BF16, FP16])
def test_scale(backend, target_dtype):
    flag = new_flag(backend)
    # Twice, since the second call reuses a plan for tensors at other addresses.
    kept = []
    for seed, factor in [(1, 0.3), (2, torch.tensor([0.7], device=backend.device))]:
        sources, targets = (
            tensors_on(backend, [FP16, FP32, BF16], seed),
            tensors_on(backend, [target_dtype]),
        )
        targets[2] = targets[2].T.contiguous().T
        kept += sources + targets
        multi_tensor_scale(65536, flag, [sources, targets], factor, backend=backend.backend)
        for source, target in zip(sources, targets, strict=True):
            assert_same_bits(target, (source.float() * float(factor)).to(target_dtype))
    assert flag.item() == 0

    sources[0][-1] = math.inf
    multi_tensor_scale(65536, flag, [sources, sources], 0.0, backend=backend.backend)
    assert flag.item() == 1
    assert not sources[2].any()


def test_the_applier_and_empty_lists():
    flag = new_flag(CPU)
    assert multi_tensor_applier.available
    assert (
        multi_tensor_applier(multi_tensor_l2norm, flag, [[torch.tensor([3.0, 4.0])]], False)[0] == 5
    )
    assert multi_tensor_applier(multi_tensor_l2norm, flag, [[]], False)[0].tolist() == [0]
    multi_tensor_applier(multi_tensor_scale, flag, [[], []], 2.0)


def test_new_tensors_of_the_same_forms_are_not_examined_again(monkeypatch):
    first = tensors_on(CPU, [FP32])
    multi_tensor_l2norm(0, new_flag(CPU), [first])
    monkeypatch.delattr(tensor_lists, "examine")
    doubled = multi_tensor_l2norm(0, new_flag(CPU), [[2 * tensor for tensor in first]])[0]
    assert doubled == 2 * multi_tensor_l2norm(0, new_flag(CPU), [first])[0]


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        (lambda a, b: [[a], [b[:2]]], r"tensor 0 is \[2\]"),
        (lambda a, b: [[a, a], [b]], "2 sources, but 1 targets"),
        (lambda a, b: [[a, a], [b, b]], "shares its memory"),
        (lambda a, b: [[b[:2]], [b[1:]]], "shares its memory"),
        (lambda a, b: [[a, b], [b, a]], "shares its memory"),
        (lambda a, b: [[a, a.to_sparse()], [b, a]], "tensor 1 is sparse"),
        (lambda a, b: [[a.int()], [b]], "int32"),
        (lambda a, b: [[a, None], [b, a]], "tensor 1 is a NoneType"),
        (lambda a, b: [a, b], "list"),
    ],
)
def test_bad_lists_are_refused(lists, message):
    source, target = torch.ones(3), torch.zeros(3)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        multi_tensor_scale(0, new_flag(CPU), lists(source, target), 2.0)
    assert not target.any()


@pytest.mark.parametrize(("max_norm", "norm_type"), [(torch.tensor(1.0), 2), (1e9, 2), (1.0, 3)])
def test_clipping_agrees_with_torch(backend, max_norm, norm_type):
    ours, theirs = (tensors_on(backend, [FP32]) for _ in range(2))
    for param in ours + theirs:
        param.grad = param.clone()
    norm = clip_grad_norm_(iter(ours), max_norm, norm_type, backend=backend.backend)
    torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs, max_norm, norm_type))
    torch.testing.assert_close([p.grad for p in ours], [p.grad for p in theirs])


def test_clipping_can_refuse_a_nonfinite_norm():
    param = torch.ones(2)
    param.grad = torch.tensor([1.0, math.inf])
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(param, 1.0, error_if_nonfinite=True)
    assert param.grad[0] == 1


@pytest.mark.parametrize(
    ("file", "name"),
    [("adam", "FusedAdam"), ("lamb", "FusedLAMB"), ("lamb", "FusedMixedPrecisionLamb")],
)
def test_a_real_checkpoint_resumes_to_its_known_answer(file, name):
    checkpoint = torch.load(known_answers.DATA / f"apex_{file}_step6.pt", weights_only=True)
    run = Run(CPU, name, checkpoint["params"])
    run.optimizer.load_state_dict(checkpoint["state_dict"])
    for grads in known_answers.GRADS[6:]:
        run.step(grads)
    known_answers.assert_final(run.params, known_answers.CASES[checkpoint["case"]])
    assert run.optimizer.state_dict()["param_groups"][0]["step"] == 12


def test_a_count_that_arrives_with_the_second_load():
    """As in megatron-core's DistributedOptimizer, which first loads blank moments."""
    unbroken, resumed = pair(CPU, "FusedAdam")
    checkpoint = saved(unbroken.train([1, 2, 3]))
    count = checkpoint["optimizer"]["param_groups"][0].pop("step")
    for state in checkpoint["optimizer"]["state"].values():
        del state["step"]
    again = resume(resumed, checkpoint).optimizer.state_dict()
    again["param_groups"][0]["step"] = count
    resumed.optimizer.load_state_dict(again)
    assert_same_contents(resumed.train([4]).optimizer, unbroken.train([4]).optimizer)


def test_novograds_norms_load_from_the_group():
    unbroken, resumed = pair(CPU, "FusedNovoGrad")
    checkpoint = saved(unbroken.train([1, 2]))
    del checkpoint["optimizer"]["param_groups"][0]["fusedopt_rule"]
    states = checkpoint["optimizer"]["state"]
    norms = torch.stack([state["exp_avg_sq"] for state in states.values()]).sqrt().float()
    checkpoint["optimizer"]["param_groups"][0]["exp_avg_sq"] = [torch.zeros(0), norms]
    states.update({key: {"exp_avg": state["exp_avg"]} for key, state in states.items()})
    resume(resumed, checkpoint)
    torch.testing.assert_close(resumed.train([3]).params, unbroken.train([3]).params)

    checkpoint["optimizer"]["param_groups"][0]["exp_avg_sq"][1] = norms[:1]
    with pytest.raises(ValueError, match="1 norms for 2 parameters"):
        resume(resumed, checkpoint)


#: apex's arguments after `params`, and the attributes that keep some of them.
SURFACES = {
    "FusedAdam": (
        "lr bias_correction betas eps .adam_w_mode weight_decay amsgrad .set_grad_none "
        ".capturable .master_weights"
    ),
    "FusedLAMB": (
        "lr bias_correction betas eps weight_decay amsgrad .adam_w_mode grad_averaging "
        ".set_grad_none max_grad_norm .use_nvlamb"
    ),
    "FusedMixedPrecisionLamb": (
        "lr step bias_correction betas eps weight_decay amsgrad .adam_w_mode grad_averaging "
        "max_grad_norm .use_nvlamb .reduced_precision_dtype"
    ),
    "FusedSGD": (
        "lr momentum dampening weight_decay nesterov .wd_after_momentum .materialize_master_grads "
        ".set_grad_none"
    ),
    "FusedNovoGrad": (
        "lr bias_correction betas eps weight_decay amsgrad reg_inside_moment grad_averaging "
        "norm_type init_zero .set_grad_none"
    ),
    "FusedAdagrad": "lr eps weight_decay .set_grad_none .adagrad_w_mode",
}


@pytest.mark.parametrize("name", SURFACES)
def test_surface(name):
    kind, words = getattr(fusedopt, name), SURFACES[name].split()
    _, *arguments, _ = inspect.signature(kind).parameters.values()
    assert [argument.name for argument in arguments] == [word.lstrip(".") for word in words]
    param = torch.ones(2, dtype=BF16)
    optimizer, param.grad = kind([param], lr=0.5), torch.ones_like(param)
    optimizer.step()
    assert "master_param" not in optimizer.state[param]
    assert optimizer._dummy_overflow_buf.dtype == torch.int32
    for word, argument in zip(words[1:], arguments[1:], strict=True):
        if word.startswith("."):
            assert getattr(optimizer, argument.name) == argument.default
        elif word not in ("amsgrad", "step"):
            assert optimizer.param_groups[0][word] == argument.default


def test_mixed_precision_lamb_can_start_from_a_count():
    late, early = (Run(CPU, "FusedMixedPrecisionLamb", normal([5], 0), step=n) for n in (7, 0))
    early.optimizer.state[early.params[0]]["step"] = 7
    assert_same_contents(late.train([1]).optimizer, early.train([1]).optimizer)
    assert_same_bits(late.optimizer.param_groups[0]["step"], torch.tensor([8], dtype=torch.int32))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_clipping_float64_gradients_beyond_the_range_of_float32(dtype):
    ours, torchs = (torch.nn.Parameter(torch.ones(4, dtype=dtype)) for _ in range(2))
    ours.grad, torchs.grad = (torch.full_like(ours, 1e40) for _ in range(2))
    assert_same_bits(clip_grad_norm_(ours, 1.0), torch.nn.utils.clip_grad_norm_(torchs, 1.0))
    assert_same_bits(ours.grad, torchs.grad)


@pytest.mark.parametrize("dtype", [FP32, torch.float64], ids=str)
def test_clipping_to_infinity_only_measures(dtype):
    param = torch.nn.Parameter(torch.ones(2, dtype=dtype))
    param.grad = torch.tensor([1.0, math.nan], dtype=dtype)
    assert clip_grad_norm_(param, math.inf).isnan()
    assert param.grad[0] == 1


def test_clipping_refuses_a_limit_of_none():
    with pytest.raises(TypeError, match="max_norm must be a number"):
        clip_grad_norm_(torch.ones(2), None)
