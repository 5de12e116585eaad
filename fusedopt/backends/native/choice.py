"""Decides which libraries serve a program in a storage format, and which are built ahead.

A program has libraries of three sorts, all with the same bits:

    specialised  for one format. It is the fastest, so a large step compiles it.
    general      for any format. A small step compiles it, and then never waits again.
    full         the general one, with further loops for the common formats. It is built ahead.

A CUDA library holds one kernel for each stage, so there the full library is the general one. 8-bit
state has general and full libraries of its own, because its threads must agree on each block's
exponent.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator

from fusedopt.backends.native import codegen
from fusedopt.backends.native.library import Library
from fusedopt.backends.tables.layout import KernelFormat
from fusedopt.lang.extents import ELEMENTS
from fusedopt.lang.program import Program
from fusedopt.state.formats import Master
from fusedopt.state.number_formats import Encoding

_FP32, _BF16, _FP16 = Encoding.FP32, Encoding.BF16, Encoding.FP16
_STOCHASTIC, _EIGHT_BIT = Encoding.BF16_STOCHASTIC, Encoding.EIGHT_BIT
FP32 = KernelFormat(_FP32, _FP32, _FP32, Master.NONE)
_COMMON_FORMATS = (
    FP32,
    KernelFormat(_BF16, _BF16, _FP32, Master.COPY),
    KernelFormat(_STOCHASTIC, _BF16, _STOCHASTIC, Master.NONE),
    KernelFormat(_FP32, _FP32, _EIGHT_BIT, Master.NONE),
    KernelFormat(_BF16, _BF16, _EIGHT_BIT, Master.COPY),
    KernelFormat(_STOCHASTIC, _BF16, _EIGHT_BIT, Master.NONE),
)
#: AdamW and the gradient statistics are shipped specialised for these as well.
_ADAMWS_FORMATS = (
    *_COMMON_FORMATS,
    KernelFormat(_STOCHASTIC, _BF16, _FP32, Master.NONE),
    KernelFormat(_BF16, _BF16, _FP32, Master.SPLIT),
    KernelFormat(_BF16, _BF16, _STOCHASTIC, Master.COPY),
    KernelFormat(_FP16, _FP16, _FP32, Master.COPY),
)


@functools.cache
def as_seen_by(program: Program, given: KernelFormat) -> KernelFormat:
    """`given` with fp32 for all that `program` never touches, so that fewer libraries serve it."""
    stages = (stage for stage in program.stages if stage.extent == ELEMENTS)
    used = functools.reduce(int.__or__, (stage.reads | stage.writes for stage in stages), 0)
    if not used & 1:
        given = given._replace(param=_FP32, master=Master.NONE)
    if not used & 2:
        given = given._replace(grad=_FP32)
    can_narrow = program.rule.narrowable if given.state == _EIGHT_BIT else program.rule.state
    return given if can_narrow else given._replace(state=_FP32)


class Libraries:
    """The three sorts for one format, which must be `as_seen_by` the program."""

    def __init__(self, program: Program, own: KernelFormat, engine: str) -> None:
        has_codes = own.state == _EIGHT_BIT
        seen = dict.fromkeys(as_seen_by(program, each) for each in _COMMON_FORMATS)
        loops = [
            each for each in seen if engine == "cpu" and (each.state == _EIGHT_BIT) == has_codes
        ]
        any_format = f"AnyFormat<{str(has_codes).lower()}>"
        library = functools.partial(
            Library, codegen.identifier_of(program), codegen.source_of(program)
        )
        self.specialised = library((_type_of(own),))
        self.general = library((any_format,))
        self.full = library((*map(_type_of, loops), any_format))
        #: Those that have a loop for this very format.
        self.fastest = [self.specialised, *[self.full] * (own in loops)]
        self.all = list(dict.fromkeys([self.specialised, self.full, self.general]))


def to_build_ahead(programs: Iterable[Program], engine: str) -> Iterator[Library]:
    """Libraries with which no step of `programs` needs a compiler, whatever its formats."""
    for program in programs:
        is_adamws = program.name in ("adam", "grad_statistics")
        found = {}
        for each in _ADAMWS_FORMATS:
            libraries = Libraries(program, as_seen_by(program, each), engine)
            # Loops for tracking, and again for averaging, would each double the time of a build.
            is_extended = program.tracks_norms or program.rule.unwrapped is not program.rule
            found[libraries.general if is_extended else libraries.full] = True
            if is_adamws and libraries.full not in libraries.fastest:
                found[libraries.specialised] = True
        yield from found


def _type_of(given: KernelFormat) -> str:
    encodings = (f"Encoding::{codegen.constant_name(Encoding(each).name)}" for each in given[:3])
    master = codegen.constant_name(Master(given.master).name)
    return f"FixedFormat<{', '.join(encodings)}, Master::{master}>"
