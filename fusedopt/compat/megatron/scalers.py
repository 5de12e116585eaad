"""Megatron's loss scalers.

Each keeps its scale as a Python number, and not on the GPU. That costs no extra wait, because the
wrappers read the overflow flag on the host in every step anyway.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fusedopt.schema import checks


class ConstantGradScaler:
    """Megatron v2's fixed loss scale, to pass as a wrapper's `grad_scaler`.

    Args:
        initial_scale: the factor on the loss. It must be finite and above 0.

    Examples:
        >>> from fusedopt.compat.megatron import ConstantGradScaler
        >>> scaler = ConstantGradScaler(1024)
    """

    def __init__(self, initial_scale: float) -> None:
        checks.positive("initial_scale", initial_scale)
        self.value = float(initial_scale)

    @property
    def scale(self) -> Tensor:
        """The scale, as a new float32 tensor of one element, on the current GPU if there is one."""
        device = "cuda" if torch.cuda.is_available() else "cpu"
        return torch.full((1,), self.value, dtype=torch.float32, device=device)

    @property
    def inv_scale(self) -> Tensor:
        """One over the scale, as a tensor like `scale`."""
        return self.scale.double().reciprocal().float()

    def update(self, found_inf: bool) -> None:
        """Do nothing, because this scale does not react to overflows."""

    def state_dict(self) -> dict[str, Any]:
        """Return an empty dict, because the constructor's argument is all there is to know."""
        return {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Do nothing, so the scale stays what the constructor was given."""


class DynamicGradScaler(ConstantGradScaler):
    """Megatron v2's loss scale that falls after overflows and rises after many clean steps.

    Pass it as a wrapper's `grad_scaler`. The wrapper updates it in every step.

    Args:
        initial_scale: the first factor on the loss.
        min_scale: the scale never falls below this. It must be above 0 and at most `initial_scale`.
        growth_factor: the scale rises by this factor, which must be above 1.
        backoff_factor: the scale falls by this factor, which must be between 0 and 1.
        growth_interval: the scale rises after this many steps in a row without an overflow.
        hysteresis: the number of overflows, counted since the scale last rose, at which it starts
            to fall. At 1, every overflow lowers it.

    Examples:
        >>> from fusedopt.compat.megatron import DynamicGradScaler
        >>> scaler = DynamicGradScaler(
        ...     initial_scale=2**16, min_scale=1, growth_factor=2, backoff_factor=0.5,
        ...     growth_interval=1000, hysteresis=2,
        ... )
    """

    def __init__(
        self,
        initial_scale: float,
        min_scale: float,
        growth_factor: float,
        backoff_factor: float,
        growth_interval: int,
        hysteresis: int,
    ) -> None:
        super().__init__(initial_scale)
        for name, value, holds, wanted in (
            (
                "min_scale",
                min_scale,
                0 < min_scale <= initial_scale,
                "above 0 and at most initial_scale",
            ),
            ("growth_factor", growth_factor, growth_factor > 1, "above 1"),
            ("backoff_factor", backoff_factor, 0 < backoff_factor < 1, "between 0 and 1"),
            ("growth_interval", growth_interval, growth_interval > 0, "above 0"),
            ("hysteresis", hysteresis, hysteresis > 0, "above 0"),
        ):
            if not holds:
                raise ValueError(f"{name} must be {wanted}, not {value!r}")
        self.min_scale, self.growth_factor, self.backoff_factor = (
            min_scale,
            growth_factor,
            backoff_factor,
        )
        self.growth_interval, self.hysteresis = growth_interval, hysteresis
        self._growth_tracker, self._hysteresis_tracker = 0, hysteresis

    def update(self, found_inf: bool) -> None:
        """Count one step, and lower or raise the scale if that is due.

        Args:
            found_inf: whether this step's gradients held an infinity or a NaN.
        """
        if found_inf:
            self._growth_tracker = 0
            self._hysteresis_tracker -= 1
            if self._hysteresis_tracker <= 0:
                self._set(max(self.value * self.backoff_factor, self.min_scale))
        else:
            self._growth_tracker += 1
            if self._growth_tracker == self.growth_interval:
                self._growth_tracker, self._hysteresis_tracker = 0, self.hysteresis
                self._set(self.value * self.growth_factor)

    def state_dict(self) -> dict[str, Any]:
        """Return the scale and the counts of clean steps and overflows, under Megatron's keys."""
        return {
            "scale": self.scale,
            "growth_tracker": self._growth_tracker,
            "hysteresis_tracker": self._hysteresis_tracker,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the scale and the counts. The constructor's other arguments stay as they are."""
        saved = [state_dict[key] for key in ("scale", "growth_tracker", "hysteresis_tracker")]
        self.value, self._growth_tracker, self._hysteresis_tracker = float(saved[0]), *saved[1:]

    def _set(self, value: float) -> None:
        # Round to fp32, as a checkpoint does, so that a resumed run has the same scale. An infinite
        # scale is not taken, because backing off could never make it finite again.
        rounded = torch.tensor(value, dtype=torch.float32, device="cpu")
        self.value = rounded.item() if rounded.isfinite() else self.value


class LossScaler:
    """The fixed loss scale that `FP16_Optimizer` builds from its `static_loss_scale`.

    Args:
        scale: the factor on the loss. It must be finite and above 0.

    Examples:
        >>> from fusedopt.compat.megatron import LossScaler
        >>> LossScaler(128).loss_scale
        128
    """

    def __init__(self, scale: float = 1) -> None:
        checks.positive("the loss scale", scale)
        self.cur_scale = scale

    @property
    def loss_scale(self) -> float:
        """The current factor on the loss."""
        return self.cur_scale

    def update_scale(self, overflow: bool) -> None:
        """Do nothing, because this scale does not react to overflows."""


class DynamicLossScaler(LossScaler):
    """`FP16_Optimizer`'s loss scale that falls after overflows and rises after many clean steps.

    `FP16_Optimizer` builds it if `dynamic_loss_scale` is set, and takes these arguments as the dict
    `dynamic_loss_args`.

    Args:
        init_scale: the first factor on the loss. The default is far too high for fp16, so the first
            steps are skipped until the scale has fallen.
        scale_factor: the scale is multiplied by this when it rises, and divided when it falls.
        scale_window: the scale rises after this many steps in a row without an overflow.
        min_scale: the scale never falls below this.
        delayed_shift: the number of overflows, counted since the scale last rose, at which it
            starts to fall. At 1, every overflow lowers it.
        consecutive_hysteresis: restart that count after every clean step, so that only overflows in
            a row count.

    Examples:
        >>> from fusedopt.compat.megatron import DynamicLossScaler
        >>> scaler = DynamicLossScaler(init_scale=2**16)
        >>> scaler.update_scale(overflow=True)
        >>> scaler.loss_scale
        32768.0
    """

    def __init__(
        self,
        init_scale: float = 2**32,
        scale_factor: float = 2.0,
        scale_window: int = 1000,
        min_scale: float = 1,
        delayed_shift: int = 1,
        consecutive_hysteresis: bool = False,
    ) -> None:
        super().__init__(init_scale)
        given = dict(
            scale_factor=scale_factor,
            scale_window=scale_window,
            min_scale=min_scale,
            delayed_shift=delayed_shift,
        )
        for name, value in given.items():
            checks.positive(name, value)
        self.scale_factor, self.scale_window, self.min_scale = scale_factor, scale_window, min_scale
        self.delayed_shift, self.consecutive_hysteresis = delayed_shift, consecutive_hysteresis
        self.cur_iter, self.last_overflow_iter, self.cur_hysteresis = 0, -1, delayed_shift

    def update_scale(self, overflow: bool) -> None:
        """Count one step, and lower or raise the scale if that is due.

        Args:
            overflow: whether this step's gradients held an infinity or a NaN.
        """
        if overflow:
            if self.cur_hysteresis > 1:
                self.cur_hysteresis -= 1
            else:
                self.cur_scale = max(self.cur_scale / self.scale_factor, self.min_scale)
            self.last_overflow_iter = self.cur_iter
        else:
            grows = (self.cur_iter - self.last_overflow_iter) % self.scale_window == 0
            if grows or self.consecutive_hysteresis:
                self.cur_hysteresis = self.delayed_shift
            if grows:
                self.cur_scale *= self.scale_factor
        self.cur_iter += 1
