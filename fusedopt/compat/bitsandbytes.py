"""The signatures of bitsandbytes' 8-bit optimizers, over fusedopt's own 8-bit format."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import AllKeywords, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.base.upstream_names import RefusedAttribute
from fusedopt.optim import adam
from fusedopt.optim.ademamix import AdEMAMix
from fusedopt.optim.lion import Lion
from fusedopt.optim.rmsprop import RMSprop
from fusedopt.schema import ForeignGroup, Schema, checks
from fusedopt.state import layout, plain
from fusedopt.state.types import Group, Settings, State

#: Newer checkpoints keep each parameter's tensors in a dict under this key, and older ones do not.
_NESTED = "__bnb_optimizer_quant_state__"
#: How many elements share a scale in bitsandbytes' format: 256, or 2,048 before its release 0.44. A
#: checkpoint does not record this, so it is inferred from the number of scales.
_BLOCK_SIZES = (256, 2048)
#: The values that are accepted for arguments which have no effect here. The first is the default.
_ACCEPTED: dict[str, tuple[object, ...]] = {
    "optim_bits": (32, 8),
    "args": (None,),
    "percentile_clipping": (100,),
    "block_wise": (True,),
}
_NO_PAGING = "fusedopt has no paged state, and keeps all of it in the parameter's own memory"


class _EightBit(FusedOptimizer):
    """The base of these classes. It makes 8-bit state the default."""

    args = RefusedAttribute("Set optimizer.min_8bit_size or optimizer.state_dtype.")
    is_paged = RefusedAttribute(f"{_NO_PAGING}.")
    mng = RefusedAttribute("Give parameters that need other options a group of their own.")
    optimizer_name = RefusedAttribute("Build the class of the algorithm that you want.")

    def _set_storage(
        self, common: Any, min_8bit_size: int, is_paged: bool = False, **idle: Any
    ) -> None:
        """Check bitsandbytes' own arguments, and put our defaults for storage into `common`."""
        checks.switch("is_paged", is_paged)
        if is_paged:
            raise ValueError(f"is_paged=True is not supported: {_NO_PAGING}")
        for name, given in idle.items():
            if given not in (accepted := _ACCEPTED[name]):
                raise ValueError(f"{name}={given!r} is not supported; leave it at {accepted[0]!r}")
        self.min_8bit_size = plain.of(min_8bit_size)
        checks.non_negative("min_8bit_size", self.min_8bit_size)
        common.setdefault("state_dtype", "8bit")
        common.setdefault("master_weights", False)

    def _settings(self) -> Settings:
        return super()._settings()._replace(least_8bit_numel=int(self.min_8bit_size))


def _reading(
    schema: Schema,
    their_state: Sequence[str | tuple[str, ...]],
    adopt_options: Callable[[Group], None] | None = None,
    unsaved_options: Sequence[str] = (),
) -> Schema:
    """`schema`, for a class that converts the checkpoints of bitsandbytes.

    `their_state` has our names for its "state1" and "state2". A tuple names tensors that it stacks.
    `adopt_options` translates a saved group in place, or raises if it is another algorithm's.
    """

    def adopt(saved: ForeignGroup) -> None:
        if adopt_options:
            adopt_options(saved.options)
        for index, (state, param) in enumerate(zip(saved.states, saved.params, strict=True)):
            state.update(state.pop(_NESTED, {}))
            if "state1" in state:
                name, spec = f"parameter {index} of its group", saved.spec_of(param)
                _translate(state, their_state, name)
                # Converting each parameter's state to 8 bits right away means that memory never has
                # to hold an fp32 copy of all the moments.
                spec.checked_copy(state, name)
                spec.change_forms(state)

    upstream = replace(schema.upstream, adopt=adopt, unsaved_options=unsaved_options)
    return replace(schema, upstream=upstream)


def _adopt_adam(group: Group) -> None:
    # bitsandbytes saves AdEMAMix's options for every optimizer with two moments.
    if group.pop("alpha", 0):
        raise ValueError("the checkpoint was saved by bitsandbytes' AdEMAMix")
    for key in ("t_alpha", "t_beta3"):
        group.pop(key, None)
    group["decoupled_weight_decay"] = True


class Adam8bit(_EightBit):
    """`bitsandbytes.optim.Adam8bit`: Adam with each moment stored in about one byte per element.

    As in bitsandbytes, the weight decay is decoupled even in this class. It loads the checkpoints
    of bitsandbytes, but bitsandbytes cannot load those that it saves.

    Args:
        lr: the learning rate.
        betas: the decay rates of the moving averages of the gradient and of its square.
        eps: is added to the root of the second moment, so that the divisor is never zero.
        weight_decay: decoupled, so each step shrinks a weight by `lr * weight_decay` of itself.
        amsgrad: divide by the largest second moment so far, instead of the current one. The maximum
            then takes 8 bits, and the second moment stays in fp32.
        optim_bits: 32 or 8. It has no effect, as in bitsandbytes.
        args: must be None.
        min_8bit_size: a parameter with fewer elements keeps fp32 state. Whatever you pass, so does
            a matrix with under 4,096 elements or with rows whose length is no multiple of 8, and a
            vector with under 2 ** 19 elements.
        is_paged: must be False, because fusedopt has no paged state.
        percentile_clipping: must be 100, which means no clipping. Use `max_grad_norm` to clip.
        block_wise: must be True.
        state_dtype: "8bit" by default.
        master_weights: off by default. Pass True to keep fp32 master weights for 16-bit parameters.

    Examples:
        >>> from fusedopt.compat.bitsandbytes import Adam8bit
        >>> optimizer = Adam8bit(model.parameters(), lr=1e-3)
    """

    _schema = _reading(adam.SCHEMA, ["exp_avg", "exp_avg_sq"], _adopt_adam)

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
        idle = dict(percentile_clipping=percentile_clipping, block_wise=block_wise)
        self._set_storage(common, min_8bit_size, is_paged, optim_bits=optim_bits, args=args, **idle)
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)
        super().__init__(params, dict(defaults, decoupled_weight_decay=True), **common)


class AdamW8bit(Adam8bit):
    """`bitsandbytes.optim.AdamW8bit`: AdamW with each moment in about one byte per element.

    It differs from `Adam8bit` only in its default `weight_decay`. The arguments after that one may
    be given by name, or up to `is_paged` by position in the order below. It loads the checkpoints
    of bitsandbytes, but bitsandbytes cannot load those that it saves.

    Args:
        lr: the learning rate.
        betas: the decay rates of the moving averages of the gradient and of its square.
        eps: is added to the root of the second moment, so that the divisor is never zero.
        weight_decay: decoupled, so each step shrinks a weight by `lr * weight_decay` of itself.
        amsgrad: divide by the largest second moment so far, instead of the current one. The maximum
            then takes 8 bits, and the second moment stays in fp32.
        optim_bits: 32 or 8. It has no effect, as in bitsandbytes.
        args: must be None.
        min_8bit_size: a parameter with fewer elements keeps fp32 state. Whatever you pass, so does
            a matrix with under 4,096 elements or with rows whose length is no multiple of 8, and a
            vector with under 2 ** 19 elements.
        is_paged: must be False, because fusedopt has no paged state.
        percentile_clipping: must be 100, which means no clipping. Use `max_grad_norm` to clip.
        block_wise: must be True.
        state_dtype: "8bit" by default.
        master_weights: off by default. Pass True to keep fp32 master weights for 16-bit parameters.

    Examples:
        >>> from fusedopt.compat.bitsandbytes import AdamW8bit
        >>> optimizer = AdamW8bit(model.parameters(), lr=3e-4, weight_decay=0.1)
    """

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


def _adopt_lion(group: Group) -> None:
    # bitsandbytes' RMSprop and SGD save the same state keys as its Lion. A nonzero eps or a
    # second beta of 0 gives their checkpoints away.
    if group.pop("eps", 0) or 0 in group.get("betas", ())[1:]:
        raise ValueError("the checkpoint was saved by another optimizer than bitsandbytes' Lion")


class Lion8bit(_EightBit, Lion):
    """`bitsandbytes.optim.Lion8bit`: Lion with its momentum stored in about one byte per element.

    Lion moves every weight by `lr`, against the sign of its momentum. It loads the checkpoints of
    bitsandbytes, but bitsandbytes cannot load those that it saves.

    Args:
        lr: the learning rate. Take a third to a tenth of AdamW's.
        betas: the momentum's weight in this step's direction, and in the next momentum.
        weight_decay: decoupled, so each step shrinks a weight by `lr * weight_decay` of itself.
        args: must be None.
        min_8bit_size: a parameter with fewer elements keeps fp32 state. Whatever you pass, so does
            a matrix with under 4,096 elements or with rows whose length is no multiple of 8, and a
            vector with under 2 ** 19 elements.
        is_paged: must be False, because fusedopt has no paged state.
        state_dtype: "8bit" by default.
        master_weights: off by default. Pass True to keep fp32 master weights for 16-bit parameters.

    Examples:
        >>> from fusedopt.compat.bitsandbytes import Lion8bit
        >>> optimizer = Lion8bit(model.parameters(), lr=1e-4, weight_decay=0.5)
    """

    _schema = _reading(Lion._schema, ["exp_avg"], _adopt_lion)

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-4,
        betas: tuple[Rate, Rate] = (0.9, 0.99),
        weight_decay: float = 0,
        args: None = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        **common: Unpack[AllKeywords],
    ) -> None:
        self._set_storage(common, min_8bit_size, is_paged, args=args)
        super().__init__(params, lr, betas, weight_decay, **common)


def _adopt_rmsprop(group: Group) -> None:
    if "betas" in group:
        group["alpha"], *others = group.pop("betas")
        if not (group["alpha"] and group.get("eps") and len(others) == 1):
            raise ValueError(
                "the checkpoint was saved by another optimizer than bitsandbytes' RMSprop"
            )


def _rename_betas(group: Group, defaults: Group) -> None:
    # bitsandbytes' groups hold alpha as the first of two betas. Its step ignores the second.
    if "betas" in group:
        checks.betas(2)("betas", plain.of(group["betas"]))
        group["alpha"] = group.pop("betas")[0]


class RMSprop8bit(_EightBit, RMSprop):
    """`bitsandbytes.optim.RMSprop8bit`: RMSprop with its state in about one byte per element.

    RMSprop divides each gradient by the root of its recent mean square. It loads the checkpoints of
    bitsandbytes, but bitsandbytes cannot load those that it saves.

    Args:
        lr: the learning rate.
        alpha: the decay rate of the moving average of the squared gradient.
        eps: is added to the root of that average, so that the divisor is never zero.
        weight_decay: an L2 penalty, so this multiple of the weight is added to the gradient.
        momentum: how much of the last step's direction is added to this one's, as in torch.
            bitsandbytes ignores this argument.
        centered: divide by the gradient's standard deviation instead, as in torch. The two averages
            that this needs stay in fp32. bitsandbytes refuses this argument.
        args: must be None.
        min_8bit_size: a parameter with fewer elements keeps fp32 state. Whatever you pass, so does
            a matrix with under 4,096 elements or with rows whose length is no multiple of 8, and a
            vector with under 2 ** 19 elements.
        state_dtype: "8bit" by default.
        master_weights: off by default. Pass True to keep fp32 master weights for 16-bit parameters.

    Examples:
        >>> from fusedopt.compat.bitsandbytes import RMSprop8bit
        >>> optimizer = RMSprop8bit(model.parameters(), lr=1e-3)
    """

    _schema = _reading(
        replace(RMSprop._schema, rename_keys=_rename_betas),
        ["square_avg"],
        _adopt_rmsprop,
        unsaved_options=["momentum"],
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        args: None = None,
        min_8bit_size: int = 4096,
        **common: Unpack[AllKeywords],
    ) -> None:
        self._set_storage(common, min_8bit_size, args=args)
        super().__init__(params, lr, alpha, eps, weight_decay, momentum, centered, **common)


def _rename_warm_ups(group: Group, defaults: Group) -> None:
    for theirs, ours in (("t_alpha", "alpha_warmup"), ("t_beta3", "beta3_warmup")):
        if theirs in group:
            group[ours] = group.pop(theirs)


class AdEMAMix8bit(_EightBit, AdEMAMix):
    """`bitsandbytes.optim.AdEMAMix8bit`: an 8-bit AdamW with a second, slow gradient average.

    The slow average stays in fp32, so the state takes 6 bytes a parameter, where bitsandbytes'
    takes 3. It loads the checkpoints of bitsandbytes, but bitsandbytes cannot load those that it
    saves.

    Args:
        lr: the learning rate.
        betas: the decay rates of the fast average of the gradient, of the average of its square,
            and of the slow average.
        alpha: the weight of the slow average in the update, where the fast one has a weight of 1.
        t_alpha: `alpha` rises from 0 over this many steps, or with None is constant. A group may
            set "t_alpha", and then holds the value as "alpha_warmup".
        t_beta3: the third beta rises from the first over this many steps, or with None is constant.
            A group may set "t_beta3", and then holds the value as "beta3_warmup".
        eps: is added to the root of the second moment, so that the divisor is never zero.
        weight_decay: decoupled, so each step shrinks a weight by `lr * weight_decay` of itself.
        min_8bit_size: a parameter with fewer elements keeps fp32 state. Whatever you pass, so does
            a matrix with under 4,096 elements or with rows whose length is no multiple of 8, and a
            vector with under 2 ** 19 elements.
        is_paged: must be False, because fusedopt has no paged state.
        state_dtype: "8bit" by default.
        master_weights: off by default. Pass True to keep fp32 master weights for 16-bit parameters.

    Examples:
        >>> from fusedopt.compat.bitsandbytes import AdEMAMix8bit
        >>> optimizer = AdEMAMix8bit(model.parameters(), t_alpha=100_000, t_beta3=100_000)
    """

    _schema = _reading(
        replace(AdEMAMix._schema, rename_keys=_rename_warm_ups),
        [("exp_avg_fast", "exp_avg_slow"), "exp_avg_sq"],
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: tuple[Rate, Rate, Rate] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        **common: Unpack[AllKeywords],
    ) -> None:
        self._set_storage(common, min_8bit_size, is_paged)
        super().__init__(params, lr, betas, alpha, t_beta3, t_alpha, eps, weight_decay, **common)


def _translate(state: State, keys: Sequence[str | tuple[str, ...]], name: str) -> None:
    """Replace bitsandbytes' keys with fp32 tensors under `keys`."""
    if others := sorted(state.keys() & {"max1", "unorm_vec"}):
        raise ValueError(
            f"the saved state of {name} has {others[0]!r}, which bitsandbytes keeps for LAMB and "
            "under block_wise=False; fusedopt reads neither"
        )
    for number, key in enumerate(keys, 1):
        parts = {part: state.pop(f"{part}{number}", None) for part in ("state", "qmap", "absmax")}
        title = f"'state{number}' of {name}"
        pieces = {key: parts} if isinstance(key, str) else _unstacked(parts, key, title)
        for own_key, piece in pieces.items():
            stored = piece["state"]
            is_codes = isinstance(stored, Tensor) and stored.dtype == torch.uint8
            if is_codes or piece["absmax"] is not None:
                state[own_key] = _decoded(piece, title)
            elif stored is not None:
                state[own_key] = stored
    if "state2" in state:
        raise ValueError(f"the saved state of {name} has two moments, and this optimizer keeps one")


def _unstacked(parts: Mapping[str, Any], keys: Sequence[str], name: str) -> dict[str, Any]:
    """Split a state in which bitsandbytes has stacked several tensors into the parts of each key.

    The values and the scales are stacked along axis 0, and all the tensors share one map.
    """
    stacked = {part: parts[part] for part in ("state", "absmax") if parts[part] is not None}
    if not all(
        isinstance(each, Tensor) and each.shape[:1] == (len(keys),) for each in stacked.values()
    ):
        raise ValueError(f"{name} is no stack of {' and '.join(keys)}")
    return {
        key: {**parts, **{part: each[index] for part, each in stacked.items()}}
        for index, key in enumerate(keys)
    }


def _decoded(parts: Mapping[str, Any], name: str) -> Tensor:
    """Decode bitsandbytes' 8-bit state: each code's entry in the map, times its block's scale."""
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
        raise ImportError(f"there is no {name}: {_NO_PAGING}. Use the class without Paged")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
