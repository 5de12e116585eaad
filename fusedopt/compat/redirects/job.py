"""What `python -m fusedopt run` sets up for all the processes that it leads to."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from fusedopt.compat.redirects import messages
from fusedopt.compat.redirects.takeover import Takeover, libraries


class Job:
    def __init__(self, with_torch: bool, keep: Iterable[str]) -> None:
        names = libraries(with_torch, keep)
        folder = tempfile.mkdtemp(prefix="fusedopt-") if messages.is_first_rank() else None
        self.takeover = Takeover(names, messages.Channel(is_silent=folder is None, folder=folder))
        self.has_failed = False

    def reach_children(self) -> None:
        """Make every Python that this process starts run startup/sitecustomize.py first."""
        folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        os.environ["FUSEDOPT_JOB"] = json.dumps(self.takeover)

    def finish(self) -> None:
        """Say so if no process has had anything to report, and remove the messages' folder."""
        names, channel = self.takeover
        if channel.folder and os.path.isdir(channel.folder):
            # After a traceback, this message would read like its cause.
            if not (os.listdir(channel.folder) or self.has_failed):
                hint = "" if "torch" in names else "; with --torch, it also replaces torch.optim's"
                messages.channel = channel
                messages.say(
                    "none", f"the script built none of the optimizers that run replaces{hint}"
                )
            shutil.rmtree(channel.folder)


def join(description: str) -> None:
    """Take over in a child process. `description` is the value of FUSEDOPT_JOB."""
    names, channel = json.loads(description)
    Takeover(names, messages.Channel(*channel)).install()
