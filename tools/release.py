"""Builds what a release publishes: the source archive, a manylinux wheel and a pure-Python wheel.

Both wheels are built from the archive, which shows that it is complete.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
#: From the T4 to Blackwell. A GPU also runs the code of an earlier one with its first number.
GPUS = "7.5;8.0;9.0;10.0;12.0+PTX"


def _run(*arguments: str | Path, **variables: str) -> None:
    # auditwheel looks for patchelf in PATH, and a virtual environment need not be activated.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    environment = os.environ | variables | {"PATH": path}
    subprocess.run([sys.executable, "-m", *arguments], env=environment, check=True)


def build(out: Path, rules: str = "all", gpus: str = GPUS) -> list[Path]:
    """Return the archive, the manylinux wheel and the pure-Python wheel."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _run("build", "--quiet", "--sdist", "--no-isolation", "--outdir", folder / "source", ROOT)
        (archive,) = (folder / "source").iterdir()
        wheel = "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation", "--no-cache-dir"
        kernels = dict(FUSEDOPT_RULES=rules, FUSEDOPT_CUDA="ON", TORCH_CUDA_ARCH_LIST=gpus)
        _run(*wheel, "--wheel-dir", folder / "linux", archive, **kernels)
        _run(*wheel, "--wheel-dir", folder / "pure", archive, FUSEDOPT_NATIVE="OFF")
        # torch brings libgomp. A second copy would start a second pool of threads beside torch's.
        repair = "auditwheel", "repair", "--exclude", "libgomp.so.1"
        _run(*repair, "--wheel-dir", folder / "manylinux", *(folder / "linux").iterdir())
        out.mkdir(parents=True, exist_ok=True)
        built = [archive, *(folder / "manylinux").iterdir(), *(folder / "pure").iterdir()]
        return [Path(shutil.copy(path, out)) for path in built]


def main() -> None:
    parser = argparse.ArgumentParser(prog="make release", description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="a folder")
    parser.add_argument("--rules", default="all", help="as in FUSEDOPT_RULES")
    parser.add_argument("--gpus", default=GPUS, help="as in TORCH_CUDA_ARCH_LIST")
    for path in build(**vars(parser.parse_args())):
        print(f"{path}: {path.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
