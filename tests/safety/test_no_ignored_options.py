"""Wherever a script puts an option, it takes effect or is refused."""

import copy
import inspect
import math
import pickle

import pytest
import torch

import fusedopt
from fusedopt.base.optimizer import FusedOptimizer
from tests.support.bits import assert_same_bits, assert_same_contents
from tests.support.cases import TYPICAL
from tests.support.runs import normal, typical
from tests.support.targets import CPU, optimizer_class


def params(count=1, shape=(4, 4)):
    made = [torch.nn.Parameter(torch.ones(shape)) for _ in range(count)]
    for param in made:
        param.grad = torch.ones(shape)
    return made


@pytest.mark.parametrize(
    "option",
    [
        ("max_grad_norm", 0.1),
        ("max_tensor_grad_norm", 0.1),
        ("maximize", True),
        ("rounding_seed", 9),
    ],
    ids=lambda option: option[0],
)
def test_assigning_a_keyword_equals_passing_it(name, option):
    passed = typical(CPU, name, storage="bf16-stochastic").train([1])
    assigned = typical(CPU, name, storage="bf16-stochastic").train([1])
    passed.optimizer.param_groups[0].update([option])
    setattr(assigned.optimizer, *option)
    assert getattr(assigned.optimizer, option[0]) == option[1]
    assert_same_contents(assigned.train([2]).optimizer, passed.train([2]).optimizer)


def test_a_subclass_may_keep_its_own_limit_under_that_name():
    class Own(fusedopt.SGD):
        def __init__(self, params):
            self.max_grad_norm = "its own"
            super().__init__(params)

    optimizer = Own(params())
    assert (optimizer.max_grad_norm, optimizer.param_groups[0]["max_grad_norm"]) == (
        "its own",
        None,
    )


def sharing(lr, **options):
    own = params(3)
    return own, fusedopt.SGD([{"params": [param]} for param in own], lr=lr, **options)


@pytest.mark.parametrize("through_data", [False, True])
def test_all_groups_follow_the_tensor_that_was_given_as_lr(through_data):
    own, optimizer = sharing(lr := torch.tensor(0.5))
    optimizer.step()
    (lr.data if through_data else lr).fill_(0.25)
    optimizer.step()
    assert [param[0, 0].item() for param in own] == [0.25] * 3


def test_a_schedulers_rates_for_each_group_stay_separate():
    own, optimizer = sharing(torch.tensor(0.5))
    factors = [lambda step: 0.5**step, lambda step: 1.0, lambda step: 0.25]
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factors)
    for _ in range(2):
        optimizer.step()
        scheduler.step()
    assert [param[0, 0].item() for param in own] == [0.25, 0.0, 0.75]


def test_a_group_cannot_set_what_its_class_does_not_offer(name):
    optimizer = typical(CPU, name).train([1]).optimizer
    (group,) = optimizer.param_groups
    fixed = optimizer._schema.unoffered(optimizer.defaults)
    own = {"max_tensor_grad_norm", "base_lr", "transposed", "train_mode", "grad_averaging"}
    own |= {"ema_decay", "ema_warmup", "caution", "cautious_decay"}
    assert optimizer._schema.options.keys() - optimizer.defaults.keys() - own <= fixed.keys()
    for key, value in fixed.items():
        group[key] = value
        optimizer.step()
        group[key] = (not value) if isinstance(value, bool) else 0 if value else 1.0
        with pytest.raises(ValueError, match=f"has no option {key}"):
            optimizer.step()
        del group[key]


def test_an_older_pickle_keeps_such_an_option():
    optimizer = fusedopt.AdamW(params())
    optimizer.param_groups[0].update(bias_correction=False, weight_dekay=1)
    twin = fusedopt.FusedAdam(params(), bias_correction=False, weight_decay=0.01)
    optimizer = pickle.loads(pickle.dumps(optimizer))
    (param,) = optimizer.param_groups[0]["params"]
    param.grad = torch.ones(4, 4)
    optimizer.step()
    twin.step()
    assert_same_bits(param, twin.param_groups[0]["params"][0])


def test_misspellings_name_the_class_and_the_near_miss(name):
    kind = optimizer_class(name)
    hint = rf"{kind.__name__}.*'max_gard_norm'.*did you mean 'max_grad_norm'"
    with pytest.raises(ValueError, match=hint):
        kind([{"params": params(), "max_gard_norm": 1.0}], **TYPICAL[name])
    with pytest.raises(TypeError, match=hint):
        kind(params(), **TYPICAL[name], max_gard_norm=1.0)


@pytest.mark.parametrize(
    "keys",
    [
        dict(algorithm="lion"),
        dict(algorithm="adamw", use_muon=True),
        *({key: 0.5} for key in ("mu", "beta1", "beta2", "epsilon", "adjust_lr", "num_heads")),
    ],
    ids=str,
)
def test_muon_refuses_dions_keys_by_name(keys):
    with pytest.raises(ValueError, match=next(iter(keys))):
        fusedopt.Muon([{"params": params(), **keys}])


@pytest.mark.parametrize("algorithm", ["adamw", "muon"])
def test_muon_follows_dions_algorithm(algorithm):
    named = fusedopt.Muon([{"params": params(), "algorithm": algorithm}])
    switched = fusedopt.Muon([{"params": params(), "use_muon": algorithm == "muon"}])
    named.step()
    switched.step()
    assert_same_contents(named, switched)


@pytest.mark.parametrize("shape", [(4, 16), (3, 16, 4)])
def test_a_transposed_matrix_takes_the_step_of_a_linear(shape):
    """With no Newton-Schulz steps and equal gradients, the two differ in nothing but the rate."""
    linear, stored = params(1, shape), params(1, (*shape[:-2], shape[-1], shape[-2]))
    groups = [{"params": linear}, {"params": stored, "transposed": True}]
    fusedopt.Muon(groups, lr=0.5, ns_steps=0).step()
    assert_same_bits(stored[0].mT.contiguous(), linear[0])


def test_one_cycle_drives_the_first_beta_of_muons_adamw_groups():
    muon = fusedopt.Muon(params(), use_muon=False, weight_decay=0.01, adamw_betas=(0.9, 0.999))
    both = muon, fusedopt.AdamW(params())
    for optimizer in both:
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)
        for seed in range(5):
            optimizer.param_groups[0]["params"][0].grad = normal([(4, 4)], seed)[0]
            optimizer.step()
            scheduler.step()
    assert_same_contents(*both)


@pytest.mark.parametrize(
    "option",
    [
        dict(skip_nonfinite=True),
        dict(skip_spikes=6.0),
        dict(max_grad_norm=1.0),
        dict(maximize=True),
    ],
    ids=str,
)
def test_a_subclass_that_calls_apexs_function_cannot_ignore_an_option(option):
    optimizer = fusedopt.FusedAdam(own := params(), **option)
    lists = [[torch.full((4, 4), math.nan)], own, [torch.zeros(4, 4)], [torch.zeros(4, 4)]]
    with pytest.raises(RuntimeError, match=f"would ignore {next(iter(option))}"):
        optimizer.multi_tensor_adam(0, None, lists, 0.1, 0.9, 0.99, 1e-8, 1, 1, 1, 0.0)
    assert own[0].eq(1).all()


def test_a_group_keeps_its_own_limit_after_an_earlier_one_is_deleted():
    first, second = params(2)
    groups = [{"params": [first]}, {"params": [second], "max_tensor_grad_norm": 1e-9}]
    optimizer = fusedopt.SGD(groups, lr=0.5)
    optimizer.param_groups[0]["param_names"] = ["first"]
    optimizer.step()
    del optimizer.param_groups[0]
    optimizer.step()
    assert second.eq(1).all()


def test_a_new_group_may_be_filtered_by_the_present_ones():
    own = params(3)
    optimizer = fusedopt.SGD([{"params": [param]} for param in own[:2]])

    def is_new(param):
        return all(param is not p for group in optimizer.param_groups for p in group["params"])

    optimizer.add_param_group({"params": filter(is_new, own)})
    assert list(map(id, optimizer.param_groups[2]["params"])) == [id(own[2])]


def test_a_vector_is_no_rate(name):
    with pytest.raises(ValueError, match="lr must hold one"):
        optimizer_class(name)(params(), **TYPICAL[name] | {"lr": torch.tensor([0.1, 0.1])})


@pytest.mark.usefixtures("either_snapshot")
@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize(("kind", "options"), [("SGD", dict(momentum=0.9)), ("Adagrad", {})])
def test_sparse_gradients_give_the_dense_result(kind, options, in_backward):
    torch.manual_seed(0)
    sparse = torch.nn.Embedding(6, 4, sparse=True)
    dense, theirs = copy.deepcopy(sparse), copy.deepcopy(sparse)
    dense.sparse = False
    for table, library in ((sparse, fusedopt), (dense, fusedopt), (theirs, torch.optim)):
        optimizer = getattr(library, kind)(table.parameters(), lr=0.1, **options)
        for rows in ([1, 1, 4], [0], [1, 5]):
            optimizer.zero_grad()
            loss = table(torch.tensor(rows)).square().sum()
            if in_backward and isinstance(optimizer, FusedOptimizer):
                with optimizer.step_in_backward():
                    loss.backward()
            else:
                loss.backward()
                with torch.sparse.check_sparse_tensor_invariants():
                    optimizer.step()
    assert_same_bits(sparse.weight, dense.weight)
    torch.testing.assert_close(sparse.weight, theirs.weight)


def test_the_schema_checks_every_number_that_the_constructor_takes(name):
    kind = optimizer_class(name)
    defaults = typical(CPU, name).optimizer.defaults
    offered = defaults.keys() & inspect.signature(kind.__init__).parameters.keys()
    numbers = [key for key in offered if type(defaults[key]) is float]
    assert "lr" in numbers or name == "FusedMixedPrecisionLamb"
    for key in numbers:
        with pytest.raises((TypeError, ValueError), match=key):
            typical(CPU, name, **{key: math.nan})
