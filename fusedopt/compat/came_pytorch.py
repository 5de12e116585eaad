"""Puts fusedopt's CAME in place of the package came-pytorch."""

from typing import Any

from fusedopt.compat.redirects import redirect
from fusedopt.optim import came


class CAME(came.CAME):
    """`fusedopt.CAME` with no master weights, which would double the original's memory.

    16-bit weights are rounded stochastically instead.

    Examples:
        >>> from fusedopt.compat.came_pytorch import CAME
        >>> optimizer = CAME(model.parameters(), lr=2e-4)
    """

    def __init__(self, *args: Any, master_weights: Any = False, **options: Any) -> None:
        super().__init__(*args, master_weights=master_weights, **options)


def install() -> None:
    """Make `import came_pytorch` give this class, whether or not that package is installed."""
    redirect.take_package("came_pytorch", {"CAME": {"CAME": CAME}})
