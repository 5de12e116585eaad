"""The same optimizers, run in plain PyTorch. Every other back end gives their bits."""

from __future__ import annotations

from typing import Any

from fusedopt.optim import (
    adabelief,
    adabound,
    adadelta,
    adafactor,
    adagrad,
    adam,
    adamax,
    adamp,
    adan,
    apex,
    custom,
    lamb,
    lars,
    madgrad,
    nadam,
    novograd,
    onebit,
    radam,
    schedule_free,
    sgd,
    sm3,
    sophia,
    yogi,
)
from fusedopt.optimizer import FusedOptimizer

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
    "FusedSGD",
    "Lamb",
    "NAdam",
    "NovoGrad",
    "OnebitAdam",
    "RAdam",
    "RuleOptimizer",
    "SGDScheduleFree",
    "SophiaG",
    "Yogi",
]


class _Reference(FusedOptimizer):
    def __init__(self, params: Any, defaults: Any, *, backend: str = "auto", **common: Any) -> None:
        if backend not in ("auto", "reference"):
            raise ValueError(f"backend must be 'reference' in fusedopt.reference, not {backend!r}")
        super().__init__(params, defaults, backend="reference", **common)


class AdaBelief(adabelief.AdaBelief, _Reference):
    """`fusedopt.AdaBelief` in plain PyTorch."""


class AdaBound(adabound.AdaBound, _Reference):
    """`fusedopt.AdaBound` in plain PyTorch."""


class Adadelta(adadelta.Adadelta, _Reference):
    """`fusedopt.Adadelta` in plain PyTorch."""


class Adafactor(adafactor.Adafactor, _Reference):
    """`fusedopt.Adafactor` in plain PyTorch."""


class Adagrad(adagrad.Adagrad, _Reference):
    """`fusedopt.Adagrad` in plain PyTorch."""


class Adam(adam.Adam, _Reference):
    """`fusedopt.Adam` in plain PyTorch."""


class AdamW(adam.AdamW, _Reference):
    """`fusedopt.AdamW` in plain PyTorch."""


class Adamax(adamax.Adamax, _Reference):
    """`fusedopt.Adamax` in plain PyTorch."""


class AdamP(adamp.AdamP, _Reference):
    """`fusedopt.AdamP` in plain PyTorch."""


class SGDP(adamp.SGDP, _Reference):
    """`fusedopt.SGDP` in plain PyTorch."""


class Adan(adan.Adan, _Reference):
    """`fusedopt.Adan` in plain PyTorch."""


class FusedAdagrad(apex.FusedAdagrad, _Reference):
    """`fusedopt.FusedAdagrad` in plain PyTorch."""


class FusedAdam(apex.FusedAdam, _Reference):
    """`fusedopt.FusedAdam` in plain PyTorch."""


class FusedLAMB(apex.FusedLAMB, _Reference):
    """`fusedopt.FusedLAMB` in plain PyTorch."""


class FusedMixedPrecisionLamb(apex.FusedMixedPrecisionLamb, _Reference):
    """`fusedopt.FusedMixedPrecisionLamb` in plain PyTorch."""


class FusedNovoGrad(apex.FusedNovoGrad, _Reference):
    """`fusedopt.FusedNovoGrad` in plain PyTorch."""


class FusedSGD(apex.FusedSGD, _Reference):
    """`fusedopt.FusedSGD` in plain PyTorch."""


class Lamb(lamb.Lamb, _Reference):
    """`fusedopt.Lamb` in plain PyTorch."""


class LARS(lars.LARS, _Reference):
    """`fusedopt.LARS` in plain PyTorch."""


class MADGRAD(madgrad.MADGRAD, _Reference):
    """`fusedopt.MADGRAD` in plain PyTorch."""


class NAdam(nadam.NAdam, _Reference):
    """`fusedopt.NAdam` in plain PyTorch."""


class NovoGrad(novograd.NovoGrad, _Reference):
    """`fusedopt.NovoGrad` in plain PyTorch."""


class OnebitAdam(onebit.OnebitAdam, _Reference):
    """`fusedopt.OnebitAdam` in plain PyTorch."""


class RAdam(radam.RAdam, _Reference):
    """`fusedopt.RAdam` in plain PyTorch."""


class AdamWScheduleFree(schedule_free.AdamWScheduleFree, _Reference):
    """`fusedopt.AdamWScheduleFree` in plain PyTorch."""


class SGDScheduleFree(schedule_free.SGDScheduleFree, _Reference):
    """`fusedopt.SGDScheduleFree` in plain PyTorch."""


class SGD(sgd.SGD, _Reference):
    """`fusedopt.SGD` in plain PyTorch."""


class SM3(sm3.SM3, _Reference):
    """`fusedopt.SM3` in plain PyTorch."""


class SophiaG(sophia.SophiaG, _Reference):
    """`fusedopt.SophiaG` in plain PyTorch."""


class Yogi(yogi.Yogi, _Reference):
    """`fusedopt.Yogi` in plain PyTorch."""


class RuleOptimizer(custom.RuleOptimizer, _Reference):
    """`fusedopt.RuleOptimizer` in plain PyTorch."""
