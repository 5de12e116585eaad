"""The CUDA sources under AddressSanitizer and UBSan, over the parity table's sizes and formats."""

import os
import re
import subprocess
import sys

from tests.support.environment import ROOT, require


def run_sanitized(*arguments):
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    require(all(map(os.path.isabs, libraries)), "g++ has no AddressSanitizer")
    environment = dict(os.environ, LD_PRELOAD=" ".join(libraries), ASAN_OPTIONS="detect_leaks=0")
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, text=True, capture_output=True)


def test_parity_table():
    # The sanitizers slow the shim many times over, so each kind of kernel gets one optimizer.
    kinds = "offsets or sizes and Lamb-misaligned or test_storage and Adafactor"
    kinds += " or tiles and SM3-aligned or test_slabs and test_edges"
    kinds += " or short_last_block and AdamW or test_eight_bit_parity and test_tiles and SGDP"
    selection = f"shim and not reversed and ({kinds})"
    files = [f"tests/kernels/test_{name}.py" for name in ("parity", "slabs", "eight_bit_parity")]
    result = run_sanitized("-m", "pytest", "-qsx", *files, "-k", selection)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    assert re.search(r"\b\d{2,} passed", result.stdout)


OVERRUN = """
import torch
from fusedopt.backends.native.library import COMMON_KERNELS
from tests.support import shim
backend, destination = shim.backend(torch.device("cpu")), torch.empty(8, dtype=torch.int64)
backend._engine.use_common_kernels(backend._obtain([COMMON_KERNELS], COMMON_KERNELS).handle)
source, launches = torch.empty(9, dtype=torch.int64), backend._launches(backend._engine)
launches.upload(9)
launches.run(destination.data_ptr(), source.data_ptr(), 0, 0, 0, [])
"""


def test_the_sanitizer_sees_a_kernel_overrun_a_tensor():
    result = run_sanitized("-c", OVERRUN)
    assert "heap-buffer-overflow" in result.stderr
    assert "fusedopt_upload" in result.stderr or "kernels.so" in result.stderr
