"""The peak memory and the loss of a short fine-tune, for each way of saving memory.

It trains a pretrained model on Python's documentation, prints a table and draws the README's
picture. It needs transformers, bitsandbytes and matplotlib, and downloads the model.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import pkgutil
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import footprint
from benchmarks.__main__ import keep_freed_memory

LR, TOKENS, HELD_OUT = 2e-5, 128, 16


class Way(NamedTuple):
    path: str
    options: dict[str, Any] = {}
    dtype: torch.dtype = torch.bfloat16
    in_backward: bool = False

    def step(self, optimizer: Any, loss: Tensor) -> None:
        with optimizer.step_in_backward() if self.in_backward else contextlib.nullcontext():
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def build(self, model: Any) -> Any:
        kind = pkgutil.resolve_name(self.path)
        return kind(model.parameters(), lr=LR, weight_decay=0.01, **self.options)


_SMALLEST = dict(state_dtype="8bit", master_weights=False)
WAYS = {
    "torch, fp32": Way("torch.optim.AdamW", dict(fused=True), torch.float32),
    "torch, bf16": Way("torch.optim.AdamW", dict(fused=True)),
    "bitsandbytes, 8-bit state": Way("bitsandbytes.optim.AdamW8bit"),
    "fusedopt, the default": Way("fusedopt.AdamW"),
    "fusedopt, 8-bit state": Way("fusedopt.AdamW", _SMALLEST),
    "fusedopt, 8-bit state, inside backward": Way("fusedopt.AdamW", _SMALLEST, in_backward=True),
}


class Result(NamedTuple):
    bytes_a_parameter: float
    loss: float


class ProductsInFp32(TorchFunctionMode):
    """Most CPUs multiply bf16 matrices very slowly. A GPU also sums in fp32, and rounds once."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.nn.functional.linear or not args[0].is_cpu:
            return func(*args, **kwargs or {})
        wide: list[Any] = [None if each is None else each.float() for each in args]
        return func(*wide).to(args[0].dtype)


def loss_of(model: Any, tokens: Tensor) -> Tensor:
    loss: Tensor = model(input_ids=tokens[None], labels=tokens[None]).loss
    return loss


def peak_bytes(model: Any, way: Way, tokens: Tensor) -> int:
    """The weights, and the most that tensors hold beside them in two steps that move no weight."""
    optimizer = way.build(model)
    optimizer.param_groups[0]["lr"] = 0.0

    def train() -> None:
        for _ in range(2):
            way.step(optimizer, loss_of(model, tokens))

    weights = sum(int(param.nbytes) for param in model.parameters())
    return weights + footprint.tensor_peak(train, tokens.device)


def fine_tune(model: Any, way: Way, windows: Tensor, steps: int) -> float:
    """The held-out loss after a warm-up of a tenth of the steps, and a cosine down to 0."""
    optimizer = way.build(model)
    for step, tokens in enumerate(windows[HELD_OUT : HELD_OUT + steps]):
        share = min(10 * (step + 1) / steps, (1 + math.cos(math.pi * step / steps)) / 2)
        optimizer.param_groups[0]["lr"] = LR * share
        with ProductsInFp32():
            loss = loss_of(model, tokens)
        way.step(optimizer, loss)
    # All ways are judged in the same arithmetic.
    model.float()
    with torch.no_grad():
        return sum(loss_of(model, tokens).item() for tokens in windows[:HELD_OUT]) / HELD_OUT


def draw(results: dict[str, Result], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    axes = (figure := Figure(figsize=(8, 3.8), layout="constrained")).add_subplot()
    for number, (name, point) in enumerate(results.items()):
        colour = "#1f6fb4" if name.startswith("fusedopt") else "#666666"
        axes.scatter(*point, color=colour, s=60)
        # Neighbours in `WAYS` lie close together, so their labels take turns above and below.
        offset = (0, 9 if number % 2 else -17)
        axes.annotate(name, point, offset, textcoords="offset points", ha="center", color=colour)
    axes.set(title=title, ylabel="Held-out loss", xlim=(0, 20))
    axes.set_xlabel("Peak memory, in bytes a parameter (lower left is better)")
    axes.margins(y=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--out", type=Path, default=Path("build/benchmark/memory.png"))
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = AutoTokenizer.from_pretrained(arguments.model)("\n".join(topics.values()), verbose=False)
    windows = torch.tensor(text.input_ids, device=device).unfold(0, TOKENS, TOKENS)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    if not 0 < arguments.steps <= len(windows) - HELD_OUT:
        parser.error(f"the text lasts for 1 to {len(windows) - HELD_OUT} steps")

    print("| Way | Peak, in bytes a parameter | Held-out loss |\n|---|---|---|")
    results = {}
    for name, way in WAYS.items():
        model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=way.dtype)
        # On four tokens, activations hardly count.
        peak = peak_bytes(model.to(device), way, windows[0, :4]) / model.num_parameters()
        results[name] = Result(peak, fine_tune(model, way, windows, arguments.steps))
        print(f"| {name} | {peak:.1f} | {results[name].loss:.3f} |", flush=True)
    where = torch.cuda.get_device_name() if device == "cuda" else "a CPU"
    model_name = arguments.model.rpartition("/")[2]
    title = f"{arguments.steps} steps of AdamW on {model_name}, on {where}; bf16 unless marked"
    draw(results, title, arguments.out)


if __name__ == "__main__":
    keep_freed_memory()
    main()
