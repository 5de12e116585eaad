"""Recognises what a model's parameters are for, from its classes, names and shapes.

Nothing here imports the library that defines a model, or runs the model. Nor does it read a
module's `weight`, because a parametrisation such as spectral norm changes its state when read.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)

#: The name of a module that holds a table of words or positions.
_TABLE_MODULE = re.compile(r"\w*embed\w*|(\w+_)?emb|wte|wpe")
#: The full name of a parameter that holds positions, class tokens or an embedding's adapter.
_TABLE_PARAMETER = re.compile(
    r"lora_embedding_|(embed\w*|(^|[._])(emb|pos|positions?|tokens?)(_\w*)?)$"
)
#: A parameter with one of these words in its name is looked up or used element by element, unless
#: the name also has one of `_MAP_WORDS`, as "latent_proj" has.
_TABLE_WORDS = {
    *("log", "imag", "decay", "alpha", "beta", "gamma", "scale", "biases"),
    *("table", "rel", "ape", "codebook", "codevectors", "latent", "latents", "queries"),
    *("prompt", "prompts", "registers"),
}
_MAP_WORDS = {"w", "weight", "proj", "projection", "kernel"}
#: The full name of a head. A name with a number in it belongs to one of the repeated layers.
_HEAD = re.compile(
    r"(\D*\.)?(([a-z]+_)*(head|classifier|class_embed|bbox_embed)|([a-z]+_)?(score|fc|output))"
    r"(_[a-z]+)?"
)
#: The full name of a linear layer that is a head, though a larger module of that name need not be.
_LINEAR_HEAD = re.compile(r"(\D*[._])?(heads\.\w+|(outputs|logits)(_[a-z]+)?|final_layer)")
#: The part of a name such as BertForQuestionAnswering that shows that the class has a head.
_TASK = re.compile("For[A-Z]")


def parameters_of(modules: Iterable[nn.Module]) -> set[nn.Parameter]:
    return {param for module in modules for param in module.parameters()}


def is_norm(module: nn.Module) -> bool:
    """Whether `module` is a norm, and not a layer that includes one, such as LayerNormLinear."""
    names = _class_names(module)
    return bool(re.search(r"Norm(?![a-z])", names)) and not re.search("Linear|MLP|Head|Conv", names)


def transposed(model: nn.Module) -> set[nn.Parameter]:
    """The weights that have a row for each input, where `nn.Linear` has a row for each output."""
    # Some of transformers' stacks of experts are stored so too, and Llama 4's have no flag for it.
    return {
        param
        for module in model.modules()
        if _is_gpt2_linear(module)
        or getattr(module, "is_transposed", None) is True
        or "Llama4TextExperts" in _class_names(module).split()
        for param in _own_parameters(module)
    }


def tables(model: nn.Module) -> set[nn.Parameter]:
    """The embeddings, and all other parameters that do not multiply an input as a matrix."""
    found = {param for name, param in model.named_parameters() if _TABLE_PARAMETER.search(name)}
    for path, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            found.update(module.parameters())
        elif _is_layer(module) or isinstance(module, ParametrizationList):
            continue
        elif (
            hasattr(module, "num_embeddings")
            or "Embed" in _class_names(module)
            or _TABLE_MODULE.fullmatch(path.rpartition(".")[2])
        ):
            # Such a module may also contain layers, such as the projection of an image's patches.
            found.update(_own_parameters(module))
        else:
            own = module.named_parameters(recurse=False)
            found.update(param for name, param in own if _is_table(name, param))
    return found


def _is_table(name: str, param: nn.Parameter) -> bool:
    words = set(re.findall("[a-z]+", name.lower()))
    # A first axis of length 1 is there to be broadcast over the batch, as for learned queries.
    is_broadcast = param.ndim > 2 and param.shape[0] == 1
    # A state-space layer calls the gain of its skip connection D.
    return not words & _MAP_WORDS and (bool(words & _TABLE_WORDS) or is_broadcast or name == "D")


def heads(model: nn.Module) -> set[nn.Parameter]:
    """The parameters of the layers that give the model's outputs."""
    declared = list(_declared_heads(model))
    found = [head for _, head in declared]
    #: The modules that are known to compute features only.
    backbones = [owner for owner, _ in declared]
    for module in model.modules():
        if (backbone := _backbone_of(module)) is not None:
            backbones.append(backbone)
            found += _last_layers_beside(backbone, module)
    # A head may have been replaced by `nn.Identity`, and the real one be further out.
    if not any(param.ndim > 1 for param in parameters_of(found)):
        inside = {module for backbone in backbones for module in backbone.modules()}
        # A last convolution is a head only if it follows a backbone. Elsewhere it may be a feature.
        may_be_head = _is_layer if backbones else _is_linear
        found += [m for m in model.modules() if may_be_head(m) and m not in inside][-1:]
    return parameters_of(found)


def _declared_heads(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Each head that a method or a name points out, after the module whose head it is."""
    modules = dict(model.named_modules())
    for path, module in modules.items():
        # These methods are transformers' and timm's. A wrapper such as DDP does not pass them on,
        # so any module may have them.
        for method in ("get_output_embeddings", "get_classifier"):
            answer = getattr(module, method)() if hasattr(module, method) else None
            several = answer if isinstance(answer, tuple | list) else [answer]
            yield from ((module, head) for head in several if isinstance(head, nn.Module))
        if (
            _HEAD.fullmatch(path)
            or (_is_linear(module) and _LINEAR_HEAD.fullmatch(path))
            # A loss such as AM-softmax holds the classes' weights itself.
            or (type(module).__name__.endswith("Loss") and _own_parameters(module))
        ):
            yield modules[path.rpartition(".")[0]], module


def _backbone_of(module: Any) -> nn.Module | None:
    """If `module` is a model of transformers, the part of it that has no head."""
    # The class is asked, because peft's wrappers pass unknown attributes on to the model inside.
    if not hasattr(type(module), "base_model_prefix"):
        return None
    backbone: nn.Module = module.base_model
    # A model that names no backbone is its own `base_model`, whether or not it has a head.
    kind = type(module)
    is_bare = kind.__module__.startswith("transformers.") and not _TASK.search(kind.__name__)
    return backbone if backbone is not module or is_bare else None


def _last_layers_beside(backbone: nn.Module, model: nn.Module) -> Iterator[nn.Module]:
    """The layers that `model` adds to `backbone`, and whose output no other layer could take."""
    inside = set(backbone.modules())
    widths = {module: sizes for module in model.modules() if (sizes := _widths(module))}
    inputs = {size for size, _ in widths.values()}
    # MobileBERT keeps a part of its head in a `Linear` that has an input for each word.
    words = getattr(getattr(model, "config", None), "vocab_size", None)
    for path, layer in model.named_modules():
        # Within repeated blocks, an output may be split before the next layer takes it, as a fused
        # query, key and value is.
        is_in_block = re.search(r"\d\.", path)
        is_candidate = layer in widths and layer not in inside and not is_in_block
        if is_candidate and (widths[layer][1] not in inputs or words in widths[layer]):
            yield layer


def _widths(module: nn.Module) -> tuple[int, int] | None:
    """The sizes of a layer's input and output, or None for any other module."""
    if isinstance(module, nn.Linear):
        return module.in_features, module.out_features
    if isinstance(module, _CONVOLUTIONS):
        return module.in_channels, module.out_channels
    return None


def _is_layer(module: nn.Module) -> bool:
    return _is_linear(module) or isinstance(module, _CONVOLUTIONS)


def _is_linear(module: nn.Module) -> bool:
    """Whether `module` is an `nn.Linear` or a stand-in, such as Megatron's RowParallelLinear."""
    if isinstance(module, nn.Linear) or _is_gpt2_linear(module):
        return True
    return type(module).__name__.endswith("Linear") and bool(_own_parameters(module))


def _is_gpt2_linear(module: nn.Module) -> bool:
    """Whether `module` is transformers' `Conv1D`, which despite its name is no convolution."""
    return "Conv1D" in _class_names(module).split() and hasattr(module, "nf")


def _own_parameters(module: nn.Module) -> list[nn.Parameter]:
    """The parameters of `module` itself, also if they are in a list or under a parametrisation."""
    holders = (
        child
        for name, child in module.named_children()
        if name == "parametrizations" or isinstance(child, nn.ParameterList | nn.ParameterDict)
    )
    return [*module.parameters(recurse=False), *parameters_of(holders)]


def _class_names(module: nn.Module) -> str:
    return " ".join(kind.__name__ for kind in type(module).__mro__)
