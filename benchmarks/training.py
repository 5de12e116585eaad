"""The end-to-end case: a transformer's forward pass, backward pass, clipping and optimizer step."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks import footprint
from benchmarks.cases import Case
from benchmarks.contender import Builder, Contender, Failures, Step
from benchmarks.measure import absent_rows, timed_row
from benchmarks.results import Row
from benchmarks.timing import take_turns

#: By device type, the sequences in a batch and the tokens in a sequence.
BATCH = {"cuda": (8, 1024), "cpu": (1, 128)}
#: The arguments of the `Transformer` that is trained.
SIZES: dict[str, int] = {}


class Transformer(nn.Module):
    """A causal language model that returns its loss. The default sizes are GPT-2's."""

    def __init__(
        self, vocabulary: int = 50257, context: int = 1024, width: int = 768, depth: int = 12
    ) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(vocabulary, width))
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, width // 64, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        length = inputs.shape[1]
        hidden = nn.functional.embedding(inputs, self.tokens) + self.positions[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length, hidden.device, hidden.dtype)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        logits = nn.functional.linear(self.norm(hidden), self.tokens)
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def measure_training(
    case: Case, device: torch.device, builders: Iterable[tuple[str, Builder]], rounds: int
) -> list[Row]:
    """All contenders take turns training one model. The first is the baseline."""
    with device:
        model = Transformer(**SIZES).to(case.dtype(device))
        inputs, targets = torch.randint(len(model.tokens), (2, *BATCH[device.type]))
    params: list[Tensor] = list(model.parameters())

    def train(contender: Contender) -> None:
        loss, inside = model(inputs, targets), contender.in_backward
        with contender.optimizer.step_in_backward() if inside else contextlib.nullcontext():
            loss.backward()
        contender.step()
        model.zero_grad()

    steps: dict[str, Step] = {}
    backends: dict[str, str | None] = {}

    def start(name: str, build: Builder) -> None:
        steps[name] = partial(train, contender := build(params))
        # Only the second backward pass runs beside state that the first step has allocated.
        steps[name]()
        steps[name]()
        backends[name] = contender.backend

    # The libraries' workspaces are allocated now, so that no contender is charged for them.
    train(Contender(None, lambda: None))
    by_name = dict(builders)
    baseline = next(iter(by_name))
    failures, peaks = Failures(device, baseline), {}
    for name, build in by_name.items():
        with failures.noted(name):
            # A first trial compiles what there is to compile, which takes memory of its own.
            start(name, build)
            del steps[name]
            gc.collect()
            peaks[name] = footprint.tensor_peak(partial(start, name, build), device)

    working = {name: step for name, step in steps.items() if name not in failures.reasons}
    timings = take_turns(working, lambda: None, device, rounds, False, failures)
    weights = sum(param.nbytes for param in params)
    rows = [
        timed_row(case, name, timing, timings[baseline])._replace(
            backend=backends[name],
            peak_mb=(weights + peaks[name]) / 1e6,
            parameters_mb=weights / 1e6,
        )
        for name, timing in timings.items()
    ]
    return rows + absent_rows(case, failures)
