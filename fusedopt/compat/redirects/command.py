"""`python -m fusedopt run -- COMMAND`, which takes over in every Python that a command starts."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterable, Sequence

from fusedopt.compat.redirects.job import Job

#: A scheduler sends these to ask for a checkpoint or for an end, and they are meant for the
#: command.
_PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
#: A terminal sends these to the command too, and a second Ctrl-C would cut its clean-up short.
_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)


def run(command: Sequence[str], *, with_torch: bool = False, keep: Iterable[str] = ()) -> int:
    """Run `command`, wait for it, and return its exit status as a shell would give it."""
    if re.match(r"\w+=", command[0]):
        # Only a shell understands `CUDA_VISIBLE_DEVICES=0 python ...` by itself.
        command = ["env", *command]
    if shutil.which(command[0]) is None:
        hint = "; to run a script, leave out the --" * os.path.isfile(command[0])
        sys.exit(f"python -m fusedopt run: there is no command {command[0]!r}{hint}")
    job = Job(with_torch, keep)
    job.has_failed = True
    try:
        job.reach_children()
        children: list[subprocess.Popen[bytes]] = []
        ignored = _FROM_THE_KEYBOARD if _has_the_terminal() else ()

        def pass_on(number: int, _: object) -> None:
            if not children:
                sys.exit(128 + number)
            if number not in ignored:
                children[0].send_signal(number)

        # The command must inherit a signal that is being ignored, as SIGHUP is under `nohup`.
        for number in (*_PASSED_ON, *_FROM_THE_KEYBOARD):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, pass_on)
        # It also inherits the files that the shell has opened for it, as in `<(cat config)`.
        children.append(subprocess.Popen(command, close_fds=False))
        status = children[0].wait()
        job.has_failed = status != 0
    finally:
        job.finish()
    return status if status >= 0 else 128 - status


def _has_the_terminal() -> bool:
    """Whether this process is in the foreground of a terminal."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
