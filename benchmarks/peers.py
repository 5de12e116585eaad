"""Each library's way of taking the same step."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.cases import OPTIONS, Case


class Contender(NamedTuple):
    optimizer: Any
    step: Callable[[], object]


Builder = Callable[[list[Tensor]], Contender]


def _plain(path: str, options: dict[str, Any], params: list[Tensor]) -> Contender:
    module, _, name = path.rpartition(".")
    optimizer = getattr(importlib.import_module(module), name)(params, **options)
    return Contender(optimizer, optimizer.step)


def ours(case: Case, backend: str) -> Builder:
    clipping = {"max_grad_norm": 1.0} if case.condition == "mixed" else {}
    options = {**OPTIONS[case.optimizer], **clipping, "backend": backend}
    return partial(_plain, f"fusedopt.{case.optimizer}", options)


def _compiled(options: dict[str, Any], params: list[Tensor]) -> Contender:
    torch.compiler.reset()
    optimizer = torch.optim.AdamW(params, **options)
    return Contender(optimizer, torch.compile(lambda: optimizer.step()))


def _with_masters(build: Builder, params: list[Tensor]) -> Contender:
    """What mixed precision takes without fusedopt: copy, clip, step, copy back."""
    masters = [param.detach().float() for param in params]
    grads = [torch.zeros_like(master) for master in masters]
    for master, grad in zip(masters, grads, strict=True):
        master.grad = grad
    inner = build(masters)

    @torch.no_grad()
    def step() -> None:
        torch._foreach_copy_(grads, [param.grad for param in params if param.grad is not None])
        torch.nn.utils.clip_grad_norm_(masters, 1.0, foreach=True)
        inner.step()
        torch._foreach_copy_(params, masters)

    return Contender(inner.optimizer, step)


def peers(case: Case, device: torch.device) -> Iterator[tuple[str, Builder]]:
    options = OPTIONS[case.optimizer]

    def library(path: str, **more: Any) -> Builder:
        return partial(_plain, path, options | more)

    on_gpu = device.type == "cuda"
    if case.optimizer != "AdamW":
        # timm's Lamb clips unless told not to.
        unclipped = {"max_grad_norm": None} if case.optimizer == "Lamb" else {}
        yield "timm", library(f"timm.optim.{case.optimizer.title()}", **unclipped)
        return
    if case.condition == "mixed":
        yield "torch chain", partial(_with_masters, library("torch.optim.AdamW", fused=True))
        return
    yield "torch fused", library("torch.optim.AdamW", fused=True)
    yield "torch foreach", library("torch.optim.AdamW", foreach=True)
    # It takes minutes to compile for each model.
    if case.condition == "fp32" and case.model in ("gpt2", "resnet50"):
        yield "torch compiled", partial(_compiled, options)
    yield (
        "DeepSpeed",
        library(f"deepspeed.ops.adam.{'FusedAdam' if on_gpu else 'DeepSpeedCPUAdam'}"),
    )
    if on_gpu:
        yield "apex", library("apex.optimizers.FusedAdam")
        yield "TransformerEngine", library("transformer_engine.pytorch.optimizers.FusedAdam")
