"""The manual's examples run, and `help()` explains every class. `make docs` checks the links."""

import doctest
import inspect
import re

import pytest
import torch

import fusedopt
from fusedopt.base.shared_help import KEYWORDS
from fusedopt.catalogue import CLASSES
from fusedopt.compat import bitsandbytes, deepspeed, torchao, transformer_engine
from tests.support.environment import ROOT, imported, python

GPU = pytest.mark.gpu
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
#: An example that asks whether there is a GPU runs both without and with one.
EXAMPLES = [
    pytest.param(code, on_gpu, id=f"{page.stem}-{index}{'-gpu' * on_gpu}", marks=[GPU] * on_gpu)
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    for on_gpu in ([False, True] if "cuda.is_available" in code else ['"cuda"' in code])
]
PUBLIC = [*CLASSES.values(), transformer_engine.FusedAdam, deepspeed.FusedAdam]
PUBLIC += [*bitsandbytes.takeover.CLASSES.values(), torchao.AdamW8bit]


@pytest.mark.filterwarnings("ignore::UserWarning:(torch|transformers|peft)")
@pytest.mark.parametrize(("code", "on_gpu"), EXAMPLES)
def test_example(code, on_gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for package in {"transformers", "peft"}.intersection(code.split()):
        imported(package)
    if code.startswith("# torchrun"):
        if not on_gpu:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        elif torch.cuda.device_count() < 2:
            pytest.skip("needs 2 GPUs")
        # On a busy machine, one of gloo's threads can abort while Python shuts down.
        ending = "assert optimizer.state\nimport os\nos._exit(0)\n"
        (tmp_path / "example.py").write_text(code + ending)
        python("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "example.py")
        return
    # A dataclass looks its module up by name.
    scope = {"__name__": __name__}
    exec(code, scope)
    assert scope["optimizer"].state, "the example took no step"


def test_no_example_escapes_that_test_and_the_manual_stays_short():
    texts = [page.read_text() for page in PAGES]
    assert {kind for text in texts for kind in re.findall(r"```(\w+)", text)} == {
        "python",
        "sh",
        "text",
    }
    assert sum(len(text.split()) for text in texts) <= 20_000


def arguments_of(kind):
    parameters = inspect.signature(kind.__init__).parameters.values()
    return {p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}


def test_the_shared_keywords_are_those_of_the_base_class():
    assert arguments_of(fusedopt.FusedOptimizer) == {"self", "params", "defaults", *KEYWORDS}


@pytest.mark.parametrize("kind", PUBLIC, ids=lambda kind: kind.__name__)
def test_help_explains_every_argument_once_and_its_example_runs(kind):
    # NorMuon's docstring refers to Muon's for the arguments that they share.
    inherited = arguments_of(fusedopt.Muon) if kind is fusedopt.NorMuon else set()
    for name in (arguments_of(kind) | KEYWORDS.keys()) - inherited - {"self", "params"}:
        assert len(re.findall(rf"^    {name}: ", kind.__doc__, re.MULTILINE)) == 1, name
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    scope = dict(torch=torch, fusedopt=fusedopt, model=model, __name__=__name__)
    for example in doctest.DocTestParser().get_examples(kind.__doc__):
        exec(example.source, scope)
    assert isinstance(scope.get("optimizer"), kind), "no `Examples:` section builds `optimizer`"


def test_repr_shows_the_back_end_and_the_storage():
    optimizer = fusedopt.AdamW([param := torch.ones(2)], state_dtype="8bit")
    assert "Back end: auto, and no step so far" in repr(optimizer)
    param.grad = torch.ones(2)
    optimizer.step()
    assert (
        "Back end: cpu, in the last step\nStorage: master_weights=True, state_dtype='8bit'"
        in repr(optimizer)
    )
    assert "Parameter Group 0" in repr(optimizer)
