"""What each round runs. The most valuable parts come first, and whatever is timed runs alone."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.cases import HEADLINE, chosen_by
from tools.gpu_check.running import Part, Phase

#: Each test in these paths starts ranks. One process takes them all, so that it starts them once.
_ON_RANKS = ["tests/gpu/test_ranks.py", "tests/distributed"]
_SIMULATORS_CASES = "tests/gpu/test_simulator.py"
#: In seconds, with its kernels still to compile.
_SLOWEST_TEST = 60
_ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def _python(*arguments: object) -> list[str]:
    return [sys.executable, "-m", *map(str, arguments)]


class Rounds(NamedTuple):
    out: Path
    #: The GPU's, such as "9.0".
    architecture: str
    #: Patterns of the benchmark's cases, which replace the round's own.
    cases: list[str] | None = None
    commit: str | None = None
    #: Only the benchmark imports from this folder, because some tests replace apex and its like.
    peers: Path | None = None
    is_shrunk: bool = False

    def first(self) -> list[Phase]:
        """`fusedopt check`, the README's cases of the benchmark, and a sample of the tests."""
        cases = self.cases or list(HEADLINE)
        # These need no native module. They also fill Triton's cache for the parts that follow.
        meanwhile = [
            _check("check-before-the-build", "triton"),
            _pytest("simulators-cases", _SIMULATORS_CASES),
        ]
        checks = [Part("info", _python("fusedopt", "info")), _check("check", "cuda|triton")]
        return [
            Phase(0.4, [self._build(), *meanwhile]),
            Phase(0.45, [*checks, self._warm_up(cases)]),
            Phase(0.55, [self._benchmark(cases)]),
            Phase(1, self._tests()),
        ]

    def second(self) -> list[Phase]:
        """The tests in reverse, the sanitizers, offloading, the other cases, and tuning."""
        cases = self.cases or [case.name for case in chosen_by(["*"]) if case.name not in HEADLINE]
        tuning = _python("benchmarks.tuning")
        # `nice` keeps these builds from delaying the main one.
        build_variants = ["nice", *tuning, "build", self.architecture]
        time_variants = [*tuning, "time", "--out", str(self.out), *self._shrinking()]
        sanitizers = [_sanitizer(tool) for tool in ("memcheck", "racecheck")]
        return [
            Phase(0.3, [self._build(), Part("tuning-build", build_variants, progress="^Built ")]),
            Phase(0.4, [*self._tests("--backwards"), *sanitizers, self._warm_up(cases)]),
            Phase(0.55, [self._offload()]),
            Phase(0.75, [self._benchmark(cases)]),
            Phase(1, [Part("tuning", time_variants, progress=" ended$")]),
        ]

    def _shrinking(self) -> list[str]:
        return ["--shrunk", "--rounds", "2"] * self.is_shrunk

    def _build(self) -> Part:
        return Part("build", _python("tools.gpu_check.build", self.architecture))

    def _with_peers(self) -> dict[str, str]:
        folders = filter(None, [self.peers, os.environ.get("PYTHONPATH")])
        return {"PYTHONPATH": os.pathsep.join(map(str, folders))}

    def _warm_up(self, cases: list[str]) -> Part:
        command = _python("benchmarks.warm_up", *cases, *["--shrunk"] * self.is_shrunk)
        return Part("warm-up", command, self._with_peers(), progress="^Compiled ")

    def _benchmark(self, cases: list[str]) -> Part:
        command = _python("benchmarks", *cases, "--out", self.out, "--resume", *self._shrinking())
        command += ["--commit", self.commit] if self.commit else []
        failure = r"\| fusedopt[^|]* \(failed"
        return Part("benchmark", command, self._with_peers(), r" ended after \d+ s", failure)

    def _offload(self) -> Part:
        command = _python("benchmarks.offload", *["--model", "tiny"] * self.is_shrunk)
        return Part(
            "offload", command, self._with_peers(), r"^\| fusedopt", r"\| fusedopt[^|]* \(failed"
        )

    def _tests(self, *options: str) -> list[Part]:
        """Separate processes, because a kernel's fault ruins every later test of its own."""
        shards = max(1, min(12, len(os.sched_getaffinity(0)) - 2))
        others = [f"--ignore={path}" for path in (*_ON_RANKS, _SIMULATORS_CASES)]
        others += ["--huge"] * (not self.is_shrunk)
        return [
            _pytest("tests-on-ranks", *_ON_RANKS, *options),
            *(
                _pytest(f"tests-{shard}", f"--shard={shard}/{shards}", *others, *options)
                for shard in range(1, shards + 1)
            ),
        ]


def _check(name: str, required: str) -> Part:
    """`required` is a pattern of the back ends that must be able to run on the GPU."""
    failure = f"DIFFERS|^({required}) on cuda.*not checked"
    return Part(name, _python("fusedopt", "check"), _ONE_THREAD, failure=failure)


def _pytest(name: str, *arguments: str) -> Part:
    command = _python("pytest", "-p", "tools.gpu_check.plugin", "-m", "gpu and not simulated")
    command += ["-v", "--tb=short", "--maxfail=20", *arguments]
    return Part(name, command, _ONE_THREAD, " PASSED ", r"^FAILED \S+::", patience=_SLOWEST_TEST)


def _sanitizer(tool: str) -> Part:
    in_toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin/compute-sanitizer")
    program = shutil.which("compute-sanitizer") or str(in_toolkit)
    return Part(
        f"compute-sanitizer-{tool}",
        [program, "--tool", tool, "--error-exitcode", "1", *_python("fusedopt", "check")],
        # Otherwise an overrun lands inside a block of torch's allocator, and goes unseen.
        {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", **_ONE_THREAD},
        progress="on cuda:.*bit for bit",
        failure="^=+ (Invalid|Error|Program hit)|DIFFERS",
        # Some sandboxes keep it from the driver.
        unavailable="Device not supported",
    )
