"""Every optimizer of `fusedopt`, run in plain PyTorch. The other back ends give the same bits."""

from typing import TYPE_CHECKING, Any

from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.catalogue import CLASSES


class _Reference(FusedOptimizer):
    def __init__(self, params: Any, defaults: Any, *, backend: str = "auto", **common: Any) -> None:
        if backend not in ("auto", "reference"):
            raise ValueError(f"backend must be 'reference' in fusedopt.reference, not {backend!r}")
        super().__init__(params, defaults, backend="reference", **common)


if TYPE_CHECKING:
    # Editors cannot see the classes that the loop makes. These have the same names and arguments.
    from fusedopt.catalogue import *  # noqa: F403
else:
    __all__ = list(CLASSES)
    for _name, _fused in CLASSES.items():
        _help = f"`fusedopt.{_name}` in plain PyTorch, always on the reference back end."
        _members = {"__module__": __name__, "__doc__": f"{_help}\n\n{_fused.__doc__}"}
        globals()[_name] = type(_name, (_fused, _Reference), _members)
