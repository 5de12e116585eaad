"""Tiny models in place of the real ones, to try the benchmark's code in seconds."""

from __future__ import annotations

import argparse

from benchmarks import models, training


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shrunk", action="store_true", help="tiny models, for a rehearsal")


def shrink_models() -> None:
    """Each model keeps its first few kinds of shape, cut down to at most 64 along each axis."""
    for name, shapes in models.MODELS.items():
        kinds = dict.fromkeys(tuple(min(size, 64) for size in shape) for shape in shapes)
        models.MODELS[name] = list(kinds)[:3]
    training.SIZES.update(vocabulary=64, context=4, width=64, depth=1)
    training.BATCH.update(cuda=(1, 4), cpu=(1, 4))
