"""Whole optimizers as pickles, which name classes that must still exist when they are opened."""

import io
import pickle

import pytest
import torch

import fusedopt
from fusedopt.compat import torch_optim
from tests.support.runs import typical
from tests.support.targets import CPU


class Redirecting(pickle.Unpickler):
    def find_class(self, module, name):
        is_replaced = module.startswith("torch.optim") and name in torch_optim.NAMES
        return getattr(fusedopt, name) if is_replaced else super().find_class(module, name)


def after_a_step(optimizer):
    (param,) = optimizer.param_groups[0]["params"]
    param.grad = param.detach().sin()
    optimizer.step()
    return param


@pytest.mark.parametrize("kind", torch_optim.NAMES)
def test_torchs_whole_optimizer_goes_on_as_ours(kind):
    """Under `run --torch`, the pickle of one of torch's optimizers names fusedopt's class."""
    param = torch.nn.Parameter(torch.arange(5.0))
    theirs = getattr(torch.optim, kind)([{"params": [param], "lr": 0.1}], weight_decay=0.1)
    after_a_step(theirs)
    ours = Redirecting(io.BytesIO(pickle.dumps(theirs))).load()
    assert type(ours) is getattr(fusedopt, kind)
    torch.testing.assert_close(after_a_step(ours), after_a_step(theirs))


def test_a_pickle_names_nothing_of_fusedopt_but_the_optimizers_class(name):
    optimizer, named = typical(CPU, name, skip_spikes=5.0).train([1]).optimizer, set()

    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    Listing(io.BytesIO(pickle.dumps(optimizer))).load()
    ours = {name for module, name in named if module.startswith("fusedopt")}
    assert ours == {type(optimizer).__name__}
