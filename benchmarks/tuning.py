"""Times the GPU engines with other values of their tuning constants.

python -m benchmarks.tuning build 90    # for this architecture; needs no GPU
python -m benchmarks.tuning time
"""

from __future__ import annotations

import argparse
import importlib.util
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import pybind11
import torch
from torch import Tensor

from benchmarks import report, results
from benchmarks.cases import Case
from benchmarks.contender import Builder, Contender
from benchmarks.measure import measure
from benchmarks.peers import ours
from fusedopt.backends import selection
from fusedopt.backends.native import CudaBackend
from fusedopt.codegen.cpp import headers
from fusedopt.lang.tracer import trace
from fusedopt.optim import COMPILED_RULES

ROOT = Path(__file__).resolve().parents[1]
BUILDS = ROOT / "build/tuning"

#: Of csrc/cuda/tuning.cuh, one at a time.
CUDA_VARIANTS = [
    *(("kLeastBlocksPerMultiprocessor", blocks) for blocks in (3, 5, 6)),
    *(("kSliceElements", elements) for elements in (1024, 4096, 8192)),
    *(("kLeastSlabBlocksPerMultiprocessor", blocks) for blocks in (4, 5)),
    *(("kPacksOfOneInput", packs) for packs in (2, 8)),
    *(("kSliceOfCodes", elements) for elements in (2048, 4096)),
    ("kPacksOfCodes", 1),
]
#: Of fusedopt/backends/triton/launcher.py.
TRITON_VARIANTS = [("_SWEEP_THREADS", 128), ("_SLICE_ELEMENTS", 1024), ("_SLICE_ELEMENTS", 8192)]

CASES = [Case("AdamW", "gpt2", condition) for condition in ("fp32", "mixed", "stochastic", "8bit")]
CASES += [Case("AdamW", "resnet50"), *(Case(name, "gpt2") for name in ("Lamb", "Adan", "LARS"))]
CASES += [Case("AdamW", "lora"), Case("Adafactor", "resnet50")]
# The others would take ten times as long to compile.
_RULE_NAMES = ("grad_statistics", "adam", "lamb", "adan", "lars", "adafactor")
_PROGRAMS = {
    rule: dict.fromkeys(map(trace, rule.variants()), True)
    for rule in COMPILED_RULES
    if rule.name in _RULE_NAMES
}


def build_cuda_variant(architecture: str, constant: str, value: int) -> None:
    tree = BUILDS / f"{constant}{value}"
    shutil.rmtree(tree, ignore_errors=True)
    for folder in ("csrc", "cmake"):
        shutil.copytree(ROOT / folder, tree / folder)
    shutil.copy(ROOT / "CMakeLists.txt", tree)
    header = tree / "csrc/cuda/tuning.cuh"
    text, count = re.subn(rf"(?<= {constant} = )\d+", str(value), header.read_text())
    assert count, constant
    header.write_text(text)
    for name, source in headers(_PROGRAMS).items():
        (tree / "csrc/generated" / name).write_text(source)
    settings = dict(
        CMAKE_BUILD_TYPE="Release",
        CMAKE_CUDA_ARCHITECTURES=f"{architecture}-real",
        FUSEDOPT_CUDA="ON",
        Python_EXECUTABLE=sys.executable,
        pybind11_DIR=pybind11.get_cmake_dir(),
    )
    configure = ["cmake", "-G", "Ninja", *(f"-D{name}={v}" for name, v in settings.items()), "."]
    for command in (configure, ["ninja", "_cuda"]):
        subprocess.run(command, cwd=tree, check=True)


def load_cuda_variant(constant: str, value: int) -> ModuleType:
    paths = list((BUILDS / f"{constant}{value}").glob("_cuda*.so"))
    if not paths:
        sys.exit(f"{constant} = {value} is not built: python -m benchmarks.tuning build --help")
    spec = importlib.util.spec_from_file_location(f"{constant}{value}._cuda", paths[0])
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def triton_with(constant: str, value: int, case: Case, params: list[Tensor]) -> Contender:
    contender = ours(case, "triton")(params)
    setting = patch(f"fusedopt.backends.triton.launcher.{constant}", value)
    return contender._replace(step=setting(contender.step))


def build(architecture: str) -> None:
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda variant: build_cuda_variant(architecture, *variant), CUDA_VARIANTS))


def time(out: Path) -> None:
    modules = {f"cuda, {c} = {v}": load_cuda_variant(c, v) for c, v in CUDA_VARIANTS}
    selection.LOADERS.update({name: partial(CudaBackend, m) for name, m in modules.items()})
    if not torch.cuda.is_available():
        sys.exit(f"Loaded {len(modules)} variants, but there is no GPU to time them on.")

    device = torch.device("cuda")
    run = results.new_run(device)
    for case in CASES:
        builders: dict[str, Builder] = {n: ours(case, n) for n in ("cuda", *modules, "triton")}
        for constant, value in TRITON_VARIANTS:
            builders[f"triton, {constant} = {value}"] = partial(triton_with, constant, value, case)
        run.rows.extend(measure(case, device, builders.items(), rounds=9))
        report.write(run, out / "tuning")
    print(report.HEADER, *map(report.table_line, run.rows), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    builder = commands.add_parser("build", help="compile the CUDA variants")
    builder.add_argument("architecture", help="of the GPU, such as 90")
    builder.set_defaults(run=build)
    timer = commands.add_parser("time", help="time all variants")
    timer.add_argument("--out", type=Path, default=Path("build/benchmark"), help="a folder")
    timer.set_defaults(run=time)
    options = vars(parser.parse_args())
    options.pop("run")(**options)


if __name__ == "__main__":
    main()
