"""The PTX that nvcc, NVRTC and Triton really emit, executed against the reference."""

import importlib.util
import struct
import subprocess
import sys

import numpy as np
import pytest

from fusedopt.backends import selection
from fusedopt.backends.native import nvrtc
from fusedopt.backends.native.cuda import CudaBackend
from tests.support.environment import ROOT, environment_without_interpreter, require
from tests.support.gpusim import kernels
from tests.support.ptx import checks
from tests.support.ptx.machine import Machine
from tests.support.ptx.parser import parse
from tests.support.targets import GPU_NVCC, GPU_NVRTC, GPU_TRITON, OnlyNvrtc, Target


def simulated(*targets):
    """Runs the test through each target's own launcher, on the simulated GPU."""
    marks = [pytest.mark.ptx, pytest.mark.simulated, pytest.mark.simulate_triton]
    cases = [pytest.param(target, marks=marks, id=target.id) for target in targets]
    return pytest.mark.parametrize("target", cases)


#: Between them, these have both compilers and both sorts of library, as a default installation has.
each_compiler = simulated(GPU_NVCC, GPU_NVRTC.specialised(), GPU_TRITON)


@simulated(GPU_NVCC.specialised(), GPU_NVRTC)
@pytest.mark.parametrize("storage", ["bf16-master", "bf16-stochastic", "bf16-stochastic-8bit"])
def test_exact_in_the_other_sort_of_library(target, storage):
    check = checks.assert_exact_in_eight_bits if "8bit" in storage else checks.assert_exact
    check(target, "AdamW", storage)


@each_compiler
@pytest.mark.parametrize("case", checks.CASES, ids="-".join)
def test_exact(target, case):
    checks.assert_exact(target, *case)


@each_compiler
@pytest.mark.parametrize("case", checks.SLAB_CASES, ids="-".join)
def test_exact_on_slabs(target, case):
    checks.assert_exact_on_slabs(target, *case)


@each_compiler
@pytest.mark.parametrize("case", checks.EIGHT_BIT_CASES, ids=lambda c: "-".join(map(str, c)))
def test_exact_in_eight_bits(target, case):
    checks.assert_exact_in_eight_bits(target, *case)


@each_compiler
def test_exact_reports(target):
    checks.assert_reports_exact(target)


@simulated(GPU_NVRTC, GPU_TRITON)
def test_a_users_sums_keep_their_order(target):
    checks.assert_a_users_sums_keep_their_order(target)


@each_compiler
@pytest.mark.parametrize("case", checks.LEAST_TRAFFIC, ids=lambda c: "-".join([*c[:2], *c[2]]))
def test_the_fewest_bytes_move_in_the_widest_accesses(target, case):
    elements = 4 if target == GPU_TRITON else 8
    checks.assert_least_traffic(kernels.machine, target, case, elements)


def test_the_same_under_the_triton_of_the_usual_environment():
    """The simulated GPU's environment has another release of Triton."""
    require(importlib.util.find_spec("triton"), "triton is not installed")
    command = [sys.executable, "-m", "tests.support.ptx.checks", "sm_90"]
    subprocess.run(command, check=True, cwd=ROOT, env=environment_without_interpreter())


@pytest.mark.ptx
@pytest.mark.simulated
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("div.rn.f32", "div.full.f32", "InexactError"), ("sub.rn.f32", "add.rn.f32", "differ")],
)
def test_tampered_ptx_is_noticed(monkeypatch, old, new, message):
    def load(device):
        return kernels.interpreted(CudaBackend(device, OnlyNvrtc))

    def tampered(library, name, member=nvrtc.member):
        contents = member(library, name)
        return contents.replace(old.encode(), new.encode()) if name == "ptx" else contents

    monkeypatch.setitem(selection.LOADERS, new, load)
    monkeypatch.setattr(nvrtc, "member", tampered)
    with pytest.raises((AssertionError, RuntimeError), match=message):
        checks.assert_exact(Target("tampered", new, "cuda"), "AdamW", "fp32")


THROUGH_SHARED_MEMORY = """
.shared .align 4 .b8 cell[4];
.entry seven(.param .u64 seven_param_0)
{
    ld.param.u64 %rd1, [seven_param_0];
    st.shared.b32 [cell], 7;
    bar.sync 0;
    ld.shared.b32 %r1, [cell];
    st.global.b32 [%rd1], %r1;
    ret;
}
"""


def result_of(ptx):
    result = np.zeros(1, np.int32)
    Machine().launch(parse(ptx)["seven"](), [1], 32, [struct.pack("Q", result.ctypes.data)])
    return result[0]


@pytest.mark.parametrize("space", ["shared", "shared::cta"])
def test_the_interpreter_knows_both_names_of_shared_memory(space):
    assert result_of(THROUGH_SHARED_MEMORY.replace("st.shared", f"st.{space}")) == 7


@pytest.mark.parametrize(
    ("known", "unknown"),
    [
        ("st.shared.b32", "st.shared::cluster.b32"),
        ("ld.shared.b32", "ld.local.b32"),
        ("st.global.b32", "st.release.gpu.global.b32"),
        ("bar.sync", "bar.arrive"),
        ("ld.shared.b32 %r1, [cell]", "popc.b32 %r1, 7"),
    ],
)
def test_the_interpreter_refuses_an_unknown_instruction(known, unknown):
    with pytest.raises(NotImplementedError, match=unknown.split()[0]):
        result_of(THROUGH_SHARED_MEMORY.replace(known, unknown))
