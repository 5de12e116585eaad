"""Subclasses of apex's `FusedAdam` that have a step of their own.

fairseq and NeMo do not install beside the torch of these tests. The two classes here are stand-ins
that make the same calls as fairseq's `FusedAdamV2` and NeMo's `MegatronFusedAdam`, and were checked
against those sources.
"""

import math

import pytest
import torch

import fusedopt
from fusedopt.compat import apex, transformer_engine
from tests.support.bits import assert_same_bits
from tests.support.runs import normal, resume, saved, typical
from tests.support.targets import CPU

pytestmark = pytest.mark.filterwarnings("ignore:GradScaler is going to stop:FutureWarning")


def with_moments(optimizer, params):
    """As both libraries do, this creates the moments only for a state that is empty."""
    for param in params:
        if not optimizer.state[param]:
            for name in ("exp_avg", "exp_avg_sq"):
                optimizer.state[param][name] = torch.zeros_like(param, dtype=torch.float32)
    return [[optimizer.state[p][name] for p in params] for name in ("exp_avg", "exp_avg_sq")]


def numbers_of(optimizer, group):
    switches = optimizer.adam_w_mode, int(group["bias_correction"])
    return (
        group["lr"],
        *group["betas"],
        group["eps"],
        group["step"],
        *switches,
        group["weight_decay"],
    )


class LikeFairseq(fusedopt.FusedAdam):
    def step(self):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            params = group["params"]
            wide = [param.data.float() for param in params]
            lists = [[p.grad.data.float() for p in params], wide, *with_moments(self, params)]
            op, flag = self.multi_tensor_adam, self._dummy_overflow_buf
            apex.multi_tensor_applier(op, flag, lists, *numbers_of(self, group))
            for param, value in zip(params, wide, strict=True):
                param.data.copy_(value)


class LikeNemo(fusedopt.FusedAdam):
    def step(self, closure=None, grad_scaler=None):
        if not self.master_weights:
            return super().step(closure=closure, grad_scaler=grad_scaler)
        apply, flag = apex.multi_tensor_applier, self._dummy_overflow_buf
        for group, masters in zip(self.param_groups, self.param_groups_master, strict=True):
            if "step" in group:
                group["step"] += (flag != 1).int()
            else:
                group["step"] = torch.ones(1, dtype=torch.int32)
            params, inv_scale = group["params"], torch.ones(1)
            grads = [param.grad.data for param in params]
            norm, _ = apply(apex.multi_tensor_unscale_l2norm, flag, [grads], inv_scale, False)
            assert norm > 0
            lists = [grads, [p.data for p in params], *with_moments(self, params)]
            lists.append([master.data for master in masters["params"]])
            op = self.multi_tensor_adam_capturable_master
            apply(op, flag, lists, *numbers_of(self, group), inv_scale)
        return None


def run_of(kind, dtype, **options):
    run = typical(CPU, "FusedAdam")
    run.dtype = run.grad_dtype = dtype
    run.params = [torch.nn.Parameter(param.detach().to(dtype)) for param in run.params]
    run.optimizer = kind(run.params, lr=1e-3, weight_decay=0.1, **options)
    return run


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("kind", [LikeFairseq, LikeNemo])
@pytest.mark.parametrize("saved_at", [1, 3])
def test_it_trains_and_resumes_as_the_base_class_does(kind, dtype, saved_at):
    # fairseq's step rounds the weights itself, to nearest.
    options = dict(stochastic_rounding=False)
    options |= dict(capturable=True, master_weights=True) if kind is LikeNemo else {}
    expected = run_of(fusedopt.FusedAdam, dtype, **options).train(range(8))
    first = run_of(kind, dtype, **options).train(range(saved_at))
    second = resume(run_of(kind, dtype, **options), saved(first))
    for run in (first, second):
        run.train(range(saved_at, 8))
        for own, other in zip(run.params, expected.params, strict=True):
            assert_same_bits(own, other)


@pytest.mark.parametrize("unscales_first", [False, True])
def test_a_scaler_that_passes_itself_to_the_step(unscales_first):
    runs = [run_of(kind, torch.float32, capturable=True) for kind in (LikeNemo, fusedopt.FusedAdam)]
    for run in runs:
        scaler = torch.amp.GradScaler("cpu")
        for factor in (1, math.inf, 2):
            run.optimizer.zero_grad()
            scaler.scale(sum(p.square().sum() for p in run.params) * factor).backward()
            if unscales_first:
                scaler.unscale_(run.optimizer)
            scaler.step(run.optimizer)
            scaler.update()
        assert (scaler.get_scale(), run.optimizer.param_groups[0]["step"]) == (2**15, 2)
    own, other = (run.optimizer.state[run.params[0]]["exp_avg"] for run in runs)
    assert_same_bits(own, other)


@pytest.mark.parametrize(
    "kind", [fusedopt.FusedAdam, fusedopt.FusedLAMB, transformer_engine.FusedAdam]
)
def test_attributes_can_be_assigned(kind):
    optimizer, flag = kind([torch.ones(2, dtype=torch.float16)]), torch.ones(1)
    assert optimizer._step_supports_amp_scaling
    optimizer._dummy_overflow_buf, optimizer._step_supports_amp_scaling = flag, False
    optimizer.multi_tensor_adam = optimizer.multi_tensor_l2norm = print
    assert (optimizer._dummy_overflow_buf, optimizer._step_supports_amp_scaling) == (flag, False)


@pytest.mark.parametrize("how", ["assigned", "written in place"])
def test_the_step_uses_the_masters_that_a_subclass_gives_it(how):
    run = run_of(fusedopt.FusedAdam, torch.float16, master_weights=True)
    exact = normal([param.shape for param in run.params], 0)
    if how == "assigned":
        run.optimizer.param_groups_master = assigned = [{"params": exact}]
        assert run.optimizer.param_groups_master is assigned
    for master, value in zip(run.optimizer.param_groups_master[0]["params"], exact, strict=True):
        master.copy_(value)
    expected = run_of(fusedopt.FusedAdam, torch.float32)
    expected.step([grad.half().float() for grad in normal([p.shape for p in run.params], 1)])
    masters = run.train([1]).optimizer.param_groups_master[0]["params"]
    assert_same_bits(masters[0], expected.params[0].detach())
