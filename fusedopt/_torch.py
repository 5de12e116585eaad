"""Every private interface of torch that fusedopt uses. Check this file for each new torch release.

Each comment ends with the releases in whose source that interface was checked.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

# Like `torch.compiler.disable`, but imports Dynamo only on the first call. 2.6, 2.11, 2.13, 2.14.
from torch._compile import _disable_dynamo as disable_dynamo  # noqa: F401

#: The attributes in which a DTensor keeps its shard, and its mesh, placements and whole shape.
#: The public `to_local()` goes through autograd, and is far slower. 2.6, 2.11, 2.13, 2.14.
SHARD_ATTRIBUTE, SPEC_ATTRIBUTE = "_local_tensor", "_spec"

#: FSDP1 sets one of these on each parameter that it flattens. 2.6, 2.11, 2.13, 2.14.
FLATTENED_ATTRIBUTES = ("_is_flat_param", "_fsdp_flattened")


def local(tensor: Tensor) -> Tensor:
    """This process's shard of a DTensor. Any other tensor is returned as it is."""
    shard = getattr(tensor, SHARD_ATTRIBUTE, tensor)
    # The result of a collective is wrapped until someone waits for it. 2.6, 2.11, 2.13, 2.14.
    return shard.trigger_wait() if hasattr(shard, "trigger_wait") else shard


def with_shard(like: Any, shard: Tensor) -> Tensor:
    """A DTensor that is placed as `like` is, and holds `shard` on the device where `shard` is.

    The public `from_local` moves a shard to the mesh's device. 2.6, 2.11, 2.13.
    """
    whole: Tensor = type(like)(shard, getattr(like, SPEC_ATTRIBUTE), requires_grad=False)
    return whole


def split_factor(placement: Any) -> int | None:
    """How many pieces a `_StridedShard` interleaves, or None for any other placement.

    FSDP2 uses that placement on an axis that tensor parallelism also cuts. 2.6, 2.11, 2.13, 2.14.
    """
    return getattr(placement, "split_factor", None)


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether this is autograd's constant zero, which has no memory. 2.6, 2.11, 2.13, 2.14."""
    return tensor._is_zerotensor()


def version(tensor: Tensor) -> int:
    """A counter that every in-place change of `tensor` advances. 2.6, 2.11, 2.13, 2.14."""
    return tensor._version


def raw_stream(device_index: int) -> int:
    """The handle of the current CUDA stream.

    Building a public `Stream` object takes longer than a launch. 2.6, 2.11, 2.13, 2.14.
    """
    return torch._C._cuda_getCurrentRawStream(device_index)


def active_tracer() -> str | None:
    """The name of the tracer or fake mode that is active now, or None. 2.6, 2.11, 2.13."""
    if torch._C._are_functorch_transforms_active():
        return "a transform of torch.func"
    if torch._C._get_tracing_state():
        return "torch.jit.trace"
    if torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack():
        keys = torch._C._TorchDispatchModeKey
        if torch._ops._get_dispatch_mode_pre_dispatch(keys.PROXY):
            return "make_fx"
        names = {keys.PROXY: "make_fx", keys.FAKE: "FakeTensorMode"}
        for key, name in {**names, keys.FUNCTIONAL: "FunctionalTensorMode"}.items():
            if torch._C._get_dispatch_mode(key):
                return name
    return None


def run_load_pre_hooks(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Run the user's hooks as torch's `load_state_dict` does.

    The next function does the same for the hooks that follow loading. 2.6, 2.11, 2.13.
    """
    for hook in optimizer._optimizer_load_state_dict_pre_hooks.values():
        saved = saved if (replaced := hook(optimizer, saved)) is None else replaced
    return saved


def run_load_post_hooks(optimizer: torch.optim.Optimizer) -> None:
    for hook in optimizer._optimizer_load_state_dict_post_hooks.values():
        hook(optimizer)


@functools.cache
def cpu_multiplies_bf16() -> bool:
    """Whether oneDNN multiplies bf16 matrices on this CPU, and not a slow loop. 2.6 to 2.13."""
    has_onednn = torch.backends.mkldnn.is_available()
    return bool(has_onednn and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def after_backward(callback: Callable[[], None]) -> None:
    """From a hook, have `callback` run when the backward pass ends. 2.6 to 2.13."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def has_scaled(scaler: Any) -> bool:
    """Whether this `GradScaler` has scaled a loss yet. 2.13."""
    return bool(scaler.is_enabled()) and scaler._scale is not None


class ScalerAwareOptimizer(torch.optim.Optimizer):
    """Tells `GradScaler` whether to leave unscaling and skipping to the step.

    If so, the scaler sets `grad_scale` and `found_inf` around the step. 2.6, 2.11, 2.13, 2.14.
    """

    #: What a subclass or a script has assigned to `_step_supports_amp_scaling`.
    _assigned_protocol: bool | None = None

    def _unscales_in_step(self) -> bool:
        raise NotImplementedError

    def _forget_scaler(self) -> None:
        """Remove the attributes that a scaler has set.

        The scaler removes them only after a step that returns. After an exception, it would
        multiply the next step's scale by the `grad_scale` that was left behind.
        """
        if "found_inf" in vars(self):
            vars(self).pop("grad_scale", None)
            del vars(self)["found_inf"]

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # `GradScaler.step` reads this property before it sets anything. So any attributes that are
        # present now were left by an interrupted step.
        if sys._getframe(1).f_code is torch.amp.GradScaler.step.__code__:
            self._forget_scaler()
        assigned = self._assigned_protocol
        return self._unscales_in_step() if assigned is None else assigned

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, supports: bool) -> None:
        self._assigned_protocol = supports

    @contextlib.contextmanager
    def _scaled_by(self, scaler: Any) -> Iterator[None]:
        """Set `grad_scale` and `found_inf` for a scaler that passed itself to `step`. 2.13."""
        if scaler is None or not scaler.is_enabled():
            yield
            return
        record, scale = scaler._per_optimizer_states[id(self)], scaler._get_scale_async()
        is_scaled = record["stage"].name == "READY"
        if is_scaled:
            scaler._check_inf_per_device(self)
        flags = record["found_inf_per_device"].values()
        try:
            self.found_inf = sum(flag.to(scale.device, non_blocking=True) for flag in flags)
            self.grad_scale = scale if is_scaled else None
            yield
        finally:
            self._forget_scaler()
