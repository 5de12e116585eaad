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
from fusedopt.state.number_formats import ENCODINGS, Encoding, NumberFormat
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


class TensorFormat(NamedTuple):
    """One tensor of a parameter: "param", "grad", or the state under the key `name`."""

    name: str
    extent: Extent
    numbers: NumberFormat
    device: torch.device


@dataclass(frozen=True, eq=False)
class ParamFormat:
    """All the slots of a parameter, by name. Parameters that are stored alike share one object."""

    tensors: dict[str, TensorFormat]
    master: Master
    master_key: str | None
    #: Whether the settings ask for stochastic rounding, even if the rule has no slot to round.
    stochastic: bool
    #: The rule's names for the state that is stored in eight bits. Each such state has two slots,
    #: for codes and exponents, which `keys_of` names.
    eight_bit: tuple[str, ...]
    #: How many elements of that state share an exponent, or 0 if there is no such state.
    block: int
    #: Where the masters are, and the state that has a value for each element or block.
    state_device: torch.device

    def key_of(self, name: str) -> str:
        """The slot that has a value for each element of the rule's state `name`."""
        return keys_of(name)[0] if name in self.eight_bit else name

    @property
    def state_tensors(self) -> list[TensorFormat]:
        return [tensor for name, tensor in self.tensors.items() if name not in ("param", "grad")]


@functools.cache
def format_for(
    rule: Rule,
    dtype: torch.dtype,
    grad_dtype: torch.dtype,
    device: torch.device,
    settings: Settings,
    blocks: Blocks | None = None,
) -> ParamFormat:
    """Choose the slots of a parameter.

    `blocks` is the extent of the exponents if the parameter gets 8-bit state, and otherwise None.
    """
    wide = NumberFormat(torch.promote_types(dtype, torch.float32))
    master = Master.NONE
    if dtype != wide.dtype and settings.master_weights:
        splits = settings.master_weights == "split" or settings.remainders
        master = Master.SPLIT if splits and dtype == torch.bfloat16 else Master.COPY
    at_random = settings.stochastic_rounding is None or bool(settings.stochastic_rounding)
    weight = NumberFormat(dtype, at_random and dtype != wide.dtype and not master)
    # A rule computes in one precision, so a gradient is converted if only one side is float64.
    converts = Encoding.FP64 in (ENCODINGS[dtype], ENCODINGS[grad_dtype])
    narrow = settings.state_dtype == torch.bfloat16 and wide.dtype == torch.float32
    by_extent = {
        ELEMENTS: NumberFormat(torch.bfloat16, stochastic=True) if narrow else wide,
        # Step counts are exact up to 2^53, and torch's own optimizers can load them as floats.
        TENSOR: NumberFormat(torch.float64),
    }
    tensors = [
        ("param", ELEMENTS, weight),
        ("grad", ELEMENTS, wide if converts else NumberFormat(grad_dtype)),
    ]
    for name, extent in {"step": TENSOR, **rule.stored}.items():
        if blocks and name in rule.narrowable:
            codes, exponents = keys_of(name)
            tensors.append(
                (codes, ELEMENTS, NumberFormat(torch.uint8, True, rule.narrowable[name]))
            )
            tensors.append((exponents, blocks, NumberFormat(torch.uint8)))
            continue
        numbers = wide if name in rule.always_fp32 else by_extent.get(extent, wide)
        tensors.append((name, extent, numbers))
    master_key = MASTER_KEYS[Master.COPY if settings.remainders else master] if master else None
    if master_key:
        numbers = wide if master is Master.COPY else NumberFormat(torch.int16)
        tensors.append((master_key, ELEMENTS, numbers))
    by_name = {tensor[0]: TensorFormat(*tensor, device) for tensor in tensors}
    state_device = torch.device("cpu") if settings.offload_state else device
    for name, own in by_name.items():
        # Counts and the state of lines are small, and so are never offloaded.
        if name not in ("param", "grad") and own.extent in (ELEMENTS, blocks):
            by_name[name] = own._replace(device=state_device)
    eight_bit = tuple(rule.narrowable) if blocks else ()
    stochastic = narrow or weight.stochastic or bool(blocks)
    block = blocks.size if blocks and eight_bit else 0
    return ParamFormat(by_name, master, master_key, stochastic, eight_bit, block, state_device)
