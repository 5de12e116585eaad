"""Converts the checkpoints of bitsandbytes as they load."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fusedopt.schema import ForeignGroup, Schema, checks
from fusedopt.state import layout, plain
from fusedopt.state.types import Group, State

#: For each rule, our names for what bitsandbytes keeps in "state1" and in "state2". Where there are
#: two names, it stacks the tensors.
STATE_NAMES: dict[str, Sequence[Sequence[str]]] = {
    "adam": [["exp_avg"], ["exp_avg_sq"]],
    "ademamix": [["exp_avg_fast", "exp_avg_slow"], ["exp_avg_sq"]],
    "lion": [["exp_avg"]],
    "rmsprop": [["square_avg"]],
    "adagrad": [["sum"]],
    "sgd": [["momentum_buffer"]],
}
#: How many elements share a scale in bitsandbytes' format. It was 2,048 before its release 0.44. A
#: checkpoint does not record this, so it is inferred from the number of scales.
BLOCK = 256
_BLOCK_SIZES = (BLOCK, 2048)
#: Newer checkpoints keep each parameter's tensors in a dict under this key, and older ones do not.
_NESTED = "__bnb_optimizer_quant_state__"


def reading(
    schema: Schema,
    rule: str,
    adopt_options: Callable[[Group], None] | None = None,
    unsaved_options: Sequence[str] = (),
) -> Schema:
    """`schema`, for a class that converts the checkpoints of bitsandbytes.

    `rule` is a key of `STATE_NAMES`. `adopt_options` translates a saved group in place, or raises
    if it is another algorithm's.
    """

    def adopt(saved: ForeignGroup) -> None:
        if adopt_options:
            adopt_options(saved.options)
        schema.rename_keys(saved.options, {})
        for index, (state, param) in enumerate(zip(saved.states, saved.params, strict=True)):
            state.update(state.pop(_NESTED, {}))
            if "state1" in state:
                name, spec = f"parameter {index} of its group", saved.spec_of(param)
                _translate(state, STATE_NAMES[rule], name)
                # Converting each parameter's state to 8 bits right away means that memory never has
                # to hold an fp32 copy of all the moments.
                spec.checked_copy(state, name)
                spec.change_forms(state)

    upstream = replace(schema.upstream, adopt=adopt, unsaved_options=unsaved_options)
    return replace(schema, upstream=upstream)


def take_first_beta(option: str) -> Callable[[Group, Group], None]:
    """A `rename_keys` for an option that bitsandbytes' groups hold as the first of two betas.

    Its step ignores the second.
    """

    def rename_keys(group: Group, defaults: Group) -> None:
        if "betas" in group:
            checks.betas(2)("betas", plain.of(group["betas"]))
            group[option] = group.pop("betas")[0]

    return rename_keys


def _translate(state: State, names: Sequence[Sequence[str]], name: str) -> None:
    """Replace bitsandbytes' keys with fp32 tensors under ours."""
    if others := sorted(state.keys() & {"max1", "unorm_vec"}):
        raise ValueError(
            f"the saved state of {name} has {others[0]!r}, which bitsandbytes keeps for LAMB, for "
            "LARS and under block_wise=False; fusedopt reads none of those"
        )
    second_scales = state.get("absmax2")
    for number, keys in enumerate(names, 1):
        parts = {part: state.pop(f"{part}{number}", None) for part in ("state", "qmap", "absmax")}
        title = f"'state{number}' of {name}"
        pieces = _unstacked(parts, len(keys), second_scales, title) if keys[1:] else [parts]
        for key, piece in zip(keys, pieces, strict=True):
            stored = piece["state"]
            is_codes = isinstance(stored, Tensor) and stored.dtype == torch.uint8
            if is_codes or piece["absmax"] is not None:
                state[key] = _decoded(piece, title)
            elif stored is not None:
                state[key] = stored
    if "state2" in state:
        raise ValueError(f"the saved state of {name} has two moments, and this optimizer keeps one")


def _unstacked(
    parts: Mapping[str, Any], count: int, second_scales: Any, name: str
) -> list[dict[str, Any]]:
    """Split AdEMAMix's "state1" into the parts of its fast and its slow average.

    The values and the scales are stacked along axis 0, and both averages share one map.
    """
    stacked = {part: parts[part] for part in ("state", "absmax") if parts[part] is not None}
    if not all(
        isinstance(each, Tensor) and each.shape[:1] == (count,) for each in stacked.values()
    ):
        raise ValueError(f"{name} is no stack of a fast and a slow average")
    pieces = [{**parts, **{part: each[i] for part, each in stacked.items()}} for i in range(count)]
    if (
        len(stacked) == 2
        and isinstance(second_scales, Tensor)
        and stacked["state"][0].numel() % BLOCK
    ):
        pieces[1]["absmax"] = _slow_scales(stacked["absmax"], second_scales)
    return pieces


def _slow_scales(scales: Tensor, second_scales: Tensor) -> Tensor:
    """The scales of AdEMAMix's slow average, for a tensor whose last block is not whole.

    On a CPU, bitsandbytes keeps them in the second row. Its CUDA kernel starts them one place
    earlier, in the last place of the first row. A checkpoint does not say which has run. But a
    scale is zero in just the blocks that never had a gradient, and the second moment's scales show
    those.
    """
    on_cpu, on_cuda = scales[1], scales.flatten()[scales[0].numel() - 1 : -1]
    if on_cpu.shape != second_scales.shape:
        return on_cpu
    is_unused = second_scales.to(scales.device) == 0
    # Under CUDA the two averages race for the shared place, so that one proves nothing.
    misfits_on_cuda = ((on_cuda == 0) != is_unused)[1:].sum()
    return on_cuda if misfits_on_cuda < ((on_cpu == 0) != is_unused).sum() else on_cpu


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
