"""bitsandbytes' six forms of AdEMAMix."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import Rate
from fusedopt.compat.bitsandbytes.base import BitsandbytesOptimizer, Keywords, parsed_betas
from fusedopt.compat.bitsandbytes.reading import reading
from fusedopt.optim import ademamix
from fusedopt.state.types import Group

#: bitsandbytes' names for the lengths of the two warm-ups, and ours.
WARM_UPS = {"t_alpha": "alpha_warmup", "t_beta3": "beta3_warmup"}


def _rename_keys(group: Group, defaults: Group) -> None:
    for theirs in WARM_UPS.keys() & group.keys():
        group[WARM_UPS[theirs]] = group.pop(theirs)


class AdEMAMix(BitsandbytesOptimizer, ademamix.AdEMAMix):
    """`bitsandbytes.optim.AdEMAMix`: AdamW with a second, slow average of the gradient.

    The slow average always stays in fp32, so 8-bit state takes 6 bytes a parameter, where
    bitsandbytes' takes 3.

    Args:
        lr: the learning rate.
        betas: the decay rates of the fast average of the gradient, of the average of its square,
            and of the slow average.
        alpha: the weight of the slow average in the update, where the fast one has a weight of 1.
        t_alpha: `alpha` rises from 0 over this many steps, or with None is constant. A group may
            set "t_alpha", and then holds the value as "alpha_warmup".
        t_beta3: the third beta rises from the first over this many steps, or with None is constant.
            A group may set "t_beta3", and then holds the value as "beta3_warmup".
        eps: is added to the root of the second moment, so that the divisor is never zero.
        weight_decay: decoupled, so each step shrinks a weight by `lr * weight_decay` of itself.
    """

    _schema = reading(replace(ademamix.AdEMAMix._schema, rename_keys=_rename_keys), "ademamix")

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: tuple[Rate, Rate, Rate] | str = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        optim_bits: int = 32,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        **common: Unpack[Keywords],
    ) -> None:
        shared = self._take_arguments(common, optim_bits, None, min_8bit_size, is_paged)
        options = parsed_betas(betas), alpha, t_beta3, t_alpha, eps, weight_decay
        super().__init__(params, lr, *options, **shared)


class _AdemamixOfFixedBits(AdEMAMix):
    # In bitsandbytes these classes have no `optim_bits`, so the later arguments move up a place.
    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: tuple[Rate, Rate, Rate] | str = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *args: Any,
        optim_bits: int = 32,
        **keywords: Any,
    ) -> None:
        options = lr, betas, alpha, t_alpha, t_beta3, eps, weight_decay
        super().__init__(params, *options, optim_bits, *args, **keywords)


class AdEMAMix8bit(_AdemamixOfFixedBits):
    """`bitsandbytes.optim.AdEMAMix8bit`: `AdEMAMix` with 8-bit state."""

    _bits = 8


class AdEMAMix32bit(_AdemamixOfFixedBits):
    """`bitsandbytes.optim.AdEMAMix32bit`: `AdEMAMix` with fp32 state."""

    _bits = 32


class PagedAdEMAMix(AdEMAMix):
    """`bitsandbytes.optim.PagedAdEMAMix`: `AdEMAMix` with `is_paged=True`."""

    is_paged = True


class PagedAdEMAMix8bit(AdEMAMix8bit):
    """`bitsandbytes.optim.PagedAdEMAMix8bit`: `AdEMAMix8bit` with `is_paged=True`."""

    is_paged = True


class PagedAdEMAMix32bit(AdEMAMix32bit):
    """`bitsandbytes.optim.PagedAdEMAMix32bit`: `AdEMAMix32bit` with `is_paged=True`."""

    is_paged = True
