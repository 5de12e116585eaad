"""Writes results into the manual: python -m benchmarks.publish [RESULTS.json ...]

The given files are merged, and replace the published results of their device in docs/results. Then
the tables and charts of every device that has published results are made again.
"""

from __future__ import annotations

import argparse
import importlib.util
import re
import sys
from pathlib import Path

from benchmarks import charts, results
from benchmarks.cases import CASES
from benchmarks.results import ROOT, Run
from benchmarks.tables import everything, summary

PAGE = "docs/performance.md"

# The page marks the place of each device's summary.
_SUMMARY = re.compile(r"(<!-- results: (cpu|cuda) summary -->\n).*?(<!-- end -->)", re.DOTALL)


def published(root: Path) -> dict[str, Run]:
    """By device type."""
    paths = (root / f"docs/results/{device}.json" for device in ("cpu", "cuda"))
    return {path.stem: results.load(path) for path in paths if path.exists()}


def pages(root: Path) -> dict[str, str]:
    """By path, the text that each page should have."""
    runs = published(root)

    def block(match: re.Match[str]) -> str:
        opening, device, closing = match.groups()
        text = f"{summary(runs[device])}\n\n" if device in runs else ""
        return f"{opening}\n{text}{closing}"

    full = {f"docs/results/{device}.md": everything(run) for device, run in runs.items()}
    return {PAGE: _SUMMARY.sub(block, (root / PAGE).read_text(encoding="utf-8")), **full}


def stale(root: Path) -> list[str]:
    """The pages and charts that do not show the published results."""
    wanted = {page: text.encode() for page, text in pages(root).items()}
    for device, run in published(root).items():
        wanted[f"docs/results/{device}.png"] = charts.fingerprint(run).encode()
    paths = ((name, root / name) for name in wanted)
    return [
        name for name, path in paths if not (path.exists() and wanted[name] in path.read_bytes())
    ]


def replace_results(files: list[Path], root: Path, commit: str | None = None) -> None:
    """Nothing is written unless all the files can be published.

    `commit` is that of the runs which record none.
    """
    loaded = [run._replace(commit=run.commit or commit) for run in map(results.load, files)]
    if rehearsals := [run.hardware for run in loaded if run.is_rehearsal]:
        raise ValueError(f"the run on {rehearsals[0]} was a rehearsal, whose figures mean nothing")
    if not all(run.by_case() for run in loaded):
        raise ValueError("a run has no figures")
    if any(run.commit is None for run in loaded):
        raise ValueError("a run records no commit, as happens outside git; name it with --commit")
    order = {case.name: index for index, case in enumerate(CASES)}
    if unknown := {row.case for run in loaded for row in run.rows} - order.keys():
        raise ValueError(f"the benchmark has no case {', '.join(sorted(unknown))}")
    devices = {run.device for run in loaded}
    for run in [results.merged([r for r in loaded if r.device == device]) for device in devices]:
        run.rows.sort(key=lambda row: order[row.case])
        run.save(root / f"docs/results/{run.device}.json")


def write_pages(root: Path) -> None:
    for page, text in pages(root).items():
        (root / page).write_text(text, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="of two with a case, the later counts")
    parser.add_argument("--commit", help="that of the runs which record none")
    arguments = parser.parse_args()
    if not importlib.util.find_spec("matplotlib"):
        sys.exit("The charts need matplotlib: pip install -r benchmarks/requirements.txt")
    try:
        replace_results(arguments.files, ROOT, arguments.commit)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot publish: {error}.")
    write_pages(ROOT)
    for device, run in published(ROOT).items():
        charts.draw(run, ROOT / f"docs/results/{device}.png")


if __name__ == "__main__":
    main()
