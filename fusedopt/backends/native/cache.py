"""The folder that keeps compiled libraries from one process to the next.

Its files are executed, so one is used only if this user or root wrote it, nobody else can write to
it, and it ends with the digest of its own name and contents. Any other file counts as missing.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

#: Beyond this size, the libraries that have gone unused for longest are deleted.
MOST_BYTES = 2**30

_SEAL_BYTES = 64
#: The user may keep other files in the folder. Ours are libraries, or what a killed writer left.
_OURS = re.compile(r"\w+-\w+-[0-9a-f]{24}\.(so|zip)(\.\w+\.partial)?")


def folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("FUSEDOPT_CACHE") or f"{home}/fusedopt"))


class RejectedError(Exception):
    """A file is there, but may not be used."""


def read(name: str) -> bytes | None:
    """The library that `write` has stored under `name`, or None if there is no sound one."""
    try:
        return read_or_explain(name)
    except RejectedError:
        return None


def read_or_explain(name: str) -> bytes | None:
    """Like `read`, but gives None only if there is no such file."""
    path = folder() / name
    try:
        with open(path, "rb") as file:
            status, sealed = os.fstat(file.fileno()), file.read()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise RejectedError(f"{path} cannot be read: {error.strerror}") from None
    code, seal = sealed[:-_SEAL_BYTES], sealed[-_SEAL_BYTES:]
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) or status.st_uid not in (0, os.geteuid()):
        raise RejectedError(f"{path} is ignored, because another user can write to it")
    if seal != _seal(name, code):
        raise RejectedError(f"{path} is damaged")
    # A cache in an image may be read-only, and then nothing is ever deleted from it either.
    with contextlib.suppress(OSError):
        os.utime(path)
    return code


@contextlib.contextmanager
def writing(name: str) -> Iterator[None]:
    """Wait until no other process is making `name`. Raises `OSError` if the folder is unusable.

    The system releases the lock of a process that is killed.
    """
    folder().mkdir(0o700, parents=True, exist_ok=True)
    if folder().stat().st_mode & stat.S_IWOTH:
        raise PermissionError("every user can write to it")
    # Libraries share 256 locks, so that locks need never be deleted.
    (locks := folder() / "locks").mkdir(0o700, exist_ok=True)
    with filelock.FileLock(locks / hashlib.sha256(name.encode()).hexdigest()[:2], mode=0o600):
        yield


def write(name: str, code: bytes) -> None:
    """Call this within `writing`. Readers see the whole file or none of it."""
    descriptor, partial = tempfile.mkstemp(".partial", f"{name}.", folder())
    try:
        with open(descriptor, "wb") as file:
            file.write(code + _seal(name, code))
        os.replace(partial, folder() / name)
    finally:
        Path(partial).unlink(missing_ok=True)
    _shrink()


def _seal(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).hexdigest().encode()


def _shrink() -> None:
    """A process loads a copy of a library, so deleting the file harms none."""
    files = []
    for path in (path for path in folder().iterdir() if _OURS.fullmatch(path.name)):
        # Another process may be shrinking the folder too.
        with contextlib.suppress(FileNotFoundError):
            files.append((path.stat(), path))
    kept_bytes = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
        kept_bytes += status.st_size
        if kept_bytes > MOST_BYTES:
            path.unlink(missing_ok=True)
