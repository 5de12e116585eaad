"""Tensors that must never reach a kernel, which sees only addresses."""

from __future__ import annotations

import torch
from torch import Tensor

from fusedopt.backends.formats import ENCODINGS
from fusedopt.backends.interface import local
from fusedopt.lang.program import Program
from fusedopt.runtime import sharding
from fusedopt.runtime.layout import extent


def check_memory(tensor: Tensor, name: str) -> None:
    """Raise unless `tensor` is nothing but numbers in strided memory that exists."""
    if sharding.is_dtensor(tensor):
        tensor = local(tensor)
    if not _is_plain(type(tensor)):
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, a tensor subclass whose memory fusedopt "
            "cannot interpret"
        )
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else f"sparse ({tensor.layout})"
        raise RuntimeError(f"{name} is {kind}; fusedopt takes dense tensors only")
    if tensor.is_meta:
        raise RuntimeError(f"{name} is on the meta device, and has no memory")
    needed = tensor.storage_offset() * tensor.element_size() + extent(tensor)
    if tensor.numel() and tensor.untyped_storage().nbytes() < needed:
        raise RuntimeError(f"the storage of {name} has been freed or shrunk")


def check_parameter(param: Tensor, grad: Tensor, name: str) -> None:
    for tensor, tensor_name in ((param, name), (grad, f"the gradient of {name}")):
        check_memory(tensor, tensor_name)
        if tensor.dtype not in ENCODINGS:
            raise TypeError(f"{tensor_name} has dtype {tensor.dtype}, which fusedopt cannot update")
    sharding.check_placements(param, grad, name)
    param, grad = local(param), local(grad)
    # torch checks these when .grad is assigned, but not when .data is replaced.
    if (grad.shape, grad.device, grad.is_complex()) != (
        param.shape,
        param.device,
        param.is_complex(),
    ):
        raise RuntimeError(f"{name} is {describe(param)}, but its gradient is {describe(grad)}")


def check_lines(param: Tensor, program: Program, name: str) -> None:
    for lines in program.lines:
        if param.is_complex():
            raise TypeError(f"{name} is complex, and {program.rule.name!r} takes real tensors only")
        if param.ndim < lines.least_rank:
            raise ValueError(
                f"{name} has {param.ndim} axes, too few for the {lines.name} that "
                f"{program.rule.name!r} works with; the rule's for_rank can choose another variant"
            )


def describe(tensor: Tensor) -> str:
    return f"{list(tensor.shape)} of {tensor.dtype} on {tensor.device}"


def _is_plain(kind: type[Tensor]) -> bool:
    """A subclass of Parameter that only adds attributes is as good as a Parameter."""
    return kind is Tensor or all(
        getattr(kind, hook) is getattr(torch.nn.Parameter, hook)
        for hook in ("__torch_function__", "__torch_dispatch__")
    )
