"""A run's main results as bar charts, with a panel for each case."""

from __future__ import annotations

import hashlib
import math
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.results import Row, Run

#: The cases that are drawn, with their titles.
_HEADLINES = {
    "Adam/gpt2/fp32": "Adam on GPT-2 (124M parameters), fp32",
    "AdamW/gpt2/fp32": "AdamW on GPT-2, fp32",
    "Lamb/gpt2/fp32": "Lamb on GPT-2, fp32",
    "Adan/gpt2/fp32": "Adan on GPT-2, fp32",
    "LARS/gpt2/fp32": "LARS on GPT-2, fp32",
    "Adafactor/resnet50/fp32": "Adafactor on ResNet-50, fp32",
    "AdamW/lora/fp32": "AdamW on 512 LoRA tensors, fp32",
    "AdamW/gpt2/stochastic": "AdamW on GPT-2, all bf16 (only ours rounds stochastically)",
    "AdamW/gpt2/8bit": "AdamW on GPT-2, bf16 weights and 8-bit state (torch: all fp32)",
    "AdamW/gpt2/mixed": "AdamW on GPT-2, bf16 with fp32 masters and clipping",
    "AdamW/gpt2/mixed-fp16": "AdamW on GPT-2, fp16 with fp32 masters and clipping",
    "AdamW/gpt2/training": "Training GPT-2: forward, backward, clipping and AdamW",
}
#: Labels that need explaining, by their last word.
_GLOSSARY = {
    "limit": "the time that it takes just to move the bytes of fusedopt's step",
    "chain": "the library clips in passes of its own, and then takes its fused step",
    "grad_scale": "torch's fused step is given the clipping factor",
    "grad_scaler": "the library's fused step is given the clipping factor",
    "compiled": "the step is written in plain torch, and fused by torch.compile",
    "split": "only the low 16 bits of each fp32 master are stored beside the weight",
    "remainders": "TransformerEngine's form of split masters",
}
_COLOURS = {"fusedopt": "#1f6fb4", "limit": "#d9d9d9"}
_PEER_COLOUR = "#8c8c8c"


class Panel(NamedTuple):
    title: str
    quantity: str
    unit: str
    #: By contender, the shortest first.
    bars: dict[str, float]


def panels(run: Run) -> list[Panel]:
    """A run that has none of the headline cases shows its first cases."""
    cases = run.by_case()
    titles = {name: title for name, title in _HEADLINES.items() if name in cases}
    found = []
    for name, title in (titles or {name: name for name in list(cases)[:12]}).items():
        rows = list(cases[name].values())
        if rows[0].device_ms:
            found.append(Panel(title, "GPU time of a step", "ms", _bars(rows, "device_ms")))
        else:
            found.append(Panel(title, "Time of a step", "ms", _bars(rows, "median_ms")))
        if rows[0].peak_mb:
            found.append(Panel(title, "Peak memory", "MB", _bars(rows, "peak_mb")))
    return found


def fingerprint(run: Run) -> str:
    """Identifies what is drawn. The image carries it, so a test can tell that a chart is stale."""
    return hashlib.sha256(repr((run.hardware, _commits(run), panels(run))).encode()).hexdigest()


def draw(run: Run, path: Path) -> None:
    from matplotlib.figure import Figure

    chosen = panels(run)
    columns = min(2, len(chosen))
    lines = [chosen[i : i + columns] for i in range(0, len(chosen), columns)]
    bars = [max(len(panel.bars) for panel in line) for line in lines]
    words = {name.split()[-1] for panel in chosen for name in panel.bars}
    notes = [f"{word}: {meaning}." for word, meaning in _GLOSSARY.items() if word in words]
    size = (max(9, 7 * columns), 0.8 + 0.9 * len(lines) + 0.24 * sum(bars) + 0.16 * len(notes))
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.add_gridspec(len(lines), columns, height_ratios=bars)
    for index, panel in enumerate(chosen):
        _draw_panel(figure.add_subplot(grid[divmod(index, columns)]), panel)
    figure.suptitle(
        f"fusedopt and its peers on {run.hardware}: shorter bars are better\n"
        f"torch {run.versions['torch']}, commit {_commits(run)}",
        fontweight="bold",
    )
    figure.supxlabel("\n".join(notes), x=0.01, horizontalalignment="left", fontsize=9)
    figure.savefig(path, dpi=100, metadata={"Comment": fingerprint(run)})


def _commits(run: Run) -> str:
    return " and ".join(sorted({row.commit or run.commit or "unknown" for row in run.rows}))


def _bars(rows: list[Row], field: str) -> dict[str, float]:
    return dict(sorted(((r.contender, getattr(r, field)) for r in rows), key=lambda bar: bar[1]))


def _draw_panel(axes: Any, panel: Panel) -> None:
    names, values = list(panel.bars), list(panel.bars.values())
    bars = axes.barh(
        ["memory bandwidth's limit" if name == "limit" else name for name in names],
        values,
        color=[_COLOURS.get(name.split()[0], _PEER_COLOUR) for name in names],
    )
    labels = [
        f"{significant(value)} {panel.unit}"
        + ("" if name == "fusedopt" else f" ({value / panel.bars['fusedopt']:.2f}x fusedopt's)")
        for name, value in panel.bars.items()
    ]
    axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.invert_yaxis()
    axes.set_xlim(0, 1.6 * max(values))
    axes.set_title(panel.title, fontsize=9, fontweight="bold", loc="left")
    axes.set_xlabel(f"{panel.quantity}, {panel.unit} (lower is better)", fontsize=8)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)


def significant(value: float) -> str:
    """A positive number to three significant digits or to the unit, never with an exponent."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}"
