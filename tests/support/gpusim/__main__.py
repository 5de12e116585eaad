"""Runs Python with two simulated GPUs: python -m tests.support.gpusim SCRIPT | -m MODULE ..."""

import os
import sys
from pathlib import Path

from tests.support import gpusim
from tests.support.environment import ROOT
from tests.support.gpusim import build


def _prepended(variable, *folders):
    return os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get(variable)])])


def main():
    runtime = build.runtime()
    driver = build.driver(runtime)
    environment = os.environ | {
        gpusim.RUNTIME: str(runtime),
        gpusim.DRIVER: str(driver),
        "TRITON_LIBCUDA_PATH": str(driver.parent),
        # Otherwise torch compiles kernels of its own for some operations.
        "TORCH_DISABLE_NATIVE_JIT": "1",
        "PYTHONFAULTHANDLER": "1",
        "PYTHONPATH": _prepended("PYTHONPATH", Path(__file__).with_name("startup"), ROOT),
        "PATH": _prepended("PATH", Path(sys.executable).parent),
    }
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment)


if __name__ == "__main__":
    main()
