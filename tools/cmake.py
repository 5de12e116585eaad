"""Builds with the project's CMake files, apart from what pip has installed."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import pybind11

#: A virtual environment need not be activated, so its cmake and ninja may not be in PATH.
PATH = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])


def build(source: Path, folder: Path, target: str, architectures: str = "") -> None:
    """Build `target` in `folder`. `architectures` is a TORCH_CUDA_ARCH_LIST, or "" for no nvcc."""
    settings = dict(
        CMAKE_BUILD_TYPE="Release",
        FUSEDOPT_CUDA="AUTO" if architectures else "OFF",
        Python_EXECUTABLE=sys.executable,
        pybind11_DIR=pybind11.get_cmake_dir(),
    )
    configure = ["cmake", "--fresh", "-GNinja", f"-S{source}", f"-B{folder}"]
    _run([*configure, *(f"-D{name}={value}" for name, value in settings.items())], architectures)
    _run(["ninja", f"-C{folder}", target], architectures)


def install(folder: Path, package: Path) -> None:
    _run(["cmake", "--install", str(folder), "--prefix", str(package)])


def _run(command: Sequence[str], architectures: str = "") -> None:
    environment = {name: value for name, value in os.environ.items() if name != "CUDAARCHS"}
    environment |= {"PATH": PATH, "TORCH_CUDA_ARCH_LIST": architectures}
    subprocess.run(command, env=environment, check=True)
