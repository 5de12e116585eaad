"""The build reads TORCH_CUDA_ARCH_LIST as torch does, and declares others' interfaces correctly."""

import os
import re
import shutil
import subprocess

import pytest
import torch

from tests.support.environment import ROOT, imported, require


@pytest.fixture
def configure(tmp_path):
    """Runs the file with stand-ins for nvcc and nvidia-smi. Returns the codes and the messages."""

    def run(wanted, gpus="", switch="AUTO"):
        codes = " ".join(f"sm_{number}" for number in (75, 80, 86, 87, 89, 90, 100, 120))
        for tool, lines in (("nvcc", codes), ("nvidia-smi", gpus)):
            (tmp_path / tool).write_text(f"#!/bin/sh\nprintf '%s\\n' {lines}\n")
            (tmp_path / tool).chmod(0o755)
        script = tmp_path / "script.cmake"
        script.write_text(
            f"cmake_minimum_required(VERSION 3.24)\nset(FUSEDOPT_NVCC {tmp_path}/nvcc)\n"
            f"set(FUSEDOPT_CUDA {switch})\n"
            f'include({ROOT}/cmake/architectures.cmake)\nmessage("${{FUSEDOPT_GENCODE}}")\n'
        )
        environment = {"TORCH_CUDA_ARCH_LIST": wanted, "PATH": str(tmp_path)}
        cmake = os.path.join(imported("cmake").CMAKE_BIN_DIR, "cmake")
        command = [cmake, "-P", script]
        said = subprocess.run(command, env=environment, capture_output=True, text=True)
        found = re.search(r"code=\[(.*)\]", said.stderr)
        return found and found[1], " ".join(said.stderr.split())

    return run


@pytest.mark.parametrize(
    ("wanted", "codes", "left_out"),
    [
        ("8.0;9.0+PTX", "sm_80,sm_90,compute_80", []),
        ("8.6 9.0a", "sm_86,sm_90", []),
        ("Ampere+Tegra", "sm_87", []),
        ("Ampere;Hopper", "sm_80,sm_86,sm_90,compute_80", []),
        ("Pascal;Volta;Turing", "sm_75,compute_75", ["60", "61", "70"]),
        ("Maxwell+Tegra;Ada", "sm_89,compute_89", ["53"]),
        ("native", "sm_86,sm_90,compute_86", []),
    ],
)
def test_lists(configure, wanted, codes, left_out):
    found, messages = configure(wanted, gpus="9.0 8.6 9.0")
    assert (found, re.findall(r"Leaving out sm_(\d+)", messages)) == (codes, left_out)


def test_native_without_a_gpu_takes_the_default_list(configure):
    found, messages = configure("native")
    assert found == configure("", switch="ON")[0] == "sm_75,sm_80,sm_90,sm_100,sm_120,compute_75"
    assert "finds no GPU" in messages


def test_by_default_kernels_are_shipped_only_for_the_gpus_in_sight(configure):
    assert configure("", gpus="8.9")[0] == "sm_89,compute_89"
    assert configure("")[0] is None
    # NVRTC may know a GPU that this nvcc does not.
    found, messages = configure("", gpus="12.1")
    assert (found, "Error" in messages) == (None, False)


@pytest.mark.parametrize(("wanted", "message"), [("Hoper", "has 'Hoper'"), ("Pascal", "for none")])
def test_a_list_that_gives_no_kernels_stops_the_build(configure, wanted, message):
    found, messages = configure(wanted)
    assert found is None
    assert message in messages


DLPACK_FIELDS = {
    ("Tensor", "DLTensor"): {
        **{name: name for name in ("data", "ndim", "shape", "strides", "byte_offset")},
        **{name: f"device.{name}" for name in ("device_type", "device_id")},
        **{f"dtype_{name}": f"dtype.{name}" for name in ("code", "bits", "lanes")},
    },
    ("ExchangeApi", "DLPackExchangeAPI"): {
        "major_version": "header.version.major",
        "describe": "dltensor_from_py_object_no_sync",
    },
}


@pytest.mark.skipif(
    not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="this torch's DLPack is too old"
)
def test_our_declarations_of_dlpack_match_its_header():
    claims = ["kMajorVersion == DLPACK_MAJOR_VERSION", "kComplexCode == kDLComplex"]
    claims += ["sizeof(Tensor) == sizeof(DLTensor)"]
    for (ours, theirs), fields in DLPACK_FIELDS.items():
        for own, other in fields.items():
            claims += [f"offsetof({ours}, {own}) == offsetof({theirs}, {other})"]
            claims += [f"sizeof({ours}{{}}.{own}) == sizeof({theirs}{{}}.{other})"]
    source = '#include <ATen/dlpack.h>\n#include "host/dlpack.h"\nusing namespace fusedopt::dlpack;'
    source += "".join(f"static_assert({claim});" for claim in claims)
    includes = [f"-I{ROOT / 'csrc'}", f"-I{os.path.dirname(torch.__file__)}/include"]
    command = ["g++", "-std=c++17", "-fsyntax-only", *includes, "-x", "c++", "-"]
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr


#: Two parameters can be passed alike if both are pointers, or both are integers of one size.
DRIVER_CHECK = """
#include <cuda.h>
#include <type_traits>
#include "host/driver.h"
using namespace fusedopt::driver;

template <class A, class B>
constexpr bool kAlike = sizeof(A) == sizeof(B) && std::is_pointer_v<A> == std::is_pointer_v<B>;
template <class A, class B>
constexpr bool kAlike<A*, B*> = [] {
  if constexpr (std::is_void_v<A> || std::is_void_v<B>) return std::is_void_v<A>;
  else return kAlike<A, B>;
}();

template <class... Ours, class... Theirs>
constexpr bool alike(Result (*)(Ours...), CUresult (*)(Theirs...)) {
  return (kAlike<Ours, Theirs> && ...);
}

// A name that is a macro stands for a later version of the call, such as name_v2.
#define TEXT(name) #name
#define CHECK(name, ...) \\
  static_assert(alike(decltype(Calls::name)(), name) && sizeof(TEXT(name)) == sizeof(#name));
FUSEDOPT_DRIVER_CALLS(CHECK)
"""
DRIVER_CONSTANTS = {
    "kMajorCapability": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR",
    "kMinorCapability": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR",
    "kNoBinaryForGpu": "CUDA_ERROR_NO_BINARY_FOR_GPU",
    "kJitCompilerNotFound": "CUDA_ERROR_JIT_COMPILER_NOT_FOUND",
    "kJitCompilationDisabled": "CUDA_ERROR_JIT_COMPILATION_DISABLED",
    "kUnsupportedPtxVersion": "CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
    **{f"kInvalid{n}": f"CUDA_ERROR_INVALID_{n.upper()}" for n in ("Image", "Ptx", "Source")},
}


def test_our_declarations_of_the_driver_match_its_header(tmp_path):
    require(shutil.which("nvcc"), "nvcc is not in PATH")
    claims = [f"static_assert({ours} == {theirs});" for ours, theirs in DRIVER_CONSTANTS.items()]
    (source := tmp_path / "check.cpp").write_text(DRIVER_CHECK + "\n".join(claims))
    command = ["nvcc", "-std=c++17", f"-I{ROOT / 'csrc'}", "-c", source, "-o", tmp_path / "check.o"]
    result = subprocess.run(command, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr
