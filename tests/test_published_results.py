"""The manual's tables and charts are made from the benchmark's committed results."""

import shutil

import pytest

from benchmarks import charts, publish, results, tables
from benchmarks.cases import CASES
from benchmarks.results import Row, Run
from tests.support.environment import ROOT, imported


def made_up(names, commit="abc1234", hardware="a GPU", ms=2.0):
    """A GPU's run, in which the faster of apex's two ways takes 1.5 times as long as ours."""
    ratios = {"fusedopt": 1, "fusedopt square": 0.5, "apex chain": 3, "apex grad_scaler": 1.5}
    common = dict(rounds=9, spread=0.1, peak_extra_mb=1.0, peak_mb=900.0, parameters_mb=50.0)
    rows = [
        Row(name, contender, **common)._replace(
            median_ms=1 + ms * ratio,
            time_over_ours=(1 + ms * ratio) / (1 + ms),
            device_ms=ms * ratio,
            device_over_ours=ratio,
        )
        for name in names
        for contender, ratio in ratios.items()
    ]
    return Run(commit, "cuda", hardware, {"torch": "2.11"}, rows)


def test_merging_takes_each_case_from_the_last_run_and_keeps_its_commit():
    adam, lamb = "Adam/gpt2/fp32", "Lamb/gpt2/fp32"
    run = results.merged([made_up([adam, lamb], "old"), made_up([lamb], "new", ms=1.0)])
    rows = [rows["fusedopt"] for rows in run.by_case().values()]
    assert run.commit == "new"
    assert [(row.device_ms, row.commit) for row in rows] == [(2.0, "old"), (1.0, None)]
    assert f"- Measured at commit old: `{adam}`." in tables.provenance(run)


def test_the_tables_compare_with_a_librarys_fastest_way():
    run = made_up([case.name for case in CASES])
    assert "| Lamb | 2.00 | apex 1.50 |" in tables.summary(run)
    assert "| SM3 | (10000000, 1) | 2.00 | 2.0 | 2% | apex grad_scaler | 1.50 |" in tables.thin(run)
    assert tables.everything(run).count("\n## ") == 10


@pytest.fixture
def manual(tmp_path):
    """A copy of the manual's pages, without its results."""
    (tmp_path / "docs").mkdir()
    shutil.copy(ROOT / publish.PAGE, tmp_path / publish.PAGE)
    publish.write_pages(tmp_path)
    return tmp_path


def publish_runs(manual, *runs):
    files = [manual / f"{index}.json" for index in range(len(runs))]
    for run, file in zip(runs, files, strict=True):
        run.save(file)
    publish.replace_results(files, manual)


def test_new_results_make_the_pages_and_the_chart_stale(manual):
    publish_runs(manual, made_up(["AdamW/gpt2/fp32"]))
    assert publish.stale(manual) == [publish.PAGE, "docs/results/cuda.md", "docs/results/cuda.png"]
    publish.write_pages(manual)
    assert publish.stale(manual) == ["docs/results/cuda.png"]
    assert "Commit abc1234 on a GPU" in (manual / "docs/results/cuda.md").read_text()


def test_a_chart_carries_the_fingerprint_of_its_figures(manual):
    imported("matplotlib")
    publish_runs(manual, made_up(["Adam/gpt2/fp32"]))
    charts.draw(publish.published(manual)["cuda"], manual / "docs/results/cuda.png")
    assert "docs/results/cuda.png" not in publish.stale(manual)
    publish_runs(manual, made_up(["Adam/gpt2/fp32"], ms=3.0))
    assert "docs/results/cuda.png" in publish.stale(manual)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (dict(names=["Adam/gpt2/fp32"], hardware="another GPU"), "differ in their hardware"),
        (dict(names=["Adam/gpt2/fp32"], commit=None), "records no commit"),
        (dict(names=["Adam/gpt3/fp32"]), "has no case Adam/gpt3/fp32"),
        (dict(names=["Adam/gpt2/fp32"], hardware="gpusim (NOT A GPU)"), "was a rehearsal"),
        (dict(names=["Adam/gpt2/fp32"], hardware="a GPU (shrunk models)"), "was a rehearsal"),
        (dict(names=[]), "has no figures"),
    ],
)
def test_runs_that_cannot_be_published_are_refused(manual, second, message):
    with pytest.raises(ValueError, match=message):
        publish_runs(manual, made_up(["Lamb/gpt2/fp32"]), made_up(**second))
    assert publish.published(manual) == {}


def test_a_run_outside_git_gets_its_commit_when_it_is_published(manual):
    made_up(["Adam/gpt2/fp32"], commit=None).save(manual / "run.json")
    publish.replace_results([manual / "run.json"], manual, "def5678")
    assert publish.published(manual)["cuda"].commit == "def5678"


def test_the_manual_shows_the_committed_results():
    assert publish.stale(ROOT) == [], "run python -m benchmarks.publish"


def test_no_published_share_exceeds_its_limit():
    shares = [row.share_of_limit for run in publish.published(ROOT).values() for row in run.rows]
    assert 0 < max(filter(None, shares)) <= 1
