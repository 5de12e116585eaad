"""MkDocs hooks that add the README, the API reference and each source file that a page links to."""

from __future__ import annotations

import inspect
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

import fusedopt
from fusedopt import lang
from fusedopt.base.shared_help import KEYWORDS
from fusedopt.catalogue import CLASSES

ROOT = Path(__file__).resolve().parents[1]
_LINK_TO_SOURCE = re.compile(r"\]\(\.\./([^)#]+)\)")
_COMPAT = "transformers bitsandbytes torchao transformer_engine deepspeed apex megatron neox lmflow"


def _entry(item: object, *options: str) -> str:
    """The lines with which mkdocstrings documents a class or a function."""
    path = item if isinstance(item, str) else f"{item.__module__}.{item.__qualname__}"  # type: ignore[attr-defined]
    return "\n".join(
        [f"::: {path}", *["    options:"] * bool(options), *(f"      {o}" for o in options)]
    )


def _api() -> dict[str, list[str]]:
    functions = [value for _, value in inspect.getmembers(fusedopt, inspect.isfunction)]
    language = (getattr(lang, name) for name in lang.__all__)
    reports = "step_plan, backends_used, grad_norm, step_skipped, skipped_steps"
    see_shared = "It also takes the [shared keywords](shared.md#keywords)."
    return {
        "shared": [
            "# What every optimizer has\n\n## Keywords",
            "\n".join(f"- **`{name}`**: {text}" for name, text in KEYWORDS.items()),
            _entry(
                fusedopt.FusedOptimizer,
                f"inherited_members: [{reports}, nonfinite_grads, tensor_norms]",
            ),
            _entry("fusedopt.step.measurements.TensorNorms", "show_if_no_docstring: true"),
        ],
        "optimizers": [
            "# Optimizer classes",
            *(
                f"{_entry(CLASSES[name])}\n\n{see_shared}"
                for name in sorted(CLASSES, key=str.lower)
            ),
        ],
        "functions": ["# Functions", *map(_entry, functions)],
        "compat": [
            "# Other libraries' interfaces",
            *(
                _entry(f"fusedopt.compat.{name}", "show_root_full_path: true")
                for name in _COMPAT.split()
            ),
        ],
        "lang": [
            "# The rule language",
            "These are in `fusedopt.lang`. Start with [Writing a rule](../writing-a-rule.md).",
            *(
                _entry(item)
                for item in language
                if getattr(item, "__module__", "").startswith("fusedopt.") and callable(item)
            ),
        ],
    }


def on_files(files: Files, config: MkDocsConfig) -> Files:
    readme = (ROOT / "README.md").read_text()
    # In the README, every path starts at the root. In a page, it starts in docs/.
    home = re.sub(r"\]\((?!http|#)(docs/)?", lambda m: "](" if m[1] else "](../", readme)
    pages = {"index.md": home, **{f"api/{n}.md": "\n\n".join(text) for n, text in _api().items()}}
    texts = [home, *(file.content_string for file in files.documentation_pages())]
    for path in {path for text in texts for path in _LINK_TO_SOURCE.findall(text)}:
        # A path that does not exist gets no page, and so is reported as a broken link.
        if (source := ROOT / path).is_file():
            pages[f"source/{path}.md"] = (
                f"# {path}\n\n````{source.suffix[1:]}\n{source.read_text()}````"
            )
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    is_top_level = "/" not in page.file.src_uri
    return _LINK_TO_SOURCE.sub(r"](source/\1.md)", markdown) if is_top_level else markdown
