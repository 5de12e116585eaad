"""The 8-bit format itself, which tensors take it, and its checkpoints."""

import copy
import math
import pickle

import pytest
import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import fusedopt
from benchmarks import accuracy
from benchmarks.models import MODELS
from fusedopt.lang import MAGNITUDES, SIGNED, SQUARES, Contents, RuleError, sqrt
from fusedopt.lang.extents import BLOCK
from fusedopt.state import blocks
from tests.support.bits import assert_same_bits, assert_same_contents, contents
from tests.support.cases import BF16, EIGHT_BIT, FP32
from tests.support.environment import imported
from tests.support.runs import Run, normal, resume, saved, typical
from tests.support.targets import CPU, INTERPRETER, REFERENCE

SHAPES = [(64, 96), (5,)]
NEAREST = 2**31
CODES = {"step", "exp_avg_codes", "exp_avg_exponents", "exp_avg_sq_codes", "exp_avg_sq_exponents"}
WIDE = {"step", "exp_avg", "exp_avg_sq"}


def adamw(storage="fp32-8bit", shapes=SHAPES, **options):
    return typical(CPU, "AdamW", shapes, storage, **options)


def keys(run, index=0):
    return set(run.optimizer.state[run.params[index]])


def moments(run, index=0):
    names = ("exp_avg", "exp_avg_sq")
    return {name: run.optimizer.state_value(run.params[index], name) for name in names}


def rounded(values, contents, noise=NEAREST):
    return blocks.decode(*blocks.encode(values, contents, noise, BLOCK), contents, BLOCK)


def spread_values(contents):
    """Blocks of every magnitude, from denormal to near the largest."""
    (values,) = normal([(250, BLOCK)], 0)
    values = values * 2.0 ** torch.arange(-140, 110, dtype=torch.float64)[:, None]
    return (values if contents is SIGNED else values.abs()).float().flatten()


@pytest.mark.parametrize(
    ("contents", "values", "codes", "exponent"),
    [
        # The base is 1. Below it the codes are 1/32 apart, and each octave of x + 1 has 32 of them.
        (SIGNED, [14.75, -7.0, 1.0, -1 / 32, 0.0], [127, 128 + 96, 32, 128 + 1, 0], 127),
        (SIGNED, [15.0, 2.0], [98, 32], 128),
        (SQUARES, [31 / 16, 1.0, 2.0**-15, 2.0**-20, 0.0], [255, 240, 0, 0, 0], 112),
        (MAGNITUDES, [63 / 32, 1.0, 2.0**-7, 0.0], [255, 224, 0, 0], 120),
    ],
)
def test_known_codes(contents, values, codes, exponent):
    found = blocks.encode(torch.tensor(values), contents, NEAREST, BLOCK)
    assert [part.tolist() for part in found] == [codes, [exponent]]


@pytest.mark.parametrize("contents", Contents)
def test_zero_bytes_are_zero(contents):
    assert not any(
        part.any() for part in blocks.encode(torch.zeros(40), contents, 2**32 - 1, BLOCK)
    )
    assert_same_bits(rounded(torch.zeros(40), contents), torch.zeros(40))


@pytest.mark.parametrize("contents", Contents)
def test_a_value_lies_between_its_two_roundings_and_they_average_to_it(contents):
    values = spread_values(contents)
    down, up = (rounded(values, contents, noise).abs() for noise in (0, 2**32 - 1))
    largest = values.abs().view(-1, BLOCK).amax(1).repeat_interleave(BLOCK)
    # Adding the base rounds a signed value once more, in fp32.
    slack = largest * 2.0**-22 * (contents is SIGNED)
    assert (values.abs() <= up + slack).all()
    is_raised = values.abs() < largest * 2.0 ** (1 - blocks.OCTAVES_BELOW[contents])
    kept = torch.ones_like(is_raised) if contents is SIGNED else ~is_raised
    assert (down <= values.abs() + slack)[kept].all()
    evenly = range(2**25, 2**32, 2**26)
    mean = sum(rounded(values, contents, noise).double() for noise in evenly) / len(evenly)
    assert ((mean - values).abs() <= (up - down).double() / 100 + slack)[kept].all()


@pytest.mark.parametrize("contents", [SQUARES, MAGNITUDES])
def test_a_divisor_stays_as_it_is_when_stored_again(contents):
    once = rounded(spread_values(contents), contents)
    assert_same_bits(rounded(once, contents, 2**32 - 1), once)


@pytest.mark.parametrize("contents", Contents)
@pytest.mark.parametrize("poison", [3.4e38, -1.0])
def test_a_finite_value_that_no_code_holds_makes_its_block_nan(contents, poison):
    values = torch.ones(3 * BLOCK)
    values[BLOCK + 3] = poison
    is_held = poison == -1 and contents is SIGNED
    expected = [False, not is_held, False]
    assert rounded(values, contents).isnan().view(3, BLOCK).T.tolist() == [expected] * BLOCK


@pytest.mark.parametrize("contents", Contents)
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_is_stored_as_zero_would_be(contents, poison):
    values = torch.ones(3 * BLOCK)
    poisoned, zeroed = (values.index_fill(0, torch.tensor(BLOCK + 3), x) for x in (poison, 0))
    assert_same_bits(rounded(poisoned, contents), rounded(zeroed, contents))


@pytest.mark.parametrize("optimizer", accuracy.OPTIONS)
def test_updates_stay_close_to_those_of_fp32_state(optimizer):
    found = accuracy.measure(optimizer)
    for phase in (found.steady, found.shrunk):
        assert abs(phase.size - 1) < 0.02
        # Where Lion's momentum is near zero, any error turns a whole step around.
        assert 0 < phase.error < (0.4 if optimizer == "Lion" else 0.1)
    assert found.largest_step < 2


def test_every_optimizer_that_takes_the_format_is_measured():
    assert {name.split()[0] for name in accuracy.OPTIONS} == set(EIGHT_BIT) - {"Adam"}


def test_small_steps_move_a_bf16_weight_on_average():
    param = torch.ones(512, 512, dtype=BF16)
    options = dict(master_weights=False, stochastic_rounding=True, state_dtype="8bit")
    optimizer = fusedopt.AdamW([param], lr=1e-4, weight_decay=0, **options)
    param.grad = torch.ones_like(param)
    for _ in range(200):
        optimizer.step()
    moved = 1 - param.double()
    for means in (moved.mean(0), moved.mean(1)):
        # One element's deviation is about 0.009, and a row or a column has 512 of them.
        assert (means - 0.02).abs().max() < 0.0025
    assert moved.mean().item() == pytest.approx(0.02, rel=0.02)


@pytest.mark.parametrize(
    ("name", "shape", "exponents"),
    [
        ("AdamW", (128, 32), (128, 1)),
        ("AdamW", (127, 32), None),
        ("AdamW", (128, 48), (128, 6)),
        ("AdamW", (512, 8), (512, 1)),
        ("AdamW", (511, 8), None),
        ("AdamW", (128, 36), None),
        ("AdamW", (128, 4, 8), (128, 1)),
        ("AdamW", (64, 8, 3, 3), (64, 9)),
        ("Adafactor", (5, 1000), (5, 125)),
        ("AdamW", (3, 50, 64), (3, 50, 2)),
        ("AdamW", (16, 32, 3, 3), (16, 9)),
        ("AdamP", (16, 32, 3, 3), (16, 9)),
        ("Adafactor", (16, 32, 3, 3), None),
        ("AdamW", (2**19 - 1,), None),
        ("AdamW", (2**19 + 1,), (2**14 + 1,)),
        ("AdamW", (), None),
    ],
)
def test_which_shapes_take_it(name, shape, exponents):
    run = typical(CPU, name, [shape], "fp32-8bit").train([1])
    state = run.optimizer.state[run.params[0]]
    if exponents is None:
        assert state["exp_avg"].dtype == FP32
        assert "exp_avg_codes" not in state
    else:
        assert "exp_avg" not in state
        assert (state["exp_avg_codes"].shape, state["exp_avg_exponents"].shape) == (
            shape,
            exponents,
        )


@pytest.mark.filterwarnings("ignore:fusedopt is using its slow reference")
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_float64_and_complex_state_stays_wide(dtype):
    param = torch.ones(SHAPES[0], dtype=dtype)
    param.grad, optimizer = torch.ones_like(param), fusedopt.AdamW([param], state_dtype="8bit")
    optimizer.step()
    assert optimizer.state[param]["exp_avg"].dtype == dtype
    assert_same_bits(optimizer.state_value(param, "exp_avg"), optimizer.state[param]["exp_avg"])


def test_a_channels_last_parameter_gets_the_bits_of_a_row_major_one():
    runs = [adamw(shapes=[(16, 32, 3, 3)]) for _ in range(2)]
    runs[1].params[0].data = runs[1].params[0].data.to(memory_format=torch.channels_last)
    assert_same_contents(*(run.train([1, 2]).optimizer for run in runs))


def test_bytes_of_gpt2():
    params = [torch.zeros(shape, dtype=BF16) for shape in MODELS["gpt2"]]
    for param in params:
        param.grad = torch.zeros_like(param)
    optimizer = fusedopt.AdamW(params, state_dtype="8bit", master_weights=False)
    assert optimizer.state_bytes() == 0
    optimizer.step()
    assert 2.0625 < optimizer.state_bytes() / sum(map(torch.numel, params)) <= 2.07


@pytest.mark.parametrize("shape", [(4096, 8), (4096, 16), (768, 1000)])
def test_bytes_in_short_blocks(shape):
    run = adamw("fp32-8bit", shapes=[shape]).train([1])
    assert run.optimizer.state_bytes() == 2.25 * math.prod(shape) + 8


def test_a_short_block_shares_no_exponent_with_the_next():
    run = adamw("fp32-8bit", shapes=[(512, 8)], max_grad_norm=None)
    grad = (10.0 ** (torch.arange(512) % 16 - 8))[:, None].expand(512, 8).clone()
    torch.testing.assert_close(moments(run.step([grad]))["exp_avg"], 0.1 * grad, rtol=0.04, atol=0)


def test_state_bytes_counts_masters_and_counts():
    assert adamw("bf16-master").train([1]).optimizer.state_bytes() == 12 * (64 * 96 + 5) + 2 * 8


@pytest.mark.parametrize("name", ["MADGRAD", "SGDScheduleFree"])
def test_an_optimizer_that_cannot_use_it_says_so(name):
    with pytest.warns(UserWarning, match=f"no effect here: {name} .* in fp32"):
        run = typical(CPU, name, SHAPES, "fp32-8bit")
    wide = typical(CPU, name, SHAPES)
    assert_same_contents(run.train([1, 2]).optimizer, wide.train([1, 2]).optimizer)


@pytest.mark.parametrize("storage", ["fp32", "bf16-split", "bf16-stochastic", "bf16-split-8bit"])
def test_state_value(storage):
    run = adamw(storage).train([1])
    optimizer, param = run.optimizer, run.params[0]
    before, value = contents(optimizer), optimizer.state_value(param, "exp_avg")
    assert value.dtype == FP32
    torch.testing.assert_close(value, 0.1 * param.grad.float(), rtol=0.04, atol=0.002)
    value.zero_()
    assert_same_contents(optimizer, before)
    assert optimizer.state_value(param, "step") == 1
    if "split" in storage:
        assert_same_bits(
            optimizer.state_value(param, "master_param"), optimizer.master_param(param)
        )
    with pytest.raises(KeyError, match=r"no state 'momentum'; it has \['exp_avg', 'exp_avg_sq', "):
        optimizer.state_value(param, "momentum")
    with pytest.raises(ValueError, match="does not hold that parameter"):
        optimizer.state_value(param.clone(), "exp_avg")


GROUP_SETTINGS = [
    {},
    dict(state_dtype=FP32),
    dict(state_dtype=BF16, master_weights="split"),
    dict(master_weights=False, stochastic_rounding=True),
]


def test_each_group_is_stored_as_if_the_optimizer_had_its_settings(backend):
    values = normal([(32, 128)] * len(GROUP_SETTINGS), 0)

    def groups(params):
        return [{"params": [p], **own} for p, own in zip(params, GROUP_SETTINGS, strict=True)]

    mixed = contents(Run(backend, "AdamW", values, "bf16-master-8bit", groups).train([1]).optimizer)
    for index, own in enumerate(GROUP_SETTINGS):
        run = Run(CPU, "AdamW", values, "bf16-master-8bit")
        vars(run.optimizer).update(own)
        alone = contents(run.train([1]).optimizer)
        ends = f" {index}"
        assert_same_contents(*({k: c[k] for k in c if k.endswith(ends)} for c in (mixed, alone)))


def test_a_groups_settings_may_come_from_a_config_and_change_in_mid_run():
    config = imported("omegaconf").OmegaConf.create(
        {"state_dtype": "8bit", "master_weights": False}
    )
    run = adamw("fp32", groups=lambda params: [{"params": params, **config}]).train([1, 2])
    assert keys(run) == CODES
    expected = moments(run)["exp_avg"] * 0.9
    run.optimizer.param_groups[0]["state_dtype"] = FP32
    assert keys(run.step([torch.zeros(shape) for shape in SHAPES])) == WIDE
    assert_same_bits(moments(run)["exp_avg"], expected + 0.0)


@pytest.mark.parametrize(
    "setting",
    [dict(state_dtype="8-bit"), dict(state_dtype=torch.uint8), dict(stochastic_rounding="no")],
)
def test_a_bad_setting_in_a_group_is_refused(setting):
    with pytest.raises((TypeError, ValueError), match=next(iter(setting))):
        adamw(groups=lambda params: [{"params": params, **setting}])
    run = adamw().train([1])
    before = contents(run.optimizer)
    run.optimizer.param_groups[0].update(setting)
    with pytest.raises((TypeError, ValueError), match=next(iter(setting))):
        run.train([2])
    assert_same_contents(run.optimizer, before)


@pytest.mark.parametrize("name", EIGHT_BIT)
def test_a_checkpoint_resumes_exactly(name):
    run = typical(CPU, name, SHAPES, "bf16-master-8bit").train([1, 2])
    checkpoint = saved(run)
    assert any("_codes" in key for key in checkpoint["optimizer"]["state"][0])
    resumed = resume(typical(REFERENCE, name, SHAPES, "bf16-master-8bit"), checkpoint)
    assert_same_contents(resumed.optimizer, run.optimizer)
    assert_same_contents(resumed.train([3, 4]).optimizer, run.train([3, 4]).optimizer)


def test_a_pickle_resumes_exactly():
    run = adamw().train([1, 2])
    twin = pickle.loads(pickle.dumps(run.optimizer))
    for param, own in zip(run.train([3]).params, twin.param_groups[0]["params"], strict=True):
        own.grad = param.grad
    twin.step()
    assert_same_contents(twin, run.optimizer)


def test_loading_widens_exactly():
    run = adamw().train([1, 2])
    resumed = resume(adamw("fp32"), saved(run))
    assert keys(resumed) == WIDE
    assert_same_contents(moments(resumed), moments(run))


@pytest.mark.parametrize("storage", ["fp32", "fp32-fp16grad-bf16state"])
def test_loading_narrows_to_the_nearest_codes(storage, monkeypatch):
    monkeypatch.setattr(blocks, "_PIECE", 1024)
    run = adamw(storage).train([1, 2])
    resumed = resume(adamw(), saved(run))
    assert (keys(resumed), keys(resumed, 1)) == (CODES, WIDE)
    for (name, value), held in zip(moments(run).items(), (SIGNED, SQUARES), strict=True):
        assert_same_bits(moments(resumed)[name].flatten(), rounded(value.flatten(), held))


def test_loading_leaves_each_groups_own_storage_in_place():
    def with_group(**own):
        return adamw("fp32", groups=lambda params: [{"params": params, **own}])

    narrow, wide = with_group(state_dtype="8bit").train([1]), with_group().train([1])
    assert keys(resume(with_group(), saved(narrow)).train([2])) == WIDE
    assert keys(resume(with_group(state_dtype="8bit"), saved(wide)).train([2])) == CODES


def test_switching_amsgrad_on_widens_the_average():
    run = adamw().train([1])
    expected = moments(run)["exp_avg_sq"] * 0.999
    run.optimizer.param_groups[0]["amsgrad"] = True
    run.step([torch.zeros(shape) for shape in SHAPES])
    assert {"exp_avg_codes", "exp_avg_sq", "max_exp_avg_sq_codes"} < keys(run)
    assert_same_bits(moments(run)["exp_avg_sq"], expected)


def test_a_moment_that_the_user_assigns_replaces_the_codes():
    runs = [adamw().train([1]) for _ in range(2)]
    assigned, zeroed = (run.optimizer.state[run.params[0]] for run in runs)
    assigned["exp_avg"] = torch.zeros(SHAPES[0])
    for key in blocks.keys_of("exp_avg"):
        zeroed[key].zero_()
    assert_same_contents(*(run.train([2]).optimizer for run in runs))


DAMAGE = {
    "lacks 'exp_avg_exponents'": lambda state: state.pop("exp_avg_exponents"),
    r"lacks \['exp_avg'\]": lambda state: [state.pop(key) for key in blocks.keys_of("exp_avg")],
    r"not \[64, 96\] of torch.uint8": lambda s: s.update(exp_avg_codes=s["exp_avg_codes"].float()),
    r"not \[64, 3\] of": lambda s: s.update(exp_avg_exponents=s["exp_avg_exponents"][:, :2]),
    "must be a tensor": lambda state: state.update(exp_avg_codes=3),
}


@pytest.mark.parametrize("storage", ["fp32", "fp32-8bit"])
@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_is_refused_and_changes_nothing(message, storage):
    checkpoint, run = saved(adamw().train([1]))["optimizer"], adamw(storage).train([2])
    before = contents(run.optimizer)
    DAMAGE[message](checkpoint["state"][0])
    with pytest.raises(ValueError, match=message):
        run.optimizer.load_state_dict(checkpoint)
    assert_same_contents(run.optimizer, before)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_loading_in_place_never_mistakes_codes_for_values(tmp_path):
    model = torch.nn.Linear(64, 64)
    saving, loading = (fusedopt.AdamW(model.parameters(), state_dtype=d) for d in ("8bit", FP32))
    dcp.save(get_optimizer_state_dict(model, saving), checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load(get_optimizer_state_dict(model, loading), checkpoint_id=tmp_path)


def test_a_flattened_state_dict_has_every_key_of_a_group():
    """torchtitan flattens, and torch then looks up each key that the live groups have."""
    model, flat = torch.nn.Linear(64, 64), StateDictOptions(flatten_optimizer_state_dict=True)
    optimizer = fusedopt.AdamW([{"params": model.parameters(), "state_dtype": "8bit"}])
    model(torch.ones(64)).sum().backward()
    optimizer.step()
    checkpoint = copy.deepcopy(get_optimizer_state_dict(model, optimizer, options=flat))
    expected = optimizer.state_value(model.weight, "exp_avg")
    optimizer.step()
    assert not torch.equal(optimizer.state_value(model.weight, "exp_avg"), expected)
    set_optimizer_state_dict(model, optimizer, checkpoint, options=flat)
    assert_same_bits(optimizer.state_value(model.weight, "exp_avg"), expected)


def test_processes_cannot_share_it():
    with pytest.raises(RuntimeError, match="cannot share 8-bit state"):
        fusedopt.Adagrad([torch.ones(SHAPES[0])], state_dtype="8bit").share_memory()


class Smoothed(fusedopt.Rule):
    state = ("last", "mean", "square")
    holds = {"mean": SIGNED, "square": SQUARES}

    def update(self, x, o):
        x.mean, x.square = 0.9 * x.mean + x.last, 0.9 * x.square + x.grad * x.grad
        x.last = x.grad
        x.param -= o.lr * x.mean / sqrt(x.square)


def test_a_rule_of_your_own(monkeypatch):
    runs = [
        Run(target, "RuleOptimizer", normal(SHAPES, 0), "fp32-8bit", rule=Smoothed(), lr=0.1)
        for target in (INTERPRETER.activate(monkeypatch), REFERENCE)
    ]
    assert_same_contents(*(run.train([1, 2, 3]).optimizer for run in runs))
    assert keys(runs[0]) == {"step", "last", *blocks.keys_of("mean"), *blocks.keys_of("square")}


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        (dict(holds={"maen": SIGNED}), "'maen', which is not among the rule's state"),
        (dict(holds={"mean": "signed"}), "holds SIGNED, SQUARES or MAGNITUDES"),
        (dict(starts_as_param=("mean",)), "copies the weights"),
        (dict(scalars=("mean_codes",)), "cannot be called 'mean_codes'"),
    ],
)
def test_a_wrong_declaration_is_refused(declared, message):
    rule = type("Wrong", (Smoothed,), declared)()
    with pytest.raises(RuleError, match=message):
        fusedopt.RuleOptimizer([torch.ones(3)], rule, lr=0.1)
