"""The demo and the benchmark, from start to end on a GPU."""

import pytest
import torch

from benchmarks import publish, results
from tests.support.environment import ROOT, python

pytestmark = pytest.mark.gpu


def test_the_demo_trains_through_the_cuda_back_end():
    output = python(ROOT / "examples/demo.py", "--steps", "3")
    assert "back end: cuda" in output
    assert "after 3 steps, weights, masters and state equal the reference bit for bit" in output


@pytest.mark.simulated
def test_a_shrunk_benchmark_gives_rows_that_cannot_be_published(tmp_path):
    cases = [f"AdamW/gpt2/{condition}" for condition in ("fp32", "mixed", "8bit", "training")]
    options = ["--shrunk", "--rounds", "2", "--without", "*compiled", "--out", tmp_path]
    python("-m", "benchmarks", *cases, *options, "--commit", "abc1234")
    run = results.load(tmp_path / "cuda.json")
    assert not [row for row in run.rows if (row.not_run or "").startswith("failed")]
    assert list(run.by_case()) == cases
    for rows in run.by_case().values():
        assert (rows["fusedopt"].backend, rows["fusedopt triton"].backend) == ("cuda", "triton")
        assert {row.backend for name, row in rows.items() if name.startswith("torch")} == {None}

    whole_models = results.new_run(torch.device("cuda"), "abc1234")._replace(rows=run.rows)
    whole_models.save(tmp_path / "cuda.json")
    with pytest.raises(ValueError, match=r"NOT A GPU\) was a rehearsal"):
        publish.replace_results([tmp_path / "cuda.json"], tmp_path)
