import pytest
import torch

from tests.support.bits import assert_same_bits
from tests.support.cases import BF16, FP16, FP32, TILED, TYPICAL, typical_options
from tests.support.runs import normal, set_grad, typical
from tests.support.targets import CPU, REFERENCE, optimizer_class


def test_every_pair_of_dtypes_in_one_group(backend, name):
    pairs = [(p, g) for p in (FP32, BF16, FP16) for g in (FP32, BF16, FP16, torch.float64)]
    pairs = pairs[1::3] if backend.slow else pairs
    # Whole numbers, which every dtype holds exactly, so that all must follow one fp32 run.
    values, grads = ([(4 * x).round() for x in normal([9] * len(pairs), seed)] for seed in (0, 1))
    options = dict(TYPICAL[name], max_grad_norm=5.0)
    mixed = [backend.parameter(v.to(dtype)) for v, (dtype, _) in zip(values, pairs, strict=True)]
    plain = [REFERENCE.parameter(value) for value in values]
    for param, twin, grad, (_, dtype) in zip(mixed, plain, grads, pairs, strict=True):
        set_grad(param, grad.to(backend.device, dtype))
        twin.grad = grad
    optimizer = backend.optimizer(name, mixed, **options)
    for each in (optimizer, REFERENCE.optimizer(name, plain, **options)):
        each.step()
        each.step()
    assert ("reference" in optimizer.backends_used) == (backend == REFERENCE)
    for param, twin in zip(mixed, plain, strict=True):
        assert_same_bits(optimizer.master_param(param), twin)


def test_complex_numbers_are_real_pairs(backend, name):
    real = typical(backend, name, [(3, 4, 2)], max_grad_norm=1.0)
    param = backend.parameter(torch.view_as_complex(real.params[0].detach()))
    optimizer = backend.optimizer(name, [param], **typical_options(name, max_grad_norm=1.0))
    if name in (*TILED, "Muon", "NorMuon"):
        param.grad = torch.ones_like(param)
        with pytest.raises(RuntimeError, match="parameter 0 of group 0 is complex"):
            optimizer.step()
        return
    for seed in (1, 2):
        grad = torch.view_as_complex(real.train([seed]).params[0].grad)
        param.grad = grad if seed == 1 else grad.conj_physical().conj()
        optimizer.step()
    assert_same_bits(torch.view_as_real(param), real.params[0])


@pytest.mark.filterwarnings("ignore:fusedopt is using its slow reference")
def test_float64_keeps_its_precision_beside_fused_parameters(name):
    single = typical(CPU, name, [(9,), (5,)], max_grad_norm=1.0)
    params = [
        CPU.parameter(single.params[0].detach().double()),
        CPU.parameter(single.params[1].detach()),
    ]
    optimizer = optimizer_class(name)(params, **typical_options(name, max_grad_norm=1.0))
    for seed in (1, 2, 3):
        for param, twin in zip(params, single.train([seed]).params, strict=True):
            param.grad = twin.grad.to(param.dtype)
        optimizer.step()
    assert optimizer.backends_used == {"cpu", "reference"}
    assert {value.dtype for value in optimizer.state[params[0]].values()} == {torch.float64}
    assert (params[0] != params[0].float()).all()
    torch.testing.assert_close(params, single.params, check_dtype=False, rtol=0, atol=1e-6)


def test_the_step_clips_float64_gradients_beyond_the_range_of_float32():
    param = torch.nn.Parameter(torch.zeros(4, dtype=torch.float64))
    param.grad = torch.full_like(param, 1e40)
    REFERENCE.optimizer("SGD", [param], lr=1.0, max_grad_norm=1.0).step()
    assert param.tolist() == pytest.approx([-0.5] * 4)
