"""apex's multi-tensor helpers, and `install`, which redirects its imports."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fusedopt.catalogue import OPTIMIZERS
from fusedopt.compat.redirects import redirect
from fusedopt.distributed import dtensors
from fusedopt.optim.apex import amp_c
from fusedopt.optim.apex.amp_c import (
    multi_tensor_adam as multi_tensor_adam,
    multi_tensor_adam_capturable as multi_tensor_adam_capturable,
    multi_tensor_adam_capturable_master as multi_tensor_adam_capturable_master,
    multi_tensor_axpby as multi_tensor_axpby,
    multi_tensor_l2norm as multi_tensor_l2norm,
    multi_tensor_lamb as multi_tensor_lamb,
    multi_tensor_scale as multi_tensor_scale,
    multi_tensor_sgd as multi_tensor_sgd,
    multi_tensor_unscale_l2norm as multi_tensor_unscale_l2norm,
)
from fusedopt.schema import checks
from fusedopt.state.offload.gradient import is_offloaded
from fusedopt.step import in_backward, tensor_lists

#: The modules of `apex.optimizers`, and the class that each defines.
_CLASS_MODULES = {
    "fused_adagrad": "FusedAdagrad",
    "fused_adam": "FusedAdam",
    "fused_lamb": "FusedLAMB",
    "fused_mixed_precision_lamb": "FusedMixedPrecisionLamb",
    "fused_novograd": "FusedNovoGrad",
    "fused_sgd": "FusedSGD",
}


class MultiTensorApply:
    """apex's `MultiTensorApply`, which calls a `multi_tensor_*` function with a chunk size.

    `fusedopt.multi_tensor_applier` is an instance, so you rarely need to build one.

    Args:
        chunk_size: is passed on as each function's first argument. fusedopt's functions ignore it.

    Examples:
        >>> flag = torch.zeros(1, dtype=torch.int32)
        >>> norm, _ = fusedopt.multi_tensor_applier(
        ...     fusedopt.multi_tensor_l2norm, flag, [[torch.ones(4)]], False
        ... )
    """

    available = True

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def __call__(
        self, op: Callable[..., Any], noop_flag_buffer: Tensor, tensor_lists: Any, *args: Any
    ) -> Any:
        """Return `op(chunk_size, noop_flag_buffer, tensor_lists, *args)`.

        Args:
            op: a function such as `multi_tensor_scale`.
            noop_flag_buffer: an int32 tensor of one element, through which `op` reports an overflow
                or learns of one.
            tensor_lists: one list of tensors for each operand of `op`.
            args: the remaining arguments of `op`.
        """
        return op(self.chunk_size, noop_flag_buffer, tensor_lists, *args)


multi_tensor_applier = MultiTensorApply(65536)


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float | Tensor,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    *,
    backend: str = "auto",
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, which scales gradients in place to a total norm, fused.

    Passing `max_grad_norm` to one of fusedopt's optimizers is faster still, because the gradients
    are then not rewritten. Norms other than 2, float64 gradients, DTensors and gradients on several
    devices are handed to torch's function.

    Args:
        parameters: the tensor or tensors whose `.grad` is clipped. Any without one are skipped.
        max_norm: the largest total norm to allow. `math.inf` only measures, and writes nothing even
            if the norm is not finite. As in torch, 0 sets the gradients to zero.
        norm_type: the order of the norm, such as 2 or `math.inf`.
        error_if_nonfinite: raise a RuntimeError if the norm is infinite or NaN. This check waits
            for the GPU.
        backend: "auto", "cuda", "triton", "cpu" or "reference". A named one runs or raises.

    Returns:
        The total norm before clipping, as a 0-d tensor.

    Examples:
        >>> norm = fusedopt.clip_grad_norm_(model.parameters(), max_norm=1.0)
    """
    if max_norm is None:
        raise TypeError("max_norm must be a number; to measure without clipping, pass math.inf")
    checks.or_tensor(checks.limit)("max_norm", max_norm)
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    in_backward.refuse_late_clipping(params)
    grads = list({id(p): p.grad for p in params if p.grad is not None}.values())
    plain = len({grad.device for grad in grads}) == 1 and not any(map(dtensors.is_dtensor, grads))
    plain = plain and not any(map(is_offloaded, grads))
    measures_only = not isinstance(max_norm, Tensor) and max_norm == math.inf
    if float(norm_type) != 2 or not plain or any(g.dtype.to_real() == torch.float64 for g in grads):
        if measures_only:
            return torch.nn.utils.get_total_norm(grads, norm_type, error_if_nonfinite)
        return torch.nn.utils.clip_grad_norm_(
            params, float(max_norm), norm_type, error_if_nonfinite
        )
    norm = tensor_lists.statistics(grads, backend=backend).norm
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError("the total norm of the gradients is non-finite, so it cannot be clipped")
    if not measures_only:
        tensor_lists.scale(grads, grads, (max_norm / (norm.double() + 1e-6)).clamp(max=1), backend)
    return norm


def install() -> None:
    """Make imports of apex's optimizers, applier, `clip_grad_norm_` and `amp_C` give fusedopt's.

    Call this before those imports, and write them as `from apex.optimizers import ...`. Without the
    real apex, `import apex` still fails, on purpose: libraries take its success to mean that its
    layer norms and amp are there too. If the real apex is installed, only its optimizer classes are
    replaced.

    Examples:
        >>> import fusedopt.compat.apex
        >>> fusedopt.compat.apex.install()
        >>> from apex.optimizers import FusedAdam
    """
    classes = {module: {name: OPTIMIZERS[name]} for module, name in _CLASS_MODULES.items()}
    if redirect.has_submodule("apex", "optimizers"):
        redirect.replace_on_import("apex.optimizers", classes)
        return
    applier = {"MultiTensorApply": MultiTensorApply}
    redirect.provide_package("apex.optimizers", classes)
    redirect.provide_package(
        "apex.contrib.clip_grad", {"clip_grad": {"clip_grad_norm_": clip_grad_norm_}}
    )
    redirect.provide_package(
        "apex.multi_tensor_apply",
        {"multi_tensor_apply": applier},
        multi_tensor_applier=multi_tensor_applier,
    )
    functions = {name: f for name, f in vars(amp_c).items() if name.startswith("multi_tensor_")}
    redirect.provide_package("amp_C", {}, **functions)
