"""bitsandbytes' twelve Adams."""

from __future__ import annotations

from typing import Any

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import Rate
from fusedopt.compat.bitsandbytes.base import (
    BitsandbytesOptimizer,
    Keywords,
    parsed_betas,
    refuse_ignored,
)
from fusedopt.compat.bitsandbytes.reading import reading
from fusedopt.optim import adam
from fusedopt.state.types import Group


def _adopt(group: Group) -> None:
    # bitsandbytes saves AdEMAMix's options for every optimizer with two moments.
    if group.pop("alpha", 0):
        raise ValueError("the checkpoint was saved by bitsandbytes' AdEMAMix")
    for key in ("t_alpha", "t_beta3"):
        group.pop(key, None)
    group["decoupled_weight_decay"] = True


class Adam(BitsandbytesOptimizer):
    """`bitsandbytes.optim.Adam`. As there, its weight decay is decoupled, like AdamW's.

    Args:
        lr: the learning rate.
        betas: the decay rates of the moving averages of the gradient and of its square.
        eps: is added to the root of the second moment, so that the divisor is never zero.
        weight_decay: decoupled, so each step shrinks a weight by `lr * weight_decay` of itself.
        amsgrad: divide by the largest second moment so far, instead of the current one. Only a
            class with "8bit" in its name takes this, since bitsandbytes' others ignore it.
    """

    _schema = reading(adam.SCHEMA, "adam", _adopt)

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: tuple[Rate, Rate] | str = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        **common: Unpack[Keywords],
    ) -> None:
        if self._bits != 8:
            refuse_ignored(self, "AdamW", amsgrad=amsgrad)
        shared = self._take_arguments(common, optim_bits, args, min_8bit_size, is_paged)
        defaults = dict(lr=lr, betas=parsed_betas(betas), eps=eps, weight_decay=weight_decay)
        super().__init__(
            params, dict(defaults, amsgrad=amsgrad, decoupled_weight_decay=True), **shared
        )


class AdamW(Adam):
    """`bitsandbytes.optim.AdamW`, which differs from `Adam` only in its default `weight_decay`."""

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: tuple[Rate, Rate] | str = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *args: Any,
        **keywords: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, *args, **keywords)


class Adam8bit(Adam):
    """`bitsandbytes.optim.Adam8bit`: `Adam` with 8-bit state."""

    _bits = 8


class Adam32bit(Adam):
    """`bitsandbytes.optim.Adam32bit`: `Adam` with fp32 state."""

    _bits = 32


class PagedAdam(Adam):
    """`bitsandbytes.optim.PagedAdam`: `Adam` with `is_paged=True`."""

    is_paged = True


class PagedAdam8bit(Adam8bit):
    """`bitsandbytes.optim.PagedAdam8bit`: `Adam8bit` with `is_paged=True`."""

    is_paged = True


class PagedAdam32bit(Adam32bit):
    """`bitsandbytes.optim.PagedAdam32bit`: `Adam32bit` with `is_paged=True`."""

    is_paged = True


class AdamW8bit(AdamW):
    """`bitsandbytes.optim.AdamW8bit`: `AdamW` with 8-bit state."""

    _bits = 8


class AdamW32bit(AdamW):
    """`bitsandbytes.optim.AdamW32bit`: `AdamW` with fp32 state."""

    _bits = 32


class PagedAdamW(AdamW):
    """`bitsandbytes.optim.PagedAdamW`: `AdamW` with `is_paged=True`."""

    is_paged = True


class PagedAdamW8bit(AdamW8bit):
    """`bitsandbytes.optim.PagedAdamW8bit`: `AdamW8bit` with `is_paged=True`."""

    is_paged = True


class PagedAdamW32bit(AdamW32bit):
    """`bitsandbytes.optim.PagedAdamW32bit`: `AdamW32bit` with `is_paged=True`."""

    is_paged = True
