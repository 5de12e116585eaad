"""The step beside autograd's threads and streams: inside backward, in a graph, under a scaler."""

import contextlib
import math

import pytest
import torch

import fusedopt
from fusedopt.step import in_backward
from tests.support import graphs
from tests.support.bits import assert_same_contents, parameters_of
from tests.support.runs import assert_same_outcome, normal

pytestmark = pytest.mark.gpu
two_gpus = pytest.mark.gpu(devices=2)


@pytest.fixture(params=[1, 300, 2**25], ids=["each-tensor", "each-layer", "one-bucket"])
def _bucket_size(request, monkeypatch):
    monkeypatch.setattr(in_backward, "BUCKET_BYTES", request.param)


class Training:
    """Two layers, and their optimizer, which steps either inside backward or after it."""

    def __init__(self, inside, places=("cuda", "cuda"), **options):
        torch.manual_seed(0)
        self.inside, self.layers = inside, [torch.nn.Linear(8, 8).to(place) for place in places]
        params = [param for layer in self.layers for param in layer.parameters()]
        self._start = [param.detach().clone() for param in params]
        self.optimizer = fusedopt.FusedAdam(params, lr=0.01, **options)

    def loss(self, x, layers=slice(None)):
        for layer in self.layers[layers]:
            x = layer(x.to(layer.weight.device)).tanh()
        return x.square().sum()

    def step(self, loss):
        with self.optimizer.step_in_backward() if self.inside else contextlib.nullcontext():
            loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def assert_same_as(self, other):
        assert_same_contents(self.optimizer, other.optimizer)
        for param, start in zip(parameters_of(self.optimizer), self._start, strict=True):
            assert param.isfinite().all()
            assert not torch.equal(param, start)


def batch(seed):
    return normal([(4, 8)], seed)[0]


@pytest.mark.usefixtures("_bucket_size")
@pytest.mark.parametrize(
    "places",
    [
        ("cpu", "cuda:0"),
        pytest.param(("cuda:0", "cuda:1"), marks=two_gpus),
        pytest.param(("cuda:1", "cuda:1"), marks=two_gpus),
    ],
    ids="+".join,
)
def test_inside_backward_across_devices(places):
    inside, after = (Training(way, places, track_norms=True) for way in (True, False))
    for training in (inside, after):
        for seed in range(3):
            training.step(training.loss(batch(seed)))
    inside.assert_same_as(after)
    assert inside.optimizer.tensor_norms() == after.optimizer.tensor_norms()
    # Each bucket's norm is rounded before they are combined.
    norms = [training.optimizer.grad_norm.cpu() for training in (inside, after)]
    torch.testing.assert_close(*norms, rtol=2e-7, atol=0)


def overwrite_freed_memory(stream):
    """As a prefetch would, which has no reason to wait for the optimizer's stream."""
    with torch.cuda.stream(stream):
        blocks = [torch.full((8, 8), math.nan, device="cuda") for _ in range(64)]
    torch.cuda.synchronize()
    return blocks


@pytest.mark.usefixtures("_bucket_size")
@pytest.mark.parametrize("on_the_side", ["a branch", "an earlier micro-batch"])
def test_gradients_from_a_side_stream_live_until_they_are_read(gpu, on_the_side):
    inside, after = (Training(way, backend=gpu.backend) for way in (True, False))
    x, side = batch(0).cuda(), torch.cuda.Stream()
    for training in (inside, after):
        for _ in range(3):
            if on_the_side == "a branch":
                with graphs.on_side_stream(side):
                    branch = training.loss(x, slice(1))
                training.step(branch + training.loss(x, slice(1, 2)))
                del branch
            else:
                with graphs.on_side_stream(side):
                    training.loss(2 * x).backward()
                training.step(training.loss(x))
            if training.inside:
                overwrite_freed_memory(side)
            torch.cuda.synchronize()
    inside.assert_same_as(after)


@pytest.mark.usefixtures("_bucket_size")
def test_gradients_that_a_hook_announces_from_a_side_stream(gpu):
    """FSDP2 does this: it sets `.grad` and calls the hooks itself, on its own stream."""
    inside, after = (Training(way, backend=gpu.backend) for way in (True, False))
    side = torch.cuda.Stream()
    for training in (inside, after):
        params = parameters_of(training.optimizer)
        grads = [grad.cuda() for grad in normal([param.shape for param in params], 1)]

        def announce(_, params=params, grads=grads):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.cuda._sleep(100_000_000)
                for param, grad in zip(params, grads, strict=True):
                    param.grad = 2 * grad
                    for hook in (param._post_accumulate_grad_hooks or {}).values():
                        hook(param)

        (loss := torch.ones((), device="cuda", requires_grad=True)).register_hook(announce)
        if training.inside:
            training.step(loss)
        else:
            loss.backward()
            torch.cuda.current_stream().wait_stream(side)
            training.optimizer.step()
        torch.cuda.synchronize()
    inside.assert_same_as(after)


@pytest.mark.usefixtures("_bucket_size")
@pytest.mark.parametrize("inside", [False, pytest.param(True, marks=pytest.mark.simulate_triton)])
def test_a_whole_iteration_in_one_graph(gpu, inside):
    options = dict(capturable=True, track_norms=True, backend=gpu.backend)
    graphed, eager = Training(inside, **options), Training(inside, **options)
    for training in (graphed, eager):
        x = batch(0).cuda()
        schedule = torch.optim.lr_scheduler.ExponentialLR(training.optimizer, 0.5)

        def iterate(training=training, x=x):
            training.step(training.loss(x))

        with graphs.on_side_stream():
            iterate()
        action = graphs.capture(iterate) if training is graphed else iterate
        for seed in (1, 2, 3):
            x.copy_(batch(seed))
            action()
            schedule.step()
        assert training.optimizer.param_groups[0]["step"] == 4
    graphed.assert_same_as(eager)
    assert_same_outcome(graphed.optimizer, eager.optimizer)


@pytest.mark.parametrize(
    ("places", "is_graphed"),
    [
        (("cuda", "cuda"), False),
        (("cuda", "cuda"), True),
        pytest.param(("cuda:1", "cuda:0"), False, marks=two_gpus),
    ],
    ids=["eager", "graphed", "two-gpus"],
)
def test_a_scaler_leaves_the_skip_to_the_gpu(gpu, places, is_graphed):
    """The twin is not capturable, so its scaler unscales, waits and skips by itself."""
    options = dict(max_grad_norm=1.0, backend=gpu.backend)
    fused, twin = (Training(False, places, capturable=way, **options) for way in (True, False))
    for training in (fused, twin):
        scaler, x = torch.amp.GradScaler(), batch(0).to(places[0])

        def iterate(training=training, scaler=scaler, x=x):
            training.optimizer.zero_grad()
            scaler.scale(training.loss(x)).backward()
            scaler.step(training.optimizer)
            scaler.update()

        with graphs.on_side_stream():
            iterate()
        action = graphs.capture(iterate) if is_graphed and training is fused else iterate
        for seed in (1, 2, 3, 4):
            x.copy_(batch(seed) * (math.nan if seed == 2 else 1))
            with graphs.no_waiting() if training is fused else contextlib.nullcontext():
                action()
        assert training.optimizer.param_groups[0]["step"] == 4
    fused.assert_same_as(twin)
