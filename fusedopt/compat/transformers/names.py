"""The values of the Trainer's `optim` whose algorithm fusedopt has, and the class for each."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import Any, NamedTuple

from fusedopt import catalogue as own
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.compat import bitsandbytes, torchao


class Choice(NamedTuple):
    """What one value of `optim` stands for."""

    #: The package whose class the Trainer builds by itself, or None if the user has named a class.
    library: str | None
    kind: type[FusedOptimizer]
    #: The arguments that the name implies.
    options: Mapping[str, Any] = {}
    #: The keys that the Trainer reads from `optim_args` for this name.
    reads: tuple[str, ...] = ()


def _of_bitsandbytes(kind: type[FusedOptimizer], names: str, reads: str = "") -> dict[str, Choice]:
    """As the Trainer does, these take the plain class, and choose its form by keywords."""
    choices = {}
    for name in names.split():
        options = {"optim_bits": 8 if "8bit" in name else 32}
        options |= {"is_paged": True} if "paged" in name else {}
        choices[name] = Choice("bitsandbytes", kind, options, tuple(reads.split()))
    return choices


_RMSPROP = ("momentum", "alpha", "eps", "weight_decay", "centered")
_ANYPRECISION = (
    "use_kahan_summation",
    "momentum_dtype",
    "variance_dtype",
    "compensation_buffer_dtype",
)

CHOICES = {
    **_of_bitsandbytes(
        bitsandbytes.AdamW, "adamw_8bit adamw_bnb_8bit paged_adamw_8bit paged_adamw_32bit"
    ),
    **_of_bitsandbytes(bitsandbytes.Lion, "lion_8bit lion_32bit paged_lion_8bit paged_lion_32bit"),
    **_of_bitsandbytes(
        bitsandbytes.AdEMAMix,
        "ademamix ademamix_8bit paged_ademamix_8bit paged_ademamix_32bit",
        "beta1 beta2 beta3 alpha eps t_alpha t_beta3",
    ),
    **_of_bitsandbytes(
        bitsandbytes.RMSprop,
        "rmsprop_bnb rmsprop_bnb_8bit rmsprop_bnb_32bit",
        " ".join([*_RMSPROP, "min_8bit_size"]),
    ),
    "adamw_torch": Choice("torch", own.AdamW),
    "adamw_torch_fused": Choice("torch", own.AdamW, {"fused": True}),
    "sgd": Choice("torch", own.SGD, {}, ("momentum", "dampening", "weight_decay", "nesterov")),
    "adagrad": Choice("torch", own.Adagrad, {}, ("lr_decay", "weight_decay", "eps")),
    "rmsprop": Choice("torch", own.RMSprop, {}, _RMSPROP),
    "adamw_torch_8bit": Choice(
        "torchao", torchao.AdamW8bit, {}, ("block_size", "bf16_stochastic_round")
    ),
    "adamw_anyprecision": Choice("torchdistx", own.AdamW, {"master_weights": False}, _ANYPRECISION),
    # Whoever names Adafactor is short of memory, and masters would take more than all its state.
    "adafactor": Choice("transformers", own.Adafactor, {"master_weights": False}),
    "schedule_free_adamw": Choice(
        "schedulefree", own.AdamWScheduleFree, {}, ("weight_lr_power", "r")
    ),
    "schedule_free_radam": Choice(
        "schedulefree", own.RAdamScheduleFree, {}, ("weight_lr_power", "r")
    ),
    "schedule_free_sgd": Choice("schedulefree", own.SGDScheduleFree, {}, ("weight_lr_power", "r")),
    "stable_adamw": Choice("optimi", own.StableAdamW, {}, ("decouple_lr", "max_lr", "kahan_sum")),
}


def name_in(args: Any) -> str:
    """The `optim` of `TrainingArguments`, which holds it as a member of an enumeration."""
    return str(getattr(args.optim, "value", args.optim))


def why_left(name: str) -> str:
    """The reason for a name that is not in `CHOICES`."""
    if name in ("adamw_torch_xla", "adamw_torch_npu_fused"):
        return "fusedopt has no kernels for that device"
    return f"fusedopt does not have its {'4-bit state' if '4bit' in name else 'algorithm'}"


def prepare_to_resume(choice: Choice) -> None:
    """`torch.load` reads torchao's checkpoints only once it has registered its tensor class."""
    if choice.library == "torchao" and importlib.util.find_spec("torchao"):
        importlib.import_module("torchao.optim")
