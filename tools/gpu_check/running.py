"""Runs the parts of a round, and writes down what happens as it happens."""

from __future__ import annotations

import contextlib
import math
import os
import re
import resource
import shutil
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TextIO

from tools.gpu_check.build import ROOT

#: Some providers return no file of over 16 MiB.
MOST_BYTES = 15 * 2**20
#: Every process of a part inherits this variable, by which it is found and ended.
_MARK = "FUSEDOPT_GPU_CHECK"
_NEVER = "(?!)"
#: How an outcome begins, unless the part has checked something and found it right.
_FAILED, _NO_RESULT = "FAILED", "no result"


class Part(NamedTuple):
    """One command. `progress`, `failure` and `unavailable` are patterns for its output's lines."""

    name: str
    command: list[str]
    environment: Mapping[str, str] = {}
    #: One test or case is done. A part that has this pattern may run out of time.
    progress: str = _NEVER
    #: Something has failed, although the command goes on.
    failure: str = _NEVER
    #: The command cannot work on this machine, through no fault of fusedopt.
    unavailable: str = _NEVER
    #: If it has been silent for this many seconds when its time runs out, it hangs.
    patience: float = math.inf


class Phase(NamedTuple):
    """Parts that run side by side."""

    #: The most that they may take of the time that is left when they start.
    share: float
    parts: list[Part]


class Record:
    """summary.txt has the outcomes and each failure, and log.txt has every part's output.

    Each line is on disk before the next is read, so the files are whole if the machine goes away.
    """

    def __init__(self, out: Path) -> None:
        self._summary, self._log = out / "summary.txt", out / "log.txt"
        self._lock, self._start = threading.Lock(), time.monotonic()

    def say(self, text: str) -> None:
        print(text, flush=True)
        self._append(self._summary, text)

    def log(self, part: Part, line: str) -> None:
        self._append(self._log, f"{time.monotonic() - self._start:4.0f} s {part.name}: {line}")

    def _append(self, path: Path, text: str) -> None:
        with self._lock, path.open("a", encoding="utf-8") as file:
            if file.tell() < MOST_BYTES:
                file.write(f"{text[:10_000]}\n")
                if file.tell() >= MOST_BYTES:
                    file.write("This file is full, and the rest is left out.\n")


def run_phases(phases: Sequence[Phase], seconds: float, record: Record) -> bool:
    """Run them all within `seconds`, even after a failure. Returns whether nothing failed."""
    # A part that hangs is aborted, and a core dump of a CUDA process would fill the disk.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    deadline, outcomes = time.monotonic() + seconds, dict[str, str]()
    for share, parts in phases:
        limit = share * (deadline - time.monotonic())
        with ThreadPoolExecutor(len(parts)) as pool:
            try:
                futures = {part.name: pool.submit(_run, part, limit, record) for part in parts}
                outcomes |= {name: future.result() for name, future in futures.items()}
            finally:
                # After Ctrl-C, this lets the threads finish.
                _end_processes([_mark_of(part) for part in parts])
    passed = not any(outcome.startswith(_FAILED) for outcome in outcomes.values())
    record.say("Nothing failed." if passed else "Something FAILED; log.txt has the details.")
    if idle := [name for name, outcome in outcomes.items() if outcome.startswith(_NO_RESULT)]:
        record.say(f"These parts gave no result: {', '.join(idle)}.")
    return passed


def _run(part: Part, seconds: float, record: Record) -> str:
    if not shutil.which(part.command[0]):
        record.say(f"{part.name}: {_NO_RESULT}, because {part.command[0]} was not found")
        return _NO_RESULT
    start, output = time.monotonic(), _Output(part, record)
    environment = {**os.environ, **part.environment, _MARK: _mark_of(part)}
    # fusedopt is not installed, and a script that a test starts must find it too.
    folders = filter(None, [environment.get("PYTHONPATH"), str(ROOT)])
    environment["PYTHONPATH"] = os.pathsep.join(folders)
    environment["PYTHONUNBUFFERED"] = environment["PYTHONFAULTHANDLER"] = "1"
    process = subprocess.Popen(
        part.command,
        cwd=ROOT,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    reader = threading.Thread(target=output.read, args=[process.stdout], daemon=True)
    reader.start()
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        status = None
    if hangs := status is None and time.monotonic() - output.last_heard > part.patience:
        # On this signal each Python process prints its stacks.
        _signal_processes([_mark_of(part)], signal.SIGABRT)
        reader.join(1)
    _end_processes([_mark_of(part)])
    process.wait()
    # A process that has dropped the mark may hold the pipe open for ever.
    reader.join(2)
    outcome = f"{_FAILED}, because it hangs" if hangs else output.outcome(status)
    done = f", {output.done} done" * bool(output.done)
    record.say(f"{part.name}: {outcome} ({time.monotonic() - start:.0f} s{done})")
    if outcome.startswith(_FAILED) and not output.failures:
        record.say("\n".join(f"    {line}" for line in list(output.last_lines)))
    return outcome


class _Output:
    """What a part has printed so far."""

    def __init__(self, part: Part, record: Record) -> None:
        self._part, self._record = part, record
        self.done = self.failures = 0
        self.last_lines = deque[str](maxlen=15)
        self.last_heard = time.monotonic()
        self._excuse: str | None = None

    def read(self, pipe: TextIO) -> None:
        part = self._part
        for line in map(str.rstrip, pipe):
            self.last_heard = time.monotonic()
            self._record.log(part, line)
            self.last_lines.append(line)
            self.done += bool(re.search(part.progress, line))
            if re.search(part.unavailable, line):
                self._excuse = line
            elif re.search(part.failure, line):
                self.failures += 1
                self._record.say(f"{part.name}: {line}")
        pipe.close()

    def outcome(self, status: int | None) -> str:
        """`status` is the command's, or None if it ran out of time."""
        if self._excuse:
            return f"{_NO_RESULT}, because of: {self._excuse}"
        if self.failures or status:
            return _FAILED
        if self._part.progress == _NEVER:
            return f"{_FAILED} to finish in time" if status is None else "passed"
        if not self.done:
            return f"{_NO_RESULT} before it " + ("ran out of time" if status is None else "ended")
        return "no failure before its time ran out" if status is None else "passed"


def _mark_of(part: Part) -> str:
    return f"{os.getpid()}-{part.name}"


def _end_processes(marks: Collection[str]) -> None:
    # A process may start another just as it is killed, so this looks until it finds none.
    while _signal_processes(marks, signal.SIGKILL):
        pass


def _signal_processes(marks: Collection[str], number: signal.Signals) -> bool:
    """Signal all that these parts have started. Returns whether there was any.

    A process group would not do, because ninja and torchrun give their children others.
    """
    wanted, has_found = {f"{_MARK}={mark}".encode() for mark in marks}, False
    for folder in Path("/proc").glob("[0-9]*"):
        # The process may be gone, or belong to another user.
        with contextlib.suppress(OSError):
            if wanted.intersection((folder / "environ").read_bytes().split(b"\0")):
                os.kill(int(folder.name), number)
                has_found = True
    return has_found
