"""A small language model, and real English to train it on that needs no download."""

from __future__ import annotations

from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

CONTEXT, BATCH, WIDTH, LAYERS = 64, 16, 192, 4


class ByteTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each byte of `windows` from those before it."""
        x = self.tokens(windows[:, :-1]) + self.places.weight
        causal = nn.Transformer.generate_square_subsequent_mask(CONTEXT, x.device, x.dtype)
        for layer in self.layers:
            x = layer(x, causal, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).float().mT, windows[:, 1:])


def loss_of(model: nn.Module, windows: Tensor) -> Tensor:
    """Weights and gradients keep their dtype. A CPU multiplies in fp32: most emulate bf16."""
    weights = {name: p.float() if p.is_cpu else p for name, p in model.named_parameters()}
    loss: Tensor = torch.func.functional_call(model, weights, windows)
    return loss


def documentation() -> Tensor:
    """The bytes of the language reference that Python ships for `help()`."""
    text = "\n".join(dict.fromkeys(topics.values()))
    return torch.tensor(list(text.encode()))


def sample(text: Tensor, count: int, generator: torch.Generator) -> Tensor:
    starts = torch.randint(len(text) - CONTEXT, (count, 1), generator=generator)
    return text[starts + torch.arange(CONTEXT + 1)]
