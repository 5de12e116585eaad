"""megatron-core, accelerate, Lightning, torch's schedulers and torch.compile."""

import copy
import functools
import importlib.util
import math
import os
import subprocess
import sys

import pytest
import torch

import fusedopt
from tests.support.bits import assert_same_bits
from tests.support.cases import FP16, TYPICAL
from tests.support.environment import ROOT, imported, python, require
from tests.support.models import batch, loss_on, network, train, weights
from tests.support.targets import CPU


@pytest.mark.parametrize("interface", ["apex", "transformer_engine"])
def test_megatron_core(tmp_path, interface):
    require(importlib.util.find_spec("megatron"), "megatron-core is not installed")
    script = ROOT / "tests/compat/megatron_core_script.py"
    command = [sys.executable, "-m", "fusedopt", "run", script, tmp_path, interface]
    environment = dict(os.environ, GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    assert "megatron-core ran on fusedopt" in output


@pytest.fixture
def accelerator():
    accelerate = imported("accelerate")
    accelerate.state.AcceleratorState._reset_state(True)
    yield accelerate.Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
    accelerate.state.AcceleratorState._reset_state(True)


@pytest.mark.parametrize("name", ["FusedAdam", "Adan", "AdamWScheduleFree"])
def test_accelerate_resumes_exactly(accelerator, name, tmp_path):
    model = network()
    model, optimizer = accelerator.prepare(
        model, CPU.optimizer(name, model.parameters(), **TYPICAL[name])
    )

    def steps(seeds):
        for seed in seeds:
            with accelerator.accumulate(model):
                accelerator.backward(loss_on(model, seed))
                optimizer.step()
                optimizer.zero_grad()
        return weights(model)

    steps(range(10))
    accelerator.save_state(tmp_path)
    unbroken = steps(range(10, 40))
    accelerator.load_state(tmp_path)
    assert_same_bits(steps(range(10, 40)), unbroken)
    assert optimizer.state[model[0].weight]["step"] == 20
    assert loss_on(model, 99) < loss_on(network(), 99) / 2


@pytest.mark.parametrize(
    "build",
    [fusedopt.FusedAdam, functools.partial(fusedopt.FusedAdam, fused=True), torch.optim.Adam],
    ids=["plain", "fused protocol", "torch"],
)
def test_accelerate_sees_a_step_that_its_scaler_skips(accelerator, build):
    model, scaler = network(), torch.amp.GradScaler("cpu")
    inner = build(model.parameters())
    optimizer = imported("accelerate").optimizer.AcceleratedOptimizer(inner, scaler=scaler)
    for factor in (1, math.inf, 1):
        optimizer.zero_grad()
        scaler.scale(loss_on(model, 0) * factor).backward()
        optimizer.step()
        assert optimizer.step_was_skipped == (factor != 1)


def test_accelerates_schedule_waits_for_a_step_that_the_optimizer_skips(accelerator):
    model = network()
    inner = fusedopt.AdamW(model.parameters(), skip_nonfinite=True)
    schedule = torch.optim.lr_scheduler.ExponentialLR(inner, 0.5)
    model, optimizer, prepared = accelerator.prepare(model, inner, schedule)
    seen = []
    for factor in (1, math.inf, 1):
        for _ in range(accelerator.gradient_accumulation_steps):
            with accelerator.accumulate(model):
                accelerator.backward(loss_on(model, 0) * factor)
                optimizer.step()
                prepared.step()
                optimizer.zero_grad()
        seen.append((accelerator.optimizer_step_was_skipped, schedule.last_epoch))
    assert seen == [(False, 1), (True, 1), (False, 2)]


SKIPS_UNDER_ACCELERATE = """
import sys, torch
{before}
import fusedopt
assert ("accelerate" in sys.modules) == bool("{before}")
param = torch.ones(1)
param.grad = param / 0
optimizer = fusedopt.SGD([param], skip_nonfinite=True)
import accelerate
accelerator = accelerate.Accelerator(cpu=True)
accelerator.prepare(optimizer).step()
print(accelerator.optimizer_step_was_skipped)
"""


@pytest.mark.parametrize("before", ["import accelerate", ""], ids=["first", "last"])
def test_accelerate_may_be_imported_at_any_time(before):
    require(importlib.util.find_spec("accelerate"), "accelerate is not installed")
    assert python("-c", SKIPS_UNDER_ACCELERATE.format(before=before)).split()[-1] == "True"


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "bf16-true"])
def test_lightning_clips_under_mixed_precision(precision, tmp_path):
    lightning = imported("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, kind):
            super().__init__()
            self.model, self.kind = network(), kind

        def training_step(self, pair, index):
            return torch.nn.functional.mse_loss(self.model(pair[0]), pair[1])

        def configure_optimizers(self):
            # So large an epsilon that the steps follow the clipping.
            return self.kind(self.parameters(), lr=0.1, eps=0.1, weight_decay=0.0)

    def fit(kind, clip):
        how = {"precision": precision}
        if precision == "16-mixed":
            # Asked for by name, Lightning would give a CPU bf16 instead.
            scaler = torch.amp.GradScaler("cpu")
            how = {"plugins": [lightning.pytorch.plugins.MixedPrecision(precision, "cpu", scaler)]}
        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=1,
            gradient_clip_val=clip,
            default_root_dir=tmp_path,
            enable_model_summary=False,
            **how,
            **quiet,
        )
        module = Module(kind)
        trainer.fit(module, torch.utils.data.DataLoader(list(map(batch, range(12))), None))
        return weights(module).float() - weights(network())

    ours, torchs, unclipped = (
        fit(fusedopt.AdamW, 0.1),
        fit(torch.optim.AdamW, 0.1),
        fit(fusedopt.AdamW, None),
    )
    assert (ours - torchs).norm() < 0.1 * torchs.norm() < 0.2 * (unclipped - torchs).norm()


SCHEDULES = {
    "one-cycle": lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 0.05, total_steps=12),
    "cyclic": lambda o: torch.optim.lr_scheduler.CyclicLR(o, 0.001, 0.05, step_size_up=3),
    "cosine": lambda o: torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(o, 4),
    "from-zero": lambda o: torch.optim.lr_scheduler.LambdaLR(o, lambda step: step / 12),
}


def scheduled(model, optimizer, schedule, seeds):
    for seed in seeds:
        train(model, optimizer, [seed])
        schedule.step()
    return weights(model)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_schedules_act_as_on_torchs(name, schedule):
    results = []
    for package in (fusedopt, torch.optim):
        model = network()
        optimizer = getattr(package, name)(model.parameters(), **TYPICAL[name])
        results.append(scheduled(model, optimizer, SCHEDULES[schedule](optimizer), range(11)))
    torch.testing.assert_close(*results, rtol=0, atol=3e-6)


@pytest.mark.parametrize("name", ["Adan", "FusedAdam", "FusedMixedPrecisionLamb", "LARS"])
def test_one_cycle_resumes_exactly(name):
    def build():
        model = network()
        optimizer = CPU.optimizer(name, model.parameters(), **TYPICAL[name])
        return model, optimizer, SCHEDULES["one-cycle"](optimizer)

    unbroken, resumed = build(), build()
    scheduled(*unbroken, range(5))
    for new, old in zip(resumed, unbroken, strict=True):
        new.load_state_dict(copy.deepcopy(old.state_dict()))
    assert_same_bits(scheduled(*resumed, range(5, 11)), scheduled(*unbroken, range(5, 11)))


@pytest.mark.parametrize("name", ["AdamW", "FusedAdam", "SophiaG", "Adafactor"])
def test_a_compiled_step_does_not_recompile_as_lr_changes(name):
    def run(wrap):
        model = network()
        optimizer = CPU.optimizer(name, model.parameters(), **TYPICAL[name])
        schedule = SCHEDULES["from-zero"](optimizer)

        @wrap
        def step(inputs, wanted):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(inputs), wanted).backward()
            optimizer.step()

        for seed in range(8):
            with torch.compiler.set_stance("fail_on_recompile" if seed > 1 else "default"):
                step(*batch(seed))
            schedule.step()
        return weights(model)

    graphs = []
    torch.compiler.reset()
    compiled = run(torch.compile(backend=lambda graph, _: graphs.append(graph) or graph))
    assert graphs
    assert_same_bits(compiled, run(lambda step: step))


def test_create_takes_any_case():
    for name, kind in [("adamw", fusedopt.AdamW), ("SGD_schedule_free", fusedopt.SGDScheduleFree)]:
        optimizer = fusedopt.create(name, network().parameters(), lr=0.25)
        assert (type(optimizer), optimizer.defaults["lr"]) == (kind, 0.25)
    with pytest.raises(ValueError, match=r"'adamv'.*AdamW"):
        fusedopt.create("adamv", network().parameters())


def test_weight_decay_groups():
    nn = torch.nn
    model = nn.ModuleDict(
        dict(
            embed=nn.Embedding(4, 4),
            attend=nn.MultiheadAttention(4, 1),
            square=nn.LayerNorm((4, 4)),
            batch=nn.BatchNorm1d(4, dtype=FP16),
            frozen=nn.Linear(4, 4).requires_grad_(False),
            head=nn.Linear(4, 4, bias=False),
            joint=type("LayerNormLinear", (nn.Linear,), {})(4, 4, bias=False),
        )
    )
    model.head.weight = model.embed.weight
    names = {param: name for name, param in model.named_parameters()}
    groups = fusedopt.weight_decay_groups(model, 0.1)
    assert [(g["weight_decay"], " ".join(map(names.get, g["params"]))) for g in groups] == [
        (0.1, "embed.weight attend.in_proj_weight attend.out_proj.weight joint.weight"),
        (
            0,
            "attend.in_proj_bias attend.out_proj.bias square.weight square.bias "
            "batch.weight batch.bias",
        ),
    ]
