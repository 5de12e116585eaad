"""Sphinx's settings. Its source folder is the repository, so that links work as they do in git."""

import inspect
import shutil
from pathlib import Path
from typing import Any

import fusedopt

project, release = "fusedopt", fusedopt.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**.md", "tools/site/*.rst"]
include_patterns += [f"{folder}/**README.md" for folder in ("benchmarks", "tests", "tools")]
html_theme, html_copy_source, myst_heading_anchors = "furo", False, 3
default_role, autodoc_typehints, autodoc_member_order = "code", "none", "bysource"

#: The sidebar: each caption, and its pages.
_CONTENTS = {
    "Start": "installation bitsandbytes switching trainer megatron",
    "Save memory": "storage 8-bit-state larger-models",
    "Train": "mixed-precision distributed diffusion muon checkpoints diverging-runs recipes",
    "Extend": "writing-a-rule architecture contributing",
    "Look up": "optimizers ../tools/site/api differences checkpoint-format failures numerics "
    "performance results/* ../CHANGELOG",
    "Beside the code": "../benchmarks/README ../tests/README ../tests/data/README "
    "../tests/support/gpusim/README ../tools/gpu_check/README",
}


def _add_contents(app: Any, name: str, source: list[str]) -> None:
    for caption, pages in _CONTENTS.items() if name == root_doc else ():
        listed = "".join(f"docs/{page}\n" for page in pages.split())
        source[0] += f"\n```{{toctree}}\n:caption: {caption}\n:hidden:\n:glob:\n\n{listed}```\n"


def _list_keywords_once(
    app: Any, what: str, name: str, item: Any, _: Any, lines: list[str]
) -> None:
    """`help()` repeats the shared keywords in every class, where a page needs only a link."""
    is_subclass = inspect.isclass(item) and item is not fusedopt.FusedOptimizer
    if is_subclass and "Keyword Args:" in lines:
        shared = "It also takes the keywords of :class:`fusedopt.FusedOptimizer`."
        lines[lines.index("Keyword Args:") :] = [shared, ""]


def _copy_home_page(app: Any, error: Exception | None) -> None:
    if not error:
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app: Any) -> None:
    app.connect("source-read", _add_contents)
    # This must come before napoleon rewrites the docstring.
    app.connect("autodoc-process-docstring", _list_keywords_once, priority=0)
    app.connect("build-finished", _copy_home_page)
