"""Fused optimizers for PyTorch, bit for bit with their references in `fusedopt.reference`."""

from fusedopt import reference
from fusedopt.optim.adam import Adam, AdamW
from fusedopt.optim.adan import Adan
from fusedopt.optim.apex import FusedAdam
from fusedopt.optim.lamb import Lamb
from fusedopt.optim.lars import LARS
from fusedopt.optimizer import FusedOptimizer

__version__ = "0.1.0"

__all__ = ["LARS", "Adam", "AdamW", "Adan", "FusedAdam", "FusedOptimizer", "Lamb", "reference"]
