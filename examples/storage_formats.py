"""Train one bf16 model with each way of storing its weights and AdamW's state.

Prints each one's held-out loss.
"""

from __future__ import annotations

import argparse
import statistics
from typing import Any

import torch
from byte_transformer import BATCH, ByteTransformer, documentation, loss_of, sample
from tqdm import tqdm

import fusedopt

WAYS: dict[str, tuple[Any, dict[str, Any]]] = {
    "fp32 masters": (fusedopt.AdamW, {}),
    "split masters": (fusedopt.AdamW, {"master_weights": "split"}),
    "bf16 state, stochastically rounded weights": (
        fusedopt.AdamW,
        {"master_weights": False, "state_dtype": torch.bfloat16},
    ),
    "bf16 weights rounded to nearest, fp32 state": (
        fusedopt.AdamW,
        {"master_weights": False, "stochastic_rounding": False},
    ),
    "plain bf16 throughout (torch's AdamW)": (torch.optim.AdamW, {"fused": True}),
}


def train(way: str, steps: int, lr: float, seed: int) -> tuple[float, float]:
    """The loss on held-out text, and the bytes of state for each parameter."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = documentation()
    training, held_out = text.tensor_split([len(text) * 9 // 10])
    generator = torch.manual_seed(seed)
    model = ByteTransformer().to(device, torch.bfloat16)
    optimizer_class, keywords = WAYS[way]
    optimizer = optimizer_class(model.parameters(), lr, **keywords)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in tqdm(range(steps), way, leave=False, mininterval=1):
        optimizer.zero_grad()
        loss_of(model, sample(training, BATCH, generator).to(device)).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        loss = loss_of(model, sample(held_out, 512, torch.manual_seed(0)).to(device)).item()
    state = sum(value.nbytes for entry in optimizer.state.values() for value in entry.values())
    return loss, state / sum(param.numel() for param in model.parameters())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    print("| Storage | State, bytes a parameter | Held-out loss, by seed |\n|---|---|---|")
    for way in WAYS:
        runs = [train(way, arguments.steps, arguments.lr, seed) for seed in range(arguments.seeds)]
        losses, sizes = zip(*runs, strict=True)
        by_seed = ", ".join(f"{loss:.3f}" for loss in losses)
        print(f"| {way} | {statistics.mean(sizes):.0f} | {by_seed} |", flush=True)


if __name__ == "__main__":
    main()
