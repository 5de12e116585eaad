"""The `torch.optim.Optimizer` protocol, once for every rule."""

from __future__ import annotations

import contextlib
import math
import operator
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Never

from fusedopt._torch import (
    ScalerAwareOptimizer,
    disable_dynamo,
    local,
    run_load_post_hooks,
    run_load_pre_hooks,
)
from fusedopt.backends import selection
from fusedopt.base import checks
from fusedopt.base.attributes import SharedKeyword
from fusedopt.base.reports import Reports
from fusedopt.base.shared_help import with_shared_keywords
from fusedopt.base.shared_rate import RateCopy
from fusedopt.checkpoint import labels, loading, sharded, transfer
from fusedopt.checkpoint.pickles import rebuild_from_foreign_pickle
from fusedopt.checkpoint.requests import Requests
from fusedopt.distributed import flattening
from fusedopt.lang import Rule
from fusedopt.plan.options import NO_CLIPPING, OptionTable, ReadGroup
from fusedopt.state import plain
from fusedopt.state.spec import full_precision, state_value
from fusedopt.state.types import (
    STORAGE_SETTINGS,
    Gradients,
    Group,
    MasterWeights,
    Settings,
    State,
    StateDtype,
    States,
)
from fusedopt.step import graphs, in_backward, signals
from fusedopt.step.counts import GroupCounts, checked_count
from fusedopt.step.guard import Guard
from fusedopt.step.history import StepHistory
from fusedopt.step.runner import Change, Runner, refuse_tracing

#: Only a class can choose these settings, through an attribute with a leading underscore.
_PRIVATE_SETTINGS = ("remainders", "least_8bit_numel")
_settings_of = operator.attrgetter(*("_" * (n in _PRIVATE_SETTINGS) + n for n in Settings._fields))
_NOT_DIFFERENTIABLE = "differentiable=True is not supported: autograd cannot see a kernel"
#: torch takes None for False in these, and YAML gives None for an empty value.
_TORCHS_SWITCHES = {"amsgrad", "maximize", "nesterov", "decoupled_weight_decay", "centered"}
_UNSCALED = {"grad_scale": 1}
_check_scale = checks.or_tensor(checks.positive)

#: Each is called with every new optimizer. That is how `python -m fusedopt run` reports them.
construction_observers: list[Callable[[FusedOptimizer], None]] = []


class FusedOptimizer(Reports, ScalerAwareOptimizer):
    """The base class of every optimizer here: a `torch.optim.Optimizer` whose step is fused.

    Args:
        defaults: a subclass passes the default of each of its groups' options.
    """

    #: A check for each option of a group.
    _checks: Mapping[str, checks.Check]
    #: Values for options of the rule that this class does not offer. A group cannot change them.
    _fixed_options: ClassVar[Mapping[str, Any]] = {}
    #: Options that this class offers, and that no checkpoint may change.
    _defining_options: ClassVar[tuple[str, ...]] = ()
    #: Whether a sparse gradient is made dense. If not, it is refused.
    _takes_sparse: ClassVar[bool] = False
    #: Options that give away a checkpoint of another optimizer with the same state keys.
    _foreign_options: ClassVar[tuple[str, ...]] = ()
    #: Options that some upstream of this class does not have, although most optimizers do.
    _unsaved_options: ClassVar[tuple[str, ...]] = ()
    #: Whether every upstream of this class saves a step count.
    _upstream_counts: ClassVar[bool] = True
    #: The key under which the upstream counts steps in each group, if it does.
    _group_count: ClassVar[str | None] = None
    #: Whether only the groups' counts are saved. Each group then counts every step, even if empty.
    _shares_count: ClassVar[bool] = False
    #: State that the class keeps beside its rule's.
    _other_state: ClassVar[tuple[str, ...]] = ()
    #: The settings that a group may choose for itself.
    _group_settings: ClassVar[tuple[str, ...]] = STORAGE_SETTINGS

    max_grad_norm = SharedKeyword()
    max_tensor_grad_norm = SharedKeyword()
    maximize = SharedKeyword()
    rounding_seed = SharedKeyword()

    _options: OptionTable | None
    _adoption: transfer.Adoption
    #: What `using_gradients` was given.
    _gradients: Gradients | None = None
    _gradient_scale: float | Tensor | None = None
    _in_backward = False
    #: An optimizer from an older pickle lacks these two attributes.
    skip_spikes: float | None = None
    track_norms = False
    _remainders = False
    _least_8bit_numel = 0
    #: The list of groups that `state_dict` returned last.
    _saved_groups: list[Group] | None = None
    #: By a parameter's id, the index of its group and its own index there, as they last were.
    _places: Mapping[int, tuple[int, int]] = {}
    #: During construction: the parameters and rates of the groups so far, by id.
    _taken: dict[int, Any] | None = None

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if cls.__doc__ and cls.__module__.startswith("fusedopt."):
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
            raise ValueError(_NOT_DIFFERENTIABLE)
        for name, value in (("fused", fused), ("foreach", foreach)):
            checks.switch(name, False if value is None else value)
        self.backend = backend
        self.master_weights = master_weights
        self.state_dtype = checks.named_dtype(state_dtype)
        self.stochastic_rounding = stochastic_rounding
        self.skip_nonfinite = skip_nonfinite
        self.skip_spikes = skip_spikes
        self.track_norms = track_norms
        self.capturable = False if capturable is None else capturable
        self.fused = fused
        checks.settings(self._settings())
        checks.warn_of_idle_rounding(self._settings())
        defaults = dict(
            defaults, max_grad_norm=max_grad_norm, maximize=maximize, rounding_seed=rounding_seed
        )
        # torch.distributed.checkpoint would look for an unused key in older checkpoints too.
        if max_tensor_grad_norm is not None:
            defaults["max_tensor_grad_norm"] = max_tensor_grad_norm
        self._check_new_group(defaults)
        checks.first_rate(defaults)
        self._start_steppers()
        self._taken = {}
        super().__init__(params, defaults)
        del self._taken
        if self._layout.partitioner:
            self._check_sees_whole_model(self._refreshed(None, self._read_group))
        for observe in construction_observers:
            observe(self)

    def __repr__(self) -> str:
        used = " and ".join(sorted(self.backends_used))
        backend = f"{used}, in the last step" if used else f"{self.backend}, and no step so far"
        storage = ", ".join(f"{name}={getattr(self, name)!r}" for name in STORAGE_SETTINGS)
        title, groups = super().__repr__().split("(", 1)
        return f"{title}(\nBack end: {backend}\nStorage: {storage}{groups}"

    # What an optimizer defines. A step calls `_check_group`, `_rule` and `_rule_options` only when
    # a group has changed, so they may depend on nothing else. A new positive `lr` does not count as
    # a change if `_rule_options` passes it on as it is, so derive no other option from it.

    def _rule(self, group: Group) -> Rule:
        raise NotImplementedError

    def _rule_options(self, group: Group) -> dict[str, Any]:
        """The group's options under the names that the rule reads."""
        betas = {f"beta{i}": beta for i, beta in enumerate(group.get("betas", ()), 1)}
        limits = {name: group.get(name) or 0 for name in ("max_grad_norm", "max_tensor_grad_norm")}
        # An infinite limit must not reach the rule: with a NaN or infinite norm, it gives NaN.
        clipping = {name: 0 if limit == math.inf else limit for name, limit in limits.items()}
        clipping["measures_norm"] = any(limits.values())
        return {**self._fixed_options, **group, **betas, **clipping}

    def _shared_options(self) -> dict[str, Any]:
        """The options that belong to one step and hold for all groups."""
        # GradScaler sets this attribute, and `found_inf`, for the duration of a step.
        scale, given = getattr(self, "grad_scale", None), self._gradient_scale
        if given is not None:
            # The user may have written to a tensor since `using_gradients` checked it.
            _check_scale("scale", given)
            scale = given if scale is None else scale * given
        return _UNSCALED if scale is None else {"grad_scale": scale}

    def _check_group(self, group: Group) -> None:
        for name, check in self._checks.items():
            if name in group:
                check(name, group[name])

    def _foreign_options_in(self, saved: Group) -> list[str]:
        """The options in another library's saved group that betray another algorithm."""
        return [name for name in self._foreign_options if name in saved]

    def _adopt(self, group: Group, states: Sequence[State], params: Sequence[Tensor]) -> None:
        """Translate another library's saved group and states, in place. Both are copies."""

    def _saved_group(self, index: int, saved: Group) -> Group:
        """A group as `state_dict` gives it, made from torch's copy. Waits for the device."""
        group, lead = self.param_groups[index], 0
        if self._counts:
            key, count = self._counts.key, self._counts.last_known(index, self.param_groups)
            # A script that has deleted the count has set it to 0.
            if key in saved or count:
                title = f"{key!r} of group {index}"
                saved[key] = checked_count(saved.get(key, 0), title)
            lead = labels.lead_of(count, group, self.state)
        for key in labels.HISTORY_KEYS:
            saved.pop(key, None)
            group.pop(key, None)
        if index == 0:
            saved |= (history := self._saved_history())
            # torch.distributed.checkpoint rebuilds a flattened checkpoint from the live keys.
            group |= history
        return labels.label(saved, self._rule(saved), self._checks, lead)

    def _saved_history(self) -> Group:
        history, skipped = Group(), int(self._step_history.skipped())
        if skipped or self.skip_nonfinite or self.skip_spikes:
            history[labels.SKIPS_KEY] = skipped
        if self.skip_spikes:
            history[labels.WINDOW_KEY] = self._step_history.window()
        return history

    def _counts_in_tensors(self) -> bool:
        """Whether a group's count is a tensor beside its parameters, which a graph can advance."""
        return bool(self.capturable)

    # Stepping.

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
            with self._guard.lock:
                if self._in_backward:
                    raise RuntimeError("call step() after the block of step_in_backward, not in it")
                self._step()
        except BaseException:
            self._forget_scaler()
            raise
        return loss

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
        # A handler that ran between two buckets could only save half a step.
        with signals.postponed():
            with self._guard.lock:
                self._check_can_step_in_backward()
                self._in_backward = True
            try:
                with self._guard.lock:
                    self._step()
                    assert self._options
                step = self._backward_buckets.new_step(
                    self.param_groups, self.state, self._options, gradients_are_final
                )
                with step.hooked(lambda: self._finish_in_backward(step.runners)):
                    yield
            finally:
                self._in_backward = False

    def _finish_in_backward(self, runners: Sequence[Runner]) -> None:
        self._last_runners = runners
        if (skipped := self.step_skipped) is not None:
            self._step_history.count(skipped)
        self._count_step()

    def _check_can_step_in_backward(self) -> None:
        if self._in_backward:
            raise RuntimeError("this optimizer is already within step_in_backward")
        if self._gradients is not None:
            raise RuntimeError("step_in_backward reads .grad, so it cannot go with using_gradients")
        if self._has_own_step():
            raise RuntimeError(
                f"{type(self).__name__} has a step of its own, which cannot run in backward"
            )

    def _has_own_step(self) -> bool:
        kind = type(self)
        # torch wraps each class's `step` with `functools.wraps`, which keeps the module's name.
        is_users = not kind.step.__module__.startswith("fusedopt.")
        return is_users or kind._update is not FusedOptimizer._update

    def _note_scalers_verdict(self, found_inf: Tensor) -> None:
        # The scaler is about to wait for this flag anyway.
        if not found_inf:
            if self.step_skipped is not None and not (self.skip_nonfinite or self.skip_spikes):
                self._step_history.count(found_inf.sum() != 0)
        elif not self._has_own_step():
            # A step that its kernels skip leaves the reports as they should be.
            self.found_inf = found_inf
            try:
                with self._guard.lock:
                    self._step()
            finally:
                self._forget_scaler()

    def _step(self) -> None:
        """Within `step_in_backward`, this does all that comes before the update."""
        self._guard.check()
        self._adoption.note_write()
        for rate in self._rate_copies:
            rate.follow()
        try:
            self._options = options = self._refreshed(self._options, self._read_group)
            if self._counts:
                self._counts.before_step(self.param_groups, self.state)
        except (TypeError, ValueError):
            self._runner.veto()
            raise
        if options.needs_norms or self.skip_nonfinite:
            self._check_sees_whole_model(options)
        if self._in_backward:
            return
        if self._last_runners[0] is not self._runner:
            # The `step()` after a step inside backward must leave that step's reports in place.
            if self._gradients is None and all(p.grad is None for p in self._parameters()):
                return
            self._last_runners, self._backward_buckets.stepped = (self._runner,), ()
        self._update(options, getattr(self, "found_inf", None))

    def _check_sees_whole_model(self, options: OptionTable) -> None:
        name, skips = type(self).__name__, bool(self.skip_nonfinite or self.skip_spikes)
        if self._layout.partitioner and (skips or options.clips_jointly or options.reads_grad_norm):
            self._layout.refuse_partition(name)
        if options.needs_norms or (skips and flattening.has_several_ranks()):
            self._layout.refuse_flat_pieces(name, self.param_groups)

    def _update(self, options: OptionTable, found_inf: Tensor | None) -> None:
        gradients = self._gradients
        # A scaler looks for an overflow in `.grad` alone.
        skips = self.skip_nonfinite or (found_inf is not None and gradients is not None)
        groups, finish = self.param_groups, self._count_step if self._counts else None
        self._runner.step(groups, self.state, options, gradients, skips, found_inf, finish)

    def _count_step(self) -> None:
        if self._counts and (self._shares_count or (self.step_plan and self.step_plan.batches)):
            self._counts.advance(self.param_groups, self.step_skipped, self._counts_in_tensors())

    def _refreshed(
        self, options: OptionTable | None, read: ReadGroup, settings: Settings | None = None
    ) -> OptionTable:
        """`options` brought up to date, or a new table if the optimizer's settings have changed."""
        refuse_tracing()
        if options is None or options.settings != (settings or _settings_of(self)):
            checks.settings(self._settings())
            unread = {"params", "param_names", *labels.HISTORY_KEYS, self._group_count}
            options = OptionTable(settings or self._settings(), unread)
        options.refresh(self.param_groups, self._shared_options(), read)
        return options

    def _read_group(self, group: Group) -> tuple[Rule, dict[str, Any]]:
        self._make_plain(group)
        self._check_keys(group)
        # At a beta of exactly 1, a step would divide by zero.
        self._check_group(
            group if checks.first_momentum_is_one(group) else checks.within_cycle(group)
        )
        self._move_learning_rates([group])
        return self._rule(group), self._rule_options(group)

    @disable_dynamo
    def _run(
        self,
        rule: Rule,
        gradients: Gradients | None = None,
        skip_nonfinite: bool = False,
        finish: Change | None = None,
    ) -> None:
        """Run another rule over the same state and options. This is no step, and never clips."""

        def read(group: Group) -> tuple[Rule, dict[str, Any]]:
            return rule, self._read_group(group)[1] | NO_CLIPPING

        with self._guard.lock:
            self._guard.check()
            self._adoption.note_write()
            known = self._other_rules.get(rule)
            runner, options = known or (Runner(self._checks, self._guard), None)
            settings = self._settings()._replace(track_norms=False, skip_spikes=None)
            self._other_rules[rule] = runner, (options := self._refreshed(options, read, settings))
            runner.step(
                self.param_groups, self.state, options, gradients, skip_nonfinite, None, finish
            )

    def master_param(self, param: Tensor) -> Tensor:
        """An fp32 copy of the master weight of `param`, or of `param` itself if it has none."""
        if param not in self.state:
            self._group_of(param, "master_param")
        return full_precision(self.state.get(param, {}), param)

    def state_value(self, param: Tensor, name: str) -> Tensor:
        """An fp32 copy of the state `name` of `param`, such as "exp_avg", however it is stored.

        The copy is float64 or complex if the parameter is, and a DTensor if the state is.
        """
        rule = self._rule(self._group_of(param, "state_value"))
        return state_value(self.state.get(param, {}), name, param, rule)

    def state_bytes(self) -> int:
        """The bytes of all state that this process holds, with the master weights."""
        states = (state for state in self.state.values() if isinstance(state, Mapping))
        values = [value for state in states for value in state.values()]
        # Megatron's CPU offload lists an fp32 parameter as its own master.
        own = {id(v): v for v in values if isinstance(v, Tensor) and v not in self.state}
        return sum(local(tensor).nbytes for tensor in own.values())

    def _group_of(self, param: Tensor, caller: str) -> Group:
        groups = self.param_groups
        # The user may have edited the groups since the places were listed.
        with contextlib.suppress(LookupError, TypeError):
            index, offset = self._places[id(param)]
            if groups[index]["params"][offset] is param:
                return groups[index]
        listed = [(p, (i, j)) for i, g in enumerate(groups) for j, p in enumerate(g["params"])]
        self._places = {id(own): place for own, place in reversed(listed)}
        if id(param) not in self._places:
            raise ValueError(f"{caller}: this optimizer does not hold that parameter")
        group: Group = groups[self._places[id(param)][0]]
        return group

    def _unscales_in_step(self) -> bool:
        # This is not the default, because Lightning then refuses to clip. But GradScaler itself
        # cannot unscale fp16 gradients.
        asked = self.fused or self.capturable or any(g.get("fused") for g in self.param_groups)
        return bool(asked) or any(p.dtype == torch.float16 for p in self._parameters())

    # Groups.

    def add_param_group(self, param_group: Group) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, not {type(param_group).__name__}")
        # A lazy filter may read `param_groups`, which is incomplete for a moment below.
        if isinstance(params := param_group.get("params"), Iterator):
            param_group["params"] = list(params)
        self._make_plain(param_group)
        self._check_keys(param_group)
        if "lr" not in self.defaults and "lr" not in param_group:
            raise ValueError("lr is required, in the constructor or in every group")
        self._check_new_group(options := {**self.defaults, **param_group})
        settings = self._settings().of_group(param_group)
        if settings != self._settings():
            checks.warn_of_idle_rounding(settings)
        if settings.state_dtype == "8bit":
            checks.warn_unless_narrowable(self._rule(options), type(self).__name__)
        if self._taken is not None:
            checks.first_rate(param_group)
        # torch compares a new group with every earlier one, which takes quadratic time over
        # thousands of groups. So torch sees only the first, and `taken` stands in for the rest.
        groups, taken = self.param_groups, self._taken
        if taken is None:
            taken = {id(value): value for g in groups for value in (g["lr"], *g["params"])}
        self.param_groups = groups[:1]
        try:
            super().add_param_group(param_group)
        finally:
            self.param_groups = groups
        if any(id(param) in taken for param in param_group["params"]):
            raise ValueError("some parameters appear in more than one parameter group")
        self._check_parameters(param_group, len(groups))
        groups.append(param_group)
        # torch takes this setting for each group, but a CUDA graph captures the whole step.
        self.capturable = self.capturable or bool(param_group.get("capturable"))
        self._layout.add(param_group["params"])
        if isinstance(lr := param_group["lr"], Tensor) and id(lr) in taken:
            with torch.inference_mode(False):
                param_group["lr"] = lr.detach().clone()
        self._move_learning_rates([param_group])
        if isinstance(lr, Tensor) and param_group["lr"] is not lr:
            self._rate_copies.append(RateCopy.of(lr, param_group["lr"]))
        taken.update({id(value): value for value in (param_group["lr"], *param_group["params"])})

    def _make_plain(self, group: Group) -> None:
        for name in self._checks.keys() & group.keys():
            is_unset = group[name] is None and name in _TORCHS_SWITCHES
            group[name] = False if is_unset else plain.of(group[name])

    def _check_keys(self, group: Group) -> None:
        """Check the keys of a group that are no options."""
        for name in ("fused", "capturable", "differentiable"):
            checks.or_none(checks.switch)(name, group.get(name))
        if group.get("differentiable"):
            raise ValueError(_NOT_DIFFERENTIABLE)
        for name in (group.keys() & Settings._fields) - {"capturable", *_PRIVATE_SETTINGS}:
            if name in self._group_settings:
                group[name] = checks.named_dtype(plain.of(group[name]))
                checks.settings(self._settings()._replace(**{name: group[name]}))
            elif group[name] != getattr(self, name):
                raise ValueError(f"{name} is set for the whole optimizer, not for a group")
        for name, fixed in self._unoffered_options().items():
            if group.get(name, fixed) != fixed:
                raise ValueError(
                    f"{type(self).__name__} has no option {name}, so a group cannot set it to "
                    f"{group[name]!r}. Delete the key, or use a class that has this option"
                )
        checks.spelling(group.keys() - self._stored_keys, self._checks, type(self).__name__)

    def _unoffered_options(self) -> dict[str, Any]:
        return {name: v for name, v in self._fixed_options.items() if name not in self.defaults}

    def _check_new_group(self, group: Group) -> None:
        """Make the options plain, and check them. Unlike a step, this may wait for a GPU."""
        self._make_plain(group)
        group = checks.within_cycle(group)
        self._check_group(
            {name: checks.on_host(group[name]) for name in self._checks.keys() & group}
        )

    def _check_parameters(self, group: Group, index: int) -> None:
        """Refuse now what the first step would refuse in a new group's parameters."""
        if self.backend == "auto":
            return
        for device in {param.device for param in group["params"]}:
            # A model may still be on its way to a GPU. If not, the first step raises.
            if device.type != "meta" and not (device.type == "cpu" and torch.cuda.is_available()):
                selection.select(self.backend, device)

    # Checkpoints.

    def state_dict(self) -> dict[str, Any]:
        sharded.extend_torch()

        def label(_: Any, saved: dict[str, Any]) -> None:
            groups = self._saved_groups = saved["param_groups"]
            groups[:] = [self._saved_group(index, group) for index, group in enumerate(groups)]

        with self._guard.lock:
            self._guard.check()
            with self.register_state_dict_post_hook(label, prepend=True):
                return super().state_dict()

    @disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of this optimizer or of its upstreams. A refusal changes nothing."""
        # torch's own loader is not used, because it casts the state to each parameter's dtype.
        with self._guard.lock:
            saved = run_load_pre_hooks(self, dict(state_dict))
            loading.check_containers(saved)
            spare = transfer.spare_tensors(saved["state"])
            expected, captures = self._expectations(saved), self._runner.captures
            loaded = loading.read(saved, self.param_groups, expected)
            captures.check_loadable(loaded.groups)
            moved = transfer.Transfer(loaded.entries, self.state, spare, bool(captures.options))
            for warning in loaded.warnings():
                warnings.warn(warning, stacklevel=4)
            with self._guard.writing("loading a checkpoint"):
                self._adoption = moved.commit(self._adoption)
                state: States = defaultdict(dict, loaded.others | moved.states)
                self.__setstate__({"state": state, "param_groups": loaded.groups})
                self._requests.note_load(self.param_groups, expected.requested)
                captures.take_loaded(self.param_groups)
                self._move_learning_rates(self.param_groups)
                if self._counts:
                    counts = loaded.unedited_counts
                    self._counts.restore(self.param_groups, counts, self._counts_in_tensors())
                self._step_history.restore(loaded.skipped_steps, loaded.window)
            run_load_post_hooks(self)

    def _expectations(self, saved: Mapping[str, Any]) -> loading.Expectations:
        # torch.distributed.checkpoint also hands back the present state, but under names.
        indexed = (state for key, state in saved["state"].items() if type(key) is int)
        groups_alone = (
            not set(map(id, self.state.values())).isdisjoint(map(id, indexed))
            and saved.get("param_groups") is not self._saved_groups
            and not self._runner.captures.options
        )
        return loading.Expectations(
            settings=self._settings(),
            options=self._checks,
            fixed_options=self._unoffered_options(),
            defining_options=self._defining_options,
            requested=self._requests.in_groups(self.param_groups),
            foreign_options=self._foreign_options_in,
            unsaved_options=self._unsaved_options,
            other_state=self._other_state,
            group_count=self._group_count,
            groups_alone=groups_alone,
            shares_count=self._shares_count,
            upstream_counts=self._upstream_counts,
            rule_of=self._rule,
            adopt=self._adopt,
            clean=self._check_new_group,
        )

    def __getstate__(self) -> dict[str, Any]:
        with self._guard.lock:
            self._guard.check()
        # Schedulers wrap `step` on the instance; a copy must not step the original.
        public = {k: v for k, v in vars(self).items() if not k.startswith("_") and not callable(v)}
        if counts := self._counts:
            indices = range(len(self.param_groups))
            public["last_counts"] = [counts.last_known(i, self.param_groups) for i in indices]
        return public | {"_step_history": self._step_history} | super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "backend" not in vars(self) | state:
            rebuild_from_foreign_pickle(self, state)
            return
        super().__setstate__(state)
        # `load_state_dict` calls this method too, and must not lose what a CUDA graph captured.
        if "_stepper" not in vars(self):
            self._start_steppers()
            # In an older pickle, a group may have an option that its class does not offer.
            for name, fixed in self._unoffered_options().items():
                if any(group.get(name, fixed) != fixed for group in self.param_groups):
                    self.defaults[name] = fixed
            if self._counts:
                present = [int(group.get(self._counts.key, 0)) for group in self.param_groups]
                counts = vars(self).pop("last_counts", present)
                self._counts.take_over(self.param_groups, counts, self._counts_in_tensors())
        self._stored_keys.update(key for group in self.param_groups for key in group)

    def _start_steppers(self) -> None:
        self._guard = Guard()
        key = self._group_count
        self._counts = GroupCounts(key, self._shares_count) if key else None
        self._step_history = vars(self).get("_step_history") or StepHistory()
        self._runner = Runner(
            self._checks, self._guard, self._counts, self._step_history, self._takes_sparse
        )
        self._last_runners = (self._runner,)
        self._backward_buckets = in_backward.BucketRunners(self._runner, self._guard)
        self._options = None
        self._other_rules: dict[Rule, tuple[Runner, OptionTable]] = {}
        self._layout, self._requests = flattening.Layout(), Requests(type(self))
        self._adoption, self._rate_copies = transfer.Adoption(), list[RateCopy]()
        #: The keys that have come with a checkpoint or a pickle, which must load however spelt.
        self._stored_keys: set[Any] = set()

    def _move_learning_rates(self, groups: Sequence[Group]) -> None:
        if self.capturable:
            for group in groups:
                graphs.move_learning_rate(group)
                # A history that was created during a capture would be reset by every replay.
                self._step_history.prepare_for_capture(group["lr"])

    def _settings(self) -> Settings:
        return Settings(*_settings_of(self))

    def _parameters(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]


# `__init_subclass__` does this for the subclasses. Under `python -OO` there are no docstrings.
FusedOptimizer.__doc__ = FusedOptimizer.__doc__ and with_shared_keywords(FusedOptimizer.__doc__)
