"""Every private interface of torch that fusedopt uses. Check this file for each new torch release.

Each comment ends with the releases in whose source that interface was checked.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
import wrapt
from torch import Tensor

# Like `torch.compiler.disable`, but imports Dynamo only on the first call. 2.6, 2.11, 2.13, 2.14.
from torch._compile import _disable_dynamo as disable_dynamo  # noqa: F401
from torch.autograd import profiler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

#: The attributes in which a DTensor keeps its shard, and its mesh, placements and whole shape.
#: The public `to_local()` goes through autograd, and is far slower. 2.6, 2.11, 2.13, 2.14.
SHARD_ATTRIBUTE, SPEC_ATTRIBUTE = "_local_tensor", "_spec"

#: The operations with which a GradScaler and `zero_grad` change gradients in place. 2.13, 2.14.
CHANGE_LISTS_OF_GRADIENTS = (
    torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default,
    torch.ops.aten._foreach_zero_.default,
)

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


#: As a subclass's `__torch_function__`, this leaves every call to its `__torch_dispatch__`.
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def tensor_without_memory(
    kind: type[Tensor], shape: Any, strides: Any, dtype: torch.dtype, device: torch.device
) -> Any:
    """An instance of a subclass that implements `__torch_dispatch__`. 2.13, 2.14."""
    return Tensor._make_wrapper_subclass(kind, shape, strides, dtype=dtype, device=device)


def split_factor(placement: Any) -> int | None:
    """How many pieces a `_StridedShard` interleaves, or None for any other placement.

    FSDP2 uses that placement on an axis that tensor parallelism also cuts. 2.6, 2.11, 2.13, 2.14.
    """
    return getattr(placement, "split_factor", None)


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether this is autograd's constant zero, which has no memory. 2.6, 2.11, 2.13, 2.14."""
    return tensor._is_zerotensor()


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """On a GPU, one launch serves many tensors if each list has one dtype. 2.13, 2.14."""
    torch._foreach_copy_(targets, sources)


def add_to_each(tensors: list[Tensor], amount: Tensor | int) -> None:
    """On a GPU, one launch serves many tensors that are like `amount`. 2.13, 2.14."""
    # Given a single tensor, torch might take it for a number, and wait for its value.
    amounts: Any = [amount] * len(tensors) if isinstance(amount, Tensor) else amount
    torch._foreach_add_(tensors, amounts)


def dense_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    """The tensors that hold a sparse gradient, even before it is coalesced. 2.6 to 2.14."""
    return (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,)


def version(tensor: Tensor) -> int:
    """A counter that every in-place change of `tensor` advances. 2.6, 2.11, 2.13, 2.14."""
    return tensor._version


def has_own_storage(tensor: Tensor) -> bool:
    """Whether `tensor` fills its storage, and no other tensor is a view of it. 2.6 to 2.14."""
    storage = tensor.untyped_storage()
    # The variable `storage` is the second user.
    return storage.nbytes() == tensor.nbytes and torch._C._storage_Use_Count(storage._cdata) == 2


def raw_stream(device_index: int) -> int:
    """The handle of the current CUDA stream.

    Building a public `Stream` object takes longer than a launch. 2.6, 2.11, 2.13, 2.14.
    """
    return torch._C._cuda_getCurrentRawStream(device_index)


def refuse_tracing() -> None:
    if tracer := _active_tracer():
        raise RuntimeError(
            f"fusedopt cannot run under {tracer}: its kernels write real memory, out of torch's "
            "sight. Take the step outside"
        )


def _active_tracer() -> str | None:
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


def observed_only_if_needed(func: Callable[..., Any]) -> Callable[..., Any]:
    """torch's wrapper of `step`, which is bypassed while there is no hook and no profiler.

    That wrapper's `record_function` alone takes as long as a small model's step. 2.6, 2.13.
    """
    observed = torch.optim.Optimizer.profile_hook_step(func)

    @functools.wraps(func)
    def wrapper(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        is_observed = (
            profiler._is_profiler_enabled
            or self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
        )
        return (observed if is_observed else func)(self, *args, **kwargs)

    return wrapper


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


def before_planning_load(prepare: Callable[[Any], None]) -> None:
    """Call `prepare(planner)` before a sharded load looks for its keys. 2.11, 2.13, 2.14."""

    def plan(original: Any, planner: Any, args: Any, kwargs: Any) -> Any:
        if planner.flatten_state_dict:
            prepare(planner)
        return original(*args, **kwargs)

    _wrap_in_checkpoint("default_planner", "DefaultLoadPlanner.create_local_plan", plan)


def before_gathering_state(convert: Callable[[Any], Any]) -> None:
    """Pass a state dict through `convert` before torch makes a full one of it. 2.11, 2.13, 2.14."""

    def gather(original: Any, _: None, args: Any, kwargs: Any) -> Any:
        saved, options = args
        return original(convert(saved) if options.full_state_dict else saved, options)

    _wrap_in_checkpoint("state_dict", "_maybe_full_or_cpu_state_dict", gather)


def before_spreading_state(convert: Callable[[Any], Any]) -> None:
    """Before torch spreads a full state dict over the ranks, pass it through `convert`.

    Each rank's own state dict, whose keys torch matches with it, passes through too. 2.13, 2.14.
    """

    def flatten(original: Any, _: None, args: Any, kwargs: Any) -> Any:
        return original(*map(convert, args))

    _wrap_in_checkpoint("state_dict", "_flatten_state_dict", flatten)


def _wrap_in_checkpoint(module: str, name: str, wrapper: Callable[..., Any]) -> None:
    """This waits until the script imports torch.distributed.checkpoint, which takes a second."""
    wrapt.register_post_import_hook(
        lambda imported: wrapt.wrap_function_wrapper(imported, name, wrapper),
        f"torch.distributed.checkpoint.{module}",
    )


@functools.cache
def cpu_multiplies_bf16() -> bool:
    """Whether oneDNN multiplies bf16 matrices on this CPU, and not a slow loop. 2.6 to 2.13."""
    has_onednn = torch.backends.mkldnn.is_available()
    return bool(has_onednn and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether `torch.compile(module)` made this, or `module.compile()` has run. 2.6 to 2.14."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def after_backward(callback: Callable[[], None]) -> None:
    """From a hook, have `callback` run when the backward pass ends. 2.6 to 2.13."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def came_from_backward(error: BaseException) -> bool:
    """Whether `error` has cut a backward pass short. 2.6 to 2.14."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_name == "_engine_run_backward" for frame, _ in frames)


def has_scaled(scaler: Any) -> bool:
    """Whether this `GradScaler` has scaled a loss yet. 2.13."""
    # A disabled scaler has no such attribute.
    return getattr(scaler, "_scale", None) is not None and bool(scaler.is_enabled())


class ScalerAwareOptimizer(torch.optim.Optimizer):
    """Tells `GradScaler` whether to leave unscaling and skipping to the step.

    If so, the scaler sets `grad_scale` and `found_inf` around the step. 2.6, 2.11, 2.13, 2.14.
    """

    #: What a subclass or a script has assigned to `_step_supports_amp_scaling`.
    _assigned_protocol: bool | None = None

    def _unscales_in_step(self) -> bool:
        raise NotImplementedError

    def _note_scalers_verdict(self, found_inf: Tensor) -> None:
        """Called before a scaler skips the step itself, or takes it with unscaled gradients."""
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
        assigned, caller = self._assigned_protocol, sys._getframe(1)
        supports = self._unscales_in_step() if assigned is None else assigned
        if caller.f_code is torch.amp.GradScaler.step.__code__:
            # `GradScaler.step` reads this property before it sets anything. So any attributes that
            # are present now were left by an interrupted step.
            self._forget_scaler()
            # This is also the only call that the optimizer gets in a step that the scaler skips.
            if not supports and caller.f_locals["optimizer"] is self:
                self._ask_scaler(caller.f_locals["self"])
        return supports

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, supports: bool) -> None:
        self._assigned_protocol = supports

    def _ask_scaler(self, scaler: Any) -> None:
        """Unscale the gradients, as the scaler is about to, and learn what it has found."""
        record = scaler._per_optimizer_states[id(self)]
        if record["stage"].name == "READY":
            scaler.unscale_(self)
        if flags := list(record["found_inf_per_device"].values()):
            self._note_scalers_verdict(sum((f.to(flags[0].device) for f in flags[1:]), flags[0]))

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


def forget_copies_of_weights() -> None:
    """Call this after changing the weights between two forward passes.

    FSDP2 keeps the root module's gathered weights until a backward pass, and autocast keeps its
    casts until its block ends. Either would go on computing with the old weights. 2.11, 2.13.
    """
    torch.clear_autocast_cache()
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        from torch.distributed._composable_state import _module_state_mapping

        for module in list(_module_state_mapping):
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
