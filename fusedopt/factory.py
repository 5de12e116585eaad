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
    do biases and norms, without decay. The head is `model.get_output_embeddings()` and any
    module outside the numbered layers with a name such as "head" or "classifier". If the model has
    neither, the head is the last `Linear`.

    Args:
        adamw: patterns of further parameters' names that take AdamW, such as "*.router.weight".
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"muon_groups takes the model itself, not a {type(model).__name__}")
    named = {name: param for name, param in model.named_parameters() if param.requires_grad}
    not_hidden = {*_embeddings(model), *_parameters_of(_heads(model))}
    for pattern in [adamw] if isinstance(adamw, str) else adamw:
        if not (matches := fnmatch.filter(named, pattern)):
            raise ValueError(f"no trainable parameter has a name like {pattern!r}")
        not_hidden.update(named[name] for name in matches)
    biases_and_norms = set(weight_decay_groups(model, weight_decay)[1]["params"])
    in_one_dimension = (torch.nn.Conv1d, torch.nn.ConvTranspose1d)
    conv1d = _parameters_of(m for m in model.modules() if isinstance(m, in_one_dimension))

    groups: dict[str, dict[str, Any]] = {
        "matrices": {"use_muon": True, "weight_decay": weight_decay},
        "conv1d": {"use_muon": True, "weight_decay": weight_decay, "flatten": True},
        "others": {"use_muon": False, "weight_decay": weight_decay},
        "undecayed": {"use_muon": False, "weight_decay": 0.0},
    }
    for name, param in named.items():
        if param in biases_and_norms:
            kind = "undecayed"
        elif param in not_hidden or sum(size > 1 for size in param.shape) < 2:
            kind = "others"
        else:
            kind = "conv1d" if param in conv1d else "matrices"
        groups[kind].setdefault("params", []).append((name, param))
    return [group for group in groups.values() if "params" in group]


def _parameters_of(modules: Iterable[torch.nn.Module]) -> set[torch.nn.Parameter]:
    return {param for module in modules for param in module.parameters()}


def _embeddings(model: torch.nn.Module) -> set[torch.nn.Parameter]:
    tables = (torch.nn.Embedding, torch.nn.EmbeddingBag)
    found = _parameters_of(module for module in model.modules() if isinstance(module, tables))
    # Positions, class tokens and an embedding's adapters are bare parameters, known by name alone.
    by_name = re.compile(r"lora_embedding_|(embed\w*|(^|[._])(emb|pos|positions?|tokens?)(_\w*)?)$")
    return found | {param for name, param in model.named_parameters() if by_name.search(name)}


def _heads(model: torch.nn.Module) -> Iterable[torch.nn.Module]:
    # A wrapper such as DDP does not pass this method on, so any module may have it.
    modules: list[Any] = list(model.modules())
    heads = [m.get_output_embeddings() for m in modules if hasattr(m, "get_output_embeddings")]
    # A name with a number in it belongs to one of the repeated layers.
    by_name = re.compile(r"(\D*\.)?([a-z]+_)?(head|classifier|score|fc|output)(_[a-z]+)?")
    heads += [module for name, module in model.named_modules() if by_name.fullmatch(name)]
    if heads:
        return [head for head in heads if head is not None]
    return [module for module in model.modules() if isinstance(module, torch.nn.Linear)][-1:]


def _is_norm(module: torch.nn.Module) -> bool:
    """Not a layer that merely includes one, such as LayerNormLinear."""
    names = " ".join(kind.__name__ for kind in type(module).__mro__)
    return bool(re.search(r"Norm(?![a-z])", names)) and not re.search("Linear|MLP|Head|Conv", names)
