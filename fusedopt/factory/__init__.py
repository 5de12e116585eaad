"""Helpers for building an optimizer."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.catalogue import OPTIMIZERS
from fusedopt.factory import roles


def optimizer_class(name: str) -> type[FusedOptimizer]:
    """By name, in any case, with or without underscores."""
    for known, optimizer in OPTIMIZERS.items():
        if known.lower() == name.lower().replace("_", ""):
            return optimizer
    raise ValueError(f"there is no optimizer {name!r}; choose from {', '.join(OPTIMIZERS)}")


def create(name: str, params: ParamsT, **kwargs: Any) -> FusedOptimizer:
    """The optimizer called `name`, in any case, with or without underscores."""
    return optimizer_class(name)(params, **kwargs)


def weight_decay_groups(model: torch.nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """The trainable parameters in two groups. The second, of biases and norms, has no decay."""
    # Names decide, and not shapes, because frameworks that flatten parameters lose the shapes.
    exempt = {
        id(param)
        for module in model.modules()
        for name, param in module.named_parameters(recurse=False)
        if {"bias", "norm"} & set(name.split("_")) or roles.is_norm(module)
    }
    trainable = [param for param in model.parameters() if param.requires_grad]
    return [
        {"params": [p for p in trainable if id(p) not in exempt], "weight_decay": weight_decay},
        {"params": [p for p in trainable if id(p) in exempt], "weight_decay": 0.0},
    ]


def muon_groups(
    model: torch.nn.Module, weight_decay: float, adamw: Iterable[str] = ()
) -> list[dict[str, Any]]:
    """The groups for `Muon`, with the parameters' names. A group that would be empty is left out.

    Hidden matrices and convolutions take Muon. Embeddings, output heads and matrices that are no
    linear map, such as Mamba's `A_log`, take AdamW. So do biases and norms, without decay. Weights
    that are stored with a row for each input, as GPT-2's are, get a group with `transposed=True`.

    Args:
        adamw: patterns of further parameters' names that take AdamW, such as `*.router.weight`.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"muon_groups takes the model itself, not a {type(model).__name__}")
    named = {name: param for name, param in model.named_parameters() if param.requires_grad}
    not_hidden = roles.tables(model) | roles.heads(model)
    for pattern in [adamw] if isinstance(adamw, str) else adamw:
        if not (matches := fnmatch.filter(named, pattern)):
            raise ValueError(f"no trainable parameter has a name like {pattern!r}")
        not_hidden.update(named[name] for name in matches)
    biases_and_norms = set(weight_decay_groups(model, weight_decay)[1]["params"])
    in_one_dimension = (torch.nn.Conv1d, torch.nn.ConvTranspose1d)
    conv1d = roles.parameters_of(m for m in model.modules() if isinstance(m, in_one_dimension))
    transposed = roles.transposed(model)

    groups: dict[str, dict[str, Any]] = {
        "matrices": {"use_muon": True, "weight_decay": weight_decay},
        "conv1d": {"use_muon": True, "weight_decay": weight_decay, "flatten": True},
        "transposed": {"use_muon": True, "weight_decay": weight_decay, "transposed": True},
        "others": {"use_muon": False, "weight_decay": weight_decay},
        "undecayed": {"use_muon": False, "weight_decay": 0.0},
    }
    for name, param in named.items():
        if param in biases_and_norms:
            kind = "undecayed"
        elif param in not_hidden or sum(size > 1 for size in param.shape) < 2:
            kind = "others"
        elif param in transposed:
            kind = "transposed"
        else:
            kind = "conv1d" if param in conv1d else "matrices"
        groups[kind].setdefault("params", []).append((name, param))
    return [group for group in groups.values() if "params" in group]
