"""Fused optimizers for PyTorch, bit for bit with their references in `fusedopt.reference`."""

from fusedopt import reference
from fusedopt.compat.apex import (
    clip_grad_norm_,
    multi_tensor_applier,
    multi_tensor_l2norm,
    multi_tensor_scale,
)
from fusedopt.factory import create, weight_decay_groups
from fusedopt.lang import Rule
from fusedopt.optim.adabelief import AdaBelief
from fusedopt.optim.adabound import AdaBound
from fusedopt.optim.adadelta import Adadelta
from fusedopt.optim.adafactor import Adafactor
from fusedopt.optim.adagrad import Adagrad
from fusedopt.optim.adam import Adam, AdamW
from fusedopt.optim.adamax import Adamax
from fusedopt.optim.adamp import SGDP, AdamP
from fusedopt.optim.adan import Adan
from fusedopt.optim.apex import (
    FusedAdagrad,
    FusedAdam,
    FusedLAMB,
    FusedMixedPrecisionLamb,
    FusedNovoGrad,
    FusedSGD,
)
from fusedopt.optim.custom import RuleOptimizer
from fusedopt.optim.lamb import Lamb
from fusedopt.optim.lars import LARS
from fusedopt.optim.madgrad import MADGRAD
from fusedopt.optim.nadam import NAdam
from fusedopt.optim.novograd import NovoGrad
from fusedopt.optim.onebit import OnebitAdam
from fusedopt.optim.radam import RAdam
from fusedopt.optim.schedule_free import AdamWScheduleFree, SGDScheduleFree
from fusedopt.optim.sgd import SGD
from fusedopt.optim.sm3 import SM3
from fusedopt.optim.sophia import SophiaG
from fusedopt.optim.yogi import Yogi
from fusedopt.optimizer import FusedOptimizer

__version__ = "0.1.0"

__all__ = [
    "LARS",
    "MADGRAD",
    "SGD",
    "SGDP",
    "SM3",
    "AdaBelief",
    "AdaBound",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamP",
    "AdamW",
    "AdamWScheduleFree",
    "Adamax",
    "Adan",
    "FusedAdagrad",
    "FusedAdam",
    "FusedLAMB",
    "FusedMixedPrecisionLamb",
    "FusedNovoGrad",
    "FusedOptimizer",
    "FusedSGD",
    "Lamb",
    "NAdam",
    "NovoGrad",
    "OnebitAdam",
    "RAdam",
    "Rule",
    "RuleOptimizer",
    "SGDScheduleFree",
    "SophiaG",
    "Yogi",
    "clip_grad_norm_",
    "create",
    "multi_tensor_applier",
    "multi_tensor_l2norm",
    "multi_tensor_scale",
    "reference",
    "weight_decay_groups",
]
