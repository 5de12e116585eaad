"""bitsandbytes' six Lions."""

from __future__ import annotations

from typing import Any

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import Rate
from fusedopt.compat.bitsandbytes.base import BitsandbytesOptimizer, Keywords, parsed_betas
from fusedopt.compat.bitsandbytes.reading import reading
from fusedopt.optim import lion
from fusedopt.state.types import Group


def _adopt(group: Group) -> None:
    # All of bitsandbytes' optimizers with one state save the same keys. A nonzero eps or a second
    # beta of 0 gives the others' checkpoints away.
    if group.pop("eps", 0) or 0 in group.get("betas", ())[1:]:
        raise ValueError("the checkpoint was saved by another optimizer than bitsandbytes' Lion")


class Lion(BitsandbytesOptimizer, lion.Lion):
    """`bitsandbytes.optim.Lion`, which moves every weight by `lr`, against its momentum's sign.

    Args:
        lr: the learning rate. Take a third to a tenth of AdamW's.
        betas: the momentum's weight in this step's direction, and in the next momentum.
        weight_decay: decoupled, so each step shrinks a weight by `lr * weight_decay` of itself.
    """

    _schema = reading(lion.Lion._schema, "lion", _adopt)

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-4,
        betas: tuple[Rate, Rate] | str = (0.9, 0.99),
        weight_decay: float = 0,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        **common: Unpack[Keywords],
    ) -> None:
        shared = self._take_arguments(common, optim_bits, args, min_8bit_size, is_paged)
        super().__init__(params, lr, parsed_betas(betas), weight_decay, **shared)


class _LionOfFixedBits(Lion):
    # In bitsandbytes these classes have no `optim_bits`, so the later arguments move up a place.
    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-4,
        betas: tuple[Rate, Rate] | str = (0.9, 0.99),
        weight_decay: float = 0,
        *args: Any,
        optim_bits: int = 32,
        **keywords: Any,
    ) -> None:
        super().__init__(params, lr, betas, weight_decay, optim_bits, *args, **keywords)


class Lion8bit(_LionOfFixedBits):
    """`bitsandbytes.optim.Lion8bit`: `Lion` with 8-bit state."""

    _bits = 8


class Lion32bit(_LionOfFixedBits):
    """`bitsandbytes.optim.Lion32bit`: `Lion` with fp32 state."""

    _bits = 32


class PagedLion(Lion):
    """`bitsandbytes.optim.PagedLion`: `Lion` with `is_paged=True`."""

    is_paged = True


class PagedLion8bit(Lion8bit):
    """`bitsandbytes.optim.PagedLion8bit`: `Lion8bit` with `is_paged=True`."""

    is_paged = True


class PagedLion32bit(Lion32bit):
    """`bitsandbytes.optim.PagedLion32bit`: `Lion32bit` with `is_paged=True`."""

    is_paged = True
