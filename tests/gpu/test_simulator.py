"""The simulated GPU itself. Each classic mistake of host code must show, and its cure must pass.

The cures also run on a real GPU, which shows that CUDA needs nothing more than the simulator does.
"""

import signal
import subprocess
import sys

import pytest
import torch

from tests.support import graphs
from tests.support.gpusim import runtime

pytestmark = pytest.mark.gpu

ONES = [1.0] * 4
with_and_without_the_cure = pytest.mark.parametrize(
    "cured", [pytest.param(False, marks=pytest.mark.simulated), True]
)


def pause():
    """Keeps the current stream of a real GPU busy for about 50 ms, so that a race can be lost."""
    torch.cuda._sleep(100_000_000)


@with_and_without_the_cure
def test_reading_a_download_too_early(cured):
    target = torch.zeros(4).pin_memory()
    pause()
    target.copy_(torch.ones(4, device="cuda"), non_blocking=True)
    if cured:
        torch.cuda.current_stream().synchronize()
    assert (target.tolist() == ONES) == cured


@with_and_without_the_cure
def test_rewriting_the_source_of_an_upload(cured):
    """CUDA has read a pageable source by the time that the call returns."""
    source = torch.ones(4, pin_memory=not cured)
    pause()
    uploaded = source.to("cuda", non_blocking=True)
    source.zero_()
    assert (uploaded.tolist() == ONES) == cured


@with_and_without_the_cure
def test_a_missing_wait_between_streams(cured):
    x, side = torch.zeros(4, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        pause()
        x.add_(1)
    if cured:
        torch.cuda.current_stream().wait_stream(side)
    assert (x.clone().tolist() == ONES) == cured


@with_and_without_the_cure
def test_a_missing_wait_for_a_stream_that_is_used_again(cured):
    x, side = torch.zeros(4, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    x.add_(1)
    if cured:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        copy = x.clone()
    torch.ones(4, device="cuda")
    torch.cuda.synchronize()
    assert (copy.tolist() == ONES) == cured


@with_and_without_the_cure
def test_a_missing_wait_inside_a_graph(cured):
    x, y = torch.zeros(2, 4, device="cuda")
    side = torch.cuda.Stream()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        capturing = torch.cuda.current_stream()
        with graphs.on_side_stream(side):
            x.add_(1)
            if not cured:
                with torch.cuda.stream(capturing):
                    y.copy_(x)
        if cured:
            y.copy_(x)
    graph.replay()
    assert (y.tolist() == ONES) == cured


@with_and_without_the_cure
def test_a_missing_record_stream(cured):
    torch.cuda.empty_cache()
    with graphs.on_side_stream(side := torch.cuda.Stream()):
        x = torch.ones(4, device="cuda")
    pause()
    copy = x.clone()
    if cured:
        x.record_stream(torch.cuda.current_stream())
    del x
    with torch.cuda.stream(side):
        torch.full((4,), 7.0, device="cuda")
    torch.cuda.synchronize()
    assert (copy.tolist() == ONES) == cured


@pytest.mark.parametrize("other", ["cpu", pytest.param("cuda:1", marks=pytest.mark.gpu(devices=2))])
def test_mixed_devices_are_refused(other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(4, device="cuda") + torch.ones(4, device=other)


@pytest.mark.parametrize(
    "wait",
    [torch.Tensor.cpu, torch.nonzero, lambda x: x.sum().item(), lambda x: x.new_tensor([1.0])],
    ids=["download", "shape", "item", "upload"],
)
def test_torch_notices_a_wait(wait):
    x = torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError, match="synchronizing"), graphs.no_waiting():
        wait(x)


@pytest.mark.simulated
def test_the_simulator_notices_a_wait_for_an_event():
    event = torch.cuda.current_stream().record_event()
    assert not event.query()
    with pytest.raises(AssertionError, match="the host waited"), graphs.no_waiting():
        event.synchronize()
    assert event.query()


@pytest.mark.simulated
@pytest.mark.parametrize("wait", [torch.Tensor.cpu, torch.Tensor.item, torch.cuda.synchronize])
def test_an_error_in_queued_work_is_reported_later(wait):
    values = torch.ones(4, device="cuda")[torch.full((1,), 9, device="cuda")]
    with pytest.raises(RuntimeError, match=r"(?s)earlier work.*out of bounds"):
        wait() if wait is torch.cuda.synchronize else wait(values)
    runtime.raise_failures()


def run_script(code):
    """In a process of its own, since these mistakes leave torch or the process unusable."""
    script = f"import ctypes, torch\nx = torch.ones(4, device='cuda')\n{code}"
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


MISTAKES_IN_A_CAPTURE = """
def unjoined():
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.add_(1)

side = torch.cuda.Stream()
earlier = side.record_event()
for mistake in (x.sum().item, earlier.query, earlier.wait, unjoined):
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            (graph := torch.cuda.CUDAGraph()).capture_begin()
            try:
                mistake()
            finally:
                graph.capture_end()
    except RuntimeError as error:
        print(str(error.__context__ or error).splitlines()[0])
"""


@pytest.mark.simulated
def test_a_capture_refuses_what_cuda_refuses():
    expected = ["cudaStreamSynchronize", "cudaEventQuery", "uncaptured work", "unjoined work"]
    messages = run_script(MISTAKES_IN_A_CAPTURE).stdout.splitlines()
    assert all(words in line for words, line in zip(expected, messages, strict=True)), messages


@pytest.mark.simulated
def test_the_host_cannot_read_device_memory():
    result = run_script("print(x.tolist(), flush=True); ctypes.string_at(x.data_ptr(), 4)")
    assert (result.stdout, result.returncode) == (f"{ONES}\n", -signal.SIGSEGV)


@pytest.mark.simulated
def test_a_failure_that_no_call_has_reported_fails_the_script():
    result = run_script("x[torch.full((1,), 9, device='cuda')]")
    assert result.returncode == 1
    assert "out of bounds" in result.stderr
