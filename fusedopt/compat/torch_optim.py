"""`install`, which puts fusedopt's classes in place of those of `torch.optim`."""

import torch

from fusedopt.compat import redirect
from fusedopt.optim import OPTIMIZERS

#: torch's Adafactor is not among these, because it is another algorithm than fusedopt's.
NAMES = ("Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "SGD")


def install() -> None:
    """Make `torch.optim.AdamW` be `fusedopt.AdamW`, and likewise the other `NAMES`."""
    redirect.replace(torch.optim.__name__, {n.lower(): {n: OPTIMIZERS[n]} for n in NAMES})
