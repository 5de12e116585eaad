"""The classes of `bitsandbytes.optim`, with their signatures, over fusedopt's own 8-bit format.

Each loads the checkpoints of bitsandbytes, and `to_bitsandbytes` writes one. That library's LAMB
and LARS are missing, because they are other algorithms than fusedopt's.
"""

from fusedopt.compat.bitsandbytes.adagrad import Adagrad, Adagrad8bit, Adagrad32bit
from fusedopt.compat.bitsandbytes.adam import (
    Adam,
    Adam8bit,
    Adam32bit,
    AdamW,
    AdamW8bit,
    AdamW32bit,
    PagedAdam,
    PagedAdam8bit,
    PagedAdam32bit,
    PagedAdamW,
    PagedAdamW8bit,
    PagedAdamW32bit,
)
from fusedopt.compat.bitsandbytes.ademamix import (
    AdEMAMix,
    AdEMAMix8bit,
    AdEMAMix32bit,
    PagedAdEMAMix,
    PagedAdEMAMix8bit,
    PagedAdEMAMix32bit,
)
from fusedopt.compat.bitsandbytes.lion import (
    Lion,
    Lion8bit,
    Lion32bit,
    PagedLion,
    PagedLion8bit,
    PagedLion32bit,
)
from fusedopt.compat.bitsandbytes.overrides import GlobalOptimManager
from fusedopt.compat.bitsandbytes.rmsprop import RMSprop, RMSprop8bit, RMSprop32bit
from fusedopt.compat.bitsandbytes.sgd import SGD, SGD8bit, SGD32bit
from fusedopt.compat.bitsandbytes.takeover import install
from fusedopt.compat.bitsandbytes.writing import to_bitsandbytes

__all__ = ["GlobalOptimManager", "install", "to_bitsandbytes"]
__all__ += ["Adagrad", "Adagrad8bit", "Adagrad32bit"]
__all__ += ["Adam", "Adam8bit", "Adam32bit"]
__all__ += ["PagedAdam", "PagedAdam8bit", "PagedAdam32bit"]
__all__ += ["AdamW", "AdamW8bit", "AdamW32bit"]
__all__ += ["PagedAdamW", "PagedAdamW8bit", "PagedAdamW32bit"]
__all__ += ["AdEMAMix", "AdEMAMix8bit", "AdEMAMix32bit"]
__all__ += ["PagedAdEMAMix", "PagedAdEMAMix8bit", "PagedAdEMAMix32bit"]
__all__ += ["Lion", "Lion8bit", "Lion32bit"]
__all__ += ["PagedLion", "PagedLion8bit", "PagedLion32bit"]
__all__ += ["RMSprop", "RMSprop8bit", "RMSprop32bit"]
__all__ += ["SGD", "SGD8bit", "SGD32bit"]
