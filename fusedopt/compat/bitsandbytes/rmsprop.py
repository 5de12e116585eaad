"""bitsandbytes' three forms of RMSprop."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import Rate
from fusedopt.compat.bitsandbytes.base import BitsandbytesOptimizer, Keywords, refuse_ignored
from fusedopt.compat.bitsandbytes.reading import reading, take_first_beta
from fusedopt.optim import rmsprop
from fusedopt.state.types import Group


def _adopt(group: Group) -> None:
    betas = group.get("betas")
    if betas is not None and not (len(betas) == 2 and betas[0] and group.get("eps")):
        raise ValueError("the checkpoint was saved by another optimizer than bitsandbytes' RMSprop")


def _check_keys(group: Group, optimizer: BitsandbytesOptimizer) -> None:
    # Only a pickle of commit 4472e4d can have a momentum in its defaults, and its run has used it.
    if not optimizer.defaults["momentum"]:
        refuse_ignored(optimizer, "RMSprop", momentum=group.get("momentum"))


class RMSprop(BitsandbytesOptimizer, rmsprop.RMSprop):
    """`bitsandbytes.optim.RMSprop`, which divides each gradient by its recent root mean square.

    Args:
        lr: the learning rate.
        alpha: the decay rate of the moving average of the squared gradient.
        eps: is added to the root of that average, so that the divisor is never zero.
        weight_decay: an L2 penalty, so this multiple of the weight is added to the gradient.
        momentum: must be 0. bitsandbytes ignores it, and 0.9 would make steps ten times as long.
        centered: divide by the gradient's standard deviation instead, as in torch. The two averages
            that this needs stay in fp32. bitsandbytes refuses this argument.
    """

    _schema = reading(
        replace(
            rmsprop.RMSprop._schema, rename_keys=take_first_beta("alpha"), check_keys=_check_keys
        ),
        "rmsprop",
        _adopt,
        unsaved_options=["momentum"],
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        **common: Unpack[Keywords],
    ) -> None:
        refuse_ignored(self, "RMSprop", momentum=momentum)
        shared = self._take_arguments(common, optim_bits, args, min_8bit_size, False)
        super().__init__(params, lr, alpha, eps, weight_decay, momentum, centered, **shared)


class _RmspropOfFixedBits(RMSprop):
    # In bitsandbytes these classes have no `optim_bits`, so the later arguments move up a place.
    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *args: Any,
        optim_bits: int = 32,
        **keywords: Any,
    ) -> None:
        options = lr, alpha, eps, weight_decay, momentum, centered
        super().__init__(params, *options, optim_bits, *args, **keywords)


class RMSprop8bit(_RmspropOfFixedBits):
    """`bitsandbytes.optim.RMSprop8bit`: `RMSprop` with 8-bit state."""

    _bits = 8


class RMSprop32bit(_RmspropOfFixedBits):
    """`bitsandbytes.optim.RMSprop32bit`: `RMSprop` with fp32 state."""

    _bits = 32
