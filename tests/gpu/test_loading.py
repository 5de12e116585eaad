"""CUDA libraries reach the GPU from either compiler, and none is compiled during a capture."""

import os

import pytest
import torch

from fusedopt.backends import selection
from fusedopt.backends.native import cache, nvrtc
from fusedopt.backends.native.backend import NativeBackend
from fusedopt.backends.native.cuda import CudaBackend
from fusedopt.backends.native.library import COMMON_KERNELS
from tests.support import graphs
from tests.support.bits import assert_same_contents, contents
from tests.support.environment import python
from tests.support.runs import typical
from tests.support.targets import GPU_CUDA, REFERENCE, Target

pytestmark = pytest.mark.gpu
AUTO = Target("auto", "auto", "cuda")


@pytest.fixture(autouse=True)
def _new_process_on_a_new_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDOPT_CACHE", str(tmp_path))
    selection.availability.cache_clear()
    selection._warn_once.cache_clear()
    yield
    selection.availability.cache_clear()


def compiled():
    return sorted(path.name.split("-")[0] for path in cache.folder().glob("*.zip"))


TRAINING = """
import shutil, torch, fusedopt
from fusedopt.backends.native import finder

assert not shutil.which("nvcc")
# This stands for an installation that had no nvcc either.
finder.SHIPPED /= "none"
model = torch.nn.Linear(64, 64, device="cuda", dtype=torch.bfloat16)
optimizer, losses = fusedopt.AdamW(model.parameters(), 0.01, state_dtype="8bit"), []
for _ in range(4):
    optimizer.zero_grad()
    losses.append(model(torch.ones_like(model.bias)).square().mean())
    losses[-1].backward()
    optimizer.step()
print(*optimizer.backends_used, bool(losses[-1] < losses[0] / 2))
"""


def test_torchs_own_nvrtc_is_enough_to_train(monkeypatch):
    folders = os.environ["PATH"].split(":")
    monkeypatch.setenv("PATH", ":".join(f for f in folders if not os.path.exists(f"{f}/nvcc")))
    # The simulator then runs what NVRTC has made.
    monkeypatch.setenv("GPUSIM_PTX", "1")
    assert python("-c", TRAINING) == "cuda True\n"
    assert compiled() == ["adam", "adam", "common"]
    monkeypatch.setenv("FUSEDOPT_JIT", "0")
    assert python("-c", TRAINING) == "cuda True\n"


def test_a_capture_compiles_nothing_and_changes_nothing(monkeypatch):
    """A step before the capture has made the state. Its new option then needs another program."""
    run = typical(AUTO, "AdamW", capturable=True).train([1])
    before, libraries = contents(run.optimizer), compiled()
    run.optimizer.track_norms = True
    with pytest.raises(RuntimeError, match="same step once before capturing"):
        graphs.capture(run.optimizer.step)
    assert compiled() == libraries
    assert_same_contents(run.optimizer, before)

    run.optimizer.step()
    graphs.capture(run.optimizer.step)()
    expected = typical(REFERENCE, "AdamW").train([1, 1, 1])
    assert_same_contents(run.optimizer, expected.optimizer)


def test_a_capture_makes_do_with_the_library_that_is_loaded(monkeypatch):
    run = typical(GPU_CUDA, "Adagrad", capturable=True).train([1])
    libraries = compiled()
    monkeypatch.setattr(NativeBackend, "large_step", 1)
    # A gradient at another address and in another layout has the step planned again.
    run.params[0].grad = run.params[0].grad.T.contiguous().T
    graphs.capture(run.optimizer.step)()
    assert compiled() == libraries
    assert_same_contents(run.optimizer, typical(REFERENCE, "Adagrad").train([1, 1]).optimizer)


@pytest.mark.gpu(devices=2)
def test_two_devices_share_one_compilation():
    expected = typical(REFERENCE, "Adagrad").train([1])
    for device in ("cuda:1", "cuda:0"):
        run = typical(Target("own", "cuda", device), "Adagrad").train([1])
        assert_same_contents(run.optimizer, expected.optimizer)
    assert compiled().count("adagrad") == 1


def test_without_kernels_a_gpu_takes_triton_and_says_how_to_build_ahead(monkeypatch):
    monkeypatch.setenv("FUSEDOPT_JIT", "0")
    with pytest.warns(UserWarning, match="using its triton back end.*python -m fusedopt build"):
        assert typical(AUTO, "Adagrad").train([1]).optimizer.backends_used == {"triton"}


@pytest.mark.simulated
def test_a_gpu_that_is_newer_than_nvrtc_gets_ptx():
    backend = CudaBackend(torch.device("cuda", 0), lambda architecture: nvrtc.Nvrtc(990))
    assert backend.finder.new(COMMON_KERNELS)("fusedopt_reduce")
    (path,) = cache.folder().glob("*.zip")
    assert nvrtc.member(cache.read(path.name), "code").startswith(b"//")
