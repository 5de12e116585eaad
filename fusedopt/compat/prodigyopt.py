"""Puts `fusedopt.Prodigy` in place of the package prodigyopt."""

from fusedopt.compat.redirects import redirect
from fusedopt.optim.prodigy import Prodigy


def install() -> None:
    """Make `import prodigyopt` give fusedopt's class, whether or not that package is installed."""
    redirect.take_package("prodigyopt", {"prodigy": {"Prodigy": Prodigy}})
