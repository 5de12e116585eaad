"""What a user of another library writes to get gradient clipping and fp32 master weights."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.cases import MAX_GRAD_NORM
from benchmarks.contender import Builder, Contender

#: Clips and steps. It is given the optimizer and the model's own gradients, which are 16-bit, and
#: so quicker to measure, when the optimizer steps fp32 copies.
ClippedStep = Callable[[Any, list[Tensor]], None]

# The chunk size that apex and TransformerEngine give their multi-tensor kernels.
_CHUNK = 2048 * 32
_TE_KERNELS = "transformer_engine.pytorch.optimizers"


def chain(build: Builder, clipped_step: ClippedStep, keep_masters: bool = False) -> Builder:
    """With `keep_masters`, the optimizer steps fp32 copies, which the chain copies to and from."""

    def build_chain(params: list[Tensor]) -> Contender:
        masters = [param.detach().float() for param in params] if keep_masters else []
        master_grads = [torch.zeros_like(master) for master in masters]
        for master, grad in zip(masters, master_grads, strict=True):
            master.grad = grad
        optimizer = build(masters or params).optimizer

        @torch.no_grad()
        def step() -> None:
            grads: list[Any] = [param.grad for param in params]
            if masters:
                torch._foreach_copy_(master_grads, grads)
            clipped_step(optimizer, grads)
            if masters:
                torch._foreach_copy_(params, masters)

        return Contender(optimizer, step)

    return build_chain


def torch_clip(optimizer: Any, grads: list[Tensor]) -> None:
    params = optimizer.param_groups[0]["params"]
    torch.nn.utils.clip_grad_norm_(params, MAX_GRAD_NORM, foreach=True)
    optimizer.step()


def torch_grad_scale(optimizer: Any, grads: list[Tensor]) -> None:
    """torch's fused kernel divides the gradients by `grad_scale`, which saves a pass."""
    optimizer.grad_scale = _divisor(torch.nn.utils.get_total_norm(grads, foreach=True))
    optimizer.step()


def apex_clip(optimizer: Any, grads: list[Tensor]) -> None:
    """apex's own clipping function, which makes the host wait for the norm."""
    clip_grad_norm_ = importlib.import_module("apex.contrib.clip_grad").clip_grad_norm_
    clip_grad_norm_(optimizer.param_groups[0]["params"], MAX_GRAD_NORM)
    optimizer.step()


def apex_scaler(optimizer: Any, grads: list[Tensor]) -> None:
    optimizer.step(grad_scaler=_ClippingScaler(_multi_tensor_norm("amp_C", grads)))


def te_clip(optimizer: Any, grads: list[Tensor]) -> None:
    factor = _divisor(_multi_tensor_norm(_TE_KERNELS, grads)).reciprocal()
    scale = importlib.import_module(_TE_KERNELS).multi_tensor_scale_tensor
    scale(_CHUNK, _overflow_flag(grads), [grads, grads], factor)
    optimizer.step()


def te_scaler(optimizer: Any, grads: list[Tensor]) -> None:
    optimizer.step(grad_scaler=_ClippingScaler(_multi_tensor_norm(_TE_KERNELS, grads)))


def _divisor(norm: Tensor) -> Tensor:
    """What clipping divides the gradients by."""
    return ((norm.float() + 1e-6) / MAX_GRAD_NORM).clamp_(min=1)


def _multi_tensor_norm(module: str, grads: list[Tensor]) -> Tensor:
    l2norm = importlib.import_module(module).multi_tensor_l2norm
    norm: Tensor = l2norm(_CHUNK, _overflow_flag(grads), [grads], False)[0]
    return norm


def _overflow_flag(grads: list[Tensor]) -> Tensor:
    return grads[0].new_zeros(1, dtype=torch.int32)


class _ClippingScaler:
    """Passes the clipping divisor off as a GradScaler's loss scale.

    The capturable FusedAdam of apex and of TransformerEngine calls these two methods, and divides
    the gradients by the scale inside its kernel.
    """

    def __init__(self, norm: Tensor) -> None:
        self._scale = _divisor(norm)

    def _check_inf_per_device(self, optimizer: Any) -> dict[torch.device, Tensor]:
        return {self._scale.device: torch.zeros_like(self._scale)}

    def _get_scale_async(self) -> Tensor:
        return self._scale


class CompiledAdamW(torch.optim.Optimizer):
    """AdamW with masters and clipping, which torch.compile fuses into one kernel for each tensor.

    It moves the fewest bytes that plain torch can, at the price of a launch for every tensor.
    """

    def __init__(self, params: list[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(params, dict(lr=lr, weight_decay=weight_decay))
        self._count = params[0].new_zeros((), dtype=torch.float32)
        self._update = torch.compile(_adamw_update, dynamic=True, fullgraph=True)
        for param in params:
            master = param.detach().float()
            moments = {name: torch.zeros_like(master) for name in ("exp_avg", "exp_avg_sq")}
            self.state[param] = {"master_param": master, **moments}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        norm = torch.nn.utils.get_total_norm([p.grad for p in group["params"]], foreach=True)
        self._count += 1
        # The scalars travel in a tensor, so that new values never cause another compilation.
        scalars = torch.stack(
            [
                _divisor(norm).reciprocal(),
                torch.full_like(self._count, 1 - group["lr"] * group["weight_decay"]),
                group["lr"] / (1 - 0.9**self._count),
                (1 - 0.999**self._count).rsqrt(),
            ]
        )
        for param in group["params"]:
            # Flat and detached, tensors of every shape share one compiled kernel.
            tensors = (param, param.grad, *self.state[param].values())
            self._update(scalars, *(tensor.view(-1).detach() for tensor in tensors))


def _adamw_update(
    scalars: Tensor, weight: Tensor, grad: Tensor, master: Tensor, mean: Tensor, square: Tensor
) -> None:
    clip, decay, rate, correction = scalars[0], scalars[1], scalars[2], scalars[3]
    grad = grad.float() * clip
    mean.copy_(0.9 * mean + 0.1 * grad)
    square.copy_(0.999 * square + 0.001 * grad * grad)
    master.copy_(decay * master - rate * mean / (square.sqrt() * correction + 1e-8))
    weight.copy_(master)
