"""The PTX that nvcc and Triton really emit, executed against the reference."""

import importlib.util
import subprocess
import sys

import pytest

from tests.support.environment import ROOT, environment_without_interpreter, require
from tests.support.ptx import backends, checks
from tests.support.ptx.arithmetic import InexactError
from tests.support.ptx.machine import Machine


@pytest.fixture
def machine():
    require(importlib.util.find_spec("fusedopt._cuda"), "fusedopt was built without nvcc")
    return Machine()


@pytest.mark.parametrize("case", checks.CASES, ids="-".join)
def test_nvcc_is_exact(machine, case):
    checks.assert_exact(checks.register(backends.NvccPtxBackend(machine)), *case)


@pytest.mark.parametrize("case", checks.SLAB_CASES, ids="-".join)
def test_nvcc_is_exact_on_slabs(machine, case):
    checks.assert_exact_on_slabs(checks.register(backends.NvccPtxBackend(machine)), *case)


@pytest.mark.parametrize("case", checks.EIGHT_BIT_CASES, ids="-".join)
def test_nvcc_is_exact_in_eight_bits(machine, case):
    checks.assert_exact_in_eight_bits(checks.register(backends.NvccPtxBackend(machine)), *case)


def test_nvcc_reports_exactly(machine):
    checks.assert_reports_exact(checks.register(backends.NvccPtxBackend(machine)))


@pytest.mark.parametrize("case", checks.LEAST_TRAFFIC, ids=lambda c: "-".join([*c[:2], *c[2]]))
def test_nvcc_moves_the_fewest_bytes_in_the_widest_accesses(machine, case):
    checks.assert_least_traffic(machine, checks.register(backends.NvccPtxBackend(machine)), case)


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [("div.rn.f32", "div.full.f32", InexactError), ("sub.rn.f32", "add.rn.f32", AssertionError)],
)
def test_tampered_ptx_is_noticed(machine, monkeypatch, old, new, error):
    genuine = backends.cuobjdump
    monkeypatch.setattr(backends, "cuobjdump", lambda *args: genuine(*args).replace(old, new))
    with pytest.raises(error):
        checks.assert_exact(checks.register(backends.NvccPtxBackend(machine)), "AdamW", "fp32")


def test_triton_is_exact_and_moves_the_fewest_bytes():
    require(importlib.util.find_spec("triton"), "triton is not installed")
    command = [sys.executable, "-m", "tests.support.ptx.checks", "sm_90"]
    subprocess.run(command, check=True, cwd=ROOT, env=environment_without_interpreter())
