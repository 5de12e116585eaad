"""1-bit Adam.

Tang et al., "1-bit Adam: Communication Efficient Large-Scale Training with Adam's Convergence
Speed", arXiv:2102.02888.
"""

from __future__ import annotations

import functools
import math
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedopt.base.attributes import GroupAttribute
from fusedopt.base.keywords import CoreKeywords, Rate
from fusedopt.base.optimizer import FusedOptimizer
from fusedopt.base.upstream_names import RefusedAttribute
from fusedopt.distributed import dtensors, exchange
from fusedopt.lang import Options, Parameter, Rule, sqrt, where
from fusedopt.optim.terms import add_decay, moving_average, moving_square
from fusedopt.plan.options import OptionTable
from fusedopt.schema import ForeignGroup, Schema, Upstream, checks
from fusedopt.state.offload.gradient import is_offloaded
from fusedopt.state.types import Change, Group, MasterWeights, parameter_name, parameters_in
from fusedopt.step import rank_check, tensor_lists
from fusedopt.step.validation import check_parameter

#: What compression has lost on this rank, and the rank and world size that this belongs to.
_ERROR_KEYS = ("worker_error", "server_error", "error_owner")


class OnebitAdamRule(Rule):
    """1-bit Adam's update, which runs after the exchange between the ranks.

    `x.grad` is the exchanged average: of the gradients during the warm-up, and of the momenta after
    the second moment has frozen. An element whose second moment is still zero then is idle. Its
    `x.grad` remains a gradient, and the square of the first that is not zero is frozen for it.
    """

    state = ("exp_avg", "exp_avg_sq")

    def grad_factor(self, x: Parameter, o: Options) -> float:
        # The gradients were unscaled before the exchange, as each rank may have its own loss scale.
        return 1

    def update(self, x: Parameter, o: Options) -> None:
        frozen, is_idle, g = x.step > o.freeze_step, x.exp_avg_sq == 0, x.grad

        warm_v = moving_square(x.exp_avg_sq, g, o.beta2)
        x.exp_avg_sq = v = where(frozen, where(is_idle, g * g, x.exp_avg_sq), warm_v)
        frozen_m = where(is_idle, (1 - o.beta1) * g, g)
        x.exp_avg = m = where(frozen, frozen_m, moving_average(x.exp_avg, g, o.beta1))
        x.param -= o.lr * add_decay(m / (sqrt(v) + o.eps), x.param, o.weight_decay)


class _Local(NamedTuple):
    """A parameter with its group and this rank's gradient, unscaled and in at least fp32."""

    param: Tensor
    group: Group
    grad: Tensor


def _check(group: Group) -> None:
    for name in ("max_grad_norm", "max_tensor_grad_norm"):
        _refuse_norm(name, group.get(name))
    if group["freeze_step"] < 1:
        raise ValueError("freeze_step must be at least 1, or there is no variance to freeze")


def _check_keys(group: Group, optimizer: FusedOptimizer) -> None:
    _refuse_norm("skip_spikes", optimizer.skip_spikes)
    if optimizer.capturable or group.get("capturable"):
        raise ValueError("OnebitAdam is not capturable: the host decides what each step sends")


def _refuse_norm(name: str, value: Any) -> None:
    if value:
        raise ValueError(f"{name} has no meaning after the freeze: no rank has the gradient")


def _adopt(saved: ForeignGroup) -> None:
    for state in saved.states:
        for key in ("tensor_size", "corrected_tensor_size", "server_chunk_size"):
            state.pop(key, None)


class OnebitAdam(FusedOptimizer):
    """1-bit Adam, a data-parallel Adam that sends one bit per element after a warm-up.

    It has DeepSpeed's mathematics, with decoupled weight decay and no bias correction, but not
    DeepSpeed's signature. It exchanges the gradients itself, so do not use DDP, or run DDP under
    `no_sync()`. All ranks must start from the same weights, step together, and have gradients for
    the same parameters. Each rank saves and loads its own checkpoint.

    It refuses DTensors and complex parameters, and the keywords `max_grad_norm`,
    `max_tensor_grad_norm`, `skip_spikes` and `capturable`.

    A group may have two more keys. With `non_freeze=True`, the group stays in the warm-up for good.
    The tensor `exp_avg_mask` multiplies the momentum after each compressed exchange.

    Args:
        lr: the learning rate.
        freeze_step: the number of warm-up steps, at least 1, in which the gradients are averaged
            exactly. After them the second moment is frozen, and the ranks exchange the signs of
            their momenta. What that compression loses is added to the next step's exchange.
        betas: the decay rates of the moving averages of the gradient and of its square.
        eps: is added to the root of the second moment, so that the divisor is never zero.
        weight_decay: decoupled, so each step shrinks a weight by `lr * weight_decay` of itself.
        process_group: the ranks that train together. The default is all ranks, or this process
            alone if `torch.distributed` is not initialised.
        fused: has no effect. `torch.amp.GradScaler` always leaves unscaling and skipping to this
            step, so that all ranks skip together.

    Examples:
        >>> optimizer = fusedopt.OnebitAdam(model.parameters(), lr=1e-3, freeze_step=1000)
    """

    _schema = Schema(
        rule=OnebitAdamRule(),
        options=checks.table(**checks.MOMENTS, freeze_step=checks.count, non_freeze=checks.switch),
        other_state=_ERROR_KEYS,
        derive=lambda group: {"freeze_step": _freeze_step(group)},
        check=_check,
        check_keys=_check_keys,
        upstream=Upstream(foreign_options=("amsgrad", "decoupled_weight_decay"), adopt=_adopt),
    )
    freeze_step = GroupAttribute()
    adam_freeze_key = RefusedAttribute("Set optimizer.freeze_step.")

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        freeze_step: int = 100_000,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        process_group: Any = None,
        *,
        master_weights: MasterWeights = True,
        maximize: bool = False,
        **common: Unpack[CoreKeywords],
    ) -> None:
        self.process_group = process_group
        defaults = dict(
            lr=lr, freeze_step=freeze_step, betas=betas, eps=eps, weight_decay=weight_decay
        )
        super().__init__(
            params, defaults, master_weights=master_weights, maximize=maximize, **common
        )

    def _unscales_in_step(self) -> bool:
        # A scaler that skipped the step on one rank would leave the others waiting.
        return True

    @torch.no_grad()
    def _update(
        self, options: OptionTable, found_inf: Tensor | None, finish: Change | None
    ) -> None:
        grads = (p.grad for p in parameters_in(self.param_groups) if p.grad is not None)
        if any(group.settings.offload_state for group in options.groups) or any(
            map(is_offloaded, grads)
        ):
            raise RuntimeError(
                "OnebitAdam cannot go with offload_state or offload_grads, because its exchange "
                "needs all the gradients and moments on the device"
            )
        ranks = exchange.Ranks.of(self.process_group)
        warm, frozen = self._agreed_phases(options, ranks)
        device = self._exchange_device()
        averages = exchange.average([one.grad for one in warm], ranks, device)
        momenta, errors = exchange.in_one_bit(
            [self._own_momentum(one) for one in frozen],
            [self._errors(one.param) for one in frozen],
            ranks,
            device,
            lambda vectors: tensor_lists.statistics(vectors, backend=self.backend).squares,
        )
        self._put_idle_gradients(frozen, momenta, ranks)
        for one, momentum in zip(frozen, momenta, strict=True):
            if (mask := one.group.get("exp_avg_mask")) is not None:
                momentum.mul_(mask.to(momentum.device))
        agreed = {
            id(one.param): value
            for one, value in zip(warm + frozen, averages + momenta, strict=True)
        }

        # A scaler's flag describes only this rank. The exchange has spread any non-finite value to
        # every rank, so the step checks the exchanged values, and all ranks skip together.
        skips = self.skip_nonfinite or found_inf is not None

        def keep_errors() -> None:
            if not self.step_skipped:
                for one, own in zip(frozen, errors, strict=False):
                    owner = torch.tensor([ranks.rank, ranks.size], device=one.param.device)
                    self.state[one.param].update(zip(_ERROR_KEYS, (*own, owner), strict=True))

        self._runner.step(
            self.param_groups,
            self.state,
            options,
            lambda p: agreed.get(id(p)),
            skips,
            None,
            keep_errors,
        )

    def _put_idle_gradients(
        self, frozen: list[_Local], momenta: list[Tensor], ranks: exchange.Ranks
    ) -> None:
        """Replace the momenta of idle elements by their exact average gradients.

        One bit cannot encode a zero, so compression would move an element that has no gradient.
        Gradients are sent only for a tensor in which some rank has one for an idle element.
        """
        device, idle = self._exchange_device(), [self._idle(one.param) for one in frozen]
        own = [one.grad[mask] for one, mask in zip(frozen, idle, strict=True)]
        any_grad = exchange.average([grad.any().float() for grad in own], ranks, device)
        waking = [index for index, share in enumerate(any_grad) if share]
        averages = exchange.average([own[index] for index in waking], ranks, device)
        for momentum, mask in zip(momenta, idle, strict=True):
            momentum.masked_fill_(mask, 0)
        for index, average in zip(waking, averages, strict=True):
            momenta[index][idle[index]] = average

    def _idle(self, param: Tensor) -> Tensor:
        is_idle: Tensor = self.state[param]["exp_avg_sq"] == 0
        return is_idle

    def _exchange_device(self) -> torch.device:
        """The device on which the tensors of all devices are joined: the first parameter's."""
        return next(
            (param.device for param in parameters_in(self.param_groups)), torch.device("cpu")
        )

    def _agreed_phases(
        self, options: OptionTable, ranks: exchange.Ranks
    ) -> tuple[list[_Local], list[_Local]]:
        """Return `_by_phase`'s two lists. Raise on every rank if the ranks' lists do not match."""
        params = parameters_in(self.param_groups)
        if ranks.size == 1 or not params:
            return self._by_phase(self._local_gradients(options))
        peers = dtensors.Peers(ranks.group, self._exchange_device().type)
        try:
            phases = self._by_phase(self._local_gradients(options))
        except Exception:
            rank_check.RankCheck().report_error(peers)
            raise
        indices = {id(param): index for index, param in enumerate(params)}
        sent = [[(indices[id(p)], grad.shape, grad.dtype) for p, _, grad in own] for own in phases]
        stepped = [one.param for own in phases for one in own]
        describe = functools.partial(rank_check.describe_gradients, self.param_groups, stepped)
        rank_check.RankCheck().confirm([(peers, rank_check.digest(sent))], describe)
        return phases

    def _local_gradients(self, options: OptionTable) -> list[_Local]:
        found = {}
        for group_index, group in enumerate(self.param_groups):
            factor = (-1 if group["maximize"] else 1) / options.of_group(group_index)["grad_scale"]
            for index, param in enumerate(group["params"]):
                grad = self._gradients(param) if self._gradients else param.grad
                if grad is not None:
                    name = parameter_name(group, group_index, index)
                    check_parameter(param, grad, name)
                    if dtensors.is_dtensor(param) or param.is_complex():
                        raise TypeError(
                            f"{name} is a DTensor or complex, which OnebitAdam does not take"
                        )
                    wide = grad.to(torch.promote_types(param.dtype, torch.float32))
                    found[id(param)] = _Local(param, group, wide * factor)
        return list(found.values())

    def _by_phase(self, everyone: list[_Local]) -> tuple[list[_Local], list[_Local]]:
        """Split the parameters into those in warm-up and the frozen ones. Waits for the device."""
        steps = [self.state.get(one.param, {}).get("step", 0) for one in everyone]
        device = self._exchange_device()
        counts = [torch.as_tensor(step, dtype=torch.float64, device=device) for step in steps]
        warm: list[_Local] = []
        frozen: list[_Local] = []
        for one, count in zip(
            everyone, torch.stack(counts).tolist() if counts else (), strict=True
        ):
            (frozen if count >= _freeze_step(one.group) else warm).append(one)
        return warm, frozen

    def _own_momentum(self, one: _Local) -> Tensor:
        state, beta = self.state[one.param], one.group["betas"][0]
        momentum: Tensor = beta * state["exp_avg"].to(one.grad.dtype) + (1 - beta) * one.grad
        return momentum.masked_fill_(self._idle(one.param), 0)

    def _errors(self, param: Tensor) -> exchange.Errors | None:
        state = self.state[param]
        return (
            exchange.Errors(state["worker_error"], state["server_error"])
            if "worker_error" in state
            else None
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint, which should be the one that this rank saved.

        Each rank has its own record of what compression has lost. If the checkpoint comes from
        another rank or world size, that record starts again from zero, with a warning.
        """
        super().load_state_dict(state_dict)
        _, *here = exchange.Ranks.of(self.process_group)
        for state in (self.state.get(param, {}) for param in parameters_in(self.param_groups)):
            if state.keys() & _ERROR_KEYS and not (
                state.keys() >= {*_ERROR_KEYS} and state["error_owner"].tolist() == here
            ):
                warnings.warn(
                    "the compression errors in this checkpoint are incomplete, or not those of "
                    "this rank and world size, so they start again from zero",
                    stacklevel=2,
                )
                for key in _ERROR_KEYS:
                    state.pop(key, None)


def _freeze_step(group: Group) -> float:
    return math.inf if group.get("non_freeze") else float(group["freeze_step"])
