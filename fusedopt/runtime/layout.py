"""Memory layouts.

Kernels walk memory in a straight line, so all of a parameter's tensors must be dense and laid
out alike. State is kept that way; a parameter or gradient that is not goes through a copy.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

Strides = tuple[int, ...]
#: A device, an address and a number of bytes.
Span = tuple[str, int, int]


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
    """Whether memory holds the values of `tensor` just as `strides` say."""
    # The last is autograd's constant zero, which has no memory.
    if tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor():
        return False
    dims = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return tensor.numel() == 0 or all(size == 1 or own == other for size, own, other in dims)


def laid_out(source: Tensor, strides: Strides, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A copy of `source`."""
    return torch.empty_strided(source.shape, strides, dtype=dtype, device=device).copy_(source)


def extent(tensor: Tensor) -> int:
    """Bytes from the start of the first element to the end of the last."""
    if tensor.numel() == 0:
        return 0
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return (last + 1) * tensor.element_size()


def first_overlap(tensors: Sequence[Tensor]) -> int | None:
    """The index of a tensor that shares memory with another, or between its own elements."""
    for cluster in _clusters([span(tensor) for tensor in tensors]):
        first = tensors[cluster[0]]
        if len(cluster) == 1 and has_layout(first, dense_like(first)):
            continue
        # Slices of one buffer may interleave without touching, so only a map can tell.
        end = max(tensors[i].data_ptr() + extent(tensors[i]) for i in cluster)
        unit = min(tensors[i].element_size() for i in cluster)
        taken = torch.zeros(-((first.data_ptr() - end) // unit), dtype=torch.bool, device="cpu")
        for index in cluster:
            tensor = tensors[index]
            units, offset = tensor.element_size() // unit, tensor.data_ptr() - first.data_ptr()
            strides = (*(stride * units for stride in tensor.stride()), 1)
            window = taken[offset // unit :][: extent(tensor) // unit]
            before = window.count_nonzero()
            window.as_strided((*tensor.shape, units), strides).fill_(True)
            if window.count_nonzero() - before != tensor.numel() * units:
                return index
    return None


def copies_collide(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> bool:
    """Whether a target overlaps another target, or a source that is not the target itself."""
    apart = {s.data_ptr(): s for s, t in zip(sources, targets, strict=True) if not _is_same(s, t)}
    tensors = [*targets, *apart.values()]
    ranges = sorted((t.data_ptr(), t.nbytes) for t in tensors if t.nbytes)
    if all(start + size <= following for (start, size), (following, _) in pairwise(ranges)):
        return False
    return first_overlap(tensors) is not None


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a is b or (
        a.data_ptr() == b.data_ptr() and (a.dtype, a.stride()) == (b.dtype, b.stride())
    )


def span(tensor: Tensor) -> Span:
    return str(tensor.device), tensor.data_ptr(), extent(tensor)


def are_apart(spans: Sequence[Span]) -> bool:
    return all(len(cluster) == 1 for cluster in _clusters(spans))


def _clusters(spans: Sequence[Span]) -> Iterator[list[int]]:
    """Indices of the non-empty spans, grouped where they intersect."""
    cluster: list[int] = []
    reach = ("", 0)
    for device, start, size, index in sorted((*s, i) for i, s in enumerate(spans) if s[2]):
        if cluster and (device, start) >= reach:
            yield cluster
            cluster = []
        cluster.append(index)
        reach = max(reach, (device, start + size))
    if cluster:
        yield cluster
