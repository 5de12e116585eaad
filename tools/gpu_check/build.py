"""Builds what `pip install` would on this machine, in place: python -m tools.gpu_check.build 9.0"""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

from tools import cmake

ROOT = Path(__file__).resolve().parents[2]


def build(architecture: str) -> None:
    """After a failed build this leaves no module, so that an old one cannot pass for new."""
    package, folder = ROOT / "fusedopt", ROOT / "build/gpu-check-cmake"
    # Without its stamp, `make` builds its own module again.
    for path in (*package.glob("_native*.so"), *ROOT.glob("*/.built")):
        path.unlink()
    shutil.rmtree(package / "libraries", ignore_errors=True)
    cmake.build(ROOT, folder, "all", f"{architecture}+PTX")
    cmake.install(folder, package)


if __name__ == "__main__":
    build(sys.argv[1])
