"""Describes a library, and names its file after everything that decides its machine code.

The build imports this file by its path, because there may be no torch yet. So it uses nothing but
Python's standard library.
"""

from __future__ import annotations

import functools
import hashlib
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

_PACKAGE = Path(__file__).resolve().parents[2]
#: The build puts the libraries that it has compiled here.
SHIPPED = _PACKAGE / "libraries"
#: A wheel has the headers inside the package, and a clone has them beside it.
SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"

#: The module and the libraries pass each other the structs in these headers.
_INTERFACE = ("generated/layout.h", "core/table.h", "cuda/launch.h")

#: These come after any flags of the user's, which therefore cannot make the arithmetic inexact.
_EXACT = ("-fno-fast-math", "-fno-unsafe-math-optimizations", "-ffp-contract=off")
_CPU_FLAGS = ("-std=c++17", "-O2", *_EXACT, "-fno-math-errno")
_CUDA_FLAGS = ("-std=c++17", "--fmad=false", "--prec-div=true", "--prec-sqrt=true", "--ftz=false")
#: csrc/host/cpu_engine.cpp tests the CPU for the same features.
INSTRUCTION_SETS = {
    "avx512": ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"),
    "avx2": ("-mavx2", "-mf16c"),
    "portable": (),
}


class Target(NamedTuple):
    """What a library is compiled for."""

    #: "cpu" or "cuda", which is also the folder of its headers.
    engine: str
    name: str
    flags: tuple[str, ...]


def cpu_target(instruction_set: str, machine: str = platform.machine()) -> Target:
    name = machine if instruction_set == "portable" else instruction_set
    return Target("cpu", name, (*_CPU_FLAGS, *INSTRUCTION_SETS[instruction_set]))


def cuda_target(architecture: int | None = None) -> Target:
    """With no architecture, this is nvcc's target, whose libraries have code for several."""
    return Target("cuda", f"sm_{architecture}" if architecture else "cuda", _CUDA_FLAGS)


@functools.cache
def headers() -> Mapping[str, str]:
    """The text of each header that a library may include, by its name in an `#include`.

    They are read once, and compilers are given these copies. So a library matches its file's name
    even if fusedopt is upgraded while a process runs.
    """
    paths = [path for folder in ("core", "cpu", "cuda") for path in SOURCES.glob(f"{folder}/*.*h")]
    paths.append(SOURCES / "generated/layout.h")
    return {str(path.relative_to(SOURCES)): path.read_text("utf-8") for path in sorted(paths)}


def interface_digest() -> str:
    return _digest(*(headers()[name] for name in _INTERFACE))


class Library(NamedTuple):
    """The kernels of one program, for some storage formats."""

    #: An identifier, which starts the name of the file.
    name: str
    #: The program's C++, from fusedopt.codegen.cpp.
    program: str
    #: Types of csrc/core/formats.h. A CUDA library has only one.
    formats: tuple[str, ...]

    def source(self, target: Target) -> str:
        if not self.formats:
            return self.program
        header = {"cpu": "cpu/library.h", "cuda": "cuda/library.cuh"}[target.engine]
        formats = f"namespace fusedopt {{\nusing Formats = List<{', '.join(self.formats)}>;\n}}"
        return f'#include "{header}"\n\n{formats}\n\n{self.program}'

    def file_name(self, target: Target) -> str:
        key = _digest(self.source(target), _digest_of_headers(target.engine), *target.flags)
        return f"{self.name}-{target.name}-{key}.{'so' if target.engine == 'cpu' else 'zip'}"


#: The CUDA kernels that belong to no program.
COMMON_KERNELS = Library("common", '#include "cuda/common.cuh"\n', ())


@functools.cache
def _digest_of_headers(engine: str) -> str:
    used = (item for item in headers().items() if item[0].startswith(("core", "generated", engine)))
    return _digest(*(part for item in used for part in item))


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:24]
