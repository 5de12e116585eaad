"""The machine's own limit for the bytes that a step must move."""

from __future__ import annotations

import ctypes
import functools
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusedopt import FusedOptimizer
from fusedopt.lang.extents import ELEMENTS
from fusedopt.lang.gradients import GradStatistics
from fusedopt.lang.tracer import trace
from fusedopt.state.blocks import keys_of

#: For each parameter, the tensors that a sweep reads, and whether it writes them too.
Sweep = list[list[tuple[Tensor, bool]]]

_PIECE = 1 << 16


def sweeps_of(optimizer: FusedOptimizer) -> list[Sweep]:
    """A 16-bit weight counts as read, as it must be to notice writes from outside.

    The exponents of 8-bit state do not count, so the limit is a little too fast for that format.
    """
    sweeps: dict[tuple[str, str], Sweep] = defaultdict(list)
    for group, param in ((g, p) for g in optimizer.param_groups for p in g["params"]):
        rule, state = optimizer._schema.rule_of(group).for_rank(param.ndim), optimizer.state[param]
        moments = [state.get(name, state.get(keys_of(name)[0])) for name in rule.state]
        slots: list[tuple[int, Any]] = [*enumerate([param, param.grad, *moments])]
        slots += [(0, state["master_param"])] if "master_param" in state else []
        for program in map(trace, [GradStatistics(), rule] if group["max_grad_norm"] else [rule]):
            for name, stage in zip(program.stage_ids, program.stages, strict=True):
                if stage.extent == ELEMENTS and (used := stage.reads | stage.writes):
                    streams = [(t, bool(stage.writes >> i & 1)) for i, t in slots if used >> i & 1]
                    sweeps[name, _pattern([streams])].append(streams)
    return list(sweeps.values())


def bytes_moved(sweeps: list[Sweep]) -> int:
    streams = (stream for sweep in sweeps for tensors in sweep for stream in tensors)
    return sum(tensor.nbytes * (1 + written) for tensor, written in streams)


def limits(sweeps: list[Sweep], device: torch.device) -> list[Callable[[], object]]:
    """Ways to move those bytes. `measure` takes the limit from their times."""
    if device.type == "cuda":
        source = torch.empty(bytes_moved(sweeps) // 2, dtype=torch.uint8, device=device).random_()
        return [functools.partial(torch.empty_like(source).copy_, source)]
    tables = [_pieces(sweep) for sweep in sweeps]

    def way(prefetch_elements: int) -> Callable[[], None]:
        loops = [_loop(_pattern(sweep), prefetch_elements) for sweep in sweeps]

        def move() -> None:
            for loop, table in zip(loops, tables, strict=True):
                pieces = ctypes.c_void_p(table.data_ptr()), ctypes.c_int64(len(table))
                loop(*pieces, 0, torch.get_num_threads())

        return move

    return [way(0), way(128)]


def _pattern(sweep: Sweep) -> str:
    return ",".join(f"{{{tensor.element_size()},{written:d}}}" for tensor, written in sweep[0])


def _pieces(sweep: Sweep) -> Tensor:
    """A row for each piece of each parameter: its size, and where its streams start."""
    return torch.tensor(
        [
            [min(_PIECE, numel - first), *(t.data_ptr() + first * t.itemsize for t, _ in streams)]
            for streams in sweep
            for numel in [streams[0][0].numel()]
            for first in range(0, numel, _PIECE)
        ]
    )


@functools.cache
def _loop(pattern: str, prefetch_elements: int) -> Callable[..., object]:
    with tempfile.TemporaryDirectory() as directory:
        source, library = Path(__file__).with_suffix(".cpp"), f"{directory}/limit.so"
        flags = ["-std=c++17", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        flags += [f"-DSTREAMS={pattern}", f"-DPREFETCH={prefetch_elements}"]
        subprocess.run(["c++", *flags, str(source), "-o", library], check=True)
        return ctypes.CDLL(library).move_bytes
