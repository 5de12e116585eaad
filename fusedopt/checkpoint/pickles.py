"""Unpickles a whole optimizer of another library, after fusedopt has replaced its class.

Under `python -m fusedopt run`, the name in such a pickle resolves to fusedopt's class, while the
pickled attributes are still the other library's.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch


def rebuild_from_foreign_pickle(optimizer: torch.optim.Optimizer, pickled: dict[str, Any]) -> None:
    """Construct `optimizer`, which is still empty, and load the pickled state as a checkpoint."""
    original = torch.optim.Optimizer.__new__(torch.optim.Optimizer)
    original.__setstate__(pickled)
    # A user's subclass may have a constructor that takes other arguments.
    ours = next(kind for kind in type(optimizer).__mro__ if kind.__module__.startswith("fusedopt."))
    construct = ours.__init__  # type: ignore[misc]
    accepted = {*inspect.signature(construct).parameters, "maximize", "fused", "capturable"}
    groups = [{"params": group["params"], "lr": group["lr"]} for group in original.param_groups]
    construct(optimizer, groups, **{k: v for k, v in original.defaults.items() if k in accepted})
    optimizer.load_state_dict(original.state_dict())
