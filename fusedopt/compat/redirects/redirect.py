"""Makes another library's import statements give fusedopt's names."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

#: For each submodule of a package, the names that it defines. The package exports them all.
Contents = Mapping[str, Mapping[str, Any]]

#: Maps each of fusedopt's classes to the name of the class that it replaces, for `run`'s messages.
replaced: dict[type, str] = {}


def has_submodule(package: str, name: str) -> bool:
    """Whether `package` is installed and has the submodule `name`. This imports nothing."""
    spec = importlib.util.find_spec(package)
    # A folder that merely has the name, such as a clone, is no installation.
    if spec is None or spec.origin is None or not spec.submodule_search_locations:
        return False
    folders = list(spec.submodule_search_locations)
    return importlib.machinery.PathFinder.find_spec(name, folders) is not None


def provide_package(name: str, contents: Contents, **others: Any) -> None:
    """Create a stand-in for a package that is not installed, so `from name import ...` works.

    The packages above it are not created, so importing one of those still fails.

    Args:
        name: the package's full name, such as "apex.optimizers".
        contents: for each submodule, the objects that it defines, by name. The package exports them
            all.
        others: objects that the package exports, but none of its submodules.
    """
    for module_name in (name, *(f"{name}.{submodule}" for submodule in contents)):
        spec = importlib.machinery.ModuleSpec(module_name, None, is_package=module_name == name)
        sys.modules[module_name] = importlib.util.module_from_spec(spec)
    replace(name, contents, **others)


def replace(name: str, contents: Contents, **others: Any) -> None:
    """Replace objects in a package that has been imported, and in the submodules that define them.

    Code that has already imported one of the objects keeps the original.

    Args:
        name: the package's full name, such as "torch.optim".
        contents: for each submodule, the new objects, by name. The package exports them all.
        others: new objects for the package alone.
    """
    package = sys.modules[name]
    vars(package).update(others)
    for submodule, names in contents.items():
        vars(package).update(names)
        replaced.update({v: f"{name}.{k}" for k, v in names.items() if isinstance(v, type)})
        if (original := sys.modules.get(f"{name}.{submodule}")) is not None:
            # The original class looks itself up in its module's globals, as in
            # `super(Class, self)`, so changing that module would break it and its subclasses.
            # Importers get a changed copy of the module instead.
            copy = sys.modules[f"{name}.{submodule}"] = ModuleType(original.__name__)
            vars(copy).update(vars(original), **names)
            # A package may export a class under the name of the module that defines it.
            setattr(package, submodule, names.get(submodule, copy))


def on_import(name: str, action: Callable[[], None]) -> None:
    """Call `action` after the module `name` is imported, or at once if it already has been."""
    import wrapt

    wrapt.register_post_import_hook(lambda _: action(), name)


def replace_on_import(name: str, contents: Contents, **others: Any) -> None:
    """Call `replace` with these arguments as soon as the package `name` has been imported.

    The package is not imported here, because the script may need to set up its environment first.
    """
    on_import(name, lambda: replace(name, contents, **others))


def take_package(name: str, contents: Contents) -> None:
    """Replace all that a small package has, or stand in for the package if it is absent."""
    if name in sys.modules or any(has_submodule(name, each) for each in contents):
        replace_on_import(name, contents)
    else:
        provide_package(name, contents)
