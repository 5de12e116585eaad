"""Each is refused by name, before anything is written in any group."""

import math

import pytest
import torch

from tests.support.bits import assert_same_bits
from tests.support.cases import TYPICAL
from tests.support.runs import normal
from tests.support.targets import CPU

pytestmark = pytest.mark.base_class


class Wrapper(torch.Tensor):
    """Has no memory of its own, as DTensor and quantized tensors have none."""

    @staticmethod
    def __new__(cls, like):
        return cls._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return Wrapper(args[0])


def sparse_gradient(group, param):
    param.grad = param.grad.to_sparse()


def wrapped_gradient(group, param):
    param.grad = Wrapper(param)


def freed_gradient(group, param):
    param.grad.untyped_storage().resize_(0)


def freed_parameter(group, param):
    param.untyped_storage().resize_(0)


def gradient_at_an_offset_into_freed_storage(group, param):
    param.grad = param.new_ones(100)[16:22].view(2, 3)
    param.grad.untyped_storage().resize_(0)


def shrunk_gradient(group, param):
    param.grad.untyped_storage().resize_(8)


def gradient_of_another_shape(group, param):
    param.grad.data = param.new_ones(3, 2)


def weight_of_another_shape_than_its_state(group, param):
    param.data = param.new_ones(7)
    param.grad = torch.ones_like(param)


def expanded_parameter(group, param):
    param.data = param.new_ones(3).expand(2, 3)


def integer_gradient(group, param):
    param.grad.data = param.grad.int()


def _swap(group, replacement):
    replacement.grad = torch.ones_like(replacement)
    group["params"][0] = replacement


def meta_parameter(group, param):
    _swap(group, torch.empty_like(param, device="meta"))


def wrapped_parameter(group, param):
    _swap(group, Wrapper(param))


BAD_TENSORS = [
    sparse_gradient,
    wrapped_gradient,
    freed_gradient,
    freed_parameter,
    gradient_at_an_offset_into_freed_storage,
    shrunk_gradient,
    gradient_of_another_shape,
    weight_of_another_shape_than_its_state,
    expanded_parameter,
    integer_gradient,
    meta_parameter,
    wrapped_parameter,
]


class Model:
    """A good parameter in the first group, and one to spoil in the second."""

    def __init__(self, target, name):
        self.good, self.bad = map(target.parameter, normal([(2, 3)] * 2, 0))
        groups = [{"params": [("good", self.good)]}, {"params": [("bad.weight", self.bad)]}]
        self.optimizer = target.optimizer(name, groups, **TYPICAL[name])
        self.good.grad, self.bad.grad = torch.ones_like(self.good), torch.ones_like(self.bad)
        self.optimizer.step()
        self.group = self.optimizer.param_groups[1]

    def assert_refused(self, message):
        tensors = [self.good, *self.optimizer.state[self.good].values()]
        before, version = [t.detach().clone() for t in tensors], self.good._version
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            self.optimizer.step()
        for now, then in zip(tensors, before, strict=True):
            assert_same_bits(now, then)
        assert (self.good._version, self.optimizer.param_groups[0].get("step", 1)) == (version, 1)


@pytest.mark.usefixtures("either_snapshot")
@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        (name, spoil)
        for name in TYPICAL
        for spoil in BAD_TENSORS
        if spoil is not sparse_gradient or name not in ("SGD", "Adagrad")
    ],
)
def test_bad_tensors_in_any_optimizer(name, spoil):
    model = Model(CPU, name)
    if name == "Muon":
        # Otherwise a matrix that has become a vector would simply take AdamW.
        model.group["use_muon"] = True
    spoil(model.group, model.bad)
    model.assert_refused("parameter 'bad.weight'")


@pytest.mark.parametrize("spoil", BAD_TENSORS)
def test_bad_tensors_on_every_backend(backend, spoil):
    model = Model(backend, "AdamW")
    spoil(model.group, model.bad)
    model.assert_refused("parameter 'bad.weight'")


@pytest.mark.usefixtures("either_snapshot")
def test_freed_state():
    model = Model(CPU, "AdamW")
    model.optimizer.state[model.bad]["exp_avg"].untyped_storage().resize_(0)
    model.assert_refused("'exp_avg' of parameter 'bad.weight'")


def test_two_parameters_over_the_same_memory(backend, name):
    model = Model(backend, name)
    model.bad.data = model.good.data
    model.assert_refused("'bad.weight' shares memory")


@pytest.mark.usefixtures("either_snapshot")
def test_two_parameters_over_the_same_memory_that_stepped_apart_before():
    memory = torch.ones(3)
    params = [torch.nn.Parameter(memory) for _ in range(2)]
    optimizer = CPU.optimizer("Adam", params)
    for param in params:
        optimizer.zero_grad()
        param.grad = torch.ones(3)
        optimizer.step()
    params[0].grad = torch.ones(3)
    with pytest.raises(RuntimeError, match="shares memory"):
        optimizer.step()


def test_options_that_went_bad_between_steps(backend, name):
    model = Model(backend, name)
    spoilt = [("lr", math.inf), ("lr", math.nan), ("lr", torch.tensor(math.nan))]
    spoilt += [(option, -1.0) for option in model.group.keys() & {"eps", "weight_decay"}]
    if "betas" in model.group:
        spoilt += [("betas", (beta, *model.group["betas"][1:])) for beta in (1.0, -0.1)]
    for option, value in spoilt:
        good, model.group[option] = model.group[option], value
        model.assert_refused(option)
        model.group[option] = good


def test_a_refused_first_step_creates_no_state(name):
    params = [CPU.parameter(value) for value in normal([3, 3], 0)]
    params[0].grad, params[1].grad = torch.ones(3), Wrapper(torch.ones(3))
    optimizer = CPU.optimizer(name, params, **TYPICAL[name])
    with pytest.raises((RuntimeError, TypeError), match="parameter 1 of group 0"):
        optimizer.step()
    assert not optimizer.state


def test_a_parameter_subclass_that_only_adds_attributes_is_taken():
    class Tagged(torch.nn.Parameter):
        tensor_model_parallel = True

    param = Tagged(torch.ones(3))
    param.grad = torch.ones(3)
    CPU.optimizer("LARS", [param], lr=0.5).step()
    assert param.tolist() == [0.5] * 3
