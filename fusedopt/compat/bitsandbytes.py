"""bitsandbytes' `Adam8bit` and `AdamW8bit`, over fusedopt's own 8-bit format."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.keywords import AllKeywords, Rate
from fusedopt.optim import checks
from fusedopt.optim.adam import AdamFamily
from fusedopt.state import layout, plain
from fusedopt.state.spec import StateSpec
from fusedopt.state.types import Group, State

#: Newer checkpoints keep each parameter's tensors in a dict under this key, and older ones do not.
_NESTED = "__bnb_optimizer_quant_state__"
#: The elements that share a scale: 2,048 before bitsandbytes 0.44. A checkpoint does not say which.
_BLOCK_SIZES = (256, 2048)
_NO_PAGING = "fusedopt has no paged state, and keeps all of it in the parameter's own memory"


class Adam8bit(AdamFamily):
    """`bitsandbytes.optim.Adam8bit`. As there, weight decay is decoupled even in this class.

    There are no master weights unless you ask for them, and bf16 weights then round stochastically.

    Args:
        optim_bits: has no effect, as in bitsandbytes.
        args: must be None.
        min_8bit_size: a smaller tensor keeps fp32 state. One below 4,096 elements always does.
        is_paged: must be False.
        percentile_clipping, block_wise: older arguments, which must keep their defaults.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        *,
        percentile_clipping: int = 100,
        block_wise: bool = True,
        **common: Unpack[AllKeywords],
    ) -> None:
        checks.switch("is_paged", is_paged)
        if is_paged:
            raise ValueError(f"is_paged=True is not supported: {_NO_PAGING}")
        for name, given, accepted in (
            ("optim_bits", optim_bits, (32, 8)),
            ("args", args, (None,)),
            ("percentile_clipping", percentile_clipping, (100,)),
            ("block_wise", block_wise, (True,)),
        ):
            if given not in accepted:
                raise ValueError(f"{name}={given!r} is not supported; leave it at {accepted[0]!r}")
        self.min_8bit_size = plain.of(min_8bit_size)
        checks.non_negative("min_8bit_size", self.min_8bit_size)
        common.setdefault("state_dtype", "8bit")
        has_masters = common.setdefault("master_weights", False)
        common.setdefault("stochastic_rounding", not has_masters)
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)
        super().__init__(params, dict(defaults, decoupled_weight_decay=True), **common)

    @property
    def _least_8bit_numel(self) -> int:  # type: ignore[override]
        return int(self.min_8bit_size)

    def _adopt(self, group: Group, states: Sequence[State], params: Sequence[Tensor]) -> None:
        if group.pop("alpha", 0):
            raise ValueError("the checkpoint was saved by bitsandbytes' AdEMAMix, not by its Adam")
        for key in ("t_alpha", "t_beta3"):
            group.pop(key, None)
        group["decoupled_weight_decay"] = True
        if not params:
            return
        own = self._group_of(params[0], "load_state_dict")
        rule, settings = self._rule(own | group), self._settings().of_group(own)
        for index, (state, param) in enumerate(zip(states, params, strict=True)):
            state.update(state.pop(_NESTED, {}))
            if "state1" in state:
                name = f"parameter {index} of its group"
                _translate(state, name)
                spec = StateSpec.of(param, param.dtype, rule, settings)
                # Narrowing each tensor at once spares memory an fp32 copy of all the moments.
                spec.checked_copy(state, name)
                spec.change_forms(state)


class AdamW8bit(Adam8bit):
    """`bitsandbytes.optim.AdamW8bit`. It differs from `Adam8bit` only in its default decay."""

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *args: Any,
        **keywords: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, *args, **keywords)


def _translate(state: State, name: str) -> None:
    """Replace bitsandbytes' keys with fp32 moments under torch's."""
    if others := sorted(state.keys() & {"max1", "unorm_vec"}):
        raise ValueError(
            f"the saved state of {name} has {others[0]!r}, which bitsandbytes keeps for LAMB and "
            "under block_wise=False; fusedopt reads neither"
        )
    for number, key in enumerate(("exp_avg", "exp_avg_sq"), 1):
        parts = {part: state.pop(f"{part}{number}", None) for part in ("state", "qmap", "absmax")}
        stored = parts["state"]
        is_codes = isinstance(stored, Tensor) and stored.dtype == torch.uint8
        if is_codes or parts["absmax"] is not None:
            state[key] = _decoded(parts, f"'state{number}' of {name}")
        elif stored is not None:
            state[key] = stored


def _decoded(parts: Mapping[str, Any], name: str) -> Tensor:
    """An element's value is its code's entry in the map, times its block's scale."""
    codes, table, scales = parts.values()
    if absent := [part for part, value in parts.items() if not isinstance(value, Tensor)]:
        raise ValueError(f"{name} is stored in 8 bits, but the checkpoint lacks its {absent[0]}")
    count = codes.numel()
    sizes = [size for size in _BLOCK_SIZES if scales.shape == (-(-count // size),)]
    # bitsandbytes' kernels ignore strides, so other layouts leave the elements' order in doubt.
    if not (
        sizes and table.shape == (256,) and codes.dtype == torch.uint8 and codes.is_contiguous()
    ):
        raise ValueError(
            f"{name} is {layout.describe(codes)}, with {scales.numel()} scales and a map of "
            f"{table.numel()}; expected contiguous bytes, a scale for every "
            f"{' or '.join(map(str, _BLOCK_SIZES))} of them, and a map of 256"
        )
    values: Tensor = table.to(codes.device, torch.float32)[codes.view(-1).int()]
    values *= scales.to(codes.device).repeat_interleave(sizes[0])[:count]
    return values.view(codes.shape)


def __getattr__(name: str) -> NoReturn:
    if name.startswith("Paged"):
        raise ImportError(f"there is no {name}: {_NO_PAGING}. Use Adam8bit or AdamW8bit")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
