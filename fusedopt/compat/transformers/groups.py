"""The groups of a Trainer's optimizer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch

from fusedopt.factory import muon_groups
from fusedopt.state.types import Group


def reusable(group: Group) -> Group:
    """The Trainer may build its optimizer twice, and a generator is spent after once."""
    if not isinstance(group, Mapping):
        raise TypeError(f'each of groups must be a dict with "params", not {type(group).__name__}')
    params = group["params"]
    return {**group, "params": list(params) if isinstance(params, Iterator) else params}


def for_muon(model: torch.nn.Module, weight_decay: float, trainers: list[Group]) -> list[Group]:
    """`muon_groups`, with no decay for whatever the Trainer's own groups exempt from it."""
    exempt = {param for group in trainers if not group["weight_decay"] for param in group["params"]}
    groups = muon_groups(model, weight_decay)
    for group in [group for group in groups if group["weight_decay"]]:
        if moved := [(name, param) for name, param in group["params"] if param in exempt]:
            group["params"] = [(name, p) for name, p in group["params"] if p not in exempt]
            groups.append(group | {"params": moved, "weight_decay": 0.0})
    return [group for group in groups if group["params"]]


def add_names(groups: list[Group], model: torch.nn.Module) -> None:
    """Name the parameters as the model does, unless the groups have names or other parameters."""
    names = {id(param): name for name, param in model.named_parameters()}
    listed = [[g["params"]] if torch.is_tensor(g["params"]) else g["params"] for g in groups]
    if all(id(param) in names for params in listed for param in params):
        for group, params in zip(groups, listed, strict=True):
            group.setdefault("param_names", [names[id(param)] for param in params])
