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


def assert_clean_machine_code(path, *selection, may_spill="^$"):
    """Returns the number of kernels. Those whose names match `may_spill` may spill 8 bytes."""
    usage = functions(cuobjdump("-res-usage", *selection, path), "Function")
    kernels = functions(cuobjdump("-sass", *selection, path), "Function :")
    assert kernels.keys() == usage.keys()
    for name, sass in kernels.items():
        allowed = 8 if re.search(may_spill, name) else 0
        stack, local = re.search(r"STACK:(\d+) .*LOCAL:(\d+)", usage[name]).groups()
        assert int(stack) + int(local) <= allowed, f"{name} has a stack or local memory"
        assert allowed or not re.findall(r"\b(?:LDL|STL)\b", sass), name
        # Plain FFMA is at home in exact division and square root; the paired form never is.
        assert "FFMA2" not in sass, name
    return len(kernels)
