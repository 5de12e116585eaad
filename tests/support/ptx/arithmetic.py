"""The instructions that only compute, on NumPy vectors with a lane for each thread."""

import operator

import numpy as np

TYPES = {"pred": np.dtype(np.uint8)} | {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}")
    for letter, kind in {"b": "u", "u": "u", "s": "i", "f": "f"}.items()
    for bits in (8, 16, 32, 64)
    if (letter, bits) != ("f", 8)
}


class InexactError(Exception):
    """An instruction whose result PTX leaves open, or that does not round each operation."""


def from_bits(bits, type_name):
    dtype = TYPES[type_name]
    return bits.astype(f"u{dtype.itemsize}").view(dtype)


def to_bits(values):
    """Registers are 64 bits wide here. Signed values are extended, as narrow loads require."""
    return (values.view(f"u{values.itemsize}") if values.dtype.kind == "f" else values).astype(
        np.uint64
    )


_ROUNDED = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "sqrt": np.sqrt,
    "rcp": lambda x: 1 / x,
}
_INTEGER = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "neg": operator.neg,
    "min": np.minimum,
    "max": np.maximum,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}


def _compare(test, a, b):
    unordered = (a != a) | (b != b)
    if test in ("nan", "num"):
        return unordered == (test == "nan")
    holds = getattr(operator, test[:2])(a, b)
    return holds | unordered if test.endswith("u") else holds & ~unordered


def _halves(bits):
    return [from_bits(bits >> np.uint64(shift), "f16") for shift in (0, 16)]


def _permuted(low, high, selectors):
    """Each nibble picks one of the eight bytes. If its top bit is set, the byte's sign fills it."""
    pool, result = high.astype(np.uint64) << np.uint64(32) | low, np.zeros_like(low)
    for place in range(4):
        nibble = selectors >> 4 * place & 0xF
        byte = (pool >> (8 * (nibble & 7)).astype(np.uint64)).astype(np.uint32) & 0xFF
        result = result | np.where(nibble < 8, byte, (byte >> 7) * 0xFF) << 8 * place
    return result


def compute(operation, modifiers, sources):
    """`sources` are raw bits. Returns the values of the destination, or of each of two."""
    *options, type_name = modifiers
    if type_name == "f16x2" and operation == "setp":
        return [_compare(*options, *pair) for pair in zip(*map(_halves, sources), strict=True)]
    values = [from_bits(source, type_name) for source in sources]
    match operation, options:
        case ("mov", []) | ("cvta", ["to", "global"]):
            return values
        case "selp", []:
            return [np.where(sources[2] != 0, *values[:2])]
        case "setp", [test]:
            return [_compare(test, *values)]
        case "not", [] if type_name == "pred":
            return [values[0] == 0]
        case "cvt", ["rn", "f16x2"]:
            high, low = (to_bits(value.astype(np.float16)) for value in values)
            return [high << np.uint64(16) | low]
        case "cvt", [target] | ["rn" | "rzi", target]:
            return [values[0].astype(TYPES[target])]
        case "neg" | "abs", []:
            return [getattr(operator, operation)(values[0])]
        case "min" | "max", [] if type_name.startswith("f"):
            return [getattr(np, f"f{operation}")(*values)]
        case _, ["rn"] if operation in _ROUNDED:
            return [_ROUNDED[operation](*values)]
        case _ if type_name.startswith("f"):
            raise InexactError(".".join([operation, *modifiers]))
        case "shl" | "shr", []:
            shift = operator.lshift if operation == "shl" else operator.rshift
            return [shift(values[0], values[1])]
        case "bfe", [] if type_name in ("u32", "s32"):
            return [values[0] << 32 - values[1] - values[2] >> 32 - values[2]]
        case "prmt", []:
            return [_permuted(*values)]
        case "mul" | "mad", ["wide"]:
            wide = f"{type_name[0]}{2 * int(type_name[1:])}"
            product = values[0].astype(TYPES[wide]) * values[1].astype(TYPES[wide])
            return [product + from_bits(sources[2], wide) if operation == "mad" else product]
        case _, [] | ["lo"] if operation in _INTEGER:
            return [_INTEGER[operation](*values)]
    raise NotImplementedError(".".join([operation, *modifiers]))
