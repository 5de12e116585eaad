"""Every figure of a run as one table, which is printed as the run goes."""

from __future__ import annotations

from pathlib import Path

from benchmarks.results import Row, Run

_COLUMNS = {
    "case": ("Case", "{}"),
    "contender": ("Optimizer", "{}"),
    "backend": ("Back end", "{}"),
    "median_ms": ("ms", "{:.3f}"),
    "spread": ("Spread", "{:.0%}"),
    "time_over_ours": ("Time / ours", "{:.2f}"),
    "device_ms": ("Device ms", "{:.3f}"),
    "device_over_ours": ("Device / ours", "{:.2f}"),
    "gb_per_s": ("GB/s", "{:.0f}"),
    "share_of_limit": ("Of limit", "{:.0%}"),
    "host_us_per_tensor": ("Host µs a tensor", "{:.2f}"),
    "launches": ("Launches", "{}"),
    "peak_extra_mb": ("Extra MB", "{:.2f}"),
    "peak_mb": ("Peak MB", "{:.0f}"),
}

HEADER = f"| {' | '.join(title for title, _ in _COLUMNS.values())} |\n{'|---' * len(_COLUMNS)}|"


def table_line(row: Row) -> str:
    if row.not_run:
        row = row._replace(contender=f"{row.contender} ({row.not_run})")
    values = ((getattr(row, field), form) for field, (_, form) in _COLUMNS.items())
    return (
        f"| {' | '.join('' if value is None else form.format(value) for value, form in values)} |"
    )


def write(run: Run, stem: Path) -> None:
    """Write the run to `stem`.json, and as a table to `stem`.md."""
    run.save(stem.with_suffix(".json"))
    table = "\n".join([HEADER, *map(table_line, run.rows)])
    stem.with_suffix(".md").write_text(f"{run.description}\n\n{table}\n", encoding="utf-8")
