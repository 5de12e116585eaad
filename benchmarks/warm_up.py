"""Fills the caches of Triton and torch.compile on several cores: python -m benchmarks.warm_up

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

from benchmarks.cases import LARGE, TRAINING, Case, chosen_by
from benchmarks.peers import contenders

# A process holds GPT-2's parameters, gradients and state, and a CUDA context.
_GPU_BYTES_A_WORKER = 6 * 2**30


def step_compiled_contenders(cases: list[Case]) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for case in cases:
        for name, build in contenders(case, device):
            if "triton" in name or "compiled" in name:
                step = build(case.grouped(case.parameters(device))).step
                step()
                step()
                del step
                gc.collect()
                torch.cuda.empty_cache()
                print(case.name, name, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.warm_up", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="of cases")
    # Cases that share kernels go to one process, so that each kernel is compiled once.
    alike = defaultdict(list)
    for case in chosen_by(parser.parse_args().patterns):
        # The large models need no kernel that GPT-2 does not.
        if case.numel <= LARGE and case.condition not in TRAINING:
            alike[case.optimizer, case.condition].append(case)
    workers = os.cpu_count() or 1
    if torch.cuda.is_available():
        workers = max(1, min(workers, torch.cuda.mem_get_info()[0] // _GPU_BYTES_A_WORKER))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(step_compiled_contenders, cases) for cases in alike.values()]
    for future in futures:
        future.result()


if __name__ == "__main__":
    main()
