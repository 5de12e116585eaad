"""NVIDIA apex's signatures over the same rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.keywords import CoreKeywords
from fusedopt.optim.adam import AdamFamily
from fusedopt.runtime import checks
from fusedopt.runtime.types import MasterWeights

_RETIRED_STEP_ARGUMENTS = ("grads", "output_params", "scale", "grad_norms", "grad_scaler")


class _ApexKeywords(CoreKeywords, total=False):
    max_grad_norm: float | None
    maximize: bool
    foreach: bool | None
    fused: bool | None
    differentiable: bool


class FusedAdam(AdamFamily):
    """`apex.optimizers.FusedAdam`. Weight decay is decoupled unless `adam_w_mode` is off."""

    _mirrors_step = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: MasterWeights = False,
        **common: Unpack[_ApexKeywords],
    ) -> None:
        if amsgrad:
            raise RuntimeError("FusedAdam has no amsgrad, as in apex; Adam and AdamW have it")
        checks.switch("adam_w_mode", adam_w_mode)
        checks.switch("set_grad_none", set_grad_none)
        self.set_grad_none = set_grad_none
        defaults = dict(
            lr=lr,
            bias_correction=bias_correction,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            decoupled_weight_decay=bool(adam_w_mode),
        )
        super().__init__(
            params,
            defaults,
            capturable=capturable,
            master_weights=master_weights,
            **common,
        )

    @property
    def adam_w_mode(self) -> int:
        """Kept in the groups under torch's name for it, so that checkpoints carry it."""
        return int(self.param_groups[0]["decoupled_weight_decay"])

    @adam_w_mode.setter
    def adam_w_mode(self, decoupled: int) -> None:
        for group in (self.defaults, *self.param_groups):
            group["decoupled_weight_decay"] = bool(decoupled)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Clear the gradients; `set_to_none` defaults to the constructor's `set_grad_none`."""
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    # The retired arguments stay out of the signature: GradScaler switches to a deprecated
    # protocol when it sees one named `grad_scaler`.
    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Take one step. apex's retired arguments are accepted as long as they are None."""
        for name, value in [*zip(_RETIRED_STEP_ARGUMENTS, args, strict=False), *kwargs.items()]:
            if name not in _RETIRED_STEP_ARGUMENTS:
                raise TypeError(f"step() got an unexpected keyword argument {name!r}")
            if value is not None:
                raise RuntimeError(
                    f"step() does not take {name}: gradients come from .grad, "
                    "and loss scaling from scaler.step(optimizer)"
                )
        return super().step(closure)
