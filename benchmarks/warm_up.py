"""Fills the caches of compiled kernels on several cores: python -m benchmarks.warm_up

The benchmark runs one case at a time, and on a GPU it would spend most of its time compiling.
"""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import os
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks import shrinking
from benchmarks.cases import LARGE, TRAINING, Case, chosen_by
from benchmarks.contender import Failures, Step
from benchmarks.peers import contenders

# A process holds GPT-2's parameters, gradients and state, and a CUDA context.
_GPU_BYTES_A_WORKER = 6 * 2**30


def step_compiled_contenders(cases: list[Case]) -> None:
    """A contender that fails here fails in the benchmark too, which then reports it."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    failures = Failures(device, baseline="fusedopt")
    for case in cases:
        for name, build in contenders(case, device):
            if name.startswith("fusedopt") or "compiled" in name:
                with failures.noted(name):
                    _step_twice(build(case.grouped(case.parameters(device))).step)
                    print(f"Compiled {name} for {case.name}.", flush=True)
                gc.collect()
                torch.cuda.empty_cache()


def _step_twice(step: Step) -> None:
    """The second step may need other kernels than the first, which creates the state."""
    step()
    step()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.warm_up", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="of cases")
    shrinking.add_option(parser)
    arguments = parser.parse_args()
    # Cases that share kernels go to one process, so that each kernel is compiled once.
    alike = defaultdict(list)
    for case in chosen_by(arguments.patterns):
        # The large models need no kernel that GPT-2 does not.
        if case.numel <= LARGE and case.condition not in TRAINING:
            alike[case.optimizer, case.condition].append(case)
    workers = os.cpu_count() or 1
    if torch.cuda.is_available():
        # The GPU check runs its tests at the same time, and some of them are large.
        spare_bytes = torch.cuda.mem_get_info()[0] // 3
        workers = max(1, min(workers, spare_bytes // _GPU_BYTES_A_WORKER))
    prepare = shrinking.shrink_models if arguments.shrunk else None
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), prepare) as pool:
        futures = [pool.submit(step_compiled_contenders, cases) for cases in alike.values()]
    for future in futures:
        future.result()


if __name__ == "__main__":
    main()
