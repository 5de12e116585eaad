"""Finds tensors that share memory. Kernels that wrote to both would race."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fusedopt.state.layout import span_bytes

#: A device's name and an address on it.
Place = tuple[str, int]


def clusters(tensors: Sequence[Tensor]) -> list[tuple[Place, Place, list[int]]]:
    """Group tensors whose address ranges intersect. Return each group's start, end and indices."""
    ranges = ((str(t.device), t.data_ptr(), span_bytes(t), i) for i, t in enumerate(tensors))
    found: list[tuple[Place, Place, list[int]]] = []
    for device, address, size, index in sorted(r for r in ranges if r[2]):
        start, end = (device, address), (device, address + size)
        start, reach, members = found.pop() if found and start < found[-1][1] else (start, end, [])
        members.append(index)
        found.append((start, max(reach, end), members))
    return found


def collisions(written: Sequence[Tensor], read: Sequence[Tensor] = ()) -> Iterator[int]:
    """Yield the index of each tensor that shares memory with an earlier tensor in `written`.

    Indices count through `[*written, *read]`. A written tensor also collides if two of its own
    elements share an address.
    """
    tensors = [*written, *read]
    for (_, start), (_, end), members in clusters(tensors):
        members.sort()
        alone = len(members) == 1 and _strides_are_nested(tensors[members[0]])
        if alone or members[0] >= len(written):
            continue
        # Intersecting ranges need not share a byte, as with two columns of one matrix. So this
        # marks each tensor's elements in a map of the memory.
        unit = min(tensors[index].element_size() for index in members)
        taken = torch.zeros(-((start - end) // unit), dtype=torch.bool, device="cpu")
        for index in members:
            tensor = tensors[index]
            units = tensor.element_size() // unit
            strides = (*(stride * units for stride in tensor.stride()), 1)
            window = taken[(tensor.data_ptr() - start) // unit :][: span_bytes(tensor) // unit]
            own = window.as_strided((*tensor.shape, units), strides)
            if own.any():
                yield index
            elif index < len(written):
                # Counting the marks finds a tensor that overlaps itself. It reads the whole range,
                # so it is done only for strides that allow such an overlap.
                before = None if _strides_are_nested(tensor) else window.count_nonzero()
                own.fill_(True)
                if before is not None and window.count_nonzero() - before != own.numel():
                    yield index


def _strides_are_nested(tensor: Tensor) -> bool:
    """Whether each stride exceeds the span of all smaller ones, so that no two elements overlap."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return False
        reach += (size - 1) * stride
    return True


def is_same(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one shape have every element at the same address."""
    return a is b or (a.data_ptr(), a.dtype, a.stride()) == (b.data_ptr(), b.dtype, b.stride())
