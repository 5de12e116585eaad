"""The first rule of docs/writing-a-rule.md, to time a rule that is not built in."""

from __future__ import annotations

from typing import Any

import fusedopt
from fusedopt.lang import maximum, mean, powi, sqrt, where


class CautiousAdamW(fusedopt.Rule):
    state = ("exp_avg", "exp_avg_sq")

    def update(self, x: Any, o: Any) -> Any:
        def agrees() -> Any:
            return where(x.exp_avg * x.grad > 0, 1, 0)

        x.exp_avg = o.beta1 * x.exp_avg + (1 - o.beta1) * x.grad
        x.exp_avg_sq = o.beta2 * x.exp_avg_sq + (1 - o.beta2) * x.grad * x.grad
        share = yield mean(agrees())

        m = x.exp_avg / (1 - powi(o.beta1, x.step))
        v = x.exp_avg_sq / (1 - powi(o.beta2, x.step))
        direction = agrees() / maximum(share, 1e-3) * m / (sqrt(v) + o.eps)
        x.param -= o.lr * (direction + o.weight_decay * x.param)
