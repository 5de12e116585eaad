"""Runs a kernel block by block, all threads of a block at once, on this process's memory."""

import ctypes
import functools
import re
from collections import Counter

import numpy as np

from tests.support.ptx.arithmetic import TYPES, compute, from_bits, to_bits

_TOGETHER = {"bar", "shfl", "redux", "ldmatrix"}
_SHARED_BYTES = 49152

#: The forms that this file executes. arithmetic.py refuses what it does not know of the others.
_KNOWN_FORMS = {
    "ld": r"(param\.|global\.|shared(::cta)?\.)?(v[24]\.)?[bfsu]\d+",
    "st": r"(global\.|shared(::cta)?\.)?(v[24]\.)?[bfsu]\d+",
    "ldmatrix": r"sync\.aligned\.m8n8\.x[124]\.shared(::cta)?\.b16",
    "shfl": r"sync\.(bfly|idx)\.b32",
    "redux": r"sync\.max\.[su]32",
    "bar": "sync",
    "bra": "(uni)?",
    "ret": "",
}


class Machine:
    def __init__(self):
        #: Address ranges in which to count traffic.
        self.watched = []
        #: Bytes moved in those ranges, by "ld" or "st" and the width of the access.
        self.traffic = Counter()
        #: Instructions executed, summed over threads.
        self.executed = 0

    def launch(self, kernel, grid, threads, arguments):
        """`arguments` holds the bytes of each parameter."""
        buffers = [np.frombuffer(argument, np.uint8).copy() for argument in arguments]
        symbols = {n: b.ctypes.data for n, b in zip(kernel.parameters, buffers, strict=True)}
        symbols |= {name: i * _SHARED_BYTES for i, name in enumerate(kernel.shared)}
        with np.errstate(all="ignore"):
            for x, y in np.ndindex(*(*grid, 1)[:2]):
                place = {"%ctaid.x": x, "%ctaid.y": y, "%nctaid.y": (*grid, 1)[1]}
                _Block(self, kernel, threads, symbols | place).run()


class _Block:
    def __init__(self, machine, kernel, threads, symbols):
        self.machine, self.kernel, self.threads = machine, kernel, threads
        self.registers = {
            name: np.full(threads, value, np.uint64) for name, value in symbols.items()
        }
        self.registers["%tid.x"] = np.arange(threads, dtype=np.uint64)
        self.shared = np.full(len(kernel.shared) * _SHARED_BYTES, 0xFF, np.uint8)

    def run(self):
        """The threads that are furthest behind go first; those at a barrier wait for the rest."""
        code = self.kernel.instructions
        end = len(code)
        waits = np.array([instruction.operation in _TOGETHER for instruction in code] + [True])
        counters = np.zeros(self.threads, int)
        while (counters < end).any():
            free = counters[~waits[counters]]
            at = free.min() if len(free) else counters.min()
            guard, operation, modifiers, operands = code[at]
            _check_form(operation, modifiers)
            (lanes,) = np.nonzero(counters == at)
            together = self.threads if operation == "bar" else 32 if waits[at] else 1
            assert len(lanes) % together == 0, "some threads miss a barrier"
            counters[lanes] += 1
            self.machine.executed += len(lanes)
            if guard is not None:
                lanes = lanes[(self.read(guard.lstrip("!"), lanes) != 0) != guard.startswith("!")]
            if operation in ("bra", "ret"):
                counters[lanes] = self.kernel.labels[operands[0]] if operands else end
            elif len(lanes) and operation != "bar":
                self.execute(operation, modifiers, operands, lanes)

    def read(self, operand, lanes):
        if operand in self.registers:
            return self.registers[operand][lanes]
        return np.full(len(lanes), _constant(operand), np.uint64)

    def write(self, register, lanes, values):
        if register not in self.registers:
            self.registers[register] = self.read("%r0", range(self.threads))
        self.registers[register][lanes] = to_bits(values)

    def execute(self, operation, modifiers, operands, lanes):
        target, *sources = operands
        if operation in ("ld", "st"):
            return self.access(operation, modifiers, operands, lanes)
        if operation == "ldmatrix":
            return self.load_matrices(modifiers, target, sources[0], lanes)
        if operation == "mov" and tuple in (type(target), type(sources[0])):
            return self.repack(TYPES[modifiers[-1]].itemsize * 8, target, sources[0], lanes)
        bits = [self.read(source, lanes) for source in sources]
        if modifiers[-1] == "pred":
            bits = [(source != 0).astype(np.uint64) for source in bits]
        if (operation, *modifiers[:2]) == ("shfl", "sync", "bfly"):
            assert (bits[2] == 31).all()
            results = [
                bits[0][np.arange(len(lanes)) ^ bits[1].astype(int)],
                np.ones(len(lanes), bool),
            ]
        elif (operation, *modifiers[:2]) == ("shfl", "sync", "idx"):
            assert (bits[2] == 31).all()
            own_warp = np.arange(len(lanes)) // 32 * 32
            results = [bits[0][own_warp + bits[1].astype(int) % 32], np.ones(len(lanes), bool)]
        elif (operation, *modifiers[:2]) == ("redux", "sync", "max"):
            results = [from_bits(bits[0], modifiers[-1]).reshape(-1, 32).max(1).repeat(32)]
        else:
            results = compute(operation, modifiers, bits)
        for register, result in zip(target.split("|"), results, strict=False):
            self.write(register, lanes, result)

    def repack(self, bits, target, source, lanes):
        parts = target if isinstance(target, tuple) else source
        width = bits // len(parts)
        if parts is target:
            for i, part in enumerate(parts):
                self.write(part, lanes, self.read(source, lanes) >> i * width & 2**width - 1)
        else:
            shifted = [
                (self.read(p, lanes) & 2**width - 1) << i * width for i, p in enumerate(parts)
            ]
            self.write(target, lanes, sum(shifted))

    def addresses(self, operand, lanes, shared):
        base, _, offset = operand[1:-1].partition("+")
        addresses = self.read(base, lanes).astype(np.int64) + int(offset or 0)
        if shared:
            addresses &= 0xFFFF_FFFF
            assert addresses.max() < len(self.shared)
        return addresses + (self.shared.ctypes.data if shared else 0)

    def access(self, operation, modifiers, operands, lanes):
        registers, address = operands if operation == "ld" else operands[::-1]
        registers = (registers,) if isinstance(registers, str) else registers
        dtype = TYPES[modifiers[-1]]
        width = len(registers) * dtype.itemsize
        addresses = self.addresses(address, lanes, modifiers[0].startswith("shared"))
        assert not (addresses % width).any(), "a misaligned access"
        for start, end in self.machine.watched:
            if count := np.count_nonzero((start <= addresses) & (addresses < end)):
                self.machine.traffic[operation, width] += count * width
        memory, indices = _window(addresses, width, dtype)
        for i, register in enumerate(registers):
            if operation == "ld":
                self.write(register, lanes, memory[indices + i])
            else:
                memory[indices + i] = from_bits(self.read(register, lanes), modifiers[-1])

    def load_matrices(self, modifiers, registers, address, lanes):
        """Eight threads name the 16-byte rows of each matrix; four threads share each row."""
        rows = self.addresses(address, lanes, shared=True)
        for i, register in enumerate(registers):
            own = rows[lanes // 32 * 32 + 8 * i + lanes % 32 // 4] + 4 * (lanes % 4)
            memory, indices = _window(own, 4, TYPES["u32"])
            self.write(register, lanes, memory[indices])


@functools.cache
def _check_form(operation, modifiers):
    if not re.fullmatch(_KNOWN_FORMS.get(operation, ".*"), ".".join(modifiers)):
        raise NotImplementedError(".".join([operation, *modifiers]))


@functools.cache
def _constant(operand):
    """The bits of a number, or of a register that has not been written."""
    if re.fullmatch(r"%[a-z]+\d+", operand):
        # Legal, where the value goes unused. This one would be noticed if it did not.
        return 0x7FF5_5555_7FD5_5555
    is_float = operand[:2] in ("0f", "0d")
    return (int(operand[2:], 16) if is_float else int(operand.rstrip("U"), 0)) % 2**64


def _window(addresses, width, dtype):
    """An array over this process's memory that spans `addresses`, and their indices in it."""
    first = int(addresses.min())
    span = (ctypes.c_char * (int(addresses.max()) + width - first)).from_address(first)
    return np.frombuffer(span, dtype), (addresses - first) // dtype.itemsize
