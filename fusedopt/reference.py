"""The same optimizers, run in plain PyTorch. Every other back end gives their bits."""

from __future__ import annotations

from typing import Any

from fusedopt.optim import adam, adan, apex, lamb, lars
from fusedopt.optimizer import FusedOptimizer

__all__ = ["LARS", "Adam", "AdamW", "Adan", "FusedAdam", "Lamb"]


class _Reference(FusedOptimizer):
    def __init__(self, params: Any, defaults: Any, *, backend: str = "auto", **common: Any) -> None:
        if backend not in ("auto", "reference"):
            raise ValueError(f"backend must be 'reference' in fusedopt.reference, not {backend!r}")
        super().__init__(params, defaults, backend="reference", **common)


class Adam(adam.Adam, _Reference):
    """`fusedopt.Adam` in plain PyTorch."""


class AdamW(adam.AdamW, _Reference):
    """`fusedopt.AdamW` in plain PyTorch."""


class Adan(adan.Adan, _Reference):
    """`fusedopt.Adan` in plain PyTorch."""


class FusedAdam(apex.FusedAdam, _Reference):
    """`fusedopt.FusedAdam` in plain PyTorch."""


class Lamb(lamb.Lamb, _Reference):
    """`fusedopt.Lamb` in plain PyTorch."""


class LARS(lars.LARS, _Reference):
    """`fusedopt.LARS` in plain PyTorch."""
