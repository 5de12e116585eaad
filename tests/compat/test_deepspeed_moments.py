"""The dtype of the moments in DeepSpeed's classes follows the parameters that they step."""

import copy

import pytest
import torch

from fusedopt.compat import deepspeed as ours
from tests.distributed.test_deepspeed import OPTIONS, import_deepspeed, on_two_ranks, steps
from tests.support.bits import assert_same_bits
from tests.support.cases import BF16, FP16, FP32
from tests.support.models import network, weights

MOMENTS = ("exp_avg", "exp_avg_sq")
NARROW = dict(fp32_optimizer_states=False)


def moment_dtypes(optimizer):
    return {state[key].dtype for state in optimizer.state.values() for key in MOMENTS}


@pytest.mark.parametrize(
    ("kind", "options", "dtypes", "expected"),
    [
        (ours.FusedAdam, {}, [BF16], BF16),
        (ours.FusedAdam, {}, [FP32], FP32),
        (ours.FusedAdam, {}, [FP16], FP32),
        (ours.FusedAdam, {}, [BF16, FP32], FP32),
        (ours.FusedAdam, dict(state_dtype=FP32), [BF16], FP32),
        (ours.FusedAdam, dict(master_weights=True), [BF16], FP32),
        (ours.DeepSpeedCPUAdam, {}, [BF16], FP32),
        (ours.DeepSpeedCPUAdam, NARROW, [BF16, FP16], BF16),
        (ours.DeepSpeedCPUAdam, NARROW, [FP32], FP32),
    ],
)
@pytest.mark.parametrize("built_on", [BF16, FP32])
def test_the_parameters_at_the_step_decide(kind, options, dtypes, expected, built_on):
    optimizer = copy.deepcopy(kind([torch.ones(3, dtype=built_on)], **options))
    params = optimizer.param_groups[0]["params"] = [torch.ones(3, dtype=own) for own in dtypes]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    assert moment_dtypes(optimizer) == {expected}


def in_the_engine(stage, offload, narrow, folder):
    ours.install()

    def build():
        zero = {"stage": stage, "reduce_bucket_size": 1000}
        zero |= {"allgather_bucket_size": 1000} if stage < 3 else {"sub_group_size": 100}
        zero |= {"offload_optimizer": {"device": "cpu"}} if offload else {}
        bf16 = dict(
            enabled=True, bf16_master_weights_and_grads=narrow, bf16_optimizer_states=narrow
        )
        config = dict(train_micro_batch_size_per_gpu=16, zero_optimization=zero, bf16=bf16)
        config["optimizer"] = {"type": "AdamW", "params": OPTIONS}
        model = network(BF16)
        return import_deepspeed().initialize(
            model=model, model_parameters=model.parameters(), config=config
        )[0]

    engine, resumed = build(), build()
    steps(engine, range(3))
    engine.save_checkpoint(folder)
    resumed.load_checkpoint(folder)
    results = steps(engine, range(3, 6)), steps(resumed, range(3, 6))
    return moment_dtypes(engine.optimizer.optimizer), *results


@pytest.mark.parametrize(
    ("stage", "offload", "narrow"),
    [(2, False, False), (2, False, True), (3, False, True), (2, True, True)],
)
def test_bf16_optimizer_states(stage, offload, narrow, tmp_path):
    for dtypes, unbroken, resumed in on_two_ranks(
        in_the_engine, stage, offload, narrow, str(tmp_path)
    ):
        assert dtypes == {BF16 if narrow else FP32}
        assert unbroken.isfinite().all()
        assert not torch.equal(unbroken, weights(network(BF16)))
        assert_same_bits(resumed, unbroken)
