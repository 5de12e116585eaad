"""Steps buckets of parameters during the backward pass, and frees their gradients."""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fusedopt import devices
from fusedopt._torch import after_backward, came_from_backward, disable_dynamo, has_scaled, local
from fusedopt.distributed.dtensors import is_dtensor
from fusedopt.distributed.flattening import has_several_ranks
from fusedopt.plan.options import OptionTable
from fusedopt.state.types import Group, States, parameter_names
from fusedopt.step.guard import Guard
from fusedopt.step.runner import Runner

#: A bucket is stepped once its gradients fill this many bytes. By calculation, an H100 then needs
#: about 0.1 ms for each bucket, which leaves the host time to launch the next.
BUCKET_BYTES = 2**25

WORK = "a step inside backward"
_OVERRIDE = "call step_in_backward(gradients_are_final=True)"


@dataclass
class _Bucket:
    param_indices: list[int] = field(default_factory=list)
    nbytes: int = 0


class BucketRunners:
    """Keeps a stepper for each bucket, so that the nth bucket of every pass reuses its plan."""

    def __init__(self, template: Runner, guard: Guard) -> None:
        self._template, self._guard, self._runners = template, guard, list[Runner]()
        #: The process's gradient scalers, and the `_census` that followed the search for them.
        self._scalers = weakref.WeakSet[Any]()
        self._last_census: object = None
        #: The parameters of the last step, if that was inside backward.
        self.stepped: Sequence[Tensor] = ()

    def _refuse_scalers_and_ddp(self, groups: Sequence[Group]) -> None:
        """Neither contacts the optimizer before the backward pass, so this searches the heap.

        The search takes too long for every step, so it is repeated only if the census has changed.
        """
        if self._census() != self._last_census:
            _refuse_ddp(groups)
            self._scalers = weakref.WeakSet(_instances_of(torch.amp.GradScaler))
            self._last_census = self._census()
        if any(map(has_scaled, self._scalers)):
            raise needs_all_gradients("a GradScaler", f"If it serves another model, {_OVERRIDE}")

    def _census(self) -> object:
        """Changes when a scaler or a DDP is made, since each instance refers to its class."""
        kinds = _with_subclasses(torch.amp.GradScaler, torch.nn.parallel.DistributedDataParallel)
        return len(self._scalers), list(map(sys.getrefcount, kinds))

    def new_step(
        self, groups: Sequence[Group], states: States, options: OptionTable, is_final: bool
    ) -> BackwardStep:
        """Check that this optimizer can step inside backward, and return the new step.

        `is_final` is the user's promise that no scaler and no other rank changes a gradient.
        """
        _refuse_what_needs_all_gradients(options)
        if not is_final:
            _refuse_replicas(groups)

        skips = bool(options.settings.skip_nonfinite)
        go_on = functools.partial(self._guard.leave_unfinished, WORK)

        def step_bucket(number: int, grads: list[Tensor | None]) -> Runner:
            if number == 0 and not is_final:
                self._refuse_scalers_and_ddp(groups)
            if number == len(self._runners):
                self._runners.append(self._template.sibling())
            self._runners[number].step(groups, states, options, grads, skips, finish=go_on)
            self.stepped = step.stepped
            return self._runners[number]

        def confirm_end() -> None:
            if options.needs_norms or skips:
                self._template.sibling().confirm_end(groups)

        _every_bucket_steppers.add(self)
        step = BackwardStep(groups, self._guard, step_bucket, confirm_end, one_by_one=skips)
        return step


_every_bucket_steppers = weakref.WeakSet[BucketRunners]()


def refuse_late_clipping(params: Sequence[Tensor]) -> None:
    """Raise if a step inside backward has already used and freed the gradients of `params`."""
    for owner in _every_bucket_steppers:
        stepped = set(map(id, owner.stepped))
        own = [param for param in params if id(param) in stepped]
        if own and all(param.grad is None for param in own):
            raise RuntimeError(
                "step_in_backward has already used and freed these gradients, so they cannot be "
                "clipped or measured. Pass max_tensor_grad_norm, and read optimizer.grad_norm"
            )


class BackwardStep:
    """One step, spread over one backward pass.

    Autograd calls the hooks from threads of its own, so the guard's lock is held for one bucket at
    a time. Between buckets, the guard says that the step is unfinished.

    `step_bucket` gets the bucket's number, and a gradient or None for every parameter.
    `confirm_end` follows the last bucket. With `one_by_one`, each tensor is a bucket of its own.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        guard: Guard,
        step_bucket: Callable[[int, list[Tensor | None]], Runner],
        confirm_end: Callable[[], None],
        one_by_one: bool,
    ) -> None:
        self._groups, self._guard, self._step_bucket = groups, guard, step_bucket
        self._confirm_end, self._one_by_one = confirm_end, one_by_one
        self._params: list[Tensor] = [param for group in groups for param in group["params"]]
        #: A tied weight may be listed twice, and is stepped at its first position.
        self._positions = {id(p): i for i, p in reversed(list(enumerate(self._params)))}
        #: The gradients that wait to be stepped. Each stream needs its own bucket, because a kernel
        #: is ordered only after the gradients that its own stream produced.
        self._waiting: dict[Hashable, _Bucket] = {}
        self._is_ending_queued = False
        self._arrived: set[int] = set()
        self._has_met_twice = False
        #: The stepper of each bucket that has been stepped, and the parameters of those buckets.
        self.runners: list[Runner] = []
        self.stepped: list[Tensor] = []

    @contextlib.contextmanager
    def hooked(self, finish: Callable[[], None]) -> Iterator[None]:
        """Step gradients as they arrive within the block. Then step the rest, and call `finish`."""
        try:
            with contextlib.ExitStack() as hooks:
                for param_index in self._positions.values():
                    if (param := self._params[param_index]).requires_grad:
                        hook = functools.partial(self._receive, param_index)
                        hooks.callback(param.register_post_accumulate_grad_hook(hook).remove)
                yield
        except BaseException as error:
            # An error that comes after a whole backward pass does not spoil the step.
            if self.runners and not (self._has_met_twice or came_from_backward(error)):
                self._end(finish)
            raise
        self._end(finish)

    def _end(self, finish: Callable[[], None]) -> None:
        with self._guard.lock:
            self._step_waiting()
            # Earlier micro-batches may have left gradients on parameters that this pass missed.
            left = sorted(i for i in self._positions.values() if self._params[i].grad is not None)
            # A gradient that was stepped and freed is back only if something has assigned it.
            if again := self._arrived.intersection(left):
                raise self._twice(min(again))
            self._step(left)
            self._confirm_end()
            if self.runners:
                with self._guard.writing(WORK):
                    finish()

    # Compiled autograd would otherwise trace the hook.
    @disable_dynamo
    def _receive(self, param_index: int, param: Tensor) -> None:
        if (grad := param.grad) is None:
            return
        _wait_if_offloaded(grad)
        with self._guard.lock:
            if param_index in self._arrived:
                raise self._twice(param_index)
            self._arrived.add(param_index)
            if not self._is_ending_queued:
                # Code that follows `backward()` in the block must not meet unused gradients.
                after_backward(self._step_waiting)
                self._is_ending_queued = True
            bucket = self._waiting.setdefault(stream := devices.stream_of(grad.device), _Bucket())
            bucket.param_indices.append(param_index)
            # For a DTensor this is the whole size, so all ranks end their buckets alike.
            bucket.nbytes += grad.numel() * grad.element_size()
            if bucket.nbytes >= BUCKET_BYTES or self._one_by_one:
                self._step(self._waiting.pop(stream).param_indices)

    def _step_waiting(self) -> None:
        """Step the buckets that have not filled up, on the current stream."""
        with self._guard.lock:
            waiting, self._waiting, self._is_ending_queued = self._waiting, {}, False
            for stream in waiting:
                devices.wait_for(stream)
            self._step(
                [param_index for bucket in waiting.values() for param_index in bucket.param_indices]
            )

    def _step(self, param_indices: Sequence[int]) -> None:
        for bucket in [[each] for each in param_indices] if self._one_by_one else [param_indices]:
            if bucket:
                self._step_together(bucket)

    def _step_together(self, param_indices: Sequence[int]) -> None:
        grads: list[Tensor | None] = [None] * len(self._params)
        for param_index in param_indices:
            grads[param_index] = self._params[param_index].grad
        self.runners.append(self._step_bucket(len(self.runners), grads))
        self.stepped += map(self._params.__getitem__, param_indices)
        for param_index in param_indices:
            if (grad := grads[param_index]) is not None:
                devices.keep_until_read(local(grad))
            self._params[param_index].grad = None

    def _twice(self, param_index: int) -> RuntimeError:
        self._has_met_twice = True
        return RuntimeError(
            f"{parameter_names(self._groups)[param_index]} got a gradient twice in "
            "step_in_backward, so a step would use only part of it. That happens under reentrant "
            "checkpointing (pass use_reentrant=False), and with two backward passes (put only the "
            "last in the block)"
        )


def _wait_if_offloaded(grad: Any) -> None:
    """Wait for a gradient that FSDP2's CPU offload is copying from the GPU.

    Before torch 2.13, FSDP2 calls the hooks once it has queued that copy on the current stream.
    """
    if is_dtensor(grad) and devices.is_host(local(grad).device):
        devices.finish(devices.stream_of(torch.device(grad.device_mesh.device_type)))


def _refuse_what_needs_all_gradients(options: OptionTable) -> None:
    if options.clips_jointly:
        raise needs_all_gradients("max_grad_norm", "Set it to None; FusedLAMB sets it by default")
    if options.settings.skip_spikes:
        raise needs_all_gradients("skip_spikes", "Switch it off")
    if options.reads_grad_norm:
        raise needs_all_gradients("a rule that reads x.grad_norm", "Take an ordinary step")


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
    if has_several_ranks():
        params = (param for group in groups for param in group["params"])
        plain = (i for i, p in enumerate(params) if p.requires_grad and not is_dtensor(p))
        if (param_index := next(plain, None)) is not None:
            raise RuntimeError(
                f"{parameter_names(groups)[param_index]} is no DTensor, and under "
                "DistributedDataParallel or ZeRO, step_in_backward would use its gradient before "
                f"the ranks have averaged it. Use FSDP2. If it needs no averaging, {_OVERRIDE}"
            )


def _refuse_ddp(groups: Sequence[Group]) -> None:
    """Even on a single rank, DDP puts back the gradients that were freed."""
    own = {id(param) for group in groups for param in group["params"]}
    wrappers = _instances_of(torch.nn.parallel.DistributedDataParallel)
    if any(id(param) in own for wrapper in wrappers for param in wrapper.parameters()):
        raise RuntimeError("step_in_backward cannot go with DistributedDataParallel. Use FSDP2")


def _with_subclasses(*bases: type) -> list[type]:
    kinds = list(bases)
    # The loop also visits what it appends, and so reaches the subclasses of subclasses.
    for kind in kinds:
        kinds += kind.__subclasses__()
    return kinds


def _instances_of(base: type) -> list[Any]:
    """The live instances of `base` and of its subclasses."""
    kinds = _with_subclasses(base)

    def search() -> list[Any]:
        return [found for found in gc.get_referrers(*kinds) if type(found) in kinds]

    if not search():
        return []
    # What was found may be garbage from an earlier run in this process.
    gc.collect()
    return search()
