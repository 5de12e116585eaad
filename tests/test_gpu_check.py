"""What `make gpu-check` runs, and in which order."""

from benchmarks.cases import CORE, chosen_by
from tests.support.environment import ROOT
from tools import gpu_check


def test_the_core_optimizers_are_timed_first():
    first = chosen_by(["*"])[: len(CORE)]
    assert [case.optimizer for case in first] == ["Adam", "AdamW", "Lamb", "Adan", "LARS"]
    _, (after_the_build,), *_ = gpu_check.phases(ROOT, "90", on_gpu=True)
    assert after_the_build.command[-len(CORE) :] == [case.name for case in first]


def test_only_the_benchmark_imports_the_peers(tmp_path):
    phases = gpu_check.phases(ROOT, "90", on_gpu=True, commit="abc1234", peers=tmp_path)
    parts = [part for phase in phases for part in phase]
    given = [part for part in parts if str(tmp_path) in str(part.environment)]
    assert [part.name for part in given] == ["benchmark-first", "benchmark"]
    assert all("abc1234" in part.command for part in given)
