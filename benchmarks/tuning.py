"""Times the GPU engines with other values of their tuning constants: python -m benchmarks.tuning"""

from __future__ import annotations

import argparse
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks import report
from benchmarks.cases import Case
from benchmarks.measure import measure
from benchmarks.peers import Builder, Contender, ours
from fusedopt.backends import selection
from fusedopt.backends.native import CudaBackend
from fusedopt.codegen.cpp import headers
from fusedopt.optim import COMPILED_RULES

ROOT = Path(__file__).resolve().parents[1]

#: For kLeastBlocksPerMultiprocessor in csrc/cuda/tuning.cuh.
CUDA_BLOCKS = (3, 5, 6, 8)
#: For _SWEEP_THREADS in fusedopt/backends/triton/launcher.py.
TRITON_THREADS = (128, 256, 512)

CASES = [Case(name, "gpt2") for name in ("AdamW", "Lamb", "Adan", "LARS")]
CASES += [Case("AdamW", "gpt2", "mixed"), Case("AdamW", "resnet50")]


def build_cuda_variant(architecture: str, blocks: int) -> ModuleType:
    with tempfile.TemporaryDirectory() as directory:
        tree = Path(directory, "tree")
        shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns(".*", "build", "*.so"))
        header = tree / "csrc/cuda/tuning.cuh"
        constant = r"(?<=kLeastBlocksPerMultiprocessor = )\d+"
        text, count = re.subn(constant, str(blocks), header.read_text())
        assert count == 1
        header.write_text(text)
        # Only the rules that are timed, which takes a tenth of the time.
        timed = {"survey", "adam", "lamb", "adan", "lars"}
        for name, source in headers(
            [rule for rule in COMPILED_RULES if rule.name in timed]
        ).items():
            (tree / "csrc/generated" / name).write_text(source)
        environment = {**os.environ, "FUSEDOPT_CUDA": "ON", "CUDAARCHS": f"{architecture}-real"}
        command = [sys.executable, "setup.py", "build_ext", "--inplace"]
        subprocess.run(command, cwd=tree, env=environment, check=True, stdout=subprocess.DEVNULL)
        (path,) = tree.glob("fusedopt/_cuda*.so")
        spec = importlib.util.spec_from_file_location(f"blocks{blocks}._cuda", path)
        assert spec is not None
        assert spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


def triton_with(threads: int, case: Case, params: list[Tensor]) -> Contender:
    contender = ours(case, "triton")(params)
    setting = patch("fusedopt.backends.triton.launcher._SWEEP_THREADS", threads)
    return contender._replace(step=setting(contender.step))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning")
    parser.add_argument("architecture", help="of this GPU, such as 90")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"), help="a folder")
    arguments = parser.parse_args()
    with ThreadPoolExecutor() as pool:
        modules = pool.map(partial(build_cuda_variant, arguments.architecture), CUDA_BLOCKS)
    variants = [f"cuda, {blocks} blocks" for blocks in CUDA_BLOCKS]
    for name, module in zip(variants, modules, strict=True):
        selection.LOADERS[name] = partial(CudaBackend, module)
    if not torch.cuda.is_available():
        sys.exit(f"Built and loaded {len(variants)} variants, but there is no GPU to time them on.")

    device, rows = torch.device("cuda"), []
    for case in CASES:
        builders: dict[str, Builder] = {name: ours(case, name) for name in ("cuda", *variants)}
        builders |= {f"triton, {n} threads": partial(triton_with, n, case) for n in TRITON_THREADS}
        rows += measure(case, device, builders.items(), rounds=30)
        report.write(rows, report.machine(device), arguments.out / "tuning")
    print(report.HEADER, *map(report.table_line, rows), sep="\n")


if __name__ == "__main__":
    main()
