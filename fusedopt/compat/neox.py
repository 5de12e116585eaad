"""GPT-NeoX's optimizers. Its SM3 is `fusedopt.SM3`."""

from __future__ import annotations

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.keywords import AllKeywords, Rate
from fusedopt.optim.madgrad import MadgradFamily


class madgrad_wd(MadgradFamily):
    """MADGRAD that shrinks the weights first. With momentum, that decay does not accumulate."""

    _fixed_options = {**MadgradFamily._fixed_options, "shrink_first": True}

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-2,
        momentum: float = 0.9,
        weight_decay: float = 0,
        eps: float = 1e-6,
        **common: Unpack[AllKeywords],
    ) -> None:
        defaults = dict(lr=lr, momentum=momentum, weight_decay=weight_decay, eps=eps)
        super().__init__(params, defaults, **common)
