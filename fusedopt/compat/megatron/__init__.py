"""Megatron-LM's mixed-precision optimizer wrappers and loss scalers, from 2020 to v2.6."""

from fusedopt.compat.megatron.fp16 import FP16_Optimizer
from fusedopt.compat.megatron.optimizers import (
    Float16OptimizerWithFloat16Params,
    FP16OptimizerWithFP16Params,
    FP32Optimizer,
)
from fusedopt.compat.megatron.scalers import (
    ConstantGradScaler,
    DynamicGradScaler,
    DynamicLossScaler,
    LossScaler,
)

__all__ = [
    "ConstantGradScaler",
    "DynamicGradScaler",
    "DynamicLossScaler",
    "FP16OptimizerWithFP16Params",
    "FP16_Optimizer",
    "FP32Optimizer",
    "Float16OptimizerWithFloat16Params",
    "LossScaler",
]
