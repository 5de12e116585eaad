"""`python -m fusedopt check`: every back end here against the reference, on this hardware."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

import fusedopt
from fusedopt.backends import selection
from fusedopt.backends.native.backend import NativeBackend
from fusedopt.plan.tiles import CHUNK, FOLD_LANES

_STOCHASTIC = dict(master_weights=False, state_dtype=torch.bfloat16)

#: Each kind of kernel and each way of storing a weight, once.
_CASES: list[tuple[str, torch.dtype, dict[str, Any]]] = [
    ("AdamW", torch.float32, {}),
    ("AdamW", torch.bfloat16, dict(max_grad_norm=1.0)),
    ("Adam", torch.bfloat16, dict(amsgrad=True, **_STOCHASTIC)),
    ("AdamW", torch.bfloat16, _STOCHASTIC | dict(state_dtype="8bit")),
    ("Lamb", torch.bfloat16, dict(master_weights="split", bias_correction=True)),
    ("Adan", torch.float16, dict(skip_nonfinite=True)),
    ("FusedAdam", torch.float16, {}),
    ("LARS", torch.float32, dict(momentum=0.9)),
    ("MADGRAD", torch.float32, {}),
    ("Adafactor", torch.bfloat16, dict(relative_step=False)),
    ("SM3", torch.float32, {}),
]
_SIZES = (0, 1, 1000, 10 * CHUNK + 13, (70, 520), (15, 288), (3, 5, 7))
_TINY = (0.0, -0.0, 1e-45, -1e-40, 1e-22, 6e-8)
_STEPS = 4

#: Given a back end and a device, it takes some steps and returns all that they wrote.
_Trial = Callable[[str, torch.device], list[Tensor]]


def run() -> bool:
    """Print a line for each back end. Returns whether some ran, and all gave the right bits."""
    trials: dict[str, _Trial] = {
        f"{case[0]} in {case[1]}": partial(_trained, *case) for case in _CASES
    }
    trials["the order of a long sum"] = _long_sum
    expected = {title: trial("reference", torch.device("cpu")) for title, trial in trials.items()}
    results = []
    for name, device in _backends():
        if isinstance(reason := selection.availability(name, device), str):
            print(f"{name} on {device}: not checked, {reason}")
            continue
        start = time.perf_counter()
        # These small steps must run the kernels that a model's steps would.
        with patch.object(NativeBackend, "large_step", 0):
            wrong = [
                title
                for title, trial in trials.items()
                if not all(map(_same_bits, trial(name, device), expected[title]))
            ]
        status = f"DIFFERS from the reference in {', '.join(wrong)}" if wrong else "bit for bit"
        print(f"{name} on {device}: {status} ({time.perf_counter() - start:.1f} s)")
        results.append(not wrong)
    return bool(results) and all(results)


def _backends() -> Iterator[tuple[str, torch.device]]:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for device in (torch.device("cpu"), *gpus):
        for name in selection.PREFERENCES[device.type]:
            yield name, device


def _trained(
    name: str, dtype: torch.dtype, options: dict[str, Any], backend: str, device: torch.device
) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)

    def tensors() -> list[Tensor]:
        values = [torch.randn(size, generator=generator) for size in _SIZES]
        values += [torch.tensor(_TINY), torch.randn(2001, generator=generator)]
        placed = [value.to(device, dtype) for value in values]
        # The last is a misaligned view.
        return [*placed[:-1], placed[-1][1:]]

    params = tensors()
    optimizer = fusedopt.create(
        name, [{"params": params, "weight_decay": 0.1}], lr=0.01, backend=backend, **options
    )
    for step in range(1, _STEPS + 1):
        grads = tensors()
        if step == _STEPS and not options.get("max_grad_norm"):
            grads[-1][:2] = torch.tensor([math.inf, math.nan])
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        optimizer.step()
    return _written_by(optimizer)


def _long_sum(backend: str, device: torch.device) -> list[Tensor]:
    """Lamb's norm of a tensor so long that one lane of the fold adds three chunks' sums.

    Each small square is lost when it is added to the large one. If a compiler reorders the
    additions, the small ones meet first, and together they change the norm's last bit.
    """
    stride = FOLD_LANES * CHUNK
    param = torch.zeros(2 * stride + 1, device=device)
    param[::stride] = torch.tensor([1.5, 2**-26, 2**-26], device=device)
    param.grad = torch.ones_like(param)
    optimizer = fusedopt.Lamb([param], backend=backend)
    optimizer.step()
    return _written_by(optimizer)


def _written_by(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    params = optimizer.param_groups[0]["params"]
    return [t.cpu() for param in params for t in (param, *optimizer.state[param].values())]


def _same_bits(a: Tensor, b: Tensor) -> bool:
    same = ((a == b) & (a.signbit() == b.signbit())) | (a.isnan() & b.isnan())
    return bool(same.all())
