import re

import torch

import fusedopt
from fusedopt.backends import selection
from fusedopt.cli import check, info
from tests.support.environment import python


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
    assert re.search("WARNING.*every step is slow.*nvcc.*torch 2.10", capsys.readouterr().out)


def test_check_passes():
    assert "cpu on cpu: bit for bit" in python("-m", "fusedopt", "check")


def test_check_notices_one_wrong_bit(monkeypatch, capsys):
    step = fusedopt.Lamb.step

    def faulty_step(self):
        step(self)
        if self.backend != "reference":
            self.state[self.param_groups[0]["params"][3]]["exp_avg"].view(torch.int32)[-1] ^= 1

    monkeypatch.setattr(fusedopt.Lamb, "step", faulty_step)
    assert not check.run()
    assert "DIFFERS from the reference in Lamb" in capsys.readouterr().out
