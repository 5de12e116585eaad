"""The `torch.optim.Optimizer` protocol, once for every rule."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Never

from fusedopt._torch import ScalerAwareOptimizer, disable_dynamo, local, observed_only_if_needed
from fusedopt.base import averages
from fusedopt.base.attributes import ArrivedState, EmaDecay, SharedKeyword
from fusedopt.base.checkpoints import Checkpoints
from fusedopt.base.groups import NOT_DIFFERENTIABLE, Groups
from fusedopt.base.reports import Reports
from fusedopt.base.shared_help import with_shared_keywords
from fusedopt.checkpoint import pickles
from fusedopt.lang import Rule
from fusedopt.plan.options import NO_CLIPPING, OptionTable
from fusedopt.schema import Schema, checks
from fusedopt.schema.lineage import is_ours
from fusedopt.state import plain
from fusedopt.state.spec import full_precision, state_value
from fusedopt.state.types import (
    ATTRIBUTE_SETTINGS,
    STORAGE_SETTINGS,
    Change,
    Gradients,
    Group,
    MasterWeights,
    Settings,
    StateDtype,
    parameters_in,
)
from fusedopt.step import signals
from fusedopt.step.counts import GroupCounts
from fusedopt.step.guard import Guard
from fusedopt.step.history import StepHistory
from fusedopt.step.in_backward import InBackward
from fusedopt.step.offload_grads import GradientOffload
from fusedopt.step.runner import Runner

_settings_of = operator.attrgetter(*ATTRIBUTE_SETTINGS)
_UNSCALED = {"grad_scale": 1}
_check_scale = checks.or_tensor(checks.positive)

#: Each is called with every new optimizer. That is how `python -m fusedopt run` reports them.
construction_observers: list[Callable[[FusedOptimizer], None]] = []


class FusedOptimizer(Reports, ScalerAwareOptimizer):
    """The base class of every optimizer here: a `torch.optim.Optimizer` whose step is fused.

    Args:
        defaults: a subclass passes the default of each of its groups' options.
    """

    _schema: Schema

    max_grad_norm = SharedKeyword()
    max_tensor_grad_norm = SharedKeyword()
    maximize = SharedKeyword()
    rounding_seed = SharedKeyword()
    ema_decay = EmaDecay()
    ema_warmup = SharedKeyword()
    state = ArrivedState()

    #: What `using_gradients` was given.
    _gradients: Gradients | None = None
    _gradient_scale: float | Tensor | None = None

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if cls.__doc__ and is_ours(cls):
            cls.__doc__ = with_shared_keywords(cls.__doc__)

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        *,
        backend: str = "auto",
        master_weights: MasterWeights = True,
        state_dtype: StateDtype = torch.float32,
        stochastic_rounding: bool | None = None,
        rounding_seed: int = 0,
        max_grad_norm: float | None = None,
        max_tensor_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        skip_spikes: float | None = None,
        track_norms: bool = False,
        offload_state: bool = False,
        ema_decay: float | Tensor | None = None,
        ema_warmup: bool = False,
        capturable: bool = False,
        maximize: bool = False,
        fused: bool | None = None,
        foreach: bool | None = None,
        differentiable: bool = False,
        **unknown: Never,
    ) -> None:
        if unknown:
            checks.refuse_keyword(next(iter(unknown)), type(self))
        if differentiable:
            raise ValueError(NOT_DIFFERENTIABLE)
        for name, value in (("fused", fused), ("foreach", foreach)):
            checks.switch(name, False if value is None else value)
        self.backend = backend
        self.master_weights = master_weights
        self.state_dtype = checks.named_dtype(state_dtype)
        self.stochastic_rounding = stochastic_rounding
        self.skip_nonfinite = skip_nonfinite
        self.skip_spikes = skip_spikes
        self.track_norms = track_norms
        self.offload_state = offload_state
        self.capturable = False if capturable is None else capturable
        self.fused = fused
        checks.settings(self._settings())
        checks.warn_of_idle_rounding(self._settings())
        defaults = dict(
            defaults, max_grad_norm=max_grad_norm, maximize=maximize, rounding_seed=rounding_seed
        )
        defaults |= checks.in_use(
            max_tensor_grad_norm=max_tensor_grad_norm, ema_decay=ema_decay, ema_warmup=ema_warmup
        )
        self._schema.check_new(defaults)
        checks.first_rate(defaults)
        self._start(StepHistory())
        with self._groups.constructing(self):
            super().__init__(params, defaults)
        for observe in construction_observers:
            observe(self)

    def _start(self, history: StepHistory) -> None:
        """Create the parts that do the work. No checkpoint or pickle holds any of them."""
        counts = GroupCounts(self._schema.count) if self._schema.count else None
        self._history, self._runner = history, Runner.of(self._schema, Guard(), history, counts)
        self._other_runners: dict[Rule, Runner] = {}
        self._backward, self._gradient_offload = InBackward(self._runner), GradientOffload()
        self._groups, self._checkpoints = Groups(), Checkpoints(type(self))

    def __repr__(self) -> str:
        used = " and ".join(sorted(self.backends_used))
        backend = f"{used}, in the last step" if used else f"{self.backend}, and no step so far"
        storage = ", ".join(f"{name}={getattr(self, name)!r}" for name in STORAGE_SETTINGS)
        title, groups = super().__repr__().split("(", 1)
        return f"{title}(\nBack end: {backend}\nStorage: {storage}{groups}"

    # What a subclass may override, if its schema cannot say it.

    def _settings(self) -> Settings:
        return Settings(*_settings_of(self))

    def _shared_options(self) -> dict[str, Any]:
        """The options that belong to one step and hold for all groups."""
        # GradScaler sets this attribute, and `found_inf`, for the duration of a step.
        scale, given = getattr(self, "grad_scale", None), self._gradient_scale
        if given is not None:
            # The user may have written to a tensor since `using_gradients` checked it.
            _check_scale("scale", given)
            scale = given if scale is None else scale * given
        return _UNSCALED if scale is None else {"grad_scale": scale}

    def _begin_step(self) -> Change | None:
        """Called first in every step. What it returns is called after the update, as part of it."""
        return None

    def _update(
        self, options: OptionTable, found_inf: Tensor | None, finish: Change | None
    ) -> None:
        """Update the parameters. A class that overrides this cannot step inside backward."""
        gradients = self._gradients
        # A scaler looks for an overflow in `.grad` alone.
        skips = self.skip_nonfinite or (found_inf is not None and gradients is not None)
        self._runner.step(
            self.param_groups, self.state, options, gradients, skips, found_inf, finish
        )

    def _unscales_in_step(self) -> bool:
        # This is not the default, because Lightning then refuses to clip. But GradScaler itself
        # cannot unscale fp16 gradients.
        asked = self.fused or self.capturable or any(g.get("fused") for g in self.param_groups)
        return bool(asked) or any(
            p.dtype == torch.float16 for p in parameters_in(self.param_groups)
        )

    # Stepping.

    profile_hook_step = staticmethod(observed_only_if_needed)

    @disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and leave `.grad` as it was.

        Args:
            closure: recomputes the loss and its gradients before the step, which returns that loss.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            with self._runner.guard.lock:
                self._step(getattr(self, "found_inf", None))
        except BaseException:
            self._forget_scaler()
            raise
        return loss

    def _step(self, found_inf: Tensor | None) -> None:
        if self._backward.is_open:
            raise RuntimeError("call step() after the block of step_in_backward, not in it")
        finish, options = self._begin_step(), self._read_options()
        if self._backward.last_runners:
            # The `step()` after a step inside backward must leave that step's reports in place.
            params = parameters_in(self.param_groups)
            if self._gradients is None and all(param.grad is None for param in params):
                return finish() if finish else None
            self._backward.forget_last_step()
        if not options.averages:
            return self._update(options, found_inf, finish)
        with signals.postponed():
            self._update(options, found_inf, finish)
            return averages.move_idle(self, [self._runner], found_inf)

    def _read_options(self) -> OptionTable:
        groups = self._groups
        for rate in groups.rate_copies:
            rate.follow()
        options = self._runner.read_options(
            self.param_groups,
            self.state,
            self._settings(),
            self._shared_options,
            partial(groups.read, self),
        )
        if options.needs_norms or options.averages or self.skip_nonfinite:
            groups.check_whole_model(self, options)
        # Every step passes here, and is about to overwrite any tensors adopted from a checkpoint.
        self._checkpoints.adoption.note_write()
        return options

    @contextlib.contextmanager
    def using_gradients(self, gradients: Gradients, scale: float | Tensor = 1.0) -> Iterator[None]:
        """Within this, a step takes `gradients(p) / scale` for `p.grad`, and skips a None."""
        _check_scale("scale", scale := plain.of(scale))
        outer = self._gradients, self._gradient_scale
        try:
            self._gradients, self._gradient_scale = gradients, scale
            yield
        finally:
            self._gradients, self._gradient_scale = outer

    @contextlib.contextmanager
    def step_in_backward(self, *, gradients_are_final: bool = False) -> Iterator[None]:
        """Step during the backward pass within this block, and free each gradient after its use.

        The step has the bits of an ordinary one, except in Muon's matrix products. It is finished
        when the block ends, so a `step()` that follows finds no gradients and changes nothing.

        It refuses what needs all gradients at once: `max_grad_norm`, `skip_spikes` and a
        GradScaler. It also refuses DDP. Clip with `max_tensor_grad_norm`. With `skip_nonfinite`,
        only the tensors whose gradients are not finite sit the step out.

        Examples:
            >>> with optimizer.step_in_backward():
            ...     loss.backward()

        Args:
            gradients_are_final: promises that no GradScaler has scaled these gradients, and that no
                other rank has a part of them. It lifts the refusals that suspect either.
        """
        checks.switch("gradients_are_final", gradients_are_final)
        if self._gradients is not None:
            raise RuntimeError("step_in_backward reads .grad, so it cannot go with using_gradients")
        if _has_own_step(type(self)):
            raise RuntimeError(
                f"{type(self).__name__} has a step of its own, which cannot run in backward"
            )
        with self._backward.opened():
            with self._runner.guard.lock:
                finish, options = self._begin_step(), self._read_options()
                groups, states = self.param_groups, self.state
            with self._backward.stepping(groups, states, options, gradients_are_final, finish):
                yield
            if options.averages and self._backward.last_runners:
                with self._runner.guard.lock:
                    averages.move_idle(self, self._backward.last_runners, None)

    def offload_grads(
        self, *, gradients_are_final: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        """In a backward pass within this block, each gradient leaves the GPU once it is complete.

        Gradients add up on the host over micro-batches. `step()` then clips, skips and steps with
        the bits of an ordinary step, and `zero_grad()` discards the sums. Meanwhile `.grad` holds a
        placeholder, which serves a GradScaler, and raises if other code reads it. So clip with
        `max_grad_norm`. DDP is refused, and parameters on a CPU are left as they are.

        Examples:
            >>> with optimizer.offload_grads():
            ...     loss.backward()

        Args:
            gradients_are_final: promises that no other rank has a part of these gradients. It lifts
                the refusals that suspect that.
        """
        checks.switch("gradients_are_final", gradients_are_final)
        return self._gradient_offload.hooked(self.param_groups, gradients_are_final)

    def _note_scalers_verdict(self, found_inf: Tensor) -> None:
        # The scaler is about to wait for this flag anyway.
        if not found_inf:
            if self.step_skipped is not None and not (self.skip_nonfinite or self.skip_spikes):
                self._history.count(found_inf.sum() != 0)
        elif not _has_own_step(type(self)):
            # A step that its kernels skip leaves the reports as they should be.
            with self._runner.guard.lock:
                self._step(found_inf)

    @disable_dynamo
    def _run_other_rule(
        self,
        rule: Rule,
        gradients: Gradients | None = None,
        skip_nonfinite: bool = False,
        finish: Change | None = None,
        skipped: Tensor | None = None,
    ) -> None:
        """Run a rule beside the step's own. That does not count as a step, and never clips.

        Nothing happens if the flag `skipped` is set. It must be the same on all ranks.
        """

        def read(group: Group) -> tuple[Rule, dict[str, Any]]:
            return rule, self._groups.read(self, group)[1] | NO_CLIPPING

        with (guard := self._runner.guard).lock:
            groups, states = self.param_groups, self.state
            if (runner := self._other_runners.get(rule)) is None:
                runner = self._other_runners[rule] = Runner.of(self._schema, guard)
            settings = self._settings()._replace(track_norms=False, skip_spikes=None)
            options = runner.read_options(groups, states, settings, self._shared_options, read)
            self._checkpoints.adoption.note_write()
            runner.step(
                groups,
                states,
                options,
                gradients,
                skip_nonfinite,
                skipped,
                finish,
                ranks_agree=True,
            )

    # State and groups.

    def master_param(self, param: Tensor) -> Tensor:
        """An fp32 copy of the master weight of `param`, or of `param` itself if it has none."""
        if param not in self.state:
            self._groups.group_of(param, self.param_groups, "master_param")
        return full_precision(self.state.get(param, {}), param)

    def ema_param(self, param: Tensor) -> Tensor:
        """An fp32 copy of the average of `param`, or of its master weight if it has no average."""
        return averages.value_of(self, param)

    def ema_weights(self) -> contextlib.AbstractContextManager[None]:
        """Within this block the model holds its averages. Then it gets its exact weights back.

        Evaluate or save the model in the block. A step is refused there.

        Examples:
            >>> optimizer = fusedopt.AdamW(model.parameters(), ema_decay=0.999)
            >>> with optimizer.ema_weights():
            ...     averaged = {name: value.clone() for name, value in model.state_dict().items()}
        """
        return averages.in_the_model(self)

    def state_value(self, param: Tensor, name: str) -> Tensor:
        """An fp32 copy of the state `name` of `param`, such as "exp_avg", however it is stored.

        The copy is float64 or complex if the parameter is, and a DTensor if the state is.
        """
        rule = self._schema.rule_of(self._groups.group_of(param, self.param_groups, "state_value"))
        return state_value(self.state.get(param, {}), name, param, rule)

    def state_bytes(self) -> int:
        """The bytes of all state that this process holds, with the master weights."""
        states = (state for state in self.state.values() if isinstance(state, Mapping))
        values = [value for state in states for value in state.values()]
        # Megatron's CPU offload lists an fp32 parameter as its own master.
        own = {id(v): v for v in values if isinstance(v, Tensor) and v not in self.state}
        return sum(local(tensor).nbytes for tensor in own.values())

    def add_param_group(self, param_group: Group) -> None:
        self._groups.add(self, param_group, super().add_param_group)

    # Checkpoints and pickles.

    def state_dict(self) -> dict[str, Any]:
        return self._checkpoints.save(self, super().state_dict)

    @disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of this optimizer or of its upstreams. A refusal changes nothing."""
        self._checkpoints.load(self, state_dict)

    def __getstate__(self) -> dict[str, Any]:
        with self._runner.guard.lock:
            self._runner.guard.check()
            if self._runner.guard.holds_averages:
                raise RuntimeError("copy the optimizer outside ema_weights(), or only its model")
        # Schedulers wrap `step` on the instance; a copy must not step the original.
        public = {k: v for k, v in vars(self).items() if not k.startswith("_") and not callable(v)}
        if counts := self._runner.counts:
            indices = range(len(self.param_groups))
            public["last_counts"] = [counts.last_known(i, self.param_groups) for i in indices]
        return public | {pickles.HISTORY: self._history.numbers} | super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_runner" in vars(self):
            # `load_state_dict` calls this method too, and must not lose what a graph has captured.
            super().__setstate__(state)
        elif pickles.is_foreign(vars(self) | state):
            pickles.rebuild_from_foreign_pickle(self, state)
        else:
            state = pickles.upgraded(state, self._schema)
            history, last_counts = state.pop(pickles.HISTORY), state.pop("last_counts", None)
            super().__setstate__(state)
            self._start(StepHistory(history))
            if counts := self._runner.counts:
                counts.take_over(self.param_groups, last_counts, self._settings())
        self._groups.stored_keys.update(key for group in self.param_groups for key in group)


def _has_own_step(kind: type[FusedOptimizer]) -> bool:
    # torch wraps each class's `step` with `functools.wraps`, which keeps the module's name.
    return not is_ours(kind.step) or kind._update is not FusedOptimizer._update


# `__init_subclass__` does this for the subclasses. Under `python -OO` there are no docstrings.
FusedOptimizer.__doc__ = FusedOptimizer.__doc__ and with_shared_keywords(FusedOptimizer.__doc__)
