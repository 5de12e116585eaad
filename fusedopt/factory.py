"""Helpers for building an optimizer."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from fusedopt.optim import OPTIMIZERS
from fusedopt.optim.base import FusedOptimizer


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
        if {"bias", "norm"} & set(name.split("_")) or _is_norm(module)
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

    Hidden matrices and convolutions take Muon. Embeddings and the output head take AdamW, and so
    do biases and norms, without decay. The head is `model.get_output_embeddings()`, or else the
    last `Linear`.

    Args:
        adamw: patterns of further parameters' names that take AdamW, such as "*.router.weight".
    """
    named = {name: param for name, param in model.named_parameters() if param.requires_grad}
    chosen = set(map(id, _embeddings_and_head(model)))
    for pattern in [adamw] if isinstance(adamw, str) else adamw:
        if not (matches := fnmatch.filter(named, pattern)):
            raise ValueError(f"no trainable parameter has a name like {pattern!r}")
        chosen.update(id(named[name]) for name in matches)
    undecayed = set(map(id, weight_decay_groups(model, weight_decay)[1]["params"]))
    in_one_dimension = (torch.nn.Conv1d, torch.nn.ConvTranspose1d)
    flattened = {id(m.weight) for m in model.modules() if isinstance(m, in_one_dimension)}

    groups: dict[tuple[bool, bool, bool], dict[str, Any]] = {}
    for name, param in named.items():
        is_matrix = sum(size > 1 for size in param.shape) >= 2
        decays = id(param) not in undecayed
        use_muon = is_matrix and decays and id(param) not in chosen
        flatten = use_muon and id(param) in flattened
        options = {"use_muon": use_muon, "weight_decay": weight_decay if decays else 0.0}
        empty = {"params": [], **options, **({"flatten": True} if flatten else {})}
        groups.setdefault((not use_muon, flatten, not decays), empty)["params"].append(
            (name, param)
        )
    return [groups[key] for key in sorted(groups)]


def _embeddings_and_head(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    tables = (torch.nn.Embedding, torch.nn.EmbeddingBag)
    modules: list[Any] = [module for module in model.modules() if isinstance(module, tables)]
    # A wrapper such as DDP does not pass this method on, so any module may have it.
    heads = (getattr(m, "get_output_embeddings", lambda: None)() for m in model.modules())
    linears = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    modules += [head] if (head := next((h for h in heads if h is not None), None)) else linears[-1:]
    found = [param for module in modules for param in module.parameters()]
    # Positions and class tokens are often bare parameters, which only their names give away.
    by_name = re.compile(r"embed|(^|_)(emb|pos|positions?|tokens?)($|_)")
    return found + [
        p for name, p in model.named_parameters() if by_name.search(name.rpartition(".")[2])
    ]


def _is_norm(module: torch.nn.Module) -> bool:
    """Not a layer that merely includes one, such as LayerNormLinear."""
    names = " ".join(kind.__name__ for kind in type(module).__mro__)
    return bool(re.search(r"Norm(?![a-z])", names)) and not re.search("Linear|MLP|Head|Conv", names)
