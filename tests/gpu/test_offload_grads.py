"""`offload_grads` gives the bits of an ordinary step, with the gradients in the host's memory."""

import contextlib
import gc
import math
import pickle
from unittest import mock

import pytest
import torch

import fusedopt
from benchmarks import offload
from fusedopt.state.offload import memory, ring
from fusedopt.step import in_backward
from tests.gpu.test_offload_state import peak_of
from tests.support import graphs
from tests.support.bits import assert_same_bits, assert_same_contents
from tests.support.cases import BF16, FP32
from tests.support.models import weights
from tests.support.offload import LARGEST_WHOLE, small_ring
from tests.support.runs import assert_same_outcome, normal
from tests.support.trainers import build_trainer, trained, use_optimizer

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("_small_ring")]


@pytest.fixture
def _small_ring():
    gc.collect()
    with small_ring():
        yield


class Training:
    """The first matrix is cut into pieces, and the last is used twice."""

    def __init__(self, offloads, kind="AdamW", dtype=BF16, **options):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(*size) for size in ((128, 200), (200, 64), (64, 64))]
        self.model = torch.nn.Sequential(*layers, layers[-1]).to("cuda", dtype)
        self.offloads, self._start = offloads, weights(self.model)
        self.optimizer = fusedopt.create(kind, self.model.parameters(), lr=0.01, **options)
        self._batches = [batch.to("cuda", dtype) for batch in normal([(4, 128)] * 12, 1)]

    def block(self):
        return self.optimizer.offload_grads() if self.offloads else contextlib.nullcontext()

    def loss(self):
        return self.model(self._batches.pop()).float().square().mean()

    def accumulate(self, micro_batches=3, scale=lambda loss: loss):
        for _ in range(micro_batches):
            with self.block():
                scale(self.loss()).backward()
        return self

    def step(self, micro_batches=3):
        self.accumulate(micro_batches).optimizer.step()
        self.model.zero_grad()
        return self


def assert_alike(train, *args, **options):
    """`train` gets a `Training` with offloaded gradients, and then one without."""
    offloaded = Training(True, *args, **options)
    usual = Training(False, *args, **options | dict(offload_state=False))
    for each in (offloaded, usual):
        train(each)
    assert_same_outcome(offloaded.optimizer, usual.optimizer)
    assert weights(usual.model).isfinite().all()
    assert not torch.equal(weights(usual.model), usual._start)


@pytest.mark.parametrize("offload_state", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("AdamW", dict(state_dtype="8bit", master_weights=False, max_grad_norm=0.1)),
        ("Lamb", dict(max_tensor_grad_norm=0.1, track_norms=True, skip_nonfinite=True)),
        ("Adafactor", dict(relative_step=False)),
        ("Muon", dict(use_muon=None, max_grad_norm=0.1)),
        ("AdamW", dict(backend="reference", max_grad_norm=0.1)),
    ],
)
def test_accumulating_and_clipping_give_the_usual_bits(kind, options, offload_state):
    def train(run):
        run.step()
        with contextlib.nullcontext() if "backend" in options else graphs.no_waiting():
            run.step().step(1).step(2)

    assert_alike(train, kind, offload_state=offload_state, **options)


def test_a_bad_micro_batch_skips_the_step():
    def train(run):
        run.step().accumulate(1, lambda loss: loss * math.nan).step(1)
        assert run.optimizer.step_skipped
        run.step()

    assert_alike(train, skip_nonfinite=True)


@pytest.mark.parametrize("way", ["usual", "fused", "unscaled first"])
def test_a_gradient_scaler(way):
    def train(run):
        scaler, scales = torch.amp.GradScaler(init_scale=2.0**10), []
        for factor in (1, math.inf, 1):
            run.accumulate(2, lambda loss, factor=factor: scaler.scale(loss * factor))
            if way == "unscaled first":
                scaler.unscale_(run.optimizer)
            scaler.step(run.optimizer)
            scaler.update()
            run.optimizer.zero_grad()
            scales.append(scaler.get_scale())
        assert scales == [1024, 512, 512]

    assert_alike(train, dtype=FP32, fused=way == "fused", max_grad_norm=0.1)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_discards_the_sums(set_to_none):
    def train(run):
        run.accumulate(2).optimizer.zero_grad(set_to_none)
        run.step(2)

    assert_alike(train)


def test_the_block_may_hold_any_part_of_the_loop():
    def train(run):
        run.loss().backward()
        run.accumulate(1).loss().backward()
        for param in run.model.parameters():
            param.grad /= 3
        with run.block():
            run.optimizer.step()
            run.optimizer.zero_grad()
            run.loss().backward()
            run.optimizer.step()

    assert_alike(train)


def test_the_last_micro_batch_may_step_inside_backward():
    def train(run):
        for _ in range(2):
            with run.accumulate(2).optimizer.step_in_backward(gradients_are_final=True):
                run.loss().backward()

    assert_alike(train, offload_state=True)


def test_the_step_inside_backward_with_offloaded_state(monkeypatch):
    monkeypatch.setattr(in_backward, "BUCKET_BYTES", 1)

    def train(run):
        for _ in range(3):
            with run.optimizer.step_in_backward(gradients_are_final=True):
                run.loss().backward()

    assert_alike(train, offload_state=True)


def test_a_second_optimizer_of_ours_finds_the_gradients():
    def train(run):
        fusedopt.SGD(run.accumulate().model.parameters(), lr=0.1).step()
        run.optimizer.step()

    assert_alike(train)


@pytest.mark.parametrize(
    "read",
    [
        lambda params: torch.nn.utils.clip_grad_norm_(params, 1.0),
        lambda params: fusedopt.clip_grad_norm_(params, 1.0),
        lambda params: torch.optim.SGD(params, lr=0.1).step(),
        lambda params: params[0].grad.data.norm(),
        lambda params: pickle.dumps(params[0].grad),
    ],
    ids=["torch's clipping", "our clipping", "torch's optimizer", "data", "pickle"],
)
def test_other_code_that_reads_a_gradient_is_stopped(read):
    run = Training(True).accumulate(1)
    with pytest.raises(RuntimeError, match=r"offload_grads has moved to the host.*max_grad_norm"):
        read(list(run.model.parameters()))
    assert_same_bits(weights(run.model), run._start)


@pytest.mark.parametrize("kept", [lambda grad: grad, torch.detach], ids=["itself", "a view"])
def test_a_gradient_that_is_put_aside_keeps_its_values(kept):
    def train(run):
        params = list(run.accumulate(1).model.parameters())
        aside = [kept(param.grad) for param in params]
        run.model.zero_grad()
        run.step(1)
        for param, grad in zip(params, aside, strict=True):
            param.grad = grad
        run.optimizer.step()

    assert_alike(train)


def test_the_hosts_memory_is_pinned_only_once():
    run = Training(True).step(1)
    with mock.patch.object(memory, "empty", side_effect=AssertionError):
        run.step(1).step(2)
    assert run.optimizer.state[run.model[0].weight]["step"] == 3


def test_a_script_may_scale_and_clip_by_value():
    def train(run):
        params = list(run.accumulate(2).model.parameters())
        for param in params:
            param.grad.data.div_(3)
        torch.nn.utils.clip_grad_value_(params, 1e-4)
        run.optimizer.step()

    assert_alike(train, "SGD")


@pytest.mark.parametrize("key", ["offload_grads", "offload_gradients"])
def test_it_is_no_option(key):
    with pytest.raises(TypeError, match=r"with optimizer\.offload_grads"):
        fusedopt.AdamW([torch.ones(2)], **{key: True})
    with pytest.raises(TypeError, match=r"with optimizer\.offload_grads"):
        fusedopt.AdamW([{"params": [torch.ones(2)], key: True}])


def test_a_channels_last_gradient():
    def trained_with(offloads):
        torch.manual_seed(0)
        layer = torch.nn.Conv2d(32, 16, 3).to("cuda", BF16, memory_format=torch.channels_last)
        optimizer = fusedopt.AdamW(layer.parameters(), state_dtype="8bit")
        for values in normal([layer.weight.shape] * 4, 1):
            with optimizer.offload_grads() if offloads else contextlib.nullcontext():
                (layer.weight * values.cuda()).sum().backward()
            optimizer.step()
        return optimizer

    assert_same_contents(trained_with(True), trained_with(False))


def test_a_gradient_from_another_stream_is_kept_until_it_has_left():
    torch.cuda.empty_cache()
    param = torch.zeros(1000, device="cuda", requires_grad=True)
    optimizer, side = fusedopt.SGD([param], lr=1.0), torch.cuda.Stream()
    with optimizer.offload_grads():
        # FSDP2 assigns a gradient that another stream has allocated, and then calls the hooks.
        with graphs.on_side_stream(side):
            param.grad = torch.ones_like(param)
        optimizer._gradient_offload._receive(param)
    with torch.cuda.stream(side):
        torch.full_like(param, 7.0).cpu()
    optimizer.step()
    assert param.tolist() == [-1.0] * 1000


def test_the_gpu_holds_the_ring_and_one_gradient():
    params = [torch.ones(128, 256, device="cuda", requires_grad=True) for _ in range(24)]
    optimizer = fusedopt.AdamW(params, offload_state=True, max_grad_norm=1.0)

    def train():
        for _ in range(2):
            with optimizer.offload_grads():
                for param in params:
                    param.backward(torch.ones((), device="cuda").expand_as(param))
        optimizer.step()

    # Each tensor also has a step count, and a row in the tables for each of its pieces.
    bound = ring.BUFFERS * 4 * LARGEST_WHOLE + params[0].nbytes + 3000 * len(params)
    assert peak_of(train) < bound < sum(param.nbytes for param in params) / 4
    assert optimizer.grad_norm.item() == pytest.approx(2 * math.sqrt(24 * 128 * 256))


@pytest.mark.filterwarnings("ignore::UserWarning:(torch|transformers|accelerate)")
def test_a_trainer_has_the_same_bits_and_resumes_across(tmp_path, monkeypatch):
    # With two GPUs in sight, the Trainer would split each batch.
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)

    def build(folder, offloads):
        settings = dict(gradient_accumulation_steps=2, max_grad_norm=0.1, max_steps=4)
        settings |= dict(save_strategy="steps", save_steps=2, optim="adamw_8bit", use_cpu=False)
        trainer = build_trainer(tmp_path / folder, dtype=BF16, width=64, **settings)
        trainer.model.set_attn_implementation("eager")
        for module in trainer.model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0
        return use_optimizer(trainer, offload_state=offloads, offload_grads=offloads)

    def norms(trainer):
        return [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]

    expected = trained(usual := build("usual", False))
    assert_same_bits(trained(offloaded := build("offloaded", True)), expected)
    assert norms(offloaded) == norms(usual)
    assert min(norms(usual)) > 0.1
    assert {"grad", "exp_avg_codes"} < {
        name for b in offloaded.optimizer.step_plan.batches for name in b.key.offloaded
    }
    for folder, offloads in (("usual", True), ("offloaded", False)):
        checkpoint = str(tmp_path / folder / "checkpoint-2")
        assert_same_bits(
            trained(build("again", offloads), resume_from_checkpoint=checkpoint), expected
        )


def test_the_benchmark_runs(capsys):
    offload.main(["--model", "tiny", "--rounds", "1"])
    ours = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| fusedopt")]
    assert len(ours) == 5
    assert all(float(line.split("|")[2]) > 0 for line in ours)
