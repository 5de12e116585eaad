"""The rows of the parity table. A new optimizer joins every test by a few lines here."""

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
}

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
    ("FusedAdam", dict(weight_decay=0.1)),
    ("FusedAdam", dict(weight_decay=0.1, adam_w_mode=False, bias_correction=False)),
    ("Lamb", {}),
    ("Lamb", dict(lr=0.02, betas=(0.8, 0.9), eps=0.01, weight_decay=0.1, debias=True)),
    ("Lamb", dict(weight_decay=0.1, clamp_value=None, bias_correction=True, max_grad_norm=1.0)),
    ("Lamb", dict(always_adapt=False, maximize=True)),
    ("Lamb", dict(adam=True, clamp_value=0.5)),
    ("Lamb", dict(trust_clip=True, bias_correction=True, max_grad_norm=1e9)),
    ("Adan", {}),
    ("Adan", dict(lr=0.02, betas=(0.8, 0.7, 0.9), eps=0.01, weight_decay=0.5, max_grad_norm=2.0)),
    ("Adan", dict(weight_decay=0.5, no_prox=True, maximize=True)),
    ("LARS", {}),
    ("LARS", dict(weight_decay=0.1, trust_coefficient=0.05, eps=0.2, max_grad_norm=3.0)),
    ("LARS", dict(momentum=0.9, weight_decay=0.1, nesterov=True, maximize=True)),
    ("LARS", dict(momentum=0.7, dampening=0.3, weight_decay=0.1)),
    ("LARS", dict(momentum=0.9, always_adapt=True, trust_clip=True)),
]

#: The parameter's dtype, the gradient's, and the keywords that choose how all is stored.
STORAGE = {
    "fp32": (FP32, FP32, {}),
    "fp32-bf16grad": (FP32, BF16, {}),
    "fp32-fp16grad-bf16state": (FP32, FP16, dict(state_dtype=BF16)),
    "bf16-master": (BF16, BF16, dict(master_weights=True)),
    "bf16-master-fp32grad": (BF16, FP32, dict(master_weights=True)),
    "bf16-split": (BF16, BF16, dict(master_weights="split")),
    "bf16-split-bf16state": (BF16, FP16, dict(master_weights="split", state_dtype=BF16)),
    "bf16-plain": (BF16, BF16, dict(master_weights=False)),
    "bf16-stochastic": (
        BF16,
        BF16,
        dict(master_weights=False, stochastic_rounding=True, state_dtype=BF16, rounding_seed=7),
    ),
    "fp16-master": (FP16, FP16, dict(master_weights=True)),
    "fp16-split-fp32grad": (FP16, FP32, dict(master_weights="split")),
    "fp16-plain-bf16grad": (FP16, BF16, dict(master_weights=False)),
}

#: A smaller choice, that still takes each path of loading and storing a weight.
MAIN_STORAGE = ["fp32", "bf16-master", "bf16-split", "bf16-stochastic", "fp16-master"]


def case_id(case):
    name, options = case
    return "-".join([name, *options])
