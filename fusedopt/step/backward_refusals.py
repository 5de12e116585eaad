"""Refuses to take gradients during the backward pass if they are not final by then."""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusedopt._torch import has_scaled
from fusedopt.distributed.dtensors import is_dtensor
from fusedopt.distributed.flattening import has_several_ranks
from fusedopt.plan.options import OptionTable
from fusedopt.state.types import Group, parameter_names

_OVERRIDE = "call {}(gradients_are_final=True)"


def _callers_of(kind: type, *methods: str) -> weakref.WeakSet[Any]:
    """A set to which each instance of `kind` adds itself when it calls one of these methods."""
    callers = weakref.WeakSet[Any]()

    def noticed(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                callers.add(self)
            return method(self, *args, **kwargs)

        return call

    for name in methods:
        setattr(kind, name, noticed(getattr(kind, name)))
    return callers


# Neither contacts the optimizer before the backward pass. The constructor reveals a subclass with a
# `scale` of its own, and `scale` reveals a scaler that was unpickled, or made before this import.
_SCALERS = _callers_of(torch.amp.GradScaler, "__init__", "scale")
_DDP_WRAPPERS = _callers_of(torch.nn.parallel.DistributedDataParallel, "__init__")


def refuse_scalers_and_ddp(groups: Sequence[Group]) -> None:
    """Call this when the first gradient has arrived, since a loss may be scaled in the block."""
    refuse_ddp(groups, "step_in_backward")
    if _any_alive(has_scaled, _SCALERS):
        remedy = f"If it serves another model, {_OVERRIDE.format('step_in_backward')}"
        raise needs_all_gradients("a GradScaler", remedy)


def refuse_ddp(groups: Sequence[Group], method: str) -> None:
    def wraps_own(wrapper: Any) -> bool:
        own = {id(param) for group in groups for param in group["params"]}
        return hasattr(wrapper, "reducer") and not own.isdisjoint(map(id, wrapper.parameters()))

    # Even on a single rank, DDP puts back the gradients that were freed.
    if _any_alive(wraps_own, _DDP_WRAPPERS):
        raise RuntimeError(f"{method} cannot go with DistributedDataParallel. Use FSDP2")


def _any_alive(test: Callable[[Any], bool], objects: weakref.WeakSet[Any]) -> bool:
    if not any(map(test, objects)):
        return False
    # What was found may be garbage from an earlier run in this process.
    gc.collect()
    return any(map(test, objects))


def refuse_what_needs_all_gradients(options: OptionTable) -> None:
    if options.clips_jointly:
        raise needs_all_gradients("max_grad_norm", "Set it to None; FusedLAMB sets it by default")
    if options.settings.skip_spikes:
        raise needs_all_gradients("skip_spikes", "Switch it off")
    if options.joins_tensors:
        remedy = "Take an ordinary step, and free the gradients' memory with offload_grads"
        raise needs_all_gradients("a rule that joins all tensors, as Prodigy does", remedy)
    if options.reads_grad_norm:
        raise needs_all_gradients("a rule that reads x.grad_norm", "Take an ordinary step")


def needs_all_gradients(cause: str, remedy: str) -> RuntimeError:
    return RuntimeError(
        f"step_in_backward cannot go with {cause}, which needs all gradients before the first "
        f"parameter is stepped. {remedy}. The safeguard that works inside backward is "
        "max_tensor_grad_norm, which clips each gradient on its own"
    )


def refuse_replicas(groups: Sequence[Group], method: str) -> None:
    """Refuse plain tensors on several ranks, where DDP or ZeRO may yet average their gradients.

    Nothing on a parameter shows whether they will.
    """
    if has_several_ranks():
        params = (param for group in groups for param in group["params"])
        plain = (i for i, p in enumerate(params) if p.requires_grad and not is_dtensor(p))
        if (param_index := next(plain, None)) is not None:
            raise RuntimeError(
                f"{parameter_names(groups)[param_index]} is no DTensor, and under "
                f"DistributedDataParallel or ZeRO, {method} would take its gradient before the "
                "ranks have averaged it. Use FSDP2. If it needs no averaging, "
                + _OVERRIDE.format(method)
            )
