"""torchao's `AdamW8bit`, which transformers' Trainer builds for `optim="adamw_torch_8bit"`."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt._torch import local
from fusedopt.base.keywords import AllKeywords, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.distributed import dtensors
from fusedopt.lang.extents import ELEMENTS
from fusedopt.optim import adam
from fusedopt.schema import ForeignGroup, checks


def _adopt(saved: ForeignGroup) -> None:
    """Decode the tensor subclass in which torchao keeps a moment."""
    saved.options["decoupled_weight_decay"] = True
    # torchao turns each rate into a tensor, only so that its compiled step need not recompile.
    for key in saved.options.keys() & {"lr", "initial_lr"}:
        saved.options[key] = float(saved.options[key])
    for index, (state, param) in enumerate(zip(saved.states, saved.params, strict=True)):
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and hasattr(local(value), "codes"):
                values = local(value).dequantize(output_dtype=torch.float32)  # type: ignore[call-arg]
                state[key] = dtensors.as_state(values, value, ELEMENTS)
        # Converting right away means that memory never holds an fp32 copy of all the moments.
        spec = saved.spec_of(param)
        spec.checked_copy(state, f"parameter {index} of its group")
        spec.change_forms(state)


class AdamW8bit(FusedOptimizer):
    """`torchao.optim.AdamW8bit`, over fusedopt's own 8-bit format. It loads torchao's checkpoints.

    Args:
        lr: the learning rate.
        betas: the decay rates of the moving averages of the gradient and of its square.
        eps: is added to the root of the second moment, so that the divisor is never zero.
        weight_decay: decoupled, so each step shrinks a weight by `lr * weight_decay` of itself.
        amsgrad: divide by the largest second moment so far, instead of the current one.
        block_size: has no effect, because fusedopt's format has blocks of its own.
        bf16_stochastic_round: has no effect, because rounding to nearest would lose small steps. To
            round that way all the same, pass `stochastic_rounding=False`.
        state_dtype: "8bit" by default.
        master_weights: off by default. Pass True to keep fp32 master weights for 16-bit parameters.

    Examples:
        >>> from fusedopt.compat.torchao import AdamW8bit
        >>> optimizer = AdamW8bit(model.parameters(), lr=3e-4)
    """

    _schema = replace(adam.SCHEMA, upstream=replace(adam.SCHEMA.upstream, adopt=_adopt))

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        block_size: int = 256,
        bf16_stochastic_round: bool = False,
        **common: Unpack[AllKeywords],
    ) -> None:
        checks.positive("block_size", block_size)
        checks.switch("bf16_stochastic_round", bf16_stochastic_round)
        common.setdefault("state_dtype", "8bit")
        common.setdefault("master_weights", False)
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)
        super().__init__(params, dict(defaults, decoupled_weight_decay=True), **common)
