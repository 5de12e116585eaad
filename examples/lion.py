"""A new optimizer from a rule of your own: Lion (Chen et al., arXiv:2302.06675)."""

from __future__ import annotations

import torch
from byte_transformer import BATCH, ByteTransformer, documentation, loss_of, sample

import fusedopt
from fusedopt.lang import Options, Parameter, sign


class LionRule(fusedopt.Rule):
    state = ("exp_avg",)

    def update(self, x: Parameter, o: Options) -> None:
        direction = sign(o.beta1 * x.exp_avg + (1 - o.beta1) * x.grad)
        x.param -= o.lr * (direction + o.weight_decay * x.param)
        x.exp_avg = o.beta2 * x.exp_avg + (1 - o.beta2) * x.grad


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator, text = torch.manual_seed(0), documentation()
    model = ByteTransformer().to(device, torch.bfloat16)
    optimizer = fusedopt.RuleOptimizer(
        model.parameters(),
        LionRule(),
        lr=3e-4,
        betas=(0.9, 0.99),
        weight_decay=0.1,
        max_grad_norm=1.0,
    )
    for step in range(1, 101):
        optimizer.zero_grad()
        loss = loss_of(model, sample(text, BATCH, generator).to(device))
        loss.backward()
        optimizer.step()
        if step == 1 or step % 20 == 0:
            print(f"step {step}: loss {loss.item():.3f} on {', '.join(optimizer.backends_used)}")


if __name__ == "__main__":
    main()
