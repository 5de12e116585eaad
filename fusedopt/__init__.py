"""Fused optimizers for PyTorch, bit for bit with their references in `fusedopt.reference`."""

import typing

from fusedopt import catalogue, reference as reference
from fusedopt.base.optimizer import FusedOptimizer as FusedOptimizer
from fusedopt.catalogue import *  # noqa: F403
from fusedopt.compat import accelerate as _accelerate
from fusedopt.compat.apex import (
    clip_grad_norm_ as clip_grad_norm_,
    multi_tensor_applier as multi_tensor_applier,
    multi_tensor_l2norm as multi_tensor_l2norm,
    multi_tensor_scale as multi_tensor_scale,
)
from fusedopt.compat.redirects.takeover import patch as patch
from fusedopt.factory import (
    create as create,
    muon_groups as muon_groups,
    weight_decay_groups as weight_decay_groups,
)
from fusedopt.lang import Rule as Rule

__version__ = "0.2.0"

# This cannot wait for a constructor, because a spawned process may only unpickle its optimizer.
_accelerate.extend()

# A type checker cannot evaluate this list, and would hide the optimizers if it saw it.
if not typing.TYPE_CHECKING:
    __all__ = ["FusedOptimizer", "Rule", "create", "reference", "weight_decay_groups"]
    __all__ += ["clip_grad_norm_", "multi_tensor_applier", "multi_tensor_l2norm"]
    __all__ += ["multi_tensor_scale", "muon_groups", "patch"]
    __all__.extend(catalogue.CLASSES)
