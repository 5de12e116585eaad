"""How a Megatron wrapper keeps fp32 master weights for 16-bit parameters, and steps them.

fusedopt's optimizers keep the masters in their own state. Any other optimizer is given fp32 copies
as its parameters.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.state.formats import MASTER_KEYS, WHOLE_MASTER
from fusedopt.state.types import Gradients

Groups = Sequence[Sequence[Tensor]]

# The attributes by which Megatron describes a parameter's sharding. An fp32 copy needs them too.
_MEGATRONS_MARKS = (
    "model_parallel",
    "tensor_model_parallel",
    "partition_dim",
    "partition_stride",
    "shared",
)


def has_16_bits(param: Tensor) -> bool:
    """Whether `param` needs a master weight, because it is trainable and is fp16 or bf16."""
    return param.requires_grad and param.dtype in (torch.float16, torch.bfloat16)


class Masters(ABC):
    """The master weights of a wrapped optimizer. `Masters.around` picks the implementation."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self._backed = {p for g in optimizer.param_groups for p in g["params"] if has_16_bits(p)}

    def backs(self, weight: Tensor) -> bool:
        """Whether `weight` has a master. It keeps its master if it is frozen later."""
        if has_16_bits(weight):
            self._backed.add(weight)
        return weight in self._backed

    def param_of(self, weight: Tensor) -> Tensor:
        """Return the tensor that stands for `weight` in the optimizer's groups."""
        return weight

    @staticmethod
    def around(optimizer: torch.optim.Optimizer) -> Masters:
        """Give `optimizer` master weights, which changes it in place, and return their manager."""
        return _Fused(optimizer) if isinstance(optimizer, FusedOptimizer) else _Copied(optimizer)

    @abstractmethod
    def weights(self) -> Groups:
        """Return the model's own parameters, as one list for each group."""

    @abstractmethod
    def values(self) -> Groups:
        """Return the fp32 masters of the 16-bit parameters, as one list for each group."""

    @abstractmethod
    def step(self, gradients: Gradients, scale: float) -> None:
        """Step the optimizer on `gradients(weight) / scale`, updating both masters and weights."""

    @abstractmethod
    def reset(self) -> None:
        """Make each master equal to its weight's current value."""

    @abstractmethod
    def inner_state_dict(self) -> dict[str, Any]:
        """Return the optimizer's checkpoint without the masters, which Megatron saves apart."""

    def load(self, inner: dict[str, Any], values: Groups) -> None:
        """Load the results of `inner_state_dict` and `values`, if the masters' shapes match."""
        shapes = [[p.shape for p in group if self.backs(p)] for group in self.weights()]
        if shapes != [[value.shape for value in group] for group in values]:
            raise ValueError("the checkpoint's master weights are not those of these parameters")
        self._load(inner, values)

    @abstractmethod
    def _load(self, inner: dict[str, Any], values: Groups) -> None: ...


class _Fused(Masters):
    """For fusedopt's optimizers, which keep the masters, and unscale and copy within their step."""

    optimizer: FusedOptimizer

    def __init__(self, optimizer: FusedOptimizer) -> None:
        super().__init__(optimizer)
        if not all(group.get("master_weights", True) for group in optimizer.param_groups):
            raise ValueError("a wrapper keeps masters, so no group can have master_weights=False")
        optimizer.master_weights = optimizer.master_weights or True

    def weights(self) -> Groups:
        return [group["params"] for group in self.optimizer.param_groups]

    def values(self) -> Groups:
        def value(param: Tensor) -> Tensor:
            held = self.optimizer.state.get(param, {}).get(WHOLE_MASTER)
            return self.optimizer.master_param(param) if held is None else held

        return [[value(p) for p in group if self.backs(p)] for group in self.weights()]

    def step(self, gradients: Gradients, scale: float) -> None:
        with self.optimizer.using_gradients(gradients, scale):
            self.optimizer.step()

    def reset(self) -> None:
        for state in self.optimizer.state.values():
            for key in MASTER_KEYS.values():
                state.pop(key, None)

    def inner_state_dict(self) -> dict[str, Any]:
        saved = self.optimizer.state_dict()
        saved["state"] = {
            index: {key: value for key, value in state.items() if key not in MASTER_KEYS.values()}
            for index, state in saved["state"].items()
        }
        return saved

    def _load(self, inner: dict[str, Any], values: Groups) -> None:
        states = dict(inner["state"])
        for saved, weights, masters in zip(
            inner["param_groups"], self.weights(), values, strict=False
        ):
            indices = (i for i, p in zip(saved["params"], weights, strict=False) if self.backs(p))
            for index, master in zip(indices, masters, strict=False):
                # A parameter without state has never been stepped, so its master equals its weight,
                # and the first step will create it.
                if states.get(index):
                    states[index] = {**states[index], WHOLE_MASTER: master}
        self.optimizer.load_state_dict({**inner, "state": states})


class _Copied(Masters):
    """For any other optimizer, whose 16-bit parameters are replaced with fp32 copies."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(optimizer)
        self._weight_of: dict[Tensor, Tensor] = {}
        self._master_of: dict[Tensor, Tensor] = {}
        self._adopt_new_weights()

    def param_of(self, weight: Tensor) -> Tensor:
        return self._master_of.get(weight, weight)

    def weights(self) -> Groups:
        self._adopt_new_weights()
        return [
            [self._weight_of.get(p, p) for p in g["params"]] for g in self.optimizer.param_groups
        ]

    def values(self) -> Groups:
        self._adopt_new_weights()
        return [
            [p for p in g["params"] if p in self._weight_of] for g in self.optimizer.param_groups
        ]

    @torch.no_grad()
    def step(self, gradients: Gradients, scale: float) -> None:
        self._adopt_new_weights()
        params = [param for group in self.optimizer.param_groups for param in group["params"]]
        own_grads = [param.grad for param in params]
        for param in params:
            grad = gradients(self._weight_of.get(param, param))
            param.grad = None if grad is None else grad.to(param.dtype, copy=True).mul_(1 / scale)
        try:
            self.optimizer.step()
        finally:
            for param, grad in zip(params, own_grads, strict=True):
                param.grad = grad
        for master, weight in self._weight_of.items():
            weight.copy_(master)

    @torch.no_grad()
    def reset(self) -> None:
        for master, weight in self._weight_of.items():
            master.copy_(weight)

    def inner_state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    @torch.no_grad()
    def _load(self, inner: dict[str, Any], values: Groups) -> None:
        self.optimizer.load_state_dict(inner)
        for masters, saved in zip(self.values(), values, strict=True):
            for master, value in zip(masters, saved, strict=True):
                master.copy_(value)

    def _adopt_new_weights(self) -> None:
        """Replace each 16-bit parameter with an fp32 copy, also in groups that were added later."""
        state = self.optimizer.state
        for params in (group["params"] for group in self.optimizer.param_groups):
            for index, weight in enumerate(params):
                if self.backs(weight):
                    params[index] = master = weight.detach().float().requires_grad_()
                    vars(master).update(
                        {k: v for k, v in vars(weight).items() if k in _MEGATRONS_MARKS}
                    )
                    self._weight_of[master], self._master_of[weight] = weight, master
                    if weight in state:
                        state[master] = {
                            key: _widened(value) for key, value in state.pop(weight).items()
                        }


def _widened(value: Any) -> Any:
    narrow = isinstance(value, Tensor) and value.is_floating_point() and value.element_size() == 2
    return value.float() if narrow else value
