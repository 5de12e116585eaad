"""Prints the layout of the tables as csrc/generated/layout.h."""

from __future__ import annotations

import hashlib

from fusedopt.backends.native.codegen import constant_name, generated_file
from fusedopt.backends.tables import layout
from fusedopt.lang.extents import BLOCK, SHORT_BLOCK
from fusedopt.plan import status, tiles
from fusedopt.state import blocks
from fusedopt.state.formats import Master
from fusedopt.state.number_formats import Encoding

_SHARED = {
    tiles: "CHUNK LANES FOLD_LANES TILE_ROWS TILE_COLUMNS SLAB",
    layout: "SLAB_BUFFERS LINES_WORDS",
    status: "SKIP_BYTE STATUS_BYTES SPIKE_WINDOW LEAST_NORMS",
    blocks: "BLOCK_STRIDE UPWARD_SHIFT STEP_STRIDE",
}
_CONSTANTS = {
    **{name: vars(module)[name] for module, names in _SHARED.items() for name in names.split()},
    "BLOCK": BLOCK,
    "SHORT_BLOCK": SHORT_BLOCK,
    **{f"{contents.name}_DROPPED": bits for contents, bits in blocks.DROPPED_BITS.items()},
    **{f"{contents.name}_OCTAVES": count for contents, count in blocks.OCTAVES_BELOW.items()},
    **{f"{contents.name}_HEADROOM": bits for contents, bits in blocks.HEADROOM.items()},
}
_ENUMS = layout.Column, Encoding, Master, layout.Opcode, layout.Per, status.When, status.History


def _named(name: str, value: int) -> str:
    return f"{constant_name(name)} = {value:d}"


def _definitions() -> list[str]:
    lines = [*(f"constexpr int {_named(*constant)};" for constant in _CONSTANTS.items()), ""]
    for enum in _ENUMS:
        # A column indexes a row, so it has to convert to an int.
        title = enum.__name__ if enum is layout.Column else f"class {enum.__name__} : int"
        lines += [f"enum {title} {{", *(f"  {_named(m.name, m)}," for m in enum), "};", ""]
    for record in (layout.KernelOffsets, layout.SlabInstruction):
        fields = (f"  int64_t {name};" for name in record._fields)
        lines += [f"struct {record.__name__} {{", *fields, "};", ""]
    return lines


#: The native module carries the digest that it was built with, and is refused if that differs.
DIGEST = hashlib.sha256(repr(_definitions()).encode()).hexdigest()[:12]


def text() -> str:
    body = [f'constexpr const char* kLayoutDigest = "{DIGEST}";', "", *_definitions()]
    preamble = ["#pragma once", "", '#include "core/basics.h"', ""]
    return generated_file(layout.__name__, preamble, body)
