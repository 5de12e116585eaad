"""bitsandbytes' three forms of SGD."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import Rate
from fusedopt.compat.bitsandbytes.base import BitsandbytesOptimizer, Keywords, refuse_ignored
from fusedopt.compat.bitsandbytes.reading import reading, take_first_beta
from fusedopt.optim import sgd
from fusedopt.state.types import Group


def _adopt(group: Group) -> None:
    # Of the others with one state, RMSprop and Adagrad have an eps, and Lion has a second beta.
    if group.pop("eps", 0) or any(group.get("betas", ())[1:]):
        raise ValueError(
            "the checkpoint was saved by another optimizer than bitsandbytes' SGD, or with a "
            "dampening. That had no effect, so set the second of each saved group's betas to 0"
        )


def _check_keys(group: Group, optimizer: BitsandbytesOptimizer) -> None:
    options = {**optimizer.defaults, **group}
    refuse_ignored(optimizer, "SGD", dampening=options["dampening"], nesterov=options["nesterov"])


_UPSTREAM = replace(sgd.SCHEMA.upstream, foreign_options=("trust_coefficient", "trust_coeff"))


class SGD(BitsandbytesOptimizer, sgd.SGD):
    """`bitsandbytes.optim.SGD`: gradient descent with momentum.

    Args:
        lr: the learning rate.
        momentum: how much of the last step's direction is added to this one's.
        dampening: must be 0, because bitsandbytes ignores it.
        weight_decay: an L2 penalty, so this multiple of the weight is added to the gradient.
        nesterov: must be False, because bitsandbytes ignores it.
    """

    _schema = reading(
        replace(
            sgd.SCHEMA,
            rename_keys=take_first_beta("momentum"),
            check_keys=_check_keys,
            upstream=_UPSTREAM,
        ),
        "sgd",
        _adopt,
        unsaved_options=["momentum"],
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Rate,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        **common: Unpack[Keywords],
    ) -> None:
        shared = self._take_arguments(common, optim_bits, args, min_8bit_size, False)
        super().__init__(params, lr, momentum, dampening, weight_decay, nesterov, **shared)


class _SgdOfFixedBits(SGD):
    # In bitsandbytes these classes have no `optim_bits`, so the later arguments move up a place.
    def __init__(
        self,
        params: ParamsT,
        lr: Rate,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *args: Any,
        optim_bits: int = 32,
        **keywords: Any,
    ) -> None:
        options = lr, momentum, dampening, weight_decay, nesterov
        super().__init__(params, *options, optim_bits, *args, **keywords)


class SGD8bit(_SgdOfFixedBits):
    """`bitsandbytes.optim.SGD8bit`: `SGD` with 8-bit state."""

    _bits = 8


class SGD32bit(_SgdOfFixedBits):
    """`bitsandbytes.optim.SGD32bit`: `SGD` with fp32 state."""

    _bits = 32
