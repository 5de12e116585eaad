"""How far 8-bit state moves each optimizer's updates: python -m benchmarks.accuracy

Two optimizers, one with fp32 state and one with 8-bit state, get the same synthetic gradients.
Those are made to expose a format's weak points, and the tests bound the results. A training run
could not tell good formats from bad ones as sharply, since its loss depends so little on them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fusedopt
from fusedopt.state.types import StateDtype

#: Every optimizer that takes the format, with its default betas. The last word may name a variant.
OPTIONS: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("AdamW", "Lamb", "Adan", "Adagrad", "Adadelta", "Adamax", "NAdam")},
    **{name: {} for name in ("RAdam", "AdaBelief", "AdaBound", "Yogi", "SophiaG", "NovoGrad")},
    **{name: {} for name in ("AdamWScheduleFree", "AdamP", "Muon", "Lion", "RMSprop")},
    **{name: {} for name in ("AdEMAMix", "StableAdamW", "RAdamScheduleFree", "CAME", "NorMuon")},
    **{name: dict(momentum=0.9) for name in ("SGD", "SGDP", "SM3")},
    # At a fixed estimate, so that the two runs stay comparable.
    "Prodigy": dict(d0=1.0, growth_rate=1.0, d_coef=1e-30),
    "LARS": dict(momentum=0.9, always_adapt=True),
    "Adafactor": dict(beta1=0.9, relative_step=False),
    "AdamW amsgrad": dict(amsgrad=True),
    "AdaBelief amsgrad": dict(amsgrad=True, rectify=False),
    "AdaBound amsbound": dict(amsbound=True),
}

_SHAPE = (16, 256)
#: The gradients shrink after the first number of steps, and the run goes on for the second.
_STEADY_STEPS, _SHRUNK_STEPS, _RARE_STEPS = 2000, 3200, 1000
#: A figure covers this many steps, up to the end of its phase.
_WINDOW = 200


class Deviation(NamedTuple):
    #: The norm of the updates, and the norm of their errors, over the norm of fp32's updates.
    size: float
    error: float


class Accuracy(NamedTuple):
    steady: Deviation
    shrunk: Deviation
    #: The largest step of any element on rare gradients, over fp32's.
    largest_step: float
    #: For each element.
    state_bytes: float


def _gradients(steps: int, spread: float) -> Iterator[Tensor]:
    """Noise around a weak signal that drifts. Each element has a scale of its own."""
    generator = torch.Generator().manual_seed(0)

    def normal() -> Tensor:
        return torch.randn(_SHAPE, generator=generator)

    scales, signal = 1e-3 * (spread * normal()).exp(), normal()
    for _ in range(steps):
        signal = 0.99 * signal + (1 - 0.99**2) ** 0.5 * normal()
        yield scales * (normal() + 0.2 * signal)


def _shrinking() -> Iterator[Tensor]:
    """Seven gradients in eight drop to 15%, so every block keeps some large elements."""
    factors = torch.where(torch.arange(_SHAPE[1]) % 8 == 0, 1, 0.15)
    for step, grad in enumerate(_gradients(_STEADY_STEPS + _SHRUNK_STEPS, spread=0.5)):
        yield grad if step < _STEADY_STEPS else grad * factors


def _rare() -> Iterator[Tensor]:
    """One gradient in fifty is not zero, and their scales span many orders of magnitude."""
    generator = torch.Generator().manual_seed(1)
    for grad in _gradients(_RARE_STEPS, spread=3):
        yield grad * (torch.rand(_SHAPE, generator=generator) < 0.02)


def _updates(name: str, state_dtype: StateDtype, grads: Iterator[Tensor]) -> tuple[Tensor, float]:
    """The change of the weights in each step, and the state's bytes for each element."""
    param = 0.02 * torch.randn(_SHAPE, generator=torch.Generator().manual_seed(2))
    options = dict(OPTIONS[name], lr=1e-3, state_dtype=state_dtype)
    optimizer, updates = fusedopt.create(name.split()[0], [param], **options), []
    for step, param.grad in enumerate(grads):
        if isinstance(optimizer, fusedopt.SophiaG) and step % 10 == 0:
            optimizer.update_hessian()
        before = param.clone()
        optimizer.step()
        updates.append(param - before)
    return torch.stack(updates), optimizer.state_bytes() / param.numel()


def measure(name: str) -> Accuracy:
    wide, _ = _updates(name, torch.float32, _shrinking())
    narrow, state_bytes = _updates(name, "8bit", _shrinking())

    def deviation(end: int) -> Deviation:
        own, exact = (updates[end - _WINDOW : end].double() for updates in (narrow, wide))
        return Deviation(
            float(own.norm() / exact.norm()), float((own - exact).norm() / exact.norm())
        )

    largest = _updates(name, "8bit", _rare())[0].abs().max()
    largest /= _updates(name, torch.float32, _rare())[0].abs().max()
    return Accuracy(deviation(_STEADY_STEPS), deviation(len(wide)), float(largest), state_bytes)


def main() -> None:
    print(
        "| Optimizer | State, bytes | Size | Error | Size, shrunk | Error, shrunk | Largest step |"
    )
    print("|---" * 7 + "|")
    for name in OPTIONS:
        steady, shrunk, largest, state_bytes = measure(name)
        cells = [f"{each.size:.3f} | {each.error:.1%}" for each in (steady, shrunk)]
        print(f"| {name} | {state_bytes:.2f} | {' | '.join(cells)} | {largest:.2f} |", flush=True)


if __name__ == "__main__":
    main()
