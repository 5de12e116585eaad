"""Steps buckets of parameters during the backward pass, and frees their gradients."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fusedopt import devices
from fusedopt._torch import after_backward, came_from_backward, disable_dynamo, local
from fusedopt.distributed.dtensors import is_dtensor
from fusedopt.distributed.meshes import Meshes
from fusedopt.plan.options import OptionTable
from fusedopt.state.offload.gradient import in_memory
from fusedopt.state.types import Change, Group, States, parameter_names
from fusedopt.step import backward_refusals as refusals, signals
from fusedopt.step.guard import Guard
from fusedopt.step.inputs import Listing
from fusedopt.step.rank_check import RankCheck
from fusedopt.step.runner import Runner, skip_flag

#: A bucket is stepped once its gradients fill this many bytes. By calculation, an H100 then needs
#: about 0.1 ms for each bucket, which leaves the host time to launch the next.
BUCKET_BYTES = 2**25

WORK = "a step inside backward"


@dataclass
class _Bucket:
    param_indices: list[int] = field(default_factory=list)
    nbytes: int = 0


class InBackward:
    """What an optimizer keeps from one step inside backward to the next."""

    def __init__(self, whole: Runner) -> None:
        #: The runner of ordinary steps. The buckets share all that it has validated.
        self._whole = whole
        #: The nth bucket of every pass has the same runner, and so reuses its plan.
        self._runners: list[Runner] = []
        #: Whether the script is within a block of `step_in_backward`.
        self.is_open = False
        #: If the last step was inside backward: the runners of its buckets, and its parameters.
        self.last_runners: Sequence[Runner] = ()
        self.stepped: Sequence[Tensor] = ()

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        # A signal's handler that ran between two buckets could only save half a step.
        with signals.postponed():
            with self._whole.guard.lock:
                if self.is_open:
                    raise RuntimeError("this optimizer is already within step_in_backward")
                self.is_open = True
            try:
                yield
            finally:
                self.is_open = False

    def stepping(
        self,
        groups: Sequence[Group],
        states: States,
        options: OptionTable,
        is_final: bool,
        finish: Change | None,
    ) -> contextlib.AbstractContextManager[None]:
        """A block in which each gradient is used as it arrives. Raises if that would be wrong.

        `is_final` is the user's promise that no scaler and no other rank changes a gradient.
        """
        refusals.refuse_what_needs_all_gradients(options)
        if not is_final:
            refusals.refuse_replicas(groups, "step_in_backward")
        whole, skips = self._whole, bool(options.settings.skip_nonfinite)
        go_on = functools.partial(whole.guard.leave_unfinished, WORK)
        versions = [options.versions[i] for i, group in enumerate(groups) for _ in group["params"]]

        def step_bucket(number: int, params: Mapping[int, Tensor]) -> Runner:
            if number == 0 and not is_final:
                refusals.refuse_scalers_and_ddp(groups)
            if number == len(self._runners):
                self._runners.append(whole.for_part())
            rows = [
                (index, versions[index], id(param), param, in_memory(grad), states.get(param))
                for index, param in params.items()
                if (grad := param.grad) is not None
            ]
            listing = Listing(rows, len(versions))
            self._runners[number].step(groups, states, options, listing, skips, finish=go_on)
            self.stepped = step.stepped
            return self._runners[number]

        def confirm_end() -> None:
            if (options.needs_norms or skips) and (meshes := Meshes.of_groups(groups)):
                RankCheck().confirm_end(meshes)

        def count() -> None:
            self.last_runners = step.runners
            if (skipped := skip_flag(step.runners)) is not None and whole.history:
                whole.history.count(skipped)
            if whole.counts:
                whole.counts.advance(groups, skipped, options.settings)
            if finish:
                finish()

        _all_in_backward.add(self)
        step = BackwardStep(groups, whole.guard, step_bucket, confirm_end, one_by_one=skips)
        return step.hooked(count)

    def forget_last_step(self) -> None:
        self.last_runners = self.stepped = ()


_all_in_backward = weakref.WeakSet[InBackward]()


def refuse_late_clipping(params: Sequence[Tensor]) -> None:
    """Raise if a step inside backward has already used and freed the gradients of `params`."""
    for owner in _all_in_backward:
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

    `step_bucket` gets the bucket's number, and its parameters by their indices, in order.
    `confirm_end` follows the last bucket. With `one_by_one`, each tensor is a bucket of its own.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        guard: Guard,
        step_bucket: Callable[[int, Mapping[int, Tensor]], Runner],
        confirm_end: Callable[[], None],
        one_by_one: bool,
    ) -> None:
        self._groups, self._guard, self._step_bucket = groups, guard, step_bucket
        self._confirm_end, self._one_by_one = confirm_end, one_by_one
        self._params: list[Tensor] = [param for group in groups for param in group["params"]]
        #: A tied weight may be listed twice, and is stepped under its first index.
        self._indices = {id(p): i for i, p in reversed(list(enumerate(self._params)))}
        #: The gradients that wait to be stepped. Each stream needs its own bucket, because a kernel
        #: is ordered only after the gradients that its own stream produced.
        self._waiting: dict[Hashable, _Bucket] = {}
        self._is_ending_queued = False
        self._arrived: set[int] = set()
        self._has_met_twice = False
        #: The runner of each bucket that has been stepped, and the parameters of those buckets.
        self.runners: list[Runner] = []
        self.stepped: list[Tensor] = []

    @contextlib.contextmanager
    def hooked(self, finish: Callable[[], None]) -> Iterator[None]:
        """Step gradients as they arrive within the block. Then step the rest, and call `finish`."""
        try:
            with contextlib.ExitStack() as hooks:
                for param_index in self._indices.values():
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
            left = sorted(i for i in self._indices.values() if self._params[i].grad is not None)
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
        params = {index: self._params[index] for index in sorted(param_indices)}
        self.runners.append(self._step_bucket(len(self.runners), params))
        self.stepped += params.values()
        for param in params.values():
            if (grad := param.grad) is not None:
                devices.keep_until_read(local(grad))
            param.grad = None

    def _twice(self, param_index: int) -> RuntimeError:
        self._has_met_twice = True
        return RuntimeError(
            f"{parameter_names(self._groups)[param_index]} got a gradient twice in "
            "step_in_backward, so a step would use only part of it. That happens under reentrant "
            "checkpointing (pass use_reentrant=False), with two backward passes (put only the last "
            "in the block), and under DistributedDataParallel (use FSDP2)"
        )


def _wait_if_offloaded(grad: Any) -> None:
    """Wait for a gradient that FSDP2's CPU offload is copying from the GPU.

    Before torch 2.13, FSDP2 calls the hooks once it has queued that copy on the current stream.
    """
    if is_dtensor(grad) and devices.is_host(local(grad).device):
        devices.finish(devices.stream_of(torch.device(grad.device_mesh.device_type)))
