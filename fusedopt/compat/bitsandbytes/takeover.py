"""`install`, which puts this package's classes in place of those of `bitsandbytes.optim`."""

from __future__ import annotations

import sys
from typing import Any

import wrapt

from fusedopt.compat.bitsandbytes import adagrad, adam, ademamix, lion, rmsprop, sgd
from fusedopt.compat.bitsandbytes.base import BitsandbytesOptimizer
from fusedopt.compat.redirects import messages, redirect

#: Every class, by name.
CLASSES: dict[str, type[BitsandbytesOptimizer]] = {
    name: value
    for module in (adagrad, adam, ademamix, lion, rmsprop, sgd)
    for name, value in vars(module).items()
    if isinstance(value, type) and value.__module__ == module.__name__ and name[0] != "_"
}


def install() -> None:
    """Replace the classes of `bitsandbytes.optim` with these, once that package is imported.

    Nothing else of bitsandbytes changes, so QLoRA keeps its layers. If the package is not
    installed, this does nothing: libraries would take a stand-in to mean that the layers are there.

    Examples:
        >>> import fusedopt.compat.bitsandbytes
        >>> fusedopt.compat.bitsandbytes.install()
    """
    redirect.on_import("bitsandbytes.optim", _replace)


def _replace() -> None:
    package = sys.modules["bitsandbytes.optim"]
    contents: dict[str, dict[str, Any]] = {}
    for name, kind in CLASSES.items():
        if (original := getattr(package, name, kind)) is not kind:
            contents.setdefault(original.__module__.rpartition(".")[2], {})[name] = kind
    if contents:
        redirect.replace(package.__name__, contents)
        base = sys.modules["bitsandbytes.optim.optimizer"].Optimizer8bit
        wrapt.wrap_function_wrapper(base, "__init__", _report_original)


def _report_original(construct: Any, optimizer: Any, args: Any, kwargs: Any) -> None:
    """Any optimizer that still derives from bitsandbytes' base class has been left alone."""
    construct(*args, **kwargs)
    kind = type(optimizer)
    if any(base.__name__ in CLASSES for base in kind.__mro__):
        reason = "its class was imported by name before fusedopt.patch()"
    else:
        reason = "fusedopt does not have its algorithm"
    name = f"{kind.__module__}.{kind.__name__}"
    messages.say(f"kept {name}", f"left {name} as it is, because {reason}")
