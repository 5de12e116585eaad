"""How a Trainer's optimizer must store and save its state."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.compat.bitsandbytes import GlobalOptimManager
from fusedopt.compat.bitsandbytes.base import BitsandbytesOptimizer


def adapt_storage(trainer: Any, optimizer: FusedOptimizer) -> None:
    """Call this as soon as the optimizer is built, since the Trainer may then load a checkpoint."""
    if trainer.is_fsdp_enabled:
        optimizer.register_state_dict_post_hook(_save_no_names)
    if optimizer.state_dtype != "8bit":
        return
    for name in (type(callback).__name__ for callback in trainer.callback_handler.callbacks):
        if name.lower().startswith("relora"):
            # It looks for torch's keys and bitsandbytes', and silently skips a state with neither.
            warnings.warn(f"the state stays in fp32, so that {name} can prune it", stacklevel=1)
            optimizer.state_dtype = torch.float32
    if isinstance(optimizer, BitsandbytesOptimizer):
        # The Trainer asks the same of bitsandbytes.
        manager = GlobalOptimManager.get_instance()
        for module in trainer.model.modules():
            if isinstance(module, torch.nn.Embedding):
                manager.register_module_override(module, "weight", {"optim_bits": 32})


def _save_no_names(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """FSDP's checkpoints are keyed by name already.

    Its loader looks in the file for every key of `state_dict()`, and older files lack this one.
    """
    for group in saved["param_groups"]:
        group.pop("param_names", None)
