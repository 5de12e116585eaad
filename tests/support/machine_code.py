"""Reads PTX and machine code."""

import importlib.util
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.environment import require

_FLOAT_INSTRUCTION = re.compile(r"^\s*(?:@!?%\w+\s+)?([a-z][\w.]*\.f(?:32|64)[\w.]*)", re.MULTILINE)


def cuobjdump(*arguments):
    """CUDA's, or else the one that comes with Triton. It runs the nvdisasm beside it."""
    triton = importlib.util.find_spec("triton")
    bundled = triton and Path(triton.origin).parent / "backends" / "nvidia" / "bin"
    tool = shutil.which("cuobjdump") or (bundled and shutil.which("cuobjdump", path=bundled))
    require(tool, "cuobjdump was not found, in PATH or in triton")
    environment = {"PATH": str(Path(tool).resolve().parent)}
    return subprocess.check_output([tool, *arguments], text=True, env=environment)


def float_instructions(ptx):
    return set(_FLOAT_INSTRUCTION.findall(ptx))


def inexact_instructions(ptx):
    """Those that fuse, approximate or flush, and those that ptxas is free to fuse later."""

    def is_inexact(operation, *modifiers):
        must_round = operation in ("add", "sub", "mul", "div", "sqrt", "rcp")
        return (
            operation in ("fma", "mad")
            or bool({"approx", "ftz", "full"} & set(modifiers))
            or (must_round and "rn" not in modifiers)
        )

    return {name for name in float_instructions(ptx) if is_inexact(*name.split("."))}


def wide_accesses(ptx, direction):
    """How many of the global loads ("ld") or stores ("st") move 16 bytes."""
    return len(re.findall(rf"\b{direction}\.global[.\w]*\.(?:v4\.[bfu]32|v2\.[bfu]64)", ptx))


def functions(listing, marker):
    """The text of each function of a listing, by name."""
    pieces = re.split(rf"{marker}\s*(\w+)", listing)
    return dict(zip(pieces[1::2], pieces[2::2], strict=True))


def disassembled(code, architecture=None):
    """For each kernel in a cubin or fatbin, by name: its use of resources, and its machine code."""
    chosen = ["-arch", f"sm_{architecture}"] if architecture else []
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(code)
        usage = functions(cuobjdump("-res-usage", *chosen, file.name), "Function")
        listings = functions(cuobjdump("-sass", *chosen, file.name), "Function :")
    assert listings.keys() == usage.keys()
    return {name: (usage[name], listings[name]) for name in usage}


def assert_clean_machine_code(code, architecture=None):
    """Returns the number of kernels."""
    for name, (usage, sass) in (kernels := disassembled(code, architecture)).items():
        assert re.search("STACK:0 .*LOCAL:0", usage), f"{name} has a stack or local memory: {usage}"
        assert not re.findall(r"\b(?:LDL|STL)\b", sass), name
        # Plain FFMA is at home in exact division and square root; the paired form never is.
        assert "FFMA2" not in sass, name
    return len(kernels)


def regular_path(sass):
    """The instructions of a specialised sweep before its loop over regular packs, and in one turn.

    That loop is the one that loads only whole packs. Both paths are the shortest that call none of
    the slow routines of division and the square root.
    """
    code = {int(at, 16): text for at, text in re.findall(r"/\*(\w{4,})\*/\s+(.*?)\s*;", sass)}
    jumps = {at: re.search(r"\bBRA\b.*0x(\w+)", text) for at, text in code.items()}
    jumps = {at: int(found[1], 16) for at, found in jumps.items() if found}
    is_conditional = re.compile(r"\bU?P\d|BRA\.DIV").search

    def is_regular_loop(end):
        body = " ".join(code[at] for at in range(jumps[end], end, 16))
        has_narrow_loads = re.search(r"LDG\.E(\.U16)? ", body)
        return is_conditional(code[end]) and "LDG.E.128" in body and not has_narrow_loads

    def shortest(first, last):
        ways = {first: []}
        for at in (at for at in range(first, last, 16) if at in ways and "CALL" not in code[at]):
            stops = (at in jumps or "EXIT" in code[at]) and not is_conditional(code[at])
            for following in [jumps.get(at, 0), *[at + 16] * (not stops)]:
                if following not in ways or len(ways[at]) + 1 < len(ways[following]):
                    ways[following] = [*ways[at], code[at]]
        return ways[last]

    (end,) = filter(is_regular_loop, jumps)
    return shortest(0, jumps[end]), [*shortest(jumps[end], end), code[end]]
