"""What `.grad` holds while the gradient is in the host's memory."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedopt._torch import NO_TORCH_FUNCTION, local, tensor_without_memory, with_shard
from fusedopt.state import layout
from fusedopt.state.offload import memory, ring

_aten = torch.ops.aten
#: Autograd and FSDP2 accumulate with the first, `zero_grad` may call the last, and scripts scale
#: gradients with the others.
_IN_PLACE = (_aten.add_.Tensor, _aten.mul_.Tensor, _aten.div_.Tensor, _aten.zero_.default)
#: These take a list of gradients. A GradScaler calls the first.
_ON_LISTS = (_aten._amp_foreach_non_finite_check_and_unscale_.default, _aten._foreach_zero_.default)


class OffloadedGradient(Tensor):
    """Looks like a gradient on the GPU, but has no memory there.

    The few operations that change a gradient element by element work, by bringing one piece after
    another through the ring. They run on the GPU, and so give the usual bits. Any other raises,
    where a `.grad` of None would make `clip_grad_norm_` report 0 and other optimizers do nothing.
    """

    #: The gradient itself. The host may read it only after `ring.finish_copies`.
    on_host: Tensor
    _buffers: ring.Buffers

    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(cls, like: Tensor, dtype: torch.dtype) -> OffloadedGradient:
        """`like` is a parameter, or this process's shard of one. The values are not yet set."""
        strides = layout.dense_like(like)
        own: OffloadedGradient = tensor_without_memory(cls, like.shape, strides, dtype, like.device)
        own.on_host = memory.empty(like.shape, strides, dtype, like.device)
        own._buffers = ring.ring_of(like.device).reserve(min(own.on_host.nbytes, ring.WINDOW_BYTES))
        return own

    def __repr__(self) -> str:  # type: ignore[override]
        return f"OffloadedGradient({layout.describe(self)})"

    def receive(self, grad: Tensor) -> None:
        """Set the values. The current stream may free `grad` afterwards."""
        values = self._in_memory_order(grad)
        self._change(lambda piece, where: piece.copy_(values[where]), needs_values=False)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, *others = args
        if func is _aten.record_stream.default:
            return None
        if func in _ON_LISTS:
            for each in first:
                if isinstance(each, cls):
                    each._change(lambda piece, _: func([piece], *others))
                else:
                    func([each], *others)
            return None
        if func not in _IN_PLACE or any(isinstance(other, cls) for other in others):
            raise RuntimeError(
                f"{func} cannot read this gradient, which offload_grads has moved to the host. "
                "Only fusedopt's optimizers can. To clip, pass max_grad_norm, and read grad_norm"
            )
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
        own, rows, size = ring.ring_of(self.device), self._buffers.rows, self.dtype.itemsize
        for start in range(0, self.on_host.nbytes, ring.WINDOW_BYTES):
            move = ring.Move(
                self.on_host, start, min(ring.WINDOW_BYTES, self.on_host.nbytes - start), 0
            )
            buffer = own.next_buffer()
            piece = rows[buffer, : move.size].view(self.dtype)
            where = slice(start // size, (start + move.size) // size)
            own.visit(rows, buffer, [move] * needs_values, partial(change, piece, where), [move])


def is_offloaded(grad: Tensor) -> bool:
    return isinstance(local(grad), OffloadedGradient)


def in_memory(grad: Tensor) -> Tensor:
    """The tensor that has the values of a `.grad`. For most gradients, that is `grad` itself."""
    if not isinstance(shard := local(grad), OffloadedGradient):
        return grad
    return shard.on_host if shard is grad else with_shard(grad, shard.on_host)
