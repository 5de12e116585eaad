"""Steps buckets of parameters during the backward pass, and frees their gradients."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, distributed

from fusedopt._torch import disable_dynamo, has_scaled
from fusedopt.backends import devices
from fusedopt.distributed.dtensors import is_dtensor
from fusedopt.lang import Rule
from fusedopt.lang.tracer import trace
from fusedopt.plan.options import OptionTable
from fusedopt.state.types import Group, States, parameter_names
from fusedopt.step.guard import Guard
from fusedopt.step.stepper import Stepper

#: A bucket is stepped once its gradients fill this many bytes. By calculation, an H100 then needs
#: about 0.1 ms for each bucket, which leaves the host time to launch the next.
BUCKET_BYTES = 2**25

WORK = "a step inside backward"
_OVERRIDE = "call step_in_backward(gradients_are_final=True)"


@dataclass
class _Bucket:
    positions: list[int] = field(default_factory=list)
    nbytes: int = 0


class Buckets:
    """Keeps a stepper for each bucket, so that the nth bucket of every pass reuses its plan."""

    def __init__(self, stepper: Stepper, guard: Guard) -> None:
        self.guard, self._first, self._steppers = guard, stepper, list[Stepper]()
        self._has_searched = False

    def new_step(
        self, groups: Sequence[Group], states: States, options: OptionTable, is_final: bool
    ) -> BackwardStep:
        """Check that this optimizer can step inside backward, and return the new step.

        `is_final` is the user's promise that no scaler and no other rank changes a gradient.
        """
        _refuse_what_needs_all_gradients(options)
        if not is_final:
            _refuse_replicas(groups)

        @disable_dynamo
        def step_bucket(number: int, grads: list[Tensor | None]) -> Stepper:
            # Searching the heap for scalers and DDP takes too long to repeat on every step, and a
            # script rarely adds either one later.
            if not (is_final or self._has_searched):
                _refuse_scalers_and_ddp(groups)
                self._has_searched = True
            if number == len(self._steppers):
                self._steppers.append(self._first.sibling())
            self._steppers[number].step(groups, states, options, grads, skip_nonfinite=False)
            return self._steppers[number]

        return BackwardStep(groups, self.guard, step_bucket)


class BackwardStep:
    """One step, spread over one backward pass.

    Autograd calls the hooks from threads of its own, so the guard's lock is held for one bucket at
    a time. Between buckets, the guard says that the step is unfinished.

    `step_bucket` gets the bucket's number, and a gradient or None for every parameter.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        guard: Guard,
        step_bucket: Callable[[int, list[Tensor | None]], Stepper],
    ) -> None:
        self._groups, self._guard, self._step_bucket = groups, guard, step_bucket
        self._params: list[Tensor] = [param for group in groups for param in group["params"]]
        #: A tied weight may be listed twice, and is stepped at its first position.
        self._positions = {id(p): i for i, p in reversed(list(enumerate(self._params)))}
        #: The gradients that wait to be stepped, by device and stream. Each stream needs its own
        #: bucket, because a kernel is ordered only after the gradients that its own stream
        #: produced.
        self._waiting: dict[Hashable, _Bucket] = {}
        self._arrived: set[int] = set()
        #: The stepper of each bucket that has been stepped.
        self.steppers: list[Stepper] = []

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        """Step gradients as they arrive within the block. At its end, step all that remain."""
        with contextlib.ExitStack() as hooks:
            for position in self._positions.values():
                if (param := self._params[position]).requires_grad:
                    hook = functools.partial(self._receive, position)
                    hooks.callback(param.register_post_accumulate_grad_hook(hook).remove)
            yield
        with self._guard.lock:
            waiting = {i for bucket in self._waiting.values() for i in bucket.positions}
            # The remaining gradients are those of unfilled buckets, and those that earlier
            # micro-batches left on parameters that this pass did not reach.
            left = sorted(i for i in self._positions.values() if self._params[i].grad is not None)
            for position in sorted(self._arrived.intersection(left) - waiting):
                raise self._twice(position)
            self._step(left)

    def _receive(self, position: int, param: Tensor) -> None:
        if (grad := param.grad) is None:
            return
        with self._guard.lock:
            if position in self._arrived:
                raise self._twice(position)
            self._arrived.add(position)
            place = grad.device, devices.current_stream(grad.device)
            bucket = self._waiting.setdefault(place, _Bucket())
            bucket.positions.append(position)
            # For a DTensor this is the whole size, so all ranks end their buckets at the same
            # point.
            bucket.nbytes += grad.numel() * grad.element_size()
            if bucket.nbytes >= BUCKET_BYTES:
                self._step(self._waiting.pop(place).positions)

    def _step(self, positions: Sequence[int]) -> None:
        if not positions:
            return
        grads: list[Tensor | None] = [None] * len(self._params)
        for position in positions:
            grads[position] = self._params[position].grad
        # No signal may come between the bucket's update and the note that the step is unfinished.
        with self._guard.part_of(WORK):
            self.steppers.append(self._step_bucket(len(self.steppers), grads))
        for position in positions:
            self._params[position].grad = None

    def _twice(self, position: int) -> RuntimeError:
        return RuntimeError(
            f"{parameter_names(self._groups)[position]} got a gradient twice in step_in_backward, "
            "so a step would use only part of it. That happens under reentrant checkpointing (pass "
            "use_reentrant=False), and with two backward passes (put only the last in the block)"
        )


def _refuse_what_needs_all_gradients(options: OptionTable) -> None:
    groups = options.groups
    for cause, is_present in (
        ("max_grad_norm", any(group.values["max_grad_norm"] for group in groups)),
        ("skip_spikes", options.settings.skip_spikes),
        ("skip_nonfinite", options.settings.skip_nonfinite),
        ("a rule that reads x.grad_norm", any(map(_reads_grad_norm, {g.rule for g in groups}))),
    ):
        if is_present:
            raise needs_all_gradients(cause)


@functools.cache
def _reads_grad_norm(rule: Rule) -> bool:
    return any(trace(rule.for_rank(rank)).reads_grad_norm for rank in range(6))


def needs_all_gradients(cause: str, remedy: str = "") -> RuntimeError:
    return RuntimeError(
        f"step_in_backward cannot go with {cause}, which needs all gradients before the first "
        f"parameter is stepped{remedy}. To clip inside backward, use max_tensor_grad_norm"
    )


def _refuse_replicas(groups: Sequence[Group]) -> None:
    """Refuse plain tensors on several ranks, where DDP or ZeRO may yet average their gradients.

    Nothing on a parameter shows whether they will.
    """
    if distributed.is_available() and distributed.is_initialized():
        params = (param for group in groups for param in group["params"])
        plain = (i for i, p in enumerate(params) if p.requires_grad and not is_dtensor(p))
        if distributed.get_world_size() > 1 and (position := next(plain, None)) is not None:
            raise RuntimeError(
                f"{parameter_names(groups)[position]} is no DTensor, and under "
                "DistributedDataParallel or ZeRO, step_in_backward would use its gradient before "
                f"the ranks have averaged it. Use FSDP2. If it needs no averaging, {_OVERRIDE}"
            )


def _refuse_scalers_and_ddp(groups: Sequence[Group]) -> None:
    """Raise if a GradScaler is in use, or if DDP wraps one of these parameters.

    Neither contacts the optimizer before the backward pass, so this searches the heap for them.
    """
    if any(map(has_scaled, _instances_of(torch.amp.GradScaler))):
        raise needs_all_gradients("a GradScaler", f". If it serves another model, {_OVERRIDE}")
    # Even on a single rank, DDP puts back the gradients that were freed.
    own = {id(param) for group in groups for param in group["params"]}
    wrappers = _instances_of(torch.nn.parallel.DistributedDataParallel)
    if any(id(param) in own for wrapper in wrappers for param in wrapper.parameters()):
        raise RuntimeError("step_in_backward cannot go with DistributedDataParallel. Use FSDP2")


def _instances_of(base: type) -> list[Any]:
    """The live instances of `base` and of its subclasses."""
    kinds = [base]
    for kind in kinds:
        kinds += kind.__subclasses__()

    def search() -> list[Any]:
        return [found for found in gc.get_referrers(*kinds) if type(found) in kinds]

    if not search():
        return []
    # What was found may be garbage from an earlier run in this process.
    gc.collect()
    return search()
