"""Warns when ZeRO or FSDP1 gives an optimizer flat buffers in place of the model's tensors."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

from torch import Tensor

from fusedopt._torch import FLATTENED_ATTRIBUTES

# ZeRO 3 and FSDP1 leave these on parameters that they took apart before the optimizer was built.
_ATTRIBUTES = ("ds_id", *FLATTENED_ATTRIBUTES)


def had_shapes(params: Iterable[Tensor]) -> bool:
    """Whether the model has a tensor that is no vector, or had one before it was flattened."""
    return any(p.ndim > 1 or any(hasattr(p, name) for name in _ATTRIBUTES) for p in params)


def warn_if_flat(params: Iterable[Tensor], optimizer_name: str) -> None:
    """Warn if all parameters are now vectors.

    Call this for an optimizer that computes norms, and whose original parameters `had_shapes`.
    """
    if all(param.ndim == 1 for param in params):
        warnings.warn(
            f"the parameters of {optimizer_name} have been flattened, as ZeRO and FSDP1 do, so its "
            "norms are those of this process's flat pieces, and not of layers or of the model; "
            "use FSDP2, or an elementwise optimizer with the framework's own clipping",
            stacklevel=2,
        )
