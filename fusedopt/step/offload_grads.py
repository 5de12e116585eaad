"""Moves each gradient to the host as soon as the backward pass has completed it."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fusedopt import devices
from fusedopt._torch import disable_dynamo, local, with_shard
from fusedopt.distributed.dtensors import is_dtensor
from fusedopt.state.offload import memory
from fusedopt.state.offload.gradient import OffloadedGradient, Place, is_offloaded
from fusedopt.state.types import Group, parameters_in
from fusedopt.step import backward_refusals as refusals


class GradientOffload:
    """Keeps each parameter's place on the host from step to step, because pinning memory is slow.

    Only a step's first gradient needs the hook. Autograd adds the later ones to the
    `OffloadedGradient` that it finds in `.grad`.
    """

    def __init__(self) -> None:
        self._places: dict[Tensor, Place] = {}
        #: By a parameter's id, the gradient that is in its place, for as long as anyone holds it.
        self._in_use = weakref.WeakValueDictionary[int, OffloadedGradient]()

    @contextlib.contextmanager
    def hooked(self, groups: Sequence[Group], is_final: bool) -> Iterator[None]:
        """`is_final` is the user's promise that no other rank changes a gradient."""
        params = [
            p for p in dict.fromkeys(parameters_in(groups)) if p.requires_grad and local(p).is_cuda
        ]
        if params and not is_final:
            refusals.refuse_replicas(groups, "offload_grads")
            refusals.refuse_ddp(groups, "offload_grads")
        if any(devices.is_capturing(device) for device in {local(p).device for p in params}):
            raise RuntimeError("offload_grads cannot be captured in a CUDA graph")
        self._provide_places(params)
        with contextlib.ExitStack() as hooks:
            for param in params:
                hooks.callback(param.register_post_accumulate_grad_hook(self._receive).remove)
            yield

    @torch.inference_mode(False)
    def _provide_places(self, params: Sequence[Tensor]) -> None:
        self._places = {p: self._places[p] for p in params if _fits(self._places.get(p), p)}
        lacking = [param for param in params if param not in self._places]
        memory.require(sum(local(p).numel() * _grad_dtype(p).itemsize for p in lacking))
        for param in lacking:
            self._places[param] = Place.like(local(param), _grad_dtype(param))

    # Compiled autograd would otherwise trace the hook.
    @disable_dynamo
    def _receive(self, param: Tensor) -> None:
        # A sparse gradient is small, and stays where it is.
        if (grad := param.grad) is None or is_offloaded(grad) or grad.layout != torch.strided:
            return
        if grad.requires_grad:
            raise RuntimeError("offload_grads cannot go with backward(create_graph=True)")
        # A script may have kept an earlier gradient, in order to put it back later.
        if id(param) in self._in_use or self._places[param].on_host.dtype != grad.dtype:
            with torch.inference_mode(False):
                self._places[param] = Place.like(local(param), grad.dtype)
        offloaded = self._in_use[id(param)] = OffloadedGradient(self._places[param])
        offloaded.receive(local(grad))
        devices.keep_until_read(local(grad))
        param.grad = with_shard(grad, offloaded) if is_dtensor(grad) else offloaded


def _grad_dtype(param: Tensor) -> torch.dtype:
    return getattr(param, "grad_dtype", None) or param.dtype


def _fits(place: Place | None, param: Tensor) -> bool:
    shard = local(param)
    return place is not None and (place.on_host.shape, place.gpu) == (shard.shape, shard.device)
