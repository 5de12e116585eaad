"""Tells fusedopt's own classes and methods from those of a user's subclass."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any


def is_ours(class_or_function: Any) -> bool:
    return bool(class_or_function.__module__.startswith("fusedopt."))


def own_arguments(kind: type) -> Mapping[str, inspect.Parameter]:
    """The arguments of fusedopt's constructors of `kind`. Those of a subclass win."""
    arguments: dict[str, inspect.Parameter] = {}
    for base in filter(is_ours, reversed(kind.__mro__)):
        if "__init__" in vars(base):
            arguments |= inspect.signature(vars(base)["__init__"]).parameters
    return arguments
