"""Connects an optimizer that has just been built with its Trainer."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.compat.bitsandbytes import GlobalOptimManager
from fusedopt.compat.bitsandbytes.base import BitsandbytesOptimizer
from fusedopt.compat.transformers import groups
from fusedopt.compat.transformers.callbacks import EvaluationWeights, SkippedSteps
from fusedopt.compat.transformers.clipping import ClipInStep


def connect(trainer: Any, optimizer: FusedOptimizer, may_clip: bool) -> None:
    """`may_clip` says whether the optimizer's step may take over the Trainer's clipping."""
    if trainer.is_fsdp_enabled:
        optimizer.register_state_dict_post_hook(groups.save_no_names)
    if optimizer.state_dtype == "8bit":
        _widen_what_needs_it(trainer, optimizer)
    clipping = ClipInStep(trainer, optimizer, may_clip)
    for callback in (EvaluationWeights(trainer), SkippedSteps(optimizer), clipping):
        trainer.pop_callback(type(callback))
        trainer.add_callback(callback)


def _widen_what_needs_it(trainer: Any, optimizer: FusedOptimizer) -> None:
    for name in (type(callback).__name__ for callback in trainer.callback_handler.callbacks):
        if "relora" in name.lower():
            # It would find neither torch's keys nor bitsandbytes' in 8-bit state, and prune
            # nothing.
            warnings.warn(f"the state stays in fp32, so that {name} can prune it", stacklevel=1)
            optimizer.state_dtype = torch.float32
    if isinstance(optimizer, BitsandbytesOptimizer):
        # The Trainer asks the same of bitsandbytes.
        for module in trainer.model.modules():
            if isinstance(module, torch.nn.Embedding):
                GlobalOptimManager.get_instance().register_module_override(
                    module, "weight", {"optim_bits": 32}
                )
