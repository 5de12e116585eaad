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
from benchmarks.tables import BLOCKS

PAGES = ("README.md", "docs/performance.md", "docs/performance-cpu.md")

# A page marks a generated block as <!-- results: DEVICE BLOCK --> ... <!-- end -->.
_BLOCK = re.compile(r"(<!-- results: (cpu|cuda) (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def published(root: Path) -> dict[str, Run]:
    """By device type."""
    return {path.stem: results.load(path) for path in sorted(root.glob("docs/results/*.json"))}


def rendered(page: str, runs: dict[str, Run]) -> str:
    """The page with its blocks made from `runs`."""

    def block(match: re.Match[str]) -> str:
        opening, device, name, closing = match.groups()
        text = f"{BLOCKS[name](runs[device])}\n\n" if device in runs else ""
        return f"{opening}\n{text}{closing}"

    return _BLOCK.sub(block, page)


def stale(root: Path) -> list[str]:
    """The pages and charts that do not show the published results."""
    runs = published(root)
    texts = {page: (root / page).read_text(encoding="utf-8") for page in PAGES}
    found = [page for page, text in texts.items() if rendered(text, runs) != text]
    return found + [f"docs/{device}.png" for device in runs if not _is_drawn(runs[device], root)]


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
    runs = published(root)
    for path in (root / page for page in PAGES):
        path.write_text(rendered(path.read_text(encoding="utf-8"), runs), encoding="utf-8")


def _is_drawn(run: Run, root: Path) -> bool:
    image = root / f"docs/{run.device}.png"
    return image.exists() and charts.fingerprint(run).encode() in image.read_bytes()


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
        charts.draw(run, ROOT / f"docs/{device}.png")
    # The README shows a GPU's results if there are any.
    if runs := published(ROOT):
        charts.draw(runs.get("cuda") or runs["cpu"], ROOT / "docs/headline.png", "AdamW/gpt2/mixed")


if __name__ == "__main__":
    main()
