"""`python -m fusedopt run`.

apex and TransformerEngine need a GPU to install, so small packages with their layout stand in.
"""

import functools
import os
import signal
import subprocess
import sys

import pytest

from tests.support.environment import ROOT, imported

NONE = "fusedopt: the script built none of the optimizers that run replaces"
REPLACED = "fusedopt: replaced apex.optimizers.FusedAdam with fusedopt's FusedAdam"


@pytest.fixture
def run(tmp_path):
    """Writes the files, runs the command in their folder, and returns its output and messages."""

    def run(files, *command, status=0, **variables):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        path = os.pathsep.join(map(str, [ROOT, tmp_path / "site"]))
        result = subprocess.run(
            [sys.executable, "-m", "fusedopt", "run", *(command or ["train.py"])],
            cwd=tmp_path,
            env=dict(os.environ, PYTHONPATH=path, **variables),
            text=True,
            capture_output=True,
        )
        assert result.returncode == status, result.stderr
        said = [line for line in result.stderr.splitlines() if line.startswith("fusedopt:")]
        return result.stdout.strip(), said

    return run


SCRIPT = """
import atexit, importlib.util, os, pickle, sys
import amp_C, beside, torch
from apex.contrib.clip_grad import clip_grad_norm_
from apex.multi_tensor_apply import multi_tensor_applier
from apex.multi_tensor_apply.multi_tensor_apply import MultiTensorApply
from apex.optimizers import FusedLAMB, fused_sgd
from apex.optimizers.fused_adam import FusedAdam
from amp_C import multi_tensor_adam_capturable_master, multi_tensor_unscale_l2norm

param = torch.ones(4)
param.grad = torch.ones(4)
FusedAdam([param], lr=0.5).step()
FusedAdam([param])
norm, _ = multi_tensor_applier(amp_C.multi_tensor_l2norm, torch.zeros(1).int(), [[param]], False)
assert fused_sgd.FusedSGD.__module__ == FusedLAMB.__module__
print(__name__, sys.argv[1:], FusedLAMB.__module__, norm.item(), importlib.util.find_spec("apex"))
assert os.path.isabs(__file__)

class Config: ...

atexit.register(lambda: pickle.dumps(Config()) and print("pickled"))
sys.exit(3)
"""


@pytest.mark.parametrize("target", [["train.py"], ["-m", "train"], ["job"]], ids=" ".join)
def test_a_script_a_module_or_a_folder(run, target):
    arguments = ["--help", "-m", "--torch", "--", "1"]
    script = "job/__main__.py" if target == ["job"] else "train.py"
    files = {script: SCRIPT, os.path.join(os.path.dirname(script), "beside.py"): ""}
    output, said = run(files, *target, *arguments, status=3)
    assert output.splitlines() == [f"__main__ {arguments} fusedopt.optim.apex 1.0 None", "pickled"]
    assert said == [REPLACED]


CHILDREN = """
import multiprocessing, os, subprocess, sys, torch
from apex.optimizers import FusedAdam

def report():
    print(type(FusedAdam([torch.ones(1)])).__module__, flush=True)

if __name__ == "__main__" and sys.argv[1:]:
    report()
elif __name__ == "__main__":
    # This is how Lightning starts the other ranks.
    subprocess.check_call([sys.executable, __file__, "again"])
    other = "import sys, sitecustomize; print('torch' in sys.modules, sitecustomize.MARK)"
    subprocess.check_call([sys.executable, "-c", other])
    os.environ["PYTHONPATH"] = "elsewhere"
    multiprocessing.get_context("spawn").Process(target=report).start()
"""


def test_children_are_reached_and_the_job_speaks_once(run):
    output, said = run({"train.py": CHILDREN, "site/sitecustomize.py": "MARK = 7"})
    assert output.splitlines() == ["fusedopt.optim.apex", "False 7", "fusedopt.optim.apex"]
    assert said == [REPLACED]


RELAUNCHED_PACKAGE = """
import subprocess, sys
from apex.optimizers import FusedAdam

if not sys.argv[1:]:
    # For `python -m job`, Lightning starts `python -m job.__main__`.
    subprocess.check_call([sys.executable, "-m", __spec__.name, "again"])
    raise RuntimeError("the script fails before it has built an optimizer")
print(FusedAdam.__module__)
"""


def test_a_relaunched_package_is_reached_and_a_failure_gets_no_message(run):
    files = {"job/__init__.py": "", "job/__main__.py": RELAUNCHED_PACKAGE}
    assert run(files, "-m", "job", status=1) == ("fusedopt.optim.apex", [])


LIKE_NANOGPT = """
import inspect, torch
from torch.optim.adam import Adam

model = torch.nn.Linear(4, 4, dtype=torch.bfloat16)
fused = "fused" in inspect.signature(torch.optim.AdamW).parameters
groups = [{"params": model.parameters()}]
optimizer = torch.optim.AdamW(groups, lr=0.1, betas=(0.9, 0.95), fused=fused)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
torch.compile(model, backend="eager")(torch.ones(4, dtype=torch.bfloat16)).sum().backward()
optimizer.step()
# torchtitan tests this before it adds its hook.
print(type(optimizer).__module__[:5], fused, isinstance(optimizer, (Adam, torch.optim.Adam)))
"""


def test_torchs_classes_stay_unless_asked_for(run):
    output, said = run({"train.py": LIKE_NANOGPT})
    assert output == "torch True True"
    assert said == [f"{NONE}; with --torch, it also replaces torch.optim's"]


def test_torchs_classes_are_replaced_on_request(run):
    output, said = run({"train.py": LIKE_NANOGPT}, "--torch", "train.py")
    assert output == "fused True True"
    assert said[0] == "fusedopt: replaced torch.optim.AdamW with fusedopt's AdamW"
    assert "triples" in said[1]


def test_only_the_first_rank_speaks_and_an_unrelated_apex_is_left_alone(run):
    script = "from apex.optimizers import FusedAdam\nimport apex, torch\n"
    script += "print(type(FusedAdam([torch.ones(1)])).__module__, apex.MARK)"
    files = {"train.py": script, "site/apex/__init__.py": "MARK = 7"}
    assert run(files, RANK="1") == ("fusedopt.optim.apex 7", [])


INSTALLED = """
import sys, torch
assert not {"apex", "transformer_engine"} & sys.modules.keys(), "they were imported too early"
from apex.optimizers.fused_adam import FusedAdam
from transformer_engine.pytorch.optimizers import FusedAdam as TeAdam, multi_tensor_scale_tensor
import apex, transformer_engine as te

assert apex.optimizers.FusedAdam is FusedAdam
assert te.pytorch.optimizers.fused_adam.FusedAdam is TeAdam
assert apex.optimizers.Other == te.pytorch.Linear == 7
assert te.pytorch.optimizers.multi_tensor_adam_fp8 == 7
assert "amp_C" not in sys.modules
TeAdam([torch.ones(1)])
print(FusedAdam.__module__, TeAdam.__module__)
"""


def test_of_the_real_libraries_only_the_optimizers_are_replaced(run):
    te, exports = "site/transformer_engine", "from .fused_adam import FusedAdam\n"
    files = {
        "train.py": INSTALLED,
        "site/apex/__init__.py": "from . import optimizers",
        "site/apex/optimizers/__init__.py": exports + "Other = 7",
        "site/apex/optimizers/fused_adam.py": "class FusedAdam: ...",
        f"{te}/__init__.py": "from . import pytorch",
        f"{te}/pytorch/__init__.py": "from . import optimizers\nLinear = 7",
        f"{te}/pytorch/optimizers/__init__.py": exports + "multi_tensor_adam_fp8 = 7",
        f"{te}/pytorch/optimizers/fused_adam.py": "class FusedAdam: ...",
    }
    output, (message,) = run(files)
    assert output == "fusedopt.optim.apex fusedopt.compat.transformer_engine"
    assert "replaced transformer_engine.pytorch.optimizers.FusedAdam" in message


WITH_BITSANDBYTES = """
import os, sys
assert "torch" not in sys.modules, "it was imported before the script could set its variables"
from bitsandbytes.optim.adamw import PagedAdamW8bit
import bitsandbytes as bnb, torch

for kind in (PagedAdamW8bit, bnb.optim.PagedAdamW8bit, bnb.optim.LAMB8bit):
    print(type(kind([torch.ones(1)])).__module__.partition(".")[0], end=" ")
print(bnb.nn.Linear4bit.__module__, flush=True)
"""


def test_a_command_and_its_children_are_reached(run):
    imported("bitsandbytes")
    shell = f"{sys.executable} train.py && {sys.executable} -m train; exit 5"
    output, said = run({"train.py": WITH_BITSANDBYTES}, "--", "sh", "-c", shell, status=5)
    assert output.splitlines() == ["fusedopt fusedopt bitsandbytes bitsandbytes.nn.modules"] * 2
    assert said == [
        "fusedopt: replaced bitsandbytes.optim.PagedAdamW8bit with fusedopt's PagedAdamW8bit",
        "fusedopt: left bitsandbytes.optim.lamb.LAMB8bit as it is, because fusedopt does not have "
        "its algorithm",
    ]


@pytest.mark.parametrize("line", ["prodigyopt import Prodigy", "came_pytorch import CAME"])
def test_a_command_may_import_an_optimizer_before_torch(run, line):
    files = {"train.py": f"from {line} as kind\nprint(kind.__module__)"}
    assert run(files, "--", sys.executable, "train.py")[0].startswith("fusedopt.")


def test_a_library_can_be_kept(run):
    imported("bitsandbytes")
    command = "--keep", "bitsandbytes", "--", "SOME_VARIABLE=1", sys.executable, "train.py"
    output, (message,) = run({"train.py": WITH_BITSANDBYTES}, *command)
    assert output.split()[:3] == ["bitsandbytes"] * 3
    assert message.startswith(NONE)


def test_the_ranks_of_a_launcher_are_reached_and_speak_once(run):
    script = "from apex.optimizers import FusedAdam\nimport torch\n"
    script += "print(type(FusedAdam([torch.ones(1)])).__module__)"
    launcher = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    output, said = run({"train.py": script}, "--", *launcher, "train.py")
    assert output.count("fusedopt.optim.apex") == 2
    assert said == [REPLACED]


def test_a_child_that_cannot_be_reached_says_so(run):
    command = "env", "-u", "FUSEDOPT_JOB", sys.executable, "-c", "import amp_C"
    _, (message,) = run({}, "--", *command, status=1)
    assert "keeps its optimizers, as it was not given the variable FUSEDOPT_JOB" in message


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda each: each.name)
def test_a_signal_reaches_the_command(number):
    script = "import time; print(flush=True); time.sleep(60)"
    command = [sys.executable, "-m", "fusedopt", "run", "--", sys.executable, "-c", script]
    # A shell starts a background job, which these tests may be, with SIGINT ignored.
    usual = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, start_new_session=True, preexec_fn=usual
    ) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait() == 128 + number
