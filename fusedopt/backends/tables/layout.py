"""The one definition of the tables, which are all that a kernel knows about its tensors.

Triton imports these numbers, and `make generate` prints them as csrc/generated/layout.h.

A table has one row of 64-bit words for each tensor. Every row starts with the `Column`s, and what
follows the slots depends on the table:

    elements  the addresses of `Program.scalars`, then the lengths that the rule asks for
    lines     a `Lines` record of partial results for each term
    tiles     the numbers of rows and columns of a matrix, then a `Lines` record for each operand
    slabs     the three numbers of a `slabs.Slabs`, then the address of each array that a pass
              loads or stores, or a `Lines` record where it gathers

A rule with a `transform` has one more slot after its state: the scratch memory that is transformed.

With 8-bit state, the slots hold the codes. A row of elements or of tiles then ends with one more
word for each slot after the gradient: the address of its exponents, or 0 if it has none.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from fusedopt.lang.extents import ELEMENTS
from fusedopt.state.formats import ParamFormat
from fusedopt.state.number_formats import Encoding

#: How many buffers of `SLAB` floats a pass may use. Ten, with a spare and padding, fit in the 48 KB
#: of shared memory that a CUDA block gets by default.
SLAB_BUFFERS = 10
#: The words of a `Lines` record: an address, then the three numbers of a `tiles.Spacing`.
LINES_WORDS = 4


class Column(IntEnum):
    NUMEL = 0
    #: The number of the tensor's first chunk, tile or slab. These are numbered through the table.
    FIRST_CHUNK = 1
    #: The index of the first option of the tensor's group.
    OPTIONS = 2
    #: The parameter's index in the arrays of per-tensor sums.
    PARAM_INDEX = 3
    #: Two words that stochastic rounding needs: see `Numbering` in csrc/core/table.h.
    NUMBERING = 4
    #: From here on, the columns hold addresses.
    STEP = 6
    MASTER = 7
    #: The first slot. For elements, the slots are the parameter, the gradient and the state.
    PARAM = 8
    GRAD = 9
    STATE = 10


class KernelOffsets(NamedTuple):
    """A kernel's argument, with each address given as a byte offset into the step's workspace."""

    table: int
    rows: int
    width: int
    chunks: int
    longest_chunk: int
    # These four are a `KernelFormat`.
    param: int
    grad: int
    state: int
    master: int
    #: How many elements of 8-bit state share an exponent, or 0 if the table has no such state.
    block: int
    options: int
    coefficients: int
    partials: int
    sums: int
    param_count: int
    #: The offset of the array with each parameter's sum of squared gradients, or 0 if the step does
    #: not compute it.
    grad_squares: int
    when: int


class Opcode(IntEnum):
    """What an instruction of a pass does with the buffers of a slab."""

    #: Runs a stage.
    RUN = 0
    #: These copy between a buffer and the slab's part of an array in memory.
    LOAD = 1
    STORE = 2
    #: These give each element the value of its line. `GATHER` reads lines that are not local from
    #: memory, and `SPREAD` reads local lines from a buffer.
    GATHER = 3
    SPREAD = 4
    #: Combines the values in a buffer, in place, until one is left for each `Per`.
    REDUCE = 5
    #: Adds the values of the slab's lines to the running totals of a sum over a chunk of lines.
    ACCUMULATE = 6


class Per(IntEnum):
    """What a buffer has one value for. Each tile of a slab has columns of its own."""

    ELEMENT = 0
    ROW = 1
    COLUMN = 2
    TILE = 3
    SLAB = 4
    CHUNK = 5


class SlabInstruction(NamedTuple):
    """An instruction of passes.py, as the native back ends find it in the workspace."""

    opcode: int
    per: int
    #: Each of these packs a list of buffers, with four bits for each and the first in the lowest.
    sources: int
    targets: int
    #: The stage to run, or the column that describes the array in memory.
    operand: int
    is_peak: int
    #: For `RUN`, the byte offset of the stage's coefficients from `KernelOffsets.coefficients`.
    coefficients: int


class KernelFormat(NamedTuple):
    """The `Encoding` of the parameter, of the gradient and of the state, and the `Master`."""

    param: int
    grad: int
    state: int
    master: int


def kernel_format(param_format: ParamFormat) -> KernelFormat:
    param, grad, *others = (
        s.numbers for s in param_format.tensors.values() if s.extent == ELEMENTS
    )
    # Kernels take one encoding for the state, and know which slots stay in fp32 regardless.
    narrow = any(numbers.stochastic for numbers in others)
    state = Encoding.BF16_STOCHASTIC if narrow else Encoding.FP32
    state = Encoding.EIGHT_BIT if param_format.eight_bit else state
    return KernelFormat(
        int(param.encoding), int(grad.encoding), int(state), int(param_format.master)
    )
