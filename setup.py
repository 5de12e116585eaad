"""Builds the native modules with CMake and Ninja. The metadata is in pyproject.toml.

Environment: FUSEDOPT_CUDA (ON, OFF or AUTO), CUDAARCHS, and CMAKE_ARGS for anything else.
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


def find_tool(name: str) -> str:
    # Beside the interpreter too: a virtual environment need not be activated.
    path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    if (tool := shutil.which(name, path=path)) is None:
        raise SystemExit(f"building fusedopt needs {name}: pip install {name}")
    return tool


class CMakeBuild(build_ext):
    """Builds every module in one CMake run. Whether there is a CUDA module is up to CMake."""

    def build_extensions(self) -> None:
        cmake, build = find_tool("cmake"), Path(self.build_temp).resolve()
        package = Path(self.build_lib).resolve() / "fusedopt"
        # --fresh: under pip's build isolation, the tools that a cache names are gone next time.
        configure = [
            *(cmake, "--fresh", "-G", "Ninja", "-S", str(ROOT), "-B", str(build)),
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_MAKE_PROGRAM={find_tool('ninja')}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DFUSEDOPT_CUDA={os.environ.get('FUSEDOPT_CUDA', 'AUTO').upper()}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        subprocess.run(configure, check=True)
        subprocess.run([cmake, "--build", str(build)], check=True)
        # A module left by an earlier build must not pass for part of this one.
        for extension in self.extensions:
            for directory in (package.parent, *[ROOT] * self.editable_mode):
                (directory / self.get_ext_filename(extension.name)).unlink(missing_ok=True)
        subprocess.run([cmake, "--install", str(build), "--prefix", str(package)], check=True)


setup(
    ext_modules=[
        Extension("fusedopt._snapshot", []),
        Extension("fusedopt._cpu", []),
        Extension("fusedopt._cuda", [], optional=True),
    ],
    cmdclass={"build_ext": CMakeBuild},
)
