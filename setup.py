"""Builds the native module and the shipped libraries with CMake and Ninja.

The metadata is in pyproject.toml, and docs/installation.md lists the environment variables.
"""

import contextlib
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
READ_BY_CMAKE = (
    "CXX",
    "CXXFLAGS",
    "CUDACXX",
    "CUDA_HOME",
    "CUDA_PATH",
    "CUDAARCHS",
    "TORCH_CUDA_ARCH_LIST",
)


def find_tool(name: str) -> str:
    # Beside the interpreter too: a virtual environment need not be activated.
    path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    if (tool := shutil.which(name, path=path)) is None:
        raise SystemExit(f"building fusedopt needs {name}: pip install {name}")
    return tool


def setting(name: str, *choices: str) -> str:
    """The first choice is the default."""
    value = os.environ.get(name, "").upper() or choices[0]
    value = {"1": "ON", "0": "OFF"}.get(value, value)
    if value not in choices:
        raise SystemExit(f"{name} must be one of {', '.join(choices)}, not {os.environ[name]!r}")
    return value


def max_jobs() -> str | None:
    jobs = os.environ.get("MAX_JOBS")
    if jobs and not (jobs.isdigit() and int(jobs) > 0):
        raise SystemExit(f"MAX_JOBS must be a number above 0, not {jobs!r}")
    return jobs or None


def require_compiler() -> None:
    named = shlex.split(os.environ.get("CXX", ""))[:1]
    if not any(map(shutil.which, named or ("c++", "g++", "clang++"))):
        raise SystemExit(
            f"fusedopt found no C++ compiler{' at CXX' * bool(named)}. Install one with OpenMP "
            "(such as g++), or set FUSEDOPT_NATIVE=OFF to install the Triton and reference back "
            "ends alone."
        )


def warn_of_no_kernels() -> None:
    """pip hides a build's output unless it is given -v, so this also goes to the terminal."""
    notice = (
        "fusedopt is built without its CPU and CUDA back ends, so GPUs will use Triton 3.6 or "
        "newer. With torch 2.6 to 2.9, Triton is too old, and a GPU runs the SLOW reference, as a "
        "CPU does. `python -m fusedopt info` shows what will run."
    )
    print(notice, file=sys.stderr)
    with contextlib.suppress(OSError), open("/dev/tty", "w") as terminal:
        print(f"\n{notice}", file=terminal)


class CMakeBuild(build_ext):
    """Builds everything in one CMake run. Whether there are CUDA libraries is up to CMake."""

    def build_extensions(self) -> None:
        require_compiler()
        jobs = max_jobs()
        cmake, build = find_tool("cmake"), ROOT / "build" / "cmake"
        package = Path(self.build_lib).resolve() / "fusedopt"
        configure = [
            *(cmake, "-G", "Ninja", "-S", str(ROOT), "-B", str(build)),
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_MAKE_PROGRAM={find_tool('ninja')}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DFUSEDOPT_CUDA={setting('FUSEDOPT_CUDA', 'AUTO', 'ON', 'OFF')}",
            f"-DFUSEDOPT_RULES={RULES}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        # Objects are reused only if nothing else has changed. Under pip's build isolation, the
        # tools that CMake remembers are gone next time.
        stamp = build / "configured-with"
        key = repr(
            [configure, [os.environ.get(name) for name in READ_BY_CMAKE], shutil.which("nvcc")]
        )
        if not stamp.exists() or stamp.read_text() != key:
            shutil.rmtree(build, ignore_errors=True)
        subprocess.run(configure, check=True)
        stamp.write_text(key)
        subprocess.run([cmake, "--build", str(build), *(["-j", jobs] if jobs else [])], check=True)
        install = [cmake, "--install", str(build), "--prefix"]
        # Libraries left by an earlier build must not pass for part of this one.
        for folder in (package, *[ROOT / "fusedopt"] * self.editable_mode):
            for name in ("libraries", "csrc"):
                shutil.rmtree(folder / name, ignore_errors=True)
            subprocess.run([*install, str(folder)], check=True)
        # An editable installation reads the headers where they are.
        if not self.editable_mode:
            subprocess.run([*install, str(package), "--component", "headers"], check=True)


RULES = os.environ.get("FUSEDOPT_RULES") or "core"
IS_NATIVE = setting("FUSEDOPT_NATIVE", "ON", "OFF") == "ON"
if not IS_NATIVE and {"bdist_wheel", "editable_wheel"}.intersection(sys.argv):
    warn_of_no_kernels()
setup(
    ext_modules=[Extension("fusedopt._native", [])] * IS_NATIVE,
    cmdclass={"build_ext": CMakeBuild},
    # Only the core's C++ is in the repository. Any other rule has to be traced, which takes torch.
    setup_requires=[] if RULES.lower() == "core" else ["torch>=2.6", "wrapt>=1.15"],
)
