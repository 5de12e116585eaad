"""Steps buckets of parameters during the backward pass, and frees their gradients."""

from __future__ import annotations

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, distributed

from fusedopt._torch import after_backward, disable_dynamo, has_scaled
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


class BucketSteppers:
    """Keeps a stepper for each bucket, so that the nth bucket of every pass reuses its plan."""

    def __init__(self, template: Stepper, guard: Guard) -> None:
        self._template, self._guard, self._steppers = template, guard, list[Stepper]()
        #: The process's gradient scalers, or None until the first bucket has searched for them.
        self._scalers: weakref.WeakSet[Any] | None = None

    def _refuse_scalers_and_ddp(self, groups: Sequence[Group]) -> None:
        """Neither contacts the optimizer before the backward pass, so this searches the heap.

        The search takes too long to repeat on every step, and a script rarely adds either later.
        """
        if self._scalers is None:
            _refuse_ddp(groups)
            self._scalers = weakref.WeakSet(_instances_of(torch.amp.GradScaler))
        if any(map(has_scaled, self._scalers)):
            raise needs_all_gradients("a GradScaler", f"If it serves another model, {_OVERRIDE}")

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
            if number == 0 and not is_final:
                self._refuse_scalers_and_ddp(groups)
            if number == len(self._steppers):
                self._steppers.append(self._template.sibling())
            self._steppers[number].step(groups, states, options, grads, skip_nonfinite=False)
            return self._steppers[number]

        return BackwardStep(groups, self._guard, step_bucket)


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
        #: The gradients that wait to be stepped. Each stream needs its own bucket, because a kernel
        #: is ordered only after the gradients that its own stream produced.
        self._waiting: dict[Hashable, _Bucket] = {}
        self._is_ending_queued = False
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
            self._step_waiting()
            # Earlier micro-batches may have left gradients on parameters that this pass missed.
            left = sorted(i for i in self._positions.values() if self._params[i].grad is not None)
            # A gradient that was stepped and freed is back only if something has assigned it.
            if again := self._arrived.intersection(left):
                raise self._twice(min(again))
            self._step(left)

    def _receive(self, position: int, param: Tensor) -> None:
        if (grad := param.grad) is None:
            return
        with self._guard.lock:
            if position in self._arrived:
                raise self._twice(position)
            self._arrived.add(position)
            if not self._is_ending_queued:
                # Code that follows `backward()` in the block must not meet unused gradients.
                after_backward(self._step_waiting)
                self._is_ending_queued = True
            bucket = self._waiting.setdefault(stream := devices.stream_of(grad.device), _Bucket())
            bucket.positions.append(position)
            # For a DTensor this is the whole size, so all ranks end their buckets alike.
            bucket.nbytes += grad.numel() * grad.element_size()
            if bucket.nbytes >= BUCKET_BYTES:
                self._step(self._waiting.pop(stream).positions)

    def _step_waiting(self) -> None:
        """Step the buckets that have not filled up, on the current stream."""
        with self._guard.lock:
            waiting, self._waiting, self._is_ending_queued = self._waiting, {}, False
            for stream in waiting:
                devices.wait_for(stream)
            self._step([position for bucket in waiting.values() for position in bucket.positions])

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
    if any(group.values["max_grad_norm"] for group in options.groups):
        raise needs_all_gradients("max_grad_norm", "Set it to None; FusedLAMB sets it by default")
    for name in ("skip_spikes", "skip_nonfinite"):
        if getattr(options.settings, name):
            raise needs_all_gradients(name, "Switch it off")
    if any(map(_reads_grad_norm, {group.rule for group in options.groups})):
        raise needs_all_gradients("a rule that reads x.grad_norm", "Take an ordinary step")


@functools.cache
def _reads_grad_norm(rule: Rule) -> bool:
    """Whether any variant does, for parameters with up to five axes."""
    return any(trace(rule.for_rank(rank)).reads_grad_norm for rank in range(6))


def needs_all_gradients(cause: str, remedy: str) -> RuntimeError:
    return RuntimeError(
        f"step_in_backward cannot go with {cause}, which needs all gradients before the first "
        f"parameter is stepped. {remedy}. The safeguard that works inside backward is "
        "max_tensor_grad_norm, which clips each gradient on its own"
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


def _refuse_ddp(groups: Sequence[Group]) -> None:
    """Even on a single rank, DDP puts back the gradients that were freed."""
    own = {id(param) for group in groups for param in group["params"]}
    wrappers = _instances_of(torch.nn.parallel.DistributedDataParallel)
    if any(id(param) in own for wrapper in wrappers for param in wrapper.parameters()):
        raise RuntimeError("step_in_backward cannot go with DistributedDataParallel. Use FSDP2")


def _instances_of(base: type) -> list[Any]:
    """The live instances of `base` and of its subclasses."""
    kinds = [base]
    # The loop also visits what it appends, and so reaches the subclasses of subclasses.
    for kind in kinds:
        kinds += kind.__subclasses__()

    def search() -> list[Any]:
        return [found for found in gc.get_referrers(*kinds) if type(found) in kinds]

    if not search():
        return []
    # What was found may be garbage from an earlier run in this process.
    gc.collect()
    return search()
