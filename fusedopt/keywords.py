"""Types of the keywords that every optimizer takes; `FusedOptimizer` says what they mean.

They come in pieces, because an upstream's signature may already have placed some of them.
"""

import torch
from typing_extensions import TypedDict

from fusedopt.runtime.types import MasterWeights


class CoreKeywords(TypedDict, total=False):
    backend: str
    state_dtype: torch.dtype
    stochastic_rounding: bool
    rounding_seed: int
    skip_nonfinite: bool


class OwnKeywords(CoreKeywords, total=False):
    """All that torch's optimizers lack."""

    master_weights: MasterWeights
    max_grad_norm: float | None


class AllKeywords(OwnKeywords, total=False):
    capturable: bool
    maximize: bool
    foreach: bool | None
    fused: bool | None
    differentiable: bool
