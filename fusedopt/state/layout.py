"""How a tensor lies in memory.

Kernels walk memory in a straight line, so all of a parameter's tensors must have no gaps and the
same strides. State is created that way. A parameter or gradient that differs gets a staging copy.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedopt._torch import is_zero_tensor, local
from fusedopt.distributed.dtensors import is_dtensor

Strides = tuple[int, ...]


def _packed(shape: Sequence[int], fastest_first: Sequence[int]) -> Strides:
    strides, stride = [0] * len(shape), 1
    for dim in fastest_first:
        strides[dim] = stride
        stride *= max(shape[dim], 1)
    return tuple(strides)


def row_major(shape: Sequence[int]) -> Strides:
    return _packed(shape, range(len(shape))[::-1])


def dense_like(tensor: Tensor) -> Strides:
    """Strides with no gaps that keep the order in which `tensor` lies in memory."""
    if tensor.is_contiguous():
        return row_major(tensor.shape)
    return _packed(tensor.shape, sorted(range(tensor.ndim)[::-1], key=tensor.stride))


def has_layout(tensor: Tensor, strides: Strides) -> bool:
    """Whether a kernel that reads memory with these strides sees the values of `tensor`."""
    if tensor.is_conj() or tensor.is_neg() or is_zero_tensor(tensor):
        return False
    dims = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return tensor.numel() == 0 or all(size == 1 or own == other for size, own, other in dims)


def span_bytes(tensor: Tensor) -> int:
    """The distance from the start of the first element to the end of the last."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def bytes_available(tensor: Tensor) -> int:
    """The distance from the start of the first element to the end of the storage."""
    return tensor.untyped_storage().nbytes() - int(tensor.storage_offset()) * tensor.element_size()


def check_memory(tensor: Tensor, name: str) -> None:
    """Raise unless `tensor` is plain numbers in strided memory that still exists."""
    if is_dtensor(tensor):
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
    if tensor.numel() and bytes_available(tensor) < span_bytes(tensor):
        raise RuntimeError(f"the storage of {name} has been freed or shrunk")


def _is_plain(kind: type[Tensor]) -> bool:
    """Whether `kind` is Tensor, Parameter, or a subclass that leaves torch's dispatch alone."""
    return kind is Tensor or all(
        getattr(kind, hook) is getattr(torch.nn.Parameter, hook)
        for hook in ("__torch_function__", "__torch_dispatch__")
    )


def describe(tensor: Tensor) -> str:
    return f"{list(tensor.shape)} of {tensor.dtype} on {tensor.device}"


def address_of(tensor: Tensor, device: torch.device, name: str, nbytes: int | None = None) -> int:
    """Return the address of `tensor`. Raise unless a kernel on `device` can access `nbytes` there.

    Every address in a table must pass this check, or the like of it in step/inputs.py. Leave out
    `nbytes` only for a tensor that was just allocated, whose storage cannot be too small.
    """
    if tensor.device != device:
        raise RuntimeError(f"{name} is on {tensor.device}, but its kernel runs on {device}")
    address = tensor.data_ptr()
    if address == 0 and tensor.numel():
        raise RuntimeError(f"{name} has no real memory, as under a fake or functional tensor mode")
    if nbytes and bytes_available(tensor) < nbytes:
        raise RuntimeError(f"{name} has less than the {nbytes} bytes that its kernel accesses")
    return address
