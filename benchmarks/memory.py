"""The peak memory of training a pretrained model, for each way of saving some.

python -m benchmarks.memory [MODEL] [--tokens N]

It needs transformers, and downloads the model.
"""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import fusedopt
from benchmarks import footprint

_STOCHASTIC = partial(fusedopt.AdamW, master_weights=False)
WAYS: dict[str, Callable[..., Any]] = {
    "fp32 masters, the default": fusedopt.AdamW,
    "Split masters": partial(fusedopt.AdamW, master_weights="split"),
    "fp32 masters, 8-bit state": partial(fusedopt.AdamW, state_dtype="8bit"),
    "No masters, bf16 state": partial(_STOCHASTIC, state_dtype=torch.bfloat16),
    "No masters, 8-bit state": partial(_STOCHASTIC, state_dtype="8bit"),
    "torch's fused AdamW, all in bf16": partial(torch.optim.AdamW, fused=True),
}


def peak_bytes(model: Any, tokens: torch.Tensor, optimizer: Any, in_backward: bool) -> int:
    """The weights, and the most that tensors hold beside them during the first two steps."""

    def train() -> None:
        for _ in range(2):
            loss = model(input_ids=tokens, labels=tokens).loss
            with optimizer.step_in_backward() if in_backward else contextlib.nullcontext():
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    weights = sum(int(param.nbytes) for param in model.parameters())
    return weights + footprint.tensor_peak(train, tokens.device)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=16, help="few, so that activations are small")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    model.to(device)
    tokens = torch.arange(arguments.tokens, device=device)[None]
    count = sum(param.numel() for param in model.parameters())

    print(f"{count:,} parameters on {device}. Peak MB, and in brackets bytes a parameter.\n")
    print("| Storage | Ordinary step | Step inside backward |\n|---|---|---|")
    for title, build in WAYS.items():
        cells = ["", ""]
        for inside in (False, True)[: 1 + ("torch" not in title)]:
            peak = peak_bytes(model, tokens, build(model.parameters(), lr=1e-5), inside)
            cells[inside] = f"{peak / 1e6:,.0f} ({peak / count:.1f})"
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
