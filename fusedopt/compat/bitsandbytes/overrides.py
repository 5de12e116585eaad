"""`GlobalOptimManager`, through which a script chooses the bits of single parameters' state."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fusedopt.state.types import Group, StateDtype, parameter_names, parameters_in

Config = Mapping[str, Any]

#: The values that an override may give each key but "min_8bit_size". Only the bits have an effect.
_ALLOWED: dict[str, tuple[object, ...]] = {
    "optim_bits": (8, 32),
    "percentile_clipping": (100,),
    "block_wise": (True,),
    "skip_zeros": (False,),
    "max_unorm": (0,),
    "is_sparse": (True, False),
}


def state_dtype_for(optim_bits: int) -> StateDtype:
    if optim_bits not in (8, 32):
        raise ValueError(f"optim_bits must be 8 or 32, not {optim_bits!r}")
    return "8bit" if optim_bits == 8 else torch.float32


class GlobalOptimManager:
    """`bitsandbytes.optim.GlobalOptimManager`, which overrides `optim_bits` for single parameters.

    The classes of this module obey both this manager and that of the real package, with which its
    `StableEmbedding` registers. An override may come before or after the optimizer is built. The
    next step refuses an override of any option, such as `lr`: give that parameter a group.

    Examples:
        >>> from fusedopt.compat.bitsandbytes import GlobalOptimManager
        >>> manager = GlobalOptimManager.get_instance()
        >>> manager.register_module_override(model[0], "weight", {"optim_bits": 32})
    """

    _instance: GlobalOptimManager | None = None

    def __init__(self) -> None:
        raise RuntimeError("call GlobalOptimManager.get_instance()")

    @classmethod
    def get_instance(cls) -> GlobalOptimManager:
        """Return the one manager of this process."""
        if cls._instance is None:
            cls._instance = cls.__new__(cls)
            cls._instance.initialize()
        return cls._instance

    def initialize(self) -> None:
        """Forget all overrides. An optimizer keeps those that it has already found."""
        # The references are weak, so that the manager keeps no model alive.
        self._by_param, self._by_module = WeakIdKeyDictionary(), WeakIdKeyDictionary()

    def register_parameters(self, params: Iterable[Any]) -> None:
        """Has no effect, because an override finds its parameter without this."""

    def override_config(
        self,
        parameters: Tensor | Iterable[Tensor],
        key: str | None = None,
        value: Any = None,
        key_value_dict: Config | None = None,
    ) -> None:
        """Override `key` with `value`, or all of `key_value_dict`, for these parameters."""
        config = {**(key_value_dict or {}), **({key: value} if key and value is not None else {})}
        for param in [parameters] if isinstance(parameters, Tensor) else parameters:
            self._by_param[param] = self._by_param.get(param, {}) | config

    def register_module_override(
        self, module: torch.nn.Module, param_name: str, config: Config
    ) -> None:
        """Override `config` for whichever parameter `module` holds under that name at a step."""
        if not hasattr(module, param_name):
            raise AttributeError(f"{type(module).__name__} has no parameter {param_name!r}")
        self._by_module.setdefault(module, {})[param_name] = config


def _registered() -> Iterator[tuple[int, Config]]:
    """The overrides of both managers, each with the id of its parameter. The later ones win."""
    in_modules = []
    if (real := sys.modules.get("bitsandbytes.optim.optimizer")) is not None:
        theirs = real.GlobalOptimManager.get_instance()
        yield from theirs.pid2config.items()
        in_modules += theirs.module_weight_config_triple
    if ours := GlobalOptimManager._instance:
        yield from ((id(param), config) for param, config in ours._by_param.items())
        in_modules += [(m, *item) for m, own in ours._by_module.items() for item in own.items()]
    yield from ((id(getattr(module, name, None)), config) for module, name, config in in_modules)


class Overrides:
    """The overrides that concern one optimizer.

    It remembers each that it has found, because FSDP2 puts other tensors into a module during the
    forward and backward passes.
    """

    def __init__(self, by_param: dict[Tensor, StateDtype] | None = None) -> None:
        self.by_param = by_param or {}
        self._by_id = frozenset[tuple[int, StateDtype]]()
        self._last_inputs: object = None
        self._refusal: str | None = None

    def state_dtypes(self, groups: Sequence[Group]) -> frozenset[tuple[int, StateDtype]]:
        """The value for `Settings.own_state_dtypes`."""
        registered = [(identity, dict(config)) for identity, config in _registered()]
        # accelerate gives each group a new list when FSDP2 replaces the parameters.
        membership = [(id(g["params"]), len(g["params"])) for g in groups] if registered else None
        if self._last_inputs != (registered, membership):
            self._find(registered, groups)
            self._by_id = frozenset((id(p), dtype) for p, dtype in self.by_param.items())
            self._last_inputs = registered, membership
        return self._by_id

    def check(self, groups: Sequence[Group]) -> None:
        """Raise for an override that no step could honour. Saving does not call this."""
        self.state_dtypes(groups)
        if self._refusal:
            raise ValueError(self._refusal)

    def _find(self, registered: Sequence[tuple[int, Config]], groups: Sequence[Group]) -> None:
        configs, self._refusal = dict[int, dict[str, Any]](), None
        for identity, config in registered:
            configs.setdefault(identity, {}).update(config)
        params = parameters_in(groups) if configs else []
        for index, param in ((i, p) for i, p in enumerate(params) if id(p) in configs):
            config = configs[id(param)]
            if param.numel() < config.get("min_8bit_size", 0):
                self.by_param[param] = torch.float32
            elif config.get("optim_bits") in (8, 32):
                self.by_param[param] = state_dtype_for(config["optim_bits"])
            for key in config.keys() - {"min_8bit_size"}:
                if config[key] in _ALLOWED.get(key, ()):
                    continue
                self._refusal = (
                    f"GlobalOptimManager sets {key}={config[key]!r} for "
                    f"{parameter_names(groups)[index]}, and fusedopt can only override optim_bits, "
                    "with 8 or 32, and min_8bit_size. Give that parameter a group with its options"
                )
