"""Hosts such as DeepSpeed's ZeRO hand the optimizer flat pieces in place of the model's tensors."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence

from torch import Tensor

from fusedopt.lang import Rule
from fusedopt.lang.tracer import trace
from fusedopt.runtime.types import RuledGroup

# What ZeRO 3 and FSDP1 leave on parameters that they took apart before the optimizer was built.
_MARKS = ("ds_id", "_is_flat_param", "_fsdp_flattened")


def had_shapes(params: Sequence[Tensor]) -> bool:
    return any(p.ndim > 1 or any(hasattr(p, mark) for mark in _MARKS) for p in params)


def warn_if_it_matters(groups: Sequence[RuledGroup], optimizer_name: str) -> None:
    """For an optimizer whose parameters `had_shapes`."""
    if not any(ruled.options["max_grad_norm"] or _reduces(ruled.rule) for ruled in groups):
        return
    params = (param for ruled in groups for param in ruled.group["params"])
    if all(param.ndim == 1 for param in params):
        warnings.warn(
            f"the parameters of {optimizer_name} have been flattened, as ZeRO and FSDP1 do, so its "
            "norms are those of this process's flat pieces, and not of layers or of the model; "
            "use FSDP2, or an elementwise optimizer with the host's own clipping",
            stacklevel=2,
        )


@functools.cache
def _reduces(rule: Rule) -> bool:
    return any(sweep.terms for sweep in trace(rule.for_rank(2)).sweeps)
