"""What Triton's compiler makes of the kernels, for GPUs that need not be here."""

import importlib.util
import re
import subprocess
import sys

import pytest

from fusedopt.backends.triton.support import known_inexactness, warn_if_inexact
from tests.support import machine_code
from tests.support.environment import ROOT, environment_without_interpreter, require


def compile_for(target, directory, *flags):
    require(importlib.util.find_spec("triton"), "triton is not installed")
    command = [sys.executable, "-m", "tests.support.triton_aot", target, directory, *flags]
    subprocess.run(command, check=True, cwd=ROOT, env=environment_without_interpreter())
    kernels = {path.name.split("-")[0] for path in directory.iterdir()}
    # Triton 3.8 may reorder the additions that it turns into this instruction.
    assert not [p.name for p in directory.glob("*.llir") if "vector.reduce.fadd" in p.read_text()]
    assert kernels >= {"per_tensor", "elementwise"} | (
        set()
        if flags
        else {"reduce", "grad_status", "elementwise_in_tiles", "reduce_lines", "slab_pass"}
    )


@pytest.mark.ptx
@pytest.mark.parametrize("architecture", [pytest.param(80, marks=pytest.mark.exhaustive), 90, 100])
def test_nvidia(tmp_path, architecture):
    compile_for(f"sm_{architecture}", tmp_path)
    narrow = []
    for path in tmp_path.glob("*.ptx"):
        ptx = path.read_text()
        assert not machine_code.inexact_instructions(ptx), path.name
        # Four elements an access: 16 bytes of fp32, or 8 of a 16-bit type.
        if "elementwise" in path.name and not re.search(r"(ld|st)\.global\.v[24]\.b32", ptx):
            narrow.append(path.name.split("-")[1])
    # The whole catalogue is compiled only for sm_90.
    factored = ["Adafactor", "CAME", "CAME"] if architecture == 90 else ["Adafactor"]
    assert sorted(narrow) == factored, "only means of rows read no element"
    adam = [path.read_text() for path in tmp_path.glob("elementwise-AdamW-fp32-*.ptx")]
    accesses = {tuple(machine_code.wide_accesses(p, way) for way in ("ld", "st")) for p in adam}
    assert accesses == {(2, 0), (4, 3)}, "the statistics and the update"
    assert all("bar.sync" not in ptx for ptx in adam if "sqrt.rn.f32" in ptx), "a transposition"

    import triton

    if reason := known_inexactness(triton.__version__, "cuda", architecture):
        pytest.skip(f"the PTX is exact, but the machine code is known not to be: {reason}")
    for path in tmp_path.glob("*.cubin"):
        assert machine_code.assert_clean_machine_code(path.read_bytes()) == 1


def test_amd(tmp_path):
    """It compiles, with wide loads and no scratch memory. This does not prove it exact."""
    compile_for("gfx942", tmp_path)
    for path in tmp_path.glob("*.amdgcn"):
        assembly = path.read_text()
        assert re.search(r"\.private_segment_fixed_size:\s+0\b", assembly), path.name
        if path.name.startswith("elementwise-AdamW-fp32"):
            assert "global_load_dwordx4" in assembly


def test_the_check_sees_contraction(tmp_path):
    compile_for("sm_90", tmp_path, "--contract")
    (sweep,) = tmp_path.glob("elementwise*.ptx")
    assert "fma.rn.f32" in machine_code.inexact_instructions(sweep.read_text())


def test_pairs_known_to_be_inexact_warn(monkeypatch):
    monkeypatch.delenv("TRITON_PTXAS_BLACKWELL_PATH", raising=False)
    with pytest.warns(UserWarning, match="TRITON_PTXAS_BLACKWELL_PATH"):
        warn_if_inexact("3.6.0", "cuda", 100)
    with pytest.warns(UserWarning, match="AMD"):
        warn_if_inexact("3.6.0+rocm7.0", "hip", "gfx942")
    assert known_inexactness("3.6.0", "cuda", 90) is None
    assert known_inexactness("3.7.0", "hip", "gfx942") is None
    assert known_inexactness("3.10.0", "cuda", 100) is None
