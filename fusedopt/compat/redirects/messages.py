"""Tells the user what has been replaced, once for a whole job."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

#: The variables in which torchrun, Slurm and Open MPI give a process its rank.
_RANKS = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")


class Channel(NamedTuple):
    """How the processes of one job agree on who speaks."""

    is_silent: bool
    #: Each message leaves a file in this folder, so that no other process repeats it.
    folder: str | None = None


def is_first_rank() -> bool:
    return next((os.environ[name] for name in _RANKS if name in os.environ), "0") == "0"


#: Whoever redirects the imports of this process sets this.
channel: Channel | None = None
_topics: set[str] = set()


def say(topic: str, message: str) -> None:
    """Print `message`, unless this job has already said something on `topic`."""
    if claim(topic):
        print(f"fusedopt: {message}", file=sys.stderr, flush=True)


def claim(topic: str) -> bool:
    """Take the right to speak on `topic`. That succeeds at most once in a job."""
    if channel is None or channel.is_silent or topic in _topics:
        return False
    _topics.add(topic)
    try:
        if channel.folder:
            Path(channel.folder, quote(topic, safe="")).touch(exist_ok=False)
    except (FileExistsError, FileNotFoundError):
        return False
    return True
