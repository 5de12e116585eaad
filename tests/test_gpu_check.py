"""`make gpu-check` keeps to a rented machine's limits, whatever its parts do."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.cases import HEADLINE, chosen_by
from tests.support.environment import ROOT
from tools.gpu_check import __main__ as command, build, running
from tools.gpu_check.rounds import Rounds, _pytest
from tools.gpu_check.running import Part, Phase, Record, run_phases


def parts_of(phases):
    return {part.name: part for phase in phases for part in phase.parts}


def test_the_first_round_has_the_check_the_headline_cases_and_tests():
    parts = parts_of(Rounds(ROOT, "9.0").first())
    order = [name for name in parts if name in ("build", "check", "benchmark", "tests-1")]
    assert order == ["build", "check", "benchmark", "tests-1"]
    assert set(HEADLINE) < set(parts["benchmark"].command)


def test_the_two_rounds_time_each_case_once_and_alone():
    rounds = Rounds(ROOT, "9.0")
    phases = [*rounds.first(), *rounds.second()]
    timing = [
        p.parts
        for p in phases
        if {"benchmark", "offload", "tuning"} & {each.name for each in p.parts}
    ]
    assert [len(parts) for parts in timing] == [1, 1, 1, 1]
    cases = [word for (part,) in timing for word in part.command if chosen_by([word])]
    assert sorted(cases) == sorted(case.name for case in chosen_by(["*"]))


def test_only_the_benchmark_imports_the_peers(tmp_path):
    parts = parts_of(Rounds(ROOT, "9.0", commit="abc1234", peers=tmp_path).first())
    given = [name for name, part in parts.items() if str(tmp_path) in str(part.environment)]
    assert given == ["warm-up", "benchmark"]
    assert "abc1234" in parts["benchmark"].command


def test_a_missing_package_is_named_before_anything_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pybind11", None)
    monkeypatch.setattr(sys, "argv", ["gpu_check", str(tmp_path / "out")])
    with pytest.raises(SystemExit):
        command.main()
    assert "lacks these packages: pybind11" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def script(code, name="part", **patterns):
    return Part(name, [sys.executable, "-S", "-c", f"import time\n{code}"], **patterns)


def run(out, *parts, seconds=60):
    passed = run_phases([Phase(1, [part]) for part in parts], seconds, Record(out))
    return passed, (out / "summary.txt").read_text()


PATTERNS = dict(progress="^done", failure="^wrong", unavailable="^no driver")


@pytest.mark.parametrize(
    ("code", "passes", "summary"),
    [
        ("print('done')", True, "part: passed"),
        ("raise ValueError('the cause')", False, "ValueError: the cause"),
        ("print('wrong bits')", False, "part: wrong bits\npart: FAILED"),
        ("print('no driver'); raise SystemExit(1)", True, "These parts gave no result: part."),
        ("print('done'); time.sleep(99)", True, "no failure before its time ran out"),
        ("print('done'); print('wrong bits'); time.sleep(99)", False, "part: FAILED"),
        ("time.sleep(99)", True, "no result before it ran out of time"),
        ("print('skipped')", True, "no result before it ended"),
    ],
)
def test_outcomes(tmp_path, code, passes, summary):
    passed, said = run(tmp_path, script(code, **PATTERNS), seconds=3 if "sleep" in code else 60)
    assert (passed, summary in said) == (passes, True), said


def test_a_part_without_cases_must_finish(tmp_path):
    passed, said = run(tmp_path, script("time.sleep(99)"), seconds=1)
    assert (passed, "FAILED to finish in time" in said) == (False, True)


def test_a_hang_fails_and_leaves_its_stack(tmp_path):
    code = "print('done')\ndef deadlock(): time.sleep(99)\ndeadlock()"
    passed, said = run(tmp_path, script(code, **PATTERNS, patience=0), seconds=3)
    assert (passed, "because it hangs" in said, "in deadlock" in said) == (False, True, True)


def test_a_back_end_that_cannot_run_on_the_gpu_fails_the_check(tmp_path):
    check = parts_of(Rounds(ROOT, "9.0").first())["check"]
    assert not run(tmp_path, script("print('cuda on cuda:0: not checked')", failure=check.failure))[
        0
    ]


def test_a_script_finds_fusedopt_although_it_is_not_installed(tmp_path):
    (tmp_path / "script.py").write_text(
        "import importlib.util as u; assert u.find_spec('fusedopt')"
    )
    assert run(tmp_path, Part("part", [sys.executable, "-S", str(tmp_path / "script.py")]))[0]


def test_the_parts_after_a_failure_still_run(tmp_path):
    passed, said = run(tmp_path, script("1 / 0"), script("pass", "next"))
    assert (passed, "next: passed" in said) == (False, True)


FAILING_TESTS = """
import os, pytest

@pytest.mark.gpu
def test_wrong():
    assert "these bits" == "those bits"

def pytest_sessionfinish():
    os._exit(0)
"""


def test_a_failure_is_on_disk_although_pytest_never_reports(tmp_path):
    for name in ("conftest.py", "test_it.py"):
        (tmp_path / name).write_text(FAILING_TESTS)
    passed, said = run(tmp_path, _pytest("tests", str(tmp_path / "test_it.py")))
    assert not passed
    assert "test_it.py::test_wrong" in said
    assert "assert 'these bits' == 'those bits'" in (tmp_path / "log.txt").read_text()


def test_the_log_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(running, "MOST_BYTES", 10_000)
    assert run(tmp_path, script("for _ in range(1000): print(100 * 'x')"))[0]
    log = (tmp_path / "log.txt").read_text()
    assert 10_000 < len(log) < 10_200
    assert log.endswith("the rest is left out.\n")


STARTS_A_DAEMON = """
import subprocess
print("daemon", subprocess.Popen(["sleep", "99"], start_new_session=True).pid)
"""


def daemon_has_ended(out):
    pid = (out / "log.txt").read_text().split("daemon ")[1].split()[0]
    try:
        # A process that has ended has no command line, even before its parent has noticed.
        return not Path(f"/proc/{pid}/cmdline").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_no_process_outlives_its_part(tmp_path):
    assert run(tmp_path, script(STARTS_A_DAEMON))[0]
    assert daemon_has_ended(tmp_path)


INTERRUPTED_ROUND = """
import signal, sys, pathlib
from tools.gpu_check.running import *
signal.signal(signal.SIGINT, signal.default_int_handler)
part = Part("part", [sys.executable, "-c", sys.argv[2] + "import time; time.sleep(99)"])
run_phases([Phase(1, [part])], 99, Record(pathlib.Path(sys.argv[1])))
"""


def test_no_process_outlives_an_interrupted_round(tmp_path):
    (log := tmp_path / "log.txt").touch()
    arguments = [sys.executable, "-c", INTERRUPTED_ROUND, tmp_path, STARTS_A_DAEMON]
    with subprocess.Popen(arguments, cwd=ROOT, stderr=subprocess.DEVNULL) as process:
        while "daemon" not in log.read_text():
            assert process.poll() is None
            time.sleep(0.05)
        os.kill(process.pid, signal.SIGINT)
    assert daemon_has_ended(tmp_path)


def test_a_failed_build_leaves_no_old_kernels(tmp_path, monkeypatch):
    old = [tmp_path / "fusedopt" / name for name in ("libraries/adam.zip", "_native.abi.so")]
    for path in old:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    monkeypatch.setattr(build, "ROOT", tmp_path)
    with pytest.raises(subprocess.CalledProcessError):
        build.build("9.0")
    assert not any(path.exists() for path in old)
