"""bitsandbytes' three forms of Adagrad."""

from __future__ import annotations

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import Rate
from fusedopt.compat.bitsandbytes.base import BitsandbytesOptimizer, Keywords
from fusedopt.compat.bitsandbytes.reading import reading
from fusedopt.optim import adagrad
from fusedopt.state.types import Group


def _adopt(group: Group) -> None:
    # Every other optimizer of bitsandbytes has a first beta.
    if any(group.pop("betas", ())):
        raise ValueError("the checkpoint was saved by another optimizer than bitsandbytes' Adagrad")


class Adagrad(BitsandbytesOptimizer, adagrad.Adagrad):
    """`bitsandbytes.optim.Adagrad`, which divides each gradient by the root of its summed squares.

    Args:
        lr: the learning rate.
        lr_decay: step t has the rate `lr / (1 + (t - 1) * lr_decay)`. bitsandbytes takes only 0.
        weight_decay: an L2 penalty, so this multiple of the weight is added to the gradient.
        initial_accumulator_value: where the sum starts. bitsandbytes takes only 0.
        eps: is added to the root of the sum, so that the divisor is never zero.
    """

    _schema = reading(adagrad.SCHEMA, "adagrad", _adopt)

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        **common: Unpack[Keywords],
    ) -> None:
        shared = self._take_arguments(common, optim_bits, args, min_8bit_size, False)
        super().__init__(
            params, lr, lr_decay, weight_decay, initial_accumulator_value, eps, **shared
        )


class Adagrad8bit(Adagrad):
    """`bitsandbytes.optim.Adagrad8bit`: `Adagrad` with 8-bit state."""

    _bits = 8


class Adagrad32bit(Adagrad):
    """`bitsandbytes.optim.Adagrad32bit`: `Adagrad` with fp32 state."""

    _bits = 32
