"""Train a small transformer with Muon and with AdamW. Prints their held-out losses."""

from __future__ import annotations

import argparse
from collections.abc import Callable

import torch
from byte_transformer import BATCH, ByteTransformer, documentation, loss_of, sample
from tqdm import tqdm

import fusedopt

Build = Callable[[torch.nn.Module, float], fusedopt.FusedOptimizer]
WAYS: dict[str, Build] = {
    "AdamW": lambda model, lr: fusedopt.AdamW(
        fusedopt.weight_decay_groups(model, 0.1), lr, betas=(0.9, 0.95), max_grad_norm=1.0
    ),
    "Muon": lambda model, lr: fusedopt.Muon(
        fusedopt.muon_groups(model, 0.1), lr, adjust_lr_fn="match_rms_adamw", max_grad_norm=1.0
    ),
}


def held_out_loss(way: str, steps: int, lr: float) -> float:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = documentation()
    training, held_out = text.tensor_split([len(text) * 9 // 10])
    generator = torch.manual_seed(0)
    model = ByteTransformer().to(device)
    optimizer = WAYS[way](model, lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in tqdm(range(steps), way, leave=False, mininterval=1):
        optimizer.zero_grad()
        loss_of(model, sample(training, BATCH, generator).to(device)).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return loss_of(model, sample(held_out, 512, torch.manual_seed(0)).to(device)).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 3e-3, 1e-2])
    arguments = parser.parse_args()
    print(f"| First rate | {' | '.join(WAYS)} |\n|---|---|---|")
    for lr in arguments.rates:
        losses = (f"{held_out_loss(way, arguments.steps, lr):.3f}" for way in WAYS)
        print(f"| {lr:g} | {' | '.join(losses)} |", flush=True)


if __name__ == "__main__":
    main()
