"""Times the GPU engines with other values of their tuning constants.

python -m benchmarks.tuning build 9.0   # for this architecture; needs no GPU
python -m benchmarks.tuning time
"""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks import report, results, shrinking
from benchmarks.cases import Case
from benchmarks.contender import Builder, Contender
from benchmarks.measure import measure
from benchmarks.peers import ours
from fusedopt.backends import selection
from fusedopt.backends.native import choice, finder
from fusedopt.backends.native.cuda import CudaBackend
from fusedopt.backends.native.library import COMMON_KERNELS, Library, headers
from fusedopt.backends.native.nvrtc import Nvrtc
from fusedopt.backends.tables.layout import kernel_format
from fusedopt.lang.gradients import GradStatistics
from fusedopt.lang.tracer import trace

_MIXED, _EIGHT_BIT = Case("AdamW", "gpt2", "mixed"), Case("AdamW", "gpt2", "8bit")
_SLABS = Case("Adafactor", "resnet50")
_SWEEPS = [Case("AdamW", "gpt2"), _MIXED, Case("AdamW", "gpt2", "stochastic"), _EIGHT_BIT]
_SWEEPS += [Case("AdamW", "resnet50"), Case("AdamW", "lora")]
_SWEEPS += [Case(name, "gpt2") for name in ("Lamb", "Adan", "LARS")]
CASES = [*_SWEEPS, _SLABS]

#: Constants of csrc/cuda/tuning.cuh, one at a time, each with the cases on which it bears.
COMPILED_VARIANTS = [
    *(("kLeastBlocksPerMultiprocessor", blocks, _SWEEPS) for blocks in (3, 5, 6)),
    *(("kLeastSlabBlocksPerMultiprocessor", blocks, [_SLABS]) for blocks in (4, 5)),
    *(("kPacksOfOneInput", packs, [_MIXED]) for packs in (2, 8)),
    ("kPacksOfCodes", 1, [_EIGHT_BIT]),
]
#: Constants that the launchers read, each with its back end and its module in fusedopt.backends.
LAUNCH_VARIANTS = [
    *(("cuda", "native.backend.SLICE_ELEMENTS", elements) for elements in (1024, 4096, 8192)),
    *(("cuda", "native.backend.SLICE_OF_CODES", elements) for elements in (2048, 4096)),
    ("triton", "triton.launcher._ELEMENTWISE_THREADS", 128),
    *(("triton", "triton.launcher._SLICE_ELEMENTS", elements) for elements in (1024, 8192)),
]


class Tuned(Nvrtc):
    """Compiles with another value of one constant."""

    def __init__(self, constant: str, value: int, architecture: int) -> None:
        super().__init__(architecture)
        # The flag has no effect, but gives these libraries names of their own in the cache.
        flags = (*self.target.flags, f"-DTUNED_{constant}={value}")
        self.target = self.shipped_target = self.target._replace(flags=flags)
        header = headers()["cuda/tuning.cuh"]
        self._tuning, count = re.subn(rf"(?<= {constant} = )\d+", str(value), header)
        assert count == 1, constant

    def included(self) -> Mapping[str, str]:
        return {**headers(), "cuda/tuning.cuh": self._tuning}


def libraries_of(case: Case) -> list[Library]:
    """Those that a large step of `case` compiles. A small step on the reference shows which."""
    params = [torch.ones(shape, dtype=case.dtype(torch.device("cuda"))) for shape in (64, (64, 64))]
    for param in params:
        param.grad = param.clone()
    contender = ours(case, "reference")(params)
    contender.step()
    found = [COMMON_KERNELS]
    for batch in contender.optimizer.step_plan.batches:
        for program in [batch.key.program, *[trace(GradStatistics())] * bool(batch.statistics)]:
            own = choice.as_seen_by(program, kernel_format(batch.key.format))
            found.append(choice.Libraries(program, own, "cuda").specialised)
    return found


def build(architecture: str) -> None:
    """Fill the cache on all cores, since `time` would compile one library after another."""

    def build_one(constant: str, value: int, library: Library) -> None:
        compiler = Tuned(constant, value, int(architecture.replace(".", "")))
        finder.compiled(library, compiler, lambda error: sys.exit(str(error)))
        print(f"Built {library.name} with {constant} = {value}.", flush=True)

    needed = {case: libraries_of(case) for case in CASES}
    jobs = {
        (constant, value, library): None
        for constant, value, cases in COMPILED_VARIANTS
        for case in cases
        for library in needed[case]
    }
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lambda job: build_one(*job), jobs))


def launched_with(
    backend: str, constant: str, value: int, case: Case, params: list[Tensor]
) -> Contender:
    contender = ours(case, backend)(params)
    return contender._replace(step=patch(f"fusedopt.backends.{constant}", value)(contender.step))


def builders_for(case: Case) -> dict[str, Builder]:
    builders: dict[str, Builder] = {name: ours(case, name) for name in ("cuda", "triton")}
    for constant, value, cases in COMPILED_VARIANTS:
        if case in cases:
            name, compiler = f"cuda, {constant} = {value}", partial(Tuned, constant, value)
            selection.LOADERS[name] = partial(CudaBackend, compiler_for=compiler)
            builders[name] = ours(case, name)
    for backend, constant, value in LAUNCH_VARIANTS:
        name = f"{backend}, {constant.rpartition('.')[2]} = {value}"
        builders[name] = partial(launched_with, backend, constant, value, case)
    return builders


def time(out: Path, rounds: int, shrunk: bool) -> None:
    if not torch.cuda.is_available():
        sys.exit("There is no GPU to time the variants on.")

    device = torch.device("cuda")
    if shrunk:
        shrinking.shrink_models()
    run = results.new_run(device, is_shrunk=shrunk)
    for case in CASES:
        run.rows.extend(measure(case, device, builders_for(case).items(), rounds))
        report.write(run, out / "tuning")
        print(f"{case.name} ended", flush=True)
    print(report.HEADER, *map(report.table_line, run.rows), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    builder = commands.add_parser("build", help="compile the CUDA variants")
    builder.add_argument("architecture", help="of the GPU, such as 9.0")
    builder.set_defaults(run=build)
    timer = commands.add_parser("time", help="time all variants")
    timer.add_argument("--out", type=Path, default=Path("build/benchmark"), help="a folder")
    timer.add_argument("--rounds", type=int, default=9)
    shrinking.add_option(timer)
    timer.set_defaults(run=time)
    options = vars(parser.parse_args())
    options.pop("run")(**options)


if __name__ == "__main__":
    main()
