"""What `.grad` holds while the gradient is in the host's memory."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from fusedopt._torch import (
    CHANGE_LISTS_OF_GRADIENTS,
    NO_TORCH_FUNCTION,
    local,
    tensor_without_memory,
    with_shard,
)
from fusedopt.state import layout
from fusedopt.state.offload import memory, ring

_aten = torch.ops.aten
#: Autograd and FSDP2 accumulate, `zero_grad` may zero, and scripts scale or clip by value.
_IN_PLACE = (
    _aten.add_.Tensor,
    _aten.zero_.default,
    _aten.mul_.Tensor,
    _aten.div_.Tensor,
    _aten.clamp_.default,
)


class Place(NamedTuple):
    """The memory of an offloaded gradient."""

    on_host: Tensor
    gpu: torch.device
    buffers: ring.Buffers

    @staticmethod
    def like(shard: Tensor, dtype: torch.dtype) -> Place:
        """`shard` is a parameter, or this process's part of one. The values are not yet set."""
        on_host = memory.empty(shard.shape, layout.dense_like(shard), dtype, shard.device)
        buffers = ring.ring_of(shard.device).reserve(min(on_host.nbytes, ring.WINDOW_BYTES))
        return Place(on_host, shard.device, buffers)


class OffloadedGradient(Tensor):
    """Looks like a gradient on the GPU, but has no memory there.

    The few operations that change a gradient element by element work, by bringing one piece after
    another through the ring. They run on the GPU, and so give the usual bits. Any other raises,
    where a `.grad` of None would make `clip_grad_norm_` report 0 and other optimizers do nothing.
    """

    #: The gradient itself. The host may read it only after `ring.finish_copies`.
    on_host: Tensor
    _place: Place
    #: A view keeps its original alive, by which `GradientOffload` knows that the place is in use.
    _original: OffloadedGradient | None

    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(cls, place: Place, original: OffloadedGradient | None = None) -> OffloadedGradient:
        values, gpu, _ = place
        new: OffloadedGradient = tensor_without_memory(
            cls, values.shape, values.stride(), values.dtype, gpu
        )
        new.on_host, new._place, new._original = values, place, original
        return new

    def __repr__(self) -> str:  # type: ignore[override]
        return f"OffloadedGradient({layout.describe(self)})"

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        _refuse("pickle")

    def receive(self, grad: Tensor) -> None:
        """Set the values. The current stream may free `grad` afterwards."""
        values = self._in_memory_order(grad)
        self._change(lambda piece, where: piece.copy_(values[where]), needs_values=False)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, *others = args
        if func is _aten.record_stream.default:
            return None
        if func is _aten.detach.default:
            return cls(first._place, first)
        if func in CHANGE_LISTS_OF_GRADIENTS:
            for each in first:
                if isinstance(each, cls):
                    each._change(lambda piece, _: func([piece], *others))
                else:
                    func([each], *others)
            return None
        if func not in _IN_PLACE or any(isinstance(other, cls) for other in others):
            _refuse(func)
        operands = [first._in_memory_order(x) if getattr(x, "ndim", 0) else x for x in others]

        def apply(piece: Tensor, where: slice) -> None:
            func(
                piece, *(x[where] if getattr(x, "ndim", 0) else x for x in operands), **kwargs or {}
            )

        first._change(apply)
        return first

    def _in_memory_order(self, values: Tensor) -> Tensor:
        """`values`, flat and in the order of this gradient's addresses."""
        values, strides = values.detach().to_dense().expand(self.shape), self.on_host.stride()
        if not layout.has_layout(values, strides):
            values = values.new_empty_strided(self.shape, strides).copy_(values)
        return values.as_strided((values.numel(),), (1,))

    def _change(self, change: Callable[[Tensor, slice], object], needs_values: bool = True) -> None:
        """Call `change` with each piece on the GPU, and with that piece's range of elements."""
        own_ring, rows, size = ring.ring_of(self.device), self._place.buffers.rows, self.itemsize
        for start in range(0, self.on_host.nbytes, ring.WINDOW_BYTES):
            nbytes = min(ring.WINDOW_BYTES, self.on_host.nbytes - start)
            moves, buffer = [ring.Move(self.on_host, start, nbytes, 0)], own_ring.next_buffer()
            piece = rows[buffer, :nbytes].view(self.dtype)
            work = partial(change, piece, slice(start // size, (start + nbytes) // size))
            own_ring.visit(rows, buffer, moves if needs_values else [], work, moves)


def _refuse(reader: object) -> NoReturn:
    raise RuntimeError(
        f"{reader} cannot read this gradient, which offload_grads has moved to the host. Only "
        "fusedopt's optimizers can. In place of clip_grad_norm_, give the optimizer max_grad_norm, "
        "and read its grad_norm. To measure each gradient, give it track_norms=True. If you are "
        "moving the model, call zero_grad() first"
    )


def is_offloaded(grad: Tensor) -> bool:
    return isinstance(local(grad), OffloadedGradient)


def in_memory(grad: Tensor) -> Tensor:
    """The tensor that has the values of a `.grad`. For most gradients, that is `grad` itself."""
    if not isinstance(shard := local(grad), OffloadedGradient):
        return grad
    return shard.on_host if shard is grad else with_shard(grad, shard.on_host)
