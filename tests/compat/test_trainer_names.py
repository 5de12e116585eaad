"""Every value of the Trainer's `optim`, beside the optimizer that the Trainer builds by itself."""

import functools
import sys

import pytest
import torch

import fusedopt
from fusedopt.compat import bitsandbytes
from tests.support.bits import assert_same_bits
from tests.support.environment import imported
from tests.support.models import weights
from tests.support.trainers import build_trainer, in_eight_bits, trained, use_optimizer

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:(torch|transformers|accelerate|bitsandbytes|optimi)"
)

#: The words in the names that fusedopt leaves alone.
LEFT = ("galore", "apollo", "lomo", "grokadamw", "4bit", "xla", "npu")
#: For a word in a name, `optim_args` with every key that the Trainer reads and can pass on.
OPTIM_ARGS = {
    "ademamix": "beta1=0.7, beta3=0.9, alpha=3, eps=2e-4, t_alpha=3, t_beta3=4",
    "schedule_free": "weight_lr_power=1, r=0.5",
    "stable_adamw": "decouple_lr=True, max_lr=0.05",
    "sgd": "momentum=0.8, nesterov=yes",
    "adagrad": "lr_decay=0.1, eps=1e-4",
    # The Trainer hands these to bitsandbytes as strings, which that refuses.
    "rmsprop_bnb": None,
    "rmsprop": "momentum=0.9, alpha=0.8, eps=1e-4, centered=true",
    "torch_8bit": "bf16_stochastic_round=True",
}
SETTINGS = dict(width=64, max_steps=4, adam_beta1=0.8, adam_beta2=0.9, adam_epsilon=1e-4)
SETTINGS |= dict(learning_rate=1e-3, warmup_steps=2, save_strategy="steps", save_steps=2)


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        names = pytest.importorskip("transformers.training_args").OptimizerNames
        metafunc.parametrize("name", [each.value for each in names])


@pytest.fixture
def new_trainer(tmp_path):
    def build(**arguments):
        trainer = build_trainer(tmp_path, **SETTINGS | arguments)
        # The gradient of the keys' bias is rounding noise alone, which Adafactor would magnify.
        trainer.model.transformer.h[0].attn.c_attn.bias.requires_grad_(False)
        return trainer

    with torch.compiler.set_stance("force_eager"):
        yield build
    imported("bitsandbytes.optim").GlobalOptimManager.get_instance().initialize()


def groups_of(trainer):
    """The groups' names and options, under the keys of the library that the Trainer would use."""
    names = {param: name for name, param in trainer.model.named_parameters()}
    optimizer = trainer.create_optimizer()
    groups = optimizer.param_groups
    if isinstance(optimizer, bitsandbytes.base.BitsandbytesOptimizer):
        groups = bitsandbytes.to_bitsandbytes(optimizer)["param_groups"]
    found = []
    for group, own in zip(groups, optimizer.param_groups, strict=True):
        betas = {"betas": (group["beta1"], group["beta2"])} if "beta2" in group else {}
        found.append(group | betas | {"params": [names[param] for param in own["params"]]})
        found[-1]["lr"] = pytest.approx(float(group["lr"]))
    return found


def test_groups_steps_and_checkpoints_follow_the_trainers_own(new_trainer, name, tmp_path):
    if any(word in name for word in LEFT):
        with pytest.warns(UserWarning, match=f"keeps optim='{name}', because fusedopt"):
            assert use_optimizer(new_trainer(optim=name)).optimizer_cls_and_kwargs is None
        return
    optim_args = next((text for word, text in OPTIM_ARGS.items() if word in name), None)
    build = functools.partial(new_trainer, optim=name, optim_args=optim_args)
    if "radam" in name:
        # Its first four steps move no weight.
        build = functools.partial(build, max_steps=8)
    # torchdistx cannot be installed any more. With its default arguments, it is torch's AdamW.
    theirs = build(**{"optim": "adamw_torch"} if "anyprecision" in name else {})
    ours = use_optimizer(build(save_strategy="no"))
    for own, other in zip(groups_of(ours), groups_of(theirs), strict=True):
        shared = own.keys() & other.keys() - {"fused", "train_mode", "lr_max"}
        assert shared >= {"params", "lr", "weight_decay", *other.keys() & {"betas", "eps"}}
        assert {key: own[key] for key in shared} == {key: other[key] for key in shared}
    assert isinstance(ours.optimizer, fusedopt.FusedOptimizer)
    assert not isinstance(theirs.optimizer, fusedopt.FusedOptimizer)

    start, expected = weights(theirs.model), trained(theirs)
    if "schedule_free" in name:
        theirs.optimizer.eval()
        expected = weights(theirs.model)
    resumed = use_optimizer(build(save_strategy="no"))
    share = 0.15 if "lion" in name else 0.05 if "8bit" in name else 1e-3
    for found in (
        trained(ours),
        trained(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-2")),
    ):
        assert (found - expected).norm() < share * (expected - start).norm()
    assert in_eight_bits(ours) == in_eight_bits(resumed) == in_eight_bits(theirs)
    assert bool(in_eight_bits(ours)) == ("8bit" in name)


@pytest.mark.parametrize("optimizer", ["AdamW8bit", "adamw_8bit", bitsandbytes.PagedAdamW8bit])
def test_an_8_bit_class_by_any_name_keeps_embeddings_in_fp32(new_trainer, optimizer):
    expected = trained(use_optimizer(new_trainer(optim="adamw_8bit")))
    assert_same_bits(trained(ours := use_optimizer(new_trainer(), optimizer)), expected)
    assert len(in_eight_bits(ours)) == 4
    assert "transformer.wte.weight" not in in_eight_bits(ours)


@pytest.mark.parametrize(
    ("optimizer", "arguments", "expected"),
    [
        ("RMSprop", dict(optim="rmsprop", optim_args="momentum=0.9"), dict(momentum=0.9)),
        ("RMSprop", dict(optim_args="momentum=0.9"), dict(momentum=0.9)),
        ("Lion", {}, dict(betas=(0.8, 0.9))),
        ("StableAdamW", {}, dict(betas=(0.8, 0.9), eps=1e-4)),
        ("AdamWScheduleFree", {}, dict(betas=(0.8, 0.9), eps=1e-4, warmup_steps=0)),
        ("schedule_free_adamw", {}, dict(warmup_steps=2)),
        ("AdEMAMix", {}, dict(betas=(0.8, 0.9, 0.9999), eps=1e-4, alpha=2)),
        ("AdEMAMix", dict(optim="ademamix", optim_args="t_alpha=7"), dict(alpha=5, alpha_warmup=7)),
        (None, dict(optim="rmsprop_bnb_8bit", optim_args="alpha=0.5"), dict(alpha=0.5)),
        (None, dict(optim="stable_adamw", optim_args="decouple_lr=False"), dict(decouple_lr=False)),
    ],
)
def test_the_args_reach_the_class(new_trainer, optimizer, arguments, expected):
    built = use_optimizer(new_trainer(**arguments), optimizer).create_optimizer()
    assert {key: built.param_groups[0][key] for key in expected} == expected


@pytest.mark.parametrize(
    ("optim", "optim_args", "expected"),
    [
        ("adamw_torch", "state_dtype=8bit,master_weights=split", ("8bit", "split")),
        ("adamw_8bit", "master_weights=true", ("8bit", True)),
        (
            "adamw_anyprecision",
            "use_kahan_summation=off,variance_dtype=bfloat16",
            (torch.float32, False),
        ),
        (
            "adamw_anyprecision",
            "use_kahan_summation=True,momentum_dtype=bfloat16,variance_dtype=bfloat16",
            (torch.bfloat16, "split"),
        ),
    ],
)
def test_optim_args_choose_the_storage(new_trainer, optim, optim_args, expected):
    built = use_optimizer(new_trainer(optim=optim, optim_args=optim_args)).create_optimizer()
    assert (built.state_dtype, built.master_weights) == expected


@pytest.mark.parametrize(("optimizer", "optim"), [(None, "adamw_8bit"), ("AdEMAMix", "rmsprop")])
def test_optim_args_that_have_no_effect_are_named(new_trainer, optimizer, optim):
    with pytest.warns(UserWarning, match="optim_args sets alpha, which"):
        built = use_optimizer(
            new_trainer(optim=optim, optim_args="alpha=0.5"), optimizer
        ).create_optimizer()
    assert built.defaults.get("alpha") != 0.5


def test_options_for_a_name_that_is_left_alone_are_refused(new_trainer):
    with pytest.raises(ValueError, match="optim='lomo' cannot take these options"):
        use_optimizer(new_trainer(optim="lomo"), skip_nonfinite=True)


def test_a_class_with_wider_state_than_the_args_name_is_pointed_out(new_trainer):
    trainer = use_optimizer(new_trainer(optim="paged_adamw_8bit"), "AdamW")
    with pytest.warns(UserWarning, match=r"use_optimizer\(trainer\), with no name") as caught:
        assert trainer.create_optimizer().state_dtype == torch.float32
    assert len(caught) == 1


def test_relora_gets_state_that_it_can_prune(new_trainer):
    trainer = use_optimizer(new_trainer(optim="adamw_8bit", max_steps=1))
    trainer.add_callback(type("ReLoRACallback", (imported("transformers").TrainerCallback,), {}))
    with pytest.warns(UserWarning, match="stays in fp32, so that ReLoRACallback can prune it"):
        trainer.train()
    assert {"exp_avg" in state for state in trainer.optimizer.state.values()} == {True}


@pytest.mark.parametrize("is_installed", [True, False])
def test_our_class_with_optim_bits_trains_without_the_package(
    new_trainer, is_installed, monkeypatch
):
    trainer = new_trainer(max_steps=1)
    trainer.optimizer_cls_and_kwargs = bitsandbytes.AdamW, dict(optim_bits=8)
    with monkeypatch.context() as context:
        if not is_installed:
            context.setitem(sys.modules, "bitsandbytes", None)
        trainer.create_optimizer()
    assert trained(trainer).isfinite().all()
    assert len(in_eight_bits(trainer)) == (4 if is_installed else 5)
