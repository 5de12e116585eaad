"""Chooses a format for each tensor that a step reads or writes."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch

from fusedopt.lang import Rule
from fusedopt.lang.extents import ELEMENTS, TENSOR, Blocks, Extent
from fusedopt.state.blocks import keys_of
from fusedopt.state.codecs import ENCODINGS, Codec, Encoding
from fusedopt.state.types import Settings


class Master(IntEnum):
    NONE = 0
    #: The state holds an fp32 copy of the 16-bit weight.
    COPY = 1
    #: The bf16 weight is the high half of an fp32 value, and the state holds the low half.
    SPLIT = 2


#: The state key of each kind of master.
MASTER_KEYS = {Master.COPY: "master_param", Master.SPLIT: "master_low_bits"}
WHOLE_MASTER = MASTER_KEYS[Master.COPY]


class Slot(NamedTuple):
    """One tensor of a parameter: "param", "grad", or the state under the key `name`."""

    name: str
    extent: Extent
    codec: Codec
    device: torch.device


@dataclass(frozen=True, eq=False)
class Storage:
    """All the slots of a parameter, by name. Parameters that are stored alike share one object."""

    slots: dict[str, Slot]
    master: Master
    master_key: str | None
    #: Whether the settings ask for stochastic rounding, even if the rule has no slot to round.
    stochastic: bool
    #: The rule's names for the state that is stored in eight bits. Each such state has two slots,
    #: for codes and exponents, which `keys_of` names.
    eight_bit: tuple[str, ...]

    def key_of(self, name: str) -> str:
        """The slot that has a value for each element of the rule's state `name`."""
        return keys_of(name)[0] if name in self.eight_bit else name

    @property
    def state_slots(self) -> list[Slot]:
        return [slot for name, slot in self.slots.items() if name not in ("param", "grad")]


@functools.cache
def storage_for(
    rule: Rule,
    dtype: torch.dtype,
    grad_dtype: torch.dtype,
    device: torch.device,
    settings: Settings,
    blocks: Blocks | None = None,
) -> Storage:
    """Choose the slots of a parameter.

    `blocks` is the extent of the exponents if the parameter gets 8-bit state, and otherwise None.
    """
    wide = Codec(torch.promote_types(dtype, torch.float32))
    master = Master.NONE
    if dtype != wide.dtype and settings.master_weights:
        splits = settings.master_weights == "split" or settings.remainders
        master = Master.SPLIT if splits and dtype == torch.bfloat16 else Master.COPY
    at_random = settings.stochastic_rounding is None or bool(settings.stochastic_rounding)
    weight = Codec(dtype, at_random and dtype != wide.dtype and not master)
    # A rule computes in one precision, so a gradient is converted if only one side is float64.
    converts = Encoding.FP64 in (ENCODINGS[dtype], ENCODINGS[grad_dtype])
    narrow = settings.state_dtype == torch.bfloat16 and wide.dtype == torch.float32
    by_extent = {
        ELEMENTS: Codec(torch.bfloat16, stochastic=True) if narrow else wide,
        # Step counts are exact up to 2^53, and torch's own optimizers can load them as floats.
        TENSOR: Codec(torch.float64),
    }
    slots = [
        ("param", ELEMENTS, weight),
        ("grad", ELEMENTS, wide if converts else Codec(grad_dtype)),
    ]
    for name, extent in {"step": TENSOR, **rule.stored}.items():
        if blocks and name in rule.narrowable:
            codes, exponents = keys_of(name)
            slots.append((codes, ELEMENTS, Codec(torch.uint8, True, rule.narrowable[name])))
            slots.append((exponents, blocks, Codec(torch.uint8)))
            continue
        codec = wide if name in rule.always_fp32 else by_extent.get(extent, wide)
        slots.append((name, extent, codec))
    master_key = MASTER_KEYS[Master.COPY if settings.remainders else master] if master else None
    if master_key:
        codec = wide if master is Master.COPY else Codec(torch.int16)
        slots.append((master_key, ELEMENTS, codec))
    by_name = {slot[0]: Slot(*slot, device) for slot in slots}
    eight_bit = tuple(rule.narrowable) if blocks else ()
    stochastic = narrow or weight.stochastic or bool(blocks)
    return Storage(by_name, master, master_key, stochastic, eight_bit)
