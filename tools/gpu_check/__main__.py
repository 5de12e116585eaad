"""Checks and times fusedopt on this machine's GPU, with the active Python and no network."""

from __future__ import annotations

import argparse
import fnmatch
import importlib.util
import signal
import sys
from pathlib import Path

#: The rounds import these, so this file looks for them before it imports the rounds.
_PACKAGES = ("torch", "triton", "numpy", "pybind11", "wrapt", "pytest", "hypothesis")
#: These are all the files of a check. Some providers return only eight.
_RESULTS = (
    "summary.txt",
    "log.txt",
    "cuda.json",
    "cuda.md",
    "cuda.png",
    "tuning.json",
    "tuning.md",
)
#: With the time to start and to end, a round then takes under 600 s.
SECONDS = 570


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the results")
    parser.add_argument("--round", type=int, choices=(1, 2), default=1)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PART", help="such as 'tests*'")
    parser.add_argument("--cases", nargs="+", metavar="CASE", help="to time, such as 'Lamb/*'")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the round's time limit")
    parser.add_argument("--commit", help="the commit to record, if this is not a git checkout")
    parser.add_argument("--peers", type=Path, help="a folder of packages for the benchmark alone")
    parser.add_argument("--shrunk", action="store_true", help="tiny models, for a rehearsal")
    return parser


def main() -> None:
    parser = _parser()
    arguments = parser.parse_args()
    if missing := [name for name in _PACKAGES if not importlib.util.find_spec(name)]:
        parser.error(f"{sys.executable} lacks these packages: {', '.join(missing)}")

    import torch

    from benchmarks.cases import chosen_by
    from tools.gpu_check import rounds, running

    if arguments.peers and not arguments.peers.is_dir():
        parser.error(f"--peers names no folder: {arguments.peers}")
    if unknown := [pattern for pattern in arguments.cases or () if not chosen_by([pattern])]:
        parser.error(f"--cases names no case of the benchmark: {', '.join(unknown)}")
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU. Without one, use `make gpu-rehearsal`")

    out, peers = arguments.out.resolve(), arguments.peers and arguments.peers.resolve()
    architecture = "{}.{}".format(*torch.cuda.get_device_capability())
    both = rounds.Rounds(
        out, architecture, arguments.cases, arguments.commit, peers, arguments.shrunk
    )
    phases = both.first() if arguments.round == 1 else both.second()
    names = [part.name for phase in phases for part in phase.parts]
    if not all(fnmatch.filter(names, pattern) for pattern in arguments.only):
        parser.error(f"--only names no part of this round; there are {', '.join(names)}")
    chosen = {name for pattern in arguments.only for name in fnmatch.filter(names, pattern)}
    chosen.add("build")
    phases = [p._replace(parts=[part for part in p.parts if part.name in chosen]) for p in phases]
    phases = [phase for phase in phases if phase.parts]
    phases[-1] = phases[-1]._replace(share=1)

    out.mkdir(parents=True, exist_ok=True)
    if arguments.round == 1 and arguments.only == ["*"]:
        # Every other run adds to these files. A new check must not add to an earlier one's.
        for name in _RESULTS:
            (out / name).unlink(missing_ok=True)
    record = running.Record(out)
    gpu = torch.cuda.get_device_name()
    record.say(f"Round {arguments.round} on {gpu}, with torch {torch.__version__}")
    # As exceptions, these signals let the parts' processes be ended too.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit("Terminated."))
    sys.exit(not running.run_phases(phases, arguments.seconds, record))


if __name__ == "__main__":
    main()
