"""Stands in for NCCL. A collective finishes the current stream, then runs gloo on its memory."""

import torch
import wrapt
from torch import distributed

from tests.support.gpusim import operations, runtime

_library = torch.library.Library("c10d", "IMPL")


def install():
    distributed.Backend.default_device_backend_map["cuda"] = "gloo"
    wrapt.wrap_function_wrapper(distributed.distributed_c10d, "_new_process_group_helper", _on_gloo)
    names = operations.registered_for_cuda("c10d")
    kernels = {name: _collective(getattr(torch.ops.c10d, name).default) for name in names}
    operations.replace_kernels(_library, kernels)


def _on_gloo(new_group, instance, args, kwargs):
    size, rank, ranks, backend, *others = args
    # With no back end named, torch would serve only CUDA, and the aliases are CPU tensors.
    backend = distributed.Backend(backend.replace("nccl", "gloo").replace("undefined", "gloo"))
    return new_group(size, rank, ranks, backend, *others, **kwargs)


def _collective(op):
    def kernel(*args, **kwargs):
        tensors = operations.tensors_in(args)
        aliases = {id(tensor): operations.host_alias(tensor) for tensor in tensors}
        runtime.finish(*operations.current_stream(tensors[0].device))
        result = op(*operations.map_tensors(lambda tensor: aliases[id(tensor)], args), **kwargs)
        # A collective returns its work, after any tensors that it has written.
        *outputs, work = result if isinstance(result, tuple) else [result]
        distributed.Work.unbox(work).wait()
        originals = {id(aliases[id(tensor)]): tensor for tensor in tensors}
        outputs = operations.map_tensors(lambda alias: originals[id(alias)], outputs)
        return (*outputs, work) if outputs else work

    return kernel
