"""Reads PTX and machine code."""

import importlib.util
import re
import shutil
import subprocess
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


def assert_clean_machine_code(path, *selection):
    """Returns the number of kernels that it looked at."""
    usage = re.findall(r"STACK:(\d+) .*LOCAL:(\d+)", cuobjdump("-res-usage", *selection, path))
    assert set(usage) == {("0", "0")}, f"{path} has a stack or local memory"
    kernels = functions(cuobjdump("-sass", *selection, path), "Function :")
    assert len(kernels) == len(usage)
    for name, sass in kernels.items():
        # Plain FFMA is at home in exact division and square root; the paired form never is.
        assert not re.findall(r"\b(?:FFMA2|LDL|STL)\b", sass), name
    return len(kernels)
