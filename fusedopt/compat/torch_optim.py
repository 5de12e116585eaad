"""`install`, which puts fusedopt's classes in place of those of `torch.optim`."""

import torch

from fusedopt.catalogue import OPTIMIZERS
from fusedopt.compat.redirects import redirect

#: torch's Adafactor is not among these, because it is another algorithm than fusedopt's.
NAMES = ("Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "SGD")


def install() -> None:
    """Replace `torch.optim.AdamW`, and the other classes in `NAMES`, with fusedopt's.

    This holds for the whole process, but code that has already imported a class by name keeps
    torch's. Unlike torch's classes, the replacements keep fp32 master weights and fp32 state for
    16-bit parameters, which takes more memory.

    Examples:
        >>> import fusedopt.compat.torch_optim
        >>> fusedopt.compat.torch_optim.install()
        >>> torch.optim.AdamW is fusedopt.AdamW
        True
    """
    redirect.replace(torch.optim.__name__, {n.lower(): {n: OPTIMIZERS[n]} for n in NAMES})
