"""bitsandbytes' classes, against its real checkpoints."""

import pytest
import torch

import fusedopt
from fusedopt.compat import bitsandbytes
from fusedopt.compat.bitsandbytes import Adam8bit, AdamW8bit
from tests.support.bits import assert_same_bits, assert_same_contents
from tests.support.environment import ROOT
from tests.support.runs import normal

NESTED = "__bnb_optimizer_quant_state__"
NAMES = ("exp_avg", "exp_avg_sq")


@pytest.fixture
def real():
    return torch.load(ROOT / "tests/data/bitsandbytes.pt", weights_only=True)


def checkpoint_of(real, block=256, nested=True):
    checkpoint = real["saved"][block]
    for state in checkpoint["state"].values():
        state.update(state.pop(NESTED, {}))
        if nested:
            state[NESTED] = {key: state.pop(key) for key in list(state) if key != "step"}
    return checkpoint


def step(optimizer, params, seed):
    for param, grad in zip(params, normal([p.shape for p in params], seed), strict=True):
        param.grad = grad.to(param.dtype)
    optimizer.step()
    return optimizer


@pytest.mark.parametrize("nested", [False, True], ids=["flat", "nested"])
@pytest.mark.parametrize("block", [256, 2048])
def test_moments_are_those_that_bitsandbytes_reads(real, block, nested):
    optimizer = AdamW8bit(real["weights"], state_dtype=torch.float32)
    optimizer.load_state_dict(checkpoint_of(real, block, nested))
    for param, moments in zip(real["weights"], real["moments"][block], strict=True):
        assert optimizer.state[param].keys() == {"step", *NAMES}
        for name, expected in zip(NAMES, moments, strict=True):
            assert_same_bits(optimizer.state[param][name], expected, name)


@pytest.mark.parametrize("kind", [Adam8bit, AdamW8bit])
def test_the_next_step_is_close_to_that_of_bitsandbytes(real, kind):
    params = [weight.clone() for weight in real["weights"]]
    optimizer = kind(params)
    optimizer.load_state_dict(checkpoint_of(real))
    assert ["exp_avg_codes" in optimizer.state[p] for p in params] == [True, False, False]
    step(optimizer, params, 7)
    assert all(optimizer.state[param]["step"] == 7 for param in params)
    # The first tensor's moments were rounded again. bitsandbytes also decays the step itself.
    cases = zip(params, real["weights"], real["next_weights"], (0.02, 0.002, 0.002), strict=True)
    for param, before, expected, share in cases:
        assert (param - expected).norm() < share * (expected - before).norm()


def test_it_is_adamw_with_8_bit_state_and_stochastic_weights():
    models = [[value.bfloat16() for value in normal([(64, 64), (7,)], 0)] for _ in range(2)]
    storage = dict(state_dtype="8bit", master_weights=False, stochastic_rounding=True)
    ours, theirs = fusedopt.AdamW(models[0], **storage), AdamW8bit(models[1])
    assert_same_contents(step(ours, models[0], 1), step(theirs, models[1], 1))
    theirs.load_state_dict(ours.state_dict())
    assert_same_contents(step(ours, models[0], 2), step(theirs, models[1], 2))


def test_min_8bit_size():
    params = normal([(64, 64), (128, 64)], 0)
    optimizer = step(
        AdamW8bit(params, 1e-3, (0.9, 0.999), 1e-8, 0, False, 32, None, 8192), params, 1
    )
    assert ["exp_avg_codes" in optimizer.state[param] for param in params] == [False, True]


@pytest.mark.parametrize(
    "option",
    [
        dict(is_paged="no"),
        dict(betas="(0.9; 0.95)"),
        dict(percentile_clipping=5),
        dict(block_wise=False),
        dict(optim_bits=4),
        dict(args=object()),
        dict(min_8bit_size="4096"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        AdamW8bit([torch.ones(3)], **option)


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("RMSprop8bit", dict(momentum=0.9)),
        ("SGD8bit", dict(nesterov=True, momentum=0.9)),
        ("SGD", dict(dampening=0.1, momentum=0.9)),
        ("AdamW", dict(amsgrad=True)),
    ],
)
def test_what_bitsandbytes_ignores_is_refused(name, option):
    with pytest.raises(ValueError, match=f"ignores {next(iter(option))}"):
        getattr(bitsandbytes, name)([torch.ones(3)], lr=0.1, **option)


def test_no_schedule_gives_rmsprop_a_momentum():
    optimizer = bitsandbytes.RMSprop8bit(params := [torch.ones(3)])
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
    with pytest.raises(ValueError, match="ignores momentum"):
        step(optimizer, params, 1)


def test_arguments_in_the_forms_that_trainers_pass():
    old = dict(percentile_clipping=100, block_wise=True)
    optimizer = bitsandbytes.Lion8bit([torch.ones(3)], betas="(0.9, 0.95)", **old)
    optimizer.load_state_dict(optimizer.state_dict(), move_to_device=True)
    assert optimizer.param_groups[0]["betas"] == (0.9, 0.95)


def test_a_subclass_that_needs_the_real_step_is_refused():
    class Projected(AdamW8bit):
        def update_step(self, group, param, group_index, index): ...

    with pytest.raises(TypeError, match="Projected defines update_step"):
        Projected([torch.ones(3)])


@pytest.mark.parametrize("unused", [slice(0), slice(-600, None), slice(300), slice(256, None)])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_each_block_of_ademamixs_slow_average_gets_its_own_scale(device, unused):
    """4,224 elements are 16.5 blocks. bitsandbytes' CUDA kernel finds a scale at (n + i) // 256."""
    is_used = torch.ones(4224)
    is_used[unused] = 0
    block = torch.arange(4224) // 256
    scales = torch.zeros(17).scatter_reduce(0, block, is_used, "amax") * 2.0 ** torch.arange(17)
    stacked = torch.stack([scales, scales])
    if device == "cuda":
        stacked = torch.cat([scales[:-1], scales, torch.zeros(1)]).view(2, 17)
    codes, table = (is_used * 255).to(torch.uint8).view(33, 128), torch.linspace(0, 1, 256)
    state = dict(step=3, state1=torch.stack([codes, codes]), absmax1=stacked, qmap1=table)
    state |= dict(state2=codes, absmax2=scales, qmap2=table)
    optimizer = bitsandbytes.AdEMAMix([param := torch.ones(33, 128)])
    group = dict(params=[0], lr=0.1, betas=(0.9, 0.99, 0.999), eps=1e-8, alpha=5.0)
    optimizer.load_state_dict({"state": {0: state}, "param_groups": [group]})
    assert_same_bits(optimizer.state[param]["exp_avg_slow"].flatten(), scales[block] * is_used)


DAMAGE = {
    "lacks its qmap": lambda state, group: state.pop("qmap1"),
    "lacks its absmax": lambda state, group: state.pop("absmax2"),
    "with 16 scales": lambda state, group: state.update(absmax1=state["absmax1"][:-1]),
    "expected contiguous bytes": lambda s, group: s.update(state1=s["state1"].bfloat16()),
    "its 'exp_avg' is": lambda state, group: state.update(state1=state["state1"].view(128, 33)),
    "lacks .'exp_avg_sq'.": lambda s, group: [s.pop(k) for k in ("state2", "qmap2", "absmax2")],
    "keeps for LAMB": lambda state, group: state.update(unorm_vec=torch.zeros(1)),
    "AdEMAMix": lambda state, group: group.update(alpha=5.0),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_other_checkpoints_are_refused(real, message):
    checkpoint, optimizer = checkpoint_of(real, nested=False), AdamW8bit(real["weights"])
    DAMAGE[message](checkpoint["state"][0], checkpoint["param_groups"][0])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(checkpoint)
    assert not optimizer.state


OTHERS = ["Lion8bit", "RMSprop8bit", "AdEMAMix8bit"]


@pytest.fixture
def others():
    return torch.load(ROOT / "tests/data/bitsandbytes_others.pt", weights_only=True)


@pytest.mark.parametrize("name", OTHERS)
def test_the_other_classes_go_on_as_bitsandbytes_does(others, name):
    real = others[name]
    params = [weight.clone() for weight in real["weights"]]
    optimizer = getattr(bitsandbytes, name)(params, state_dtype=torch.float32)
    optimizer.load_state_dict(real["saved"])
    step(optimizer, params, 7)
    for param, before, expected in zip(params, real["weights"], real["next_weights"], strict=True):
        assert (param - expected).norm() < 0.002 * (expected - before).norm()

    # From the start, the small tensor has fp32 state on both sides.
    params = normal([weight.shape for weight in params], 0)
    optimizer = getattr(bitsandbytes, name)(params, **real["options"])
    for seed in range(1, 8):
        step(optimizer, params, seed)
    assert any(key.endswith("_codes") for key in optimizer.state[params[0]])
    torch.testing.assert_close(params[1], real["next_weights"][1], rtol=0, atol=1e-4)
