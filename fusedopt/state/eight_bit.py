"""Finds the 8-bit tensors in a parameter's state, and converts them to and from wider ones."""

from __future__ import annotations

import functools
from typing import NamedTuple

from torch import Tensor

from fusedopt.distributed import dtensors
from fusedopt.lang import Contents, Rule
from fusedopt.lang.extents import ELEMENTS, Blocks
from fusedopt.state import blocks
from fusedopt.state.types import State


class Encoded(NamedTuple):
    """One state of `param` in the 8-bit format."""

    param: Tensor
    codes: Tensor
    exponents: Tensor
    contents: Contents
    extent: Blocks

    @staticmethod
    def find(state: State, name: str, param: Tensor, rule: Rule, owner: str) -> Encoded | None:
        """The 8-bit form of `name`, if `state` has one. `owner` names the parameter in errors.

        A tensor under `name` itself takes precedence, since only the user can have put it there.
        """
        keys = blocks.keys_of(name)
        present = [key for key in keys if state.get(key) is not None]
        if not present or state.get(name) is not None:
            return None
        if len(present) == 1:
            (absent,) = set(keys).difference(present)
            raise ValueError(f"the state of {owner} has {present[0]!r}, but lacks {absent!r}")
        contents, extent = _contents(rule, name), blocks.blocks_of(param.shape)
        if contents is None or extent is None:
            raise ValueError(
                f"the state of {owner} has {keys[0]!r}, but {rule.name!r} never stores {name!r} "
                f"in 8 bits for a parameter of shape {list(param.shape)}"
            )
        return Encoded(param, state[keys[0]], state[keys[1]], contents, extent)

    def widened(self) -> Tensor:
        """A new fp32 tensor, which is placed as the parameter is."""
        dtensors.check_whole_blocks(self.param, self.extent, "a parameter")
        codes = dtensors.own_part(self.codes, self.param, ELEMENTS)
        exponents = dtensors.own_part(self.exponents, self.param, self.extent)
        values = blocks.widen(codes, exponents, self.contents, self.extent.size)
        return dtensors.as_state(values, self.param, ELEMENTS)


@functools.cache
def _contents(rule: Rule, name: str) -> Contents | None:
    """What the codes of `name` stand for, or None if no variant of the rule has such codes.

    All variants are searched, because the codes may date from before a switch such as `amsgrad`
    changed.
    """
    narrowable = (variant.narrowable for variant in (rule, *rule.variants()))
    return next((each[name] for each in narrowable if name in each), None)
