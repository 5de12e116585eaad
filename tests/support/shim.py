"""Compiles CUDA libraries with g++ against tests/support/cuda_shim, and runs them on the CPU."""

import ctypes
import functools
import hashlib
import os
import re
import tempfile
from pathlib import Path

from fusedopt.backends.native import library, nvrtc
from fusedopt.backends.native.cuda import CudaBackend
from fusedopt.backends.native.finder import Compiler
from tests.support import compiling
from tests.support.environment import ROOT

SHIM = ROOT / "tests/support/cuda_shim"
_OWN_HEADERS = [SHIM / "device.h", SHIM / "cuda/half.cuh"]

#: All is sanitized if this process is: see test_sanitizers.py.
_SANITIZERS = []
if hasattr(ctypes.CDLL(None), "__asan_init"):
    _SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    # The compiler would run far more slowly under the sanitizer.
    os.environ.pop("LD_PRELOAD", None)

_FLAGS = [*compiling.FLAGS, "-shared", "-O1", "-Itests/support/cuda_shim", *_SANITIZERS]
_FLAGS += ["-ffp-contract=off", "-fno-strict-aliasing"]


class Controls(ctypes.Structure):
    """`Controls` of cuda_shim/driver.cpp."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            *("reversed", "error", "load_error", "driver_lag", "current_device"),
            *("launches", "context_changes"),
        )
    ]


class Kernel(ctypes.Structure):
    """`Kernel` of cuda_shim/device.h."""

    _fields_ = [
        ("thread", ctypes.c_void_p),
        ("parameters", ctypes.c_int),
        ("parameter_bytes", ctypes.c_int * 2),
    ]


@functools.cache
def threads():
    """What runs a kernel's threads. It is loaded so that every library finds its symbols."""
    path = compiling.gxx("threads.so", *_FLAGS, SHIM / "threads.cpp", headers=_OWN_HEADERS)
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)


@functools.cache
def driver():
    threads()
    return str(compiling.gxx("driver.so", *_FLAGS, SHIM / "driver.cpp", headers=_OWN_HEADERS))


def controls():
    return Controls.in_dll(ctypes.CDLL(driver()), "shim_controls")


def compiled(source):
    """The path of g++'s build of a CUDA library."""
    defining = library.headers()["cuda/common.cuh"] if "common.cuh" in source else source
    exports = [f"SHIM_EXPORT({name})" for name in re.findall(r"\bfusedopt_\w+", defining)]
    as_nvcc = ["-D__CUDACC__", "-include", "device.h", "-Wno-unknown-pragmas", "-Icsrc"]
    used = [ROOT / "csrc" / name for name in library.headers() if not name.startswith("cpu")]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "library.cpp")).write_text("\n".join([source, *exports]))
        arguments = [*_FLAGS, "-fvisibility=hidden", *as_nvcc, path]
        return compiling.gxx("kernels.so", *arguments, headers=[*_OWN_HEADERS, *used])


class ShimCompiler(Compiler):
    def __init__(self, architecture):
        own = hashlib.sha256(b"".join(path.read_bytes() for path in _OWN_HEADERS)).hexdigest()
        self.target = self.shipped_target = library.Target("cuda", "shim", (own, *_FLAGS))

    def describe(self):
        return "g++"

    def compile(self, source):
        return nvrtc.archive(code=bytes(compiled(source).resolve()))


def backend(device):
    return CudaBackend(device, ShimCompiler, driver())
