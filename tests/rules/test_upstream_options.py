"""Whatever an upstream reads while it steps either takes effect here, or is refused by name.

The table was made from each upstream's source. test_upstreams.py pins what a constructor's argument
does to the upstream's results. So it is enough to show here that a change in mid-run, made where
the upstream would read it, steps exactly as that argument does. Muon has test_muon.py.
"""

import copy
import functools
import inspect
import operator
import pickle
import re
from typing import NamedTuple

import pytest
import torch

import fusedopt
from fusedopt.catalogue import OPTIMIZERS
from fusedopt.compat import bitsandbytes, deepspeed, neox, torchao, transformer_engine
from tests.support.bits import assert_same_bits, parameters_of
from tests.support.cases import BF16, FP32
from tests.support.environment import imported
from tests.support.runs import normal


class Reads(NamedTuple):
    """What an upstream reads. `x` is a group's key, `.x` an attribute, `:x` a key of `defaults`."""

    #: Each acts as the constructor's argument of the same name, or as the one that `ALIASES` gives.
    options: str
    #: The constructor's arguments under which all of those have an effect.
    given: dict = {}
    #: Each is refused by name.
    refused: str = ""
    #: Each picks an implementation or caches a result, so the upstream's result stays the same.
    idle: str = ""
    #: Each has a test of its own below.
    others: str = ""


ADAM = "lr betas eps weight_decay"
SGD = "lr momentum dampening weight_decay nesterov"
APEX_ADAM = f"{ADAM} bias_correction .adam_w_mode"
APEX_LAMB = f"{APEX_ADAM} grad_averaging .use_nvlamb :max_grad_norm"
FREE = "lr weight_decay warmup_steps r weight_lr_power"
HEAVY = dict(momentum=0.8)
TORCH = dict(refused="differentiable", idle="foreach capturable")
TORCH_FUSED = dict(refused="differentiable", others=".grad_scale .found_inf")
APEX_SGD = Reads(
    f"{SGD} .wd_after_momentum",
    HEAVY,
    idle=".materialize_master_grads",
    others=".most_recent_scale",
)
SUMS = dict(refused="weight_sum lr_max", idle="foreach", others="k train_mode")
BNB = ".args .mng .optimizer_name"
TE, DS, BITS = (f"compat.{name}." for name in ("transformer_engine", "deepspeed", "bitsandbytes"))

TABLE = {
    "Adam": Reads(
        f"{ADAM} amsgrad maximize decoupled_weight_decay",
        idle="foreach capturable fused",
        **TORCH_FUSED,
    ),
    "AdamW": Reads(f"{ADAM} amsgrad maximize", idle="foreach capturable fused", **TORCH_FUSED),
    "SGD": Reads(f"{SGD} maximize", HEAVY, idle="foreach fused", **TORCH_FUSED),
    "Adagrad": Reads(
        "lr lr_decay weight_decay eps maximize",
        refused="differentiable",
        idle="foreach fused",
        others=".grad_scale .found_inf :initial_accumulator_value",
    ),
    "Adadelta": Reads("lr rho eps weight_decay maximize", **TORCH),
    "Adamax": Reads(f"{ADAM} maximize", **TORCH),
    "NAdam": Reads(f"{ADAM} momentum_decay decoupled_weight_decay maximize", **TORCH),
    "RAdam": Reads(f"{ADAM} decoupled_weight_decay maximize", **TORCH),
    "RMSprop": Reads("lr alpha eps weight_decay momentum centered maximize", **TORCH),
    "Lion": Reads(
        "lr betas weight_decay caution corrected_weight_decay maximize",
        idle="foreach",
        others="max_lr_snapshot",
    ),
    "AdEMAMix": Reads(f"{ADAM} alpha beta3_warmup alpha_warmup"),
    "StableAdamW": Reads(
        "lr beta1 beta2 eps weight_decay decouple_lr max_lr",
        dict(decouple_lr=True, max_lr=0.2),
        refused="kahan_sum gradient_release step",
        idle="foreach triton",
    ),
    "AdaBelief": Reads(
        f"{ADAM} amsgrad .weight_decouple .fixed_decay .rectify .degenerated_to_sgd", idle="buffer"
    ),
    "AdaBound": Reads(f"{ADAM} final_lr gamma amsbound", dict(gamma=0.2), others=".base_lrs"),
    "Yogi": Reads(f"{ADAM} initial_accumulator"),
    "Adan": Reads(f"{ADAM} no_prox caution :max_grad_norm", idle="foreach fused", others="step"),
    "SophiaG": Reads("lr betas rho weight_decay maximize", dict(rho=0.01), idle="capturable"),
    "MADGRAD": Reads("lr momentum weight_decay eps decouple_decay"),
    "SGDScheduleFree": Reads(f"{FREE} momentum", dict(warmup_steps=4), **SUMS),
    "AdamWScheduleFree": Reads(f"{FREE} betas eps", dict(warmup_steps=4), **SUMS),
    "RAdamScheduleFree": Reads(
        f"{ADAM} r weight_lr_power silent_sgd_phase", dict(silent_sgd_phase=False), **SUMS
    ),
    # test_joint_rules.py has its estimate, and slice_p counts only at a parameter's first step.
    "Prodigy": Reads(
        f"{ADAM} beta3 decouple use_bias_correction safeguard_warmup d_coef growth_rate",
        dict(d0=0.1, d_coef=1000.0),
        idle="fsdp_in_use",
    ),
    "CAME": Reads(f"{ADAM} clip_threshold"),
    "Lamb": Reads(
        f"{ADAM} .clamp_value .adam .debias bias_correction always_adapt trust_clip :max_grad_norm "
        "caution",
        refused="decoupled_decay corrected_weight_decay",
    ),
    "LARS": Reads(f"{SGD} trust_coefficient trust_coeff eps always_adapt trust_clip", HEAVY),
    "NovoGrad": Reads(f"{ADAM} grad_averaging amsgrad"),
    "AdamP": Reads(f"{ADAM} delta wd_ratio nesterov", dict(delta=20.0)),
    "SGDP": Reads(f"{SGD} eps delta wd_ratio", dict(HEAVY, delta=20.0)),
    "SM3": Reads("lr momentum beta eps"),
    "Adafactor": Reads(
        "lr eps clip_threshold decay_rate beta1 weight_decay scale_parameter relative_step "
        "warmup_init",
        dict(relative_step=False),
    ),
    "OnebitAdam": Reads(
        f"{ADAM} .freeze_step", refused=".adam_freeze_key", others="non_freeze exp_avg_mask"
    ),
    "FusedAdam": Reads(f"{APEX_ADAM} .master_weights", idle=".capturable", others="step"),
    "FusedLAMB": Reads(APEX_LAMB, others="step"),
    "FusedMixedPrecisionLamb": Reads(
        f"{APEX_LAMB} .reduced_precision_dtype",
        refused=".param_groups_full_precision",
        others="step",
    ),
    "FusedSGD": APEX_SGD,
    "FusedNovoGrad": Reads(
        f"{ADAM} bias_correction grad_averaging norm_type init_zero",
        refused=".moment_mode exp_avg_sq",
        others="step",
    ),
    "FusedAdagrad": Reads("lr eps weight_decay .adagrad_w_mode"),
    f"{DS}FusedAdam": Reads(APEX_ADAM, others="step"),
    f"{DS}DeepSpeedCPUAdam": Reads(f"{ADAM} bias_correction .fp32_optimizer_states"),
    f"{TE}FusedAdam": Reads(
        f"{APEX_ADAM} .master_weights .store_param_remainders .use_decoupled_grad",
        refused=".name_to_dtype_map",
        idle=".capturable .fuse_unscale",
        others="step",
    ),
    f"{TE}FusedSGD": APEX_SGD,
    f"{BITS}Adam8bit": Reads(ADAM, refused=BNB, idle="alpha t_alpha t_beta3"),
    f"{BITS}AdamW8bit": Reads(ADAM, refused=BNB, idle="alpha t_alpha t_beta3"),
    f"{BITS}Lion8bit": Reads("lr betas weight_decay", refused=BNB, idle="eps"),
    f"{BITS}RMSprop8bit": Reads(ADAM, refused=BNB),
    f"{BITS}AdEMAMix8bit": Reads(f"{ADAM} alpha t_alpha t_beta3", refused=BNB),
    f"{BITS}Adagrad8bit": Reads("lr eps weight_decay", refused=BNB),
    f"{BITS}SGD8bit": Reads("lr betas weight_decay", HEAVY, refused=f"{BNB} nesterov", idle="eps"),
    "compat.torchao.AdamW8bit": Reads(f"{ADAM} amsgrad"),
    "compat.neox.madgrad_wd": Reads("lr momentum weight_decay eps"),
    "optim.dummy.Dummy": Reads("lr weight_decay"),
}

#: The new value of each option that is no switch. A switch is flipped.
VALUES = dict(lr=0.03, eps=0.3, weight_decay=0.3, momentum=0.5, dampening=0.5, lr_decay=0.5, r=1.0)
VALUES |= dict(rho=0.5, alpha=0.5, momentum_decay=0.5, final_lr=0.01, gamma=2.0, delta=0.0)
VALUES |= dict(beta=0.5, beta1=0.5, beta2=0.5, max_lr=0.5, wd_ratio=0.5, weight_lr_power=1.0)
VALUES |= dict(max_grad_norm=0.1, clamp_value=0.5, trust_coefficient=0.5, trust_coeff=0.5)
VALUES |= dict(clip_threshold=0.1, decay_rate=-0.3, initial_accumulator=0.5, norm_type=0)
VALUES |= dict(warmup_steps=9, alpha_warmup=9, beta3_warmup=9, t_alpha=9, t_beta3=9, freeze_step=4)
VALUES |= dict(
    reduced_precision_dtype=BF16, betas=(0.6, 0.7), beta3=0.5, d_coef=5000.0, growth_rate=1.1
)
OWN_VALUES = {("Adafactor", "eps"): (0.3, 2.0), ("Adafactor", "relative_step"): True}
OWN_VALUES |= {("CAME", "eps"): (0.3, 2.0)}
THREE_BETAS = ("Adan", "CAME", "AdEMAMix", f"{BITS}AdEMAMix8bit")
OWN_VALUES |= {(name, "betas"): (0.6, 0.7, 0.8) for name in THREE_BETAS}

#: The arguments that an entry stands for, where the names differ.
ALIASES = {
    ("LARS", "trust_coeff"): dict(trust_coefficient=0.5),
    ("StableAdamW", "beta1"): dict(betas=(0.5, 0.8)),
    ("StableAdamW", "beta2"): dict(betas=(0.8, 0.5)),
    (f"{BITS}RMSprop8bit", "betas"): dict(alpha=0.6),
    (f"{BITS}SGD8bit", "betas"): dict(momentum=0.6),
    ("Adafactor", "relative_step"): dict(relative_step=True, lr=None),
}
#: Further arguments, without which one option has no effect.
NEEDS = {
    "always_adapt": dict(weight_decay=0.0),
    "use_nvlamb": dict(weight_decay=0.0),
    "warmup_init": dict(relative_step=True, lr=None),
    "store_param_remainders": dict(master_weights=True),
    ("AdaBelief", "amsgrad"): dict(rectify=False),
    ("Lamb", "trust_clip"): dict(eps=10.0),
    ("LARS", "trust_clip"): dict(trust_coefficient=0.5),
}
#: These choose how 16-bit parameters are stored.
STORAGE = {"master_weights", "store_param_remainders", "reduced_precision_dtype"}
STORAGE |= {"fp32_optimizer_states", "kahan_sum"}
COUNTS = ("step", "k")


def entries(column, only=None):
    found = [(name, entry) for name, row in TABLE.items() for entry in getattr(row, column).split()]
    return pytest.mark.parametrize(
        ("name", "entry"), [pair for pair in found if only is None or pair[1] in only.split()]
    )


def class_of(name):
    return operator.attrgetter(name)(fusedopt)


@functools.cache
def defaults_of(name):
    return {key: each.default for key, each in inspect.signature(class_of(name)).parameters.items()}


def arguments(name, option):
    usual = dict(lr=0.1, weight_decay=0.1)
    if len(betas := defaults_of(name).get("betas", ())):
        # With so short a memory, rectification starts, and a maximum binds, within a few steps.
        usual["betas"] = (0.8,) * len(betas)
    given = {key: value for key, value in usual.items() if key in defaults_of(name)}
    return given | TABLE[name].given | NEEDS.get(option, NEEDS.get((name, option), {}))


def build(name, entry="", kind=None, **changed):
    option = entry.lstrip(".:")
    values = normal([(6, 8), (8,)], 0)
    params = [value.to(BF16 if option in STORAGE else FP32).requires_grad_() for value in values]
    return (kind or class_of(name))(params, **arguments(name, option) | changed)


def new_value(name, option):
    if (name, option) in OWN_VALUES or option in VALUES:
        return OWN_VALUES.get((name, option), VALUES.get(option))
    return not arguments(name, option).get(option, defaults_of(name).get(option))


def write(optimizer, entry, value):
    if entry.startswith("."):
        setattr(optimizer, entry[1:], value)
    elif entry.startswith(":"):
        optimizer.defaults[entry[1:]] = value
    else:
        optimizer.param_groups[0][entry] = value
    return optimizer


def train(optimizer, seeds=range(2, 10), count=2):
    """Step the first `count` parameters on gradients that shrink, and return all the weights."""
    params = parameters_of(optimizer)
    for seed in seeds:
        for param, grad in zip(params[:count], normal([(6, 8), (8,)], seed), strict=False):
            param.grad = (grad / seed).to(param.dtype)
            param.decoupled_grad = -param.grad
        if hasattr(optimizer, "update_hessian"):
            optimizer.update_hessian()
        optimizer.step()
    exact = getattr(optimizer, "master_param", torch.detach)
    return torch.cat([exact(param).flatten() for param in params])


def started(name, entry=""):
    """An optimizer that has cached its options, and has yet to step its second parameter."""
    optimizer = build(name, entry)
    train(optimizer, [1], count=1)
    return optimizer


def going_on_from(old, new):
    """Give `new` the weights, state and counts of `old`, and none of its options."""
    for own, other in zip(parameters_of(new), parameters_of(old), strict=True):
        own.data.copy_(other)
        new.state.update({own: copy.deepcopy(old.state[other])} if other in old.state else {})
    group = old.param_groups[0]
    if "base_lr" in group:
        # AdaBound records its first rate, which a later change of `lr` must leave alone.
        new.base_lrs = old.base_lrs
    new.param_groups[0].update(
        {key: group[key] for key in old._schema.rule_of(group).shared_scalars}
    )
    new.param_groups[0].update({key: int(group[key]) for key in group.keys() & COUNTS})
    return new


def assert_differ(changed, unchanged):
    assert changed.isfinite().all()
    assert not torch.equal(changed, unchanged)


def test_the_table_has_every_class():
    assert TABLE.keys() >= OPTIMIZERS.keys() - {"Muon", "NorMuon"}
    assert TABLE.keys() >= {
        BITS + name for name in bitsandbytes.__all__ if re.fullmatch(r"[^P].*8bit", name)
    }
    for module in (deepspeed, neox, torchao, transformer_engine):
        for name, kind in vars(module).items():
            if getattr(kind, "__module__", "") == module.__name__ and hasattr(kind, "step"):
                assert name[0] == "_" or f"{module.__name__[len('fusedopt.') :]}.{name}" in TABLE


@entries("options")
def test_a_change_in_mid_run_acts_as_the_argument_does(name, entry):
    option = entry.lstrip(".:")
    value, changed = new_value(name, option), started(name, entry)
    built = build(name, entry, **ALIASES.get((name, option), {option: value}))
    if option == "corrected_weight_decay":
        # The correction shows only once the rate has left its first value.
        built, changed = write(built, "lr", 0.05), write(changed, "lr", 0.05)
    unchanged, expected = copy.deepcopy(changed), train(going_on_from(changed, built))
    assert_same_bits(train(write(changed, entry, value)), expected)
    if option == "store_param_remainders":
        assert changed.state[parameters_of(changed)[0]]["master_param"].dtype == torch.int16
    else:
        assert_differ(expected, train(unchanged))


@pytest.mark.parametrize(
    ("name", "key"),
    [
        *sorted(ALIASES.keys() - {("Adafactor", "relative_step")}),
        (f"{BITS}AdEMAMix8bit", "t_alpha"),
    ],
)
def test_a_new_group_may_use_the_upstreams_name(name, key):
    value = new_value(name, key)

    def in_a_group(params, **given):
        return class_of(name)([{"params": params, key: value}], **given)

    expected = train(build(name, **ALIASES.get((name, key), {key: value})))
    assert_same_bits(train(build(name, kind=in_a_group)), expected)


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        (name, entry)
        for name in TABLE
        for entry in TABLE[name].options.split()
        # These upstreams raise if an option needs new state in mid-run.
        if hasattr(torch.optim, name) and entry not in ("amsgrad", "centered")
        if (name, entry) not in [("RMSprop", "momentum"), ("Adafactor", "beta1")]
    ],
)
def test_a_change_in_mid_run_acts_as_in_the_installed_upstream(name, entry):
    package = imported("transformers").optimization if name == "Adafactor" else torch.optim
    results = []
    for kind in (class_of(name), getattr(package, name)):
        train(optimizer := build(name, entry, kind), [1], count=1)
        results.append(train(write(optimizer, entry, new_value(name, entry))))
    torch.testing.assert_close(*results, rtol=0, atol=1e-5)


@entries("refused")
def test_what_cannot_be_honoured_is_refused_by_name(name, entry):
    optimizer, option = started(name, entry), entry.lstrip(".")
    before = train(optimizer, [])
    value = {"kahan_sum": False, "weight_sum": 0, "lr_max": 0.0, "step": 7}.get(option, True)
    with pytest.raises((AttributeError, ValueError), match=option):
        train(write(optimizer, entry, value))
    assert_same_bits(train(optimizer, []), before)


@entries("idle")
def test_what_leaves_the_upstreams_result_alone_leaves_ours_alone(name, entry):
    value = not defaults_of(name).get(entry.lstrip("."))
    result = train(write(started(name), entry, value))
    assert_same_bits(result, train(started(name)))
    assert_differ(result, train(started(name), []))


@entries("others", "step k")
def test_the_groups_count_is_where_a_new_parameter_starts(name, entry):
    optimizer = write(started(name), entry, 100)
    train(optimizer, [2])
    assert optimizer.state[parameters_of(optimizer)[1]]["step"] == 101


@entries("others", ".grad_scale .most_recent_scale")
def test_a_scale_divides_the_gradients(name, entry):
    scaled, plain = write(started(name), entry, torch.tensor(4.0)), started(name)
    with plain.using_gradients(lambda param: param.grad / 4):
        assert_same_bits(train(scaled, [2]), train(plain, [2]))
    if entry == ".most_recent_scale":
        assert_same_bits(train(scaled), train(plain), "apex resets the scale after a step")


@entries("others", ".found_inf")
def test_an_overflow_flag_skips_the_step(name, entry):
    assert_same_bits(train(write(started(name), entry, torch.ones(()))), train(started(name), []))


@entries("others", ":initial_accumulator_value")
def test_a_later_group_starts_from_the_default(name, entry):
    def with_a_later_group(params, **given):
        optimizer = write(class_of(name)(params[:1], **given), entry, 0.5)
        optimizer.add_param_group({"params": params[1:]})
        return optimizer

    expected = train(build(name, initial_accumulator_value=0.5))
    assert_same_bits(train(build(name, kind=with_a_later_group))[-8:], expected[-8:])


@entries("others", ".base_lrs max_lr_snapshot")
def test_the_first_rate_can_be_rewritten(name, entry):
    given = dict(corrected_weight_decay=True) if name == "Lion" else {}
    rewritten = write(build(name, **given), entry, 0.5 if name == "Lion" else [0.5])
    expected = train(write(build(name, lr=0.5, **given), "lr", 0.1))
    assert_same_bits(train(rewritten), expected)
    assert_differ(expected, train(build(name, **given)))


@entries("others", "train_mode")
def test_eval_mode_refuses_to_step(name, entry):
    with pytest.raises(RuntimeError, match="eval mode"):
        train(write(started(name), entry, False))


@entries("others", "non_freeze")
def test_a_group_can_stay_unfrozen(name, entry):
    result = train(write(build(name, freeze_step=2), entry, True))
    assert_same_bits(result, train(build(name)))
    assert_differ(result, train(build(name, freeze_step=2)))


@entries("others", "exp_avg_mask")
def test_a_mask_clears_the_frozen_momentum(name, entry):
    train(optimizer := write(build(name, freeze_step=2), entry, torch.arange(8) % 2))
    momentum = optimizer.state[parameters_of(optimizer)[1]]["exp_avg"]
    assert (momentum != 0).tolist() == [False, True] * 4


def test_every_other_entry_has_a_test():
    marks = [
        mark
        for name, test in globals().items()
        if name.startswith("test_")
        for mark in getattr(test, "pytestmark", ())
    ]
    tested = {case for mark in marks for case in mark.args[1]}
    assert tested >= {(name, entry) for name in TABLE for entry in TABLE[name].others.split()}


@pytest.mark.parametrize("is_pending", [False, True])
def test_a_copy_follows_the_default_limit_as_the_original_does(is_pending):
    optimizer = write(started("FusedLAMB"), "max_grad_norm", 0.5)
    if is_pending:
        write(optimizer, ":max_grad_norm", 0.1)
    train(twin := pickle.loads(pickle.dumps(optimizer)), [2])
    assert twin.param_groups[0]["max_grad_norm"] == (0.1 if is_pending else 0.5)


def test_a_sum_that_is_also_written_to_the_state_is_taken():
    optimizer = write(started("SGDScheduleFree"), "weight_sum", 0)
    optimizer.state[parameters_of(optimizer)[0]]["weight_sum"].fill_(0)
    assert_differ(train(optimizer), train(started("SGDScheduleFree")))


@pytest.mark.parametrize("with_the_state", [False, True])
def test_a_wrapper_may_copy_outdated_sums_back(with_the_state):
    """`ZeroRedundancyOptimizer` does so before each step, and together with the state in a load."""
    optimizer = started("SGDScheduleFree")
    outdated = dict(optimizer.param_groups[0])
    optimizer.state_dict()
    if with_the_state:
        outdated["weight_sum"] = 0.0
        optimizer.state.update({param: copy.deepcopy(s) for param, s in optimizer.state.items()})
    optimizer.param_groups[0].update(outdated)
    assert_same_bits(train(optimizer), train(started("SGDScheduleFree")))
