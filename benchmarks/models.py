"""The parameter shapes of real models."""

from __future__ import annotations

Shapes = list[tuple[int, ...]]


def _linear(outputs: int, inputs: int) -> Shapes:
    return [(outputs, inputs), (outputs,)]


def _norm(width: int) -> Shapes:
    return [(width,), (width,)]


def _gpt2(d: int = 768) -> Shapes:
    attention = _norm(d) + _linear(3 * d, d) + _linear(d, d)
    mlp = _norm(d) + _linear(4 * d, d) + _linear(d, 4 * d)
    return [(50257, d), (1024, d), *(attention + mlp) * 12, *_norm(d)]


def _bert_large(d: int = 1024) -> Shapes:
    layer = _linear(d, d) * 4 + _norm(d) + _linear(4 * d, d) + _linear(d, 4 * d) + _norm(d)
    return [(30522, d), (512, d), (2, d), *_norm(d), *layer * 24, *_linear(d, d)]


def _resnet50() -> Shapes:
    def convolution(outputs: int, inputs: int, size: int) -> Shapes:
        return [(outputs, inputs, size, size), *_norm(outputs)]

    shapes, channels = convolution(64, 3, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += convolution(width, channels, 1) + convolution(width, width, 3)
            shapes += convolution(4 * width, width, 1)
            shapes += convolution(4 * width, channels, 1) if block == 0 else []
            channels = 4 * width
    return shapes + _linear(1000, channels)


def _llama_7b_layers(layers: int, d: int = 4096, hidden: int = 11008) -> Shapes:
    layer: Shapes = [*[(d, d)] * 4, (hidden, d), (hidden, d), (d, hidden), (d,), (d,)]
    return layer * layers


#: Single large tensors whose rows or columns are too short to fill a tile.
THIN: dict[str, Shapes] = {
    "thin-Nx1x1": [(10**7, 1, 1)],
    "thin-Nx1": [(10**7, 1)],
    "thin-1xN": [(1, 10**7)],
    "thin-Nx2x2": [(10**6, 2, 2)],
}

# The first two matrices are the embeddings.
_GPT2_HIDDEN: Shapes = [shape for shape in _gpt2()[2:] if len(shape) == 2]
_SMALL_MATRICES: Shapes = [(64, 64), (128, 64), (64, 256), (128, 128)]

MODELS: dict[str, Shapes] = {
    "gpt2": _gpt2(),
    "resnet50": _resnet50(),
    "bert-large": _bert_large(),
    "llama-2-layers": _llama_7b_layers(2),
    "lora": [(8, 768)] * 512,
    "lora-pairs": [(8, 768), (768, 8)] * 256,
    "small-matrices": _SMALL_MATRICES * 40,
    "gpt2-matrices": _GPT2_HIDDEN,
    "gpt2-layer": _GPT2_HIDDEN[:4],
    "tiny-1": [(16,)],
    "tiny-200": [(16,)] * 200,
    "tiny-500": [(16,)] * 500,
    "tiny-2000": [(16,)] * 2_000,
    "tiny-20000": [(16,)] * 20_000,
    "wide-40m": [(1000, 1024)] * 40,
    "wide-400m": [(10_000, 1024)] * 40,
    **THIN,
}
