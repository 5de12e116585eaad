"""A moving average of the weights, as a rule that wraps any other and shares its last pass."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from fusedopt.lang.extents import ELEMENTS
from fusedopt.lang.functions import minimum, where
from fusedopt.lang.rule import Options, Parameter, Rule, Sweeps
from fusedopt.lang.tracer import trace

#: The key of the average in a parameter's state.
AVERAGE = "ema_param"


class AverageAlone(Rule):
    """Moves the average of a parameter that has had no gradient, and so no step."""

    counts_steps = False
    state = starts_as_param = (AVERAGE,)

    def update(self, x: Parameter, o: Options) -> None:
        warming = minimum((1 + x.step) / (10 + x.step), o.ema_decay)
        ema_gain = 1 - where(o.ema_warmup, warming, o.ema_decay)
        x.ema_param += ema_gain * (x.param - x.ema_param)


def _of_the_rule(name: str) -> Any:
    return property(operator.attrgetter(f"rule.{name}"))


@dataclass(frozen=True)
class Averaged(Rule):
    """`rule`, with the same bits, and an average of the weights that it leaves."""

    rule: Rule

    name = _of_the_rule("name")
    counts_steps = _of_the_rule("counts_steps")
    line_state = _of_the_rule("line_state")
    scalars = _of_the_rule("scalars")
    shared_scalars = _of_the_rule("shared_scalars")
    needs_fp32 = _of_the_rule("needs_fp32")
    holds = _of_the_rule("holds")
    clip = _of_the_rule("clip")
    grad_factor = _of_the_rule("grad_factor")
    transforms = _of_the_rule("transforms")
    transform = _of_the_rule("transform")
    transform_bytes = _of_the_rule("transform_bytes")
    batch_axes = _of_the_rule("batch_axes")
    unwrapped = _of_the_rule("unwrapped")

    @property
    def state(self) -> tuple[str, ...]:
        # The average comes last, because a state's rounding noise depends on its position.
        return (*self.rule.state, AVERAGE)

    @property
    def starts_as_param(self) -> tuple[str, ...]:
        return (*self.rule.starts_as_param, AVERAGE)

    @property
    def variant_name(self) -> str:
        return f"{self.rule.variant_name}_with_average"

    def for_rank(self, rank: int) -> Rule:
        return Averaged(self.rule.for_rank(rank))

    def variants(self, ranks: Iterable[int] = range(6)) -> list[Rule]:
        """These include the variants with no average, since it can be switched on in mid-run."""
        own = self.rule.variants(ranks)
        return [*map(Averaged, own), *own]

    def update(self, x: Parameter, o: Options) -> Sweeps:
        sweeps, answer = self.rule.update(x, o), None
        for number in itertools.count():
            try:
                asked = None if sweeps is None else sweeps.send(answer)
            except StopIteration:
                asked = None
            if number == _last_write(self.rule):
                AverageAlone().update(x, o)
            if asked is None:
                return
            answer = yield asked


@functools.cache
def _last_write(rule: Rule) -> int:
    """The number of the last sweep that assigns `x.param`, or 0 if none does."""
    program = trace(rule)
    # Bit 0 of a stage's masks stands for the parameter.
    last = [program.stages[sweep.stages[-1]] for sweep in program.sweeps]
    return max((i for i, s in enumerate(last) if s.extent == ELEMENTS and s.writes & 1), default=0)
