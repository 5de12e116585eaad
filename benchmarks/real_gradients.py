"""The error of 8-bit state on a language model's gradients: python -m benchmarks.real_gradients

It fine-tunes a pretrained model once, and records the gradients of a sample of every matrix. Each
8-bit class of bitsandbytes and its twin here then get those gradients, and their updates are
compared with those from fp32 state. Needs transformers and bitsandbytes, and downloads the model.
"""

from __future__ import annotations

import argparse
import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

import fusedopt
from fusedopt.compat import bitsandbytes as ours

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M", 128
#: The sample is made of runs of this many rows, which hold whole blocks of either library.
_RUN = 4
#: Muon's update needs a whole matrix.
_WHOLE = "model.layers.15.self_attn.o_proj.weight"
_CLASSES: dict[str, dict[str, Any]] = {
    "AdamW8bit": dict(weight_decay=0),
    "AdEMAMix8bit": dict(weight_decay=0),
    "Lion8bit": {},
    "RMSprop8bit": {},
    "Adagrad8bit": {},
    "SGD8bit": dict(momentum=0.9),
}

Build = Callable[[list[Tensor]], torch.optim.Optimizer]


class Recording(NamedTuple):
    #: For each matrix, the gradients of its sample in every step. The first is the embedding.
    samples: list[Tensor]
    #: How many elements of its matrix each sampled element stands for.
    weights: list[float]
    whole: Tensor


def _sample(matrix: Tensor) -> Tensor:
    """Evenly spaced runs of rows: at least 8,192 elements, and at least one row in 64."""
    runs = matrix.view(-1, _RUN * matrix.shape[1])
    count = max(math.ceil(8192 / runs.shape[1]), len(runs) // 64)
    return runs[:: len(runs) // count][:count].reshape(-1, matrix.shape[1])


def record(steps: int) -> Recording:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = AutoTokenizer.from_pretrained(MODEL)("\n".join(topics.values()), verbose=False)
    windows = torch.tensor(text.input_ids).unfold(0, TOKENS, TOKENS)
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = fusedopt.AdamW(model.parameters(), lr=2e-5)
    matrices = [param for param in model.parameters() if param.ndim == 2]
    whole = model.get_parameter(_WHOLE)
    samples = [torch.empty(steps, *_sample(matrix).shape) for matrix in matrices]
    weights = [m.numel() / sample[0].numel() for m, sample in zip(matrices, samples, strict=True)]
    recording = Recording(samples, weights, torch.empty(steps, *whole.shape))
    for step in tqdm(range(steps), desc="fine-tuning", disable=None):
        batch = windows[order[step % len(order)]][None]
        model(batch, labels=batch).loss.backward()
        fusedopt.clip_grad_norm_(model.parameters(), 1.0)
        for matrix, sample in zip(matrices, samples, strict=True):
            sample[step] = _sample(matrix.grad)
        recording.whole[step] = whole.grad
        optimizer.step()
        optimizer.zero_grad()
    return recording


def errors(
    exact: Build, others: Sequence[Build], grads: Sequence[Tensor], weights: Sequence[float]
) -> list[float]:
    """For each of `others`, the norm of its updates' errors over the norm of the exact updates.

    That covers the whole run.
    """
    models = [[torch.zeros(each.shape[1:]) for each in grads] for _ in range(1 + len(others))]
    optimizers = [build(model) for build, model in zip((exact, *others), models, strict=True)]
    scales = torch.cat(
        [torch.full_like(p, w).flatten() for p, w in zip(models[0], weights, strict=True)]
    )
    totals = torch.zeros(len(models), dtype=torch.float64)
    for step in range(len(grads[0])):
        for optimizer, model in zip(optimizers, models, strict=True):
            for param, grad in zip(model, grads, strict=True):
                # From zero, the new weight is the update itself.
                param.zero_().grad = grad[step].clone()
            optimizer.step()
        updates = torch.stack([torch.cat([param.flatten() for param in m]) for m in models])
        updates[1:] -= updates[0].clone()
        totals += (updates.square() * scales).sum(1)
    return [math.sqrt(total / totals[0]) for total in totals[1:]]


def table(recording: Recording) -> Iterator[str]:
    theirs = importlib.import_module("bitsandbytes.optim")
    yield "| Class | fusedopt | bitsandbytes | fusedopt, embedding | bitsandbytes, embedding |"
    yield "|---" * 5 + "|"
    for name, options in _CLASSES.items():
        builds = [partial(getattr(each, name), lr=1e-3, **options) for each in (ours, theirs)]
        exact, cells = partial(builds[0], state_dtype=torch.float32), list[float]()
        for part in (slice(1, None), slice(1)):
            cells += errors(exact, builds, recording.samples[part], recording.weights[part])
        yield f"| `{name}` | {' | '.join(f'{error:.1%}' for error in cells)} |"
    muon = partial(fusedopt.Muon, lr=1e-3, weight_decay=0)
    (error,) = errors(muon, [partial(muon, state_dtype="8bit")], [recording.whole], [1.0])
    yield f"| `Muon`, on one matrix | {error:.1%} | | | |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="each takes 12 MB")
    steps = parser.parse_args().steps
    # Recording takes ten minutes on two cores, so a second run reads the first one's file.
    file = Path(f"build/gradients-{steps}.pt")
    if not file.exists():
        file.parent.mkdir(exist_ok=True)
        torch.save(tuple(record(steps)), unfinished := file.with_suffix(".part"))
        unfinished.rename(file)
    for line in table(Recording(*torch.load(file, mmap=True))):
        print(line, flush=True)


if __name__ == "__main__":
    main()
