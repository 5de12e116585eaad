"""Builds the stand-ins for CUDA's two libraries."""

import importlib.metadata
import re
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from tests.support import compiling

HERE = Path(__file__).parent

#: torch's libraries ask for the runtime by this name, and for its symbols by this version.
SONAME = "libcudart.so.13"


def _toolkit():
    """The folder in which pip has put the CUDA libraries that torch uses, and their headers."""
    return Path(importlib.metadata.distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13"))


def _missing_calls():
    """C source in which each call of CUDA fails with its own name, unless runtime/ defines it."""
    symbols = ["nm", "--dynamic", "--defined-only", _toolkit() / "lib" / SONAME]
    calls = {
        "runtime": re.findall(r" T (\w+)", subprocess.check_output(symbols, text=True)),
        "driver": re.findall(r"\bcu[A-Z]\w+", (_toolkit() / "include/cuda.h").read_text()),
    }
    lines = [f"int gpusim_missing_{library}_call(const char*);" for library in calls]
    lines += [
        f'__attribute__((weak)) int {name}() {{ return gpusim_missing_{library}_call("{name}"); }}'
        for library, names in calls.items()
        for name in sorted(set(names))
    ]
    return "\n".join(lines)


def runtime():
    """The stand-in for libcudart. It also has the driver's calls."""
    includes = ["-isystem", str(_toolkit() / "include"), "-isystem", sysconfig.get_path("include")]
    units = dict.fromkeys(sorted(HERE.glob("runtime/*.cpp")), ("-O1", *includes))
    objects = compiling.objects(units, list(HERE.glob("runtime/*.h")))
    with tempfile.TemporaryDirectory() as folder:
        missing, versions = Path(folder, "missing.c"), Path(folder, "versions")
        missing.write_text(_missing_calls())
        versions.write_text(f"{SONAME} {{ global: cuda*; __cuda*; }};")
        linking = ["-shared", f"-Wl,-Bsymbolic,-soname,{SONAME}"]
        linking += ["-Xlinker", "--version-script", "-Xlinker", versions]
        return compiling.gxx(SONAME, *linking, *objects, "-fPIC", "-x", "c", missing)


def driver(runtime):
    """The stand-in for libcuda. It is empty, so a search for a symbol goes on in the runtime."""
    linking = ["-shared", "-Wl,--no-as-needed,-soname,libcuda.so.1"]
    return compiling.gxx("libcuda.so.1", *linking, runtime)
