"""Types of the keywords that every optimizer takes; `FusedOptimizer` says what they mean.

They come in pieces, because an upstream's signature may already have placed some of them.
"""

from torch import Tensor
from typing_extensions import TypedDict

from fusedopt.state.types import MasterWeights, StateDtype

#: A learning rate or a beta. A tensor has one element.
Rate = float | Tensor


class CoreKeywords(TypedDict, total=False):
    backend: str
    state_dtype: StateDtype
    stochastic_rounding: bool | None
    rounding_seed: int
    max_tensor_grad_norm: float | None
    skip_nonfinite: bool
    skip_spikes: float | None
    track_norms: bool
    offload_state: bool
    ema_decay: Rate | None
    ema_warmup: bool


class OwnKeywords(CoreKeywords, total=False):
    """Every keyword that fusedopt adds to those of torch's optimizers."""

    master_weights: MasterWeights
    max_grad_norm: float | None


class Switches(TypedDict, total=False):
    """Keywords of torch's optimizers that most classes here accept without naming them."""

    maximize: bool
    fused: bool | None
    differentiable: bool


class AfterMaximize(OwnKeywords, total=False):
    capturable: bool
    fused: bool | None
    differentiable: bool


class AfterForeach(OwnKeywords, Switches, total=False):
    capturable: bool


class AllKeywords(AfterForeach, total=False):
    foreach: bool | None
