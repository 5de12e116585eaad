"""The CPU back end, and the machine's C++ compiler that makes its libraries."""

from __future__ import annotations

import ctypes
import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fusedopt.backends.native.backend import NativeBackend
from fusedopt.backends.native.finder import CompileError, Compiler, Finder, Loaded, UnfitError
from fusedopt.backends.native.library import Target, cpu_target, headers
from fusedopt.backends.native.module import import_native
from fusedopt.plan.backend import UnavailableError
from fusedopt.plan.workspace import StepContext

_MFD_CLOEXEC = 1


class CppCompiler(Compiler):
    """The compiler that CXX names, or else the first usual one in PATH."""

    def __init__(self, target: Target) -> None:
        self.target = self.shipped_target = target

    def describe(self) -> str:
        return shlex.join(self.command())

    def command(self) -> list[str]:
        program, *options = shlex.split(os.environ.get("CXX", "")) or [""]
        names = [program] if program else ["c++", "g++", "clang++"]
        if found := next(filter(None, map(shutil.which, names)), None):
            return [os.path.abspath(found), *options]
        raise CompileError(
            f"CXX names {program!r}, which was not found" if program else "there is no C++ compiler"
        )

    def compile(self, source: str) -> bytes:
        linking = ["-shared", "-fPIC", "-fvisibility=hidden"]
        return compile_in_folder([*self.command(), *self.target.flags, *linking], source, headers())


def compile_in_folder(command: list[str], source: str, included: Mapping[str, str]) -> bytes:
    """No name of the user's reaches the command, because the files always have the same names."""
    try:
        with tempfile.TemporaryDirectory(prefix="fusedopt-") as folder:
            for name, text in {**included, "library.cpp": source}.items():
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_text(text, "utf-8")
            command = [*command, "-I.", "library.cpp", "-o", "library"]
            # In a session of its own, it survives a signal to the job, which the script may handle.
            result = subprocess.run(
                command, cwd=folder, input=b"", capture_output=True, start_new_session=True
            )
            if result.returncode == 0:
                return Path(folder, "library").read_bytes()
    except OSError as error:
        raise CompileError(
            f"{command[0]} could not be run in a temporary folder: {error}"
        ) from None
    said = result.stderr.decode(errors="replace").strip()[-1500:]
    raise CompileError(f"{command[0]} ended with status {result.returncode}: {said}")


def _load(code: bytes) -> Loaded:
    """This loads a copy in memory, which nobody can change, and which no `noexec` mount forbids."""
    descriptor = ctypes.CDLL(None).memfd_create(b"fusedopt", _MFD_CLOEXEC)
    try:
        # Never close it: dlopen goes by the path, so a reused number would give the old library.
        with open(descriptor, "wb", closefd=False) as file:
            file.write(code)
        library = ctypes.CDLL(f"/proc/self/fd/{descriptor}")
    except (OSError, ValueError) as error:
        raise UnfitError(str(error)) from None
    return functools.cache(lambda name: ctypes.cast(library[name], ctypes.c_void_p).value or 0)


class CpuBackend(NativeBackend):
    name = "cpu"

    def __init__(self, instruction_set: str | None = None) -> None:
        module = import_native()
        known = module.instruction_sets()
        self._instruction_set = instruction_set or known[0]
        if self._instruction_set not in known:
            raise UnavailableError(
                f"FUSEDOPT_CPU_ISA is {instruction_set!r}, but this CPU runs {', '.join(known)}"
            )
        finder = Finder(CppCompiler(cpu_target(self._instruction_set)), _load)
        super().__init__(torch.device("cpu"), module.cpu_engine(), finder)

    def run(self, launches: Any, device: torch.device, step: StepContext) -> None:
        launches.run(*step.addresses(device), torch.get_num_threads(), step.assignments)

    def describe(self) -> str:
        return f"{self._instruction_set}, {torch.get_num_threads()} threads"


def chosen_instruction_set() -> str:
    return os.environ.get("FUSEDOPT_CPU_ISA", "").strip().lower()


def load_cpu(device: torch.device) -> CpuBackend:
    if device.type != "cpu":
        raise UnavailableError("it takes CPU tensors only")
    return CpuBackend(chosen_instruction_set())
