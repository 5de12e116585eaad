"""Schedule-free SGD, AdamW and RAdam.

Defazio et al., "The Road Less Scheduled", arXiv:2405.15682. The paper has three sequences: z takes
the steps, x is the average of z, and y lies between them and is where gradients are taken. Here z
is state, and the parameter holds y in train mode and x in eval mode.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt._torch import forget_copies_of_weights
from fusedopt.base.keywords import AfterForeach, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.lang import SQUARES, Options, Parameter, Rule, Value, maximum, power, sqrt, where
from fusedopt.optim.terms import add_decay, bias, moving_square, rectifier, root_mean_square
from fusedopt.schema import ForeignGroup, GroupCount, Schema, Upstream, checks
from fusedopt.state.types import Change, Group, State


class SgdScheduleFreeRule(Rule):
    """Schedule-free SGD's update of z, and of y, which the parameter holds."""

    state: tuple[str, ...] = ("z",)
    starts_as_param = ("z",)
    scalars = ("weight_sum", "lr_max", "scheduled_lr")

    def direction(self, x: Parameter, o: Options) -> Value:
        """Return the direction that z steps against, before weight decay."""
        return x.grad

    def warm_up(self, x: Parameter, o: Options) -> Value:
        """Return this step's factor on the learning rate."""
        return where(x.step < o.warmup_steps, x.step / o.warmup_steps, 1)

    def update(self, x: Parameter, o: Options) -> None:
        x.scheduled_lr = lr = o.lr * self.warm_up(x, o)
        x.lr_max = maximum(x.lr_max, lr)
        weight = power(x.step, o.r) * power(x.lr_max, o.weight_lr_power)
        x.weight_sum += weight
        share = where(x.weight_sum, weight / x.weight_sum, 0)
        step_size = lr * (1 - o.beta1 * (1 - share))

        d = add_decay(self.direction(x, o), x.param, o.weight_decay)
        x.param = x.param + share * (x.z - x.param) - step_size * d
        x.z -= lr * d


class AdamwScheduleFreeRule(SgdScheduleFreeRule):
    """Schedule-free SGD on the gradient divided by its root mean square."""

    state = ("z", "exp_avg_sq")
    holds = {"exp_avg_sq": SQUARES}

    def direction(self, x: Parameter, o: Options) -> Value:
        x.exp_avg_sq = v = moving_square(x.exp_avg_sq, x.grad, o.beta2)
        return x.grad / root_mean_square(v, bias(o.beta2, x.step), o.eps)


class RadamScheduleFreeRule(AdamwScheduleFreeRule):
    """RAdam's rectification warms up. While it is undefined, the rule takes SGD's step or none."""

    def warm_up(self, x: Parameter, o: Options) -> Value:
        length, factor = rectifier(o.beta2, x.step)
        rectification = factor / sqrt(bias(o.beta2, x.step))
        return where(length > 4, rectification, where(o.silent_sgd_phase, 0, 1))

    def direction(self, x: Parameter, o: Options) -> Value:
        length, _ = rectifier(o.beta2, x.step)
        return where(length > 4, super().direction(x, o), x.grad)


class ScheduleFreeSwitchRule(Rule):
    """Moves the parameter from y to x if the group is in train mode, and back if it is not."""

    counts_steps = False
    state = starts_as_param = ("z",)

    def update(self, x: Parameter, o: Options) -> None:
        share = where(o.train_mode, 1 - 1 / o.beta1, 1 - o.beta1)
        x.param += share * (x.z - x.param)


def _adopt(saved: ForeignGroup) -> None:
    group = saved.options
    if "k" in group:
        group["step"] = group["k"]
    # schedulefree saves its sums in the group, so they are copied to each parameter. A state
    # that has a "step" was saved by fusedopt, and has its sums already.
    for state in (state for state in saved.states if "z" in state and "step" not in state):
        for key in group.keys() & SgdScheduleFreeRule.scalars:
            state.setdefault(key, group[key])


def _schema_of(
    rule: Rule, first_beta: Callable[[Group], tuple[str, Any]], **own: checks.Check
) -> Schema:
    """`first_beta` returns the name and the value of the option that places y between z and x."""
    return Schema(
        rule=rule,
        options=checks.table(
            **own,
            weight_decay=checks.non_negative,
            r=checks.finite,
            weight_lr_power=checks.non_negative,
            train_mode=checks.switch,
        ),
        derive=lambda group: {"beta1": first_beta(group)[1]},
        check=lambda group: checks.or_tensor(checks.positive)(*first_beta(group)),
        count=GroupCount("k"),
        other_rules=[ScheduleFreeSwitchRule()],
        upstream=Upstream(
            foreign_options=sorted({"warmup_steps", "silent_sgd_phase"} - own.keys()), adopt=_adopt
        ),
    )


#: The sums that schedulefree's step reads from each group.
_READ_SUMS = ("weight_sum", "lr_max")


class ScheduleFree(FusedOptimizer):
    """The base of the schedule-free optimizers, which adds their train and eval modes."""

    #: By id, every sum that a group is known to have had without the script writing it. A wrapper
    #: may copy an old one back. The values keep the objects alive, and so their ids unique.
    _known_sums: dict[int, Any] | None = None
    #: A tensor of the state after the last step or load, which shows whether it has been replaced.
    _witness: weakref.ref[Tensor] | None = None

    def train(self) -> None:
        """Move the weights back to where gradients are taken. Call this before training resumes.

        Master weights move too. In train mode, which is the initial one, this does nothing.
        `model.train()` does not call it.
        """
        self._switch(train_mode=True)

    def eval(self) -> None:
        """Move the weights to their average, which is the model to evaluate or save.

        Master weights move too; 16-bit weights that have none are rounded at every switch. In eval
        mode this does nothing, and `step()` raises. `model.eval()` does not call it.
        """
        self._switch(train_mode=False)

    def add_param_group(self, param_group: Group) -> None:
        """Add a group of parameters, which starts in the same mode as the first group.

        Args:
            param_group: a dict with "params", and any options that differ from the constructor's.
        """
        super().add_param_group(param_group)
        param_group.setdefault("train_mode", self.param_groups[0].get("train_mode", True))
        param_group.setdefault("k", 0)
        # Each zero is a new object, which tells it from a zero that the script writes later.
        sums = {key: float("0") for key in SgdScheduleFreeRule.scalars if key not in param_group}
        param_group.update(sums)
        self._note_sums([sums])

    def state_dict(self) -> dict[str, Any]:
        """Return a checkpoint, which the schedulefree package can load too."""
        # schedulefree expects the sums in the group, so the group gets those of the parameter with
        # the most steps. fusedopt's step never reads that copy.
        with self._runner.guard.lock:
            for group in self.param_groups:
                states = [s for p in group["params"] if "step" in (s := self.state.get(p, {}))]
                eldest: State = max(states, key=lambda state: float(state["step"]), default={})
                sums = {k: float(eldest[k]) for k in SgdScheduleFreeRule.scalars if k in eldest}
                group.update(sums)
                self._note_sums([sums])
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of this class or of the schedulefree package's."""
        super().load_state_dict(state_dict)
        self._note_sums(self.param_groups)
        self._note_witness()

    def _begin_step(self) -> Change:
        if not all(group["train_mode"] for group in self.param_groups):
            raise RuntimeError(
                "the optimizer is in eval mode: call optimizer.train() before a step"
            )
        self._refuse_written_sums()
        return self._note_witness

    def _note_witness(self) -> None:
        self._witness = self._new_witness()

    def _new_witness(self) -> weakref.ref[Tensor] | None:
        sums = (state.get("weight_sum") for state in self.state.values() if isinstance(state, dict))
        return next((weakref.ref(value) for value in sums if isinstance(value, Tensor)), None)

    def _note_sums(self, groups: Sequence[Group]) -> None:
        self._known_sums = self._known_sums or {}
        for value in (group.get(key) for group in groups for key in _READ_SUMS):
            self._known_sums[id(value)] = value

    def _refuse_written_sums(self) -> None:
        """Raise if the script has written a sum into a group, where only schedulefree reads it.

        The write cannot be honoured, because it may be computed from the group's outdated copy.
        """
        # Python hands out the same weak reference for as long as it is the same tensor.
        if self._known_sums is None or self._witness is not self._new_witness():
            # This is a copy, or a wrapper has restored the groups together with the state.
            self._note_sums(self.param_groups)
        for group, key in itertools.product(self.param_groups, _READ_SUMS):
            if key not in group or id(group[key]) in (self._known_sums or ()):
                continue
            own = [state[key] for p in group["params"] if key in (state := self.state.get(p, {}))]
            if group[key] != max(map(float, own), default=0):
                raise ValueError(
                    f"a group's {key!r} was set to {group[key]!r}, but each parameter keeps its "
                    f"own. Also fill optimizer.state[param][{key!r}] with that value, for each "
                    "parameter of the group"
                )
            self._note_sums([{key: group[key]}])

    def _switch(self, train_mode: bool) -> None:
        def note_mode() -> None:
            for group in groups:
                group["train_mode"] = train_mode

        with self._runner.guard.lock:
            groups = [group for group in self.param_groups if group["train_mode"] != train_mode]
            moving = {id(p) for g in groups for p in g["params"] if "z" in self.state.get(p, ())}
            if groups:
                # A runner visits only parameters that have a gradient. This rule never reads one,
                # so each weight that should move is passed as its own gradient.
                self._run_other_rule(
                    ScheduleFreeSwitchRule(),
                    lambda p: p if id(p) in moving else None,
                    finish=note_mode,
                )
                forget_copies_of_weights()


class AdamWScheduleFree(ScheduleFree):
    """Schedule-free AdamW, which averages its iterates instead of decaying its learning rate.

    It has the signature of the schedulefree package.

    Gradients are taken at other weights than the trained model, which is an average of the
    iterates. So call `eval()` before you evaluate or save the model, and `train()` before you go
    on. The optimizer starts in train mode, and refuses to step in eval mode.

    The state holds a copy of the weights, and pulls weights that you overwrite back towards it.
    Build a new optimizer for new weights.

    Args:
        lr: the learning rate, which needs no scheduler.
        betas: two numbers. The first acts as momentum, and must be above 0: gradients are taken
            this share of the way from the latest iterate to the average. The second is the decay
            rate of the moving average of the squared gradient.
        eps: is added to the root of the second moment, so that the divisor is never zero.
        weight_decay: decoupled, so this multiple of the weight is added to the normalised gradient.
        warmup_steps: the rate rises linearly to `lr` over this many steps.
        r: step t counts in the average in proportion to `t ** r`, so a value above 0 favours later
            steps.
        weight_lr_power: each step also counts in proportion to the highest rate so far, raised to
            this power. That keeps the warm-up from dominating the average.
        foreach: defaults to True, as in the authors' code, and changes nothing.

    Examples:
        >>> optimizer = fusedopt.AdamWScheduleFree(model.parameters(), lr=2.5e-3, warmup_steps=500)
        >>> optimizer.eval()  # before evaluating or saving the model
        >>> optimizer.train()  # before the next training step
    """

    _schema = _schema_of(
        AdamwScheduleFreeRule(),
        lambda group: ("betas[0]", group["betas"][0]),
        betas=checks.betas(2),
        eps=checks.non_negative,
        warmup_steps=checks.non_negative,
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 0.0025,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        **common: Unpack[AfterForeach],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            warmup_steps=warmup_steps,
            r=r,
            weight_lr_power=weight_lr_power,
        )
        super().__init__(params, defaults, foreach=foreach, **common)


class RAdamScheduleFree(ScheduleFree):
    """Schedule-free AdamW that needs no warm-up either, since RAdam rectifies its rate.

    It has the signature of the schedulefree package. As with `AdamWScheduleFree`, call `eval()`
    before you evaluate or save the model, and `train()` before you go on.

    Args:
        lr: the learning rate, which needs no scheduler.
        betas: two numbers. The first acts as momentum, and must be above 0. The second is the decay
            rate of the moving average of the squared gradient.
        eps: is added to the root of the second moment, so that the divisor is never zero.
        weight_decay: decoupled, so this multiple of the weight is added to the normalised gradient.
        r: step t counts in the average in proportion to `t ** r`.
        weight_lr_power: each step also counts in proportion to the highest rate so far, raised to
            this power.
        foreach: defaults to True, as in the authors' code, and changes nothing.
        silent_sgd_phase: leave the weights alone in the first four or five steps, while the second
            moment has too few samples. If False, those steps are plain SGD's.

    Examples:
        >>> optimizer = fusedopt.RAdamScheduleFree(model.parameters(), lr=2.5e-3)
    """

    _schema = _schema_of(
        RadamScheduleFreeRule(),
        lambda group: ("betas[0]", group["betas"][0]),
        betas=checks.betas(2),
        eps=checks.non_negative,
        silent_sgd_phase=checks.switch,
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 0.0025,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        silent_sgd_phase: bool = True,
        **common: Unpack[AfterForeach],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            r=r,
            weight_lr_power=weight_lr_power,
            silent_sgd_phase=silent_sgd_phase,
        )
        super().__init__(params, defaults, foreach=foreach, **common)


class SGDScheduleFree(ScheduleFree):
    """Schedule-free SGD, which averages its iterates instead of decaying its learning rate.

    It has the signature of the schedulefree package.

    Gradients are taken at other weights than the trained model, which is an average of the
    iterates. So call `eval()` before you evaluate or save the model, and `train()` before you go
    on. The optimizer starts in train mode, and refuses to step in eval mode.

    The state holds a copy of the weights, and pulls weights that you overwrite back towards it.
    Build a new optimizer for new weights.

    Args:
        lr: the learning rate, which needs no scheduler.
        momentum: gradients are taken this share of the way from the latest iterate to the average.
            It must be above 0 and below 1.
        weight_decay: an L2 penalty, so this multiple of the weight is added to the gradient.
        warmup_steps: the rate rises linearly to `lr` over this many steps.
        r: step t counts in the average in proportion to `t ** r`, so a value above 0 favours later
            steps.
        weight_lr_power: each step also counts in proportion to the highest rate so far, raised to
            this power. That keeps the warm-up from dominating the average.
        foreach: defaults to True, as in the authors' code, and changes nothing.

    Examples:
        >>> optimizer = fusedopt.SGDScheduleFree(model.parameters(), lr=1.0, warmup_steps=500)
        >>> optimizer.eval()  # before evaluating or saving the model
        >>> optimizer.train()  # before the next training step
    """

    _schema = _schema_of(
        SgdScheduleFreeRule(),
        lambda group: ("momentum", group["momentum"]),
        momentum=checks.fraction,
        warmup_steps=checks.non_negative,
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1.0,
        momentum: float = 0.9,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        **common: Unpack[AfterForeach],
    ) -> None:
        defaults = dict(
            lr=lr,
            momentum=momentum,
            weight_decay=weight_decay,
            warmup_steps=warmup_steps,
            r=r,
            weight_lr_power=weight_lr_power,
        )
        super().__init__(params, defaults, foreach=foreach, **common)
