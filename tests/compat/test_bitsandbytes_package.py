"""bitsandbytes' classes, beside the real package."""

import copy
import gc
import inspect
import io
import itertools
import weakref

import pytest
import torch

import fusedopt
from fusedopt.compat import bitsandbytes as ours
from fusedopt.compat.bitsandbytes import to_bitsandbytes
from fusedopt.compat.bitsandbytes.takeover import CLASSES
from tests.support.bits import assert_same_bits, assert_same_contents, parameters_of
from tests.support.environment import imported
from tests.support.runs import normal

pytestmark = pytest.mark.filterwarnings("ignore:Paged optimizers are not supported")

#: Whole blocks of both libraries, short blocks of ours with a partial one of theirs, and a vector.
SHAPES = [(64, 64), (520, 8), (7,)]
FAMILIES = ["AdamW8bit", "AdEMAMix8bit", "Lion8bit", "RMSprop8bit", "Adagrad8bit", "SGD8bit"]


@pytest.fixture
def real():
    package = imported("bitsandbytes")
    yield package.optim
    for manager in (package.optim.GlobalOptimManager, ours.GlobalOptimManager):
        manager.get_instance().initialize()


def build(module, name, values=None, **options):
    options = dict(lr=0.01, weight_decay=0.1) | dict(momentum=0.9) | options
    if "SGD" not in name:
        del options["momentum"]
    params = [value.detach().clone() for value in values or normal(SHAPES, 0)]
    return getattr(module, name)(params, **options)


def moves(optimizer, seeds):
    """How far these steps move each parameter."""
    params = parameters_of(optimizer)
    before = copy.deepcopy(params)
    for seed in seeds:
        for param, grad in zip(params, normal([p.shape for p in params], seed), strict=True):
            param.grad = grad
        optimizer.step()
    return [param - old for param, old in zip(params, before, strict=True)]


def has_codes(optimizer):
    states = map(optimizer.state.get, parameters_of(optimizer))
    return [any(getattr(v, "dtype", None) == torch.uint8 for v in s.values()) for s in states]


def assert_alike(found, expected, codes, name):
    # A small error in Lion's momentum turns a whole step around.
    in_8_bits = 0.25 if "Lion" in name else 0.04
    for own, other, is_narrow in zip(found, expected, codes, strict=True):
        assert (own - other).norm() < (in_8_bits if is_narrow else 1e-4) * other.norm()


def through_a_file(checkpoint):
    torch.save(checkpoint, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_only_lamb_and_lars_are_missing(real):
    theirs = {name for name, value in vars(real).items() if hasattr(value, "zero_grad")}
    assert {name for name in theirs if "LAMB" not in name and "LARS" not in name} == CLASSES.keys()
    assert CLASSES.keys() < set(ours.__all__)


@pytest.mark.parametrize("name", CLASSES)
def test_every_argument_has_its_place_and_its_default(real, name):
    _, *arguments = inspect.signature(getattr(real, name)).parameters.values()
    other = dict(lr=0.5, eps=0.25, weight_decay=0.125, min_8bit_size=77, is_paged=True, alpha=0.75)
    other |= dict(t_alpha=5, t_beta3=6, momentum=0.5 * ("SGD" in name))
    for changed in ({"lr": 0.5, "momentum": other["momentum"]}, other):
        given = {each.name: changed.get(each.name, each.default) for each in arguments}
        needed = {key: value for key, value in given.items() if key in changed}
        theirs = getattr(real, name)([torch.ones(3)], *given.values())
        for own in (
            CLASSES[name]([torch.ones(3)], *given.values()),
            CLASSES[name]([torch.ones(3)], **needed),
        ):
            assert to_bitsandbytes(own)["param_groups"] == theirs.state_dict()["param_groups"]
            assert (own.min_8bit_size, own.is_paged) == (theirs.args.min_8bit_size, theirs.is_paged)
            assert (own.state_dtype == "8bit") == (theirs.args.optim_bits == 8)


FORMS = [(name, {}) for name in CLASSES]
FORMS += [(name, dict(optim_bits=8)) for name in CLASSES if not name.endswith("bit")]
each_form = pytest.mark.parametrize(("name", "options"), FORMS, ids=str)


@each_form
def test_it_steps_as_the_real_class_does(real, name, options):
    own, theirs = (build(module, name, **options) for module in (ours, real))
    found, expected = (moves(optimizer, range(1, 7)) for optimizer in (own, theirs))
    is_8bit = "8bit" in name or bool(options)
    assert has_codes(own) == has_codes(theirs) == [is_8bit, is_8bit, False]
    assert_alike(found, expected, has_codes(own), name)


@each_form
@pytest.mark.parametrize("direction", ["from", "to"])
def test_checkpoints_go_both_ways(real, name, options, direction):
    first, second = (real, ours) if direction == "from" else (ours, real)
    moves(saver := build(first, name, **options), range(1, 7))
    loader = build(second, name, parameters_of(saver), lr=0.5, **options)
    checkpoint = through_a_file(saver.state_dict())
    loader.load_state_dict(
        through_a_file(to_bitsandbytes(checkpoint)) if first is ours else checkpoint
    )
    assert_alike(moves(loader, [7]), moves(saver, [7]), has_codes(saver), name)
    assert has_codes(loader)[0] == has_codes(saver)[0]
    assert all(state["step"] == 7 for state in loader.state.values())


@pytest.mark.parametrize(("saver", "loader"), list(itertools.permutations(FAMILIES, 2)))
def test_no_class_takes_anothers_checkpoint(real, saver, loader):
    moves(theirs := build(real, saver), [1])
    with pytest.raises(ValueError, match=r"saved by|saved state|no stack|betas"):
        build(ours, loader).load_state_dict(theirs.state_dict())


def test_the_way_back_has_the_real_maps_and_the_nearest_codes(real):
    moves(own := build(fusedopt, "AdamW", state_dtype="8bit"), [1, 2])
    state, functional = to_bitsandbytes(own)["state"][0], imported("bitsandbytes.functional")
    for number, name in enumerate(("exp_avg", "exp_avg_sq"), 1):
        table = functional.create_dynamic_map(signed=number == 1)
        assert_same_bits(state[f"qmap{number}"], table)
        values = own.state_value(parameters_of(own)[0], name).view(-1, 256)
        assert_same_bits(state[f"absmax{number}"], values.abs().amax(1))
        distances = (values / state[f"absmax{number}"][:, None]).view(-1, 1).sub(table).abs()
        chosen = distances.gather(1, state[f"state{number}"].view(-1, 1).long())
        assert (chosen.flatten() <= distances.amin(1) + 1e-7).all()


def test_the_way_back_rounds_no_divisor_to_zero():
    optimizer = ours.AdamW8bit([param := torch.ones(64, 64)])
    param.grad = (10.0 ** -(torch.arange(64.0) % 8))[:, None].repeat(1, 64)
    optimizer.step()
    assert to_bitsandbytes(optimizer)["state"][0]["state2"].all()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Lamb", {}, "no optimizer with fusedopt's rule 'lamb'"),
        ("Adam", {}, "decoupled_weight_decay=False"),
        ("AdamW", dict(amsgrad=True), "amsgrad=True"),
        ("SGD", dict(nesterov=True), "nesterov=True"),
        ("SGD", dict(momentum=0), "momentum=0"),
    ],
)
def test_the_way_back_refuses_what_bitsandbytes_would_step_otherwise(name, options, message):
    with pytest.raises(ValueError, match=message):
        to_bitsandbytes(build(fusedopt, name, **options))


@pytest.fixture(params=["real", "ours"])
def manager(real, request):
    return (real if request.param == "real" else ours).GlobalOptimManager.get_instance()


def layers():
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(3)))


@pytest.mark.parametrize("bits", [8, 32])
def test_overrides_choose_the_bits_of_single_parameters(manager, bits):
    model, other = layers(), {"optim_bits": 40 - bits}
    manager.register_parameters(model.parameters())
    manager.override_config(model[0].weight, "optim_bits", other["optim_bits"])
    optimizer = ours.AdamW(model.parameters(), optim_bits=bits)
    manager.register_module_override(model[2], "weight", other)
    moves(optimizer, [1])
    expected = [bits != 8, bits == 8, bits != 8]
    assert has_codes(optimizer) == expected

    twin = copy.deepcopy(optimizer)
    resumed = ours.AdamW(model.parameters(), optim_bits=bits)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_same_contents(resumed, optimizer)
    for each in (twin, optimizer):
        moves(each, [2])
    assert_same_contents(twin, optimizer)
    assert has_codes(twin) == expected


def test_an_override_holds_inside_backward_and_in_mid_run(manager):
    optimizer = ours.AdamW8bit((model := layers()).parameters())
    for index in (0, 1):
        manager.override_config([model[index].weight], key_value_dict={"min_8bit_size": 10**6})
        with optimizer.step_in_backward():
            model(torch.ones(64)).sum().backward()
        assert has_codes(optimizer) == [False, index == 0, True]


@pytest.mark.parametrize(
    "config", [{"lr": 0.5}, {"optim_bits": 16}, {"optim_bit": 32}, {"block_wise": False}]
)
def test_any_other_override_is_refused_by_its_optimizer_alone(manager, config):
    model = layers()
    concerned, unconcerned = (ours.AdamW8bit(layer.named_parameters()) for layer in model[:2])
    manager.override_config(model[0].weight, key_value_dict=config)
    moves(unconcerned, [1])
    with pytest.raises(ValueError, match=f"sets {next(iter(config))}=.* for parameter 'weight'"):
        moves(concerned, [1])
    assert not concerned.state_dict()["state"]


def test_a_stable_embedding_keeps_fp32_state(real):
    tables = [imported("bitsandbytes.nn").StableEmbedding(64, 64), torch.nn.Embedding(64, 64)]
    moves(optimizer := ours.AdamW8bit([table.weight for table in tables]), [1])
    assert has_codes(optimizer) == [False, True]


def test_our_manager_keeps_no_model_alive():
    model, manager = layers(), ours.GlobalOptimManager.get_instance()
    manager.register_module_override(model[0], "weight", {"optim_bits": 32})
    manager.override_config(model[1].weight, "optim_bits", 32)
    references = [weakref.ref(param) for param in model.parameters()]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
