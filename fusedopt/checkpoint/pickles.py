"""Opens pickled optimizers that today's fusedopt did not write.

Those are the pickles of earlier releases, and those of a library whose class fusedopt has replaced.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch

from fusedopt.schema import Schema
from fusedopt.schema.lineage import is_ours

#: The key under which a pickle has `StepHistory.numbers`.
HISTORY = "step_history"


def is_foreign(pickled: dict[str, Any]) -> bool:
    """Under `python -m fusedopt run`, another library's pickle may name fusedopt's class."""
    return "backend" not in pickled


def upgraded(pickled: dict[str, Any], schema: Schema) -> dict[str, Any]:
    """A pickle of any release, as this release would have written it."""
    pickled = {
        "skip_spikes": None,
        "track_norms": False,
        "offload_state": False,
        HISTORY: None,
    } | pickled
    if history := pickled.pop("_step_history", None):
        pickled[HISTORY] = history.numbers
    # A group could once set an option that its class does not offer, and must keep its effect.
    for name, fixed in schema.unoffered(pickled["defaults"]).items():
        if any(group.get(name, fixed) != fixed for group in pickled["param_groups"]):
            pickled["defaults"][name] = fixed
    return pickled


def rebuild_from_foreign_pickle(optimizer: torch.optim.Optimizer, pickled: dict[str, Any]) -> None:
    """Construct `optimizer`, which is still empty, and load the pickled state as a checkpoint."""
    original = torch.optim.Optimizer.__new__(torch.optim.Optimizer)
    original.__setstate__(pickled)
    # A user's subclass may have a constructor that takes other arguments.
    ours = next(filter(is_ours, type(optimizer).__mro__))
    construct = ours.__init__  # type: ignore[misc]
    accepted = {*inspect.signature(construct).parameters, "maximize", "fused", "capturable"}
    groups = [{"params": group["params"], "lr": group["lr"]} for group in original.param_groups]
    construct(optimizer, groups, **{k: v for k, v in original.defaults.items() if k in accepted})
    optimizer.load_state_dict(original.state_dict())
