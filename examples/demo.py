"""Train a small transformer in bf16 on Python's own documentation, and check every bit.

Run with `make demo`. The same gradients also go to the pure-PyTorch reference, and to torch's
fused AdamW for its timing.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import torch
from byte_transformer import BATCH, ByteTransformer, documentation, loss_of, sample
from torch import Tensor, nn
from tqdm import tqdm

import fusedopt

LR, BETAS, MAX_GRAD_NORM = 2e-3, (0.9, 0.95), 1.0


class TorchWithMasters:
    """The same step with torch alone: copy the gradients, clip, step the masters, copy back."""

    def __init__(self, params: list[Tensor]) -> None:
        self.params = params
        self.masters = [param.detach().float() for param in params]
        self.grads = [torch.empty_like(master) for master in self.masters]
        for master, grad in zip(self.masters, self.grads, strict=True):
            master.grad = grad
        self.optimizer = torch.optim.AdamW(self.masters, LR, BETAS, fused=True)

    def step(self) -> None:
        torch._foreach_copy_(self.grads, [p.grad for p in self.params if p.grad is not None])
        nn.utils.clip_grad_norm_(self.masters, MAX_GRAD_NORM, foreach=True)
        self.optimizer.step()
        torch._foreach_copy_(self.params, self.masters)


def milliseconds(step: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    step()
    wait()
    return 1e3 * (time.perf_counter() - start)


def same_bits(ours: fusedopt.FusedOptimizer, reference: fusedopt.FusedOptimizer) -> bool:
    def memory(optimizer: fusedopt.FusedOptimizer) -> Tensor:
        tensors = (t for param, state in optimizer.state.items() for t in (param, *state.values()))
        return torch.cat([tensor.detach().flatten().view(torch.uint8) for tensor in tensors])

    return torch.equal(memory(ours), memory(reference))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seconds", type=float, default=100, help="stop earlier on a slow machine")
    arguments = parser.parse_args()

    generator = torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text, model = documentation(), ByteTransformer().to(device, torch.bfloat16)
    params = list(model.parameters())
    twins, torch_masters, torch_plain = ([p.detach().clone() for p in params] for _ in range(3))
    print(f"{sum(p.numel() for p in params):,} bf16 parameters, {len(text):,} bytes of text")

    optimizer = fusedopt.AdamW(params, LR, BETAS, max_grad_norm=MAX_GRAD_NORM)
    reference = fusedopt.reference.AdamW(twins, LR, BETAS, max_grad_norm=MAX_GRAD_NORM)
    timed = {
        "fusedopt.AdamW, fp32 masters and clipping": optimizer.step,
        "torch's fused AdamW, fp32 masters and clipping": TorchWithMasters(torch_masters).step,
        "torch's fused AdamW, all bf16 and no clipping": torch.optim.AdamW(
            torch_plain, LR, BETAS, fused=True
        ).step,
    }
    times: dict[str, list[float]] = {name: [] for name in timed}
    losses = []
    deadline = time.monotonic() + arguments.seconds
    with tqdm(range(arguments.steps), "training", mininterval=1) as progress:
        for _ in progress:
            optimizer.zero_grad()
            loss = loss_of(model, sample(text, BATCH, generator).to(device))
            loss.backward()
            for param, *copies in zip(params, twins, torch_masters, torch_plain, strict=True):
                for copy in copies:
                    copy.grad = param.grad
            for name, step in timed.items():
                times[name].append(milliseconds(step))
            reference.step()
            losses.append(loss.item())
            progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
            if time.monotonic() > deadline:
                break

    tenths = torch.tensor(losses[1:] or losses).chunk(10)
    print(f"\nback end: {', '.join(optimizer.backends_used)}")
    print(f"loss: {losses[0]:.2f} ->", " ".join(f"{tenth.mean():.2f}" for tenth in tenths))
    print("median step time:")
    for name, samples in times.items():
        print(f"  {statistics.median(samples):6.2f} ms  {name}")
    if not same_bits(optimizer, reference):
        sys.exit("the weights or the state DIFFER from the reference optimizer's")
    print(f"after {len(losses)} steps, weights, masters and state equal the reference bit for bit")


if __name__ == "__main__":
    main()
