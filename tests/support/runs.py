"""Feeds the same numbers to a target and to the reference."""

import io

import torch

from tests.support.bits import assert_same_bits, assert_same_contents, parameters_of
from tests.support.cases import EIGHT_BIT_STORAGE, STORAGE, TYPICAL
from tests.support.targets import REFERENCE

GUARD = 16


def normal(shapes, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def set_grad(param, grad):
    """Also of another dtype, which older torch allows only through `.data`."""
    if grad is None or grad.dtype == param.dtype:
        param.grad = grad
    elif hasattr(param, "grad_dtype"):
        param.grad_dtype = None
        param.grad = grad
    else:
        param.grad = torch.empty_like(param)
        param.grad.data = grad


class Run:
    """An optimizer over views into guarded buffers, each `offset` elements off alignment."""

    def __init__(self, target, name, values, storage="fp32", groups=None, offset=0, **options):
        self.target, self.offset = target, offset
        self.dtype, self.grad_dtype, keywords = (STORAGE | EIGHT_BIT_STORAGE)[storage]
        self._guards = []
        self.params = [torch.nn.Parameter(self._placed(v, self.dtype, offset)) for v in values]
        params = self.params if groups is None else groups(self.params)
        self.optimizer = target.optimizer(name, params, **{**options, **keywords})

    def _placed(self, values, dtype, offset):
        if offset == 0:
            # Its own allocation, so that AddressSanitizer knows where it ends.
            return values.to(self.target.device, dtype, copy=True)
        start, end = GUARD + offset, GUARD + offset + values.numel()
        buffer = torch.full((end + GUARD,), 7.0, dtype=dtype, device=self.target.device)
        self._guards += [buffer[:start], buffer[end:]]
        return buffer[start:end].view(values.shape).copy_(values)

    def step(self, grads):
        for param, grad in zip(self.params, grads, strict=True):
            placed = None if grad is None else self._placed(grad, self.grad_dtype, 3 * self.offset)
            set_grad(param, placed)
        self.optimizer.step()
        assert all((guard == 7).all() for guard in self._guards), "a neighbour was overwritten"
        for param, grad in zip(self.params, grads, strict=True):
            if grad is not None:
                assert_same_bits(param.grad, grad.to(self.grad_dtype), "the gradient")
        return self

    def train(self, seeds):
        for seed in seeds:
            self.step(normal([param.shape for param in self.params], seed))
        return self


def typical(target, name, shapes=((5, 7), (3,)), storage="fp32", **options):
    return Run(target, name, normal(shapes, 0), storage, **{**TYPICAL[name], **options})


def pair(target, name, *args, **options):
    """The same run twice, to treat in two ways that must end alike."""
    return typical(target, name, *args, **options), typical(target, name, *args, **options)


def assert_same_outcome(actual, expected, when=""):
    assert_same_contents(actual, expected, when)
    for name in ("grad_norm", "step_skipped"):
        own, other = getattr(actual, name), getattr(expected, name)
        assert (own is None) == (other is None), name
        if own is not None:
            assert_same_bits(own, other, f"{name} {when}")
    if actual.track_norms and expected.track_norms:
        # As text, a NaN equals a NaN.
        assert repr(actual.tensor_norms()) == repr(expected.tensor_norms()), when


def assert_parity(target, name, values, gradients, **settings):
    """Compare after every step. Returns the reference's run."""
    run, reference = (Run(t, name, values, **settings) for t in (target, REFERENCE))
    for step, grads in enumerate(gradients, 1):
        for each in (run, reference):
            each.step(grads)
        assert_same_outcome(run.optimizer, reference.optimizer, f"after step {step}")
    return reference


def assert_moved(run, values):
    """So that two optimizers that do nothing, or make all NaN, cannot pass for equal."""
    for param, value in zip(parameters_of(run.optimizer), values, strict=True):
        now = run.optimizer.master_param(param).cpu()
        assert now.isfinite().all()
        assert param.numel() < 8 or not torch.equal(now, value.to(param.dtype).float())


def saved(run):
    """A checkpoint that has been through a file."""
    file = io.BytesIO()
    torch.save(
        {"weights": [p.detach() for p in run.params], "optimizer": run.optimizer.state_dict()}, file
    )
    file.seek(0)
    return torch.load(file, weights_only=True)


def resume(run, checkpoint):
    """The optimizer first: it must not count on the weights being in place."""
    run.optimizer.load_state_dict(checkpoint["optimizer"])
    for param, weight in zip(run.params, checkpoint["weights"], strict=True):
        param.data.copy_(weight)
    return run
