"""A property test: whatever is done to an optimizer's tensors between steps, no step goes wrong.

A step either raises and writes nothing, or gives the bits that a new reference optimizer gives on
clean copies of the same values.
"""

import contextlib
import copy
import random

import pytest
import torch

from tests.safety.test_addresses import TRACERS
from tests.support.bits import assert_same_contents
from tests.support.cases import BF16, FP16, FP32, MAIN_STORAGE, REPRESENTATIVES
from tests.support.runs import normal, set_grad, typical
from tests.support.targets import REFERENCE

pytestmark = pytest.mark.base_class

SHAPES = [(6, 6), (6, 6), (40,), ()]


def moved(tensor, others, draw):
    tensor.data = tensor.data.clone()


def moved_to_an_offset(tensor, others, draw):
    offset = draw.randrange(1, 9)
    tensor.data = tensor.new_empty(offset + tensor.numel())[offset:].view_as(tensor).copy_(tensor)


def transposed(tensor, others, draw):
    tensor.data = tensor.data.permute(*range(tensor.ndim)[::-1] or [[]])


def with_gaps(tensor, others, draw):
    tensor.data = tensor.new_zeros(*tensor.shape, 2)[..., 1].copy_(tensor)


def expanded(tensor, others, draw):
    tensor.data = tensor.new_ones(()).expand_as(tensor)


def negated_lazily(tensor, others, draw):
    if tensor.is_floating_point() and tensor.ndim:
        tensor.data = torch._neg_view(tensor.data.neg())


def reshaped(tensor, others, draw):
    tensor.data = tensor.new_ones(draw.choice([(0,), (3,), (36,), (2, 50)]))


def recast(tensor, others, draw):
    if tensor.is_floating_point():
        tensor.data = tensor.data.to(draw.choice([FP32, BF16, FP16]))


def resized(tensor, others, draw):
    storage = tensor.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0).resize_(draw.choice([0, size // 2, max(size - 2, 0), size, size + 64]))
    storage.fill_(0)


def aliased(tensor, others, draw):
    wanted = tensor.shape, tensor.dtype, tensor.device
    alike = [other for other in others if (other.shape, other.dtype, other.device) == wanted]
    tensor.data = draw.choice(alike).data


CHANGES = [moved, moved_to_an_offset, transposed, with_gaps, expanded, negated_lazily]
CHANGES += [reshaped, recast, resized, aliased]


def is_readable(tensor):
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    needed = (tensor.storage_offset() + last + 1) * tensor.element_size() * bool(tensor.numel())
    return not tensor.is_meta and needed <= tensor.untyped_storage().nbytes()


def clean(tensor):
    return tensor.detach().resolve_neg().clone().cpu()


class Victim:
    def __init__(self, target, name, draw):
        self.target, self.name, self.draw = target, name, draw
        self.storage = draw.choice(MAIN_STORAGE)
        self.options = dict(max_grad_norm=draw.choice([None, 1.0]))
        self.run = self._new_run(target).train([1] * draw.randrange(2))
        self.params, self.state = self.run.params, self.run.optimizer.state
        #: The dtype that each parameter had in its last step.
        self.dtypes = {param: param.dtype for param in self.state}

    def _new_run(self, target):
        return typical(target, self.name, SHAPES, self.storage, **self.options)

    def tensors(self, stepped_only=False):
        params = [p for p in self.params if p.grad is not None or not stepped_only]
        own = ([p, p.grad, *self.state.get(p, {}).values()] for p in params)
        return [tensor for tensors in own for tensor in tensors if tensor is not None]

    def new_gradients(self):
        values = normal([p.shape for p in self.params], self.draw.randrange(100))
        for param, value in zip(self.params, values, strict=True):
            if self.draw.random() < 0.7:
                set_grad(param, None if self.draw.random() < 0.2 else value.to(param))

    def meddle(self):
        draw, readable = self.draw, list(filter(is_readable, self.tensors()))
        param, other = draw.choice(self.params), draw.choice(self.params)
        state = self.state.get(param, {})
        key = draw.choice([None, *state])
        match draw.randrange(10):
            case 0 if key:
                del state[key]
            case 1 if key and is_readable(state[key]):
                state[key] = state[key].to(draw.choice(["meta", "cpu", self.target.device]))
            case 2 if other in self.state:
                self.state[param] = draw.choice([copy.copy, lambda same: same])(self.state[other])
            case _:
                with torch.no_grad():
                    draw.choice(CHANGES)(draw.choice(readable), readable, draw)

    def repair(self):
        for param, value in zip(self.params, normal(SHAPES, 0), strict=True):
            param.data = value.to(self.target.device, self.run.dtype)
            set_grad(param, torch.ones_like(param))
        self.state.clear()

    def clean_twin(self):
        """It steps the same parameters. Of their past it knows only their dtypes.

        A master goes on after a cast of its weight, but not after any other change of that weight.
        """
        twin = self._new_run(REFERENCE)
        # Writing the group's count would overwrite the counts that the twin's parameters are given.
        count = twin.optimizer._schema.count
        left_out = "params", count and count.key
        group = self.run.optimizer.param_groups[0]
        twin.optimizer.param_groups[0].update({k: v for k, v in group.items() if k not in left_out})
        earlier_dtypes = twin.optimizer._runner.planner._validator._dtypes
        for param, own in zip(self.params, twin.params, strict=True):
            if param.grad is not None:
                own.data = clean(param)
                own.grad = torch.empty_like(own)
                own.grad.data = clean(param.grad)
                earlier_dtypes[id(own)] = self.dtypes.get(param, param.dtype)
                state = self.state.get(param, {})
                twin.optimizer.state[own] = {key: clean(value) for key, value in state.items()}
        return twin

    def memory(self):
        storages = (t.untyped_storage() for t in self.tensors() if not t.is_meta)
        keys = [{key: id(value) for key, value in state.items()} for state in self.state.values()]
        as_bytes = (torch.empty(0, dtype=torch.uint8, device=s.device).set_(s) for s in storages)
        return keys, [block.tolist() for block in as_bytes]

    def step(self):
        """Return whether the step was taken."""
        sound = all(map(is_readable, self.tensors(stepped_only=True)))
        twin, before = self.clean_twin() if sound else None, self.memory()
        modes = [contextlib.nullcontext, torch.inference_mode, lambda: torch.device("meta")]
        tracer = self.draw.choice(TRACERS) if self.draw.random() < 0.05 else None
        try:
            if tracer:
                tracer(self.run.optimizer.step)
            with self.draw.choice(modes)():
                self.run.optimizer.step()
        except (RuntimeError, TypeError, ValueError) as error:
            message = str(error)
        else:
            assert sound, "a step went over memory that is not there"
            twin.optimizer.step()
            assert_same_contents(stepped(self.run), stepped(twin))
            self.dtypes |= {p: p.dtype for p in self.params if p.grad is not None}
            return True
        assert "parameter" in message or (tracer and "cannot run under" in message), message
        assert self.memory() == before, message
        return False


def stepped(run):
    state = run.optimizer.state
    return {
        f"{key} {index}": value
        for index, param in enumerate(run.params)
        if param.grad is not None
        for key, value in {"param": param, **state[param]}.items()
    }


@pytest.mark.usefixtures("either_snapshot")
def test_a_step_is_right_or_writes_nothing(backend, name, exhaustive):
    seeds = 30 if exhaustive else 6 if name in REPRESENTATIVES else 2
    outcomes = []
    for seed in range(1 if backend.slow else seeds):
        victim = Victim(backend, name, random.Random(f"{name} {backend.id} {seed}"))
        for _ in range(3 if backend.slow else 10):
            victim.new_gradients()
            for _ in range(victim.draw.randrange(4)):
                victim.meddle()
            outcomes.append(victim.step())
            if not outcomes[-1]:
                victim.repair()
                assert victim.step() or victim.step() or victim.step()
    assert backend.slow or set(outcomes) == {True, False}
