"""Options as they come from configuration files, and the keys that frameworks put in groups."""

import collections
import warnings

import numpy
import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from tests.support.bits import assert_same_bits, assert_same_contents
from tests.support.cases import TYPICAL
from tests.support.environment import imported
from tests.support.models import network, weights
from tests.support.runs import Run, normal, resume, saved, typical
from tests.support.targets import CPU, optimizer_class


def from_omegaconf(value):
    return imported("omegaconf").OmegaConf.create({"value": value}).value


def from_numpy(value):
    return numpy.array(value) if isinstance(value, tuple) else numpy.array(value)[()]


def as_namedtuple(value):
    if not isinstance(value, tuple):
        return value
    return collections.namedtuple("Betas", list("abc"[: len(value)]))(*value)


@pytest.mark.parametrize("when", ["constructor", "group", "later"])
@pytest.mark.parametrize("wrap", [from_omegaconf, from_numpy, as_namedtuple])
@pytest.mark.base_class
def test_options_of_other_types_are_stored_plain(name, wrap, when):
    plain = typical(CPU, name, max_grad_norm=2.0, rounding_seed=5)
    options = {k: v for k, v in plain.optimizer.defaults.items() if v is not None}
    wrapped = {key: wrap(value) for key, value in options.items()}
    given = dict(max_grad_norm=2.0, rounding_seed=5)
    if when == "constructor":
        given = {k: v for k, v in wrapped.items() if k in {*TYPICAL[name], *given, "betas", "eps"}}
    elif when == "group":
        given["groups"] = lambda params: [{"params": params, **wrapped}]
    run = typical(CPU, name, **given)
    if when == "later":
        run.optimizer.param_groups[0].update(wrapped)
    checkpoint = saved(run)
    assert checkpoint["optimizer"]["param_groups"] == plain.optimizer.state_dict()["param_groups"]
    assert_same_contents(run.train([1, 2]).optimizer, plain.train([1, 2]).optimizer)
    assert_same_contents(resume(run, saved(run)).optimizer, plain.optimizer)


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("weight_decy", "weight_decay"),
        ("weight-decay", "weight_decay"),
        ("LR", "lr"),
        ("beta", "betas"),
        ("esp", "eps"),
        ("max_grad_nrom", "max_grad_norm"),
        ("master_weight", "master_weights"),
    ],
)
def test_a_near_miss_of_an_option_is_refused(key, meant):
    message = f"{key!r}, which would have no effect; did you mean {meant!r}"
    with pytest.raises(ValueError, match=message):
        typical(CPU, "AdamW", groups=lambda params: [{"params": params, key: 0.1}])
    run = typical(CPU, "AdamW").train([1])
    run.optimizer.param_groups[0][key] = 0.1
    with pytest.raises(ValueError, match=message):
        run.train([2])


#: From torch's schedulers, Megatron, DeepSpeed, timm, transformers and torchtitan.
USUAL_KEYS = """initial_lr max_lr min_lr base_momentum max_momentum swa_lr lr_scale lr_mult wd_mult
name is_expert_parallel is_decoupled_lr default_config moe start_wd end_wd foreach lookahead_k
lookahead_step weight_decay_mult layer_id group_name use_muon base_lr""".split()  # noqa: SIM905


def test_other_keys_are_kept_in_silence(name):
    meaningful = ["use_muon", "max_momentum"] * ("Muon" in name) + ["base_lr"] * (
        name == "AdaBound"
    )
    keys = {key: 0.5 for key in USUAL_KEYS if key not in meaningful}
    run = typical(CPU, name, groups=lambda params: [{"params": params, **keys}]).train([1])
    assert_same_contents(run.optimizer, typical(CPU, name).train([1]).optimizer)
    group = resume(typical(CPU, name), saved(run)).optimizer.param_groups[0]
    assert group.items() >= keys.items()


def test_fused_and_capturable_in_a_group(name):
    def built(**keys):
        return typical(CPU, name, groups=lambda params: [{"params": params, **keys}]).optimizer

    assert built(fused=True, foreach=False)._step_supports_amp_scaling
    assert isinstance(built(capturable=True).param_groups[0]["lr"], torch.Tensor)
    with pytest.raises(ValueError, match="differentiable"):
        built(differentiable=True)


@pytest.mark.parametrize("through_a_checkpoint", [False, True])
def test_momentum_that_is_switched_on_starts_from_that_gradient(backend, through_a_checkpoint):
    options = dict(lr=0.25, dampening=0.5, momentum=0)
    run, param = Run(backend, "SGD", normal([5], 0), **options), normal([5], 0)[0]
    torchs = torch.optim.SGD([param], **options)
    for seed, momentum in enumerate([0, 0.5, 0.5, 0, 0.5]):
        for optimizer in (run.optimizer, torchs):
            optimizer.param_groups[0]["momentum"] = momentum
        if through_a_checkpoint:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".* lacks 'momentum_buffer'")
                resume(run, saved(run))
        param.grad = normal([5], seed)[0]
        torchs.step()
        assert_same_bits(run.train([seed]).params[0], param, f"step {seed}")


def test_creating_the_state_for_a_distributed_checkpoint_moves_no_weight(name):
    """torch takes a step with zero gradients and a rate of 0. The manual lists the exceptions."""
    model = network()
    before = weights(model)
    optimizer = optimizer_class(name)(model.parameters(), **TYPICAL[name])
    assert get_optimizer_state_dict(model, optimizer)["state"]
    assert torch.equal(weights(model), before) == (name != "compat.neox.madgrad_wd")


def hogwild_step(optimizer):
    (param,) = optimizer.param_groups[0]["params"]
    param.grad = torch.ones_like(param)
    optimizer.step()


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_adagrad_shares_its_state_with_another_process():
    shared, alone = (typical(CPU, "Adagrad", [(5,)]) for _ in range(2))
    shared.params[0].share_memory_()
    shared.optimizer.share_memory()
    child = torch.multiprocessing.get_context("fork").Process(
        target=hogwild_step, args=[shared.optimizer]
    )
    child.start()
    child.join()
    for optimizer in (shared.optimizer, alone.optimizer, alone.optimizer):
        hogwild_step(optimizer)
    assert_same_contents(shared.optimizer, alone.optimizer)


@pytest.mark.parametrize(
    "keys", [{"initial_step": 100}, {"step": "warm-up"}, {"rho": 0.05}], ids=str
)
@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
def test_a_users_key_that_another_class_gives_a_meaning(kind, keys):
    def built():
        return typical(CPU, kind, groups=lambda params: [{"params": params, **keys}])

    resumed = resume(built(), saved(built().train([1]))).train([2])
    assert_same_contents(resumed.optimizer, typical(CPU, kind).train([1, 2]).optimizer)
    assert resumed.optimizer.param_groups[0].items() >= keys.items()


def test_none_switches_off_what_it_does_in_torch():
    unset, off = (typical(CPU, "Adam", amsgrad=v, maximize=v, capturable=v) for v in (None, False))
    assert_same_contents(unset.train([1]).optimizer, off.train([1]).optimizer)


@pytest.mark.parametrize(
    ("kind", "options", "state"),
    [
        ("SGD", dict(momentum=0.9, dampening=0.5), dict(momentum_buffer=[10.0])),
        ("Adagrad", dict(initial_accumulator_value=1.0), dict(step=0.0, sum=[10.0])),
        ("NAdam", {}, dict(step=0.0, mu_product=0.5, exp_avg=[1.0], exp_avg_sq=[2.0])),
    ],
)
def test_state_that_the_user_fills_in_is_used_as_in_torch(backend, kind, options, state):
    run, param = Run(backend, kind, normal([1], 0), lr=0.1, **options), normal([1], 0)[0]
    torchs = getattr(torch.optim, kind)([param], lr=0.1, **options)
    for optimizer, key in ((run.optimizer, run.params[0]), (torchs, param)):
        optimizer.state[key] = {name: torch.tensor(value) for name, value in state.items()}
    param.grad = normal([1], 1)[0]
    torchs.step()
    torch.testing.assert_close(run.train([1]).params[0].cpu(), param)
