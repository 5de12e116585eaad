"""`python -m fusedopt build`: compiles kernels into the cache, for images and clusters."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

import torch

from fusedopt.backends.native import cache, finder
from fusedopt.backends.native.cpu import CppCompiler, chosen_instruction_set
from fusedopt.backends.native.library import INSTRUCTION_SETS, Library, cpu_target
from fusedopt.backends.native.module import import_native
from fusedopt.backends.native.nvrtc import OLDEST_ARCHITECTURE, Nvrtc
from fusedopt.cli import programs
from fusedopt.plan.backend import UnavailableError


def run(names: Sequence[str], device: str | None) -> None:
    try:
        wanted = programs.named(names)
        compilers = [*_cpu_compilers(device), *_cuda_compilers(device)]
        jobs = [
            (library, compiler)
            for compiler in compilers
            for library in programs.libraries(wanted, compiler.target.engine)
        ]
        missing = [job for job in jobs if not _is_there(*job)]
        with ThreadPoolExecutor(_workers()) as pool:
            list(pool.map(lambda job: finder.compiled(job[0], job[1], _stop), missing))
    except (ValueError, UnavailableError) as error:
        sys.exit(f"fusedopt: {error}")
    targets = " and ".join(compiler.target.name for compiler in compilers)
    print(f"Compiled {len(missing)} of {len(jobs)} libraries for {targets}; the others were there.")


def _is_there(library: Library, compiler: finder.Compiler) -> bool:
    # What nvcc has shipped may be for other GPUs.
    if compiler.target != compiler.shipped_target:
        return cache.read(library.file_name(compiler.target)) is not None
    return finder.origin(library, compiler) is not None


def _stop(error: OSError) -> NoReturn:
    raise UnavailableError(
        f"cannot write to {cache.folder()} ({error.strerror or error}); set FUSEDOPT_CACHE to a "
        "folder of your own"
    )


def _workers() -> int:
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    if not (jobs.isdigit() and int(jobs) > 0):
        raise ValueError(f"MAX_JOBS must be a number above 0, not {jobs!r}")
    return int(jobs)


def _cpu_compilers(device: str | None) -> list[finder.Compiler]:
    """An image may run on another x86 processor than it was built on, so it gets both kinds."""
    if device == "cuda":
        return []
    widest = import_native().instruction_sets()[0]
    chosen = ["portable"] if widest == "portable" else ["avx2", "avx512"]
    if forced := chosen_instruction_set():
        if forced not in INSTRUCTION_SETS:
            raise ValueError(f"FUSEDOPT_CPU_ISA must be one of {', '.join(INSTRUCTION_SETS)}")
        chosen = [forced]
    return [CppCompiler(cpu_target(each)) for each in chosen]


def _cuda_compilers(device: str | None) -> list[finder.Compiler]:
    if device == "cpu" or (device is None and not torch.version.cuda):
        return []
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace("native", "")
    architectures = set()
    for entry in re.findall(r"[^\s;,]+", listed):
        if not (match := re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)):
            raise ValueError(f"TORCH_CUDA_ARCH_LIST has {entry!r}; write numbers, as in '8.0;9.0'")
        if (number := int(match[1] + match[2])) >= OLDEST_ARCHITECTURE:
            architectures.add(number)
        else:
            print(f"Leaving out sm_{number}, which is too old for the CUDA kernels.")
    if not architectures:
        visible = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
        architectures = {10 * major + minor for major, minor in visible}
    if not architectures:
        advice = "no GPU is visible, so name the GPUs in TORCH_CUDA_ARCH_LIST, such as '8.0;9.0'"
        if device == "cuda":
            raise ValueError(advice)
        print(f"Leaving out the CUDA kernels: {advice}.")
    return [Nvrtc(each) for each in sorted(architectures)]
