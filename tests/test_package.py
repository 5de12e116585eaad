"""The shape of the package."""

import ast
import re

from tests.support.environment import ROOT, python

#: Names with one leading underscore that belong to Python, fusedopt or transformers, not to torch.
NOT_TORCHS = {
    "_asdict",
    "_fields",
    "_make",
    "_replace",
    "_fusedopt_adoption",
    "_getframe",
    "_signal",
    "_step_history",
    "_run_module_as_main",
}
NOT_TORCHS |= {"_native", "_length", "_codes", "_exponents", "_row", "_with_average"}
NOT_TORCHS |= {"_initializing", "_is_owned"}
NOT_TORCHS |= {"_DROPPED", "_OCTAVES", "_HEADROOM"}
NOT_TORCHS |= {"_inner_training_loop", "_run_epoch", "_clip_grad_norm", "_get_grad_norm"}
NOT_TORCHS |= {"_get_output_dir", "_load_best_model", "_trial"}


def private_names(tree):
    """Every private name that the code reads from another object, imports, or spells as text."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
            yield node.attr
        elif isinstance(node, ast.ImportFrom | ast.Import):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
            yield from (
                word for path in paths if "fusedopt" not in path for word in path.split(".")
            )
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_every_private_interface_of_torch_is_in_one_file():
    trees = {path: ast.parse(path.read_text()) for path in ROOT.glob("fusedopt/**/*.py")}
    gathered = trees.pop(ROOT / "fusedopt/_torch.py")
    ours = set(NOT_TORCHS)
    for node in (node for tree in trees.values() for node in ast.walk(tree)):
        if isinstance(getattr(node, "ctx", None), ast.Store) or isinstance(node, ast.FunctionDef):
            ours.add(
                getattr(node, "attr", None)
                or getattr(node, "id", None)
                or getattr(node, "name", None)
            )

    def foreign(tree):
        return {n for n in private_names(tree) if re.fullmatch(r"_[A-Za-z]\w*", n)} - ours

    assert foreign(gathered) >= {"_C", "_compile", "_local_tensor", "_is_zerotensor"}
    assert "_step_supports_amp_scaling" not in ours
    assert {path.name: found for path, tree in trees.items() if (found := foreign(tree))} == {}
    for path in ROOT.glob("csrc/*/*"):
        assert not re.search(r'"_[a-z]\w*"', path.read_text()), path


def test_importing_leaves_triton_and_the_frameworks_alone():
    loaded = python("-c", "import sys, fusedopt; print(*sys.modules)").split()
    assert "fusedopt.catalogue" in loaded
    assert not {"triton", "torch._dynamo", "torch.distributed.tensor", "transformers"} & set(loaded)
