"""Compiles the tests' own C++, once for each state of its sources."""

import hashlib
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from tests.support.environment import ROOT, require

CACHE = ROOT / "build/compiled"
FLAGS = ["-std=c++17", "-fPIC", "-Wall", "-Wextra", "-Werror"]


def gxx(name, *arguments, headers=()):
    """Run g++ in the project's root, and return its output, a file called `name`.

    Give each input file as a `Path`. The output is kept under a digest of the inputs' contents and
    of the other arguments, so every process, environment and copy of the tree can share it.
    """
    require(shutil.which("g++"), "g++ is not in PATH")
    digest = hashlib.sha256()
    for argument in (*arguments, *sorted(headers)):
        digest.update(argument.read_bytes() if isinstance(argument, Path) else argument.encode())
    output = CACHE / digest.hexdigest()[:16] / name
    output.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(output.with_name("lock")):
        if not output.exists():
            unfinished = output.with_name("unfinished")
            subprocess.run(["g++", *arguments, "-o", unfinished], cwd=ROOT, check=True)
            unfinished.rename(output)
    return output


def objects(flags_by_source, headers):
    """Compile each source with its own flags, side by side."""

    def compile_one(source):
        flags = flags_by_source[source]
        return gxx(f"{source.stem}.o", *FLAGS, *flags, "-c", source, headers=headers)

    with ThreadPoolExecutor() as pool:
        return list(pool.map(compile_one, flags_by_source))
