"""Under every wrapper, clipping and skipping cover the whole model, or are refused."""

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import fusedopt
from fusedopt.step import in_backward
from tests.support.ranks import on_ranks


def with_gradient(values):
    param = torch.nn.Parameter(torch.ones_like(values))
    param.grad = values
    return param


def under_zero_redundancy(options):
    params = [with_gradient(torch.ones(4, 4)) for _ in range(2)]
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer gives each rank's AdamW"):
        ZeroRedundancyOptimizer(params, fusedopt.AdamW, **options)
    wrapper = ZeroRedundancyOptimizer(params, fusedopt.AdamW)
    wrapper.step()
    assert all(param.lt(1).all() for param in params)
    for key, value in options.items():
        setattr(wrapper.optim, key, value)
    with pytest.raises(ValueError, match="clip or skip on its own"):
        wrapper.optim.step()


@pytest.mark.parametrize(
    "options", [dict(max_grad_norm=1.0), dict(skip_nonfinite=True), dict(skip_spikes=6.0)], ids=str
)
def test_zero_redundancy_is_refused(options):
    on_ranks(2, under_zero_redundancy, options)


def norm_with(gradients, on_sub_mesh):
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("all", "own"))
    own = torch.tensor(gradients[distributed.get_rank()])
    own = distribute_tensor(own, mesh["own"], [Replicate()]) if on_sub_mesh else own
    sharded = distribute_tensor(torch.zeros(4), mesh["all"], [Shard(0)])
    optimizer = fusedopt.SGD([with_gradient(sharded), with_gradient(own)], max_grad_norm=1.0)
    optimizer.step()
    return optimizer.grad_norm.item()


@pytest.mark.parametrize("on_sub_mesh", [False, True])
@pytest.mark.parametrize(
    ("gradients", "squares"),
    [([[3.0], [4.0]], 25), ([[3.0, 4.0], [4.0, 3.0]], 50), ([[3.0], [-3.0]], 18), ([[3.0]] * 2, 9)],
)
def test_tensors_that_differ_between_ranks_all_count(gradients, squares, on_sub_mesh):
    expected = torch.tensor(squares**0.5).item()
    assert on_ranks(2, norm_with, gradients, on_sub_mesh) == [expected] * 2


def lacking_the_last_bucket():
    mesh = init_device_mesh("cpu", (2,))
    params = [torch.nn.Parameter(distribute_tensor(torch.ones(4), mesh, [Shard(0)])) for _ in "ab"]
    optimizer = fusedopt.Lamb(params)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(in_backward, "BUCKET_BYTES", 1)
        used = params[distributed.get_rank() :]
        loss = sum(param.to_local().sum() for param in used)
        with (
            pytest.raises(RuntimeError, match="different parameters"),
            optimizer.step_in_backward(),
        ):
            loss.backward()


def test_every_rank_raises_if_one_lacks_the_last_bucket():
    on_ranks(2, lacking_the_last_bucket)


def late_learner():
    param = with_gradient(torch.zeros(3))
    optimizer = fusedopt.OnebitAdam([param], lr=0.01, freeze_step=2)
    for step in range(30):
        late = float(step >= 5 and distributed.get_rank() == 1)
        param.grad = torch.tensor([1.0, late, 0.0])
        optimizer.step()
    return param.tolist()


def test_one_bit_adam_learns_an_element_whose_first_gradient_comes_late():
    first, second = on_ranks(2, late_learner)
    assert first == second
    assert 0.7 < first[1] < 0.95
    assert first[2] == 1
