"""Makes another library's import statements give fusedopt's names."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import sys
from collections.abc import Mapping
from typing import Any


def is_installed(package: str) -> bool:
    spec = importlib.util.find_spec(package)
    # A folder that merely has the name, such as a clone, is no installation.
    return spec is not None and spec.origin is not None


def provide(module_name: str, names: Mapping[str, Any]) -> None:
    """`from module_name import ...` finds it without looking for the packages above it."""
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(module_name, None))
    vars(module).update(names)
    sys.modules[module_name] = module
