"""Imports the compiled module, and refuses one that was built from other sources."""

from __future__ import annotations

import importlib
import importlib.util
from types import ModuleType

from fusedopt.backends.native import header, library
from fusedopt.plan.backend import UnavailableError

_NAME = "fusedopt._native"


def import_native() -> ModuleType:
    """Raises `UnavailableError` if the module is missing, broken or stale."""
    if importlib.util.find_spec(_NAME) is None:
        raise UnavailableError(
            f"{_NAME} was not built; install fusedopt again with a C++ compiler in PATH"
        )
    try:
        module = importlib.import_module(_NAME)
        built_for = module.layout_digest, module.interface_digest
        if built_for != (header.DIGEST, library.interface_digest()):
            raise ImportError("it was built for another layout of the tables")
    except (ImportError, OSError) as error:
        raise UnavailableError(
            f"{_NAME} does not load ({error}); build fusedopt again on this machine"
        ) from error
    return module
