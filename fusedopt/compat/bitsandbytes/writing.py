"""`to_bitsandbytes`, the way back: our state as a checkpoint that bitsandbytes loads."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedopt.checkpoint.labels import RULE_KEY, split_label
from fusedopt.checkpoint.loading import check_containers
from fusedopt.compat.bitsandbytes.ademamix import WARM_UPS
from fusedopt.compat.bitsandbytes.reading import BLOCK, STATE_NAMES
from fusedopt.distributed import dtensors
from fusedopt.lang import SIGNED, SQUARES, Contents
from fusedopt.state import blocks
from fusedopt.state.types import STORAGE_SETTINGS, Group, State, parameter_name

#: bitsandbytes has none of these options, so each must be off.
_UNSUPPORTED = ["amsgrad", "maximize", "caution", "corrected_weight_decay", "centered", "nesterov"]
_UNSUPPORTED += ["dampening", "wd_after_momentum", "lr_decay", "initial_accumulator_value"]
#: Keys that mean nothing to bitsandbytes. Any others are kept, such as a scheduler's "initial_lr".
_DROPPED = ["decoupled_weight_decay", "bias_correction", "momentum", "max_lr_snapshot", "step"]
_DROPPED += ["max_grad_norm", "max_tensor_grad_norm", "rounding_seed"]
_DROPPED += [*WARM_UPS.values(), *STORAGE_SETTINGS]
_SQUARES = ("exp_avg_sq", "square_avg", "sum")
#: Encoding goes piece by piece, so that its temporaries stay small.
_PIECE = 2**22


def to_bitsandbytes(source: torch.optim.Optimizer | Mapping[str, Any]) -> dict[str, Any]:
    """Return a state dict that bitsandbytes' optimizer of the same algorithm loads.

    State in 8 bits is rounded again, to bitsandbytes' format, and any other state becomes fp32.
    Master weights and the clipping limits are left out. The tensors are new, and on the CPU.

    Args:
        source: fusedopt's Adam, AdamW, AdEMAMix, Lion, RMSprop, Adagrad or SGD, in this module's
            form or in any other. Or its state dict, such as a Trainer's `optimizer.pt` holds.

    Examples:
        >>> from fusedopt.compat.bitsandbytes import AdamW8bit, to_bitsandbytes
        >>> checkpoint = to_bitsandbytes(AdamW8bit(model.parameters()))
    """
    if not (isinstance(source, Mapping) or hasattr(source, "state_dict")):
        raise TypeError(
            f"pass an optimizer, or the state dict that torch.load reads, not {source!r}"
        )
    saved = source if isinstance(source, Mapping) else source.state_dict()
    check_containers(saved)
    groups, states = [], {}
    for number, group in enumerate(saved["param_groups"]):
        if RULE_KEY not in group:
            raise ValueError("to_bitsandbytes takes a checkpoint that fusedopt has saved")
        rule, _ = split_label(group[RULE_KEY])
        groups.append(_their_group(group, rule))
        for index, key in enumerate(group["params"]):
            if state := saved["state"].get(key):
                name = parameter_name(group, number, index)
                states[key] = _their_state(state, STATE_NAMES[rule], name)
    return {"state": states, "param_groups": groups}


def _their_group(group: Group, rule: str) -> Group:
    if rule not in STATE_NAMES:
        raise ValueError(f"bitsandbytes has no optimizer with fusedopt's rule {rule!r}")
    # For each option, whether it must be on or off. A number is on unless it is 0.
    must_be_on = dict.fromkeys(_UNSUPPORTED, False) | {"bias_correction": True}
    if rule in ("rmsprop", "sgd"):
        must_be_on["momentum"] = rule == "sgd"
    if group["weight_decay"]:
        must_be_on["decoupled_weight_decay"] = rule == "adam"
    for name, on in must_be_on.items():
        if bool(group.get(name, on)) != on:
            raise ValueError(
                f"bitsandbytes has no optimizer that steps with {name}={group[name]!r}"
            )

    own = {
        "adam": lambda: dict(alpha=0.0, t_alpha=None, t_beta3=None),
        "ademamix": lambda: {theirs: group[ours] for theirs, ours in WARM_UPS.items()},
        "lion": lambda: dict(eps=0.0),
        "rmsprop": lambda: dict(betas=(group["alpha"], 0)),
        "adagrad": lambda: dict(betas=(0.0, 0.0)),
        "sgd": lambda: dict(betas=(group["momentum"], 0), eps=0.0),
    }[rule]()
    dropped = {*_UNSUPPORTED, *_DROPPED, *["alpha"] * (rule == "rmsprop")}
    kept = (key for key in group if key not in dropped and not str(key).startswith("fusedopt_"))
    return {key: group[key] for key in kept} | own | {"lr": float(group["lr"])}


def _their_state(state: State, names: Sequence[Sequence[str]], owner: str) -> State:
    if any(map(dtensors.is_dtensor, state.values())):
        raise ValueError(f"the state of {owner} is sharded; pass a full state dict")
    theirs: State = {"step": int(state["step"])}
    values = [[_values(state, name, owner) for name in stacked] for stacked in names]
    is_8bit = any(blocks.keys_of(name)[0] in state for stacked in names for name in stacked)
    # On a GPU and on a CPU, bitsandbytes lays out the scales of a stack differently, unless all the
    # blocks are whole. It steps fp32 state on both.
    if len(values[0]) > 1 and values[0][0].numel() % BLOCK:
        is_8bit = False
    for number, (stacked, tensors) in enumerate(zip(names, values, strict=True), 1):
        parts = {"state": tensors}
        if is_8bit:
            table = theirs[f"qmap{number}"] = dynamic_map(_contents(stacked[0]))
            codes, scales = zip(*(_encoded(tensor, table) for tensor in tensors), strict=True)
            parts = {"state": list(codes), "absmax": list(scales)}
        for part, each in parts.items():
            theirs[f"{part}{number}"] = torch.stack(each) if len(each) > 1 else each[0]
    return theirs


def _contents(name: str) -> Contents:
    return SQUARES if name in _SQUARES else SIGNED


def _values(state: State, name: str, owner: str) -> Tensor:
    codes, exponents = map(state.get, blocks.keys_of(name))
    if name in state:
        values: Tensor = state[name].to("cpu", torch.float32, copy=True)
        return values.contiguous()
    if codes is None or exponents is None or (extent := blocks.blocks_of(codes.shape)) is None:
        raise ValueError(f"the state of {owner} lacks {name!r}, which bitsandbytes needs")
    return blocks.widen(codes.cpu(), exponents, _contents(name), extent.size)


@functools.cache
def dynamic_map(contents: Contents) -> Tensor:
    """The 256 values that bitsandbytes' codes stand for, in rising order, up to 1.

    Each of seven decades has twice as many as the one below it, at the middles of equal intervals.
    """
    is_signed, sizes = contents is SIGNED, []
    for decade in range(7):
        edges = torch.linspace(
            0.1, 1, 2 ** (decade + (not is_signed)) + 1, device="cpu", dtype=torch.float32
        )
        sizes.append(10 ** (decade - 6) * ((edges[:-1] + edges[1:]) / 2))
    signed = [-each for each in sizes] if is_signed else []
    return torch.cat([*sizes, *signed, sizes[0].new_tensor([0, 1])]).sort().values


def _encoded(values: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest code of each value, and the largest magnitude in each block."""
    codes, scales = [], []
    for piece in values.flatten().split(_PIECE):
        rows = torch.nn.functional.pad(piece, (0, -len(piece) % BLOCK)).view(-1, BLOCK)
        scales.append(rows.abs().amax(1))
        shares = (rows / scales[-1][:, None]).nan_to_num(0.0)
        nearest = torch.bucketize(shares, (table[:-1] + table[1:]) / 2)
        if table[0] == 0:
            # A step divides by these, so none that is above zero may become zero.
            nearest = torch.maximum(nearest, rows > 0)
        codes.append(nearest.flatten()[: len(piece)].to(torch.uint8))
    return torch.cat(codes).view(values.shape), torch.cat(scales)
