"""What is timed: an optimizer, on a model, in some condition."""

from __future__ import annotations

import fnmatch
import functools
import math
import random
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from benchmarks.models import MODELS, THIN

_DECAYING = dict(lr=1e-4, weight_decay=0.01)
_WITH_MOMENTUM = dict(_DECAYING, momentum=0.9)
MUONS = ("Muon", "NorMuon")
OPTIONS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(["Adam", "AdamW", "Lamb", "Adan"], _DECAYING),
    **dict.fromkeys(["LARS", "SGD"], _WITH_MOMENTUM),
    **dict.fromkeys(["Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "AdaBelief"], _DECAYING),
    **dict.fromkeys(["AdaBound", "Yogi", "SophiaG", "MADGRAD"], _DECAYING),
    **dict.fromkeys(["AdamWScheduleFree", "SGDScheduleFree", "NovoGrad", "AdamP"], _DECAYING),
    **dict.fromkeys(["Lion", "RMSprop", "AdEMAMix", "StableAdamW"], _DECAYING),
    **dict.fromkeys(["RAdamScheduleFree", "CAME"], _DECAYING),
    "Prodigy": dict(weight_decay=0.01),
    "SGDP": _WITH_MOMENTUM,
    **dict.fromkeys(MUONS, _DECAYING),
    "SM3": dict(lr=1e-4, momentum=0.9),
    "Adafactor": dict(weight_decay=0.01),
}

CORE = ("Adam", "AdamW", "Lamb", "Adan", "LARS")
#: The optimizers that keep statistics of rows or columns, and so work in tiles.
TILED = ("Adafactor", "SM3", "AdamP", "SGDP")

#: Models of more elements than this fill much of a machine's memory, and take long to step.
LARGE = 200_000_000

MAX_GRAD_NORM = 1.0
#: The conditions in which every contender clips the gradients to MAX_GRAD_NORM.
CLIPPING = ("clipped", "mixed", "mixed-fp16", "training")
#: The conditions that time a whole training step. The second has no clipping, and no peers.
TRAINING = ("training", "in-backward")
#: The conditions in which each tensor has a group of its own, as under layer-wise lr decay.
IN_GROUPS = ("groups", "groups-new-lr")
#: The conditions with 8-bit state: beside bf16 weights, and beside fp32 weights.
EIGHT_BIT = ("8bit", "8bit-fp32")
_NO_MASTER, _CODES = dict(master_weights=False), dict(state_dtype="8bit")
#: What the condition "formats" times beside fp32: by title, the weights' dtype and our keywords.
FORMATS: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    "fp32 weights, 8-bit state": (torch.float32, _CODES),
    "bf16 weights, masters, fp32 state": (torch.bfloat16, {}),
    "bf16 weights, split masters, fp32 state": (torch.bfloat16, dict(master_weights="split")),
    "bf16 weights, masters, bf16 state": (torch.bfloat16, dict(state_dtype=torch.bfloat16)),
    "bf16 weights, masters, 8-bit state": (torch.bfloat16, _CODES),
    "bf16 weights, fp32 state": (torch.bfloat16, _NO_MASTER),
    "bf16 weights, bf16 state": (torch.bfloat16, dict(_NO_MASTER, state_dtype=torch.bfloat16)),
    "bf16 weights, 8-bit state": (torch.bfloat16, _NO_MASTER | _CODES),
    "fp16 weights, masters, fp32 state": (torch.float16, {}),
    "fp16 weights, masters, 8-bit state": (torch.float16, _CODES),
    "fp16 weights, 8-bit state": (torch.float16, _NO_MASTER | _CODES),
}
#: The keywords that fusedopt takes in each condition. Its peers get none of them.
OUR_KEYWORDS: dict[str, dict[str, Any]] = {
    **{condition: dict(max_grad_norm=MAX_GRAD_NORM) for condition in CLIPPING},
    "stochastic": dict(master_weights=False, state_dtype=torch.bfloat16),
    "8bit": dict(master_weights=False, state_dtype="8bit"),
    "8bit-fp32": dict(state_dtype="8bit"),
}


class Case(NamedTuple):
    optimizer: str
    model: str
    #: README.md explains each condition.
    condition: str = "fp32"

    @property
    def name(self) -> str:
        return "/".join(self)

    @property
    def numel(self) -> int:
        return sum(map(math.prod, MODELS[self.model]))

    def dtype(self, device: torch.device) -> torch.dtype:
        if self.condition in TRAINING:
            # Most CPUs multiply bf16 matrices so slowly that the optimizer's share would vanish.
            return torch.bfloat16 if device.type == "cuda" else torch.float32
        if self.condition == "mixed-fp16":
            return torch.float16
        is_bf16 = self.condition in ("mixed", "stochastic", "8bit")
        return torch.bfloat16 if is_bf16 else torch.float32

    def parameters(self, device: torch.device) -> list[Tensor]:
        dtype = self.dtype(device)
        offset = int(self.condition == "misaligned")

        def filled(shape: tuple[int, ...], scale: float) -> Tensor:
            memory = torch.empty(offset + math.prod(shape), dtype=dtype, device=device)
            values = _fill_randomly(memory[offset:], scale).view(shape)
            return _as_dtensor(values) if self.condition == "dtensor" else values

        params: list[Tensor] = [torch.nn.Parameter(filled(s, 0.05)) for s in MODELS[self.model]]
        for param in params:
            param.grad = filled(param.shape, 0 if self.condition.endswith("-state") else 1e-3)
        return params

    def grouped(self, params: list[Tensor]) -> list[Any]:
        """What an optimizer's constructor is given."""
        if self.condition not in IN_GROUPS:
            return params
        return [{"params": [p], "lr": 1e-4 * 0.99**depth} for depth, p in enumerate(params)]

    def before_step(self, params: list[Tensor], state: list[Tensor], groups: list[Any]) -> None:
        """This is not timed. The contenders share `state`, and `groups` has all of theirs."""
        if self.condition == "groups-new-lr":
            for group in groups:
                group["lr"] *= 0.9999
        if self.condition == "new-grads":
            for param in params:
                assert param.grad is not None
                param.grad = param.grad.clone()
        if self.condition == "moved-state":
            for tensor in state:
                tensor.data = tensor.data.clone()
        if self.condition == "some-grads":
            for param in params:
                param.grad = None if random.random() < 0.1 else torch.full_like(param, 1e-3)
        if self.condition == "denormal-state":
            # Where a moment comes to rest after a long run of zero gradients.
            for tensor in state:
                tensor.fill_(6e-45)


def _fill_randomly(values: Tensor, scale: float) -> Tensor:
    """Repeat one random block, because a CPU takes seconds to draw a number for every element."""
    first, *others = values.split(1_000_003)
    first.uniform_(-scale, scale)
    for block in others:
        block.copy_(first[: len(block)])
    return values


@functools.cache
def _mesh(device_type: str) -> DeviceMesh:
    store = torch.distributed.HashStore()  # type: ignore[attr-defined]
    torch.distributed.init_process_group(store=store, rank=0, world_size=1)
    return DeviceMesh(device_type, [0])


def _as_dtensor(values: Tensor) -> Tensor:
    return DTensor.from_local(values, _mesh(values.device.type), [Shard(0)])


def chosen_by(patterns: list[str]) -> list[Case]:
    """The cases whose names match, such as 'AdamW/gpt2/*', in the order of the patterns."""
    matches = (
        case
        for pattern in patterns
        for case in CASES
        if case.name == pattern
        or (case not in BY_NAME_ONLY and fnmatch.fnmatch(case.name, pattern))
    )
    return list(dict.fromkeys(matches))


#: The cases of the manual's table, with their titles there.
HEADLINE = {
    "AdamW/gpt2/fp32": "AdamW",
    "AdamW/gpt2/mixed": "AdamW in bf16, with masters and clipping",
    "AdamW/gpt2/8bit": "AdamW in bf16, with 8-bit state (torch in fp32)",
    "AdamW/gpt2/averaged": "AdamW, beside itself with `ema_decay`",
    "AdamW/lora/fp32": "AdamW on 512 LoRA tensors",
    "AdamW/lora-pairs/8bit-fp32": "AdamW on 512 LoRA tensors, with 8-bit state",
    "Prodigy/lora-pairs/fp32": "Prodigy on 512 LoRA tensors",
    "CAME/lora-pairs/fp32": "CAME on 512 LoRA tensors",
    "Lamb/gpt2/fp32": "Lamb",
    "Adan/gpt2/fp32": "Adan",
    "LARS/gpt2/fp32": "LARS",
    "AdamW/gpt2/training": "A whole training step with AdamW",
}

#: No wildcard chooses these cases, because torch.compile takes minutes over each.
BY_NAME_ONLY = [Case("AdamW", "gpt2", "compiled")]

_FOR_MUON = ("small-matrices", "gpt2-layer", "gpt2-matrices")
_LISTED = [
    # The cases that matter most come first, so that a run that is cut short has them.
    *(Case(optimizer, "gpt2") for optimizer in CORE),
    *(Case("AdamW", "gpt2", c) for c in ("mixed", "mixed-fp16", "training", "stochastic")),
    *(Case("AdamW", "gpt2", condition) for condition in EIGHT_BIT),
    Case("AdamW", "wide-40m", "formats"),
    Case("AdamW", "lora-pairs", "8bit-fp32"),
    *(Case("AdamW", "lora", condition) for condition in ("fp32", "clipped", "mixed")),
    *(Case("AdamW", "gpt2", condition) for condition in ("clipped", "in-backward")),
    Case("Lamb", "gpt2", "clipped"),
    *(Case(optimizer, model) for model in ("resnet50", "lora") for optimizer in CORE),
    *(Case(optimizer, model) for model in ("resnet50", "gpt2", *THIN) for optimizer in TILED),
    *(Case("AdamW", model) for model in MODELS if model not in (*THIN, *_FOR_MUON, "lora-pairs")),
    Case("AdamW", "bert-large", "mixed"),
    *(Case("AdamW", "tiny-1", condition) for condition in ("clipped", "FusedAdam")),
    *(Case("AdamW", "tiny-200", condition) for condition in IN_GROUPS),
    *(Case("AdamW", model, "new-grads") for model in ("gpt2", "lora", "tiny-2000")),
    *(Case("AdamW", "lora", condition) for condition in ("some-grads", "moved-state")),
    *(Case("AdamW", model, "dtensor") for model in ("tiny-500", "tiny-2000")),
    *(Case("AdamW", "gpt2", c) for c in ("misaligned", "zero-state", "denormal-state")),
    *(Case(optimizer, "gpt2") for optimizer in OPTIONS if optimizer not in MUONS),
    *(Case("Muon", model) for model in _FOR_MUON),
    Case("NorMuon", "small-matrices"),
    *(Case(optimizer, "lora-pairs") for optimizer in ("Prodigy", "CAME")),
    Case("AdamW", "gpt2", "averaged"),
    *BY_NAME_ONLY,
]
CASES = list(dict.fromkeys(_LISTED))
