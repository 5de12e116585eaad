"""DeepSpeed's real engine, on its CPU accelerator."""

import importlib.util
import os

import pytest
import torch

import fusedopt
from fusedopt.compat import deepspeed as ours
from tests.support.environment import require
from tests.support.models import loss_on, network, train, weights
from tests.support.ranks import on_ranks

OPTIONS = dict(lr=0.01, weight_decay=0.1)


def on_two_ranks(function, *args, world="deepspeed"):
    require(importlib.util.find_spec("deepspeed"), "deepspeed is not installed")
    return on_ranks(2, function, *args, world=world)


def import_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    # It would spend a minute compiling its own all-reduce.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def engine_for(stage, offload=False, name=None):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "sub_group_size": 100}
    zero |= (
        dict(reduce_bucket_size=1000, allgather_bucket_size=1000)
        if stage < 3
        else dict(reduce_bucket_size=1000)
    )
    zero |= {"offload_optimizer": {"device": "cpu"}} if offload else {}
    config = {
        "train_micro_batch_size_per_gpu": 16,
        "zero_optimization": zero,
        "gradient_clipping": 0,
    }
    model, optimizer = network(), None
    if name is None:
        config["optimizer"] = {"type": "AdamW", "params": OPTIONS}
    else:
        config["zero_allow_untested_optimizer"] = True
        optimizer = fusedopt.create(name, model.parameters(), **OPTIONS)
    return import_deepspeed().initialize(
        model=model, optimizer=optimizer, model_parameters=model.parameters(), config=config
    )[0]


def steps(engine, seeds):
    for seed in seeds:
        engine.backward(loss_on(engine, seed))
        engine.step()
    with import_deepspeed().zero.GatheredParameters(list(engine.parameters())):
        return weights(engine)


def from_config(stage, offload, folder):
    ours.install()
    engine = engine_for(stage, offload)
    inner = getattr(engine.optimizer, "optimizer", engine.optimizer)
    assert type(inner) is (ours.DeepSpeedCPUAdam if offload else ours.FusedAdam)
    steps(engine, range(3))
    assert inner.backends_used == {"cpu"}
    engine.save_checkpoint(folder)
    resumed = engine_for(stage, offload)
    resumed.load_checkpoint(folder)
    return steps(engine, range(3, 6)), steps(resumed, range(3, 6))


def alone():
    model = network()
    return weights(train(model, torch.optim.AdamW(model.parameters(), **OPTIONS), range(6)))


@pytest.mark.parametrize(
    ("stage", "offload"), [(0, False), (1, False), (2, False), (3, False), (2, True), (3, True)]
)
def test_zero_builds_ours_from_its_config_and_resumes(stage, offload, tmp_path):
    for unbroken, resumed in on_two_ranks(from_config, stage, offload, str(tmp_path)):
        torch.testing.assert_close(unbroken, alone(), rtol=0, atol=2e-6)
        assert torch.equal(resumed, unbroken)


def handed_over(stage):
    ours.install()
    with pytest.raises(ValueError, match="the parameters of Lamb have been flattened"):
        steps(engine_for(stage, name="Lamb"), range(1))
    return steps(engine_for(stage, name="AdamW"), range(6))


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_only_an_elementwise_optimizer_takes_flat_pieces(stage):
    torch.testing.assert_close(on_two_ranks(handed_over, stage)[0], alone(), rtol=0, atol=2e-6)


def installed_late():
    deepspeed = import_deepspeed()
    ours.install()
    assert deepspeed.ops.adam.FusedAdam is ours.FusedAdam
    engine = engine_for(2, offload=True)
    assert type(engine.optimizer.optimizer) is ours.DeepSpeedCPUAdam
    return steps(engine, range(6))


def test_install_after_deepspeed_is_imported():
    result = on_two_ranks(installed_late, world="deepspeed first")[0]
    torch.testing.assert_close(result, alone(), rtol=0, atol=2e-6)


def offloading_states():
    ours.install()
    engine = engine_for(3)
    steps(engine, range(3))
    kinds = import_deepspeed().runtime.zero.offload_config.OffloadStateTypeEnum
    engine.offload_states([kinds.optim_states, kinds.hp_params], pin_memory=False)
    engine.reload_states()
    return steps(engine, range(3, 6))


def test_zero_3_offloads_and_reloads_our_state():
    torch.testing.assert_close(on_two_ranks(offloading_states)[0], alone(), rtol=0, atol=2e-6)


def special_offloads():
    ours.install()
    adam = import_deepspeed().ops.adam
    from deepspeed.ops.adam.cpu_adam import DeepSpeedCPUAdam
    from deepspeed.runtime.reflow.reflow_cpu_adam import ReflowCPUAdam
    from deepspeed.runtime.superoffload import superoffload_stage3, superoffload_utils

    assert DeepSpeedCPUAdam is adam.DeepSpeedCPUAdam is ours.DeepSpeedCPUAdam
    original = superoffload_utils.DeepSpeedCPUAdam
    assert original.__module__ == "deepspeed.ops.adam.cpu_adam"
    # Its constructor calls `super(DeepSpeedCPUAdam, self)`.
    assert original.__init__.__globals__["DeepSpeedCPUAdam"] is original
    for kind in (adam.ZenFlowCPUAdam, ReflowCPUAdam):
        assert kind.__bases__ == (original,)
        assert issubclass(kind, adam.DeepSpeedCPUAdam), "the engine would refuse it for offload"
    built = adam.DeepSpeedCPUAdam([torch.ones(1)], adamw_mode=False)
    return superoffload_stage3._cpu_adam_settings(built)


def test_zenflow_superoffload_and_reflow_keep_deepspeeds_class():
    """They need a GPU or DeepSpeed's compiled Adam to step, so this checks their classes."""
    assert on_two_ranks(special_offloads)[0] == (False, True)
