import re

import pytest
import torch

import fusedopt
from fusedopt.backends import selection
from fusedopt.cli import build, check, info
from tests.support.environment import ROOT, python


def test_info():
    report = python("-m", "fusedopt", "info")
    assert f"fusedopt {fusedopt.__version__}, torch {torch.__version__}" in report
    assert "cpu        chosen: " in report
    assert all(f"\n  {name} " in report for name in ("cuda", "triton", "reference"))


def test_info_says_when_torch_is_too_old_for_the_fast_snapshot(monkeypatch, capsys):
    info.run()
    available = "fast snapshot: available" in capsys.readouterr().out
    assert available == hasattr(torch.Tensor, "__dlpack_c_exchange_api__")
    monkeypatch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", None, raising=False)
    info.run()
    assert re.search("fast snapshot: unavailable.*upgrade torch", capsys.readouterr().out)


def test_info_warns_of_a_gpu_that_has_no_kernels(monkeypatch, capsys):
    real = selection.availability
    monkeypatch.setattr(
        selection, "availability", lambda n, d: real(n, d) if n == "reference" else "too old"
    )
    info._report(torch.device("cuda", 0), "a GPU")
    assert re.search("WARNING.*every step is slow.*compiler.*torch 2.10", capsys.readouterr().out)


def test_check_passes():
    assert "cpu on cpu: bit for bit" in python("-m", "fusedopt", "check")


def test_check_notices_one_wrong_bit(monkeypatch, capsys):
    step = fusedopt.Lamb.step

    def faulty_step(self):
        step(self)
        if self.backend != "reference":
            largest = max(self.state, key=torch.numel)
            self.state[largest]["exp_avg"].view(torch.int32).view(-1)[-1] ^= 1

    monkeypatch.setattr(fusedopt.Lamb, "step", faulty_step)
    assert not check.run()
    assert "DIFFERS from the reference in Lamb" in capsys.readouterr().out


TRAINS_LION = """
import torch, fusedopt, lion, warnings
warnings.simplefilter("error")
param = torch.ones(1024, 1024, dtype=torch.float16)
param.grad = torch.ones_like(param)
options = dict(lr=0.5, betas=(0.9, 0.9), weight_decay=0.0, max_grad_norm=1.0)
optimizer = fusedopt.RuleOptimizer([param], lion.LionRule(), **options)
optimizer.step()
print(*optimizer.backends_used, param.unique())
"""


def test_what_was_built_ahead_runs_without_a_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDOPT_CACHE", str(tmp_path))
    monkeypatch.setenv("FUSEDOPT_CPU_ISA", "portable")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "examples"), prepend=":")
    monkeypatch.setattr(build.programs, "_HELPERS", build.programs._HELPERS[:1])
    monkeypatch.syspath_prepend(ROOT / "examples")
    build.run(["lion:LionRule"], "cpu")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    assert python("-c", TRAINS_LION).startswith("cpu tensor([0.5000]")
    # Nothing is left to compile, so this needs no compiler either.
    build.run(["lion:LionRule"], "cpu")


def test_info_says_where_each_kernel_would_come_from(tmp_path, monkeypatch, capsys):
    def origins():
        info._report(torch.device("cpu"), "cpu")
        return " ".join(capsys.readouterr().out.split())

    monkeypatch.setenv("FUSEDOPT_CACHE", str(tmp_path))
    selection.availability.cache_clear()
    (param := torch.ones(1)).grad = torch.ones(1)
    fusedopt.Adagrad([param]).step()
    assert re.search(r"shipped: [^:]*AdamW", origins())
    assert re.search(r"cached: [^:]*Adagrad", origins())
    assert re.search(r"compiled at first use by /[^:]*: [^:]*Lion", origins())
    monkeypatch.setenv("FUSEDOPT_JIT", "0")
    assert re.search(r"MISSING, because FUSEDOPT_JIT is 0[^:]*: [^:]*Lion", origins())


@pytest.mark.parametrize(
    ("name", "device", "setting", "message"),
    [
        ("Lionn", "cpu", "MAX_JOBS=1", "Lionn"),
        ("no_such_module:Rule", "cpu", "MAX_JOBS=1", "cannot import no_such_module"),
        ("math:pi", "cpu", "MAX_JOBS=1", "neither a subclass nor an instance"),
        ("Lion", "cpu", "MAX_JOBS=all", "MAX_JOBS must be a number"),
        ("Lion", "cpu", "FUSEDOPT_CPU_ISA=sse", "must be one of avx512"),
        ("Lion", "cpu", "FUSEDOPT_CACHE=/dev/null/cache", "cannot write to /dev/null/cache"),
        ("Lion", "cpu", "CXX=no-such-compiler", "CXX names 'no-such-compiler'"),
        ("Lion", "cuda", "TORCH_CUDA_ARCH_LIST=90", "write numbers, as in '8.0;9.0'"),
    ],
)
def test_build_names_the_cause_of_a_failure(tmp_path, monkeypatch, name, device, setting, message):
    monkeypatch.setenv("FUSEDOPT_CACHE", str(tmp_path))
    monkeypatch.setenv(*setting.split("="))
    with pytest.raises(SystemExit, match=message):
        build.run([name], device)
