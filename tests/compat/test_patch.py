"""`fusedopt.patch()`. It changes a process for good, so each test starts one."""

import json
import subprocess
import sys

import pytest

import fusedopt
from fusedopt.compat.redirects import takeover
from tests.support.environment import ROOT, imported


@pytest.fixture
def run(tmp_path):
    """Runs a script, which gets a folder. Returns its last line of output, and the messages."""
    for package in ("transformers", "bitsandbytes"):
        imported(package)

    def run(script, *arguments):
        command = [sys.executable, "-c", script, str(tmp_path), *arguments]
        result = subprocess.run(command, cwd=ROOT, text=True, capture_output=True)
        assert result.returncode == 0, result.stderr
        lines = (line for line in result.stderr.splitlines() if line.startswith("fusedopt: "))
        said = [line.removeprefix("fusedopt: ") for line in lines if "compiling" not in line]
        return json.loads(result.stdout.splitlines()[-1]), said

    return run


WITHOUT_THE_PACKAGES = """
import json, sys
sys.modules.update(dict.fromkeys(["bitsandbytes", "torchao", "schedulefree", "optimi"]))
import fusedopt, torch

fusedopt.patch()
from fusedopt.compat.transformers.names import CHOICES
from tests.support.trainers import *

def build(name):
    return build_trainer(sys.argv[1], optim=name, width=64, max_steps=2, dtype=torch.bfloat16)

kept = [type(build(name).create_optimizer()).__module__ for name in ("adamw_torch", "adamw_torch")]
try:
    build("lomo").create_optimizer()
except ImportError:
    fusedopt.patch(torch=True)
differing = []
for name in [*CHOICES, "adamw_8bit"]:
    patched, asked = build(name), use_optimizer(build(name))
    is_same = torch.equal(trained(patched), trained(asked))
    if not is_same or in_eight_bits(patched) != in_eight_bits(asked):
        differing.append(name)
    assert isinstance(patched.optimizer.optimizer, fusedopt.FusedOptimizer)
print(json.dumps([kept, differing, list(CHOICES), sys.modules["bitsandbytes"]]))
"""


def test_every_name_trains_as_under_use_optimizer_without_its_package(run):
    (kept, differing, names, package), said = run(WITHOUT_THE_PACKAGES)
    assert (kept, differing, package) == (["torch.optim.adamw"] * 2, [], None)
    assert "left the Trainer's optim='adamw_torch' as it is; `run --torch`" in said[0]
    assert "optim='lomo' as it is, because fusedopt does not have its algorithm" in said[1]
    replaced = [line.split("'")[2] for line in said if line.startswith("replaced the Trainer")]
    assert replaced == names


AFTER_THE_IMPORTS = """
import gc, json, pickle, sys, torch, weakref
import bitsandbytes as bnb
from bitsandbytes.optim import Lion8bit
from tests.support.trainers import *

folder = sys.argv[1]

def build(name):
    saving = dict(save_strategy="steps", save_steps=2, max_steps=6, learning_rate=1e-3)
    return build_trainer(f"{folder}/{name}", optim="paged_adamw_8bit", width=64, **saving)

def resumed(name, checkpoint):
    trainer = build(name)
    return trained(trainer, resume_from_checkpoint=f"{folder}/{checkpoint}"), trainer

start, real = weights((theirs := build("real")).model), trained(theirs)
pickled = pickle.dumps(theirs.optimizer.optimizer)

import fusedopt
fusedopt.patch()
fusedopt.patch()
try:
    fusedopt.patch(keep="bitsandbytes")
except RuntimeError:
    gc.disable()
switched, ours = resumed("switched", "real/checkpoint-2")
again, last = resumed("again", "switched/checkpoint-4")
last = weakref.ref(last)
Lion8bit([torch.ones(1)])
print(json.dumps(dict(
    error=float((switched - real).norm() / (real - start).norm()),
    is_freed=not gc.isenabled() and last() is None,
    resumes_exactly=torch.equal(again, switched),
    same_bits=in_eight_bits(ours) == in_eight_bits(theirs) != [],
    logged_norms=sum("grad_norm" in entry for entry in ours.state.log_history),
    unpickled=[float(state["step"]) for state in pickle.loads(pickled).state.values()][0],
)))
"""


def test_a_run_of_bitsandbytes_goes_on_and_then_resumes_exactly(run):
    found, said = run(AFTER_THE_IMPORTS)
    assert 0 < found.pop("error") < 0.05
    assert found == dict(
        is_freed=True, resumes_exactly=True, same_bits=True, logged_norms=6, unpickled=6
    )
    assert said == [
        "replaced the Trainer's optim='paged_adamw_8bit' with fusedopt's AdamW, with 8-bit state",
        "left bitsandbytes.optim.lion.Lion8bit as it is, because its class was imported by name "
        "before fusedopt.patch()",
    ]


def test_wrong_arguments_are_refused_before_anything_is_replaced():
    with pytest.raises(ValueError, match=r"keep takes apex, bitsandbytes, .* and not 'bnb'"):
        fusedopt.patch(keep="bnb")
    with pytest.raises(TypeError, match="torch must be True or False"):
        fusedopt.patch("bitsandbytes")
    assert not takeover.taken


SMALL_PACKAGES = """
import json, pathlib, sys, torch
if sys.argv[2] == "installed":
    sys.path.insert(0, sys.argv[1])
    for path in ("prodigyopt.prodigy.Prodigy", "came_pytorch.CAME.CAME"):
        package, module, name = path.split(".")
        (folder := pathlib.Path(sys.argv[1], package)).mkdir()
        (folder / "__init__.py").write_text(f"from .{module} import {name}")
        (folder / f"{module}.py").write_text(f"class {name}: ...")
import fusedopt

fusedopt.patch()
import prodigyopt
from came_pytorch import CAME
from came_pytorch.CAME import CAME as FromItsModule
from prodigyopt.prodigy import Prodigy

assert (Prodigy, FromItsModule) == (prodigyopt.Prodigy, CAME)
built = [kind([torch.ones(2, dtype=torch.bfloat16)], 0.5) for kind in (Prodigy, CAME)]
print(json.dumps([each.master_weights for each in built]))
"""


@pytest.mark.parametrize("state", ["installed", "absent"])
def test_prodigyopt_and_came_pytorch(run, state):
    has_masters, said = run(SMALL_PACKAGES, state)
    assert has_masters == [True, False]
    assert "replaced prodigyopt.Prodigy" in said[0]
    assert "keeps fp32 master weights" in said[1]
    assert "replaced came_pytorch.CAME" in said[2]
