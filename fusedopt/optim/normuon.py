"""NorMuon.

Li et al., "NorMuon: Making Muon more efficient and scalable", arXiv:2510.05491.
"""

from __future__ import annotations

from collections.abc import Generator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.keywords import AllKeywords, Rate
from fusedopt.lang import COLUMNS, ROWS, Extent, Options, Parameter, Rule, Value, axis, sqrt, total
from fusedopt.lang.extents import TENSOR
from fusedopt.optim import newton_schulz
from fusedopt.optim.muon import Muon, MuonRule
from fusedopt.optim.terms import moving_average
from fusedopt.schema import checks
from fusedopt.state.types import Group

_EPS = 1e-10


@dataclass(frozen=True)
class NormuonRule(MuonRule):
    """Muon that evens out its neurons' updates, and keeps the norm of each matrix's update."""

    #: Whether the neurons are the columns of a matrix, and not its rows.
    transposed: bool = False

    def for_rank(self, rank: int) -> Rule:
        rule = super().for_rank(rank)
        # A convolution's neurons are always on its first axis.
        is_convolution = isinstance(rule, NormuonRule) and rank != 2 and not rule.stacked
        return replace(rule, transposed=False) if is_convolution else rule  # type: ignore[call-arg]

    @property
    def line_state(self) -> Mapping[str, Extent]:
        return {"second_momentum_buffer": self._neurons}

    @property
    def _neurons(self) -> Extent:
        if self.stacked:
            return COLUMNS if self.transposed else ROWS
        return axis(int(self.transposed))

    @property
    def _across_neurons(self) -> Extent:
        """A value of each neuron that is summed over this gives one number for each matrix."""
        return (ROWS if self.transposed else COLUMNS) if self.stacked else TENSOR

    def norm_of_each_matrix(self, value: Value) -> Generator[Any, Any, Value]:
        if not self.stacked:
            return (yield from super().norm_of_each_matrix(value))
        # A rule with rows and columns cannot also reduce over `axis(0)`.
        squares = yield total(value * value, self._neurons)
        return sqrt((yield total(squares, self._across_neurons)))

    def final_direction(self, x: Parameter, o: Options) -> Generator[Any, Any, Value]:
        def gain() -> Value:
            return 1 / (sqrt(x.second_momentum_buffer) + _EPS)

        squares = yield total(x.transformed * x.transformed, self._neurons)
        mean_square = squares / x.length(self._neurons)
        x.second_momentum_buffer = moving_average(
            x.second_momentum_buffer, mean_square, o.neuron_beta
        )
        # Both norms follow from the neurons' sums, with no further pass over the elements.
        before, after = yield (
            total(squares, self._across_neurons),
            total(squares * gain() * gain(), self._across_neurons),
        )
        return x.transformed * gain() * (sqrt(before) / (sqrt(after) + _EPS))


_MUONS = Muon._schema


def _rule_of(group: Group) -> Rule:
    if isinstance(rule := _MUONS.own_rule(group), MuonRule):
        return NormuonRule(**asdict(rule), transposed=bool(group.get("transposed")))
    return rule


class NorMuon(Muon):
    """Muon that divides each neuron's update by its root mean square over the recent steps.

    It then restores the norm of the whole matrix's update. That costs one number for each neuron,
    which is a row, or a column in a group with `"transposed": True`. The formula is that of
    pytorch-optimizer, and all other arguments are those of `fusedopt.Muon`.

    Args:
        lr: the learning rate, of AdamW's groups too.
        beta2: the decay rate of the moving average of each neuron's mean square.

    Examples:
        >>> groups = fusedopt.muon_groups(model, weight_decay=0.1)
        >>> optimizer = fusedopt.NorMuon(
        ...     groups, lr=0.02, ns_coefficients="polar_express", cautious_decay=True
        ... )
    """

    _schema = replace(
        _MUONS,
        rule=_rule_of,
        options={**_MUONS.options, "beta2": checks.or_tensor(checks.fraction)},
        # The rules read AdamW's second beta under the name `beta2`.
        derive=lambda group: {"neuron_beta": group["beta2"], **(_MUONS.derive(group) or {})},
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: newton_schulz.Coefficients = newton_schulz.USUAL,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        beta2: float = 0.95,
        use_muon: bool | None = True,
        flatten: bool = False,
        ns_gram: bool = False,
        adamw_betas: tuple[Rate, Rate] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        cautious_decay: bool = False,
        **common: Unpack[AllKeywords],
    ) -> None:
        defaults = dict(
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
            beta2=beta2,
            use_muon=use_muon,
            flatten=flatten,
            ns_gram=ns_gram,
            adamw_betas=adamw_betas,
            adamw_eps=adamw_eps,
            **checks.in_use(cautious_decay=cautious_decay),
        )
        # Muon's constructor would leave out `beta2`.
        super(Muon, self).__init__(params, defaults, **common)
