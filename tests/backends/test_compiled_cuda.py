"""What nvcc made of csrc/cuda: the very module that is installed."""

import importlib.util
import re
import shutil
import subprocess

import pytest

from fusedopt.lang import Contents
from fusedopt.lang.extents import ELEMENTS
from fusedopt.optim import COMPILED_RULES, compiled_programs
from tests.support import machine_code
from tests.support.environment import ROOT, require

ARCHITECTURES = ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120"]
PROGRAMS = [
    p for rule in COMPILED_RULES for p, in_full in compiled_programs(rule).items() if in_full
]
STAGES = [stage for program in PROGRAMS for stage in program.stages[program.shared_stages :]]


@pytest.fixture(scope="module")
def module():
    spec = importlib.util.find_spec("fusedopt._cuda")
    require(spec, "fusedopt was built without nvcc")
    return spec.origin


@pytest.fixture(scope="module")
def ptx(module):
    return machine_code.cuobjdump("-ptx", module)


def test_ptx_is_exact(ptx):
    expected = {"mul.rn.f32", "add.rn.f32", "div.rn.f32", "sqrt.rn.f32", "sqrt.rn.f64"}
    assert expected <= machine_code.float_instructions(ptx)
    assert not machine_code.inexact_instructions(ptx)


@pytest.mark.parametrize(
    ("flags", "culprit"),
    [
        (["--fmad=true"], "fma.rn.f32"),
        (["--fmad=false", "--prec-div=false"], "div.full.f32"),
        (["--fmad=false", "--ftz=true"], "mul.rn.ftz.f32"),
    ],
)
def test_the_check_sees_inexact_flags(tmp_path, flags, culprit):
    require(shutil.which("nvcc"), "nvcc is not in PATH")
    source = tmp_path / "control.cu"
    source.write_text(
        '#include "cuda/multi_tensor_apply.cuh"\n#include "generated/adam.h"\n'
        "auto kernel = fusedopt::sweep_kernel<fusedopt::AdamStage0>;\n"
    )
    command = ["nvcc", "-std=c++17", f"-I{ROOT / 'csrc'}", "-ptx", *flags, source, "-o", "-"]
    assert culprit in machine_code.inexact_instructions(subprocess.check_output(command, text=True))


def test_sweeps_move_sixteen_bytes_at_a_time(ptx):
    """A slot has two accesses for its fp32 form; and if it holds elements, one for 16 bits."""
    kernels = machine_code.functions(ptx, r"\.entry")
    # Lb0E is how the template argument of the kernels without 8-bit state is mangled.
    sweeps = [
        text for name, text in kernels.items() if re.search("(sweep|tile)_kernel.*Lb0E", name)
    ]
    for direction, slots in (("ld", "reads"), ("st", "writes")):
        found = sorted(machine_code.wide_accesses(text, direction) for text in sweeps)
        least = sorted(
            (2 + (stage.extent == ELEMENTS)) * (used := getattr(stage, slots)).bit_count()
            # Scratch memory for a transform has no fp32 form.
            - 2 * bool(stage.extent == ELEMENTS and used & program.bf16_scratch)
            for program in PROGRAMS
            for stage in program.stages[program.shared_stages :]
        )
        assert all(count >= wanted for count, wanted in zip(found, least, strict=True))


def _eight_bit_kernels():
    """One for each stage that touches 8-bit state, or stores the weight beside it."""
    masks = ((p, sum(map(p.slots_holding, Contents))) for p in PROGRAMS if p.rule.narrowable)
    stages = (
        (s, mask) for p, mask in masks for s in p.stages[p.shared_stages :] if s.extent == ELEMENTS
    )
    return sum(bool(s.reads & mask or s.writes & (mask | 1)) for s, mask in stages)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_machine_code(module, architecture):
    built = re.findall(r"sm_\d+", machine_code.cuobjdump("-lelf", module))
    require(architecture in built, f"the module was not built for {architecture}")
    # See kPacksOfCodes in csrc/cuda/tuning.cuh.
    known = {"may_spill": "(Yogi|Nadam|Adabelief)Stage0ELb1E"} if architecture == "sm_120" else {}
    kernels = machine_code.assert_clean_machine_code(module, "-arch", architecture, **known)
    slab_kernels = sum(bool(program.lines) for program in PROGRAMS)
    assert kernels == 2 * len(STAGES) + _eight_bit_kernels() + slab_kernels + 5


@pytest.mark.parametrize("name", ["_cpu", "_cuda"])
def test_links_neither_torch_nor_cuda(module, name):
    path = importlib.util.find_spec(f"fusedopt.{name}").origin
    listing = subprocess.check_output(["readelf", "-W", "--dynamic", "--dyn-syms", path], text=True)
    assert "libstdc++" in listing
    assert not re.findall(r"lib(?:torch|c10|cuda)\S*|\bcuda[A-Z]\w+", listing)
