"""Replaces each of torch's CUDA kernels by its CPU kernel, queued on the current stream.

Allocation, views, copies between devices, `item`, pinning and `record_stream` remain torch's own
CUDA code. This file uses private interfaces of torch, so requirements-gpusim.txt pins one release.
"""

import functools
import itertools
import warnings

import torch
from torch import Tensor

from tests.support.gpusim import runtime

_CPU = torch.device("cpu")
_COMPOSITE = torch.DispatchKey.CompositeExplicitAutograd
_CPU_AUTOCAST = torch.DispatchKeySet(torch.DispatchKey.AutocastCPU)

#: These launch no kernel, so torch's own code can run. So can that of every view.
_LEFT_TO_TORCH = {
    *("empty", "empty_strided", "_efficientzerotensor", "resize_", "set_", "_reshape_alias"),
    *("is_set_to", "is_pinned", "_pin_memory", "record_stream", "_local_scalar_dense"),
}
#: These reach CUDA kernels, although the dispatcher lists none for them.
_UNLISTED = ["convolution", "convolution_backward"]
#: These may be given CPU tensors of indices.
_INDEXING = {"index", "_index_put_impl_"}
_NEEDS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}

_library = torch.library.Library("aten", "IMPL")
_seeds_in_captures = itertools.count()


def install():
    torch.backends.cudnn.enabled = False
    for kind in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{kind}_sdp")(False)
    # NVML would count the machine's real GPUs. On this result torch asks the runtime instead.
    torch.cuda._device_count_nvml = lambda: -1
    # Queued work is always late here, so a pause adds nothing.
    torch.cuda._sleep = lambda cycles: None
    kernels = {"copy_": _copy}
    for full_name in (*registered_for_cuda("aten"), *_UNLISTED):
        name, _, overload = full_name.partition(".")
        returns = torch._C._get_schema(f"aten::{name}", overload).returns
        is_view = any(each.alias_info and not each.alias_info.is_write for each in returns)
        if name not in _LEFT_TO_TORCH and not is_view:
            kernels.setdefault(full_name, functools.partial(_dispatch, name, overload or "default"))
    replace_kernels(_library, kernels)


def replace_kernels(library, kernels):
    """They stay in place for as long as `library` lives."""
    with warnings.catch_warnings():
        # torch warns of each kernel that is replaced.
        warnings.simplefilter("ignore")
        for name, kernel in kernels.items():
            library.impl(name, kernel, "CUDA", allow_override=True)


def registered_for_cuda(namespace):
    """The names of the operations that have a CUDA kernel, such as "add.Tensor"."""
    listed = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    return [name.partition("::")[2] for name in listed if name.startswith(f"{namespace}::")]


def map_tensors(function, value):
    """Like torch's `tree_map_only`, which would double the time of a small operation."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return [map_tensors(function, item) for item in value]
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value


def tensors_in(value):
    found = []
    map_tensors(found.append, value)
    return found


def host_alias(tensor):
    """A CPU tensor on the memory of a CUDA tensor.

    Like the pointer that a kernel gets, it keeps nothing alive. So memory that is freed too early
    is used again, and gives wrong results.
    """
    storage = tensor.untyped_storage()
    if storage.nbytes() == 0:
        if tensor.numel():
            raise RuntimeError("CUDA error: an illegal memory access, to a tensor with no storage")
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_CPU)
    address = runtime.reachable(storage.data_ptr())
    storage = torch._C._construct_storage_from_data_pointer(address, _CPU, storage.nbytes())
    alias = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def current_stream(device):
    """The device's index and the stream's handle, as runtime.py takes them."""
    return device.index, torch._C._cuda_getCurrentRawStream(device.index)


def _queue(device, function, *args):
    def job():
        # In any other mode, torch would refuse to write an alias that was made in inference mode.
        with torch.inference_mode():
            function(*args)

    runtime.enqueue(job, *current_stream(device))


def _copy(target, source, non_blocking=False):
    """Within one device a copy may need a kernel. Every other copy is torch's own code."""
    with torch._C.DisableTorchFunction():
        if not isinstance(source, Tensor):
            return target.fill_(source)
        if target.device != source.device or source._is_zerotensor():
            torch.ops.aten.copy_.default._op_dk(_COMPOSITE, target, source, non_blocking)
            return target
        aliases = host_alias(target), host_alias(source).expand(target.shape)
        if torch._debug_has_internal_overlap(aliases[0]) == 1:
            # This raises torch's error before it writes.
            Tensor.copy_(*aliases)
        _queue(target.device, Tensor.copy_, *aliases)
        return target


def _dispatch(name, overload, /, *args, **kwargs):
    op = getattr(getattr(torch.ops.aten, name), overload)
    # The caller's modes have seen the CUDA operation, and must not see the CPU's too.
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_CPU_AUTOCAST):
        if name.startswith("_foreach") and op.has_kernel_for_dispatch_key(_COMPOSITE):
            # This loops over the tensors, which may be on several devices.
            return op._op_dk(_COMPOSITE, *args, **kwargs)
        return _Call(name, op, args, kwargs).queue()


class _Call:
    """One call of an operation on CUDA tensors."""

    def __init__(self, name, op, args, kwargs):
        self._name, self._op, self._args, self._kwargs = name, op, args, kwargs
        given = [
            (argument, args[i] if i < len(args) else kwargs.get(argument.name))
            for i, argument in enumerate(op._schema.arguments)
        ]
        self._written = [v for a, v in given if a.alias_info and a.alias_info.is_write]
        self._outs = [value for argument, value in given if argument.is_out]
        self._tensors = tensors_in([args, kwargs])
        self._written_ids = set(map(id, tensors_in(self._written)))
        self._device = self._only_device()
        # Python receives a wrapped number as a plain one, which only another overload accepts.
        has_number = any(
            isinstance(v, int | float | complex) and "Tensor" in str(a.type) for a, v in given
        )
        self._on_cpu = op.overloadpacket if has_number else op
        if torch.Tag.nondeterministic_seeded in op.tags:
            self._on_cpu = _seeded(self._on_cpu, kwargs.get("generator"), self._device)

    def _only_device(self):
        """As on a GPU, the only CPU tensors that may take part are scalars and indices."""
        devices = {
            tensor.device
            for tensor in self._tensors
            if tensor.is_cuda
            or id(tensor) in self._written_ids
            or (tensor.ndim and self._name not in _INDEXING)
        }
        if len(devices) > 1:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {self._op} found "
                f"{' and '.join(sorted(map(str, devices)))}"
            )
        index = (devices.pop() if devices else self._kwargs["device"]).index
        return torch.device("cuda", torch.cuda.current_device() if index is None else index)

    def queue(self):
        """Queue the work, and return the operation's result, whose values are yet to come."""
        returns = self._op._schema.returns
        if self._written and not self._outs and all(each.alias_info for each in returns):
            _queue(self._device, self._bound())
            return self._written[0] if returns else None
        example = self._example_result()
        if self._outs:
            for out, like in zip(tensors_in(self._outs), tensors_in(example), strict=False):
                if out.shape != like.shape:
                    out.resize_(like.shape)
            _queue(self._device, self._bound())
            return (
                (tuple(self._outs) if len(self._outs) > 1 else self._outs[0]) if returns else None
            )
        if isinstance(example, Tensor) and example.layout != torch.strided:
            self._wait()
            return self._bound()().to(self._device)
        results = map_tensors(self._empty_like, example)
        if aliases := [host_alias(result) for result in tensors_in(results)]:
            _queue(self._device, _store_results, aliases, self._bound())
        return tuple(results) if isinstance(example, tuple) else results

    def _bound(self, replace=lambda tensor, alias: alias):
        """The CPU's operation with its arguments. A CPU tensor is read now, as a launch would."""
        on_host = {
            id(tensor): replace(tensor, host_alias(tensor) if tensor.is_cuda else tensor.clone())
            for tensor in self._tensors
        }
        args, kwargs = map_tensors(lambda tensor: on_host[id(tensor)], [self._args, self._kwargs])
        kwargs |= {k: v for k, v in (("device", _CPU), ("generator", None)) if k in kwargs}
        return functools.partial(self._on_cpu, *args, **kwargs)

    def _example_result(self):
        """A result of the right shapes and dtypes, or torch's error. This writes no argument."""
        if self._shape_depends_on_values():
            self._wait()
            return self._bound(lambda tensor, alias: alias.clone())()

        # The inputs may not have been computed yet. Any floats will do for most operations, but an
        # index must be in range.
        def harmless(tensor, alias):
            is_usable = alias.is_floating_point() and id(tensor) not in self._written_ids
            return alias if is_usable else torch.zeros_like(alias)

        try:
            return self._bound(harmless)()
        except (RuntimeError, IndexError):
            # Some operations refuse a NaN or a zero, such as a divisor or a probability.
            return self._bound(lambda tensor, alias: torch.ones_like(alias))()

    def _shape_depends_on_values(self):
        if self._name == "index":
            return any(
                each.dtype in (torch.bool, torch.uint8) for each in tensors_in(self._args[1])
            )
        return not _NEEDS_VALUES.isdisjoint(self._op.tags)

    def _wait(self):
        """A GPU waits in the same places, so torch's debug mode and the counts must see this."""
        torch.cuda.current_stream(self._device).synchronize()

    def _empty_like(self, example):
        shape, strides = example.shape, example.stride()
        return torch.empty_strided(shape, strides, dtype=example.dtype, device=self._device)


def _store_results(aliases, compute):
    for alias, result in zip(aliases, tensors_in(compute()), strict=True):
        alias.copy_(result)


def _seeded(on_cpu, generator, device):
    """Makes random numbers follow the CUDA generator's seed and offset, and not the CPU's state."""
    if torch.cuda.is_current_stream_capturing():
        # torch forbids reading a generator during a capture.
        seed = next(_seeds_in_captures)
    else:
        generator = generator or torch.cuda.default_generators[device.index]
        generator.set_offset(generator.get_offset() + 4)
        seed = hash((generator.initial_seed(), generator.get_offset())) % 2**63

    def seeded(*args, **kwargs):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return on_cpu(*args, **kwargs)

    return seeded
