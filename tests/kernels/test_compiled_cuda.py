"""What the two compilers make of csrc/cuda. nvcc's libraries are the very ones that are shipped."""

import re
import subprocess

import pytest

from fusedopt.backends.native import choice, finder, nvrtc
from fusedopt.backends.native.codegen import kernel_name
from fusedopt.backends.native.library import COMMON_KERNELS, SHIPPED, cuda_target
from fusedopt.backends.native.module import import_native
from fusedopt.backends.tables.layout import KernelFormat
from fusedopt.cli import programs
from fusedopt.lang.extents import ELEMENTS
from fusedopt.state.formats import Master
from fusedopt.state.number_formats import Encoding
from tests.support import machine_code
from tests.support.environment import require
from tests.support.nvcc import Nvcc

ARCHITECTURES = [75, 80, 90, 100, 120]
ADAMW = programs.by_default()["AdamW"]
STOCHASTIC = KernelFormat(
    Encoding.BF16_STOCHASTIC, Encoding.BF16, Encoding.BF16_STOCHASTIC, Master.NONE
)
EIGHT_BIT = STOCHASTIC._replace(state=Encoding.EIGHT_BIT)


def shipped(library, member):
    path = SHIPPED / library.file_name(cuda_target())
    require(path.exists(), "no CUDA kernels were shipped: build with FUSEDOPT_CUDA=ON")
    return nvrtc.member(path.read_bytes(), member)


def core_libraries():
    return programs.libraries(programs.core(), "cuda")


def kernels_in(library):
    return 4 if library == COMMON_KERNELS else len(re.findall(r"\bfusedopt_\w+", library.program))


def test_ptx_is_exact():
    ptx = b"\n".join(shipped(library, "ptx") for library in core_libraries()).decode()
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
def test_the_check_sees_inexact_flags(flags, culprit):
    compiler = Nvcc(flags=["-std=c++17", *flags])
    library = choice.Libraries(ADAMW, choice.FP32, "cuda").specialised
    ptx = compiler.ptx(library.source(compiler.target)).decode()
    assert culprit in machine_code.inexact_instructions(ptx)


@pytest.mark.parametrize("program", programs.core(), ids=lambda program: program.name)
def test_sweeps_move_sixteen_bytes_at_a_time(program):
    """A slot has two accesses for its fp32 form; and if it holds elements, one for 16 bits."""
    library = choice.Libraries(program, choice.FP32, "cuda").general
    kernels = machine_code.functions(shipped(library, "ptx").decode(), r"\.entry")
    for index, stage in enumerate(program.stages):
        sweep = kernels[kernel_name(program, "elementwise", index)]
        for direction, slots in (("ld", stage.reads), ("st", stage.writes)):
            least = (2 + (stage.extent == ELEMENTS)) * slots.bit_count()
            assert machine_code.wide_accesses(sweep, direction) >= least


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_nothing_that_is_shipped_spills(architecture):
    for library in core_libraries():
        found = machine_code.assert_clean_machine_code(shipped(library, "code"), architecture)
        require(found, f"the libraries were not built for sm_{architecture}")
        assert found == kernels_in(library)


def from_nvrtc(library, architecture, member):
    compiler = nvrtc.Nvrtc(architecture)
    return nvrtc.member(finder.compiled(library, compiler, pytest.fail), member)


@pytest.mark.ptx
@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("own", [STOCHASTIC, EIGHT_BIT], ids=["stochastic", "8bit"])
def test_nvrtcs_adamw_is_exact_and_does_not_spill(own, architecture):
    library = choice.Libraries(ADAMW, own, "cuda").specialised
    assert not machine_code.inexact_instructions(from_nvrtc(library, architecture, "ptx").decode())
    assert machine_code.assert_clean_machine_code(from_nvrtc(library, architecture, "code")) == 2


@pytest.mark.exhaustive
@pytest.mark.ptx
@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("program", programs.by_default().items(), ids=lambda item: item[0])
def test_no_optimizer_spills(program, architecture):
    for own in (choice.FP32, STOCHASTIC, EIGHT_BIT):
        libraries = choice.Libraries(program[1], choice.as_seen_by(program[1], own), "cuda")
        for library in (libraries.general, libraries.specialised):
            assert machine_code.assert_clean_machine_code(from_nvrtc(library, architecture, "code"))


def test_the_module_links_neither_torch_nor_cuda():
    command = ["readelf", "-W", "--dynamic", "--dyn-syms", import_native().__file__]
    listing = subprocess.check_output(command, text=True)
    assert "libstdc++" in listing
    assert not re.findall(r"lib(?:torch|c10|cuda)\S*|\bcu(?:da)?[A-Z]\w+", listing)
