"""The rows of the parity table. Rows here put a new optimizer through the shared tests."""

import re

import torch

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

#: One setting of each class that uses all its state.
TYPICAL = {
    "Adam": dict(lr=0.01, weight_decay=0.1, amsgrad=True),
    "AdamW": dict(lr=0.01),
    "FusedAdam": dict(lr=0.01, weight_decay=0.1, master_weights=True),
    "Lamb": dict(lr=0.01, weight_decay=0.1),
    "Adan": dict(lr=0.01, weight_decay=0.1),
    "LARS": dict(lr=0.5, weight_decay=0.1, momentum=0.9, trust_coefficient=0.1),
    "SGD": dict(lr=0.05, weight_decay=0.1, momentum=0.9),
    "Adagrad": dict(lr=0.05, weight_decay=0.1, lr_decay=0.01, initial_accumulator_value=0.1),
    "Adadelta": dict(lr=0.5, weight_decay=0.1, eps=1e-3),
    "Adamax": dict(lr=0.01, weight_decay=0.1),
    "NAdam": dict(lr=0.01, weight_decay=0.1),
    "RAdam": dict(lr=0.05, weight_decay=0.1, betas=(0.9, 0.95)),
    "AdaBelief": dict(lr=0.05, weight_decay=0.1, amsgrad=True, rectify=False),
    "AdaBound": dict(lr=0.01, weight_decay=0.1, amsbound=True),
    "Yogi": dict(lr=0.01, weight_decay=0.1),
    "SophiaG": dict(lr=0.01),
    "MADGRAD": dict(lr=0.05, weight_decay=0.1),
    "AdamWScheduleFree": dict(lr=0.02, weight_decay=0.1, warmup_steps=2),
    "SGDScheduleFree": dict(lr=0.1, weight_decay=0.1),
    "RAdamScheduleFree": dict(lr=0.02, weight_decay=0.1, silent_sgd_phase=False),
    "Prodigy": dict(lr=1.0, d0=0.01, weight_decay=0.1),
    "CAME": dict(lr=0.001, weight_decay=0.1),
    "NovoGrad": dict(lr=0.05, weight_decay=0.1, amsgrad=True),
    "AdamP": dict(lr=0.01, weight_decay=0.1, delta=2.0),
    "SGDP": dict(lr=0.05, weight_decay=0.1, momentum=0.9, delta=2.0),
    "SM3": dict(lr=0.1, momentum=0.5),
    "Adafactor": dict(lr=0.05, weight_decay=0.1, beta1=0.5, relative_step=False),
    # Matrix products differ between devices, so tests/rules/test_muon.py has those.
    "Muon": dict(lr=0.05, use_muon=None, ns_steps=0),
    "NorMuon": dict(lr=0.05, use_muon=None, ns_steps=0),
    "Lion": dict(lr=0.01, weight_decay=0.1),
    "RMSprop": dict(lr=0.01, weight_decay=0.1, momentum=0.5),
    "AdEMAMix": dict(lr=0.01, weight_decay=0.1, beta3_warmup=5, alpha_warmup=3),
    "StableAdamW": dict(lr=0.01, weight_decay=0.1),
    "FusedLAMB": dict(lr=0.01, master_weights=True, max_grad_norm=None),
    "FusedMixedPrecisionLamb": dict(lr=0.01, reduced_precision_dtype=BF16, max_grad_norm=None),
    "FusedSGD": dict(lr=0.05, weight_decay=0.1, momentum=0.9, master_weights=True),
    "FusedNovoGrad": dict(lr=0.5, weight_decay=0.1, master_weights=True),
    "FusedAdagrad": dict(lr=0.05, weight_decay=0.1, master_weights=True),
    "compat.lmflow.Dummy": dict(lr=0.1, weight_decay=0.5),
    "compat.neox.madgrad_wd": dict(lr=0.05, weight_decay=0.1),
    "compat.deepspeed.FusedAdam": dict(lr=0.01, weight_decay=0.1, master_weights=True),
    "compat.deepspeed.DeepSpeedCPUAdam": dict(lr=0.01, weight_decay=0.1, master_weights=True),
}

#: The others run the kernels of one of these.
KERNELS = [n for n in TYPICAL if not any(word in n for word in ("Fused", "deepspeed", "neox"))]

#: One of each kind of program: one sweep, sums over the tensor, and tiles.
REPRESENTATIVES = ["AdamW", "Lamb", "Adafactor"]

#: For tests of the base class's logic: a class for each hook that it has, and each kind of count.
ONE_FOR_EACH_HOOK = [
    *REPRESENTATIVES,
    "FusedAdam",
    "FusedMixedPrecisionLamb",
    "FusedSGD",
    "AdamWScheduleFree",
    "SophiaG",
    "Muon",
    "Prodigy",
]

#: Those whose rules see rows, columns or axes.
TILED = ["AdamP", "SGDP", "SM3", "Adafactor", "CAME"]

#: Those whose rules add up a tensor's elements, in an order that follows its layout or its shards.
SUMMING = [
    n
    for n in TYPICAL
    if re.search("Lamb|LAMB|LARS|NovoGrad|AdamP|SGDP|Adafactor|Stable|Muon|CAME|Prodigy", n)
]

#: Between them, these turn every option of every class both ways.
OPTIONS = [
    ("Adam", {}),
    ("Adam", dict(lr=0.02, betas=(0.8, 0.9), eps=0.01, weight_decay=0.1)),
    ("Adam", dict(weight_decay=0.1, decoupled_weight_decay=True, maximize=True)),
    ("Adam", dict(betas=(0.5, 0.6), amsgrad=True, max_grad_norm=1.0)),
    ("Adam", dict(betas=(0.0, 0.0), max_grad_norm=1e9, skip_nonfinite=True)),
    ("AdamW", {}),
    ("AdamW", dict(lr=0.1, weight_decay=0.3, amsgrad=True, maximize=True, max_grad_norm=2.0)),
    ("AdamW", dict(capturable=True, fused=True, foreach=False)),
    ("Adam", dict(weight_decay=0.1, amsgrad=True, caution=True)),
    ("AdamW", dict(weight_decay=0.3, caution=True, cautious_decay=True, ema_decay=0.9)),
    ("FusedAdam", dict(weight_decay=0.1)),
    ("FusedAdam", dict(weight_decay=0.1, adam_w_mode=False, bias_correction=False)),
    ("Lamb", {}),
    ("Lamb", dict(lr=0.02, betas=(0.8, 0.9), eps=0.01, weight_decay=0.1, debias=True)),
    ("Lamb", dict(weight_decay=0.1, clamp_value=None, bias_correction=True, max_grad_norm=1.0)),
    ("Lamb", dict(always_adapt=False, maximize=True)),
    ("Lamb", dict(adam=True, clamp_value=0.5)),
    ("Lamb", dict(trust_clip=True, bias_correction=True, max_grad_norm=1e9)),
    ("Lamb", dict(weight_decay=0.1, caution=True, cautious_decay=True)),
    ("Adan", dict(weight_decay=0.1, caution=True, cautious_decay=True)),
    ("Adan", {}),
    ("Adan", dict(lr=0.02, betas=(0.8, 0.7, 0.9), eps=0.01, weight_decay=0.5, max_grad_norm=2.0)),
    ("Adan", dict(weight_decay=0.5, no_prox=True, maximize=True)),
    ("LARS", {}),
    ("LARS", dict(weight_decay=0.1, trust_coefficient=0.05, eps=0.2, max_grad_norm=3.0)),
    ("LARS", dict(momentum=0.9, weight_decay=0.1, nesterov=True, maximize=True)),
    ("LARS", dict(momentum=0.7, dampening=0.3, weight_decay=0.1)),
    ("LARS", dict(momentum=0.9, always_adapt=True, trust_clip=True)),
    ("SGD", {}),
    ("SGD", dict(momentum=0.9, weight_decay=0.1, nesterov=True, maximize=True)),
    ("SGD", dict(momentum=0.7, dampening=0.3, max_grad_norm=2.0)),
    ("Adagrad", {}),
    ("Adagrad", dict(lr_decay=0.1, weight_decay=0.1, initial_accumulator_value=0.5, eps=0.01)),
    ("Adadelta", {}),
    ("Adadelta", dict(lr=0.5, rho=0.7, eps=1e-3, weight_decay=0.1)),
    ("Adamax", {}),
    ("Adamax", dict(betas=(0.8, 0.9), eps=0.01, weight_decay=0.1)),
    ("NAdam", dict(weight_decay=0.1)),
    ("NAdam", dict(momentum_decay=30.0, weight_decay=0.1, decoupled_weight_decay=True)),
    ("RAdam", dict(weight_decay=0.1)),
    ("RAdam", dict(betas=(0.8, 0.9), weight_decay=0.1, decoupled_weight_decay=True)),
    ("AdaBelief", dict(weight_decay=0.1)),
    ("AdaBelief", dict(weight_decay=0.1, amsgrad=True, weight_decouple=False, rectify=False)),
    ("AdaBelief", dict(weight_decay=0.1, fixed_decay=True, degenerated_to_sgd=False, amsgrad=True)),
    ("AdaBound", {}),
    ("AdaBound", dict(final_lr=0.01, gamma=0.3, weight_decay=0.1, amsbound=True)),
    ("Yogi", {}),
    ("Yogi", dict(betas=(0.8, 0.9), initial_accumulator=0.5, weight_decay=0.1)),
    ("SophiaG", {}),
    ("SophiaG", dict(betas=(0.8, 0.9), rho=1e-3, weight_decay=0.0, maximize=True)),
    ("MADGRAD", dict(weight_decay=0.1)),
    ("MADGRAD", dict(momentum=0.0, weight_decay=0.1, eps=0.0, decouple_decay=True)),
    ("AdamWScheduleFree", {}),
    ("AdamWScheduleFree", dict(weight_decay=0.1, warmup_steps=3, r=0.5, weight_lr_power=1.5)),
    ("SGDScheduleFree", dict(lr=0.1)),
    ("SGDScheduleFree", dict(lr=0.1, momentum=0.7, weight_decay=0.1, warmup_steps=3, r=1.0)),
    ("RAdamScheduleFree", dict(betas=(0.8, 0.9), weight_decay=0.1, r=0.5, silent_sgd_phase=False)),
    ("RAdamScheduleFree", dict(weight_lr_power=1.5, silent_sgd_phase=False)),
    (
        "Prodigy",
        dict(use_bias_correction=True, safeguard_warmup=True, ema_decay=0.9, ema_warmup=True),
    ),
    ("Prodigy", dict(betas=(0.0, 0.9), beta3=0.5, decouple=False, weight_decay=0.1, slice_p=3)),
    ("Prodigy", dict(d0=0.01, d_coef=20.0, growth_rate=1.5, eps=0.1, max_grad_norm=1.0)),
    ("CAME", dict(lr=0.001)),
    (
        "CAME",
        dict(lr=0.01, eps=(0.1, 0.2), clip_threshold=0.5, betas=(0.5, 0.6, 0.7), maximize=True),
    ),
    ("NovoGrad", {}),
    ("NovoGrad", dict(betas=(0.8, 0.5), weight_decay=0.1, grad_averaging=True, amsgrad=True)),
    ("AdamP", dict(weight_decay=0.1)),
    ("AdamP", dict(weight_decay=0.1, delta=1.0, wd_ratio=0.3, nesterov=True, max_grad_norm=2.0)),
    ("SGDP", dict(lr=0.05, weight_decay=0.1, momentum=0.7, dampening=0.3, delta=1.5)),
    ("SGDP", dict(lr=0.05, weight_decay=0.1, momentum=0.9, nesterov=True, delta=1.0)),
    ("SM3", {}),
    ("SM3", dict(momentum=0.7, beta=0.9, eps=0.01, max_grad_norm=2.0)),
    ("Adafactor", {}),
    ("Adafactor", dict(warmup_init=True, eps=(1e-3, 1e3), weight_decay=0.1, maximize=True)),
    (
        "Adafactor",
        dict(
            lr=0.03,
            relative_step=False,
            scale_parameter=False,
            beta1=0.7,
            clip_threshold=0.7,
            decay_rate=-0.5,
        ),
    ),
    ("Muon", dict(use_muon=None, ns_steps=0, adjust_lr_fn="match_rms_adamw", flatten=True)),
    ("Muon", dict(use_muon=None, ns_steps=0, adjust_lr_fn="spectral_unclamped", nesterov=False)),
    ("Muon", dict(use_muon=False, adamw_betas=(0.8, 0.9), adamw_eps=0.01)),
    ("NorMuon", dict(use_muon=None, ns_steps=0, flatten=True, beta2=0.5, cautious_decay=True)),
    ("Lion", dict(weight_decay=0.5, cautious_decay=True, ema_decay=0.5)),
    ("Lion", {}),
    ("Lion", dict(lr=0.02, weight_decay=0.5, caution=True, corrected_weight_decay=True)),
    ("RMSprop", {}),
    ("RMSprop", dict(alpha=0.8, eps=0.01, weight_decay=0.1, momentum=0.5, centered=True)),
    ("RMSprop", dict(centered=True, maximize=True)),
    ("AdEMAMix", {}),
    ("AdEMAMix", dict(betas=(0.0, 0.9, 0.99), beta3_warmup=3, alpha_warmup=2, weight_decay=0.1)),
    ("StableAdamW", dict(lr=0.02)),
    ("StableAdamW", dict(lr=0.02, betas=(0.0, 0.9), eps=0.1, decouple_lr=True, max_lr=0.1)),
    ("FusedLAMB", dict(use_nvlamb=True, weight_decay=0.0, bias_correction=False)),
    ("FusedLAMB", dict(adam_w_mode=False, grad_averaging=False, max_grad_norm=0)),
    ("FusedMixedPrecisionLamb", dict(step=7)),
    ("FusedSGD", dict(lr=0.05, momentum=0.9, weight_decay=0.1, wd_after_momentum=True)),
    ("FusedNovoGrad", dict(lr=0.1, weight_decay=0.1, norm_type=0)),
    (
        "FusedNovoGrad",
        dict(reg_inside_moment=True, init_zero=True, bias_correction=False, grad_averaging=False),
    ),
    ("FusedAdagrad", dict(weight_decay=0.1, adagrad_w_mode=True)),
    ("compat.lmflow.Dummy", dict(lr=0.1, weight_decay=0.1)),
    ("compat.neox.madgrad_wd", dict(weight_decay=0.1)),
    ("compat.neox.madgrad_wd", dict(momentum=0.0, weight_decay=0.1)),
    ("compat.deepspeed.FusedAdam", dict(weight_decay=0.1, adam_w_mode=False)),
    ("compat.deepspeed.DeepSpeedCPUAdam", dict(weight_decay=0.1, amsgrad=True)),
]

_TO_NEAREST = dict(master_weights=False, stochastic_rounding=False)

#: The parameter's dtype, the gradient's, and the keywords that choose how all is stored.
STORAGE = {
    "fp32": (FP32, FP32, {}),
    "fp32-bf16grad": (FP32, BF16, {}),
    "fp32-fp16grad-bf16state": (FP32, FP16, dict(state_dtype=BF16)),
    "bf16-master": (BF16, BF16, dict(master_weights=True)),
    "bf16-master-fp32grad": (BF16, FP32, dict(master_weights=True)),
    "bf16-split": (BF16, BF16, dict(master_weights="split")),
    "bf16-split-bf16state": (BF16, FP16, dict(master_weights="split", state_dtype=BF16)),
    "bf16-plain": (BF16, BF16, _TO_NEAREST),
    "bf16-stochastic": (
        BF16,
        BF16,
        dict(master_weights=False, stochastic_rounding=True, state_dtype=BF16, rounding_seed=7),
    ),
    "fp16-master": (FP16, FP16, dict(master_weights=True)),
    "fp16-split-fp32grad": (FP16, FP32, dict(master_weights="split")),
    "fp16-plain-bf16grad": (FP16, BF16, _TO_NEAREST),
    "fp16-stochastic": (FP16, FP16, dict(master_weights=False)),
}

_STOCHASTIC_WEIGHTS = dict(master_weights=False, stochastic_rounding=True, rounding_seed=7)

#: The same for 8-bit state, which small tensors do not get.
EIGHT_BIT_STORAGE = {
    "fp32-8bit": (FP32, FP32, dict(state_dtype="8bit")),
    "bf16-master-8bit": (BF16, BF16, dict(state_dtype="8bit", master_weights=True)),
    "bf16-stochastic-8bit": (BF16, BF16, dict(state_dtype="8bit", **_STOCHASTIC_WEIGHTS)),
    "bf16-split-8bit": (BF16, FP32, dict(state_dtype="8bit", master_weights="split")),
    "fp16-stochastic-8bit": (FP16, FP16, dict(state_dtype="8bit", master_weights=False)),
    "fp16-master-8bit": (FP16, FP16, dict(state_dtype="8bit", master_weights=True)),
}

#: Those of `KERNELS` that store some state in eight bits.
EIGHT_BIT = [n for n in KERNELS if n not in ("MADGRAD", "SGDScheduleFree", "compat.lmflow.Dummy")]

#: A smaller choice, that still takes each path of loading and storing a weight.
MAIN_STORAGE = ["fp32", "bf16-master", "bf16-split", "bf16-stochastic", "fp16-master"]


def typical_options(name, **others):
    return {**TYPICAL[name], **others}


def required(name):
    """The arguments that have no default."""
    if "Muon" in name:
        return {"use_muon": None}
    return {"lr": 0.05} if name in ("SGDP", "FusedSGD", "StableAdamW", "CAME") else {}


def case_id(case):
    name, options = case
    return "-".join([name, *options])
