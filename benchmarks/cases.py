"""What is timed: an optimizer, on a model, in some condition."""

from __future__ import annotations

import math
import random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.models import MODELS

OPTIONS: dict[str, dict[str, Any]] = {
    "AdamW": dict(lr=1e-4, weight_decay=0.01),
    "Lamb": dict(lr=1e-4, weight_decay=0.01),
    "Adan": dict(lr=1e-4, weight_decay=0.01),
    "LARS": dict(lr=1e-4, weight_decay=0.01, momentum=0.9),
}


class Case(NamedTuple):
    optimizer: str
    model: str
    #: "fp32"; "mixed" for bf16 with fp32 masters and clipping; or fp32 with "new-grads",
    #: "some-grads" (another tenth is missing on every step), "misaligned", "zero-state" or
    #: "denormal-state".
    condition: str = "fp32"

    @property
    def name(self) -> str:
        return "/".join(self)

    @property
    def numel(self) -> int:
        return sum(map(math.prod, MODELS[self.model]))

    def parameters(self, device: torch.device) -> list[Tensor]:
        dtype = torch.bfloat16 if self.condition == "mixed" else torch.float32
        offset = int(self.condition == "misaligned")

        def filled(shape: tuple[int, ...], scale: float) -> Tensor:
            memory = torch.empty(offset + math.prod(shape), dtype=dtype, device=device)
            return memory[offset:].view(shape).uniform_(-scale, scale)

        params: list[Tensor] = [torch.nn.Parameter(filled(s, 0.05)) for s in MODELS[self.model]]
        for param in params:
            param.grad = filled(param.shape, 0 if self.condition.endswith("-state") else 1e-3)
        return params

    def before_step(self, params: list[Tensor], state: list[Tensor]) -> None:
        """Not timed."""
        if self.condition == "new-grads":
            for param in params:
                assert param.grad is not None
                param.grad = param.grad.clone()
        if self.condition == "some-grads":
            for param in params:
                param.grad = None if random.random() < 0.1 else torch.full_like(param, 1e-3)
        if self.condition == "denormal-state":
            # Where a moment comes to rest after a long run of zero gradients.
            for tensor in state:
                tensor.fill_(6e-45)


CASES = [
    *(Case("AdamW", model) for model in MODELS),
    *(Case("AdamW", model, "mixed") for model in ("gpt2", "bert-large", "lora")),
    *(Case("AdamW", model, "new-grads") for model in ("gpt2", "lora", "tiny-2000")),
    Case("AdamW", "lora", "some-grads"),
    *(Case("AdamW", "gpt2", c) for c in ("misaligned", "zero-state", "denormal-state")),
    *(
        Case(optimizer, model)
        for optimizer in ("Lamb", "Adan", "LARS")
        for model in ("gpt2", "resnet50", "lora")
    ),
]
