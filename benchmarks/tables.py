"""The manual's tables, as Markdown, made from a run's results."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from benchmarks.cases import (
    CASES,
    CLIPPING,
    CORE,
    EIGHT_BIT,
    HEADLINE,
    OPTIONS,
    TRAINING,
    Case,
    chosen_by,
)
from benchmarks.charts import significant
from benchmarks.contender import LEFT_OUT, NOT_INSTALLED
from benchmarks.models import THIN
from benchmarks.results import Row, Run

#: One case's rows, by contender.
Rows = dict[str, Row]
#: A table's line, by the titles of the columns.
Line = dict[str, str]


def provenance(run: Run) -> str:
    """What was run where, and what was not run."""
    rounds = sorted({row.rounds for row in run.rows if row.rounds and row.contender == "fusedopt"})
    lines = [f"{run.description} Rounds in a case: {' or '.join(map(str, rounds))}.", ""]
    missing = {_library(row) for row in run.rows if row.not_run == NOT_INSTALLED}
    if missing:
        lines.append(f"- Not installed: {', '.join(sorted(missing))}.")
    notes: dict[str, dict[str, None]] = {}
    for row in run.rows:
        if row.commit:
            notes.setdefault(f"Measured at commit {row.commit}", {})[f"`{row.case}`"] = None
        if row.not_run == LEFT_OUT:
            notes.setdefault("Left out of some or all cases", {})[row.contender] = None
        elif row.not_run not in (None, NOT_INSTALLED):
            notes.setdefault(f"{row.contender} ({row.not_run})", {})[f"`{row.case}`"] = None
    for note, subjects in notes.items():
        is_long = len(subjects) > 12
        listed = f"{len(subjects)} cases, which the JSON marks" if is_long else ", ".join(subjects)
        lines.append(f"- {note}: {listed}.")
    tried = {row.case for row in run.rows}
    if untried := [f"`{case.name}`" for case in chosen_by(["*"]) if case.name not in tried]:
        lines.append(f"- Not measured: {', '.join(untried)}.")
    return "\n".join(lines).strip()


def summary(run: Run) -> str:
    cases = run.by_case()
    lines = []
    for name, title in HEADLINE.items():
        if rows := cases.get(name):
            others = _fastest_of(rows) or {
                n: r for n, r in rows.items() if n.startswith("fusedopt ")
            }
            peers = (f"{label} {_times(_ratio(row))}" for label, row in others.items())
            lines.append(
                {
                    f"On {run.hardware}": title,
                    "ms": _ms(rows["fusedopt"]),
                    "Share of the memory's limit": _percent(rows["fusedopt"].share_of_limit),
                    "The others' best times over ours": ", ".join(peers),
                }
            )
    return _table(lines)


def core(run: Run) -> str:
    """The five core optimizers, wherever the kernels' time is what counts."""
    lines = [
        _named(case) | _ours(rows) | {k: _times(_ratio(r)) for k, r in _fastest_of(rows).items()}
        for case, rows in _cases(run)
        if case.optimizer in CORE
        and case.condition not in (*TRAINING, *EIGHT_BIT, "formats")
        and not case.model.startswith("tiny")
    ]
    return _table(
        lines, "A library's column has the time of its fastest way over ours; above 1, we lead."
    )


def clipping(run: Run) -> str:
    """Every chain in the cases that clip, with a column for each case."""
    lines: dict[str, Line] = {}
    for case, rows in _cases(run):
        clips = case.optimizer == "AdamW" and case.condition in set(CLIPPING) - {"training"}
        # The tiny models have no device time, and are left to `host`.
        if clips and not case.model.startswith("tiny"):
            for name in (name for name in rows if name != "limit"):
                line = lines.setdefault(name, {"Contender": name})
                line[f"{case.model}, {case.condition}"] = _ms(rows[name])
    return _table(lines.values(), "Each figure is the time of one AdamW step, in ms.")


def eight_bit(run: Run) -> str:
    lines = [
        {"Model": case.model, "Weights": "fp32" if case.condition.endswith("fp32") else "bf16"}
        | _ours(rows)
        | {library: _times(_ratio(row)) for library, row in _fastest_of(rows).items()}
        for case, rows in _cases(run)
        if case.condition in EIGHT_BIT
    ]
    return _table(lines, "For AdamW. A library's column has its time over ours.")


def formats(run: Run) -> str:
    rows = run.by_case().get("AdamW/wide-40m/formats", {})
    torchs = rows.get("torch fused")
    lines = [
        {
            "Storage": name.removeprefix("fusedopt").strip() or "fp32",
            "ms": _ms(row),
            "Spread": _percent(row.spread),
            "torch's fused fp32 AdamW over ours": _times(_ratio(torchs) / _ratio(row))
            if torchs
            else "",
        }
        for name, row in rows.items()
        if _library(row) == "fusedopt"
    ]
    return _table(lines, "For AdamW on 41 million elements, all in one run.")


def training(run: Run) -> str:
    return _whole_steps(run, "AdamW/gpt2/training")


def in_backward(run: Run) -> str:
    return _whole_steps(run, "AdamW/gpt2/in-backward")


def _whole_steps(run: Run, case: str) -> str:
    lines = [
        {
            "Contender": name,
            "ms": _ms(row),
            "Spread": _percent(row.spread),
            "Its time over ours": _times(row.time_over_ours),
            "Peak memory, MB": f"{row.peak_mb:,.0f}",
        }
        for name, row in run.by_case().get(case, {}).items()
    ]
    return _table(lines)


def host(run: Run) -> str:
    """Times from idle. On a CPU, large models have no other time, and are left to `core`."""
    lines = []
    for case, rows in _cases(run):
        small = case.model.startswith(("tiny", "lora"))
        if case.optimizer == "AdamW" and (small or rows["fusedopt"].device_ms):
            idle = {name: row._replace(device_over_ours=None) for name, row in rows.items()}
            peers = {k: _times(r.time_over_ours) for k, r in _fastest_of(idle).items()}
            ours = {"ms from idle": significant(rows["fusedopt"].median_ms or 0)}
            lines.append({"Model": case.model, "Condition": case.condition} | ours | peers)
    return _table(
        lines, "For AdamW. A library's column has the time of its fastest way over ours, from idle."
    )


def catalogue(run: Run) -> str:
    lines = [
        {"Optimizer": case.optimizer, "Model": case.model}
        | _ours(rows)
        | {"Extra over the parameters": f"{_extra_share(rows['fusedopt']):.1%}"}
        | _fastest_peer(rows)
        for case, rows in _cases(run)
        if case.optimizer not in (*CORE, "Muon", "NorMuon") and case.model not in THIN
    ]
    return _table(lines)


def muon(run: Run) -> str:
    lines = [
        {"Model": case.model, "Contender": name, "ms": _ms(row)}
        | {"Its time over ours": _times(_ratio(row)), "Extra MB": f"{row.peak_extra_mb:.0f}"}
        for case, rows in _cases(run)
        for name, row in rows.items()
        if case.optimizer == "Muon"
    ]
    return _table(lines)


def thin(run: Run) -> str:
    lines = []
    for case, rows in _cases(run):
        if case.model in THIN:
            ours = rows["fusedopt"]
            line = {
                "Optimizer": case.optimizer,
                "Shape": str(THIN[case.model][0]),
                "ms": _ms(ours),
                "Time over a square's": _over_square(rows, "fusedopt"),
                "The same for Triton": _over_square(rows, "fusedopt triton"),
                "Scratch over the tensor": _percent(_extra_share(ours)),
            }
            lines.append(line | _fastest_peer(rows))
    return _table(lines)


def chart(run: Run) -> str:
    return f"![The time of a step for fusedopt and its peers on {run.hardware}]({run.device}.png)"


def everything(run: Run) -> str:
    """The page that lies beside a run's JSON: the chart, and every table that has figures."""
    sections = {
        "Adam, AdamW, Lamb, Adan and LARS": core,
        "Clipping and master weights": clipping,
        "Storage formats": formats,
        "8-bit state": eight_bit,
        "A whole training step": training,
        "The step inside backward": in_backward,
        "Time from idle": host,
        "The other optimizers": catalogue,
        "Muon": muon,
        "Thin tensors": thin,
    }
    texts = {title: table(run) for title, table in sections.items()}
    tables = (f"## {title}\n\n{text}" for title, text in texts.items() if text)
    heading = f"# Results on {run.hardware}"
    return "\n\n".join([heading, provenance(run), chart(run), *tables]) + "\n"


def _cases(run: Run) -> list[tuple[Case, Rows]]:
    """In an order that does not depend on how the run was split into parts."""
    measured, optimizers = run.by_case(), list(OPTIONS)
    ordered = sorted(CASES, key=lambda case: (optimizers.index(case.optimizer), case.model))
    return [(case, measured[case.name]) for case in ordered if case.name in measured]


def _named(case: Case) -> Line:
    return {"Optimizer": case.optimizer, "Model": case.model, "Condition": case.condition}


def _ours(rows: Rows) -> Line:
    ours, triton = rows["fusedopt"], rows.get("fusedopt triton")
    return {
        "Device ms" if ours.device_ms else "ms": _ms(ours),
        "Spread": "" if ours.device_ms else _percent(ours.spread),
        "Of limit": _percent(ours.share_of_limit),
        "Triton, of limit": _percent(triton.share_of_limit if triton else None),
        "Launches": str(ours.launches or ""),
        "Extra MB": f"{ours.peak_extra_mb:.1f}",
    }


def _library(row: Row) -> str:
    return row.contender.split()[0]


def _fastest_of(rows: Rows) -> Rows:
    """By library, its fastest contender."""
    fastest: Rows = {}
    for row in rows.values():
        if (library := _library(row)) not in ("fusedopt", "limit"):
            fastest[library] = min(fastest.get(library, row), row, key=_ratio)
    return fastest


def _fastest_peer(rows: Rows) -> Line:
    peer = min(_fastest_of(rows).values(), key=_ratio, default=None)
    if peer is None:
        return {}
    return {"Fastest peer": peer.contender, "Its time over ours": _times(_ratio(peer))}


def _over_square(rows: Rows, name: str) -> str:
    square = f"{name} square"
    return _times(_ratio(rows[name]) / _ratio(rows[square])) if {name, square} <= set(rows) else ""


def _extra_share(row: Row) -> float:
    assert row.peak_extra_mb is not None
    assert row.parameters_mb is not None
    return row.peak_extra_mb / row.parameters_mb


def _ratio(row: Row) -> float:
    """Of device times, where the case has them."""
    ratio = row.device_over_ours or row.time_over_ours
    assert ratio is not None
    return ratio


def _ms(row: Row) -> str:
    milliseconds = row.device_ms or row.median_ms
    assert milliseconds is not None
    return significant(milliseconds)


def _times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}" if ratio < 2 else f"{ratio:.1f}"


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def _table(lines: Iterable[Line], caption: str = "") -> str:
    """A column that is empty in every line is left out."""
    lines = list(lines)
    if not lines:
        return ""
    every_title = dict.fromkeys(title for line in lines for title in line)
    titles = [title for title in every_title if any(line.get(title) for line in lines)]

    def joined(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |"

    body = (joined([line.get(title, "") for title in titles]) for line in lines)
    return "\n".join([caption, "", joined(titles), "|---" * len(titles) + "|", *body]).strip()
