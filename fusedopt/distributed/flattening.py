"""Notices when ZeRO or FSDP1 gives an optimizer only this process's pieces of the model."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence
from typing import NoReturn

from torch import Tensor, distributed

from fusedopt._torch import FLATTENED_ATTRIBUTES

# ZeRO 3 and FSDP1 leave these on parameters that they took apart before the optimizer was built.
_ATTRIBUTES = ("ds_id", *FLATTENED_ATTRIBUTES)
#: torch's and fairscale's wrappers, which build an optimizer for each rank's share of the tensors.
_PARTITIONERS = {"ZeroRedundancyOptimizer", "OSS"}


def has_several_ranks() -> bool:
    is_running = distributed.is_available() and distributed.is_initialized()
    return is_running and distributed.get_world_size() > 1


class Layout:
    """What the parameters were like when the optimizer got them."""

    def __init__(self) -> None:
        #: The class of the wrapper that is building this optimizer for one rank, if there is one.
        self.partitioner = _calling_partitioner() if has_several_ranks() else None
        self._had_shapes = False
        self._vectors: set[int] = set()

    def add(self, params: Iterable[Tensor]) -> None:
        for param in params:
            if param.ndim > 1 or any(hasattr(param, name) for name in _ATTRIBUTES):
                self._had_shapes = True
            else:
                self._vectors.add(id(param))

    def refuse_partition(self, optimizer: str) -> NoReturn:
        raise ValueError(
            f"{self.partitioner} gives each rank's {optimizer} only some of the parameters, so "
            "each would clip or skip on its own. Pass max_grad_norm=None, leave skipping off, "
            "and call clip_grad_norm_ on the whole model; or use FSDP2"
        )

    def refuse_partial_model(self, optimizer: str) -> NoReturn:
        raise ValueError(
            f"{self.partitioner} gives each rank's {optimizer} only some of the parameters, but a "
            "sum over all tensors needs them all, and so does ema_decay. Use DDP alone, or FSDP2"
        )

    def refuse_flat_pieces(self, optimizer: str, groups: Sequence[dict[str, list[Tensor]]]) -> None:
        """Raise if new vectors have taken the place of tensors that had shapes."""
        if not self._had_shapes or any(p.ndim != 1 for group in groups for p in group["params"]):
            return
        if any(id(p) not in self._vectors for group in groups for p in group["params"]):
            raise ValueError(
                f"the parameters of {optimizer} have been flattened, as ZeRO and FSDP1 do, so it "
                "would measure or average this process's flat pieces, and not the model. Use "
                "FSDP2, or an elementwise optimizer with the framework's own clipping and skipping"
            )


def _calling_partitioner() -> str | None:
    """Such a wrapper leaves no mark on the parameters or the optimizer, so this reads the stack."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",):
            names = (base.__name__ for base in type(frame.f_locals.get("self")).__mro__)
            if found := _PARTITIONERS.intersection(names):
                return found.pop()
    return None
