"""Which back end runs, and that no fallback is silent."""

import dataclasses
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fusedopt
from fusedopt.backends import selection
from fusedopt.backends.native import header, library
from fusedopt.backends.native.cpu import load_cpu
from fusedopt.backends.native.module import import_native
from fusedopt.lang import Rule
from fusedopt.plan.backend import UnavailableError
from tests.support import shim
from tests.support.environment import ROOT

GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _forget_choices():
    selection.availability.cache_clear()
    selection._warn_once.cache_clear()
    yield
    selection.availability.cache_clear()


def break_backend(monkeypatch, name):
    def load(device):
        raise UnavailableError(f"{name} is broken")

    monkeypatch.setitem(selection.LOADERS, name, load)


def stepped(optimizer_class=fusedopt.AdamW, dtype=torch.float32, **keywords):
    param = torch.nn.Parameter(torch.ones(3, dtype=dtype))
    param.grad = torch.ones_like(param)
    optimizer = optimizer_class([param], **keywords)
    optimizer.step()
    assert (param < 1).all()
    return optimizer


def used(*arguments, **keywords):
    return stepped(*arguments, **keywords).backends_used


def test_each_class_runs_where_it_says():
    assert used() == {"cpu"}
    assert used(fusedopt.reference.AdamW) == used(backend="reference") == {"reference"}
    with pytest.raises(ValueError, match="backend"):
        stepped(fusedopt.reference.AdamW, backend="cpu")


def test_a_gpu_takes_cuda_then_triton_then_the_reference(monkeypatch):
    cuda, triton = object(), object()
    monkeypatch.setitem(selection.LOADERS, "cuda", lambda device: cuda)
    monkeypatch.setitem(selection.LOADERS, "triton", lambda device: triton)
    assert selection.select("auto", GPU) is cuda
    break_backend(monkeypatch, "cuda")
    selection.availability.cache_clear()
    assert selection.select("auto", GPU) is triton
    break_backend(monkeypatch, "triton")
    selection.availability.cache_clear()
    with pytest.warns(UserWarning, match="cuda is broken.*triton is broken"):
        assert selection.select("auto", GPU).name == "reference"


def test_amd_does_not_take_the_cuda_kernels(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "NVIDIA" in selection.availability("cuda", GPU)


def test_the_reference_warns_once_with_the_reason(monkeypatch):
    break_backend(monkeypatch, "cpu")
    with pytest.warns(UserWarning, match="cpu is broken") as warned:
        assert used() == used() == {"reference"}
    assert len(warned) == 1


def test_float64_takes_the_reference_unless_a_kernel_was_named():
    with pytest.warns(UserWarning, match="float64"):
        assert used(dtype=torch.float64) == {"reference"}
    with pytest.raises(RuntimeError, match="float64"):
        stepped(dtype=torch.float64, backend="cpu")


def test_a_named_backend_that_cannot_run_raises():
    with pytest.raises(RuntimeError, match="backend 'cuda' cannot run on cpu"):
        stepped(backend="cuda")


def test_a_rule_never_runs_the_kernels_of_its_namesake():
    class EditedLars(Rule):
        name = "lars"

        def update(self, x, o):
            x.param -= o.lr * x.grad

    class Edited(fusedopt.LARS):
        _schema = dataclasses.replace(fusedopt.LARS._schema, rule=EditedLars())

    (param,) = stepped(Edited, backend="cpu", lr=0.25).param_groups[0]["params"]
    assert (param == 0.75).all()


@pytest.mark.parametrize(
    ("control", "value", "message"),
    [
        ("error", 100, "CUDA error 100"),
        ("driver_lag", 1000, r"older than CUDA 12\.1"),
        ("load_error", 209, "CUDA error 209"),
    ],
)
@pytest.mark.filterwarnings("ignore:fusedopt is using its cpu back end")
def test_a_driver_that_cannot_run_the_kernels_says_why_and_gives_way(
    shimmed, monkeypatch, control, value, message
):
    monkeypatch.setattr(shim.controls(), control, value)
    with pytest.raises(RuntimeError, match=message):
        stepped(backend="shim")
    monkeypatch.setitem(selection.PREFERENCES, "cpu", ("shim", "cpu"))
    assert used() == {"cpu"}


@pytest.mark.parametrize(
    ("damage", "cure"), [(Path.unlink, "C++ compiler"), (Path.touch, "build fusedopt again")]
)
def test_without_its_native_module_it_steps_and_says_why(tmp_path, damage, cure):
    shutil.copytree(ROOT / "fusedopt", tmp_path / "fusedopt", ignore=shutil.ignore_patterns("*.so"))
    (module := tmp_path / "fusedopt/_native.so").touch()
    damage(module)
    script = (
        # An editable installation would lend its own modules.
        "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in str(f)]; "
        "import torch, fusedopt.cli; fusedopt.cli.info.run(); p = torch.ones(1); "
        "p.grad = p.clone(); fusedopt.SGD([p], 0.5).step(); print(p)"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, text=True, capture_output=True
    )
    assert re.search(f"cpu +unavailable: .*{re.escape(cure)}.*\n +reference +chosen", result.stdout)
    assert re.search(f"fast snapshot: unavailable.*{re.escape(cure)}", result.stdout)
    assert "slow reference" in result.stderr
    assert "0.5000" in result.stdout


@pytest.mark.parametrize(
    "change", [(header, "DIGEST", "another"), (library, "interface_digest", lambda: "another")]
)
def test_a_module_built_for_another_layout_does_not_load(monkeypatch, change):
    assert import_native().layout_digest == header.DIGEST
    monkeypatch.setattr(*change)
    with pytest.raises(UnavailableError, match=r"another layout.*build fusedopt again"):
        import_native()


def test_the_instruction_set_can_be_chosen(monkeypatch):
    monkeypatch.setenv("FUSEDOPT_CPU_ISA", "portable")
    assert load_cpu(torch.device("cpu")).describe().startswith("portable")
    monkeypatch.setenv("FUSEDOPT_CPU_ISA", "avx1024")
    with pytest.raises(UnavailableError, match="avx1024"):
        load_cpu(torch.device("cpu"))
