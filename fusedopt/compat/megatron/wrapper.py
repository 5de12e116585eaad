"""The base of Megatron's wrappers, which measures the gradients of a model-parallel model."""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from fusedopt.compat.megatron.masters import Groups, Masters
from fusedopt.optim.onebit import OnebitAdam
from fusedopt.step import tensor_lists


class Inspection(NamedTuple):
    """Statistics of the whole model's gradients, which are the same on all model-parallel ranks."""

    overflow: bool
    #: The norm of the unscaled gradients.
    norm: float
    zeros: float

    def excess(self, max_norm: float) -> float:
        """Return the number, at least 1, that clipping to `max_norm` divides the gradients by."""
        return max(1.0, (self.norm + 1e-6) / max_norm)


class Wrapper:
    """The base of Megatron's wrappers. It is not a `torch.optim.Optimizer` itself.

    Args:
        optimizer: the optimizer to wrap, built on the model's own parameters. One of fusedopt's has
            its master weights switched on. Any other has its 16-bit parameters replaced with fp32
            copies. `OnebitAdam` is refused.
        model_parallel_group: the process group whose ranks hold different parts of the model, and
            over which the overflow check and the gradient norm are reduced. The default is
            Megatron's group if its `mpu` is initialised, and otherwise this process alone.
        tensor_parallel_group: the ranks of `model_parallel_group` that hold copies of each
            parameter not marked `tensor_model_parallel`, so that the norm counts it once. The
            default is all of them. Pass it only together with `model_parallel_group`.
    """

    params_have_main_grad = False

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model_parallel_group: Any = None,
        tensor_parallel_group: Any = None,
    ) -> None:
        if isinstance(optimizer, OnebitAdam):
            raise TypeError(
                "a wrapper would skip OnebitAdam's exchange on some ranks; use torch.amp.GradScaler"
            )
        self.optimizer, self._masters = optimizer, Masters.around(optimizer)
        self._groups = model_parallel_group, tensor_parallel_group

    @property
    def state(self) -> Any:
        """The wrapped optimizer's `state`."""
        return self.optimizer.state

    @state.setter
    def state(self, state: Any) -> None:
        self.optimizer.state = state

    @property
    def param_groups(self) -> list[Any]:
        """The wrapped optimizer's `param_groups`. Set the learning rate through them."""
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[Any]) -> None:
        self.optimizer.param_groups = groups

    @property
    def fp16_groups(self) -> Groups:
        """The model's fp16 and bf16 parameters that have masters, as a list for each group."""
        return [[p for p in group if self._masters.backs(p)] for group in self._masters.weights()]

    @property
    def fp32_from_fp16_groups(self) -> Groups:
        """The fp32 master weights of `fp16_groups`, in the same order.

        With one of fusedopt's optimizers, these are copies before a parameter's first step, and
        under `master_weights="split"`.
        """
        return self._masters.values()

    @property
    def fp32_from_fp32_groups(self) -> Groups:
        """The trainable parameters that need no master weights, as a list for each group."""
        return [
            [p for p in g if p.requires_grad and not self._masters.backs(p)]
            for g in self._masters.weights()
        ]

    def _weights(self) -> list[Tensor]:
        return list(dict.fromkeys(param for group in self._masters.weights() for param in group))

    def _gradient(self, weight: Tensor) -> Tensor | None:
        return (
            getattr(weight, "main_grad", weight.grad) if self.params_have_main_grad else weight.grad
        )

    def _clear_gradients(self, set_to_none: bool) -> None:
        for weight in self._weights():
            if set_to_none:
                weight.grad = None
            elif weight.grad is not None:
                weight.grad.detach_().zero_()

    def _inspect(self, scale: float, zeros: bool = False, norm_type: float = 2) -> Inspection:
        """Measure the gradients divided by `scale`, and count their zeros if `zeros` is set.

        Every model-parallel rank must call this. It makes one all-reduce and waits for the device
        once. For the 2-norm, it reads the gradients once.
        """
        group, replicas = self._process_groups()
        first_replica = replicas is None or distributed.get_rank(replicas) == 0
        pairs = [
            (weight, grad)
            for weight in self._weights()
            if (grad := self._gradient(weight)) is not None
        ]
        device = self._device()
        totals = torch.zeros(3, dtype=torch.float64, device=device)
        if pairs:
            grads = [grad for _, grad in pairs]
            found = tensor_lists.statistics(
                grads, scale, zeros, getattr(self.optimizer, "backend", "auto")
            )
            counted = torch.tensor(
                [_counts_here(w, first_replica) for w, _ in pairs], device=device
            )
            powers = found.squares if norm_type == 2 else _powers(grads, scale, norm_type)
            powers = torch.where(counted, powers, 0)
            totals[0], totals[1] = (
                found.nonfinite,
                powers.max() if norm_type == math.inf else powers.sum(),
            )
            if found.zeros is not None:
                totals[2] = (found.zeros * counted).sum()
        if group is not None:
            operation = (
                distributed.ReduceOp.MAX if norm_type == math.inf else distributed.ReduceOp.SUM
            )
            distributed.all_reduce(totals, operation, group)
        overflows, total, zero_count = totals.tolist()
        return Inspection(
            overflows != 0, total if norm_type == math.inf else total ** (1 / norm_type), zero_count
        )

    def _on_any_rank(self, flag: bool) -> bool:
        """Whether any model-parallel rank has set `flag`. Every such rank must call this."""
        if (group := self._process_groups()[0]) is None:
            return flag
        count = torch.tensor(int(flag), device=self._device())
        distributed.all_reduce(count, group=group)
        return bool(count)

    def _device(self) -> torch.device:
        return next((weight.device for weight in self._weights()), torch.get_default_device())

    def _process_groups(self) -> tuple[Any, Any]:
        """Return the model-parallel and tensor-parallel groups. None means this process alone."""
        group, replicas = self._groups
        for name in (
            ("megatron.core.parallel_state", "megatron.mpu", "mpu") if group is None else ()
        ):
            mpu: Any = sys.modules.get(name)
            if getattr(mpu, "model_parallel_is_initialized", bool)():
                replicas_of = getattr(
                    mpu, "get_tensor_model_parallel_group", mpu.get_model_parallel_group
                )
                return (
                    mpu.get_model_parallel_group(),
                    replicas_of() if replicas is None else replicas,
                )
        return group, group if replicas is None else replicas


def _counts_here(weight: Tensor, first_replica: bool) -> bool:
    """Whether this rank adds the weight's gradient to the norm, which counts each copy once."""
    sharded = getattr(weight, "tensor_model_parallel", False) or getattr(
        weight, "model_parallel", False
    )
    return not getattr(weight, "shared", False) and bool(sharded or first_replica)


def _powers(grads: list[Tensor], scale: float, norm_type: float) -> Tensor:
    norms = torch.stack([torch.linalg.vector_norm(grad.float(), norm_type) for grad in grads])
    unscaled = norms.double() / scale
    return unscaled if norm_type == math.inf else unscaled**norm_type
