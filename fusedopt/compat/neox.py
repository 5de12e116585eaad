"""GPT-NeoX's optimizers. Its SM3 is `fusedopt.SM3`."""

from __future__ import annotations

from dataclasses import replace

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import AllKeywords, Rate
from fusedopt.optim.madgrad import MadgradFamily


class madgrad_wd(MadgradFamily):
    """GPT-NeoX's `madgrad_wd`, a MADGRAD that shrinks the weights before each update.

    MADGRAD sets each weight to its starting value minus a scaled sum of all gradients. With
    momentum, the state holds a copy of the starting weights, which never decays and which every
    step pulls towards. So the weight decay does not accumulate, and weights that you overwrite
    drift back. Build a new optimizer for new weights.

    Args:
        lr: the learning rate. The gradient of step t enters the sums times `lr * sqrt(t)`.
        momentum: the share of the old weight that each step keeps, while the rest moves to the
            newly computed value. It must be below 1.
        weight_decay: decoupled, so each step shrinks a weight by `lr * weight_decay` of itself.
        eps: is added to the divisor, which is the cube root of the sum of squared gradients. It is
            also added to `lr`, so the weights move a little even at a rate of 0.

    Examples:
        >>> from fusedopt.compat.neox import madgrad_wd
        >>> optimizer = madgrad_wd(model.parameters(), lr=1e-2, weight_decay=0.01)
    """

    _schema = replace(
        MadgradFamily._schema, fixed={**MadgradFamily._schema.fixed, "shrink_first": True}
    )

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
